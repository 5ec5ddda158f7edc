//! Gathers the files in which people instruct an agent, such as `AGENTS.md`, from wherever Claude Code and Codex look.

use std::{
    collections::HashSet,
    io::Read,
    path::{Path, PathBuf},
    sync::Arc,
};

use globset::GlobSet;
use parking_lot::Mutex;

use super::{imports, project_folders, rules};
use crate::{
    confine::{Confinement, real_path},
    recorder::Recorder,
    setup::Setup,
};

const MAX_FILE: usize = 64 * 1024;
/// The most bytes of instructions in the system prompt, and again in each call's result.
const MAX_TOTAL: usize = 256 * 1024;
const MAX_IMPORT_DEPTH: usize = 5;
const AGENTS_FILES: [&str; 2] = ["AGENTS.override.md", "AGENTS.md"];
const ABOVE_A_PROJECT: [&str; 4] =
    ["AGENTS.md", "CLAUDE.md", ".claude/settings.json", ".moorline/hooks.json"];

/// One session's instructions. Its methods block.
pub(crate) struct Instructions {
    setup: Arc<Setup>,
    place: Confinement,
    recorder: Arc<Recorder>,
    given: Mutex<GivenInstructions>,
    in_system_prompt: Mutex<GivenInstructions>,
}

/// Which instructions the model has been given.
#[derive(Clone, Default)]
struct GivenInstructions {
    /// The real paths of the files that have been dealt with.
    files: HashSet<PathBuf>,
    waiting: Vec<WaitingRule>,
}

/// A rule that is held back until the model works on one of its paths.
#[derive(Clone)]
struct WaitingRule {
    file: PathBuf,
    /// Where its patterns start.
    base: PathBuf,
    paths: GlobSet,
    reach: Confinement,
}

impl Instructions {
    pub(crate) fn new(setup: Arc<Setup>, place: Confinement, recorder: Arc<Recorder>) -> Self {
        Self { setup, place, recorder, given: Mutex::default(), in_system_prompt: Mutex::default() }
    }

    /// After a compaction, has the instructions that came with tool results given again, since the model no longer has
    /// those.
    pub(crate) fn forget_results(&self) {
        let kept = self.in_system_prompt.lock().clone();
        *self.given.lock() = kept;
    }

    /// The user's, then each folder's from the top of the repository down to the session's.
    pub(crate) fn at_start(&self) -> Vec<String> {
        let mut given = self.given.lock();
        *given = GivenInstructions::default();
        let mut reader = InstructionReader { owner: self, given: &mut given, sections: Vec::new() };
        let project = self.project();
        reader.add_users(&project.root);
        let folders: Vec<_> =
            self.place.folder.ancestors().take_while(|f| f.starts_with(&project.root)).collect();
        for folder in folders.into_iter().rev() {
            reader.add_folder(folder, &project);
        }
        reader.name_those_above(&project.root);
        *self.in_system_prompt.lock() = reader.given.clone();
        reader.sections
    }

    /// What applies to these absolute paths and has not been given yet.
    pub(crate) fn first_needed_for(&self, paths: &[PathBuf]) -> Vec<String> {
        let mut given = self.given.lock();
        let mut reader = InstructionReader { owner: self, given: &mut given, sections: Vec::new() };
        let mut project = None;
        let paths = paths.iter().map(|path| real_path(path));
        for path in paths.filter(|path| path.starts_with(&self.place.root)) {
            // Instructions inside an installed package are not the user's.
            let is_ours = |folder: &&Path| !folder.iter().any(|name| name == "node_modules");
            let below =
                path.ancestors().take_while(|folder| !self.place.folder.starts_with(folder));
            let folders: Vec<_> = below.filter(is_ours).filter(|folder| folder.is_dir()).collect();
            for folder in folders.into_iter().rev() {
                reader.add_folder(folder, project.get_or_insert_with(|| self.project()));
            }
            let applies = |rule: &mut WaitingRule| {
                path.strip_prefix(&rule.base).is_ok_and(|path| rule.paths.is_match(path))
            };
            for rule in reader.given.waiting.extract_if(.., applies).collect::<Vec<_>>() {
                reader.add(&rule.file, &rule.reach, 0);
            }
        }
        reader.sections
    }

