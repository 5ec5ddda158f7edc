//! Loads the files that configure a workspace, and decides how far each is trusted.

mod claude_settings;
mod front_matter;
mod imports;
mod instructions;
mod rules;
mod skills;
mod trust;

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use claude_settings::ClaudeSettings;
pub(crate) use instructions::Instructions;
use moorline_config::ConfigError;
use moorline_hooks::{HookRegistry, HookSet, Origin};
use moorline_mcp::{ServerConfig, ServerFile};
use moorline_policy::Rules;
use parking_lot::Mutex;
pub(crate) use skills::Skills;
pub(crate) use trust::sha256_hex;
pub use trust::{Trust, TrustStore};

use crate::{
    confine::{Confinement, real_path},
    environment::{Variables, scrub},
    error::Optional,
    navigation::Navigation,
    setup::Setup,
};

/// Everything in a project that can make a program run. A grant covers these, and `files` does not
/// write them.
pub(crate) const PROJECT_CONFIGURATION: [&str; 9] = [
    ".claude/hooks",
    ".claude/settings.json",
    ".claude/settings.local.json",
    ".mcp.json",
    ".moorline/config.toml",
    ".moorline/hooks",
    ".moorline/hooks.json",
    ".moorline/lsp.json",
    ".moorline/plugins",
];

pub(crate) const SETTINGS: [&str; 2] = [".claude/settings.json", ".claude/settings.local.json"];
const SKILLS: [&str; 3] = [".codex/skills", ".claude/skills", ".agents/skills"];
/// What people write for other agents, and nothing here reads.
const UNREAD: [&str; 3] = [".claude/agents", ".claude/commands", ".codex/config.toml"];

/// The folders whose configuration applies to work in `folder`: each one from the top of its git
/// repository down to itself, or itself alone. `folder` must have no links in it. Blocks.
///
/// A repository that starts at the user's `home` keeps dotfiles and is no project, and one that
/// belongs to another user than `folder` does is not believed.
pub fn project_folders(folder: &Path, home: Option<&Path>) -> Vec<PathBuf> {
    let home = home.map(real_path);
    let owner =
        |path: &Path| path.symlink_metadata().or_log("look at", path).map(|found| found.uid());
    let mut folders = Vec::new();
    for above in folder.ancestors().take_while(|above| Some(*above) != home.as_deref()) {
        folders.insert(0, above.to_owned());
        match owner(&above.join(".git")) {
            None => {}
            found if found == owner(folder) => return folders,
            Some(_) => break,
        }
    }
    vec![folder.to_owned()]
}

pub(crate) fn trust_of(setup: &Setup, folder: &Path) -> Trust {
    let original = setup.original_of(folder);
    setup.options.trust.as_ref().map_or(Trust::Untrusted, |grants| grants.status(&original))
}

/// Whether the hooks of `folder` may run unconfined. They run in a private copy, so its scripts must be the trusted ones too.
pub(crate) fn trusts_scripts_in(setup: &Setup, folder: &Path) -> bool {
    let original = setup.original_of(folder);
    trust_of(setup, folder) == Trust::Trusted
        && (original == folder || trust::has_same_configuration(folder, &original))
}

/// What a handle keeps of its configuration.
pub(crate) struct Configuration {
    /// Of the root's own files.
    pub(crate) trust: Trust,
    pub(crate) hooks: Mutex<HookRegistry>,
    /// Those of `hooks` that came from files.
    loaded_hooks: HookSet,
    pub(crate) rules: Rules,
    /// Why an ask or a deny rule is not among them.
    pub(crate) lost_rules: Vec<String>,
    pub(crate) skills: Arc<Skills>,
    pub(crate) errors: Vec<ConfigError>,
}

impl Configuration {
    /// Whether the files still give the same guards, trust and errors. Blocks.
    pub(crate) fn is_current(&self, setup: &Setup) -> bool {
        let now = LoadedFiles::load(setup).config;
        now.loaded_hooks == self.loaded_hooks
            && now.rules == self.rules
            && now.trust == self.trust
            && now.errors == self.errors
    }
}

/// Everything that was loaded from the user's and the project's files.
pub(crate) struct LoadedFiles {
    pub(crate) config: Configuration,
    pub(crate) variables: Variables,
    /// Of two with one name, the later wins.
    pub(crate) servers: Vec<ServerConfig>,
    pub(crate) navigation: Navigation,
    pub(crate) notices: Vec<String>,
}

impl LoadedFiles {
    pub(crate) fn load(setup: &Setup) -> Self {
        let folders = project_folders(&setup.options.root, setup.tilde());
        let mut trust: Vec<_> = folders.iter().map(|folder| trust_of(setup, folder)).collect();
        loop {
            let sources = Loader::new(setup, &folders[0]).load(&folders, &trust);
            // The files may have changed while they were being read.
            let mut has_changed = false;
            for (folder, trust) in folders.iter().zip(&mut trust) {
                if *trust == Trust::Trusted && trust_of(setup, folder) != Trust::Trusted {
                    (*trust, has_changed) = (Trust::Changed, true);
                }
            }
            if !has_changed {
                return sources;
            }
        }
    }
}

