//! Lets the sessions that work in one folder or repository tell each other what they change, in any process.
//!
//! A session that is measuring the folder has a *pigeonhole*: a file that it keeps locked, and that the others append
//! notes to. Its name starts with a hash of each part of the folder's path, so one listing also finds the sessions
//! above and below.

use std::{
    collections::{BTreeSet, HashMap},
    fs::{self, File},
    io::{Read, Seek, SeekFrom, Write},
    os::unix::{ffi::OsStrExt, fs::OpenOptionsExt},
    path::{Path, PathBuf},
    time::SystemTime,
};

use moorline_disk::log;
use rustix::fs::{Timespec, Timestamps, UTIME_NOW};
use serde::{Deserialize, Serialize};

use crate::{
    change::Change,
    disk,
    entry::Entry,
    error::{At, CheckpointError, Optional, Result},
    file_time,
    git::Repo,
    objects::{Id, Objects},
    path::RelPath,
    scan::SnapshotId,
    store::Store,
    tree,
};

/// A pigeonhole of this size takes no more notes. Its owner then treats every change as unsure.
const MAX_BYTES: u64 = 4 << 20;
/// How many parts of a path go into a name, which must fit in 255 bytes. Folders that differ only further down count as
/// one.
const MAX_PARTS: usize = 24;
const WORKING: &str = "working";
const WAITING: &str = "waiting";

/// What one session tells another. Paths are absolute.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum NeighbourNote {
    /// A command or a background job of another session runs from this point, or from before the reader's began.
    Began {
        pigeonhole: String,
        folder: RelPath,
        at: Option<SnapshotId>,
    },
    Ended {
        pigeonhole: String,
        at: Option<SnapshotId>,
    },
    /// Another session is about to write a path by name.
    Editing {
        path: RelPath,
    },
    Edited {
        path: RelPath,
        old: Option<Entry>,
        new: Option<Entry>,
    },
    /// A rewind moves HEAD, a branch or the index.
    GitMoved,
}

/// One session's link to the others in its folder.
pub(crate) struct Neighbours {
    pigeonholes: PathBuf,
    /// With no links in it.
    pub(crate) folder: PathBuf,
    place: String,
    session: String,
}

/// A session's own file of notes. Dropping it lets go of the lock, and the others then take it for abandoned.
pub(crate) struct Pigeonhole {
    pub(crate) name: String,
    file: File,
}

/// What a pigeonhole's name tells the others about its session.
#[derive(Clone, Copy)]
pub(crate) enum OwnerState {
    /// Changes in the folder may come from it.
    Working,
    /// It only listens, until its agent tells of a command.
    Waiting,
}

impl Neighbours {
    pub(crate) fn new(store: &Store, session: &str, folder: &Path) -> Self {
        // Sessions in two folders of one repository share its HEAD and index.
        let parts = Repo::top_above(folder).unwrap_or(folder).iter().skip(1).take(MAX_PARTS);
        let place = parts.map(|part| format!("{:08x}", crc32fast::hash(part.as_bytes()))).collect();
        let (pigeonholes, session) = (store.pigeonholes(), session_part(session));
        Self { pigeonholes, folder: folder.into(), place, session }
    }

    /// Makes a pigeonhole for this session, from which time on the others post their notes to it.
    pub(crate) fn open(&self, owner: OwnerState) -> Result<Pigeonhole> {
        let state = match owner {
            OwnerState::Working => WORKING,
            OwnerState::Waiting => WAITING,
        };
        let name = format!(
            "{}.{}.{:x}.{state}",
            self.place,
            self.session,
            file_time::nanos(SystemTime::now())
        );
        disk::create_folder(&self.pigeonholes)?;
        // It gets its name only when it is locked, or it would pass for abandoned.
        let (draft, path) =
            (self.pigeonholes.join(format!(".{}", self.session)), self.pigeonholes.join(&name));
        // The first line tells those who come later where this session works.
        let first_line = encode(&[RelPath::from(self.folder.as_path())])?;
        let create = || {
            let mut file = File::options().append(true).create(true).mode(0o600).open(&draft)?;
            file.lock()?;
            file.set_len(0)?;
            file.write_all(&first_line)?;
            fs::rename(&draft, &path).map(|()| file)
        };
        Ok(Pigeonhole { name, file: create().at(&path)? })
    }

