//! Decides whether there will be a sandbox, given the mode and this system.

use moorline_process::{Error, Network, SandboxPolicy};

use crate::{SandboxMode, WorkspaceOptions};

/// What becomes of the shell, or of a confined agent.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Enforcement {
    /// With a notice if the network was to be closed and only files can be guarded.
    Sandboxed(Option<String>),
    /// No sandbox, with a notice if the user may be expecting one.
    Unsandboxed(Option<String>),
    Refused(String),
}

impl Enforcement {
    pub(crate) fn of(options: &WorkspaceOptions) -> Self {
        let policy = match options.sandbox {
            SandboxMode::Strict => SandboxPolicy::new().protect(&options.root),
            _ => SandboxPolicy::new(),
        };
        let lack = |network| match policy.clone().network(network).check() {
            Err(Error::SandboxUnavailable(why)) => Some(why),
            _ => None,
        };
        let closed = closes_network(options);
        let network = closed.then(|| lack(Network::Closed)).flatten();
        match Self::decide(options.sandbox, closed, lack(Network::Open), network) {
            Self::Refused(why) if options.names_flags => Self::Refused(format!(
                "{why}; to do without one, spawn the task with `--sandbox off`"
            )),
            decided => decided,
        }
    }

    /// `files` and `network` say why that part of the sandbox is unavailable, if it is.
    fn decide(
        mode: SandboxMode,
        closed: bool,
        files: Option<String>,
        network: Option<String>,
    ) -> Self {
        let open = "the shell's network is not closed";
        match (mode, files, network) {
            (SandboxMode::Off, ..) => {
                Self::Unsandboxed(closed.then(|| format!("{open}: the sandbox is off")))
            }
            (_, None, None) => Self::Sandboxed(None),
            (SandboxMode::Required | SandboxMode::Strict, Some(why), _)
            | (SandboxMode::Required | SandboxMode::Strict, _, Some(why)) => Self::Refused(why),
            (SandboxMode::Auto, Some(why), _) => {
                Self::Unsandboxed(Some(format!("the shell runs with no sandbox: {why}")))
            }
            (SandboxMode::Auto, None, Some(why)) => Self::Sandboxed(Some(format!("{open}: {why}"))),
        }
    }

    pub(crate) fn admit_shell(&self, notice: impl FnOnce(String)) -> Result<(), Error> {
        match self {
            Self::Refused(why) => return Err(Error::SandboxUnavailable(why.clone())),
            Self::Sandboxed(Some(text)) | Self::Unsandboxed(Some(text)) => notice(text.clone()),
            Self::Sandboxed(None) | Self::Unsandboxed(None) => {}
        }
        Ok(())
    }
}

pub(super) fn closes_network(options: &WorkspaceOptions) -> bool {
    options.no_network || !options.hosts.is_empty()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn auto_falls_back_with_a_notice_and_required_refuses() {
        use SandboxMode::{Auto, Off, Required, Strict};
        let lacks = || Some("why".to_owned());
        for (mode, closed, files, network, sandboxed, notice) in [
            (Auto, true, None, None, Some(true), ""),
            (Auto, false, lacks(), None, Some(false), "the shell runs with no sandbox: why"),
            (Auto, true, None, lacks(), Some(true), "the shell's network is not closed: why"),
            (Required, true, None, None, Some(true), ""),
            (Required, false, lacks(), None, None, ""),
            (Required, true, None, lacks(), None, ""),
            (Strict, false, lacks(), None, None, ""),
            (Off, false, lacks(), None, Some(false), ""),
            (
                Off,
                true,
                None,
                None,
                Some(false),
                "the shell's network is not closed: the sandbox is off",
            ),
        ] {
            let enforcement = Enforcement::decide(mode, closed, files, network);
            let mut given = String::new();
            let admitted = enforcement.admit_shell(|text| given = text).ok();
            assert_eq!(
                admitted.map(|()| matches!(enforcement, Enforcement::Sandboxed(_))),
                sandboxed
            );
            assert_eq!(given, notice);
        }
    }
}
