//! Writes a run's replies as a script has them.

use moorline_backend::Usage;
use moorline_engine::Task;
use serde_json::{Map, Value, json};

use super::{
    calls, results,
    run::{AgentKind, Call, ModelReply, Prompt, ReplyFold},
};

/// What the next request shows the model.
#[derive(Default)]
struct Request {
    /// `None` where the journal cannot tell.
    user: Option<String>,
    rounds: usize,
    results: Vec<String>,
}

impl Request {
    fn expectation(&self) -> Value {
        match &self.user {
            Some(user) => {
                json!({"user": user, "step": self.rounds + 1, "tool_results": self.results})
            }
            None if self.rounds > 0 => json!({"tool_results": self.results}),
            None => json!({}),
        }
    }
}

pub(super) fn replies(run: &mut ReplyFold, task: &Task) -> Vec<Value> {
    if run.agent == AgentKind::Mock {
        run.note("it ran on the mock, whose writes, commits and removals are not in the journal");
    }
    let (mut request, mut replies) = (Request::default(), Vec::new());
    for step in std::mem::take(&mut run.steps) {
        if let Some(prompt) = &step.prompt {
            request = Request::default();
            if let Prompt::Text(text) = prompt {
                request.user = Some(run.folders.loosened(text));
            }
        }
        let mut reply = Map::new();
        reply.insert("note".into(), format!("task {}", task.id).into());
        reply.insert("expect".into(), request.expectation());
        for (key, mut value) in content(&step) {
            run.folders.relative_in(&mut value);
            reply.insert(key.into(), value);
        }
        replies.push(reply.into());

        if !step.calls.is_empty() {
            request.rounds += 1;
            request.results.clear();
        }
        for call in &step.calls {
            note_what_stays_behind(run, call, task);
            let result =
                results::expected(run.agent, &call.stored, call.output.as_ref(), &mut run.notes);
            request.results.push(run.folders.loosened(&result));
        }
        // Some of these agents stop at a denial, and are then told of it in a new message.
        let is_denied = |call: &Call| call.output.as_ref().is_some_and(|output| output.denied);
        if run.agent == AgentKind::Acp && step.calls.iter().any(is_denied) {
            run.note("the request after a denial is not compared");
            request = Request::default();
        }
    }
    replies
}

fn content(step: &ModelReply) -> Vec<(&'static str, Value)> {
    if let Some(message) = &step.error {
        return vec![("error", json!({"status": 400, "message": message}))];
    }
    let mut keys = Vec::new();
    if !step.reasoning.is_empty() {
        keys.push(("reasoning", json!(step.reasoning)));
    }
    // Only an answer with nothing around it is the same in the form that fits every agent.
    let is_bare = |value: &&Value| match &step.calls[..] {
        [] => serde_json::to_string(value).is_ok_and(|json| json == step.text),
        [call] => calls::is_answer(&call.stored) && step.text.is_empty(),
        _ => false,
    };
    if let Some(value) = step.structured.as_ref().filter(is_bare) {
        keys.push(("structured", value.clone()));
    } else {
        if !step.text.is_empty() {
            keys.push(("text", json!(step.text)));
        }
        if !step.calls.is_empty() {
            keys.push(("tool_calls", step.calls.iter().map(|it| it.scripted.clone()).collect()));
        }
    }
    keys.extend(step.stop.map(|key| (key, true.into())));
    keys.push(("usage", usage(step.usage)));
    keys
}

fn usage(usage: Usage) -> Value {
    let count = |tokens| u32::try_from(tokens).unwrap_or(u32::MAX);
    json!({
        "input_tokens": count(usage.input_tokens),
        "output_tokens": count(usage.output_tokens),
        "cache_read_tokens": count(usage.cache_read_tokens),
        "cache_write_tokens": count(usage.cache_write_tokens),
    })
}

fn note_what_stays_behind(run: &mut ReplyFold, call: &Call, task: &Task) {
    let (name, arguments) = (&call.stored.name, &call.stored.arguments);
    // A patch's own paths are among other words too, but its stored form has them apart.
    let sent = if call.scripted.get("input").is_some() { arguments } else { &call.scripted };
    if run.folders.is_embedded_in(sent) {
        run.note(format!(
            "a command or text in a call of `{name}` named the task's folder and now has `.`, which may mean another"
        ));
    }
    if sent.to_string().contains(&format!("{}/", task.id.workspace())) {
        run.note(format!("a call of `{name}` names a task, which has another handle in a replay"));
    }
}
