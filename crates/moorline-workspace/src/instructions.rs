//! What a workspace adds to the system prompt.

use std::{io::Read, path::Path};

use crate::{confine::Confinement, skills::Skills};

const MAX_FILE: usize = 64 * 1024;

/// The user's `AGENTS.md`, then each folder's from the root down to the session's.
pub(crate) fn files(
    config_dir: Option<&Path>,
    place: &Confinement,
    notice: impl Fn(String),
) -> Vec<String> {
    let mut sections = Vec::new();
    let mut add = |source: &Path, text: Result<Option<String>, String>| match text {
        Ok(Some(text)) if !text.trim().is_empty() => {
            if text.len() > MAX_FILE {
                notice(format!("only the first 64 KiB of {} are used", source.display()));
            }
            let text = text[..text.floor_char_boundary(MAX_FILE)].trim();
            sections.push(format!("# Instructions from {}\n\n{text}", source.display()));
        }
        Ok(_) => {}
        Err(error) => notice(format!("instructions were left out: {error}")),
    };
    if let Some(config) = config_dir {
        let text = moorline_config::read_text(config.join("AGENTS.md"));
        add(Path::new("the user's AGENTS.md"), text.map_err(|error| error.to_string()));
    }
    let folders: Vec<_> =
        place.folder.ancestors().take_while(|f| f.starts_with(&place.root)).collect();
    for folder in folders.into_iter().rev() {
        let mut candidates = ["AGENTS.md", "CLAUDE.md"].into_iter().map(|name| folder.join(name));
        if let Some(path) = candidates.find(|path| path.exists() && !path.is_dir()) {
            add(path.strip_prefix(&place.root).unwrap_or(&path), read(place, &path).map(Some));
        }
    }
    sections
}

/// Through the confinement: a cloned `AGENTS.md` may be a link to one of the user's secrets.
fn read(place: &Confinement, path: &Path) -> Result<String, String> {
    let path = place.resolve(path).map_err(|error| error.to_string())?;
    let mut bytes = Vec::new();
    let read =
        path.open_file().and_then(|file| file.take(MAX_FILE as u64 + 1).read_to_end(&mut bytes));
    read.map_err(|error| format!("{path}: {error}"))?;
    Ok(String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').to_owned())
}

pub(crate) fn skill_list(skills: &Skills) -> String {
    let lines = skills.0.iter().map(|(name, skill)| format!("\n- {name}: {}", skill.description));
    let intro =
        "# Skills\n\nWhen one of these fits the work, first read it with the `skill` tool.\n";
    lines.fold(intro.to_owned(), |list, line| list + &line)
}
