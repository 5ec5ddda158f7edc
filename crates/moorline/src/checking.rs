//! A task's check. Its command is stored at the spawn, so nothing that the agent writes can change which one runs.

use std::{
    collections::BTreeMap, fs, io::Read, os::unix::fs::PermissionsExt, path::Path, sync::Arc,
};

use moorline_backend::{ToolOutput, async_trait};
use moorline_engine::{CheckRun, Checker, Pause, PauseCode};
use moorline_store::TaskId;
use moorline_workspace::{SandboxMode, Session};
use sha2::{Digest, Sha256};

use crate::{
    Error, Settings, blocking::blocking, provision::TaskProvisioner, shell::CommandFolder,
    task_settings::TaskSettings,
};

const MAX_SCRIPTS: usize = 16;
const MAX_SCRIPT_BYTES: u64 = 1 << 20;
/// Programs that run what a file of the project says.
const RECIPES: [(&str, &str); 6] = [
    ("make", "Makefile"),
    ("make", "makefile"),
    ("just", "justfile"),
    ("npm", "package.json"),
    ("pnpm", "package.json"),
    ("yarn", "package.json"),
];
const INTERPRETERS: [&str; 10] =
    [".", "source", "sh", "bash", "zsh", "python", "python3", "node", "ruby", "perl"];

/// Refuses a check that cannot be meant, and notes the scripts of the workspace that it runs.
pub(crate) fn pin_check(task: &mut TaskSettings, workspace: &Path) -> Result<(), Error> {
    let Some(command) = &task.settings.check else { return Ok(()) };
    if command.trim().is_empty() || command.contains('\0') {
        return Err(Error::Invalid("--check is empty or holds a NUL character".into()));
    }
    // With `--from` the task starts at another commit, where the scripts may differ from those here.
    if task.settings.from.is_none() && task.check_scripts.is_empty() {
        let found = files_run_by(command, workspace)
            .into_iter()
            .filter_map(|name| Some((digest(&workspace.join(&name))?, name)));
        task.check_scripts = found.map(|(digest, name)| (name, digest)).take(MAX_SCRIPTS).collect();
    }
    Ok(())
}

fn words(command: &str) -> Vec<String> {
    let spaced = command.replace([';', '&', '|', '(', ')', '\n'], " ; ");
    shlex::split(&spaced).unwrap_or_default()
}

/// The files that a command line may run, as far as its words show. A line in quotes counts too, as for `sh -c`.
/// Those that it only reads, such as tests, are left out: the agent is meant to change them.
fn files_run_by(command: &str, workspace: &Path) -> Vec<String> {
    let words = Vec::from_iter(words(command).iter().flat_map(|word| self::words(word)));
    let (mut scripts, mut folders, mut before) = (Vec::new(), Vec::new(), ";");
    for word in &words {
        let own = ["$PWD/", "${PWD}/", &format!("{}/", workspace.display())];
        let name = own.iter().find_map(|prefix| word.strip_prefix(prefix)).unwrap_or(word);
        let is_run = word.starts_with("./")
            || [".sh", ".mk"].iter().any(|ending| word.ends_with(ending))
            || (before == ";" && word.contains('/'));
        if INTERPRETERS.contains(&before) && word.starts_with('-') {
            continue;
        } else if ["cd", "-C"].contains(&before) {
            folders.push(name);
        } else if is_run || INTERPRETERS.contains(&before) {
            scripts.push(name);
        }
        scripts
            .extend(RECIPES.iter().filter(|(program, _)| program == word).map(|(_, file)| *file));
        before = word;
    }
    let elsewhere = folders
        .iter()
        .flat_map(|folder| scripts.iter().map(move |name| format!("{folder}/{name}")));
    let all = scripts.iter().map(ToString::to_string).chain(elsewhere);
    all.filter(|name| Path::new(name).is_relative()).collect()
}

/// A hash of a script's content and executable bit, or `None` if it is no readable file. Blocks.
fn digest(file: &Path) -> Option<String> {
    // Opening a named pipe would wait for ever.
    let file = file.is_file().then(|| fs::File::open(file))?.ok()?;
    let is_executable = file.metadata().ok()?.permissions().mode() & 0o100 != 0;
    let mut bytes = vec![u8::from(is_executable)];
    file.take(MAX_SCRIPT_BYTES).read_to_end(&mut bytes).ok()?;
    Some(Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect())
}

