//! A shell script that an agent runs, and that reaches its session through a named pipe beside it.

use std::{fs, io, path::Path};

use rustix::fs::{CWD, Mode, mkfifoat};

/// Makes the script and its pipe in a new `folder`, and returns the script's path.
pub(crate) fn install(folder: &Path, name: &str, source: &str, pipe: &str) -> io::Result<String> {
    fs::create_dir(folder)?;
    let script = folder.join(name);
    fs::write(&script, source)?;
    mkfifoat(CWD, folder.join(pipe), Mode::RUSR | Mode::WUSR)?;
    script.to_str().map(str::to_owned).ok_or_else(|| io::Error::other("its path is not UTF-8"))
}
