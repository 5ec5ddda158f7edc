//! Gemini CLI's `stream-json`, and the hooks in which it waits for us before and after each call.

use moorline_backend::{
    Action, Approval, ToolCall, ToolOutput, Trouble, TurnResult, Usage, UserMessage,
};
use serde_json::{Value, json};

use super::{
    COMMANDS, EDITS, cannot_be_guarded,
    keeping::{self, BetweenTurns},
};
use crate::{
    dialect::{Effect, Outbox, Protocol, Report, Reuse, failure},
    dialects::{
        Fields, context_for_model, denial, leading_number, not_a_command, report_time, text_of,
        texts_at,
    },
    hook, tool_server,
};

/// The tools with which it plans, or looks at what it has started. They change nothing.
#[rustfmt::skip]
const HARMLESS: &[&str] = &[
    "update_topic", "write_todos", "activate_skill", "enter_plan_mode", "complete_task", "get_internal_docs",
    "list_background_processes", "read_background_output",
];
/// How the warning begins that a hook of the user's has turned down a prompt or an answer.
const BLOCKED: &str = "Agent execution blocked";
const LOOP: &str = "Loop detected";
const MAX_OPEN_CALLS: usize = 256;
const EXIT_NO_AUTH: i32 = 41;
const EXIT_BAD_INPUT: i32 = 42;

#[derive(Default)]
pub(in crate::dialects) struct Headless {
    pub(super) resumes: bool,
    pub(super) cannot_fork: bool,
    /// No call may run unless it waits for us.
    pub(super) needs_hooks: bool,
    runs_hooks: bool,
    keeping: BetweenTurns,
    calls: Vec<OpenCall>,
    /// How many calls its sub-agents have made.
    subagent_calls: u64,
    last_error: String,
    /// Why it gave up, unless the model has gone on since. It reports success all the same.
    stopped: Option<String>,
    /// A failed turn's message and usage, until the exit code tells its HTTP status.
    failed: Option<(String, Usage)>,
}

struct OpenCall {
    call: ToolCall,
    stage: Stage,
    /// A sub-agent's, which shows only in the hooks.
    is_subagents: bool,
    exit_code: Option<i32>,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Announced,
    Asked,
    Ran,
}

impl Headless {
    fn on_hook(&mut self, ticket: &Value, event: &Value, out: &mut Outbox) {
        self.runs_hooks = true;
        match event["hook_event_name"].text() {
            "BeforeTool" => {
                let (mut call, effect) =
                    call_of("", event["tool_name"].text(), &event["tool_input"]);
                let server = &event["mcp_context"];
                if let (Some(server), Some(tool)) =
                    (server["server_name"].as_str(), server["tool_name"].as_str())
                {
                    call.action = Action::mcp(server, tool);
                }
                let announced = self.advance(event, Stage::Announced, Stage::Asked);
                // A sub-agent's calls do not hold up the agent's own.
                let batch = u64::from(announced.is_none());
                if let Some(open) = announced {
                    call.id = open.call.id.clone();
                } else {
                    self.subagent_calls += 1;
                    call.id = format!("inner-{}", self.subagent_calls).into();
                    self.remember(OpenCall {
                        call: call.clone(),
                        stage: Stage::Asked,
                        is_subagents: true,
                        exit_code: None,
                    });
                }
                out.report(Report::Call(call.clone(), effect));
                let call = call.id;
                out.report(Report::InBatch(call.clone(), batch));
                out.report(Report::Permission {
                    ticket: json!({"hook": ticket, "call": call}),
                    call,
                });
            }
            "AfterTool" if let Some(open) = self.advance(event, Stage::Asked, Stage::Ran) => {
                let output = output_of(&open.call, &event["tool_response"]);
                let (call, is_subagents) = (open.call.id.clone(), open.is_subagents);
                open.exit_code = output.exit_code;
                out.report(Report::Ran {
                    call: call.clone(),
                    output: output.clone(),
                    ticket: ticket.clone(),
                });
                if is_subagents {
                    self.finish(call.as_str(), output, out);
                }
            }
            _ => out.answer_hook(ticket, json!({})),
        }
    }

