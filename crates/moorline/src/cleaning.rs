//! Finds out whether an isolated task may have thrown away the uncommitted work that its folder began with.

use moorline_backend::{Action, EventKind, ToolCall, Verdict};
use moorline_engine::{Engine, Record, Task};
use moorline_policy::{Place, Rules};
use moorline_store::TaskId;

use crate::{Error, blocking::blocking, isolation::predecessor, landing::resolver_for};

/// The git commands that can put a file back as it was committed, or delete one that never was.
const VERBS: [&str; 9] = [
    "checkout",
    "checkout-index",
    "clean",
    "read-tree",
    "reset",
    "restore",
    "stash",
    "switch",
    "show *:*",
];

/// Whether such a command was asked for by `task`, the tasks that it continues, or their children in the same folder.
pub(crate) async fn has_cleaned(engine: &Engine, task: &Task) -> Result<bool, Error> {
    let mut waiting = vec![task.clone()];
    let mut seen = Vec::new();
    while let Some(task) = waiting.pop() {
        if seen.contains(&task.id) {
            continue;
        }
        seen.push(task.id);
        if cleans(engine, task.id).await? {
            return Ok(true);
        }
        for child in engine.inspect(task.id).await?.children {
            match engine.task(child).await {
                Err(error) if error.is_not_found() => {}
                child => waiting.extend(Some(child?).filter(|child| !child.options.isolate)),
            }
        }
        // A resolver starts from a merge, which has that work again.
        waiting
            .extend(predecessor(engine, &task).await?.filter(|it| resolver_for(it.id) != task.id));
    }
    Ok(false)
}

async fn cleans(engine: &Engine, task: TaskId) -> Result<bool, Error> {
    let mut journal = engine.follower(task);
    while let Some(entry) = journal.try_next().await? {
        if let Record::Agent(EventKind::ToolUse { call }) = entry.record
            && matches!(&call.action, Action::Run { command, .. } if command.contains("git"))
            && blocking(move || Ok::<_, Error>(is_cleaning(&call))).await?
        {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Rules look at every part of a command line, through wrappers and past git's own options.
fn is_cleaning(call: &ToolCall) -> bool {
    let rules = VERBS.iter().flat_map(|verb| format!("Bash(git {verb} *)").parse());
    rules.fold(Rules::new(), Rules::deny).judge(call, &Place::new("/")) != Verdict::Pass
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cleaning_is_found_wherever_it_stands_in_a_command_line() {
        let judge = |command: &str| {
            is_cleaning(&ToolCall::new("1", "shell", ().into()).with_action(Action::run(command)))
        };
        for command in [
            "git stash",
            "make && git -C . clean -fd",
            "sh -c 'git restore a'",
            "git show HEAD:a > a",
        ] {
            assert!(judge(command), "{command}");
        }
        for command in [
            "git commit -am 'git clean'",
            "git status; git diff",
            "git show HEAD",
            "echo git reset",
        ] {
            assert!(!judge(command), "{command}");
        }
    }
}
