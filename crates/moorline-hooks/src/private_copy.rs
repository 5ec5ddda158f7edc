//! Runs a hook for a session in a private copy of a project, where its scripts may be missing or out of date.
//!
//! The project's own scripts then stand in. They run in the copy if the command can be pointed at them, so that they see
//! the task's files. A guard also runs in the project, where all that it loads is at hand, and the stricter answer counts.
//! Neither run may write in the project.

use std::path::Path;

use moorline_policy::CopiedProject;
use moorline_process::{Command, Output};
use serde_json::Value;

use crate::{
    Decision, Hook, HookContext, HookOutcome, file, hook::Dialect, run::launch, scripts::Scripts,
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
    let as_it_is = || launch(hook, context, &stdin, prepare);
    let Some(copy) = &context.copy else { return Run::in_copy(as_it_is().await, None) };
    let folder = hook.project.clone().unwrap_or_else(|| context.project.clone());
    let original = copy.in_original(&folder);
    let compare = {
        let (command, original) = (hook.command.clone(), original.clone());
        // On another machine there may be no project.
        move || original.is_dir().then(|| Scripts::compare(&command, &original, &folder))
    };
    let Ok(Some(scripts)) = tokio::task::spawn_blocking(compare).await else {
        return Run::in_copy(as_it_is().await, None);
    };
    let is_guard = hook.event.is_guard() && !hook.is_in_background();
    let stale = scripts.missing.first().or(scripts.stale.as_ref().filter(|_| is_guard));
    let why = match stale {
        Some(file) => format!(
            "{} is missing or different in the task's folder. If git ignores it, list it in .worktreeinclude",
            file.display()
        ),
        None => "it failed in the task's folder".into(),
    };
    let tell = |what: &str| Some(format!("hook `{}` {what}, since {why}", hook.name));

    let pointed = stale.and_then(|_| pointed_at_original(hook, &scripts, &original));
    let in_copy = match &pointed {
        Some(pointed) => launch(pointed, context, &stdin, prepare).await.ok(),
        None if is_guard && !scripts.missing.is_empty() => None,
        None => match as_it_is().await {
            Ok(output) if is_guard && stale.is_none() && has_judged(hook, &output) => {
                return Run::in_copy(Ok(output), None);
            }
            ran if !is_guard => return Run::in_copy(ran, None),
            ran => ran.ok(),
        },
    };
    let in_project = match is_guard {
        true => {
            Some(launch_in_project(hook, context, copy, &original, stdin.clone(), prepare).await)
        }
        false => None,
    };
    match (in_copy, in_project) {
        (Some(own), Some(Ok(projects))) if !overrules(hook, &projects, &own) => {
            let what = match has_judged(hook, &projects) && !has_crashed(&projects) {
                true => "also ran in your project",
                false => {
                    "may let through what it should stop. It was also tried in your project, and failed there"
                }
            };
            Run::in_copy(Ok(own), tell(what))
        }
        // To Claude Code's hooks a crash is only a warning. But this one may be the sandbox's doing, and must not pass.
        (_, Some(Ok(projects)))
            if stale.is_some()
                && has_crashed(&projects)
                && projects.stdout.text().trim().is_empty() =>
        {
            let said = projects.stderr.text();
            let said = said.lines().last().unwrap_or_default();
            Run::in_copy(
                Err(format!("{why}. In your project, where it may not write, it failed: {said}")),
                None,
            )
        }
        (_, Some(Ok(projects))) => {
            Run { ran: Ok(projects), ran_in_project: true, notice: tell("ran in your project") }
        }
        (Some(own), None) => Run::in_copy(Ok(own), tell("ran your project's script")),
        (own, refusal) => {
            let why =
                refusal.and_then(Result::err).map(|why| format!(" ({why})")).unwrap_or_default();
            let ran = match own {
                Some(own) => Ok(own),
                None => as_it_is().await,
            };
            Run::in_copy(
                ran,
                tell(&format!("could not use your project's files{why}, and may not work")),
            )
        }
    }
}

async fn launch_in_project<Prepared: Future<Output = Result<Command, String>>>(
    hook: &Hook,
    context: &HookContext,
    copy: &CopiedProject,
    original: &Path,
    mut stdin: Value,
    prepare: &impl Fn(&Hook, Command) -> Prepared,
) -> Result<Output, String> {
    let hook = Hook { project: Some(original.into()), uses_original: true, ..hook.clone() };
    move_paths(&mut stdin, copy.copy(), copy.original());
    launch(&hook, context, &stdin, prepare).await
}

/// The hook with the project's scripts in its command. `None` if it names one in a way that cannot be changed.
fn pointed_at_original(hook: &Hook, scripts: &Scripts, original: &Path) -> Option<Hook> {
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

/// Whether a guard's answer in the project counts in place of that in the copy.
fn overrules(hook: &Hook, in_project: &Output, in_copy: &Output) -> bool {
    // A crash there may only mean that it could not write its log.
    !has_judged(hook, in_copy)
        || (!has_crashed(in_project) && strictness(hook, in_project) > strictness(hook, in_copy))
}

fn strictness(hook: &Hook, output: &Output) -> u8 {
    let mut outcome = HookOutcome::default();
    outcome.add_answer(hook, output);
    match outcome.decision {
        Decision::Allow if outcome.stop.is_none() => 0,
        Decision::Ask(_) => 1,
        _ => 2,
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
