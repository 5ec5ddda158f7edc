#![doc = include_str!("../README.md")]

mod error;
mod folders;
mod read;
mod spelling;

pub use error::ConfigError;
pub use folders::{NoHome, config_dir, data_dir};
pub use read::{parse_json, parse_toml, read_json, read_text, read_toml};
pub use spelling::{ascii_form, meant_by};
