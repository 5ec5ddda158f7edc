//! Runs a hook for a session in a private copy of a project.
//!
//! A hook was written for the project, and may know it by its path. So a guard finds the copy at that path.
//!
//! The copy may also lack the hook's files, or have old scripts. The project's scripts then run in the copy, if the command
//! can be pointed at them. Such a guard also runs in the project, where all that it loads is at hand, and the stricter
//! answer counts. None of these runs can change the project.

use std::{
    fmt::Display,
    path::{Path, PathBuf},
};

use moorline_policy::CopiedProject;
use moorline_process::{Command, Output};
use serde_json::Value;

use crate::{
    Decision, Hook, HookContext, HookEvent, HookOutcome,
    copied_paths::{can_move_back, input_for_original},
    file,
    hook::{Dialect, View},
    launch::{ORIGINAL_VARIABLE, launch},
    scripts::Scripts,
};

const NAMES_PROJECT: &str = "may work on your project's files and not the task's, since its command has your project's path. Write $CLAUDE_PROJECT_DIR for that";
const LACKS_GIT_SETTINGS: &str = "the task's repository has none of your remotes or git settings";
const SEES_OTHER_PATH: &str = "sees the path of the task's folder, so it does not hold if it goes by your project's. It may also miss your git remotes";

/// The run of a hook whose answer counts.
pub(crate) struct Run {
    pub(crate) ran: Result<Output, String>,
    pub(crate) saw_original_paths: bool,
    pub(crate) notice: Option<String>,
}

impl Run {
    fn in_copy(ran: Result<Output, String>, notice: Option<String>) -> Self {
        Self { ran, saw_original_paths: false, notice }
    }
}

pub(crate) async fn run<Prepared: Future<Output = Result<Command, String>>>(
    hook: &Hook,
    context: &HookContext,
    stdin: Value,
    prepare: &impl Fn(&Hook, Command) -> Prepared,
) -> Run {
    let Some(comparison) = compare_with_original(hook, context).await else {
        return Run::in_copy(launch(hook, context, &stdin, prepare).await, None);
    };
    let in_copy = HookInCopy { hook, context, stdin, prepare, comparison };
    match hook.event.is_guard() && !hook.is_in_background() {
        true => in_copy.run_guard().await,
        false => in_copy.run_other().await,
    }
}

/// `None` unless the session works in a copy whose original is on this machine.
async fn compare_with_original(hook: &Hook, context: &HookContext) -> Option<Comparison> {
    let (copy, home) = (context.copy.clone()?, context.home.clone());
    let folder = hook.project.clone().unwrap_or_else(|| context.project.clone());
    let (command, original) = (hook.command.clone(), copy.in_original(&folder));
    let compare = move || {
        original.is_dir().then(|| Comparison {
            scripts: Scripts::compare(&command, &original, &folder, home.as_deref()),
            copy,
            original,
        })
    };
    tokio::task::spawn_blocking(compare).await.ok()?
}

struct Comparison {
    copy: CopiedProject,
    /// The folder of the user's project that the hook was written for.
    original: PathBuf,
    scripts: Scripts,
}

struct HookInCopy<'a, Prepare> {
    hook: &'a Hook,
    context: &'a HookContext,
    stdin: Value,
    prepare: &'a Prepare,
    comparison: Comparison,
}

