//! Gives each task its backend and its session in a workspace.

use std::sync::Arc;

use moorline_backend::{Feature, SessionId, async_trait};
use moorline_backend_http::SelectError;
use moorline_engine::{Pause, PauseCode, Provisioner, Rig, Site, Teardown};
use moorline_workspace::{Session, SessionOptions, WorkspaceHandle};
use parking_lot::Mutex;

use crate::{
    Error,
    backends::Backends,
    history::Continuation,
    setup,
    stack::Places,
    stored::Wiring,
    travel::{self, Luggage},
    workspaces::{self, Workspaces},
};

pub(crate) struct Wirer {
    pub(crate) places: Arc<Places>,
    pub(crate) backends: Arc<Backends>,
    pub(crate) workspaces: Arc<Workspaces>,
}

#[async_trait]
impl Provisioner for Wirer {
    async fn provision(&self, site: Site) -> Result<Rig, Pause> {
        let wiring = Wiring::of(&site.task.options)
            .map_err(|error| Pause::new(PauseCode::Corrupt, error))?;
        let mut rig =
            Rig::new(self.backends.build(&site.task.options, &wiring).map_err(provider_pause)?);
        rig.secrets = self.places.environment.secrets();
        rig.notices.clone_from(&wiring.notices);
        let travels = self.places.shares_store() && !wiring.files_stay;
        // Before the workspace is opened, since the files include its configuration.
        if travels {
            let arrival = travel::arrive(
                &site.engine,
                self.workspaces.checkpoints(),
                site.task.id,
                &site.workspace,
            )
            .await;
            let arrival = arrival.map_err(travel::pause)?;
            rig.notices.extend(arrival.notices);
            setup::run_if_due(self, &site, &wiring, arrival.changed_files).await?;
        }
        let (store, task, bundles) =
            (Arc::clone(site.engine.store()), site.task.id, site.snapshots.clone());
        let session = self.add_workspace(&mut rig, site, &wiring).await?;
        if travels {
            rig.snapshots =
                Some(Arc::new(Luggage::new(store, task, session.timeline().clone(), bundles)));
        }
        Ok(rig)
    }
}

impl Wirer {
    async fn add_workspace(
        &self,
        rig: &mut Rig,
        site: Site,
        wiring: &Wiring,
    ) -> Result<Session, Pause> {
        let unusable = |error: &dyn ToString| Pause::new(PauseCode::Workspace, error.to_string());
        let handle =
            self.workspaces.acquire(&site.workspace, wiring).map_err(|error| unusable(&error))?;
        let id = SessionId::from(site.task.id.to_string());
        // An attach that was dropped may not have finished ending its session.
        if let Some(stale) = handle.session(&id) {
            stale.end().await;
        }
        let uses_our_tools = rig.backend.features().has(Feature::HostTools);
        let mut options = SessionOptions::new(id)
            .capability(site.task.capability())
            .no_shell(wiring.no_shell)
            .subagent(site.task.parent.is_some())
            .host(site.host)
            // The engine keeps the depth limit, since a task's ancestors may be in other processes.
            .fork_budget(u32::MAX);
        if !uses_our_tools {
            options = options.without_tools();
        }
        if let Some(pinned) = site.pinned {
            let corrupt = |error| {
                Pause::new(
                    PauseCode::Corrupt,
                    format_args!("the task's hooks cannot be read: {error}"),
                )
            };
            options = options.hooks(serde_json::from_value(pinned).map_err(corrupt)?);
        }
        let session = handle.create_session(options).map_err(|error| unusable(&error))?;
        rig.teardown = Some(Arc::new(Occupancy(Mutex::new(Some((session.clone(), handle))))));
        rig.pin = Some(serde_json::to_value(session.hooks()).map_err(|error| unusable(&error))?);
        rig.boundary = Some(match site.task.continues {
            Some(previous) => Arc::new(Continuation {
                inner: session.turn_boundary(),
                previous,
                engine: site.engine,
                checkpoints: self.workspaces.checkpoints().clone(),
                data_dir: self.places.data_dir.clone(),
            }),
            None => session.turn_boundary(),
        });
        if uses_our_tools {
            rig.tools = Some(session.tool_provider());
            rig.instructions = Some(session.instructions()).filter(|text| !text.is_empty());
        } else {
            rig.env.extend(session.proxy_environment().map_err(|error| unusable(&error))?);
        }
        Ok(session)
    }
}

fn provider_pause(error: Error) -> Pause {
    match error {
        Error::Provider(SelectError::NoKey { .. } | SelectError::BadKey) => {
            Pause::new(PauseCode::Auth, error)
        }
        Error::Provider(SelectError::NoProvider) => {
            Pause::new(PauseCode::Provider, format_args!("{error}; `moorline demo` needs neither"))
        }
        error => Pause::new(PauseCode::Provider, error),
    }
}

/// A task's session and its share of the handle.
struct Occupancy(Mutex<Option<(Session, Arc<WorkspaceHandle>)>>);

#[async_trait]
impl Teardown for Occupancy {
    async fn teardown(&self) {
        let held = self.0.lock().take();
        if let Some((session, handle)) = held {
            session.end().await;
            workspaces::release(handle).await;
        }
    }
}

impl Drop for Occupancy {
    fn drop(&mut self) {
        if let (Some((session, _)), Ok(runtime)) =
            (self.0.get_mut().take(), tokio::runtime::Handle::try_current())
        {
            runtime.spawn(async move { session.end().await });
        }
    }
}
