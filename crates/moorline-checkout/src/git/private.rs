//! Makes a checkout's own repository. It has the project's refs and index, and none of its remotes or hooks.

use std::{fmt::Write, fs, path::Path};

use git2::{Oid, RepositoryState};
use moorline_checkpoint::trees::{RelPath, Trees};

use super::{Repo, Settings, index, lfs};
use crate::{
    disk,
    error::{At, InGit, Result},
};

/// The settings that say what a file in the working tree means.
const COPIED_SETTINGS: [&str; 12] = [
    "core.attributesfile",
    "core.autocrlf",
    "core.eol",
    "core.excludesfile",
    "core.filemode",
    "core.ignorecase",
    "core.precomposeunicode",
    "core.sparsecheckout",
    "core.sparsecheckoutcone",
    "core.symlinks",
    "filter.",
    "index.sparse",
];
const COPIED_REFS: [&str; 3] = ["refs/heads/", "refs/remotes/", "refs/tags/"];

pub(crate) struct PrivateRepo {
    /// What HEAD is at.
    pub(crate) commit: Option<Oid>,
    pub(crate) notices: Vec<String>,
}

/// Makes a repository for a project that has none. Without it, git would take any repository above the folder for the
/// task's.
pub(crate) fn create_empty(trees: &Trees, folder: &Path) -> Result<()> {
    let settings = Settings(trees.git_settings(None).unwrap_or_default());
    create(folder, &settings, "ref: refs/heads/main")
}

pub(crate) fn borrow_from(folder: &Path, objects: &Path) -> Result<()> {
    let line = [objects.as_os_str().as_encoded_bytes(), b"\n"].concat();
    disk::write_new(&folder.join("objects/info/alternates"), &line)
}

/// Keeps these paths ignored, whatever becomes of `.gitignore`, so that no commit or checkpoint takes them in.
pub(crate) fn exclude(folder: &Path, paths: &[RelPath]) -> Result<()> {
    let file = folder.join("info/exclude");
    // A fork's repository is as a task has left it, so a link here could lead anywhere.
    let is_plain =
        |path: &Path| path.symlink_metadata().map_or(true, |it| it.is_file() || it.is_dir());
    if paths.is_empty() || !file.ancestors().take(2).all(is_plain) {
        return Ok(());
    }
    let max_mib = 16;
    let mut text = moorline_disk::read_small(&file, max_mib).if_present(&file)?.unwrap_or_default();
    for path in paths {
        text.extend(b"\n/");
        for &byte in path.as_bytes() {
            match byte {
                b'\n' | b'\r' => text.push(b'?'),
                b'*' | b'?' | b'[' | b'\\' | b' ' => text.extend([b'\\', byte]),
                _ => text.push(byte),
            }
        }
    }
    text.push(b'\n');
    disk::create_parent(&file)?;
    disk::write_new(&file, &text)
}

fn create(folder: &Path, settings: &Settings, head: &str) -> Result<()> {
    for name in ["hooks", "info", "objects/info", "objects/pack", "refs/heads", "refs/tags"] {
        disk::create_folder(&folder.join(name))?;
    }
    let (name, email) = settings.identity();
    let own = [
        ("core.repositoryformatversion", "0"),
        ("core.logallrefupdates", "true"),
        ("user.name", name),
        ("user.email", email),
        // The user's signing key is out of the task's reach.
        ("commit.gpgsign", "false"),
        // Git's maintenance would go on in the background, and outlive the command.
        ("gc.auto", "0"),
        ("maintenance.auto", "false"),
    ];
    let is_copied = |name: &str| {
        COPIED_SETTINGS.iter().any(|it| name == *it || (it.ends_with('.') && name.starts_with(it)))
    };
    let copied = settings.0.iter().filter(|(name, _)| is_copied(name));
    let mut config = String::new();
    for (name, value) in copied.map(|(name, value)| (&**name, &**value)).chain(own) {
        write_setting(&mut config, name, value);
    }
    disk::write_new(&folder.join("config"), config.as_bytes())?;
    disk::write_new(&folder.join("HEAD"), format!("{head}\n").as_bytes())
}

fn write_setting(config: &mut String, name: &str, value: &str) {
    let quoted = |text: &str| {
        format!("\"{}\"", text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n"))
    };
    let Some((section, key)) = name.rsplit_once('.') else { return };
    let header = match section.split_once('.') {
        Some((section, subsection)) => format!("{section} {}", quoted(subsection)),
        None => section.to_owned(),
    };
    // Writing to a string cannot fail.
    let _ = writeln!(config, "[{header}]\n\t{key} = {}", quoted(value));
}

impl Repo {
    /// Makes a repository like this one in `folder`, or one that is detached `at` a commit. It has no objects yet.
    pub(crate) fn create_private(&self, folder: &Path, at: Option<Oid>) -> Result<PrivateRepo> {
        let head = self.git.find_reference("HEAD").in_git()?;
        let commit = at.or(self.git.head().if_known()?.and_then(|head| head.target()));
        let head = match (head.symbolic_target().in_git()?.filter(|_| at.is_none()), commit) {
            (Some(branch), _) => format!("ref: {branch}"),
            (None, commit) => commit.map(|commit| commit.to_string()).unwrap_or_default(),
        };
        create(folder, &self.settings, &head)?;
        self.copy_refs(folder)?;

        let (common, own) = (self.git.commondir(), self.git.path());
        let mut files = ["info/exclude", "info/attributes", "shallow"]
            .map(|name| (common, name.into()))
            .to_vec();
        match at {
            Some(commit) => index::create(&folder.join("index"), &self.files_of(Some(commit))?)?,
            None => {
                // A split index keeps most of itself in one of these.
                let names = disk::list(own)?
                    .into_iter()
                    .filter_map(|it| Some(it.file_name()?.to_str()?.to_owned()));
                files.extend(
                    names.filter(|name| name.starts_with("sharedindex.")).map(|name| (own, name)),
                );
                files.extend(["index", "info/sparse-checkout"].map(|name| (own, name.into())));
            }
        }
        for (from, name) in files.iter().filter(|(from, name)| from.join(name).is_file()) {
            fs::copy(from.join(name), folder.join(name)).at(&from.join(name))?;
            disk::sync(&folder.join(name))?;
        }

        let mut notices = Vec::from_iter(lfs::lend(common, folder)?);
        if at.is_none() && self.git.state() != RepositoryState::Clean {
            notices.push("a merge, a rebase or the like is in progress in the project; the task gets the files as they are, and cannot go on with it".into());
        }
        if self.settings.0.iter().any(|(name, _)| name.ends_with(".promisor")) {
            notices.push("the project is a partial clone, so the task's git cannot read what has not been fetched, and may be unable to commit".into());
        }
        Ok(PrivateRepo { commit, notices })
    }

    fn copy_refs(&self, folder: &Path) -> Result<()> {
        let mut packed = String::new();
        for reference in self.git.references().in_git()?.flatten() {
            let is_copied = |name: &&str| COPIED_REFS.iter().any(|start| name.starts_with(start));
            let Some(name) = reference.name().ok().filter(is_copied) else { continue };
            if let Some(target) = reference.target() {
                packed.extend([&target.to_string(), " ", name, "\n"]);
            } else if let Ok(Some(target)) = reference.symbolic_target() {
                // Such as `origin/HEAD`, by which scripts find the default branch. Git packs none of these.
                disk::create_parent(&folder.join(name))?;
                disk::write_new(&folder.join(name), format!("ref: {target}\n").as_bytes())?;
            }
        }
        disk::write_new(&folder.join("packed-refs"), packed.as_bytes())
    }
}