impl<Prepare, Prepared> HookInCopy<'_, Prepare>
where
    Prepare: Fn(&Hook, Command) -> Prepared,
    Prepared: Future<Output = Result<Command, String>>,
{
    /// A hook that decides nothing runs once, with the project's script only if the copy has none.
    async fn run_other(&self) -> Run {
        let Some(missing) = self.comparison.scripts.missing.first() else {
            let original = self.comparison.copy.original().to_string_lossy();
            let names_original = self.hook.command.iter().any(|word| word.contains(&*original));
            let notice = self.notice(NAMES_PROJECT);
            return Run::in_copy(self.launch(self.hook).await, notice.filter(|_| names_original));
        };
        let why = why_stale(missing);
        if let Some(pointed) = pointed_at_original(self.hook, &self.comparison)
            && let Ok(output) = self.launch(&pointed).await
        {
            return Run::in_copy(
                Ok(output),
                self.notice(format!("ran your project's script, since {why}")),
            );
        }
        Run::in_copy(
            self.launch(self.hook).await,
            self.notice(format!("may not work, since {why}")),
        )
    }

    async fn run_guard(&self) -> Run {
        if let Some(file) = self.stale_file() {
            let why = why_stale(file);
            let in_copy = match pointed_at_original(self.hook, &self.comparison) {
                Some(pointed) => self.launch(&pointed).await,
                None if self.comparison.scripts.missing.is_empty() => self.launch(self.hook).await,
                None => Err(why.clone()),
            };
            return self.also_run_in_project(Run::in_copy(in_copy, None), &why).await;
        }
        let in_copy = self.run_at_projects_path().await;
        match &in_copy.ran {
            Ok(output) if has_judged(self.hook, output) => {
                // At the project's path it has the project's settings too.
                match self.comparison.scripts.needs_git_settings && !in_copy.saw_original_paths {
                    true => self.also_run_in_project(in_copy, LACKS_GIT_SETTINGS).await,
                    false => in_copy,
                }
            }
            _ => self.also_run_in_project(in_copy, "it failed in the task's folder").await,
        }
    }

    async fn run_at_projects_path(&self) -> Run {
        let hook = Hook { view: View::CopyAsOriginal, ..self.hook.clone() };
        let stdin = input_for_original(&self.stdin, &self.comparison.copy);
        match launch(&hook, self.context, &stdin, self.prepare).await {
            Ok(output) => match self.exact_rewrite(&output).await {
                Some(exact) => Run::in_copy(Ok(exact), None),
                None => Run { ran: Ok(output), saw_original_paths: true, notice: None },
            },
            Err(refusal) => {
                let notice = self.notice(format!("{SEES_OTHER_PATH} ({refusal})"));
                // A prompt has no paths that could mislead its guard.
                let is_of_calls = self.hook.event == HookEvent::BeforeTool;
                Run::in_copy(self.launch(self.hook).await, notice.filter(|_| is_of_calls))
            }
        }
    }

    /// Asks for a rewrite again with the copy's own paths, if that in `output` may not survive being moved back to them.
    async fn exact_rewrite(&self, output: &Output) -> Option<Output> {
        let is_rewrite = |output: &Output| strictness(self.hook, output) == Strictness::Rewrites;
        if !is_rewrite(output) || can_move_back(&self.stdin, &self.comparison.copy) {
            return None;
        }
        self.launch(self.hook).await.ok().filter(is_rewrite)
    }

    async fn also_run_in_project(&self, in_copy: Run, why: &str) -> Run {
        let in_project = match self.launch_in_project().await {
            Ok(in_project) => in_project,
            Err(refusal) => {
                let notice = self.notice_of_doubt(
                    why,
                    &format!("It cannot be tried in your project: {refusal}"),
                );
                return match in_copy.ran {
                    Ok(_) => Run { notice, ..in_copy },
                    Err(_) => Run::in_copy(self.launch(self.hook).await, notice),
                };
            }
        };
        match &in_copy.ran {
            Ok(output) if !overrules(self.hook, &in_project, output) => {
                let is_denied = strictness(self.hook, output) == Strictness::Denies;
                let notice = match has_crashed(&in_project) && !is_denied {
                    true => self.notice_of_doubt(
                        why,
                        "It was also tried in your project, and failed there",
                    ),
                    false => self.notice_of_run_in_project(why),
                };
                Run { notice, ..in_copy }
            }
            ran => self.go_by_project(ran.as_ref().ok(), in_project, why),
        }
    }

    fn go_by_project(&self, in_copy: Option<&Output>, in_project: Output, why: &str) -> Run {
        // To Claude Code's hooks a crash is only a warning. But this one may be the private folder's doing, and must not pass.
        let is_our_doing = self.stale_file().is_some()
            || (was_refused_a_write(&in_project) && !in_copy.is_some_and(was_refused_a_write));
        if is_our_doing && has_crashed(&in_project) && in_project.stdout.text().trim().is_empty() {
            let said = in_project.stderr.text();
            let said = said.lines().last().unwrap_or_default();
            return Run::in_copy(
                Err(format!("{why}. In your project, which it may not change, it failed: {said}")),
                None,
            );
        }
        Run {
            ran: Ok(in_project),
            saw_original_paths: true,
            notice: self.notice_of_run_in_project(why),
        }
    }

    async fn launch(&self, hook: &Hook) -> Result<Output, String> {
        launch(hook, self.context, &self.stdin, self.prepare).await
    }

    async fn launch_in_project(&self) -> Result<Output, String> {
        let Comparison { copy, original, .. } = &self.comparison;
        let hook =
            Hook { project: Some(original.clone()), view: View::Original, ..self.hook.clone() };
        launch(&hook, self.context, &input_for_original(&self.stdin, copy), self.prepare).await
    }

    fn stale_file(&self) -> Option<&PathBuf> {
        self.comparison.scripts.missing.first().or(self.comparison.scripts.stale.as_ref())
    }

    fn notice_of_run_in_project(&self, why: &str) -> Option<String> {
        self.notice(format!("ran in your project, which it cannot change, since {why}"))
    }

    fn notice_of_doubt(&self, why: &str, second_run: &str) -> Option<String> {
        self.notice(format!("may let through what it should stop, since {why}. {second_run}"))
    }

    fn notice(&self, what: impl Display) -> Option<String> {
        Some(format!("hook `{}` {what}", self.hook.name))
    }
}

