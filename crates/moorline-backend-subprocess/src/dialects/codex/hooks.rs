//! The hooks in which Codex waits for us before and after each call.

use moorline_backend::{Action, Approval, BackendError, ToolOutput};
use serde_json::{Value, json};

use super::{MAX_REMEMBERED_CALLS, calls};
use crate::{
    dialect::{Effect, Launch, Outbox, Report},
    dialects::{Fields, denial, text_of},
};

/// A year, since Codex lets a call run when its hook times out.
pub(super) const TIMEOUT_S: u32 = 365 * 24 * 3600;
const BEFORE_CALL: &str = "PreToolUse";
const AFTER_CALL: &str = "PostToolUse";
const PATCH_APPLIED: &str = "Exit code: 0\n";
const PATCH_REFUSED: &str = "apply_patch verification failed";

#[derive(Default)]
pub(super) struct Hooks {
    command: String,
    has_guard: bool,
    /// Its commands run in a sandbox that lets them only read.
    is_reader: bool,
    pub(super) are_running: bool,
    /// The calls that have passed the hook and have no item yet. Some never get one.
    unannounced: Vec<Unannounced>,
}

struct Unannounced {
    id: String,
    turn: Value,
    effect: Effect,
    response: String,
}

impl Hooks {
    pub(super) fn install(launch: &mut Launch<'_>, is_reader: bool) -> Result<Self, BackendError> {
        let command = launch.hook()?;
        let handler =
            format!(r#"{{type="command",command={},timeout={TIMEOUT_S}}}"#, json!(command));
        for event in [BEFORE_CALL, AFTER_CALL] {
            launch.args(["-c".to_owned(), format!("hooks.{event}=[{{hooks=[{handler}]}}]")]);
        }
        Ok(Self { command, has_guard: launch.spec().guard.is_some(), is_reader, ..Self::default() })
    }

    /// Codex runs only the hooks that are trusted. This makes ours so for one thread, and no other.
    pub(super) fn trust(&mut self, listed: &Value, thread: &mut Value) -> Result<(), BackendError> {
        let hooks = listed["data"][0]["hooks"].items().iter();
        for ours in hooks.filter(|hook| hook["command"] == self.command && hook["enabled"] == true)
        {
            thread["config"]["hooks.state"][ours["key"].text()]["trusted_hash"] =
                ours["currentHash"].clone();
            self.are_running |= ours["eventName"] == "preToolUse";
        }
        if self.has_guard && !self.are_running {
            return Err(BackendError::Invalid(
                "codex has its hooks turned off, so its calls cannot be guarded".into(),
            ));
        }
        Ok(())
    }

    pub(super) fn effect(&self, effect: Effect) -> Effect {
        if self.is_reader && effect == Effect::Execute { Effect::Read } else { effect }
    }

    pub(super) fn on_event(
        &mut self,
        ticket: &Value,
        event: &Value,
        workdir: Option<String>,
        out: &mut Outbox,
    ) {
        let id = event["tool_use_id"].text();
        if event["hook_event_name"] == AFTER_CALL {
            let text = text_of(&event["tool_response"]);
            self.note_response(id, &text);
            return out.report(Report::Ran {
                call: id.into(),
                output: ToolOutput::ok(text),
                ticket: ticket.clone(),
            });
        }
        let (mut call, effect) = calls::of_hook(event);
        if let Action::Run { folder, .. } = &mut call.action {
            *folder = workdir.or_else(|| event["cwd"].owned());
        }
        // A question is judged when Codex puts it.
        if (effect == Effect::Read && !self.has_guard) || call.name == calls::QUESTION_TOOL {
            return out.answer_hook(ticket, json!({}));
        }
        if self.unannounced.len() < MAX_REMEMBERED_CALLS {
            self.unannounced.push(Unannounced {
                id: id.into(),
                turn: event["turn_id"].clone(),
                effect,
                response: String::new(),
            });
        }
        out.report(Report::Call(call, self.effect(effect)));
        out.report(Report::Permission {
            call: id.into(),
            ticket: json!({"hook": ticket, "call": id}),
        });
    }

    pub(super) fn answer(&mut self, ticket: &Value, approval: &Approval, out: &mut Outbox) {
        let mut decision = match (denial(approval), ticket.get("command")) {
            (None, None) => return out.answer_hook(&ticket["hook"], json!({})),
            (None, Some(command)) => {
                json!({"permissionDecision": "allow", "updatedInput": {"command": command}})
            }
            (Some(reason), _) => {
                self.stop_tracking(&ticket["call"]);
                out.report(Report::Finished(
                    ticket["call"].text().into(),
                    ToolOutput::denied(reason),
                ));
                json!({"permissionDecision": "deny", "permissionDecisionReason": reason})
            }
        };
        decision["hookEventName"] = BEFORE_CALL.into();
        out.answer_hook(&ticket["hook"], json!({"hookSpecificOutput": decision}));
    }

    /// Takes what the model is told of a call. Of a patch that cannot even be parsed, no hook has heard.
    pub(super) fn on_output(&mut self, id: &str, text: &str, out: &mut Outbox) {
        if text.starts_with(PATCH_REFUSED) && self.unannounced.iter().all(|call| call.id != id) {
            let (call, effect) = calls::patch(id, Value::Null);
            out.report(Report::Call(call, effect));
            out.report(Report::Finished(id.into(), ToolOutput::error(text)));
        }
        self.note_response(id, text);
    }

    /// What the model is told of a call, which is all that there is to know of one with no item.
    fn note_response(&mut self, id: &str, text: &str) {
        for call in &mut self.unannounced {
            if call.id == id && call.response.is_empty() {
                text.clone_into(&mut call.response);
            }
        }
    }

    /// Stops tracking a call, because Codex has announced an item for it or the call was denied.
    pub(super) fn stop_tracking(&mut self, id: &Value) {
        self.unannounced.retain(|call| *id != call.id);
    }

    /// Called when all calls of a reply have answered. It gives a result to those that never got an item.
    pub(super) fn end_reply(&mut self, turn: &Value, out: &mut Outbox) {
        for call in self.unannounced.extract_if(.., |call| call.turn == *turn) {
            let has_failed = match call.effect {
                // A command gets no item when its sandbox has stopped it, whatever it had done by then.
                Effect::Execute => true,
                // A patch gets none if it does not fit its file, or if it came through the shell.
                Effect::Edit => !call.response.starts_with(PATCH_APPLIED),
                _ => false,
            };
            let output = if has_failed {
                ToolOutput::error(call.response)
            } else {
                ToolOutput::ok(call.response)
            };
            out.report(Report::Finished(call.id.into(), output));
        }
    }
}
