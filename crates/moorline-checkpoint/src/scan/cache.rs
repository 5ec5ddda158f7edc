//! The stat cache: one node a folder, kept as a log in which a later node replaces an earlier one.
//!
//! A node is checked against the disk before it is believed, and is written only once its objects
//! are durable. So the file needs no sync and no lock, and losing any of it costs only time.

use std::{collections::HashMap, fs::File, io::Write, path::PathBuf};

use crate::{
    disk::{self, Reader, put_field},
    entry::Entry,
    error::Optional,
    objects::Id,
    path::RelPath,
    tree,
};

/// What the last snapshot saw of one folder.
#[derive(Default, PartialEq)]
pub(super) struct FolderNode {
    /// The folder's own stamp. While it holds, so does the list of names.
    pub(super) listing: u64,
    /// The ignore rules that reached the folder, and those in force inside it.
    pub(super) inherited: u64,
    pub(super) rules: u64,
    /// The tracked paths that overrode those rules; 0 if no rule matched.
    pub(super) tracked: u64,
    pub(super) has_skips: bool,
    /// Whether it can change with no event from the watcher, and so must be visited every time.
    pub(super) volatile: bool,
    pub(super) id: Id,
    pub(super) tree: Vec<u8>,
    /// One for each entry of the tree.
    pub(super) stamps: Vec<[u8; 8]>,
}

impl FolderNode {
    pub(super) fn entries(&self) -> impl Iterator<Item = (&[u8], Entry, u64)> {
        let stamped = tree::entries(&self.tree).zip(&self.stamps);
        stamped.map(|((name, entry), stamp)| (name, entry, u64::from_le_bytes(*stamp)))
    }

    fn encode(&self, path: &RelPath, out: &mut Vec<u8>) {
        let mut body = Vec::with_capacity(self.size());
        put_field(&mut body, &path.0);
        for number in [self.listing, self.inherited, self.rules, self.tracked] {
            body.extend(number.to_le_bytes());
        }
        body.extend([u8::from(self.has_skips), u8::from(self.volatile)]);
        body.extend(self.id.0);
        put_field(&mut body, &self.tree);
        put_field(&mut body, self.stamps.as_flattened());
        out.extend(crc32fast::hash(&body).to_le_bytes());
        put_field(out, &body);
    }

    fn decode(reader: &mut Reader<'_>) -> Option<(RelPath, Self)> {
        let sum = reader.u32()?;
        let mut body = Reader(reader.field().filter(|body| crc32fast::hash(body) == sum)?);
        let path = RelPath(body.field()?.into());
        let node = Self {
            listing: body.u64()?,
            inherited: body.u64()?,
            rules: body.u64()?,
            tracked: body.u64()?,
            has_skips: body.array()? != [0],
            volatile: body.array()? != [0],
            id: Id(body.array()?),
            tree: body.field()?.into(),
            stamps: body.field()?.as_chunks().0.into(),
        };
        Some((path, node))
    }

    fn size(&self) -> usize {
        128 + self.tree.len() + self.stamps.len() * 8
    }
}

pub(super) struct Cache {
    pub(super) nodes: HashMap<RelPath, FolderNode>,
    path: PathBuf,
    /// `None` if the file cannot be added to.
    length: Option<usize>,
}

impl Cache {
    pub(super) fn load(path: PathBuf) -> Self {
        let bytes = disk::read_cache(&path).unwrap_or_default();
        let (mut reader, mut nodes, mut read) = (Reader(&bytes), HashMap::new(), 0);
        while let Some((folder, node)) = FolderNode::decode(&mut reader) {
            nodes.insert(folder, node);
            read = bytes.len() - reader.0.len();
        }
        Self { nodes, path, length: (read > 0 && read == bytes.len()).then_some(read) }
    }

    pub(super) fn entry_count(&self) -> usize {
        self.nodes.values().map(|node| node.stamps.len()).sum()
    }

    /// Drops a folder and all below it.
    pub(super) fn remove(&mut self, path: RelPath) {
        let mut pending = vec![path];
        while let Some(path) = pending.pop() {
            if let Some(node) = self.nodes.remove(&path) {
                let folders = node.entries().filter(|(_, entry, _)| entry.is_folder());
                pending.extend(folders.map(|(name, ..)| path.join(name)));
            }
        }
    }

    /// Appends the changed nodes, or starts afresh once a third of the file is stale.
    pub(super) fn update(&mut self, changed: Vec<(RelPath, FolderNode)>) {
        if changed.is_empty() {
            return;
        }
        let mut bytes = Vec::new();
        for (path, node) in changed {
            if self.length.is_some() {
                node.encode(&path, &mut bytes);
            }
            self.nodes.insert(path, node);
        }
        let live: usize = self.nodes.iter().map(|(path, node)| path.0.len() + node.size()).sum();
        let grown = self.length.map(|length| length + bytes.len());
        self.length = if grown.is_some_and(|grown| grown < live * 3 / 2 + (64 << 10)) {
            let file = File::options().append(true).open(&self.path);
            file.and_then(|mut file| file.write_all(&bytes))
                .or_log("add to the stat cache")
                .and(grown)
        } else {
            bytes.clear();
            self.nodes.iter().for_each(|(path, node)| node.encode(path, &mut bytes));
            disk::replace(&self.path, &bytes).or_log("save the stat cache").map(|()| bytes.len())
        };
    }
}
