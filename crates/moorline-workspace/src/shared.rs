//! What a handle and its sessions have in common.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicBool, Ordering},
    },
};

use moorline_backend::Secrets;
use moorline_backend::SessionId;
use moorline_checkpoint::{CheckpointOptions, Checkpoints};
use moorline_config::ConfigError;
use moorline_hooks::HookRegistry;
use moorline_mcp::{HubEvent, McpHub};
use parking_lot::Mutex;
use tempfile::TempDir;
use tokio::sync::broadcast;

use crate::{
    Session, Trust, WorkspaceError, WorkspaceEvent, WorkspaceMetrics, WorkspaceOptions,
    confine::{Confinement, real_folder, real_path},
    environment::{gather_secrets, scrub},
    jail::{self, Enforcement},
    navigation::Navigation,
    recorder::push_once,
    session::State,
    skills::Skills,
    sources::Sources,
};

/// Room for one event from each of several thousand sessions.
const BUS_CAPACITY: usize = 4096;

pub(crate) type Sessions = Mutex<BTreeMap<SessionId, Session>>;

pub(crate) struct Shared {
    /// With its root and folders made real, and its environment scrubbed.
    pub(crate) options: WorkspaceOptions,
    pub(crate) secrets: Secrets,
    pub(crate) place: Confinement,
    pub(crate) trust: Trust,
    pub(crate) enforcement: Enforcement,
    pub(crate) hooks: Mutex<HookRegistry>,
    pub(crate) skills: Skills,
    pub(crate) mcp: McpHub,
    pub(crate) checkpoints: Checkpoints,
    pub(crate) navigation: Navigation,
    pub(crate) errors: Vec<ConfigError>,
    /// Only ever added to, so a session can remember how many it has passed on.
    pub(crate) notices: Mutex<Vec<String>>,
    pub(crate) roots: Mutex<BTreeMap<String, PathBuf>>,
    /// Weak, because sessions hold this.
    pub(crate) sessions: Weak<Sessions>,
    /// Who follows MCP changes. Apart from `sessions`, since a session may outlive its handle.
    pub(crate) followers: Mutex<Vec<Weak<State>>>,
    pub(crate) draining: AtomicBool,
    /// One `files` call at a time, so that none undoes another's edit.
    pub(crate) editing: Mutex<()>,
    home: PathBuf,
    _temporary_home: Option<TempDir>,
    bus: OnceLock<broadcast::Sender<WorkspaceEvent>>,
}

impl Shared {
    pub(crate) fn open(
        mut options: WorkspaceOptions,
        sessions: Weak<Sessions>,
    ) -> Result<Arc<Self>, WorkspaceError> {
        options.root = real_folder(&options.root)?;
        let secrets = gather_secrets(&options.environment, std::mem::take(&mut options.secrets));
        scrub(&mut options.environment, &secrets);
        for folder in [&mut options.home, &mut options.config_dir].into_iter().flatten() {
            *folder = real_path(folder);
        }
        for path in options.writable.iter_mut().chain(&mut options.hidden) {
            *path = real_path(&options.root.join(&path));
        }
        let (home, temporary_home) = match &options.home {
            Some(home) => (home.clone(), None),
            None => jail::temp_folder(&options.environment)
                .map(|temp| (temp.path().into(), Some(temp)))?,
        };

        let own = [
            temporary_home.as_ref().map(TempDir::path),
            options.trust.as_ref().map(|t| &*t.folder),
        ];
        let hidden = options.hidden.iter().chain(&options.home).chain(&options.config_dir).cloned();
        let hidden = hidden.chain(own.into_iter().flatten().map(real_path)).collect();
        let place = Confinement {
            confined: options.confined,
            hidden,
            ..Confinement::within(options.root.clone())
        };

        let checkpoints = checkpoints(&options, &home, &place);

        let mut trust = trust_now(&options);
        let mut sources = Sources::load(&options, &place, trust);
        if trust == Trust::Trusted && trust_now(&options) != trust {
            // The files changed while they were being read.
            trust = Trust::Changed;
            sources = Sources::load(&options, &place, trust);
        }
        for folder in options.writable.iter().filter(|folder| !folder.exists()) {
            sources.notices.push(format!("--allow-write {}: it does not exist", folder.display()));
        }

        let shared = Arc::new_cyclic(|weak: &Weak<Self>| {
            let weak = weak.clone();
            let observer = move |event| {
                if let Some(shared) = weak.upgrade() {
                    shared.on_mcp(event);
                }
            };
            Self {
                mcp: McpHub::new(options.environment.clone(), observer),
                enforcement: Enforcement::of(&options),
                options,
                secrets,
                checkpoints,
                navigation: sources.navigation,
                place,
                trust,
                hooks: Mutex::new(sources.hooks),
                skills: sources.skills,
                errors: sources.errors,
                notices: Mutex::new(sources.notices),
                roots: Mutex::default(),
                sessions,
                followers: Mutex::default(),
                draining: AtomicBool::new(false),
                editing: Mutex::default(),
                home,
                _temporary_home: temporary_home,
                bus: OnceLock::new(),
            }
        });
        sources.servers.into_iter().for_each(|server| shared.mcp.add(server));
        Ok(shared)
    }

    fn on_mcp(&self, event: HubEvent) {
        if let HubEvent::ServerLost { server, cause, .. } = event {
            push_once(&mut self.notices.lock(), format!("MCP server `{server}` {cause}"));
        } else {
            let followers: Vec<_> =
                self.followers.lock().iter().filter_map(Weak::upgrade).collect();
            followers.into_iter().for_each(|state| Session(state).rebuild_tools());
        }
    }

    pub(crate) fn home(&self) -> &Path {
        &self.home
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.draining.load(Ordering::SeqCst)
    }

    pub(crate) fn subscribe(&self) -> broadcast::Receiver<WorkspaceEvent> {
        self.bus.get_or_init(|| broadcast::Sender::new(BUS_CAPACITY)).subscribe()
    }

    pub(crate) fn publish(&self, event: WorkspaceEvent) {
        if let Some(bus) = self.bus.get() {
            let _ = bus.send(event);
        }
    }

    pub(crate) fn count(&self, update: impl FnOnce(&WorkspaceMetrics)) {
        self.options.metrics.as_ref().map(update);
    }
}

fn checkpoints(options: &WorkspaceOptions, home: &Path, place: &Confinement) -> Checkpoints {
    options.checkpoints.clone().unwrap_or_else(|| {
        let mut own = CheckpointOptions::new(home.join("checkpoints"));
        if let Some(metrics) = &options.metrics {
            own = own.metrics(metrics.checkpoints());
        }
        Checkpoints::new(place.hidden.iter().fold(own, CheckpointOptions::exclude))
    })
}

pub(crate) fn trust_now(options: &WorkspaceOptions) -> Trust {
    options.trust.as_ref().map_or(Trust::Untrusted, |grants| grants.status(&options.root))
}
