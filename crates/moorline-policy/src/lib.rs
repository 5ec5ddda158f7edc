#![doc = include_str!("../README.md")]

mod deeds;
mod file_words;
mod path_pattern;
mod place;
mod rule;
mod rules;
mod shell;
mod wrappers;

pub use deeds::git_commands;
pub use place::Place;
pub use rule::{InvalidRule, Rule};
pub use rules::Rules;