struct Loader<'a> {
    setup: &'a Setup,
    /// The whole repository. A project's files may not lead out of it.
    project: Confinement,
    hooks: HookRegistry,
    rules: Rules,
    lost_rules: Vec<String>,
    skills: Skills,
    errors: Vec<ConfigError>,
    variables: Variables,
    servers: Vec<ServerConfig>,
    navigation: Navigation,
    notices: Vec<String>,
}

impl<'a> Loader<'a> {
    fn new(setup: &'a Setup, top: &Path) -> Self {
        Self {
            setup,
            project: Confinement { root: top.into(), ..setup.place.clone() },
            hooks: HookRegistry::new(),
            rules: Rules::new(),
            lost_rules: Vec::new(),
            skills: Skills::default(),
            errors: Vec::new(),
            variables: Variables::new(),
            servers: Vec::new(),
            navigation: Navigation::default(),
            notices: Vec::new(),
        }
    }

    fn load(mut self, folders: &[PathBuf], trust: &[Trust]) -> LoadedFiles {
        self.load_user();
        for (folder, &trust) in folders.iter().zip(trust) {
            self.load_project(folder, trust);
        }
        if !self.navigation.has_language_servers() {
            // There is then no `lsp` tool to say it when it matters.
            self.notices.extend(self.navigation.withheld.take());
        }
        let Self {
            hooks,
            rules,
            lost_rules,
            skills,
            mut errors,
            variables,
            servers,
            navigation,
            notices,
            ..
        } = self;
        errors.extend_from_slice(hooks.errors());
        let trust = trust.last().copied().unwrap_or(Trust::Untrusted);
        let config = Configuration {
            trust,
            loaded_hooks: hooks.snapshot(),
            hooks: hooks.into(),
            rules,
            lost_rules,
            skills: skills.into(),
            errors,
        };
        LoadedFiles { config, variables, servers, navigation, notices }
    }

    fn load_user(&mut self) {
        let options = &self.setup.options;
        // The user's links may lead anywhere, such as into a folder of dotfiles.
        let reach = Confinement { confined: false, ..self.project.clone() };
        if let Some(home) = &options.user_home {
            let settings = home.join(SETTINGS[0]);
            self.hooks.load(&settings, Origin::User);
            let is_trusted = true;
            let variables = self.read_settings(&settings, &home.join(".claude"), is_trusted);
            self.variables.extend(variables);
            for skills in SKILLS {
                self.skills.load(&home.join(skills), &reach, Origin::User, &mut self.errors);
            }
        }
        if let Some(config) = &options.config_dir {
            for source in ["hooks.json", "hooks"] {
                self.hooks.load(&config.join(source), Origin::User);
            }
            for plugin in subfolders(&config.join("plugins")) {
                self.hooks.load_plugin(&plugin, Origin::User);
                self.load_plugin(&plugin, &options.root, &reach);
            }
            for file in [".mcp.json", "mcp.json"] {
                self.load_servers(&config.join(file), &options.root, None);
            }
            self.skills.load(&config.join("skills"), &reach, Origin::User, &mut self.errors);
            self.navigation.load_servers(config, &mut self.errors);
        }
    }

    fn load_project(&mut self, folder: &Path, trust: Trust) {
        let options = &self.setup.options;
        let is_trusted = trust == Trust::Trusted;
        let origin = if is_trusted { Origin::TrustedProject } else { Origin::Project };
        // In the user's home, these files are the user's own and are loaded already.
        let is_home = options.user_home.as_deref() == Some(folder);

        // What can make a program run, or stop one, is read from the user's own folder and not from a copy.
        let original = self.setup.original_of(folder);

        let (mut hooks, mut variables) = (HookRegistry::new(), Variables::new());
        for source in [".moorline/hooks.json", ".moorline/hooks"] {
            hooks.load(&original.join(source), origin);
        }
        for settings in SETTINGS.into_iter().skip(usize::from(is_home)) {
            hooks.load(&original.join(settings), origin);
            // Relative, since a task's rules go with it to other machines.
            let levels = options.root.strip_prefix(folder).into_iter().flat_map(Path::iter);
            let project = PathBuf::from_iter(levels.map(|_| ".."));
            variables.extend(self.read_settings(&original.join(settings), &project, is_trusted));
        }
        let (own, servers) = (original.join(".moorline"), original.join(".mcp.json"));
        let plugins = subfolders(&own.join("plugins"));
        if is_trusted {
            self.variables.extend(variables);
            for plugin in plugins {
                hooks.load_plugin(&plugin, origin);
                let root = self.setup.original_of(&self.project.root);
                self.load_plugin(&plugin, folder, &Confinement { root, ..self.project.clone() });
            }
            self.load_servers(&servers, folder, None);
            self.navigation.load_servers(&own, &mut self.errors);
        } else {
            if cfg!(feature = "lsp") && own.join("lsp.json").exists() {
                let notice =
                    self.untrusted_notice(folder, trust, "language servers were not started");
                self.navigation.withheld = Some(notice);
            }
            if servers.exists() || !plugins.is_empty() {
                let what = "MCP servers and plugins were not started";
                self.notices.push(self.untrusted_notice(folder, trust, what));
            }
            if !variables.is_empty() {
                self.notices.push(self.untrusted_notice(folder, trust, "`env` was not set"));
            }
        }
        self.hooks.append(hooks, Some(folder).filter(|folder| *folder != options.root));

        let others = if is_home { &[][..] } else { &SKILLS };
        for skills in others.iter().chain(&[".moorline/skills"]) {
            self.skills.load(
                &folder.join(skills),
                &self.project,
                Origin::Project,
                &mut self.errors,
            );
        }
        let unread = UNREAD.into_iter().filter(|name| folder.join(name).exists()).map(String::from);
        let unread = Vec::from_iter(unread.chain(misnamed_in(&original.join(".moorline"))));
        if !unread.is_empty() {
            let (folder, names) = (folder.display(), unread.join(", "));
            self.notices.push(format!("{folder}: Moorline does not read {names}"));
        }
    }

