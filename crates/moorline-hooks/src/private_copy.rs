//! Runs a hook for a session in a private copy of a project.
//!
//! A hook was written for the project. In the copy its scripts may be missing or out of date, and it may not know the
//! paths. So a guard also runs in the project, and the stricter answer counts. Where the command can be pointed at the
//! project's scripts, those run in the copy, to see the task's files. Neither of these runs can change the project.

use std::{
    fmt::Display,
    path::{Path, PathBuf},
};

use moorline_policy::CopiedProject;
use moorline_process::{Command, Output};
use serde_json::Value;

use crate::{
    Decision, Hook, HookContext, HookEvent, HookOutcome, file, hook::Dialect, run::launch,
    scripts::Scripts,
};

/// Takes the place of `CLAUDE_PROJECT_DIR` in front of a script's name. The script itself still gets the copy in that one.
pub(crate) const ORIGINAL_VARIABLE: &str = "MOORLINE_ORIGINAL_DIR";

/// The run of a hook whose answer counts.
pub(crate) struct Run {
    pub(crate) ran: Result<Output, String>,
    pub(crate) ran_in_project: bool,
    pub(crate) notice: Option<String>,
}

impl Run {
    fn in_copy(ran: Result<Output, String>, notice: Option<String>) -> Self {
        Self { ran, ran_in_project: false, notice }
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
    let copy = context.copy.clone()?;
    let folder = hook.project.clone().unwrap_or_else(|| context.project.clone());
    let (command, original) = (hook.command.clone(), copy.in_original(&folder));
    let compare = move || {
        original.is_dir().then(|| Comparison {
            scripts: Scripts::compare(&command, &original, &folder),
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
            let notice = self.notice("may work on your project's files and not the task's, since its command has your project's path. Write $CLAUDE_PROJECT_DIR for that");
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
        let (hook, stale) = (self.hook, self.stale_file());
        let in_copy = match stale.and_then(|_| pointed_at_original(hook, &self.comparison)) {
            Some(pointed) => self.launch(&pointed).await.ok(),
            None if self.comparison.scripts.missing.is_empty() => self.launch(hook).await.ok(),
            None => None,
        };
        let works_in_copy =
            stale.is_none() && in_copy.as_ref().is_some_and(|it| has_judged(hook, it));
        // A prompt has no paths that could mislead its guard.
        if works_in_copy && hook.event != HookEvent::BeforeTool {
            return Run::in_copy(self.output_or_launch(in_copy).await, None);
        }
        let why = match stale {
            Some(file) => why_stale(file),
            None if works_in_copy => "it may go by your project's paths".into(),
            None => "it failed in the task's folder".into(),
        };
        match (in_copy, self.launch_in_project().await) {
            (in_copy, Err(refusal)) => Run::in_copy(
                self.output_or_launch(in_copy).await,
                self.notice(format!("may let through what it should stop, since {why}. It cannot be tried in your project: {refusal}")),
            ),
            (Some(in_copy), Ok(in_project)) if !overrules(hook, &in_project, &in_copy) => {
                let notice = self.notice_of_second_run(&in_copy, &in_project, &why);
                Run::in_copy(Ok(in_copy), notice)
            }
            (in_copy, Ok(in_project)) => self.go_by_project(in_copy.as_ref(), in_project, &why),
        }
    }

    /// What the user should know when the answer in the copy counts.
    fn notice_of_second_run(
        &self,
        in_copy: &Output,
        in_project: &Output,
        why: &str,
    ) -> Option<String> {
        let is_denied = strictness(self.hook, in_copy) == Strictness::Denies;
        if has_crashed(in_project) && !is_denied {
            self.notice(format!("was also tried in your project, since {why}. It failed there, so if it is a guard, it may let through what it should stop"))
        } else if self.stale_file().is_some() {
            self.notice_of_run_in_project(why)
        } else if is_denied && strictness(self.hook, in_project) == Strictness::Allows {
            self.notice("denies in the task's folder what it would allow in your project. If it goes by your project's path, have it use $CLAUDE_PROJECT_DIR")
        } else {
            None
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
            ran_in_project: true,
            notice: self.notice_of_run_in_project(why),
        }
    }

    async fn output_or_launch(&self, output: Option<Output>) -> Result<Output, String> {
        match output {
            Some(output) => Ok(output),
            None => self.launch(self.hook).await,
        }
    }

    async fn launch(&self, hook: &Hook) -> Result<Output, String> {
        launch(hook, self.context, &self.stdin, self.prepare).await
    }

    async fn launch_in_project(&self) -> Result<Output, String> {
        let Comparison { copy, original, .. } = &self.comparison;
        let hook =
            Hook { project: Some(original.clone()), uses_original: true, ..self.hook.clone() };
        let mut stdin = self.stdin.clone();
        move_paths(&mut stdin, copy.copy(), copy.original());
        launch(&hook, self.context, &stdin, self.prepare).await
    }

    fn stale_file(&self) -> Option<&PathBuf> {
        self.comparison.scripts.missing.first().or(self.comparison.scripts.stale.as_ref())
    }

    fn notice_of_run_in_project(&self, why: &str) -> Option<String> {
        self.notice(format!("ran in your project, which it cannot change, since {why}"))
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
    (command != hook.command).then(|| Hook { command, uses_original: true, ..hook.clone() })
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
    Asks,
    Denies,
}

fn strictness(hook: &Hook, output: &Output) -> Strictness {
    let mut outcome = HookOutcome::default();
    outcome.add_answer(hook, output);
    match outcome.decision {
        Decision::Allow if outcome.stop.is_none() => Strictness::Allows,
        Decision::Ask(_) => Strictness::Asks,
        _ => Strictness::Denies,
    }
}

/// Has the texts in `value` name the folder `to` wherever they name `from`.
pub(crate) fn move_paths(value: &mut Value, from: &Path, to: &Path) {
    match value {
        Value::String(text) => {
            *text = text.replace(&*from.to_string_lossy(), &to.to_string_lossy())
        }
        Value::Array(items) => items.iter_mut().for_each(|item| move_paths(item, from, to)),
        Value::Object(members) => members.values_mut().for_each(|item| move_paths(item, from, to)),
        _ => {}
    }
}
