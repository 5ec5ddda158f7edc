//! The `spawn` and memory tools, which the engine carries out through a [`ToolHost`].

use std::sync::Arc;

use moorline_backend::{Capability, HostError, ToolCall, ToolEffect, ToolHost};
use serde::Deserialize;
use serde_json::json;

use super::{Builtin, Reply, ToolError, arguments, schema, text};
use crate::{
    Denial,
    checkpointer::{CallKind, Checkpointer},
    session::Rights,
};

pub(crate) struct Host {
    pub(crate) engine: Arc<dyn ToolHost>,
    pub(crate) rights: Rights,
    pub(crate) checkpointer: Arc<Checkpointer>,
}

#[derive(Deserialize)]
struct SpawnArguments {
    prompt: String,
    capability: Option<Capability>,
    isolate: Option<bool>,
}

impl Host {
    /// Whether the child of this `spawn` call cannot get in another's way.
    pub(crate) fn keeps_to_itself(&self, call: &ToolCall) -> bool {
        arguments(call).is_ok_and(|SpawnArguments { capability, isolate, .. }| {
            let child = self.rights.for_child(capability);
            isolate == Some(true) || matches!(child, Ok((Capability::ReadOnly, _)))
        })
    }
}

pub(super) const SPAWN: Builtin = Builtin {
    name: "spawn",
    description: "Hand a task to a child agent in this workspace and wait for its answer. \
                  It sees only the prompt, and can never do more than you can. With `isolate` it works in a copy, \
                  and its changes are merged into yours if it succeeds. Isolated and read-only children of one \
                  reply run side by side, 8 at a time.",
    parameters: || {
        let capability =
            json!({"type": "string", "enum": ["read-only", "read-write", "execute", "all"]});
        let properties = json!({"prompt": {"type": "string"}, "capability": capability, "isolate": {"type": "boolean"}});
        schema(properties, &["prompt"])
    },
    effect: ToolEffect::Idempotent,
    capability: Capability::ReadOnly,
    available: |tool_context| tool_context.host.is_some(),
    run: |tool_context, call| text(spawn(tool_context.host.as_ref(), call)),
};

pub(super) const COMMIT_MEMORY: Builtin = Builtin {
    name: "commit_memory",
    description: "Remember a value under a key, for later conversations in this workspace.",
    parameters: || {
        schema(json!({"key": {"type": "string"}, "value": {"type": "string"}}), &["key", "value"])
    },
    capability: Capability::ReadWrite,
    run: |tool_context, call| text(commit_memory(tool_context.host.as_ref(), call)),
    ..SPAWN
};

pub(super) const RECALL_MEMORY: Builtin = Builtin {
    name: "recall_memory",
    description: "Look up a value that was remembered with commit_memory. With no `key`, list the keys.",
    parameters: || schema(json!({"key": {"type": "string"}}), &[]),
    effect: ToolEffect::ReadOnly,
    run: |tool_context, call| text(recall_memory(tool_context.host.as_ref(), call)),
    ..SPAWN
};

impl From<HostError> for ToolError {
    fn from(error: HostError) -> Self {
        match error {
            HostError::Refused(reason) => Self::Denied(Denial::Capability, reason),
            other => Self::Failed(other.to_string()),
        }
    }
}

fn present(host: Option<&Host>) -> Result<&Host, String> {
    host.ok_or_else(|| "this session has no host".into())
}

fn not_blank<'a>(name: &str, text: &'a str) -> Result<&'a str, String> {
    if text.trim().is_empty() { Err(format!("{name} is empty")) } else { Ok(text) }
}

async fn spawn(host: Option<&Host>, call: &ToolCall) -> Reply {
    let (SpawnArguments { prompt, capability, isolate }, host) = (arguments(call)?, present(host)?);
    let child = host.rights.for_child(capability);
    let (capability, _) = child.map_err(|error| HostError::Refused(error.to_string()))?;
    let prompt = not_blank("prompt", &prompt)?;
    if isolate != Some(true) {
        return Ok(host.engine.spawn_child(&call.id, prompt, Some(capability)).await?);
    }
    let answer = host.engine.spawn_isolated_child(&call.id, prompt, Some(capability)).await?;
    // Only now does this folder change, and that is this session's work.
    let _running = host.checkpointer.enter(CallKind::Tool).await?;
    match host.engine.land_child(&call.id).await {
        Ok(landed) => Ok(format!("{answer}\n\n[{landed}]")),
        Err(why) => Err(format!("{why}\n\nThe child had answered:\n{answer}").into()),
    }
}

async fn commit_memory(host: Option<&Host>, call: &ToolCall) -> Reply {
    #[derive(Deserialize)]
    struct Arguments {
        key: String,
        value: String,
    }
    let Arguments { key, value } = arguments(call)?;
    present(host)?.engine.commit_memory(not_blank("key", &key)?, &value).await?;
    Ok(format!("remembered `{key}`"))
}

async fn recall_memory(host: Option<&Host>, call: &ToolCall) -> Reply {
    #[derive(Deserialize)]
    struct Arguments {
        key: Option<String>,
    }
    let (Arguments { key }, engine) = (arguments(call)?, &present(host)?.engine);
    if let Some(key) = key.filter(|key| !key.trim().is_empty()) {
        let value = engine.recall_memory(&key).await?;
        return Ok(value.unwrap_or_else(|| format!("[nothing is remembered under `{key}`]")));
    }
    let (mut lines, unlisted) = engine.list_memory().await?;
    if unlisted > 0 {
        lines.push(format!("[and {unlisted} values whose keys cannot be listed]"));
    }
    Ok(if lines.is_empty() { "[nothing is remembered]".into() } else { lines.join("\n") })
}
