//! Runs one hook once, as a child process with JSON on its stdin.

use std::path::PathBuf;

use moorline_process::{Command, Output, RunOptions};
use serde_json::Value;

use crate::{Hook, HookContext, file, hook::Dialect};

/// Takes the place of `CLAUDE_PROJECT_DIR` in front of a script's name. The script itself still gets the copy in that one.
pub(crate) const ORIGINAL_VARIABLE: &str = "MOORLINE_ORIGINAL_DIR";

/// The error says why the hook could not start.
pub(crate) async fn launch<Prepared: Future<Output = Result<Command, String>>>(
    hook: &Hook,
    context: &HookContext,
    stdin: &Value,
    prepare: &impl Fn(&Hook, Command) -> Prepared,
) -> Result<Output, String> {
    let as_seen = |folder: &PathBuf| match &context.copy {
        Some(copy) if hook.needs_copy_as_original() => copy.in_original(folder),
        _ => folder.clone(),
    };
    let project = &as_seen(hook.project.as_ref().unwrap_or(&context.project));
    let original = context.copy.as_ref().map_or(project.clone(), |copy| copy.in_original(project));
    // With `args` there is no shell to expand these.
    let fill_in = |word: &String| {
        let word = word
            .replace("${CLAUDE_PROJECT_DIR}", &project.to_string_lossy())
            .replace(&format!("${{{ORIGINAL_VARIABLE}}}"), &original.to_string_lossy());
        match &hook.plugin {
            Some(plugin) => word.replace("${CLAUDE_PLUGIN_ROOT}", &plugin.to_string_lossy()),
            None => word,
        }
    };
    let has_args = hook.dialect != Dialect::Moorline
        && !hook.command.iter().any(|word| word == file::BASH_OR_SH);
    let words =
        if has_args { hook.command.iter().map(fill_in).collect() } else { hook.command.clone() };
    let (program, arguments) = words.split_first().ok_or("its command is empty")?;
    let folder = as_seen(hook.project.as_ref().unwrap_or(&context.cwd));
    let base = hook.plugin.as_ref().unwrap_or(project);
    let program = if program.contains('/') { base.join(program) } else { PathBuf::from(program) };
    let mut command = prepare(hook, Command::new(program).args(arguments).current_dir(folder))
        .await?
        .env("CLAUDE_PROJECT_DIR", project)
        .env("MOORLINE_PROJECT_DIR", project);
    if hook.uses_original() {
        command = command.env(ORIGINAL_VARIABLE, &original);
    }
    if let Some(plugin) = &hook.plugin {
        command = command.env("CLAUDE_PLUGIN_ROOT", plugin).env("MOORLINE_PLUGIN_ROOT", plugin);
    }
    let options = RunOptions::new().stdin(format!("{stdin}\n")).timeout(hook.timeout);
    command.run(options).await.map_err(|error| error.to_string())
}