    /// A hook is not told a call's id, so the call is known by its tool and, among several, by its arguments.
    fn advance(&mut self, event: &Value, from: Stage, to: Stage) -> Option<&mut OpenCall> {
        let calls = self
            .calls
            .iter_mut()
            .filter(|open| open.stage == from && event["tool_name"] == open.call.name);
        let open = calls.min_by_key(|open| open.call.arguments != event["tool_input"])?;
        open.stage = to;
        Some(open)
    }

    fn remember(&mut self, open: OpenCall) {
        if self.calls.len() < MAX_OPEN_CALLS {
            self.calls.push(open);
        }
    }

    fn on_error(&mut self, line: &Value, out: &mut Outbox) {
        let message = line["message"].text();
        if message.starts_with(BLOCKED) {
            out.report(Report::Reprompted);
        }
        if line["severity"] == "error" || [BLOCKED, LOOP].iter().any(|it| message.starts_with(it)) {
            self.stopped = Some(message.into());
        }
        self.last_error = message.into();
    }

    fn announce(&mut self, id: &str, name: &str, input: &Value, out: &mut Outbox) {
        self.stopped = None;
        let (call, effect) = call_of(id, name, input);
        // Only the hook says where the name of an MCP server ends.
        if !self.runs_hooks || !name.starts_with("mcp_") {
            out.report(Report::Call(call.clone(), effect));
        }
        match self.runs_hooks {
            true => self.remember(OpenCall {
                call,
                stage: Stage::Announced,
                is_subagents: false,
                exit_code: None,
            }),
            false => out.report(Report::Started(id.into())),
        }
        // It never says when such a command has ended.
        if input["is_background"] == true {
            out.report(Report::InBackground("background".into()));
        }
    }

    fn finish(&mut self, id: &str, output: ToolOutput, out: &mut Outbox) {
        let open = self.calls.extract_if(.., |open| open.call.id.as_str() == id).last();
        if let Some(OpenCall { call, stage: Stage::Announced, .. }) = &open {
            out.report(Report::Call(call.clone(), Effect::Unknown));
        }
        out.report(Report::Finished(
            id.into(),
            output.with_exit_code(open.and_then(|open| open.exit_code)),
        ));
    }
}

fn call_of(id: &str, name: &str, input: &Value) -> (ToolCall, Effect) {
    let listed = input["include"].items().iter().filter_map(Value::as_str);
    let paths = texts_at(input, &["file_path", "dir_path", "path"]).chain(listed);
    let (action, effect) = match name {
        _ if EDITS.contains(&name) => (Action::edit(paths), Effect::Edit),
        _ if COMMANDS.contains(&name) => {
            (Action::run_in(input["command"].text(), input["dir_path"].owned()), Effect::Execute)
        }
        "read_file" | "read_many_files" => (Action::read(paths), Effect::Read),
        "list_directory" | "glob" | "grep_search" => (Action::search(paths), Effect::Read),
        "google_web_search" => (Action::fetch(None), Effect::Read),
        "web_fetch" => {
            let mut words = texts_at(input, &["url", "prompt"]).flat_map(str::split_whitespace);
            let url = words.find(|word| word.starts_with("http")).unwrap_or_default();
            (Action::fetch(Some(url.into())), Effect::Unknown)
        }
        // Each of a sub-agent's own calls is judged.
        "invoke_agent" => (Action::Spawn, Effect::Read),
        _ if let Some(tool) = name.strip_prefix("mcp_").and_then(tool_server::tool_named) => {
            (Action::mcp(tool_server::NAME, tool), Effect::Unknown)
        }
        _ if HARMLESS.contains(&name) => (Action::Other, Effect::Read),
        _ => (Action::Other, Effect::Unknown),
    };
    (ToolCall::new(id, name, input.clone()).with_action(action), effect)
}

/// A command's exit code shows only in the text for the model.
fn output_of(call: &ToolCall, response: &Value) -> ToolOutput {
    let text = text_of(&response["llmContent"]);
    let last = text.rsplit_once("\nExit Code: ").filter(|_| COMMANDS.contains(&&*call.name));
    let code = last.and_then(|(_, rest)| leading_number(rest));
    if response["error"].is_null() { ToolOutput::ok(text) } else { ToolOutput::error(text) }
        .with_exit_code(code)
}

impl Protocol for Headless {
    fn open(&mut self, out: &mut Outbox) {
        if self.cannot_fork {
            out.report(Report::TranscriptMissing);
        }
    }

