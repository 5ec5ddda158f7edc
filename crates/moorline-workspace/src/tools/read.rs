use std::{
    io::{self, BufRead, BufReader, Read},
    path::PathBuf,
};

use moorline_backend::{Capability, ToolCall, ToolEffect};
use serde::Deserialize;
use serde_json::json;

use super::{Builtin, Reply, arguments, blocking, schema};
use crate::{
    Session,
    confine::{ConfinedPath, Confinement},
};

const DEFAULT_LINES: usize = 2000;
const MAX_LINE: u64 = 16 * 1024;
const MAX_BYTES: usize = 96 * 1024;
const MAX_ENTRIES: usize = 1000;
const MAX_SCANNED: usize = 100_000;

pub(super) const READ: Builtin = Builtin {
    name: "read",
    description: "Read a text file in the workspace. Gives up to 2000 lines, and says where to go on from.",
    parameters: || {
        let properties = json!({
            "path": {"type": "string"},
            "offset": {"type": "integer", "description": "The first line to read, from 1"},
            "limit": {"type": "integer", "description": "How many lines to read"},
        });
        schema(properties, &["path"])
    },
    effect: ToolEffect::ReadOnly,
    capability: Capability::ReadOnly,
    available: |_, _| true,
    run: |session, call| Box::pin(read(session, call)),
};

pub(super) const LIST: Builtin = Builtin {
    name: "list",
    description: "List one folder of the workspace, by default the working folder. Folders end in /.",
    parameters: || schema(json!({"path": {"type": "string"}}), &[]),
    run: |session, call| Box::pin(list(session, call)),
    ..READ
};

pub(super) const SKILL: Builtin = Builtin {
    name: "skill",
    description: "Read a skill's instructions, or with `path` another file in its folder.",
    parameters: || {
        let text = json!({"type": "string"});
        schema(json!({"name": text, "path": text, "offset": {"type": "integer"}}), &["name"])
    },
    available: |shared, _| !shared.skills.0.is_empty(),
    run: |session, call| Box::pin(skill(session, call)),
    ..READ
};

async fn read(session: &Session, call: &ToolCall) -> Reply {
    #[derive(Deserialize)]
    struct Arguments {
        path: PathBuf,
        offset: Option<usize>,
        limit: Option<usize>,
    }
    let Arguments { path, offset, limit } = arguments(call)?;
    blocking(session, move |session| {
        read_lines(&session.0.settings.place.resolve(&path)?, offset, limit)
    })
    .await
}

async fn skill(session: &Session, call: &ToolCall) -> Reply {
    #[derive(Deserialize)]
    struct Arguments {
        name: String,
        path: Option<PathBuf>,
        offset: Option<usize>,
    }
    let Arguments { name, path, offset } = arguments(call)?;
    blocking(session, move |session| {
        let skills = &session.0.shared.skills.0;
        let skill = skills.get(&name).ok_or_else(|| {
            let names: Vec<_> = skills.keys().map(String::as_str).collect();
            format!("there is no skill `{name}`; the skills are: {}", names.join(", "))
        })?;
        let hidden = session.0.settings.place.hidden.clone();
        let place = Confinement { hidden, ..Confinement::within(skill.folder.clone()) };
        let text = read_lines(&place.resolve(&path.unwrap_or("SKILL.md".into()))?, offset, None)?;
        Ok(format!("[the skill's folder is {}]\n{text}", skill.folder.display()))
    })
    .await
}

fn read_lines(path: &ConfinedPath, offset: Option<usize>, limit: Option<usize>) -> Reply {
    let first = offset.unwrap_or(1).max(1);
    let limit = limit.filter(|&limit| limit > 0).unwrap_or(DEFAULT_LINES);
    let text = path.open_file().and_then(|file| window(BufReader::new(file), first, limit));
    Ok(text.map_err(|error| format!("cannot read {path}: {error}"))?)
}

fn window(mut file: impl BufRead, first: usize, limit: usize) -> io::Result<String> {
    if file.fill_buf()?.contains(&0) {
        return Err(io::Error::other("it is binary, or UTF-16"));
    }
    let mut number = 1;
    while number < first && file.skip_until(b'\n')? > 0 {
        number += 1;
    }
    if file.fill_buf()?.is_empty() {
        return match number - 1 {
            0 => Ok("[the file is empty]".into()),
            lines => Err(io::Error::other(format!("it has only {lines} lines"))),
        };
    }
    let mut bytes = Vec::new();
    while !file.fill_buf()?.is_empty() {
        if number - first >= limit || bytes.len() >= MAX_BYTES {
            bytes.extend(format!("[there is more: go on with offset {number}]").bytes());
            break;
        }
        file.by_ref().take(MAX_LINE).read_until(b'\n', &mut bytes)?;
        if !bytes.ends_with(b"\n") && !file.fill_buf()?.is_empty() {
            let rest = file.skip_until(b'\n')?;
            bytes.extend(format!("[{rest} more bytes on this line]\n").bytes());
        }
        number += 1;
    }
    Ok(String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').to_owned())
}

async fn list(session: &Session, call: &ToolCall) -> Reply {
    #[derive(Deserialize)]
    struct Arguments {
        path: Option<PathBuf>,
    }
    let path = arguments::<Arguments>(call)?.path.unwrap_or(".".into());
    blocking(session, move |session| {
        let path = session.0.settings.place.resolve(&path)?;
        Ok(entries(&path).map_err(|error| format!("cannot list {path}: {error}"))?)
    })
    .await
}

fn entries(path: &ConfinedPath) -> io::Result<String> {
    let mut names = Vec::new();
    for entry in path.open_folder()?.entries()?.take(MAX_SCANNED) {
        let entry = entry?;
        let mark = match entry.file_type() {
            Ok(kind) if kind.is_dir() => "/",
            Ok(kind) if kind.is_symlink() => " (symlink)",
            _ => "",
        };
        names.push(format!("{}{mark}", entry.file_name().display()));
    }
    names.sort();
    match names.len() {
        0 => names.push("[the folder is empty]".into()),
        1..=MAX_ENTRIES => {}
        count => {
            names.truncate(MAX_ENTRIES);
            names.push(format!("[at least {} more]", count - MAX_ENTRIES));
        }
    }
    Ok(names.join("\n"))
}
