//! Shows what a task changed.

use std::io::IsTerminal;

use anstyle::{AnsiColor, Style};
use clap::Args;
use moorline_checkpoint::FileDiff;
use serde_json::{Value, json};

use super::{Context, Outcome};
use crate::{
    args::Target,
    exit::Exit,
    output::{self, ACCENT, GOOD, STRONG, safe, styled},
};

const REMOVED: Style = AnsiColor::Red.on_default();
const BAR_WIDTH: usize = 40;

#[derive(Args)]
pub(crate) struct Diff {
    #[command(flatten)]
    target: Target,
    /// Only count the changed lines of each file
    #[arg(long)]
    stat: bool,
}

pub(super) async fn run(context: &Context, Diff { target, stat }: Diff) -> Outcome {
    let files = context.showing("comparing", context.moorline.diff(target.task)).await?;
    let forced = context.moorline.environment().get("CLICOLOR_FORCE").is_some_and(|on| on != "0");
    if context.json {
        let files: Vec<_> = files.iter().map(|file| as_json(file, stat)).collect();
        output::json(&json!({"task": target.task, "files": files}));
    } else if files.is_empty() {
        let task = target.task;
        match context.moorline.checkpoints().timeline(&task.to_string(), "").can_undo() {
            Ok(true) => output::note(format_args!(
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
    Ok(Exit::Done)
}

fn as_json(file: &FileDiff, stat: bool) -> Value {
    let FileDiff { path, kind, added, removed, binary, patch, .. } = file;
    let (path, change) = (path.to_string_lossy(), kind.to_string());
    let mut object = json!({"path": path, "change": change, "added": added, "removed": removed, "binary": binary});
    if !stat {
        object["patch"] = String::from_utf8_lossy(patch).into();
    }
    object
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
