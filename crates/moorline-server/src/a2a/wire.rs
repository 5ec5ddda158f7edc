//! Renders tasks and updates as the JSON of A2A 0.3 or 1.0.

use std::time::{Duration, UNIX_EPOCH};

use moorline_engine::{Engine, Settlement, Task};
use moorline_store::TaskId;
use serde_json::{Value, json};

use super::{history::history, since::since_ms, task_status::TaskStatus};
use crate::service::ServerNote;

pub(super) const ANSWER: &str = "answer";
/// The end of the year 9999, past which there is no timestamp.
const LATEST_MS: u64 = 253_402_300_799_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Version {
    V0_3,
    V1,
}

/// How much of a task to show.
#[derive(Clone, Copy)]
pub(super) struct Detail {
    /// How many of its latest messages.
    pub(super) history: usize,
    pub(super) artifacts: bool,
}

/// How a piece of an artifact relates to the others.
#[derive(Clone, Copy)]
pub(super) struct Chunk {
    /// It goes after what the client has, and not in its place.
    pub(super) append: bool,
    pub(super) is_last: bool,
}

/// A task that joined no context is one by itself.
pub(super) fn context_of(task: &Task) -> String {
    task.context.clone().unwrap_or_else(|| task.id.to_string())
}

fn metadata(end: &Settlement) -> Value {
    json!({"moorline": {
        "usage": end.usage, "cost_usd": end.cost_usd, "total_usage": end.total_usage, "total_cost_usd": end.total_cost_usd,
        "stopped_by": end.stopped_by, "check": end.check, "backend": end.backend, "notices": end.notices,
        "denials": end.denials, "denied_egress": end.denied_egress, "structured": end.structured,
    }})
}

impl Version {
    pub(super) fn number(self) -> &'static str {
        match self {
            Self::V0_3 => "0.3",
            Self::V1 => "1.0",
        }
    }

    /// 0.3 names an object's type inside it.
    fn tagged(self, kind: &str, mut object: Value) -> Value {
        if self == Self::V0_3 {
            object["kind"] = kind.into();
        }
        object
    }

    /// 1.0 names a result's type outside it.
    pub(super) fn wrapped(self, name: &str, object: Value) -> Value {
        if self == Self::V1 { json!({name: object}) } else { object }
    }

    fn constant(self, prefix: &str, name: &str) -> String {
        if self == Self::V1 {
            format!("{prefix}_{}", name.to_uppercase().replace('-', "_"))
        } else {
            name.to_owned()
        }
    }

    pub(super) fn state(self, task_status: &TaskStatus) -> String {
        self.constant("TASK_STATE", task_status.state())
    }

    fn parts(self, text: &str) -> Value {
        json!([self.tagged("text", json!({"text": text}))])
    }

    fn message(self, task: &Task, role: &str, id: &str, text: &str) -> Value {
        let message = json!({
            "role": self.constant("ROLE", role), "messageId": id, "taskId": task.id, "contextId": context_of(task), "parts": self.parts(text),
        });
        self.tagged("message", message)
    }

    fn bare_status(self, task_status: &TaskStatus, since_ms: u64) -> Value {
        let at = UNIX_EPOCH + Duration::from_millis(since_ms.min(LATEST_MS));
        json!({"state": self.state(task_status), "timestamp": humantime::format_rfc3339_millis(at).to_string()})
    }

    fn status(self, task: &Task, task_status: &TaskStatus, since_ms: u64) -> Value {
        let mut status = self.bare_status(task_status, since_ms);
        if let Some(text) = task_status.explanation() {
            let about = if let TaskStatus::Asking(_, call) = task_status {
                call.id.as_str()
            } else {
                task_status.state()
            };
            status["message"] = self.message(task, "agent", &format!("{}/{about}", task.id), &text);
        }
        status
    }

    pub(super) fn artifact(self, name: &str, text: &str) -> Value {
        json!({"artifactId": name, "name": name, "parts": self.parts(text)})
    }

    /// The answer, or the last of its chunks, with the value that an output schema has made of it.
    pub(super) fn answer_artifact(self, text: &str, structured: Option<&Value>) -> Value {
        let mut artifact = self.artifact(ANSWER, text);
        if let (Some(value), Some(parts)) = (structured, artifact["parts"].as_array_mut()) {
            // 0.3 takes only objects.
            let is_allowed = self == Self::V1 || value.is_object();
            let data = if is_allowed { value.clone() } else { json!({"value": value}) };
            parts.push(self.tagged("data", json!({"data": data})));
        }
        artifact
    }

    pub(super) fn notice_artifact(self, task: &Task) -> Option<Value> {
        let notices = ServerNote::of(task)?.notices;
        // Clients join the parts with nothing between them.
        (!notices.is_empty())
            .then(|| self.artifact("notice", &format!("\n\n{}", notices.join("\n"))))
    }

    pub(super) async fn task(
        self,
        engine: &Engine,
        task: &Task,
        task_status: &TaskStatus,
        detail: Detail,
    ) -> Value {
        let status = self.status(task, task_status, since_ms(engine, task, task_status).await);
        let mut object = json!({"id": task.id, "contextId": context_of(task), "status": status});
        let history = history(engine, task, detail.history).await;
        if !history.is_empty() {
            let messages =
                history.iter().map(|past| self.message(task, "user", &past.id, &past.text));
            object["history"] = messages.collect();
        }
        if let TaskStatus::Settled(end) = task_status {
            let answer =
                end.result.iter().map(|text| self.answer_artifact(text, end.structured.as_ref()));
            if detail.artifacts {
                object["artifacts"] = answer.chain(self.notice_artifact(task)).collect();
            }
            object["metadata"] = metadata(end);
        }
        self.tagged("task", object)
    }

    /// A task that was cancelled with its request damaged, so that neither its prompt nor its context is known.
    pub(super) fn given_up_task(self, id: TaskId, settlement: Settlement) -> Value {
        let metadata = json!({"moorline": {"notices": settlement.notices}});
        let ended_ms = settlement.ended_ms;
        let status = self.bare_status(&TaskStatus::Settled(Box::new(settlement)), ended_ms);
        self.tagged(
            "task",
            json!({"id": id, "contextId": id, "status": status, "metadata": metadata}),
        )
    }

    pub(super) fn status_update(
        self,
        task: &Task,
        task_status: &TaskStatus,
        since_ms: u64,
        is_final: bool,
        tool: Option<&str>,
    ) -> Value {
        let mut update = json!({"taskId": task.id, "contextId": context_of(task), "status": self.status(task, task_status, since_ms)});
        if self == Self::V0_3 {
            update["final"] = is_final.into();
        }
        if let Some(tool) = tool {
            update["metadata"] = json!({"moorline": {"tool": tool}});
        } else if let TaskStatus::Settled(end) = task_status {
            update["metadata"] = metadata(end);
        }
        self.wrapped("statusUpdate", self.tagged("status-update", update))
    }

    pub(super) fn artifact_update(
        self,
        task: &Task,
        artifact: Value,
        Chunk { append, is_last }: Chunk,
    ) -> Value {
        let update = json!({"taskId": task.id, "contextId": context_of(task), "artifact": artifact, "append": append, "lastChunk": is_last});
        self.wrapped("artifactUpdate", self.tagged("artifact-update", update))
    }
}
