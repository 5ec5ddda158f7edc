//! What a sandboxed program may do. Only Linux can enforce it.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use crate::Error;

#[cfg(all(target_os = "linux", not(moorline_portable)))]
mod late_rule;
#[cfg(all(target_os = "linux", not(moorline_portable)))]
mod linux;
#[cfg(all(target_os = "linux", not(moorline_portable)))]
mod mask;
#[cfg(all(target_os = "linux", not(moorline_portable)))]
mod scratch_layer;
#[cfg(all(target_os = "linux", not(moorline_portable)))]
mod terminals;
#[cfg(all(target_os = "linux", not(moorline_portable)))]
use linux::Rules;

/// Which connections a sandboxed program may open.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Network {
    /// Any.
    #[default]
    Open,
    /// No TCP, loopback included, and from Linux 7.2 no UDP.
    Closed,
    /// As `Closed`, except for TCP to this port. Landlock cannot tell hosts apart.
    OnlyPort(u16),
}

/// What a sandboxed program may do. By default it reads anything and writes only to `/dev/null`
/// and the like.
///
/// It can never inspect a process outside its sandbox, nor, from Linux 6.12, signal one. Root keeps
/// only its rights over files and users.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct SandboxPolicy {
    writable: Vec<PathBuf>,
    readable: Vec<PathBuf>,
    hidden: Vec<PathBuf>,
    withheld: Vec<PathBuf>,
    protected: Vec<PathBuf>,
    frozen: Vec<PathBuf>,
    layered: Vec<PathBuf>,
    /// Each folder, and the one that it is shown in place of.
    shown: Vec<(PathBuf, PathBuf)>,
    network: Network,
    own_ports: Vec<u16>,
    terminals: bool,
}

impl SandboxPolicy {
    /// The default policy.
    pub fn new() -> Self {
        Self::default()
    }

    /// Allows writing to a file, or anywhere in a folder. A path that does not exist is skipped.
    pub fn allow_write(mut self, path: impl Into<PathBuf>) -> Self {
        self.writable.push(path.into());
        self
    }

    /// Allows reading a path that lies inside a hidden folder.
    pub fn allow_read(mut self, path: impl Into<PathBuf>) -> Self {
        self.readable.push(path.into());
        self
    }

    /// Forbids reading and writing the files under a path, which need not exist yet. Their names
    /// can still be listed.
    ///
    /// Landlock can only grant, so this grants everything *beside* the path: what others add to the
    /// folders above it after [`build`](Self::build) is unreadable. Inside a writable folder the
    /// path is created and covered by an empty mount instead; where mount namespaces are forbidden,
    /// the folders above it take no new entries.
    pub fn hide(mut self, path: impl Into<PathBuf>) -> Self {
        self.hidden.push(path.into());
        self
    }

    /// [Hides](Self::hide) a credential, if it is there when the sandbox is built and the program
    /// has not been [entrusted](Self::entrust) with it.
    pub fn withhold(mut self, path: impl Into<PathBuf>) -> Self {
        self.withheld.push(path.into());
        self
    }

    /// Gives the program what has so far been [withheld](Self::withhold) at or under a path, such
    /// as its own sign-in. What is hidden stays hidden.
    pub fn entrust(mut self, path: impl AsRef<Path>) -> Self {
        let path = resolve(path.as_ref());
        // A credential may be a link that leads out of the folder.
        let place = |file: &Path| Some(resolve(file.parent()?).join(file.file_name()?));
        self.withheld.retain(|file| {
            !resolve(file).starts_with(&path)
                && !place(file).is_some_and(|it| it.starts_with(&path))
        });
        self
    }

    /// Makes a path inside a writable folder read-only. One that does not exist is created, as a
    /// folder. It takes a mount namespace: where those are forbidden, the policy is refused.
    ///
    /// A mount, here and in [`hide`](Self::hide), is lost if a process outside the sandbox replaces
    /// the path, as editors do when they save.
    pub fn protect(mut self, path: impl Into<PathBuf>) -> Self {
        self.protected.push(path.into());
        self
    }

    /// Keeps even the modes, owners and times of a folder's files from changing, which Landlock cannot. What is
    /// [writable](Self::allow_write) inside it stays so. It has no effect where mount namespaces are forbidden.
    pub fn freeze(mut self, folder: impl Into<PathBuf>) -> Self {
        self.frozen.push(folder.into());
        self
    }

