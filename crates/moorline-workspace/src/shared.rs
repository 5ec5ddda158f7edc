//! The state that a handle and its sessions share.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering},
    },
};

use moorline_backend::SessionId;
use moorline_checkpoint::{CheckpointOptions, Checkpoints};
use moorline_mcp::{HubEvent, McpHub};
use parking_lot::Mutex;

use crate::{
    Session, WorkspaceError, WorkspaceOptions,
    config::{Configuration, LoadedFiles},
    edits::EditLock,
    navigation::Navigation,
    recorder::Bus,
    session::SessionState,
    setup::Setup,
    tools::LatestTools,
};

pub(crate) type Sessions = Mutex<BTreeMap<SessionId, Session>>;

pub(crate) struct Shared {
    pub(crate) setup: Arc<Setup>,
    pub(crate) config: Configuration,
    pub(crate) bus: Arc<Bus>,
    pub(crate) mcp: McpHub,
    pub(crate) checkpoints: Checkpoints,
    pub(crate) navigation: Arc<Navigation>,
    pub(crate) edit_lock: EditLock,
    pub(crate) latest_tools: Mutex<LatestTools>,
    pub(crate) roots: Mutex<BTreeMap<String, PathBuf>>,
    /// Weak, because sessions hold this.
    pub(crate) sessions: Weak<Sessions>,
    /// Who follows MCP changes. Apart from `sessions`, since a session may outlive its handle.
    pub(crate) followers: Mutex<Vec<Weak<SessionState>>>,
    pub(crate) draining: AtomicBool,
}

impl Shared {
    pub(crate) fn open(
        options: WorkspaceOptions,
        sessions: Weak<Sessions>,
    ) -> Result<Arc<Self>, WorkspaceError> {
        let mut setup = Setup::new(options)?;
        let LoadedFiles { config, variables, servers, navigation, notices } =
            LoadedFiles::load(&setup);
        setup.add_variables(variables);
        let (options, bus) = (&setup.options, Arc::new(Bus::default()));
        for notice in setup.notices.iter().cloned().chain(notices) {
            bus.notice(notice);
        }
        for folder in options.writable.iter().filter(|folder| !folder.exists()) {
            let what = if options.names_flags { "--allow-write" } else { "the writable folder" };
            bus.notice(format!("{what} {}: it does not exist", folder.display()));
        }
        let (trust, errors) = (config.trust, config.errors.len());
        tracing::debug!(root = ?options.root, ?trust, errors, "opened a workspace");

        let shared = Arc::new_cyclic(|weak: &Weak<Self>| {
            let weak = weak.clone();
            let observer = move |event| {
                if let Some(shared) = weak.upgrade() {
                    shared.on_mcp(event);
                }
            };
            Self {
                mcp: McpHub::new(setup.options.environment.clone(), observer),
                checkpoints: checkpoints(&setup),
                setup: Arc::new(setup),
                config,
                bus,
                navigation: Arc::new(navigation),
                edit_lock: EditLock::default(),
                latest_tools: Mutex::default(),
                roots: Mutex::default(),
                sessions,
                followers: Mutex::default(),
                draining: AtomicBool::new(false),
            }
        });
        shared.mcp.add_root(&shared.setup.options.root);
        for server in servers {
            shared.mcp.add(server);
        }
        Ok(shared)
    }

    fn on_mcp(&self, event: HubEvent) {
        match event {
            HubEvent::ServerLost { server, cause, .. } => {
                self.bus.notice(format!("MCP server `{server}` {cause}"));
            }
            HubEvent::ToolLeftOut { server, tool, cause, .. } => {
                self.bus.notice(format!("`{tool}` of MCP server `{server}` was left out: {cause}"));
            }
            _ => {
                let followers: Vec<_> =
                    self.followers.lock().iter().filter_map(Weak::upgrade).collect();
                for state in followers {
                    Session { state }.rebuild_tools();
                }
            }
        }
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.draining.load(Ordering::SeqCst)
    }
}

fn checkpoints(Setup { options, home, place, .. }: &Setup) -> Checkpoints {
    options.checkpoints.clone().unwrap_or_else(|| {
        let variable = |name: &str| options.environment.get(name).map(Into::into);
        let mut own = CheckpointOptions::new(home.join("checkpoints")).git_environment(variable);
        if let Some(metrics) = &options.metrics {
            own = own.metrics(metrics.checkpoints());
        }
        Checkpoints::new(place.hidden.iter().fold(own, CheckpointOptions::exclude))
    })
}
