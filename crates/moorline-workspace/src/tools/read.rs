//! The `read`, `list` and `skill` tools.

use std::{
    io::{self, BufRead, BufReader, Read},
    path::PathBuf,
    sync::Arc,
};

use encoding_rs_io::DecodeReaderBytesBuilder;
use moorline_backend::{Capability, ToolCall, ToolEffect, ToolOutput};
use serde::Deserialize;
use serde_json::json;

use super::{Builtin, Reply, arguments, blocking, schema, text};
use crate::{
    config::Skills,
    confine::ConfinedPath,
    edits::{Editor, Fingerprint},
    paths::Paths,
    pictures,
};

const MORE: &str = "[there is more";
const DEFAULT_LINES: usize = 2000;
const BINARY_SHOWS_WITHIN: u64 = 8 * 1024;
const MAX_LINE: u64 = 16 * 1024;
const MAX_BYTES: usize = 96 * 1024;
const MAX_ENTRIES: usize = 1000;
const MAX_SCANNED: usize = 100_000;

pub(super) const READ: Builtin = Builtin {
    name: "read",
    description: "Read a text file, or look at a PNG, JPEG, GIF or WebP picture, in the workspace or $TMPDIR. \
        Gives up to 2000 lines, and says where to go on from. A number and a tab before a line are not part of the file.",
    parameters: || {
        let properties = json!({
            "path": {"type": "string"},
            "offset": {"type": "integer", "description": "The first line to read, from 1"},
            "limit": {"type": "integer", "description": "How many lines to read"},
            "line_numbers": {"type": "boolean"},
        });
        schema(properties, &["path"])
    },
    effect: ToolEffect::ReadOnly,
    capability: Capability::ReadOnly,
    available: |_| true,
    run: |tool_context, call| {
        Box::pin(read(&tool_context.editor, &tool_context.skills, tool_context.numbers_lines, call))
    },
};

pub(super) const LIST: Builtin = Builtin {
    name: "list",
    description: "List one folder of the workspace, by default the working folder. Folders end in /.",
    parameters: || schema(json!({"path": {"type": "string"}}), &[]),
    run: |tool_context, call| text(list(&tool_context.paths, call)),
    ..READ
};

pub(super) const SKILL: Builtin = Builtin {
    name: "skill",
    description: "Read a skill's instructions, or with `path` another file in its folder.",
    parameters: || {
        let text = json!({"type": "string"});
        schema(json!({"name": text, "path": text, "offset": {"type": "integer"}}), &["name"])
    },
    available: |tool_context| !tool_context.skills.by_name.is_empty(),
    run: |tool_context, call| Box::pin(skill(&tool_context.skills, call)),
    ..READ
};

/// Which lines of a file to give, and how.
#[derive(Deserialize)]
struct Window {
    offset: Option<usize>,
    limit: Option<usize>,
    line_numbers: Option<bool>,
}

async fn read(
    editor: &Arc<Editor>,
    skills: &Arc<Skills>,
    numbers_lines: bool,
    call: &ToolCall,
) -> Reply<ToolOutput> {
    #[derive(Deserialize)]
    struct Arguments {
        path: PathBuf,
    }
    let (Arguments { path }, mut window) = (arguments(call)?, arguments::<Window>(call)?);
    window.line_numbers.get_or_insert(numbers_lines);
    let (editor, skills) = (Arc::clone(editor), Arc::clone(skills));
    blocking(move || {
        // The model is told where a skill's folder is, and may look there.
        let path = editor.paths.resolve(&path).or_else(|refusal| match skills.holding(&path) {
            Some(skill) => Ok(skill.resolve(&path)?),
            None => Err(refusal),
        })?;
        let (output, content) = show(&path, &window)?;
        let is_cut = output.text.lines().last().is_some_and(|line| line.starts_with(MORE));
        editor.mark_read(path.real(), content, window.offset.unwrap_or(1) <= 1 && !is_cut);
        Ok(output)
    })
    .await
}

async fn skill(skills: &Arc<Skills>, call: &ToolCall) -> Reply<ToolOutput> {
    #[derive(Deserialize)]
    struct Arguments {
        name: String,
        path: Option<PathBuf>,
    }
    let (Arguments { name, path }, window) = (arguments(call)?, arguments(call)?);
    let skills = Arc::clone(skills);
    blocking(move || {
        let skill = skills.by_name.get(&name).ok_or_else(|| {
            let names: Vec<_> = skills.by_name.keys().map(String::as_str).collect();
            format!("there is no skill `{name}`; the skills are: {}", names.join(", "))
        })?;
        let path = path.filter(|path| !path.as_os_str().is_empty()).unwrap_or("SKILL.md".into());
        let (mut output, _) = show(&skill.resolve(&path)?, &window)?;
        output.text.insert_str(0, &format!("[the skill's folder is {}]\n", skill.folder.display()));
        Ok(output)
    })
    .await
}

fn show(path: &ConfinedPath, window: &Window) -> Reply<(ToolOutput, Fingerprint)> {
    let show = || {
        let file = path.open_file()?;
        // Taken first, so that an edit during the reading counts as unseen.
        let content = Fingerprint::of_file(&file)?;
        let mut file = BufReader::new(file);
        let output = match pictures::media_type(file.fill_buf()?) {
            Some(_) => picture(file)?,
            None => {
                let text =
                    DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(file);
                ToolOutput::ok(lines(BufReader::new(text), window)?)
            }
        };
        Ok((output, content))
    };
    show().map_err(|error: io::Error| format!("cannot read {path}: {error}").into())
}

fn picture(file: impl Read) -> io::Result<ToolOutput> {
    let mut bytes = Vec::new();
    file.take(pictures::MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    let (image, about) = pictures::load(&bytes).map_err(io::Error::other)?;
    Ok(ToolOutput::ok(format!("[{about}]")).with_image(image))
}

fn lines(mut file: impl BufRead, window: &Window) -> io::Result<String> {
    let first = window.offset.unwrap_or(1).max(1);
    let limit = window.limit.filter(|&limit| limit > 0).unwrap_or(DEFAULT_LINES);
    // The decoder's first read gives only what it has looked at for a byte-order mark.
    let mut start = Vec::new();
    file.by_ref().take(BINARY_SHOWS_WITHIN).read_to_end(&mut start)?;
    if start.contains(&0) {
        return Err(io::Error::other("it is binary, or UTF-16 with no byte-order mark"));
    }
    let mut file = start.as_slice().chain(file);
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
            bytes.extend(format!("{MORE}: go on with offset {number}]").bytes());
            break;
        }
        if window.line_numbers == Some(true) {
            bytes.extend(format!("{number}\t").bytes());
        }
        file.by_ref().take(MAX_LINE).read_until(b'\n', &mut bytes)?;
        if !bytes.ends_with(b"\n") && !file.fill_buf()?.is_empty() {
            let rest = file.skip_until(b'\n')?;
            bytes.extend(format!("[{rest} more bytes on this line]\n").bytes());
        }
        number += 1;
    }
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

async fn list(paths: &Arc<Paths>, call: &ToolCall) -> Reply {
    #[derive(Deserialize)]
    struct Arguments {
        path: Option<PathBuf>,
    }
    let path = arguments::<Arguments>(call)?.path.unwrap_or(".".into());
    let paths = Arc::clone(paths);
    blocking(move || {
        let path = paths.resolve(&path)?;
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