    /// Lets the program write up to 256 MiB in a folder that it may not change. Only it sees those writes, and they are gone
    /// when it ends. It does not see what is mounted in the folder.
    ///
    /// This has no effect where mount namespaces or overlays are forbidden, nor on a folder that holds a hidden or writable path.
    pub fn discard_writes(mut self, folder: impl Into<PathBuf>) -> Self {
        self.layered.push(folder.into());
        self
    }

    /// Has the program find `folder`, with the rights that it has there, when it looks at `place`. What is really at `place`
    /// is then out of its sight. Both may be files instead. It takes a mount namespace: where those are forbidden, the policy is refused.
    pub fn show_at(mut self, folder: impl Into<PathBuf>, place: impl Into<PathBuf>) -> Self {
        self.shown.push((folder.into(), place.into()));
        self
    }

    /// Takes back every [`allow_write`](Self::allow_write) so far.
    pub fn read_only(mut self) -> Self {
        self.writable.clear();
        self
    }

    /// Allows opening pseudo-terminals.
    ///
    /// Where the program may have a mount namespace, as under root, it gets a `/dev/pts` of its own.
    /// Elsewhere it can also write to the user's other terminals. A user namespace would prevent
    /// that, but makes root's files look like nobody's, and `ssh` then refuses its configuration.
    pub fn allow_terminals(mut self) -> Self {
        self.terminals = true;
        self
    }

    /// Limits the network.
    pub fn network(mut self, network: Network) -> Self {
        self.network = network;
        self
    }

    /// On a limited network, lets the program listen on this TCP port and connect to it, as one does
    /// that talks to a server of its own.
    pub fn allow_own_port(mut self, port: u16) -> Self {
        self.own_ports.push(port);
        self
    }

    /// Stays the same for as long as a sandbox that is built now still enforces this policy. Hiding and protecting hold on
    /// to the files that are there, and not to one that later takes such a file's name. Blocks.
    pub fn stamp(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        format!("{self:?}").hash(&mut hasher);
        for path in self.hidden.iter().chain(&self.withheld).chain(&self.protected) {
            let identity = |found: std::fs::Metadata| {
                // A number is given to a new file again, and a folder's time changes with what it holds.
                (found.ino(), found.is_file().then(|| (found.ctime(), found.ctime_nsec())))
            };
            path.metadata().ok().map(identity).hash(&mut hasher);
        }
        hasher.finish()
    }

    /// Whether the [network](Self::network) is anything but open.
    pub fn limits_network(&self) -> bool {
        self.network != Network::Open
    }

    /// Checks cheaply that this system can enforce the policy.
    ///
    /// # Errors
    /// [`Error::SandboxUnavailable`], with what the system lacks. Off Linux that is always so.
    pub fn check(&self) -> Result<(), Error> {
        Rules::check(self).map_err(Error::SandboxUnavailable)
    }

    /// Prepares the policy for use by any number of commands.
    ///
    /// # Errors
    /// As [`check`](Self::check), and if one of the paths cannot be hidden or protected.
    pub fn build(&self) -> Result<Sandbox, Error> {
        let rules = Rules::new(self).map_err(Error::SandboxUnavailable)?;
        Ok(Sandbox { rules: Arc::new(rules) })
    }
}

/// Canonicalizes as much of `path` as exists.
fn resolve(path: &Path) -> PathBuf {
    let path = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    let resolved = path.ancestors().find_map(|ancestor| {
        let mut real = ancestor.canonicalize().ok()?;
        real.extend(path.strip_prefix(ancestor).ok()?);
        Some(real)
    });
    resolved.unwrap_or(path)
}

/// A prepared [`SandboxPolicy`], for [`Command::sandbox`](crate::Command::sandbox). Cheap to clone.
#[derive(Debug, Clone)]
pub struct Sandbox {
    rules: Arc<Rules>,
}

impl Sandbox {
    /// Confines the calling process. Async-signal-safe.
    pub(crate) fn enter(&self) -> io::Result<()> {
        self.rules.enter()
    }
}

#[cfg(any(not(target_os = "linux"), moorline_portable))]
#[derive(Debug)]
enum Rules {}

#[cfg(any(not(target_os = "linux"), moorline_portable))]
impl Rules {
    fn check(policy: &SandboxPolicy) -> Result<(), String> {
        Self::new(policy).map(drop)
    }

    fn new(_policy: &SandboxPolicy) -> Result<Self, String> {
        Err("it needs Linux".into())
    }

    fn enter(&self) -> io::Result<()> {
        match *self {}
    }
}
