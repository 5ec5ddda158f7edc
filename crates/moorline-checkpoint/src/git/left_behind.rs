//! Saves the commits and staged blobs that a rewind makes unreachable, so that an undo finds them even if git has
//! pruned them.

use std::io::Write;

use git2::{Buf, Oid};

use super::{GitChange, GitChanges, INDEX, Repo, Value, unstage};
use crate::{
    disk,
    error::{At, CheckpointError, Optional, Result, git_error},
    objects::{Batch, Id},
};

/// More than this is a fetched history rather than an agent's work, and is left to the reflog.
const MAX_SAVED_OBJECTS: usize = 20_000;

/// A blob from the checkpoints, which name a file's bytes as git does.
fn saved_blob(batch: &Batch<'_>, id: Oid) -> Result<Option<Vec<u8>>> {
    id.as_bytes().try_into().map_or(Ok(None), |id| batch.try_read(Id(id)))
}

impl Repo {
    /// The objects that the new value of `change` names and that the repository lacks.
    fn lacking(&self, batch: &Batch<'_>, change: &GitChange) -> Result<Vec<Oid>> {
        let mut wanted = match &*change.item {
            INDEX => unstage::new_blobs(batch, change.old.as_ref(), change.new.as_ref())?,
            _ => change.new.iter().filter_map(Value::commit).collect(),
        };
        let odb = self.git.odb().map_err(git_error)?;
        wanted.retain(|&id| !odb.exists(id));
        Ok(wanted)
    }

    /// Whether `change` names an object that neither the repository nor a checkpoint has.
    pub(super) fn has_lost(&self, batch: &Batch<'_>, change: &GitChange) -> Result<bool> {
        for id in self.lacking(batch, change)? {
            if change.item != INDEX || saved_blob(batch, id)?.is_none() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Gives the repository what `changes` need and git has pruned.
    pub(super) fn bring_back(&self, batch: &Batch<'_>, changes: &GitChanges) -> Result<()> {
        // An undo that the first release began names what it needs in `commits`.
        let pack = changes.needs.or(changes.commits);
        for change in &changes.items {
            if !self.lacking(batch, change)?.is_empty()
                && let Some(pack) = pack.map(|id| batch.try_read(id)).transpose()?.flatten()
            {
                self.unpack(&pack)?;
            }
            for id in self.lacking(batch, change)? {
                let lost =
                    || CheckpointError::Git(format!("object {id} is no longer in the repository"));
                let bytes =
                    saved_blob(batch, id)?.filter(|_| change.item == INDEX).ok_or_else(lost)?;
                self.git.blob(&bytes).map_err(git_error)?;
                self.loose_object(id).ancestors().take(3).try_for_each(disk::sync_path)?;
            }
        }
        pack.map_or(Ok(()), |_| self.sync_packs())
    }

    /// A git pack of what only the old values of `items` reach. `None` if that is nothing, too much or unreadable.
    pub(super) fn pack_left_behind(&self, batch: &Batch<'_>, items: &[GitChange]) -> Option<Buf> {
        const SAVE: &str = "save the objects that a rewind leaves behind";
        let mut walk = self.git.revwalk().or_log(SAVE)?;
        for GitChange { old, new, .. } in items {
            if let Some(old) = old.as_ref().and_then(Value::commit) {
                walk.push(old).or_log(SAVE);
            }
            if let Some(new) = new.as_ref().and_then(Value::commit) {
                walk.hide(new).or_log(SAVE);
            }
        }
        for other in self.git.references().or_log(SAVE)?.filter_map(|other| other.or_log(SAVE)) {
            let is_moved = items.iter().any(|change| change.item.as_bytes() == other.name_bytes());
            if !is_moved && let Some(kept) = other.target() {
                walk.hide(kept).or_log(SAVE);
            }
        }
        let (mut builder, mut pack) = (self.git.packbuilder().or_log(SAVE)?, Buf::new());
        builder.insert_walk(&mut walk).or_log(SAVE)?;
        for GitChange { old, new, .. } in items.iter().filter(|change| change.item == INDEX) {
            for blob in unstage::new_blobs(batch, new.as_ref(), old.as_ref()).or_log(SAVE)? {
                builder.insert_object(blob, None).or_log(SAVE);
            }
        }
        if !(1..=MAX_SAVED_OBJECTS).contains(&builder.object_count()) {
            return None;
        }
        builder.write_buf(&mut pack).or_log(SAVE).map(|()| pack)
    }

    fn unpack(&self, pack: &[u8]) -> Result<()> {
        let odb = self.git.odb().map_err(git_error)?;
        let mut writer = odb.packwriter().map_err(git_error)?;
        writer.write_all(pack).at(self.git.path())?;
        writer.commit().map(drop).map_err(git_error)
    }

    /// No branch may point at commits that a power loss could take, even if an interrupted call unpacked them.
    fn sync_packs(&self) -> Result<()> {
        let folder = self.git.commondir().join("objects/pack");
        let files = disk::list(&folder)?.into_iter().filter(|path| path.is_file());
        files.chain([folder]).try_for_each(|path| disk::sync_path(&path))
    }
}
