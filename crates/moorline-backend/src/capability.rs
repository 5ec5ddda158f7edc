//! How much an agent may do: read, edit, run commands or everything.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

/// What an agent may do. `ReadWrite` and `Execute` are incomparable; both lie between `ReadOnly` and `All`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
pub enum Capability {
    /// Read and search.
    ReadOnly,
    /// Also edit files.
    ReadWrite,
    /// Also run commands, but not edit files.
    Execute,
    /// Everything.
    #[default]
    All,
}

impl Capability {
    /// Whether `other` allows everything that this does.
    pub fn is_subset_of(self, other: Self) -> bool {
        self == other || self == Self::ReadOnly || other == Self::All
    }

    /// The name used in flags and files.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::ReadOnly => "read-only",
            Self::ReadWrite => "read-write",
            Self::Execute => "execute",
            Self::All => "all",
        }
    }
}

impl fmt::Display for Capability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// Text that names no [`Capability`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("unknown capability `{0}`; use read-only, read-write, execute or all")]
pub struct UnknownCapability(String);

impl FromStr for Capability {
    type Err = UnknownCapability;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        [Self::ReadOnly, Self::ReadWrite, Self::Execute, Self::All]
            .into_iter()
            .find(|capability| capability.as_str() == name)
            .ok_or_else(|| UnknownCapability(name.to_owned()))
    }
}
