//! Matches the paths in `Read` and `Edit` rules, which are written as in a `.gitignore`.

use std::path::{Path, PathBuf};

use globset::{GlobBuilder, GlobMatcher};
use moorline_backend::without_dots;

use crate::{Place, operations::real};

#[derive(Clone, Debug)]
pub(crate) struct PathPattern {
    start: Start,
    /// How many folders it first goes up.
    ups: usize,
    glob: GlobMatcher,
    /// The names that it begins with, up to the first with a wildcard.
    plain_part: PathBuf,
    /// The same at any depth, unless it says where it starts.
    anywhere: Option<GlobMatcher>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Start {
    /// `//path`
    Root,
    /// `~/path`
    Home,
    /// `/path`
    Project,
    /// `./path` and `path`
    Folder,
}

impl PathPattern {
    pub(crate) fn new(text: &str) -> Result<Self, globset::Error> {
        let starts = [
            ("//", Start::Root),
            ("~/", Start::Home),
            ("/", Start::Project),
            ("./", Start::Folder),
        ];
        let marked =
            starts.into_iter().find_map(|(mark, start)| Some((start, text.strip_prefix(mark)?)));
        let (start, rest) = marked.unwrap_or((Start::Folder, text));
        let below = rest.trim_start_matches("../");
        let ups = (rest.len() - below.len()) / "../".len();
        let below =
            Some(below.trim_end_matches('/')).filter(|it| !["", "."].contains(it)).unwrap_or("**");
        let compile = |glob: &str| {
            Ok(GlobBuilder::new(glob).literal_separator(true).build()?.compile_matcher())
        };
        let anywhere =
            (marked.is_none() && ups == 0).then(|| compile(&format!("**/{below}"))).transpose()?;
        let glob = match &anywhere {
            Some(anywhere) if !below.contains('/') => anywhere.clone(),
            _ => compile(below)?,
        };
        let is_plain = |name: &&str| !name.contains(['*', '?', '[', '{', '\\']);
        let plain_part = below.split('/').take_while(is_plain).collect();
        Ok(Self { start, ups, glob, plain_part, anywhere })
    }

    /// Whether it names this absolute path or a folder above it. Allow rules go by this. Blocks.
    pub(crate) fn matches_strictly(&self, path: &Path, project: &Path, place: &Place) -> bool {
        // What is allowed in a copy of the project is not thereby allowed in the user's own folder.
        let is_in_copy = place.copy.as_ref().is_some_and(|copy| copy.in_original(path) != path);
        self.names(path, project, place)
            || (is_in_copy && self.holds_in_original(Self::names, path, project, place))
    }

    /// As [`matches_strictly`](Self::matches_strictly), and also from any other start that its writer may have meant.
    /// Ask and deny rules go by this.
    pub(crate) fn matches_loosely(&self, path: &Path, project: &Path, place: &Place) -> bool {
        self.may_mean(path, project, place)
            || self.holds_in_original(Self::may_mean, path, project, place)
    }

    /// For a task in a copy of the project, what `test` would say if the task worked in the original.
    fn holds_in_original(
        &self,
        test: fn(&Self, &Path, &Path, &Place) -> bool,
        path: &Path,
        project: &Path,
        place: &Place,
    ) -> bool {
        let Some(copy) = &place.copy else { return false };
        let original = Place { folder: copy.in_original(&place.folder), ..place.clone() };
        test(self, &copy.in_original(path), &copy.in_original(project), &original)
    }

    fn names(&self, path: &Path, project: &Path, place: &Place) -> bool {
        self.start_in(project, place)
            .is_some_and(|start| self.matches_from(start, &self.glob, path))
    }

    fn start_in<'a>(&self, project: &'a Path, place: &'a Place) -> Option<&'a Path> {
        match self.start {
            Start::Root => Some(Path::new("/")),
            Start::Home => place.home.as_deref(),
            Start::Project => Some(project),
            Start::Folder => Some(&*place.folder),
        }
    }

    /// Whether it names `path` by way of a link in its own plain part.
    fn leads_to(&self, path: &Path, start: &Path) -> bool {
        let written = without_dots(&self.gone_up(start).join(&self.plain_part));
        path.strip_prefix(real(&written)).is_ok_and(|below| {
            self.matches_from(start, &self.glob, &PathBuf::from_iter(written.iter().chain(below)))
        })
    }

    fn gone_up(&self, start: &Path) -> PathBuf {
        start.join(PathBuf::from_iter(std::iter::repeat_n("..", self.ups)))
    }

    fn may_mean(&self, path: &Path, project: &Path, place: &Place) -> bool {
        let starts: &[&Path] = match self.start {
            Start::Root | Start::Home => &[],
            Start::Project => &[project, &place.folder, Path::new("/")],
            Start::Folder => &[project, &place.folder],
        };
        let glob = self.anywhere.as_ref().unwrap_or(&self.glob);
        // `secrets/**` is about the folder too, which a search or a `rm -r` may name.
        let is_about_contents = glob.glob().glob().ends_with("/**");
        let matches = |path: &Path| {
            self.names(path, project, place)
                || starts.iter().any(|start| self.matches_from(start, glob, path))
                || starts
                    .iter()
                    .copied()
                    .chain(self.start_in(project, place))
                    .any(|start| self.leads_to(path, start))
        };
        // No real name is a NUL, so only a wildcard matches this one.
        matches(path) || (is_about_contents && matches(&path.join("\0")))
    }

    fn matches_from(&self, start: &Path, glob: &GlobMatcher, path: &Path) -> bool {
        let start = self.gone_up(start);
        [without_dots(&start), real(&start)].iter().any(|start| {
            let below = path.strip_prefix(start).into_iter().flat_map(Path::ancestors);
            below.filter(|path| !path.as_os_str().is_empty()).any(|path| glob.is_match(path))
        })
    }
}
