#![allow(unsafe_code)]

use std::{
    ffi::CString,
    fs::{self, File},
    io,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::fs::OpenOptionsExt,
    },
    path::{Path, PathBuf},
};

use landlock::{
    ABI, Access, AccessFs, AccessNet, BitFlags, NetPort, PathBeneath, Ruleset, RulesetAttr,
    RulesetCreated, RulesetCreatedAttr, RulesetError, Scope,
};

use super::{
    Network, SandboxPolicy,
    mask::{self, Mask},
    resolve, scratch_layer, terminals,
};

/// `/dev/pts` is granted only on request, by [`terminals::allow`].
const DEVICES: [&str; 8] = [
    "/dev/null",
    "/dev/zero",
    "/dev/full",
    "/dev/random",
    "/dev/urandom",
    "/dev/tty",
    "/dev/ptmx",
    "/dev/shm",
];

const NO_MOUNTS: &str = "write-protecting or replacing a path needs a mount namespace, and this system forbids user namespaces";

#[derive(Debug)]
pub(super) struct Rules {
    /// `None` if only a mask can enforce the policy.
    ruleset: Option<OwnedFd>,
    /// Preferred where it works: a mask, and the rules that leave its paths to it.
    masked: Option<(Mask, OwnedFd)>,
    /// The folders whose writes are discarded, if the mask works.
    layered: Vec<CString>,
    terminals: bool,
}

impl Rules {
    pub(super) fn check(policy: &SandboxPolicy) -> Result<(), String> {
        const VERSION: u32 = 1;
        // SAFETY: with this flag the call reads no memory.
        let abi =
            unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0usize, 0usize, VERSION) };
        let needs_mounts = !policy.protected.is_empty() || !policy.shown.is_empty();
        match abi {
            // The first version cannot move a file between folders, which breaks most builds.
            ..2 => Err("it needs Landlock, on Linux 5.19 or later".into()),
            ..4 if policy.limits_network() => {
                Err("closing the network needs Linux 6.7 or later".into())
            }
            _ if needs_mounts && !Mask::empty().works() => Err(NO_MOUNTS.into()),
            _ => Ok(()),
        }
    }

    pub(super) fn new(policy: &SandboxPolicy) -> Result<Self, String> {
        Self::check(policy)?;
        let build = |hidden: &[PathBuf]| {
            let ruleset: Option<OwnedFd> =
                ruleset(policy, hidden).map_err(|error| error.to_string())?.into();
            ruleset.ok_or_else(|| "Landlock is turned off".to_owned())
        };
        let [mut hidden, withheld, writable, mut protected] =
            [&policy.hidden, &policy.withheld, &policy.writable, &policy.protected]
                .map(|paths| paths.iter().map(|path| resolve(path)).collect::<Vec<_>>());
        hidden.extend(withheld.into_iter().filter(|path| path.exists()));
        let is_under = |path: &Path, any: &[PathBuf]| any.iter().any(|it| path.starts_with(it));
        protected.retain(|path| is_under(path, &writable) && !is_under(path, &hidden));
        let (inside, beside): (Vec<_>, Vec<_>) = hidden.iter().cloned().partition(|path| {
            is_under(path, &writable) && !writable.iter().any(|w| w.starts_with(path))
        });
        let frozen = policy.frozen.iter().map(|path| resolve(path)).filter(|path| path.is_dir());
        let frozen = Vec::from_iter(frozen);
        let mut layered = Vec::from_iter(policy.layered.iter().map(|path| resolve(path)));
        // A layer would show what is hidden below it, and swallow the writes that are meant to last.
        layered.retain(|folder| {
            !is_under(folder, &hidden)
                && !hidden.iter().chain(&writable).any(|path| path.starts_with(folder))
        });
        let is_mask_required = !protected.is_empty() || !policy.shown.is_empty();
        let needs_mask =
            is_mask_required || [&inside, &frozen, &layered].iter().any(|paths| !paths.is_empty());
        let mask = || {
            Mask::new(&inside, &protected, &writable)?
                .freezing(&frozen, &writable)?
                .showing(&policy.shown)
        };
        let mask = match needs_mask.then(mask).transpose() {
            Err(error) if is_mask_required => return Err(error.to_string()),
            mask => mask.inspect_err(|error| tracing::debug!(%error, "no mask")).unwrap_or(None),
        };
        let masked = mask.map(|mask| build(&beside).map(|rules| (mask, rules))).transpose()?;
        let ruleset = (!is_mask_required).then(|| build(&hidden)).transpose()?;
        let layered = layered
            .iter()
            .map(|folder| mask::text(folder))
            .collect::<io::Result<_>>()
            .map_err(|error| error.to_string())?;
        Ok(Self { ruleset, masked, layered, terminals: policy.terminals })
    }

    pub(super) fn enter(&self) -> io::Result<()> {
        let ruleset = match (&self.masked, &self.ruleset) {
            (Some((mask, _)), Some(plain)) if !mask.works() => plain,
            (Some((mask, ruleset)), _) => {
                mask.apply()?;
                self.layered
                    .iter()
                    .try_for_each(|folder| scratch_layer::lay_over(folder, ruleset))?;
                ruleset
            }
            (None, plain) => plain.as_ref().ok_or(io::ErrorKind::Unsupported)?,
        };
        if self.terminals {
            terminals::allow(ruleset)?;
        }
        // SAFETY: system calls with integers; the descriptor is open for as long as `self` lives.
        let failed = unsafe {
            libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1usize, 0usize, 0usize, 0usize) != 0
                || libc::syscall(libc::SYS_landlock_restrict_self, ruleset.as_raw_fd(), 0) != 0
        };
        if failed { Err(io::Error::last_os_error()) } else { drop_capabilities() }
    }
}

