//! Keeps one server of a hub: starts it, follows its tools, and says when it is lost.

use std::{sync::Arc, time::Duration};

use rmcp::{Peer, RoleClient, model::Tool};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tracing::{debug, warn};

use super::{
    connection::Connection,
    hub::{Server, Shared},
    listing::{Listing, list_tools},
    tools,
};
use crate::{HubEvent, ServerConfig, config::Transport};

const MAX_RESTARTS: u32 = 3;
/// A server that gives cause for another list with every list must not keep us spinning.
const PAUSE: Duration = Duration::from_millis(50);

/// Why a run has ended by itself.
enum Loss {
    Refused(String),
    TimedOut,
    Stopped(Option<String>),
}

/// One run of one server, from its start until it is lost or stopped.
pub(super) struct ServerRun {
    pub(super) shared: Arc<Shared>,
    pub(super) config: Arc<ServerConfig>,
    pub(super) start_ended: CancellationToken,
}

impl ServerRun {
    pub(super) async fn run_until(self, stop: CancellationToken) {
        let _settled = self.start_ended.drop_guard_ref();
        let mut connection = Connection::new(self.shared.roots());
        let loss = stop.run_until_cancelled(self.serve(&mut connection)).await;
        let stderr = connection.close().await;
        let mut cause = None;
        self.update(|server| {
            cause = loss.and_then(|loss| self.after_loss(server, loss));
            server.peer = None;
            server.tools.clear();
        });
        let Some(mut cause) = cause else { return };
        self.config.secrets().redact(&mut cause);
        // The log leaves out the server's stderr, which may hold its tokens.
        warn!(cause, "the server is lost");
        if !stderr.is_empty() {
            cause = format!("{cause}; it said: {stderr}");
        }
        self.shared.tell(HubEvent::ServerLost { server: self.config.name.clone(), cause });
    }

    /// Decides whether the server is started again, and gives what the user should hear.
    fn after_loss(&self, server: &mut Server, loss: Loss) -> Option<String> {
        let is_remote = !matches!(self.config.transport, Transport::Stdio { .. });
        // Someone else runs a remote server and may bring it back. Asking costs nothing, unless it hangs.
        if is_remote && !matches!(loss, Loss::TimedOut) {
            server.start_ended = None;
        }
        let was_down = std::mem::replace(&mut server.is_down, true);
        Some(match loss {
            Loss::Refused(_) if is_remote && was_down => return None,
            Loss::Refused(cause) => format!("did not start: {cause}"),
            Loss::TimedOut => format!("did not start within {:?}", self.config.start_timeout),
            Loss::Stopped(Some(cause)) => format!("has stopped: {cause}"),
            Loss::Stopped(None) if is_remote => "has stopped".into(),
            Loss::Stopped(None) if server.restarts < MAX_RESTARTS => {
                (server.restarts, server.start_ended) = (server.restarts + 1, None);
                "has stopped".into()
            }
            Loss::Stopped(None) => "has stopped too often, and is not started again".into(),
        })
    }

    /// Starts the server and follows changes to its tools, until it is lost.
    async fn serve(&self, connection: &mut Connection) -> Loss {
        let limit = self.config.start_timeout;
        let start = async {
            let service = connection.open(&self.config, &self.shared.env).await?;
            self.publish(service.peer(), list_tools(service.peer(), &self.config).await?);
            Ok::<_, String>(service)
        };
        let service = match timeout(limit, start).await {
            Ok(Ok(service)) => service,
            Ok(Err(cause)) => return Loss::Refused(cause),
            Err(_) => return Loss::TimedOut,
        };
        self.start_ended.cancel();

        let peer = service.peer().clone();
        let follow_changes = async {
            loop {
                connection.list_changed.notified().await;
                // On a failure the last list stands.
                match timeout(limit, list_tools(&peer, &self.config)).await {
                    Ok(Ok(listing)) => self.publish(&peer, listing),
                    Ok(Err(cause)) => warn!(cause, "cannot list the server's tools again"),
                    Err(_) => warn!("the server did not list its tools again in time"),
                }
                tokio::time::sleep(PAUSE).await;
            }
        };
        let until_gone = async {
            loop {
                connection.may_be_gone.notified().await;
                // Every revision of the protocol has this request, and it does no harm.
                match timeout(limit, list_tools(&peer, &self.config)).await {
                    Ok(Ok(_)) => tokio::time::sleep(PAUSE).await,
                    Ok(Err(cause)) => return cause,
                    Err(_) => return format!("no answer within {limit:?}"),
                }
            }
        };
        tokio::select! {
            cause = until_gone => Loss::Stopped(Some(cause)),
            reason = service.waiting() => {
                debug!(?reason, "the connection has closed");
                Loss::Stopped(None)
            }
            never = follow_changes => never,
        }
    }

    fn publish(&self, peer: &Peer<RoleClient>, Listing { tools, left_out }: Listing) {
        debug!(tools = tools.len(), "the server listed its tools");
        for (tool, cause) in left_out {
            let server = self.config.name.clone();
            self.shared.tell(HubEvent::ToolLeftOut { server, tool, cause });
        }
        let secrets = self.config.secrets();
        let entry = |tool: &Tool| {
            let mut definition = tools::definition(&self.config.name, tool);
            secrets.redact(&mut definition.description);
            (definition, tool.name.to_string())
        };
        self.update(|server| {
            (server.peer, server.is_down) = (Some(peer.clone()), false);
            server.tools = tools.iter().map(entry).collect();
        });
    }

    fn update(&self, edit: impl FnOnce(&mut Server)) {
        self.shared.change(|all| {
            let server = all.get_mut(&self.config.name);
            // Its name may have gone to a replacement.
            if let Some(server) = server
                && Arc::ptr_eq(&server.config, &self.config)
            {
                edit(server);
            }
        });
    }
}