    /// How far a project's instructions may reach: its repository. A cloned file may be a link to one of the user's
    /// secrets, or import one.
    fn project(&self) -> Confinement {
        let root = project_folders(&self.place.root, self.setup.tilde()).swap_remove(0);
        Confinement { root, ..self.place.clone() }
    }
}

struct InstructionReader<'a> {
    owner: &'a Instructions,
    given: &'a mut GivenInstructions,
    sections: Vec<String>,
}

impl InstructionReader<'_> {
    fn add_users(&mut self, top: &Path) {
        let (options, place) = (&self.owner.setup.options, &self.owner.place);
        let hidden = place.hidden.iter().filter(|path| Some(*path) != options.config_dir.as_ref());
        let reach =
            Confinement { confined: false, hidden: hidden.cloned().collect(), ..place.clone() };
        if let Some(home) = &options.user_home {
            let folder = |variable, usual| {
                let moved = options.environment.get(variable).filter(|path| path.starts_with('/'));
                moved.map_or_else(|| home.join(usual), PathBuf::from)
            };
            let claude = folder("CLAUDE_CONFIG_DIR", ".claude");
            self.add(Path::new("/etc/claude-code/CLAUDE.md"), &reach, 0);
            self.add(&claude.join("CLAUDE.md"), &reach, 0);
            self.add_rules(&claude.join("rules"), top, &reach);
            self.add_agents_file(&folder("CODEX_HOME", ".codex"), &reach);
        }
        if let Some(config) = &options.config_dir {
            self.add(&config.join("AGENTS.md"), &reach, 0);
        }
    }

    /// Gives a notice for each file of configuration above the project. Those are not read, even from a submodule, but
    /// someone may count on them.
    fn name_those_above(&self, top: &Path) {
        let home = self.owner.setup.tilde().map(real_path);
        let folders = top.ancestors().skip(1).take_while(|above| Some(*above) != home.as_deref());
        let files = folders.flat_map(|folder| ABOVE_A_PROJECT.map(|name| folder.join(name)));
        for file in files.filter(|file| file.is_file()) {
            self.notice(format!(
                "{} was ignored: it is above the project in {}",
                file.display(),
                top.display()
            ));
        }
    }

    fn add_folder(&mut self, folder: &Path, reach: &Confinement) {
        let claude = folder.join("CLAUDE.md");
        match self.add_agents_file(folder, reach) {
            Some((agents, text)) => self.add_beside(&claude, &agents, &text, reach),
            None => self.add(&claude, reach, 0),
        }
        self.add(&folder.join(".claude/CLAUDE.md"), reach, 0);
        self.add_rules(&folder.join(".claude/rules"), folder, reach);
        self.add(&folder.join("CLAUDE.local.md"), reach, 0);
    }

    /// Adds the first that says anything, and returns it.
    fn add_agents_file(&mut self, folder: &Path, reach: &Confinement) -> Option<(PathBuf, String)> {
        let mut files = AGENTS_FILES.into_iter().map(|name| folder.join(name));
        let (file, text) =
            files.find_map(|file| self.read(&file, reach).map(|text| (file, text)))?;
        self.add(&file, reach, 0);
        Some((file, text))
    }

    /// Adds a `CLAUDE.md` only if it imports the `AGENTS.md` beside it. Otherwise it mostly says the same.
    fn add_beside(&mut self, claude: &Path, agents: &Path, agents_text: &str, reach: &Confinement) {
        let Some(text) = self.read(claude, reach) else { return };
        if imports::named_in(&text).iter().any(|name| name.trim_start_matches("./") == "AGENTS.md")
        {
            self.add(claude, reach, 0);
        } else if text.trim() != agents_text.trim() && self.given.files.insert(real_path(claude)) {
            self.notice(format!(
                "{} was left out for {}; with a line `@AGENTS.md` in it, both are used",
                self.title(claude),
                self.title(agents)
            ));
        }
    }

    fn add_rules(&mut self, folder: &Path, base: &Path, reach: &Confinement) {
        let (files, notice) = rules::files_in(folder);
        if let Some(notice) = notice {
            self.notice(notice);
        }
        for file in files {
            let is_known = self.given.files.contains(&real_path(&file))
                || self.given.waiting.iter().any(|rule| rule.file == file);
            let Some(text) = (!is_known).then(|| self.read(&file, reach)).flatten() else {
                continue;
            };
            match rules::paths_of(&text) {
                None => self.add(&file, reach, 0),
                Some(paths) => {
                    let (base, reach) = (base.to_owned(), reach.clone());
                    self.given.waiting.push(WaitingRule { file, base, paths, reach });
                }
            }
        }
    }

    /// Adds a file once, and after it the files that it imports, which may reach no further than it.
    fn add(&mut self, file: &Path, reach: &Confinement, depth: usize) {
        let Some(text) = self.read(file, reach) else { return };
        let (real, title) = (real_path(file), self.title(file));
        if !self.given.files.insert(real.clone()) {
            return;
        }
        if text.len() > MAX_FILE {
            self.notice(format!("only the first 64 KiB of {title} are used"));
        }
        let text = text[..text.floor_char_boundary(MAX_FILE)].trim();
        if self.sections.iter().map(String::len).sum::<usize>() + text.len() > MAX_TOTAL {
            return self.notice(format!("{title} was left out: the instructions are over 256 KiB"));
        }
        self.sections.push(format!("# Instructions from {title}\n\n{text}"));
        for name in imports::named_in(text) {
            let path = match (name.strip_prefix("~/"), self.owner.setup.tilde()) {
                (Some(rest), Some(home)) => home.join(rest),
                _ => PathBuf::from(&name),
            };
            // Beside a link, or else beside the file that it leads to.
            let folders = [file, &real].into_iter().filter_map(Path::parent);
            match folders.map(|folder| folder.join(&path)).find(|path| path.is_file()) {
                Some(path) if depth < MAX_IMPORT_DEPTH => self.add(&path, reach, depth + 1),
                Some(_) => {
                    self.notice(format!("{title}: @{name} was left out: imports go only five deep"))
                }
                None if name.ends_with(".md") => {
                    self.notice(format!("{title}: @{name} does not exist"))
                }
                // Such as a person's handle, or a package's scope.
                None => {}
            }
        }
    }

    /// `None` for a file that is missing, blank or reported.
    fn read(&self, file: &Path, reach: &Confinement) -> Option<String> {
        if !file.exists() || file.is_dir() {
            return None;
        }
        let read = || {
            let path = reach.resolve(file).map_err(|error| error.to_string())?;
            let mut bytes = Vec::new();
            // Enough to show that there is too much, in UTF-16 too.
            let limit = 2 * MAX_FILE as u64 + 4;
            let read = path.open_file().and_then(|file| file.take(limit).read_to_end(&mut bytes));
            read.map_err(|error| format!("{path}: {error}"))?;
            match encoding_rs::UTF_8.decode(&bytes) {
                (text, ..) if text.contains('\0') => Err(format!("{path} is not text")),
                (text, _, is_damaged) => {
                    if is_damaged && (bytes.len() as u64) < limit {
                        self.notice(format!(
                            "some characters of {path} were lost; save it as UTF-8"
                        ));
                    }
                    Ok(text.replace("\r\n", "\n"))
                }
            }
        };
        let text = read().map_err(|why| self.notice(format!("instructions were left out: {why}")));
        text.ok().filter(|text| !text.trim().is_empty())
    }

    fn title(&self, file: &Path) -> String {
        let config = self.owner.setup.options.config_dir.as_deref();
        match config.and_then(|config| file.strip_prefix(config).ok()) {
            Some(name) => format!("the user's {}", name.display()),
            None => file.strip_prefix(&self.owner.place.root).unwrap_or(file).display().to_string(),
        }
    }

    fn notice(&self, text: String) {
        self.owner.recorder.notice(text);
    }
}
