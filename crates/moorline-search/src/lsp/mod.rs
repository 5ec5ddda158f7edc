//! A client for language servers, which starts each when a file first needs it.

mod answers;
mod config;
mod connection;
mod convert;
mod documents;
mod handshake;
mod server;

use std::{path::Path, sync::Arc};

pub use config::LanguageServerConfig;
use moorline_process::Command;
pub use server::LanguageServer;
use tokio::sync::{Mutex, watch};

use crate::{Location, Scope, SearchError};

/// The language servers of one root. Dropping this, and the servers that it gave out, kills them.
#[derive(Debug)]
pub struct LanguageServers {
    scope: Scope,
    slots: Vec<Slot>,
    is_shut: watch::Sender<bool>,
}

#[derive(Debug)]
struct Slot {
    config: LanguageServerConfig,
    running: Mutex<Option<Arc<LanguageServer>>>,
}

/// The places that a server named.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Locations {
    /// The first 1,000 that lie in the scope, by path and position.
    pub locations: Vec<Location>,
    /// How many lie in the scope.
    pub total: usize,
    /// How many lie elsewhere, as in a library. Those are not read.
    pub outside: usize,
}

/// A problem that a server sees in a file.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Diagnostic {
    /// `error`, `warning`, `information` or `hint`.
    pub severity: &'static str,
    /// In the server's words.
    pub message: String,
    /// Where it starts.
    pub location: Location,
}

impl LanguageServers {
    /// Starts nothing yet. Of two servers for one extension, the later is used.
    pub fn new(scope: Scope, configs: impl IntoIterator<Item = LanguageServerConfig>) -> Self {
        let slots = configs.into_iter().map(|config| Slot { config, running: Mutex::default() });
        Self { scope, slots: slots.collect(), is_shut: watch::Sender::default() }
    }

    /// The server for a file, which starts now if it never has or has since stopped.
    ///
    /// `prepare` then gives the command its environment, which is empty at first, and any sandbox.
    /// The configuration's own variables go on top.
    ///
    /// # Errors
    /// [`SearchError::NoServer`] if none serves the file's extension. [`SearchError::Server`] if `prepare` fails, the
    /// server does not start or answer, or the servers have been shut down.
    pub async fn for_file<E: std::fmt::Display>(
        &self,
        path: &Path,
        prepare: impl FnOnce(Command) -> Result<Command, E>,
    ) -> Result<Arc<LanguageServer>, SearchError> {
        self.for_file_with(path, |command| {
            std::future::ready(prepare(command).map_err(|error| error.to_string()))
        })
        .await
    }

    /// As [`for_file`](Self::for_file), for a `prepare` that has to wait, such as one that reads files.
    ///
    /// # Errors
    /// As [`for_file`](Self::for_file).
    pub async fn for_file_with<
        E: std::fmt::Display,
        Prepared: Future<Output = Result<Command, E>>,
    >(
        &self,
        path: &Path,
        prepare: impl FnOnce(Command) -> Prepared,
    ) -> Result<Arc<LanguageServer>, SearchError> {
        let slot = self.slots.iter().rfind(|slot| slot.config.language_of(path).is_some());
        let no_server = || SearchError::NoServer(self.scope.relative(path).into());
        let Slot { config, running } = slot.ok_or_else(no_server)?;
        let get = async {
            let mut running = running.lock().await;
            running.take_if(|server| server.connection.channel.has_ended());
            if let Some(server) = &*running {
                return Ok(Arc::clone(server));
            }
            let command = prepare(Command::new(&config.command).args(&config.args))
                .await
                .map_err(|error| config.error(format!("did not start: {error}")))?;
            let command = command.envs(&config.env).current_dir(self.scope.root());
            let server = LanguageServer::start(config, &self.scope, command).await?;
            Ok(Arc::clone(running.insert(Arc::new(server))))
        };
        let mut is_shut = self.is_shut.subscribe();
        tokio::select! {
            biased;
            _ = is_shut.wait_for(|is_shut| *is_shut) => Err(config.error("has been shut down")),
            server = get => server,
        }
    }

    /// Kills the servers, waits until they are gone, and starts no more.
    pub async fn shutdown(&self) {
        self.is_shut.send_replace(true);
        for slot in &self.slots {
            if let Some(server) = slot.running.lock().await.take() {
                server.connection.stop().await;
            }
        }
    }
}
