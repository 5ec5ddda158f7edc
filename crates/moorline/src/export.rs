//! A stored run as a script for the fake provider.
//!
//! The script is built as plain JSON, since the fake shares no types with what it tests.

mod calls;
mod folders;
mod render;
mod results;
mod run;

use std::collections::HashSet;

use moorline_backend::EventKind;
use moorline_engine::{Ending, Record, State, TaskView};
use moorline_store::TaskId;
use serde_json::{Value, json};

use self::run::{AgentKind, ReplyFold};
use crate::{Error, Moorline};

/// The fake provider reads no larger script.
const MAX_BYTES: usize = 256 << 20;
/// Stands for any text in an expectation.
const ANY: &str = "{*}";
/// opencode and claude-agent-acp ask for a title at a moment of their own choosing.
const TITLE_PROMPTS: [&str; 2] = ["title generator", "naming a coding session"];

#[derive(Default)]
struct Script {
    replies: Vec<Value>,
    notes: Vec<String>,
    wants_titles: bool,
    /// How much of the journals has gone into it.
    bytes: usize,
}

impl Moorline {
    /// A script for `moorline-fake-provider` that replays the model of `task`, of the tasks that it continues and of
    /// all their descendants. Each reply expects the request that it answered.
    ///
    /// The script's `notes` are a list of texts that say what it cannot replay faithfully. Show them to the user.
    ///
    /// # Errors
    /// If one of the tasks cannot be read, or the run is over 256 MiB.
    pub async fn export_script(&self, task: TaskId) -> Result<Value, Error> {
        let engine = self.engine();
        let mut script = Script::default();
        // A stack, so the oldest task comes first and each is followed by its descendants.
        let mut waiting = vec![task];
        waiting.extend(engine.predecessors(&engine.task(task).await?).await?);
        let mut seen = HashSet::new();
        while let Some(id) = waiting.pop() {
            if !seen.insert(id) {
                continue;
            }
            match engine.inspect(id).await {
                Ok(view) => {
                    self.export_task(&view, &mut script).await?;
                    waiting.extend(view.children.iter().rev());
                }
                Err(error) if error.is_not_found() && id != task => {
                    script
                        .notes
                        .push(format!("task {id} has been removed, so its replies are missing"));
                }
                Err(error) => return Err(error.into()),
            }
        }
        let title = json!({"text": "Title", "usage": {}});
        let rules = TITLE_PROMPTS.iter().filter(|_| script.wants_titles);
        let rules: Value = rules
            .map(|words| json!({"when": {"system_contains": words}, "reply": title}))
            .collect();
        Ok(json!({"format": 1, "notes": script.notes, "rules": rules, "replies": script.replies}))
    }

    async fn export_task(&self, view: &TaskView, script: &mut Script) -> Result<(), Error> {
        let id = view.task.id;
        let (mut run, mut follower) = (ReplyFold::new(&view.task), self.engine().follower(id));
        while let Some(entry) = follower.try_next().await? {
            if !matches!(entry.record, Record::Agent(EventKind::TextDelta { .. })) {
                script.bytes += entry.json().len();
            }
            if script.bytes > MAX_BYTES {
                return Err(Error::TooLargeForScript(id));
            }
            run.apply(entry.record);
        }
        if view.state != State::Settled(Ending::Succeeded) {
            run.note("it has not completed, so a replay may ask for more replies than it got");
        }
        if view.settlement.as_ref().is_some_and(|end| end.damage.is_some()) {
            run.note("its journal is damaged, so the replies after the damage are missing");
        }
        script.replies.extend(render::replies(&mut run, &view.task));
        script.notes.extend(run.notes.iter().map(|note| format!("task {id}: {note}")));
        script.wants_titles |= run.agent == AgentKind::Acp;
        Ok(())
    }
}