    /// The notice that `what` did not happen because the project is not trusted.
    fn untrusted_notice(&self, folder: &Path, trust: Trust, what: &str) -> String {
        let why = if trust == Trust::Changed {
            "has changed since it was trusted"
        } else {
            "is not trusted"
        };
        let place = if folder == self.setup.options.root {
            String::new()
        } else {
            format!(" in {}", self.setup.original_of(folder).display())
        };
        let remedy = if self.setup.options.names_flags {
            "; look it over, then run `moorline trust`"
        } else {
            ""
        };
        format!("this project's {what}: its configuration {why}{remedy}{place}")
    }

    /// Adds the rules of a Claude Code settings file, whose paths start at `project`, and returns its `env`.
    fn read_settings(&mut self, file: &Path, project: &Path, is_trusted: bool) -> Variables {
        let settings = ClaudeSettings::read(file);
        let rules = settings.rules(is_trusted, |problem, loses_guard| {
            let error = ConfigError::new(file, problem);
            self.lost_rules.extend(loses_guard.then(|| error.to_string()));
            self.errors.push(error);
        });
        self.rules = std::mem::take(&mut self.rules).and(rules, project);
        settings.variables(|problem| self.errors.push(ConfigError::new(file, problem)))
    }

    /// Adds a plugin's skills and servers.
    fn load_plugin(&mut self, plugin: &Path, project: &Path, reach: &Confinement) {
        self.skills.load(&plugin.join("skills"), reach, Origin::TrustedProject, &mut self.errors);
        self.load_servers(&plugin.join(".mcp.json"), project, Some(plugin));
    }

    fn load_servers(&mut self, file: &Path, project: &Path, plugin: Option<&Path>) {
        let mut env = self.setup.given_environment.clone();
        env.extend(self.variables.clone());
        scrub(&mut env, &self.setup.secrets);
        if let Some(plugin) = plugin {
            for name in ["CLAUDE_PLUGIN_ROOT", "MOORLINE_PLUGIN_ROOT"] {
                env.insert(name.into(), plugin.to_string_lossy().into());
            }
        }
        let file = ServerFile::load(file, project, &env);
        self.servers.extend(file.servers);
        self.errors.extend(file.errors);
    }
}

pub(crate) fn subfolders(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let entries = entries.or_log("list a folder", folder).into_iter().flatten();
    let mut folders: Vec<_> = entries.map(|entry| entry.path()).filter(|p| p.is_dir()).collect();
    folders.sort();
    folders
}

/// The entries of a project's `.moorline` that look like configuration but have no name that is read, such as
/// `hook.json` or `config.yaml`. Blocks.
fn misnamed_in(folder: &Path) -> Vec<String> {
    const READ: [&str; 6] = ["config.toml", "hooks", "hooks.json", "lsp.json", "plugins", "skills"];
    const STEMS: [&str; 7] = ["config", "hook", "lsp", "mcp", "plugin", "setting", "skill"];
    let mut names = Vec::new();
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        let stem =
            Path::new(&name).file_stem().unwrap_or_default().to_string_lossy().to_lowercase();
        if !READ.contains(&&*name) && STEMS.contains(&stem.trim_end_matches('s')) {
            names.push(format!(".moorline/{name}"));
        }
    }
    names.sort();
    names
}

#[test]
fn files_that_are_almost_configuration_are_named() {
    let folder = tempfile::tempdir().unwrap();
    for name in
        ["hook.json", "config.yaml", "config.toml", "hooks.json", "hooks.json.bak", "guard.sh"]
    {
        std::fs::write(folder.path().join(name), "").unwrap();
    }
    assert_eq!(misnamed_in(folder.path()), [".moorline/config.yaml", ".moorline/hook.json"]);
}
