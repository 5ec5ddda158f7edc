//! Shell completions: clap's script, and a few lines that have it ask for this workspace's tasks.

use clap::CommandFactory;
use clap_complete::Shell;
use moorline_protocol::Completions;
use moorline_store::ListQuery;

use super::{Context, VerbResult, manual};
use crate::{
    args::Cli,
    exit::Exit,
    next,
    output::{self, excerpt},
};

const MAX_OFFERED: usize = 30;

pub(super) fn script(shell: Shell, json: bool) -> VerbResult {
    let (mut command, mut script) = (Cli::command(), Vec::new());
    clap_complete::generate(shell, &mut command, "moorline", &mut script);
    let script = String::from_utf8_lossy(&script);
    let takes_task = |verb: &&clap::Command| verb.get_positionals().any(|it| it.get_id() == "task");
    let verbs =
        Vec::from_iter(command.get_subcommands().filter(takes_task).map(|verb| verb.get_name()))
            .join(" ");
    let script = match shell {
        Shell::Bash => {
            format!("{script}{}", include_str!("completions/tasks.bash").replace("VERBS", &verbs))
        }
        Shell::Fish => {
            format!("{script}{}", include_str!("completions/tasks.fish").replace("VERBS", &verbs))
        }
        Shell::Zsh => with_tasks_for_zsh(&script),
        _ => script.into(),
    };
    manual::print(script.as_bytes(), Completions::new, json)
}

fn with_tasks_for_zsh(script: &str) -> String {
    let line_for = |line: &str| match line {
        // The script may run as soon as it has been read, so the function comes first.
        "#compdef moorline" => format!("{line}\n{}", include_str!("completions/tasks.zsh")),
        _ if line.starts_with("':task -- ") || line.contains(":TASK:_default'") => {
            line.replace(":_default'", ":_moorline_tasks'")
        }
        _ => line.to_owned(),
    };
    script.lines().map(|line| line_for(line) + "\n").collect()
}

/// The newest tasks, each with a few words if the shell shows them.
pub(super) async fn tasks(context: &Context, shell: Shell) -> VerbResult {
    let workspace = context.moorline.workspace_key(".".as_ref())?;
    let rows = context.moorline.list(Some(workspace), ListQuery::newest(MAX_OFFERED)).await?.tasks;
    let last = rows.first().map(|_| ("last".to_owned(), "the newest task".to_owned()));
    let offers = rows
        .iter()
        .map(|row| (next::short(row.task), format!("{}, {}", row.state, excerpt(&row.prompt, 50))));
    for (handle, about) in last.into_iter().chain(offers) {
        output::line(match shell {
            Shell::Zsh => format!("{handle}:{about}"),
            Shell::Fish => format!("{handle}\t{about}"),
            _ => handle,
        });
    }
    for row in rows.iter().filter(|_| shell == Shell::Bash) {
        output::line(row.task);
    }
    Ok(Exit::Done)
}
