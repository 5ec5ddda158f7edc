//! Shows what a task changed.

use std::{io::IsTerminal, path::PathBuf};

use anstyle::{AnsiColor, Style};
use clap::Args;
use moorline_checkpoint::{DiffOptions, DiffReport, FileDiff};

use super::{Context, Outcome};
use crate::{
    args::Target,
    exit::Exit,
    output::{self, ACCENT, GOOD, STRONG, safe, styled},
};

const REMOVED: Style = AnsiColor::Red.on_default();
const MAX_UNSURE_SHOWN: usize = 10;
const BAR_WIDTH: usize = 40;

#[derive(Args)]
pub(crate) struct Diff {
    #[command(flatten)]
    target: Target,
    /// Only count the changed lines of each file
    #[arg(long)]
    stat: bool,
    /// Also show the changes that may be someone else's
    #[arg(long)]
    unsure: bool,
    /// Only these files and folders
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
}

pub(super) async fn run(context: &Context, request: Diff) -> Outcome {
    let Diff { target: Target { task }, stat, unsure: shows_unsure, paths } = request;
    let paths = context.moorline.paths_in_task(task, None, ".".as_ref(), &paths).await?;
    let options = DiffOptions::new().paths(&paths).unsure(shows_unsure);
    let report = context.showing("comparing", context.moorline.diff_with(task, options)).await?;
    let exit = if report.gaps.is_empty() { Exit::Done } else { Exit::Failed };
    if context.json {
        output::json(&moorline::report::diff(task, &report, stat));
        return Ok(exit);
    }
    let DiffReport { files, unsure, gaps, notes, .. } = report;
    gaps.iter().chain(&notes).for_each(|note| output::notice(note));
    if !unsure.is_empty() && !shows_unsure {
        let names: Vec<_> =
            unsure.iter().take(MAX_UNSURE_SHOWN).map(|path| output::path(path)).collect();
        let (names, more) =
            (names.join(", "), if unsure.len() > MAX_UNSURE_SHOWN { " and more" } else { "" });
        output::notice(&format!(
            "left out, since they may be someone else's (--unsure shows them): {names}{more}"
        ));
    }
    let forced = context.moorline.environment().get("CLICOLOR_FORCE").is_some_and(|on| on != "0");
    if files.is_empty() {
        match context.moorline.checkpoints().timeline(&task.to_string(), "").can_undo() {
            _ if !gaps.is_empty() || !notes.is_empty() || !unsure.is_empty() => {}
            Ok(true) if paths.is_empty() => output::note(format_args!(
                "the task's changes were rewound; `moorline rewind {task} --undo` brings them back"
            )),
            _ => output::note("no files changed"),
        }
    } else if stat {
        output::text(summary(&files));
    } else if std::io::stdout().is_terminal() || forced {
        files.iter().all(|file| output::text(coloured(file)));
    } else {
        files.iter().all(|file| output::raw(&file.patch));
    }
    Ok(exit)
}

fn coloured(file: &FileDiff) -> String {
    let (mut text, mut in_hunk) = (String::new(), false);
    for line in String::from_utf8_lossy(&file.patch).lines() {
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

fn summary(files: &[FileDiff]) -> String {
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