    fn prompt(&mut self, message: &UserMessage, out: &mut Outbox) {
        self.stopped = None;
        match self.keeping.is_waiting() {
            true => self.keeping.release(Some(&message.text), out),
            false => out.send_last(&not_a_command(&message.text)),
        }
    }

    fn reuse(&self) -> Reuse {
        if self.keeping.is_waiting() { Reuse::AnySession } else { Reuse::Never }
    }

    fn close(&mut self, out: &mut Outbox) {
        self.keeping.release(None, out);
    }

    fn receive(&mut self, line: &Value, out: &mut Outbox) {
        if let Some(ticket) = line.get(hook::TICKET) {
            return self.on_hook(ticket, &line["input"], out);
        }
        let id = line["tool_id"].text();
        report_time(&line["timestamp"], out);
        match line["type"].text() {
            "init" if self.needs_hooks && !self.runs_hooks => {
                out.report(Report::Broken(cannot_be_guarded()));
            }
            "init" => out.report(Report::Ready {
                transcript: line["session_id"].owned(),
                model: line["model"].owned(),
            }),
            "message" if line["role"] == "assistant" => {
                self.stopped = None;
                out.report(Report::Delta(line["content"].text().into()));
            }
            "tool_use" => self.announce(id, line["tool_name"].text(), &line["parameters"], out),
            "tool_result" => {
                let text = line["error"]["message"].as_str().unwrap_or(line["output"].text());
                let output = match (line["status"].text(), line["error"]["type"].text()) {
                    ("success", _) => ToolOutput::ok(text),
                    (_, "policy_violation") => ToolOutput::denied(text),
                    _ => ToolOutput::error(text),
                };
                self.finish(id, output, out);
            }
            keeping::WAITING => self.keeping.end_turn(line, out),
            "error" => self.on_error(line, out),
            "result" => {
                let stats = &line["stats"];
                let (input, cached) = (stats["input_tokens"].count(), stats["cached"].count());
                // Thinking shows only in the total.
                let output = stats["total_tokens"].count().saturating_sub(input);
                let usage = Usage::new(
                    input.saturating_sub(cached),
                    output.max(stats["output_tokens"].count()),
                )
                .with_cache(cached, 0);
                if line["status"] == "success" {
                    out.report(Report::Spent(usage));
                    return out.report(Report::Done(match self.stopped.take() {
                        Some(why) => TurnResult::error(format!("the agent stopped early: {why}")),
                        None => TurnResult::answer(""),
                    }));
                }
                let message = line["error"]["message"].as_str().unwrap_or(&self.last_error);
                self.failed = Some((message.to_owned(), usage));
                out.report(Report::Exiting);
            }
            _ => {}
        }
    }

    fn answer(&mut self, ticket: &Value, approval: &Approval, out: &mut Outbox) {
        let output = match (denial(approval), ticket.get("command")) {
            (None, None) => json!({}),
            (None, Some(command)) => {
                json!({"hookSpecificOutput": {"tool_input": {"command": command}}})
            }
            (Some(reason), _) => {
                self.finish(ticket["call"].text(), ToolOutput::denied(reason), out);
                json!({"decision": "deny", "reason": reason})
            }
        };
        out.answer_hook(&ticket["hook"], output);
    }

    fn rewrite(&mut self, ticket: &mut Value, command: &str) -> bool {
        ticket["command"] = command.into();
        true
    }

    fn reports_runs(&self) -> bool {
        self.runs_hooks
    }

    fn follow_up(&mut self, ticket: &Value, text: &str, out: &mut Outbox) {
        out.answer_hook(ticket, context_for_model(&"AfterTool".into(), text));
    }

    fn exited(&mut self, code: Option<i32>, stderr: &str, out: &mut Outbox) {
        match (self.failed.take(), code) {
            (Some((message, usage)), code) => {
                // It exits with the HTTP status modulo 256. SIGTERM's 143 lies just below.
                let status =
                    code.and_then(|code| u64::try_from(code).ok()).filter(|&code| code >= 144);
                out.report(Report::Spent(usage));
                out.report(Report::Done(failure(status.map(|code| code + 256), &message)));
            }
            (None, Some(EXIT_BAD_INPUT)) if self.resumes => out.report(Report::TranscriptMissing),
            (None, Some(EXIT_NO_AUTH)) => {
                out.report(Report::Done(TurnResult::troubled(Trouble::Auth, stderr.trim())));
            }
            _ => {}
        }
    }
}