    pub(crate) fn remove(&self, name: &str) {
        let path = self.pigeonholes.join(name);
        fs::remove_file(&path).if_present(&path).or_log("remove a pigeonhole");
    }

    pub(crate) fn is_in_use(&self, name: &str) -> bool {
        File::open(self.pigeonholes.join(name)).is_ok_and(|file| file.try_lock_shared().is_err())
    }

    /// The pigeonholes of the other sessions here whose owners are alive.
    fn others(&self) -> Result<Vec<(String, File)>> {
        let mut found = Vec::new();
        for path in disk::list(&self.pigeonholes)? {
            let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
            let [place, session, _, state] = name.split('.').collect::<Vec<_>>()[..] else {
                continue;
            };
            let is_here = place.starts_with(&self.place) || self.place.starts_with(place);
            if !is_here || session == self.session {
                continue;
            }
            let opened = File::options().read(true).append(true).open(&path);
            let Some(file) = opened.if_present(&path)? else { continue };
            if file.try_lock_shared().is_err() {
                found.push((name, file));
            } else if state == WAITING {
                // The notes in a working one are still needed when its session is taken up again.
                self.remove(&name);
            }
        }
        Ok(found)
    }

    /// Posts to every other session here. `notes` is called only if there is one.
    pub(crate) fn tell(&self, notes: impl FnOnce() -> Vec<NeighbourNote>) -> Result<()> {
        let others = self.others()?;
        if others.is_empty() { Ok(()) } else { self.post(&others, &notes()) }
    }