/// Root could otherwise read other processes' environments, open raw sockets or load a module.
/// `no_new_privs` keeps `exec` from handing the capabilities back.
fn drop_capabilities() -> io::Result<()> {
    const VERSION_3: u32 = 0x2008_0522;
    // CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID, SETUID and NET_BIND_SERVICE.
    const KEPT: u32 = 0b100_1111_1011;
    let mut header = [VERSION_3, 0];
    // Effective, permitted and inheritable: the low words, then the high ones.
    let mut sets = [[0u32; 3]; 2];
    // SAFETY: both arrays have the layout that version 3 of these calls expects.
    let failed = unsafe {
        libc::syscall(libc::SYS_capget, header.as_mut_ptr(), sets.as_mut_ptr()) != 0 || {
            sets = [sets[0].map(|set| set & KEPT), [0; 3]];
            libc::syscall(libc::SYS_capset, header.as_mut_ptr(), sets.as_ptr()) != 0
        }
    };
    if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
}

fn ruleset(policy: &SandboxPolicy, hidden: &[PathBuf]) -> Result<RulesetCreated, RulesetError> {
    let handled = AccessFs::from_all(ABI::V3);
    let write = handled & !(AccessFs::MakeBlock | AccessFs::MakeChar);
    let read = AccessFs::ReadFile | AccessFs::Execute;

    let mut ruleset = Ruleset::default().handle_access(handled)?.scope(Scope::Signal)?;
    if policy.limits_network() {
        ruleset = ruleset.handle_access(AccessNet::from_all(ABI::V10))?;
    }
    let mut ruleset = ruleset.create()?;
    if let Network::OnlyPort(port) = policy.network {
        ruleset = ruleset.add_rule(NetPort::new(port, AccessNet::ConnectTcp))?;
    }
    for &port in policy.own_ports.iter().filter(|_| policy.limits_network()) {
        let access = AccessNet::BindTcp | AccessNet::ConnectTcp;
        ruleset = ruleset.add_rule(NetPort::new(port, access))?;
    }

    let root = Path::new("/");
    grant(&mut ruleset, root, AccessFs::ReadDir.into(), &[])?;
    grant(&mut ruleset, root, read, hidden)?;
    for path in &policy.readable {
        grant(&mut ruleset, &resolve(path), read, hidden)?;
    }
    for path in DEVICES.iter().map(Path::new).chain(policy.writable.iter().map(PathBuf::as_path)) {
        grant(&mut ruleset, &resolve(path), write, hidden)?;
    }
    Ok(ruleset)
}

/// Grants `access` to everything under `path` but the hidden paths.
fn grant(
    ruleset: &mut RulesetCreated,
    path: &Path,
    access: BitFlags<AccessFs>,
    hidden: &[PathBuf],
) -> Result<(), RulesetError> {
    if hidden.iter().any(|hidden| hidden == path) {
        return Ok(());
    }
    if hidden.iter().any(|hidden| hidden.starts_with(path)) {
        let entries = fs::read_dir(path).and_then(Iterator::collect::<io::Result<Vec<_>>>);
        let entries = entries.inspect_err(|error| not_granted(path, error)).unwrap_or_default();
        return entries.iter().try_for_each(|entry| grant(ruleset, &entry.path(), access, hidden));
    }
    // A link is not followed: it could point into a hidden folder.
    let opened =
        File::options().read(true).custom_flags(libc::O_PATH | libc::O_NOFOLLOW).open(path);
    let Ok(file) = opened.inspect_err(|error| not_granted(path, error)) else { return Ok(()) };
    let access = match file.metadata() {
        Ok(metadata) if metadata.is_dir() => access,
        Ok(metadata) if !metadata.is_symlink() => access & AccessFs::from_file(ABI::V3),
        _ => return Ok(()),
    };
    ruleset.add_rule(PathBeneath::new(file, access)).map(drop)
}

fn not_granted(path: &Path, error: &io::Error) {
    // Most of the package caches that a policy names do not exist.
    if error.kind() != io::ErrorKind::NotFound {
        tracing::debug!(?path, %error, "the sandbox grants nothing here");
    }
}
