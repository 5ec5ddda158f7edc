#![doc = include_str!("../README.md")]

mod file_words;
mod operations;
mod path_pattern;
mod place;
mod rule;
mod rules;
mod shell;
mod wrappers;

pub use operations::git_commands;
pub use place::{CopiedProject, Place};
pub use rule::{InvalidRule, Rule};
pub use rules::Rules;
