//! Diffs and rewinds.

use anstyle::Style;
use moorline_checkpoint::{Conflict, DiffReport, FileDiff, RewindReport};
use moorline_store::TaskId;

use crate::output::{self, ACCENT, BAD, FAINT, GOOD, REMOVED, STRONG, WARN, excerpt, safe, styled};

const MAX_UNSURE_SHOWN: usize = 10;
const MAX_SKIPS_SHOWN: usize = 10;
const BAR_WIDTH: usize = 40;

/// What a diff leaves out.
pub(crate) fn print_notes(DiffReport { unsure, gaps, notes, .. }: &DiffReport, shows_unsure: bool) {
    gaps.iter().chain(notes).for_each(|note| output::notice(note));
    if !unsure.is_empty() && !shows_unsure {
        let names: Vec<_> =
            unsure.iter().take(MAX_UNSURE_SHOWN).map(|path| output::path(path)).collect();
        let (names, more) =
            (names.join(", "), if unsure.len() > MAX_UNSURE_SHOWN { " and more" } else { "" });
        output::notice(&format!(
            "left out, since they may be someone else's (--unsure shows them): {names}{more}"
        ));
    }
}

pub(crate) fn coloured(file: &FileDiff) -> String {
    let (mut text, mut in_hunk) = (String::new(), false);
    for line in String::from_utf8_lossy(&file.patch).lines() {
        // Two whole hashes, which only `git apply` needs.
        if !in_hunk && line.starts_with("index ") {
            continue;
        }
        if line == "GIT binary patch" {
            return text + "Binary files differ\n";
        }
        in_hunk = line.starts_with("@@") || (in_hunk && !line.starts_with("diff"));
        let style = match line.chars().next() {
            _ if !in_hunk => STRONG,
            Some('@') => ACCENT,
            Some('+') => GOOD,
            Some('-') => REMOVED,
            _ => Style::new(),
        };
        text.extend([&styled(style, safe(line)), "\n"]);
    }
    text
}

pub(crate) fn summary(files: &[FileDiff]) -> String {
    let names: Vec<_> = files.iter().map(|file| output::path(&file.path)).collect();
    let width = names.iter().map(|name| name.chars().count()).max().unwrap_or(0);
    let most = files.iter().map(|file| file.added + file.removed).fold(BAR_WIDTH, usize::max);
    let bar = |style, mark: &str, lines: usize| {
        styled(style, mark.repeat((lines * BAR_WIDTH).div_ceil(most)))
    };
    let mut text = String::new();
    for (FileDiff { added, removed, binary, kind, .. }, name) in files.iter().zip(names) {
        let change = match added + removed {
            _ if *binary => format!(" bin {kind}"),
            0 => format!("   0 {kind}"),
            lines => format!("{lines:4} {}{}", bar(GOOD, "+", *added), bar(REMOVED, "-", *removed)),
        };
        text.push_str(&format!(" {name:width$} | {change}\n"));
    }
    let (added, removed) =
        files.iter().fold((0, 0), |sum, file| (sum.0 + file.added, sum.1 + file.removed));
    text + &format!(" {} changed, +{added} -{removed}\n", output::count(files.len(), "file"))
}

fn names(conflicts: &[Conflict]) -> Vec<String> {
    conflicts.iter().map(ToString::to_string).collect()
}

/// Why a rewind touched nothing.
pub(crate) fn print_conflicts(task: TaskId, conflicts: &[Conflict]) {
    let (unsure, changed): (Vec<_>, Vec<_>) =
        conflicts.iter().cloned().partition(Conflict::is_unsure);
    let list = |conflicts: &[Conflict]| {
        names(conflicts)
            .iter()
            .for_each(|name| output::note(format_args!("  {}", excerpt(name, 4096))));
    };
    let refused = moorline::report::rewind_refused(task, conflicts);
    output::note(format_args!("{} {}:", styled(BAD, "error:"), refused.error));
    list(if changed.is_empty() { &unsure } else { &changed });
    if !changed.is_empty() && !unsure.is_empty() {
        output::note("And it is unsure whose these changes are:");
        list(&unsure);
    }
}

/// What a rewind touched, and what it left.
pub(crate) fn print_rewound(
    RewindReport { paths, git, forced, skipped, notes, .. }: &RewindReport,
) {
    for change in paths {
        output::line(format_args!("{:9} {}", change.kind, output::path(&change.path)));
    }
    for item in git {
        output::line(format_args!("{:9} git {}", "moved", output::safe(item)));
    }
    for name in names(forced) {
        output::line(format_args!("{} {}", styled(WARN, "forced   "), excerpt(&name, 4096)));
    }
    for skip in skipped.iter().take(MAX_SKIPS_SHOWN) {
        let line = format!("skipped   {} ({})", output::path(&skip.path), skip.reason);
        output::line(styled(FAINT, line));
    }
    if skipped.len() > MAX_SKIPS_SHOWN {
        let more = skipped.len() - MAX_SKIPS_SHOWN;
        output::line(styled(FAINT, format_args!("skipped   {more} more, which --json lists")));
    }
    notes.iter().for_each(|note| output::notice(note));
}
