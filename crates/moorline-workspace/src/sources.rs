//! Which files configure a workspace, and how far each is believed.

use std::{
    fs,
    path::{Path, PathBuf},
};

use moorline_config::ConfigError;
use moorline_hooks::{HookRegistry, Origin};
use moorline_mcp::{ServerConfig, ServerFile};

use crate::{
    Trust, WorkspaceOptions, confine::Confinement, navigation::Navigation, skills::Skills,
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

const PROJECT_HOOKS: [&str; 4] = [
    ".moorline/hooks.json",
    ".moorline/hooks",
    ".claude/settings.json",
    ".claude/settings.local.json",
];

#[derive(Default)]
pub(crate) struct Sources {
    pub(crate) hooks: HookRegistry,
    /// Of two with one name, the later wins.
    pub(crate) servers: Vec<ServerConfig>,
    pub(crate) skills: Skills,
    pub(crate) navigation: Navigation,
    pub(crate) errors: Vec<ConfigError>,
    pub(crate) notices: Vec<String>,
}

impl Sources {
    pub(crate) fn load(options: &WorkspaceOptions, project: &Confinement, trust: Trust) -> Self {
        let mut sources = Self::default();
        sources.load_user(options);
        sources.load_project(options, project, trust);
        #[cfg(feature = "lsp")]
        sources.navigation.servers.load(options, trust, &mut sources.errors);
        sources.errors.extend_from_slice(sources.hooks.errors());
        sources
    }

    fn load_user(&mut self, options: &WorkspaceOptions) {
        if let Some(home) = &options.user_home {
            self.hooks.load(&home.join(".claude/settings.json"), Origin::User);
            for skills in [".claude/skills", ".agents/skills"] {
                self.skills.load(&home.join(skills), None, &mut self.errors);
            }
        }
        if let Some(config) = &options.config_dir {
            for source in ["hooks.json", "hooks"] {
                self.hooks.load(&config.join(source), Origin::User);
            }
            for plugin in subfolders(&config.join("plugins")) {
                self.load_plugin(options, &plugin, Origin::User);
            }
            for file in [".mcp.json", "mcp.json"] {
                self.add_servers(ServerFile::load(
                    &config.join(file),
                    &options.root,
                    &options.environment,
                ));
            }
            self.skills.load(&config.join("skills"), None, &mut self.errors);
        }
    }

    fn load_project(&mut self, options: &WorkspaceOptions, project: &Confinement, trust: Trust) {
        let root = &options.root;
        let origin = if trust == Trust::Trusted { Origin::TrustedProject } else { Origin::Project };
        // In the user's home, `.claude/settings.json` is the user's own and is loaded already.
        let is_home = || {
            options.user_home.as_ref().and_then(|h| h.canonicalize().ok()).as_ref() == Some(root)
        };
        for source in PROJECT_HOOKS {
            if source != ".claude/settings.json" || !is_home() {
                self.hooks.load(&root.join(source), origin);
            }
        }
        let (servers, plugins) =
            (root.join(".mcp.json"), subfolders(&root.join(".moorline/plugins")));
        if trust == Trust::Trusted {
            for plugin in plugins {
                self.load_plugin(options, &plugin, origin);
            }
            self.add_servers(ServerFile::load(&servers, root, &options.environment));
        } else if servers.exists() || !plugins.is_empty() {
            let why = if trust == Trust::Changed {
                "has changed since it was trusted"
            } else {
                "is not trusted"
            };
            self.notices.push(format!(
                "this project's MCP servers and plugins were not started: its configuration {why}; \
                 look it over, then run `moorline trust`"
            ));
        }
        for skills in [".claude/skills", ".agents/skills", ".moorline/skills"] {
            self.skills.load(&root.join(skills), Some(project), &mut self.errors);
        }
    }

    fn load_plugin(&mut self, options: &WorkspaceOptions, folder: &Path, origin: Origin) {
        self.hooks.load_plugin(folder, origin);
        self.skills.load(&folder.join("skills"), None, &mut self.errors);
        let mut env = options.environment.clone();
        for name in ["CLAUDE_PLUGIN_ROOT", "MOORLINE_PLUGIN_ROOT"] {
            env.insert(name.into(), folder.to_string_lossy().into());
        }
        self.add_servers(ServerFile::load(&folder.join(".mcp.json"), &options.root, &env));
    }

    fn add_servers(&mut self, file: ServerFile) {
        self.servers.extend(file.servers);
        self.errors.extend(file.errors);
    }
}

pub(crate) fn subfolders(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut folders: Vec<_> = entries.map(|entry| entry.path()).filter(|p| p.is_dir()).collect();
    folders.sort();
    folders
}
