//! The lines that begin with a slash.

use clap::{CommandFactory, Parser};
use moorline::{Conversation, Error, Moorline};
use moorline_checkpoint::{CheckpointError, Conflict, DiffOptions, RewindOptions};

use crate::{
    exit::Failure,
    next,
    output::{self, FAINT, STRONG, excerpt, styled},
    view::{changes, words::describe_agent},
};

const HELP: &str = "\
/diff            show what each prompt has changed (also --stat and --unsure)
/rewind          take back the latest prompt's changes; again for the one before
                 (also --undo, --dry-run, --force and --skip-unsure)
/agent [NAME]    go on with a named agent, or with a backend such as codex
/exit            leave, as Ctrl-D does; `moorline chat -c` comes back
What you type during a turn steers it, and Ctrl-C stops it.
End a line with \\ to go on in the next.";

#[derive(Parser)]
#[command(multicall = true, disable_help_subcommand = true, disable_help_flag = true)]
pub(super) enum Command {
    Diff {
        #[arg(long)]
        stat: bool,
        #[arg(long)]
        unsure: bool,
    },
    Rewind {
        #[arg(long)]
        undo: bool,
        #[arg(long)]
        dry_run: bool,
        #[arg(long)]
        force: bool,
        #[arg(long, conflicts_with = "undo")]
        skip_unsure: bool,
    },
    Agent {
        name: Option<String>,
    },
    Help,
    #[command(alias = "quit")]
    Exit,
}

pub(super) fn names() -> impl Iterator<Item = String> {
    Vec::from_iter(Command::command().get_subcommands().map(|it| format!("/{}", it.get_name())))
        .into_iter()
}

impl Command {
    /// `None` for a line that is meant for the agent, as one that begins with a path is.
    pub(super) fn of(line: &str) -> Option<Result<Self, Failure>> {
        let words = Vec::from_iter(line.trim().strip_prefix('/')?.split_whitespace());
        let misread = |_| {
            Failure::usage(format_args!(
                "`{}` was not sent; /help lists the commands and their flags",
                excerpt(line, 60)
            ))
        };
        words
            .first()?
            .chars()
            .all(|c| c.is_ascii_alphabetic())
            .then(|| Self::try_parse_from(&words).map_err(misread))
    }

    /// Leaving is the caller's to do.
    pub(super) async fn run(
        self,
        moorline: &Moorline,
        conversation: &Conversation,
    ) -> Result<(), Failure> {
        match self {
            Self::Diff { stat, unsure } => diff(moorline, conversation, stat, unsure).await?,
            Self::Rewind { undo, dry_run, force, skip_unsure } => {
                let options =
                    RewindOptions::new().force(force).skip_unsure(skip_unsure).dry_run(dry_run);
                rewind(moorline, conversation, undo, options).await?;
            }
            Self::Agent { name } => {
                if let Some(name) = name {
                    conversation.use_agent(&name).await?;
                }
                output::note(format_args!(
                    "the agent is {}",
                    describe_agent(&conversation.agent().await?)
                ));
            }
            Self::Help => output::note(HELP),
            Self::Exit => {}
        }
        Ok(())
    }
}

async fn diff(
    moorline: &Moorline,
    conversation: &Conversation,
    stat: bool,
    unsure: bool,
) -> Result<(), Failure> {
    let reports = conversation.diff(DiffOptions::new().unsure(unsure)).await?;
    if reports.is_empty() {
        output::note("no files changed");
    }
    for (task, report) in reports {
        let prompt = excerpt(&moorline.engine().task(task).await?.prompt, 60);
        output::line(format_args!(
            "{} {}",
            styled(FAINT, next::short(task)),
            styled(STRONG, prompt)
        ));
        changes::print_notes(&report, unsure);
        if stat {
            output::text(changes::summary(&report.files));
        } else {
            for file in &report.files {
                output::text(changes::coloured(file));
            }
        }
    }
    Ok(())
}

async fn rewind(
    moorline: &Moorline,
    conversation: &Conversation,
    undo: bool,
    options: RewindOptions,
) -> Result<(), Failure> {
    let rewound = if undo {
        conversation.undo_rewind(options).await
    } else {
        conversation.rewind(options).await
    };
    let (task, report) = match (rewound, conversation.latest().await?) {
        (Ok(Some(rewound)), _) => rewound,
        (Ok(None), _) => {
            output::note(if undo {
                "there has been no /rewind to undo"
            } else {
                "nothing to put back"
            });
            return Ok(());
        }
        (Err(Error::Running(_)), _) => {
            return Err(Failure::refused("a turn is running; Ctrl-C stops it"));
        }
        (Err(Error::Checkpoint(CheckpointError::Conflicts(conflicts))), Some(latest)) => {
            changes::print_conflicts(latest, &conflicts);
            let may_skip = !undo && conflicts.iter().any(Conflict::is_unsure);
            let skip =
                if may_skip { ", and --skip-unsure leaves the unsure ones alone" } else { "" };
            output::note(format_args!("Adding --force overwrites them{skip}."));
            return Ok(());
        }
        (Err(error), _) => return Err(error.into()),
    };
    changes::print_rewound(&report);
    let prompt = excerpt(&moorline.engine().task(task).await?.prompt, 32);
    output::note(if report.incomplete {
        format!("some changes of “{prompt}” cannot be taken back, and stay")
    } else if options.is_dry_run() {
        "a dry run; nothing was touched".into()
    } else if undo {
        "the rewind is undone".into()
    } else {
        format!("back as before “{prompt}”; /rewind --undo reverses this")
    });
    Ok(())
}
