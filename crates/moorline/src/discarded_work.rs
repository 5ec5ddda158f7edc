//! Finds out whether an isolated task may have thrown away the uncommitted work that its folder began with.

use moorline_backend::{Action, EventKind};
use moorline_engine::{Engine, Record, Task};
use moorline_store::TaskId;

use crate::{Error, landing::resolver_for};

/// Whether a command that can do so was asked for by `task`, the tasks that it continues, or their children in the same folder.
/// It may have been, if one of the tasks that it continues has been deleted.
pub(crate) async fn may_have_discarded_work(engine: &Engine, task: &Task) -> Result<bool, Error> {
    let mut waiting = vec![task.clone()];
    let mut seen = Vec::new();
    while let Some(task) = waiting.pop() {
        if seen.contains(&task.id) {
            continue;
        }
        seen.push(task.id);
        if discards_work(engine, task.id).await? {
            return Ok(true);
        }
        for child in engine.inspect(task.id).await?.children {
            match engine.task(child).await {
                Err(error) if error.is_not_found() => {}
                child => waiting.extend(Some(child?).filter(|child| !child.options.isolate)),
            }
        }
        // A task that resolves a landing starts from a fresh merge, so what its predecessor discarded is back.
        let Some(earlier) = task.continues.filter(|&id| resolver_for(id) != task.id) else {
            continue;
        };
        let earlier = match engine.task(earlier).await {
            Err(error) if error.is_not_found() => return Ok(true),
            earlier => earlier?,
        };
        if task.private_folder.is_some() && earlier.private_folder.is_some() {
            waiting.push(earlier);
        }
    }
    Ok(false)
}

async fn discards_work(engine: &Engine, task: TaskId) -> Result<bool, Error> {
    let mut journal = engine.follower(task);
    while let Some(entry) = journal.try_next().await? {
        if let Record::Agent(EventKind::ToolUse { call }) = entry.record
            && let Action::Run { command, .. } = &call.action
            && is_discarding_command(command)
        {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Whether git is told to put a file back as it was committed or staged, or to delete one that is neither. A plain `git stash` does not count:
/// the work stays in the repository, where a landing sees it.
fn is_discarding_command(line: &str) -> bool {
    let discards_work = |words: &Vec<String>| {
        let Some((verb, rest)) = words.split_first() else { return false };
        let has = |options: &[&str]| rest.iter().any(|word| options.contains(&word.as_str()));
        let has_flag = |flags: &[char]| {
            let mut short =
                rest.iter().filter(|word| word.starts_with('-') && !word.starts_with("--"));
            short.any(|word| word.contains(flags))
        };
        let is_forced = has_flag(&['f']) || has(&["--force", "--discard-changes"]);
        match verb.as_str() {
            "checkout" => is_forced || !(has_flag(&['b', 'B']) || has(&["--detach", "--orphan"])),
            "switch" => is_forced,
            "clean" => !has_flag(&['n', 'X']) && !has(&["--dry-run"]),
            "restore" => !has(&["--staged", "-S"]) || has(&["--worktree", "-W"]),
            "reset" => has(&["--hard", "--merge", "--keep"]),
            "stash" => has(&["drop", "clear"]),
            "show" => line.contains('>') && rest.iter().any(|word| word.contains(':')),
            "checkout-index" | "read-tree" => true,
            _ => false,
        }
    };
    line.contains("git") && moorline_policy::git_commands(line).iter().any(discards_work)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_command_that_can_discard_work_is_a_cleaning() {
        for command in [
            "git stash; git stash drop",
            "make && git -C . clean -fd",
            "sh -c 'git restore a'",
            "git checkout -qb fix; git checkout a",
            "git show HEAD:a > a",
        ] {
            assert!(is_discarding_command(command), "{command}");
        }
        for command in [
            "git commit -am 'git clean'",
            "git checkout -qb fix; git switch -c other",
            "git stash; make; git stash pop",
            "git reset HEAD~1; git restore --staged a; git clean -n",
            "echo git reset --hard",
        ] {
            assert!(!is_discarding_command(command), "{command}");
        }
    }
}
