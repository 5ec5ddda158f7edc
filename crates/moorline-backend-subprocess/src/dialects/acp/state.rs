//! Finds what a confined ACP agent needs. A sandbox is made before the agent says who it is, so its command has to tell.

use moorline_backend::BackendError;

use crate::{
    dialect::Launch,
    dialects::{claude, codex, gemini},
};

const OPENCODE_FOLDERS: [(&str, &str); 4] = [
    ("XDG_DATA_HOME", ".local/share"),
    ("XDG_STATE_HOME", ".local/state"),
    ("XDG_CACHE_HOME", ".cache"),
    ("XDG_CONFIG_HOME", ".config"),
];

pub(super) fn keep(launch: &mut Launch<'_>) -> Result<(), BackendError> {
    let words = launch.backend.command.iter().map(|word| word.to_string_lossy());
    // The first name wins, since a later one may be a model's. A word with `=` is a variable or an option.
    let name = words.filter(|word| !word.contains('=')).find_map(|word| {
        word.rsplit('/').find_map(|part| {
            ["opencode", "claude", "codex", "gemini"]
                .into_iter()
                .find(|name| part.starts_with(name))
        })
    });
    match name {
        Some("claude") => claude::keep_state(launch)?,
        Some("codex") => codex::keep_state(launch),
        Some("gemini") => gemini::keep_state(launch),
        Some(opencode) => {
            for (variable, usual) in OPENCODE_FOLDERS {
                launch.keep(launch.folder(variable, usual).map(|folder| folder.join(opencode)));
            }
            // Its ACP side is a client of its own HTTP server.
            let port = launch.own_port()?;
            launch.args(port.map(|port| format!("--port={port}")));
        }
        None => {}
    }
    Ok(())
}