/// Whether the shell could not find or run a program that the command itself names. A script that fails on one has started.
fn could_not_start(command: &str, output: &ToolOutput) -> bool {
    let reasons =
        ["command not found", "not found", "No such file or directory", "Permission denied"];
    let is_blamed = |word: &String| {
        reasons.iter().any(|reason| output.text.contains(&format!(": {word}: {reason}")))
    };
    output.denied
        || (matches!(output.exit_code, Some(126 | 127)) && words(command).iter().any(is_blamed))
}

pub(crate) struct TaskCheck {
    pub(crate) provisioner: Arc<TaskProvisioner>,
    pub(crate) task: TaskId,
    /// The task's workspace session. What the check changes counts as that session's work.
    pub(crate) session: Session,
    pub(crate) place: CommandFolder,
    pub(crate) settings: Settings,
    pub(crate) scripts: BTreeMap<String, String>,
}

impl TaskCheck {
    /// The check's scripts that differ from the spawn. The agent may have been asked to change them, so the
    /// caller reports this and does not refuse.
    async fn changed_scripts(&self) -> Result<Vec<String>, Error> {
        let (mut scripts, folder) = (self.scripts.clone(), self.place.folder.clone());
        blocking(move || {
            scripts.retain(|name, pinned| digest(&folder.join(name)).as_ref() != Some(pinned));
            Ok::<_, Error>(scripts.into_keys().collect())
        })
        .await
    }
}

#[async_trait]
impl Checker for TaskCheck {
    async fn run(&self, command: &str) -> Result<CheckRun, Pause> {
        let cannot = |why: &dyn std::fmt::Display| {
            Pause::new(PauseCode::Workspace, format_args!("the check cannot start: {why}"))
        };
        let changed = self.changed_scripts().await.map_err(|error| cannot(&error))?;
        let (settings, purpose) =
            (self.settings.clone().with_required_sandbox(), format!("{} check", self.task));
        let mut place = self.place.clone();
        place.works_for = Some(self.session.clone());
        let running = self.provisioner.run_command(&place, &settings, &purpose, command);
        let output = self.session.attribute(running).await?;
        let output = output.map_err(|error| cannot(&error))?;
        // A script that the agent has deleted or spoiled is for the agent to put back.
        if changed.is_empty() && could_not_start(command, &output) {
            return Err(cannot(&format_args!(
                "{}\nIf the command is mistyped, cancel the task and continue it with the right check; its work is kept",
                output.text.trim_end()
            )));
        }
        let mut run = CheckRun::new(output.is_error.then_some(output.text));
        if run.failure.is_none() && !changed.is_empty() {
            run.notices.push(format!(
                "the check passed, but its own script has changed since the spawn: {}",
                changed.join(", ")
            ));
        }
        if settings.sandbox_mode() == SandboxMode::Off {
            run.notices.push("the check ran with no sandbox, as the task did".into());
        }
        Ok(run)
    }
}

#[test]
fn a_checks_scripts_are_what_it_runs_and_not_what_it_reads() {
    let files_run_by = |command| files_run_by(command, Path::new("/w"));
    for (command, script) in [
        ("cd web && npm test", "web/package.json"),
        ("make -C lib check", "lib/Makefile"),
        ("make -f ci.mk", "ci.mk"),
        ("python3 -u ci.py", "ci.py"),
        ("$PWD/ci", "ci"),
        ("sh /w/ci", "ci"),
    ] {
        assert!(files_run_by(command).contains(&script.into()), "{command}");
    }
    let scripts = files_run_by("./ci/lint a.txt&&sh test.sh b.txt | grep -q x c/d; /bin/true");
    assert_eq!(scripts, ["./ci/lint", "test.sh"]);
    for command in ["CI=1 ./ci", "timeout 5 ./ci", "bash -c 'cd . && ./ci'", ". ./ci"] {
        assert!(files_run_by(command).contains(&"./ci".into()), "{command}");
    }
    assert_eq!(files_run_by("make test"), ["Makefile", "makefile"]);
}
