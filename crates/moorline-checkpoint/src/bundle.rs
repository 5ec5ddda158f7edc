//! The format of a bundle: a version, a JSON manifest, compressed objects, and the hash of all that, which is its name.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{
    disk::{Reader, put_field},
    error::{CheckpointError, Result},
    ledger::LedgerRecord,
    objects::{self, Batch, Id},
};

const MAGIC: &[u8; 8] = b"MLBNDL01";
/// Starts a bundle that has a [base](Manifest::base). It differs so that an earlier release refuses such a bundle, and
/// does not take it for a whole one.
const MAGIC_WITH_BASE: &[u8; 8] = b"MLBNDL02";

/// One step of a session's files and history, to be stored wherever other machines can get it.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Bundle {
    /// 40 hex digits, taken from the bytes.
    pub name: String,
    /// For [`Timeline::import`](crate::Timeline::import).
    pub bytes: Vec<u8>,
}

impl fmt::Debug for Bundle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Bundle({}, {} bytes)", self.name, self.bytes.len())
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub(crate) session: String,
    pub(crate) parent: Option<Id>,
    pub(crate) tree: Id,
    /// A tree from another session's bundles, whose objects this one and its descendants leave out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) base: Option<Id>,
    /// The ledger is this many records of the parent's, and then `records`.
    pub(crate) keep: usize,
    pub(crate) records: Vec<LedgerRecord>,
    pub(crate) objects: Vec<Id>,
}

pub(crate) struct BundleWriter(Vec<u8>);

impl BundleWriter {
    pub(crate) fn new(manifest: &Manifest) -> Result<Self> {
        let mut bytes = if manifest.base.is_some() { MAGIC_WITH_BASE } else { MAGIC }.to_vec();
        put_field(&mut bytes, &serde_json::to_vec(manifest).map_err(CheckpointError::corrupt)?);
        Ok(Self(bytes))
    }

    /// In the manifest's order. Returns the size so far.
    pub(crate) fn add(&mut self, object: &[u8]) -> usize {
        put_field(&mut self.0, &objects::compress(object));
        self.0.len()
    }

    pub(crate) fn finish(mut self) -> (Id, Bundle) {
        let name = Id::of(&self.0);
        self.0.extend(name.0);
        (name, Bundle { name: name.to_string(), bytes: self.0 })
    }
}

/// A bundle whose hash has been checked.
pub(crate) struct BundleReader<'a> {
    pub(crate) name: Id,
    pub(crate) manifest: Manifest,
    objects: Reader<'a>,
}

fn damaged() -> CheckpointError {
    CheckpointError::corrupt("a bundle is damaged, or from a newer version")
}

impl<'a> BundleReader<'a> {
    pub(crate) fn new(bytes: &'a [u8]) -> Result<Self> {
        let open = || {
            let (body, name) =
                bytes.split_last_chunk().filter(|(body, name)| Id::of(body).0 == **name)?;
            let mut objects =
                Reader(body.strip_prefix(MAGIC).or(body.strip_prefix(MAGIC_WITH_BASE))?);
            let manifest = serde_json::from_slice(objects.field()?).ok()?;
            Some(Self { name: Id(*name), manifest, objects })
        };
        open().ok_or_else(damaged)
    }

    pub(crate) fn unpack(&mut self, batch: &Batch<'_>) -> Result<()> {
        for &id in &self.manifest.objects {
            let bytes = self.objects.field().and_then(|compressed| objects::expand(id, compressed));
            batch.put_as(id, &bytes.ok_or_else(damaged)?)?;
        }
        Ok(())
    }
}
