//! Copies the ignored files that a new folder should have, such as `.env` and the user's settings for agents.

use std::{
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use gix_ignore::glob::{Pattern, pattern::Case, wildmatch::Mode};
use moorline_checkpoint::trees::RelPath;

use crate::{
    disk,
    error::{At, Result, list},
};

const LIST: &str = ".worktreeinclude";
const MAX_LIST_MIB: u64 = 1;
/// The user's own settings for agents, which hold guards and are usually ignored.
const ALWAYS: &str = "**/.claude/settings.local.json\n**/.claude/settings.json\n**/.claude/hooks/\n\
                      **/.moorline/*\n!**/.moorline/uploads\nCLAUDE.local.md\nAGENTS.override.md\n.mcp.json";

/// The lines of one list, which are about the paths below `folder`.
struct IncludeList {
    folder: RelPath,
    patterns: Vec<Pattern>,
}

impl IncludeList {
    fn new(folder: RelPath, text: &[u8]) -> Self {
        let has_precious_files = false;
        let patterns = gix_ignore::parse(text, has_precious_files).map(|(pattern, ..)| pattern);
        Self { folder, patterns: patterns.collect() }
    }

    /// A repository can plant a link or a pipe under this name, so only a plain file counts.
    fn read(top: &Path, folder: &RelPath) -> Result<Option<Self>> {
        let file = top.join(folder).join(LIST);
        let found = file.symlink_metadata().if_present(&file)?;
        if !found.is_some_and(|found| found.is_file()) {
            return Ok(None);
        }
        let bytes = moorline_disk::read_small(&file, MAX_LIST_MIB).at(&file)?;
        let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
        let lines = Vec::from_iter(text.split(['\r', '\n']).map(as_meant));
        Ok(Some(Self::new(folder.clone(), lines.join("\n").as_bytes())))
    }

    /// What the last line that matches says.
    fn names(&self, path: &RelPath, is_folder: bool) -> Option<bool> {
        let path = path.as_path().strip_prefix(&self.folder).ok()?.as_os_str().as_bytes();
        let name_at = path.iter().rposition(|&byte| byte == b'/').map(|slash| slash + 1);
        let matches = |pattern: &&Pattern| {
            let (case, mode) = (Case::Sensitive, Mode::NO_MATCH_SLASH_LITERAL);
            pattern.matches_repo_relative_path(path.into(), name_at, Some(is_folder), case, mode)
        };
        self.patterns.iter().rfind(matches).map(|pattern| !pattern.is_negative())
    }
}

/// A line as its writer meant it. Git would match nothing with one that is indented, starts with `./`, or has
/// backslashes between its folders.
fn as_meant(line: &str) -> String {
    let (line, mut meant) = (line.trim_start(), String::new());
    for (at, letter) in line.char_indices() {
        let escapes = || line[at + 1..].starts_with(|next| r" #!*?[]\".contains(next));
        meant.push(if letter == '\\' && !meant.ends_with('\\') && !escapes() {
            '/'
        } else {
            letter
        });
    }
    match meant.split_once("./") {
        Some((sign @ ("" | "!"), rest)) => format!("{sign}/{rest}"),
        _ => meant,
    }
}

struct IncludeWalk<'a> {
    top: &'a Path,
    to: &'a Path,
    lists: Vec<IncludeList>,
    /// None of them lies in another.
    copied: Vec<RelPath>,
    environments: Vec<PathBuf>,
}

/// Copies those of the `ignored` paths, and of what lies below them, that the lists at the top and at `prefix` name.
/// Returns them, and a notice if something had to be left out.
pub(crate) fn copy(
    top: &Path,
    prefix: &RelPath,
    ignored: &[RelPath],
    to: &Path,
) -> Result<(Vec<RelPath>, Option<String>)> {
    let mut lists = Vec::from_iter(IncludeList::read(top, &RelPath::default())?);
    if *prefix != RelPath::default() {
        lists.extend(IncludeList::read(top, prefix)?);
    }
    let has_list = !lists.is_empty();
    lists.insert(0, IncludeList::new(RelPath::default(), ALWAYS.as_bytes()));
    let mut walk = IncludeWalk { top, to, lists, copied: Vec::new(), environments: Vec::new() };
    for path in ignored {
        // The innermost folder that a list mentions decides.
        let mut is_named = false;
        for above in path.ancestors() {
            let is_folder = true;
            is_named = walk.names(&above, is_folder, is_named);
        }
        let is_settings =
            [".claude", ".moorline"].iter().any(|name| path.as_path().iter().any(|it| it == *name));
        // With no list, there is no need to look through the likes of `node_modules`.
        walk.visit(path, is_named, has_list || is_settings)?;
    }
    let notice = (!walk.environments.is_empty()).then(|| {
        format!(
            "a Python virtual environment holds its own path, so it was not copied; make one with --setup: {}",
            list(&walk.environments)
        )
    });
    Ok((walk.copied, notice))
}

impl IncludeWalk<'_> {
    fn names(&self, path: &RelPath, is_folder: bool, otherwise: bool) -> bool {
        self.lists.iter().rev().find_map(|list| list.names(path, is_folder)).unwrap_or(otherwise)
    }

    fn visit(&mut self, path: &RelPath, is_in_named: bool, looks_inside: bool) -> Result<()> {
        let (source, copy) = (self.top.join(path), self.to.join(path));
        let Some(found) = source.symlink_metadata().if_present(&source)? else { return Ok(()) };
        let is_named = self.names(path, found.is_dir(), is_in_named);
        if is_named && self.copied.last().is_none_or(|last| !path.is_within(last)) {
            self.copied.push(path.clone());
        }
        if !found.is_dir() {
            if is_named {
                disk::create_parent(&copy)?;
                disk::copy(&source, &copy)?;
            }
        } else if source.join("pyvenv.cfg").exists() {
            self.environments.extend(is_named.then(|| path.as_path().into()));
        } else if is_named || looks_inside {
            // One that cannot be listed holds nothing that could be copied.
            for child in disk::list(&source).unwrap_or_default() {
                let name = child.file_name().unwrap_or_default();
                self.visit(&path.join(name.as_bytes()), is_named, looks_inside)?;
            }
        }
        Ok(())
    }
}
