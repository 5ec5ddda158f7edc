//! Reads a path as the model meant it.
//!
//! A model writes paths for the shell and for the file tools alike. What only a shell would expand is
//! expanded here too, or refused; it never becomes a file of that name.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use crate::{
    confine::{ConfinedPath, Confinement, LastLink},
    scratch::Scratch,
    setup::Setup,
    terminal::Terminal,
    tools::ToolError,
};

/// Resolves the paths in one session's calls.
pub(crate) struct Paths {
    pub(crate) setup: Arc<Setup>,
    pub(crate) place: Confinement,
    pub(crate) scratch: Arc<Scratch>,
    pub(crate) terminal: Arc<Terminal>,
}

impl Paths {
    /// The folders from which rules read a call's paths.
    pub(crate) fn place_for_rules(&self) -> moorline_policy::Place {
        let mut place = moorline_policy::Place::new(&self.place.root);
        place.shell_folder = self.terminal.folder().unwrap_or_else(|| self.place.folder.clone());
        place.home = self.setup.tilde().map(Into::into);
        place.copy.clone_from(&self.setup.options.copy);
        place
    }

    /// Whether [`expand`](Self::expand) may have work to do.
    pub(crate) fn may_expand(path: &str) -> bool {
        path.starts_with(['~', '$'])
    }

    /// Puts the folder in the place of a leading `~`, `$HOME`, `$TMPDIR` or `$PWD`. Blocks.
    pub(crate) fn expand(&self, path: &str) -> Result<String, ToolError> {
        let (first, rest) = path.split_at(path.find('/').unwrap_or(path.len()));
        let folder = match (first, self.setup.tilde()) {
            ("~" | "$HOME" | "${HOME}", Some(home)) => home.to_owned(),
            // With no home of the user's, the shell is given this one.
            ("~" | "$HOME" | "${HOME}" | "$TMPDIR" | "${TMPDIR}", _) => self.scratch.path()?,
            ("$PWD" | "${PWD}", _) => self.shell_elsewhere().unwrap_or(self.place.folder.clone()),
            _ => return Ok(path.into()),
        };
        Ok(format!("{}{rest}", folder.display()))
    }

    /// The shell's folder, unless that is where relative paths start.
    pub(crate) fn shell_elsewhere(&self) -> Option<PathBuf> {
        self.terminal.folder().filter(|folder| *folder != self.place.folder)
    }

    /// A remark on where a relative path led, if the shell would have taken it elsewhere.
    pub(crate) fn doubt_about(&self, given: &Path) -> Option<String> {
        let shell = self.shell_elsewhere().filter(|_| given.is_relative())?;
        let whole: PathBuf = self.place.folder.join(given).components().collect();
        // One that leads into the shell's folder was plainly written from the working folder.
        let is_plain = whole.starts_with(&shell) && shell.starts_with(&self.place.folder);
        (!is_plain).then(|| {
            let (given, whole, shell) = (given.display(), whole.display(), shell.display());
            format!("`{given}` is {whole}: paths here do not start at {shell}, where the shell is")
        })
    }

    /// Refuses a relative path that names an existing file from the shell's folder. Blocks.
    pub(crate) fn refuse_if_ambiguous(&self, given: &Path) -> Result<(), String> {
        let names_another = self.shell_elsewhere().is_some_and(|shell| shell.join(given).is_file());
        match self.doubt_about(given).filter(|_| names_another) {
            Some(doubt) => Err(format!(
                "{doubt} and has a file of that name; send the whole path of the one that you mean"
            )),
            None => Ok(()),
        }
    }

    /// Blocks.
    pub(crate) fn resolve(&self, given: &Path) -> Result<ConfinedPath, ToolError> {
        self.refuse_shell_syntax(given)?;
        Ok(self.with_scratch().resolve(given)?)
    }

    /// Blocks.
    pub(crate) fn resolve_for_write(
        &self,
        given: &Path,
        last_link: LastLink,
    ) -> Result<ConfinedPath, ToolError> {
        self.refuse_shell_syntax(given)?;
        Ok(self.with_scratch().resolve_for_write(given, last_link)?)
    }

    fn with_scratch(&self) -> Confinement {
        Confinement { scratch: self.scratch.path_if_made(), ..self.place.clone() }
    }

    /// Refuses a path with a wildcard, a variable or the like. A name that exists is taken as it is, however odd.
    /// Blocks.
    pub(crate) fn refuse_shell_syntax(&self, given: &Path) -> Result<(), ToolError> {
        let is_set = |name: &str| self.terminal.has_variable(name);
        if shell_syntax(&given.to_string_lossy(), is_set).is_none() {
            return Ok(());
        }
        let exists = |start: &&Path| self.place.folder.join(start).symlink_metadata().is_ok();
        let existing = given.ancestors().find(exists).unwrap_or(Path::new(""));
        let missing = given.strip_prefix(existing).unwrap_or(given);
        match shell_syntax(&missing.to_string_lossy(), is_set) {
            None => Ok(()),
            Some(what) => Err(ToolError::Failed(format!(
                "`{}` has {what}, which this tool does not interpret. Send the plain path of one file or \
                 folder. If that really is its name, create it with the shell first",
                given.display()
            ))),
        }
    }
}

/// What in a path only a shell would understand. Names such as `[slug].tsx`, `$id.tsx`, `{{name}}` and
/// `Outer$Inner.class` are in real use, and pass.
fn shell_syntax(path: &str, is_set: impl Fn(&str) -> bool) -> Option<&'static str> {
    let is_variable = |rest: &str| {
        let end = rest.find(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        let name = &rest[..end.unwrap_or(rest.len())];
        let is_upper =
            name.starts_with(|c: char| c.is_ascii_uppercase()) && name == name.to_uppercase();
        rest.starts_with('{') || is_upper || (!name.is_empty() && is_set(name))
    };
    let is_list = |rest: &str| rest.split_once('}').is_some_and(|(inner, _)| inner.contains(','));
    let is_quoted = |text: &str| {
        ['"', '\''].iter().any(|&q| text.len() > 1 && text.starts_with(q) && text.ends_with(q))
    };
    let found = [
        (path.starts_with('~') && !path.starts_with("~$"), "a `~`"),
        (path.contains("$(") || path.contains('`'), "a command substitution"),
        (path.split('$').skip(1).any(is_variable), "a variable"),
        (path.contains(['*', '?']), "a wildcard"),
        (path.split('{').skip(1).any(is_list), "a list in braces"),
        (path.contains('\\'), "a backslash"),
        (is_quoted(path) || path.split('/').any(is_quoted), "quotes"),
        (path.trim() != path, "white space around it"),
        (path.starts_with("file:/"), "the form of a URL"),
    ];
    found.into_iter().find_map(|(is_found, what)| is_found.then_some(what))
}
