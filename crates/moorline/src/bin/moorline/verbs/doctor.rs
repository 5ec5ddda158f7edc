//! What this machine can run. No model is contacted and no key is shown.

use moorline::{BackendKind, Environment, Moorline};
use moorline_process::SandboxPolicy;
use moorline_protocol::{Checkup, DamagedTask, Finding};

use super::{MIN_OPEN_TIMEOUT, VerbResult, open_within};
use crate::{
    exit::Exit,
    output::{self, GOOD, STRONG, WARN, safe, styled},
};

const KEYS: [&str; 5] = [
    "MOORLINE_API_KEY",
    "ANTHROPIC_API_KEY",
    "OPENAI_API_KEY",
    "GEMINI_API_KEY",
    "ANTHROPIC_AUTH_TOKEN",
];

/// Fails only if the configuration or the store is unusable: every backend is optional.
pub(super) async fn run(environment: &Environment, json: bool) -> VerbResult {
    let opened = open_within(MIN_OPEN_TIMEOUT, Moorline::open(environment.clone())).await;
    let key =
        |name| Finding::new(name, environment.get(name).map(|_| "set".into()).ok_or("not set"));
    let store_kind = if environment.get("MOORLINE_STORE").is_some() { "postgres" } else { "files" };
    let mut report = Checkup::default();
    report.keys = KEYS.map(key).into();
    report.sandbox =
        Finding::new("landlock", SandboxPolicy::new().check().map(|()| "available".into()));
    let store = opened.as_ref().map_err(ToString::to_string).and_then(data_folder);
    report.store = Finding::new(store_kind, store);
    if let Ok(moorline) = &opened {
        report.backends = backends(moorline).await;
        match moorline.engine().damaged_tasks().await {
            Ok(tasks) => report
                .damaged
                .extend(tasks.into_iter().map(|(task, why)| DamagedTask::new(task, why))),
            Err(error) if report.store.usable => {
                report.store = Finding::new(store_kind, Err(error))
            }
            Err(error) => {
                tracing::debug!(%error, "the store that is not usable cannot be read either")
            }
        }
    }
    if json {
        output::json(&report);
    } else {
        print("Backends", &report.backends);
        print("Keys", &report.keys);
        print("Sandbox", [&report.sandbox]);
        print("Store", [&report.store]);
        print_damaged(&report.damaged);
    }
    Ok(if report.store.usable { Exit::Done } else { Exit::Failed })
}

async fn backends(moorline: &Moorline) -> Vec<Finding> {
    let agent = async |name, kind| {
        let probe = moorline.probe_agent(kind).await.map_err(|error| error.to_string());
        let outcome = probe.and_then(|probe| match probe.problem {
            Some(problem) => Err(problem),
            None => Ok(probe.version.unwrap_or_else(|| "found".into())),
        });
        Finding::new(name, outcome)
    };
    let http = moorline
        .default_endpoint()
        .map(|endpoint| format!("{}, model {}", endpoint.provider().as_str(), endpoint.model()));
    let (claude, codex, gemini, acp) = tokio::join!(
        agent("claude", BackendKind::Claude),
        agent("codex", BackendKind::Codex),
        agent("gemini", BackendKind::Gemini),
        agent("acp", BackendKind::Acp),
    );
    vec![Finding::new("http", http), claude, codex, gemini, acp]
}

/// Tries a file with no name in the data folder, or in the nearest folder above it that exists.
fn data_folder(moorline: &Moorline) -> Result<String, String> {
    let folder = moorline.data_dir();
    let existing = folder.ancestors().find(|path| path.exists()).unwrap_or(folder);
    match tempfile::tempfile_in(existing) {
        Ok(_) if moorline.shares_store() => {
            Ok(format!("connected; this machine's checkpoints are in {}", folder.display()))
        }
        Ok(_) => Ok(format!("data in {}", folder.display())),
        Err(error) => Err(format!("cannot write in {}: {error}", existing.display())),
    }
}

fn print<'a>(heading: &str, findings: impl IntoIterator<Item = &'a Finding>) {
    output::line(styled(STRONG, heading));
    for Finding { name, usable, detail, .. } in findings {
        let mark = if *usable { styled(GOOD, "yes") } else { styled(WARN, "no ") };
        output::line(format_args!("  {mark}  {name:<20} {}", safe(detail)));
    }
}

fn print_damaged(tasks: &[DamagedTask]) {
    if tasks.is_empty() {
        return;
    }
    output::line(styled(STRONG, "Damaged tasks, or a newer version's"));
    for DamagedTask { task, error, .. } in tasks {
        output::line(format_args!("  {task}\n    {}", safe(error)));
    }
    output::line(
        "  `moorline cancel TASK` settles a damaged one that has not ended, and `moorline remove TASK` deletes it.\n  \
         One that says to upgrade is whole: leave it to the version that wrote it.",
    );
}
