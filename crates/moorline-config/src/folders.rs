//! Finds Moorline's data and configuration folders.

use std::{ffi::OsString, path::PathBuf};

/// The environment names no place for a folder.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("cannot tell where to keep files: set {variable} or HOME")]
pub struct NoHome {
    variable: &'static str,
}

/// `MOORLINE_DATA_DIR`, else `moorline` under `XDG_DATA_HOME`, else `~/.local/share/moorline`.
///
/// `env` looks up a variable; an empty one counts as unset. The folder is not created.
///
/// # Errors
/// If none of those variables is set, nor `HOME`.
pub fn data_dir<V: Into<OsString>>(env: impl Fn(&str) -> Option<V>) -> Result<PathBuf, NoHome> {
    locate(env, "MOORLINE_DATA_DIR", "XDG_DATA_HOME", ".local/share")
}

/// `MOORLINE_CONFIG_DIR`, else `moorline` under `XDG_CONFIG_HOME`, else `~/.config/moorline`.
///
/// `env` looks up a variable; an empty one counts as unset. The folder is not created.
///
/// # Errors
/// If none of those variables is set, nor `HOME`.
pub fn config_dir<V: Into<OsString>>(env: impl Fn(&str) -> Option<V>) -> Result<PathBuf, NoHome> {
    locate(env, "MOORLINE_CONFIG_DIR", "XDG_CONFIG_HOME", ".config")
}

fn locate<V: Into<OsString>>(
    env: impl Fn(&str) -> Option<V>,
    variable: &'static str,
    xdg: &str,
    under_home: &str,
) -> Result<PathBuf, NoHome> {
    let path =
        |name| env(name).map(Into::into).filter(|v: &OsString| !v.is_empty()).map(PathBuf::from);
    if let Some(own) = path(variable) {
        // Absolute, so that it means the same to a child in another folder.
        return Ok(std::path::absolute(&own).unwrap_or(own));
    }
    // The XDG specification has relative paths ignored.
    let base = path(xdg).filter(|base| base.is_absolute());
    let base = base.or_else(|| Some(path("HOME")?.join(under_home)));
    Ok(base.ok_or(NoHome { variable })?.join("moorline"))
}