    /// Tells the others of changes that this session makes by name, so that they do not take them for their own.
    pub(crate) fn tell_edited<'a>(
        &self,
        changes: impl IntoIterator<Item = &'a Change>,
    ) -> Result<()> {
        self.tell(|| changes.into_iter().map(|change| self.edited(change)).collect())
    }

    fn post(&self, others: &[(String, File)], notes: &[NeighbourNote]) -> Result<()> {
        let bytes = encode(notes)?;
        for (name, mut file) in others.iter().map(|(name, file)| (name, file)) {
            let path = self.pigeonholes.join(name);
            if file.metadata().at(&path)?.len() < MAX_BYTES {
                file.write_all(&bytes).at(&path)?;
            }
        }
        Ok(())
    }

    /// Tells the others that work has begun, and notes which of them are at work already.
    pub(crate) fn begin_work(&self, own: &mut Pigeonhole, at: SnapshotId) -> Result<()> {
        let (others, folder) = (self.others()?, self.folder.as_path().into());
        self.post(
            &others,
            &[NeighbourNote::Began { pigeonhole: own.name.clone(), folder, at: Some(at) }],
        )?;
        let working = others.into_iter().filter(|(name, _)| name.ends_with(WORKING));
        let notes = working.map(|(pigeonhole, file)| {
            // If that cannot be read, it may be anywhere.
            let folder = first_line(&file).unwrap_or_else(|| Path::new("/").into());
            NeighbourNote::Began { pigeonhole, folder, at: None }
        });
        own.append(&encode(&notes.collect::<Vec<_>>())?)
    }

    pub(crate) fn end_work(&self, pigeonhole: &str, at: Option<SnapshotId>) -> Result<()> {
        self.tell(|| vec![NeighbourNote::Ended { pigeonhole: pigeonhole.into(), at }])
    }

    pub(crate) fn absolute(&self, path: &RelPath) -> RelPath {
        self.folder.join(path.as_path()).as_path().into()
    }

    pub(crate) fn edited(&self, Change { path, old, new }: &Change) -> NeighbourNote {
        NeighbourNote::Edited { path: self.absolute(path), old: *old, new: *new }
    }

    /// The notes in a pigeonhole, each with its offset. `None` if some may be missing.
    fn read(&self, name: &str) -> Option<Vec<(u64, NeighbourNote)>> {
        let bytes = fs::read(self.pigeonholes.join(name)).or_log("read a pigeonhole")?;
        let (mut notes, mut offset) = (Vec::new(), 0);
        for line in log::whole_lines(&bytes) {
            // The first line names the owner's folder, and is no note.
            if offset > 0 {
                notes.push((offset, serde_json::from_slice(line).or_log("read a note")?));
            }
            offset += line.len() as u64 + 1;
        }
        ((bytes.len() as u64) < MAX_BYTES).then_some(notes)
    }

    /// Copies to `to` the notes that `from` has received past `length`, and those of commands that were still running
    /// then. False if notes may be missing.
    pub(crate) fn copy_notes(
        &self,
        from: &Pigeonhole,
        length: u64,
        to: &mut Pigeonhole,
    ) -> Result<bool> {
        let Some(notes) = self.read(&from.name) else { return Ok(false) };
        let mut kept = Vec::new();
        for (offset, note) in notes {
            match note {
                note if offset >= length => kept.push(note),
                NeighbourNote::Began { pigeonhole, folder, .. } => {
                    kept.push(NeighbourNote::Began { pigeonhole, folder, at: None });
                }
                NeighbourNote::Ended { pigeonhole: ended, .. } => kept.retain(
                    |note| !matches!(note, NeighbourNote::Began { pigeonhole, .. } if *pigeonhole == ended),
                ),
                _ => {}
            }
        }
        to.append(&encode(&kept)?).map(|()| true)
    }

    /// What the others did between the snapshots `from` and `to`.
    pub(crate) fn heard(
        &self,
        objects: &Objects,
        name: &str,
        from: SnapshotId,
        to: SnapshotId,
    ) -> OthersChanges {
        let Some(notes) = self.read(name) else {
            return OthersChanges {
                overlapped: [RelPath::default()].into(),
                git: true,
                ..OthersChanges::default()
            };
        };
        let (mut heard, mut commands) = (OthersChanges::default(), HashMap::new());
        for (_, note) in notes {
            match note {
                NeighbourNote::Began { pigeonhole, folder, at } => {
                    commands.entry(pigeonhole).or_insert((folder, at, None));
                }
                NeighbourNote::Ended { pigeonhole, at } => {
                    if let Some((_, _, ended)) = commands.get_mut(&pigeonhole) {
                        *ended = at;
                    }
                }
                NeighbourNote::Editing { path } => {
                    if let Some(path) = self.inside(&path) {
                        heard.edits.entry(path).or_default();
                    }
                }
                NeighbourNote::Edited { path, old, new } => {
                    if let Some(path) = self.inside(&path) {
                        heard.edits.entry(path).or_default().push((old, new));
                    }
                }
                NeighbourNote::GitMoved => heard.git = true,
            }
        }
        for (folder, began, ended) in commands.into_values().collect::<BTreeSet<_>>() {
            let (first, last) = (began.unwrap_or(from), ended.unwrap_or(to));
            heard.git |= first.git != last.git;
            // The trees of another folder can only be compared with each other.
            let comparable =
                folder.as_path() == self.folder || (began.is_some() && ended.is_some());
            let changes = comparable.then(|| tree::diff(objects, first.tree, last.tree));
            match changes.and_then(|changes| changes.or_log("compare another session's snapshots"))
            {
                Some(changes) => {
                    let paths = changes
                        .iter()
                        .filter_map(|change| self.inside(&folder.join(&change.path.0)));
                    heard.changed.extend(paths);
                }
                None if self.folder.starts_with(folder.as_path()) => {
                    heard.overlapped.insert(RelPath::default());
                }
                None => heard.overlapped.extend(self.inside(&folder)),
            }
        }
        heard
    }

    fn inside(&self, absolute: &RelPath) -> Option<RelPath> {
        absolute.as_path().strip_prefix(&self.folder).ok().map(RelPath::from)
    }
}