fn why_stale(file: &Path) -> String {
    format!(
        "{} is missing or different in the task's folder. If git ignores it, list it in .worktreeinclude, or make it with --setup",
        file.display()
    )
}

/// The hook with the project's scripts in its command. `None` if it names one in a way that cannot be changed.
fn pointed_at_original(
    hook: &Hook,
    Comparison { scripts, original, .. }: &Comparison,
) -> Option<Hook> {
    let is_for_shell = hook.command.iter().any(|word| word == file::BASH_OR_SH);
    let mut command = hook.command.clone();
    for script in &scripts.named {
        let (name, before) = (script.to_str()?, command.clone());
        let whole = original.join(script).to_str()?.to_owned();
        let quoted = shlex::try_quote(&whole).ok()?;
        let point = |word: &str| {
            let bare = word.trim_end_matches(';');
            if bare.trim_start_matches("./") == name {
                word.replacen(bare, &quoted, 1)
            } else if bare.trim_end_matches(['"', '\'']).ends_with(&format!("/{name}")) {
                word.replace("CLAUDE_PROJECT_DIR", ORIGINAL_VARIABLE)
                    .replace("MOORLINE_PROJECT_DIR", ORIGINAL_VARIABLE)
            } else {
                word.into()
            }
        };
        for argument in &mut command {
            *argument = match !is_for_shell && argument.trim_start_matches("./") == name {
                true => whole.clone(),
                false => Vec::from_iter(argument.split(' ').map(point)).join(" "),
            };
        }
        if command == before {
            return None;
        }
    }
    (command != hook.command).then(|| Hook { command, view: View::Original, ..hook.clone() })
}

/// Whether a run says anything of the call.
fn has_judged(hook: &Hook, output: &Output) -> bool {
    match output.status.code() {
        // A shell's codes for a program that could not start.
        Some(126 | 127) => false,
        // To Claude Code these are mere warnings.
        Some(1 | 3..126) if hook.dialect != Dialect::Moorline => {
            !output.stdout.text().trim().is_empty()
        }
        _ => true,
    }
}

fn has_crashed(output: &Output) -> bool {
    !matches!(output.status.code(), Some(0 | 2))
}

fn was_refused_a_write(output: &Output) -> bool {
    let said = output.stderr.text().to_lowercase();
    ["read-only file system", "permission denied"].iter().any(|sign| said.contains(sign))
}

/// Whether a guard's answer in the project counts in place of that in the copy.
fn overrules(hook: &Hook, in_project: &Output, in_copy: &Output) -> bool {
    // A crash there may only mean that it could not write its log.
    !has_judged(hook, in_copy)
        || (!has_crashed(in_project) && strictness(hook, in_project) > strictness(hook, in_copy))
}

#[derive(PartialEq, PartialOrd)]
enum Strictness {
    Allows,
    Rewrites,
    Asks,
    Denies,
}

fn strictness(hook: &Hook, output: &Output) -> Strictness {
    let mut outcome = HookOutcome::default();
    let rewritten = outcome.add_answer(hook, output);
    match outcome.decision {
        Decision::Allow if outcome.stop.is_none() && rewritten.is_some() => Strictness::Rewrites,
        Decision::Allow if outcome.stop.is_none() => Strictness::Allows,
        Decision::Ask(_) => Strictness::Asks,
        _ => Strictness::Denies,
    }
}