/// Removes what a session that is forgotten has left.
pub(crate) fn remove_all_of(store: &Store, session: &str) -> Result<()> {
    let session = session_part(session);
    for path in disk::list(&store.pigeonholes())? {
        if path
            .file_name()
            .is_some_and(|name| name.to_string_lossy().split('.').nth(1) == Some(&session))
        {
            fs::remove_file(&path).if_present(&path)?;
        }
    }
    Ok(())
}

fn session_part(session: &str) -> String {
    format!("{:016x}", Id::of(session.as_bytes()).short())
}

fn encode(lines: &[impl Serialize]) -> Result<Vec<u8>> {
    log::json_lines(lines).map_err(CheckpointError::corrupt)
}

fn first_line(mut file: &File) -> Option<RelPath> {
    const MAX_LINE: u64 = 32 << 10;
    let mut bytes = Vec::new();
    let read =
        file.seek(SeekFrom::Start(0)).and_then(|_| file.take(MAX_LINE).read_to_end(&mut bytes));
    read.or_log("read a pigeonhole")?;
    serde_json::from_slice(log::whole_lines(&bytes).next()?).or_log("read a pigeonhole")
}

impl Pigeonhole {
    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.write_all(bytes).at(self.name.as_ref())
    }

    pub(crate) fn length(&self) -> Result<u64> {
        Ok(self.file.metadata().at(self.name.as_ref())?.len())
    }

    /// The present time by the clock that stamps files: no later change gets an earlier one. Since Linux 6.13 no
    /// earlier change has it either, because a file whose times have been read is stamped by a finer clock.
    pub(crate) fn file_time(&self) -> Result<i64> {
        let now = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
        let touch = || {
            rustix::fs::futimens(
                &self.file,
                &Timestamps { last_access: now, last_modification: now },
            )?;
            self.file.metadata()
        };
        // The first touch only has the times read, so that the second is stamped by the finer clock.
        Ok(file_time::ctime(&touch().and_then(|_| touch()).at(self.name.as_ref())?))
    }
}

/// What a path held before an edit, and after it.
type EditStep = (Option<Entry>, Option<Entry>);

/// What other sessions did while one was measuring.
#[derive(Default)]
pub(crate) struct OthersChanges {
    /// Their edits by name, in order.
    edits: HashMap<RelPath, Vec<EditStep>>,
    /// The paths that changed while a command of theirs ran.
    changed: BTreeSet<RelPath>,
    /// The folders in which it is not known what changed meanwhile.
    overlapped: BTreeSet<RelPath>,
    /// Whether git's state moved meanwhile.
    pub(crate) git: bool,
}

impl OthersChanges {
    /// Whether their edits by name make up the whole of this change.
    pub(crate) fn explains(&self, change: &Change) -> bool {
        let mut state = change.old;
        for &(old, new) in self.edits.get(&change.path).into_iter().flatten() {
            if old == state {
                state = new;
            }
            if state == change.new {
                return true;
            }
        }
        false
    }

    /// Whether this change began with an edit of theirs.
    pub(crate) fn edited_first(&self, change: &Change) -> bool {
        self.edits
            .get(&change.path)
            .is_some_and(|edits| edits.iter().any(|(old, _)| *old == change.old))
    }

    /// Whether they may have had a hand in it.
    pub(crate) fn may_share(&self, change: &Change) -> bool {
        let Change { path, old, .. } = change;
        let was_edited_since = self
            .edits
            .get(path)
            .is_some_and(|edits| edits.last().is_none_or(|(_, new)| new != old));
        was_edited_since
            || self.changed.contains(path)
            || self.overlapped.iter().any(|folder| path.is_within(folder))
    }
}
