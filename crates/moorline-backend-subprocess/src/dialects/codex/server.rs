//! The conversation with Codex's app server.

use std::{collections::VecDeque, time::Duration};

use moorline_backend::{Approval, ToolOutput, Trouble, TurnResult, Usage, UserMessage};
use serde_json::{Value, json};

use super::{
    MAX_REMEMBERED_CALLS, calls,
    endpoint::{self, UseOurProvider},
    hooks::Hooks,
};
use crate::{
    dialect::{Effect, Outbox, Protocol, Report, Reuse, failure},
    dialects::{Fields, context_for_model, report_limit, report_time, text_of, time_of},
    hook,
};

/// It reports a command as started only once that has ended or has run for 150 ms, and on a busy machine later still.
const START_LAG: [Duration; 2] = [Duration::from_millis(200), Duration::from_secs(1)];

/// The protocol for one app server. The id of each of our requests begins with its method, which is how a response is
/// told apart.
#[derive(Default)]
pub(crate) struct AppServer {
    pub(super) reopen: Option<&'static str>,
    pub(super) thread_params: Value,
    pub(super) turn_params: Value,
    pub(super) our_provider: UseOurProvider,
    pub(super) never_asks: bool,
    /// When it never asks, it refuses the MCP calls that it would have asked about, unless told otherwise.
    pub(super) allows_mcp: bool,
    pub(super) takes_questions: bool,
    pub(super) hooks: Hooks,
    thread: Value,
    turn: Value,
    held: Option<UserMessage>,
    /// The thread's running total of tokens.
    pub(super) total: Value,
    prompt_was_echoed: bool,
    has_other_threads: bool,
    requests: u64,
    /// The latest calls.
    raw_calls: VecDeque<RawCall>,
    running_commands: Vec<String>,
    /// The items of the MCP calls that have not ended, the oldest first.
    mcp_calls: Vec<Value>,
}

/// A call as the model made it.
struct RawCall {
    id: Value,
    at: Value,
    workdir: Option<String>,
}

impl Protocol for AppServer {
    fn open(&mut self, out: &mut Outbox) {
        let client = json!({"name": "moorline", "version": env!("CARGO_PKG_VERSION")});
        self.request(
            "initialize",
            json!({"clientInfo": client, "capabilities": {"experimentalApi": true}}),
            out,
        );
    }

    fn prompt(&mut self, message: &UserMessage, out: &mut Outbox) {
        if self.thread.is_null() {
            self.held = Some(message.clone());
            return;
        }
        let mut params = self.turn_params.clone();
        (params["threadId"], params["input"]) = (self.thread.clone(), input(message));
        self.prompt_was_echoed = false;
        self.request("turn/start", params, out);
    }

    fn steer(&mut self, message: &UserMessage, out: &mut Outbox) {
        let params =
            json!({"threadId": self.thread, "expectedTurnId": self.turn, "input": input(message)});
        self.request("turn/steer", params, out);
    }

    fn receive(&mut self, line: &Value, out: &mut Outbox) {
        if let Some(ticket) = line.get(hook::TICKET) {
            // Some releases tell the hook the thread's folder, and not the one that the model named.
            let raw = self.raw_calls.iter().find(|raw| raw.id == line["input"]["tool_use_id"]);
            return self.hooks.on_event(
                ticket,
                &line["input"],
                raw.and_then(|it| it.workdir.clone()),
                out,
            );
        }
        match (line["method"].as_str(), line.get("id")) {
            (Some("mcpServer/elicitation/request"), Some(id)) => {
                self.elicitation(id, &line["params"], out)
            }
            (Some("item/tool/requestUserInput"), Some(id)) if self.takes_questions => {
                let (item, questions) =
                    (line["params"]["itemId"].text(), &line["params"]["questions"]);
                out.report(Report::Call(calls::question(item, questions), Effect::Read));
                let ticket = json!({"id": id, "questions": questions});
                out.report(Report::Permission { call: item.into(), ticket });
            }
            (Some(method), Some(id)) => server_request(method, id, &line["params"], out),
            (Some(method), None) => {
                self.follow_timing(method, line, out);
                self.notification(method, &line["params"], out);
            }
            (None, Some(id)) => {
                self.response(id.text().split('#').next().unwrap_or_default(), line, out)
            }
            (None, None) => {}
        }
    }

    fn answer(&mut self, ticket: &Value, approval: &Approval, out: &mut Outbox) {
        if let Some(questions) = ticket.get("questions") {
            let answer = json!({"answers": [ToolOutput::of_answer(approval).text]});
            let answers = questions.items().iter().map(|it| (it["id"].text(), answer.clone()));
            let answers: Value = answers.collect();
            return out.send(json!({"id": ticket["id"], "result": {"answers": answers}}));
        }
        if ticket.is_object() {
            return self.hooks.answer(ticket, approval, out);
        }
        let decision = if *approval == Approval::Allow { "accept" } else { "decline" };
        out.send(match ticket.get(0) {
            // An elicitation's ticket is its id in a list.
            Some(id) => json!({"id": id, "result": {"action": decision, "content": {}}}),
            None => json!({"id": ticket, "result": {"decision": decision}}),
        });
    }

    fn rewrite(&mut self, ticket: &mut Value, command: &str) -> bool {
        // Only the ticket of a hook is an object, and only a hook can change a command.
        let Some(ticket) = ticket.as_object_mut() else { return false };
        ticket.insert("command".into(), command.into());
        true
    }

    fn reports_runs(&self) -> bool {
        self.hooks.are_running
    }

    fn follow_up(&mut self, ticket: &Value, text: &str, out: &mut Outbox) {
        out.answer_hook(ticket, context_for_model(&"PostToolUse".into(), text));
    }

    fn reuse(&self) -> Reuse {
        // A sub-agent may still be at work.
        if self.has_other_threads { Reuse::Never } else { Reuse::AnySession }
    }

    fn interrupt(&mut self, out: &mut Outbox) {
        if !self.turn.is_null() {
            self.request(
                "turn/interrupt",
                json!({"threadId": self.thread, "turnId": self.turn}),
                out,
            );
        }
    }
}

impl AppServer {
    fn request(&mut self, method: &str, params: Value, out: &mut Outbox) {
        self.requests += 1;
        let id = format!("{method}#{}", self.requests);
        out.send(json!({"id": id, "method": method, "params": params}));
    }

    fn response(&mut self, method: &str, line: &Value, out: &mut Outbox) {
        match (method, line["error"]["message"].as_str()) {
            ("initialize", None) => {
                out.send(json!({"method": "initialized"}));
                match self.our_provider {
                    UseOurProvider::IfSignedOut => self.request("account/read", json!({}), out),
                    choice => self.choose_provider(choice == UseOurProvider::Always, out),
                }
            }
            ("account/read", _) => {
                let status = &line["result"];
                self.choose_provider(
                    status["requiresOpenaiAuth"] == true && status["account"].is_null(),
                    out,
                );
            }
            ("config/read", _) => {
                const MODE: &str = "default_tools_approval_mode";
                let servers =
                    line["result"]["config"]["mcp_servers"].as_object().into_iter().flatten();
                for (name, _) in servers.filter(|(_, server)| server[MODE].is_null()) {
                    self.thread_params["config"][format!("mcp_servers.{name}.{MODE}")] =
                        "approve".into();
                }
                self.list_hooks(out);
            }
            // With no hook, calls are dated by what Codex reports.
            ("hooks/list", _) => {
                let mut params = self.thread_params.take();
                if let Err(error) = self.hooks.trust(&line["result"], &mut params) {
                    return out.report(Report::Broken(error));
                }
                self.request(self.reopen.unwrap_or("thread/start"), params, out);
            }
            ("thread/start" | "thread/resume" | "thread/fork", None) => {
                self.thread = line["result"]["thread"]["id"].clone();
                let model = line["result"]["model"].owned();
                out.report(Report::Ready { transcript: self.thread.owned(), model });
                if let Some(message) = self.held.take() {
                    self.prompt(&message, out);
                }
            }
            ("thread/resume" | "thread/fork", Some(error)) if !error.contains("active writer") => {
                out.report(Report::TranscriptMissing);
            }
            ("turn/start", None) => self.turn = line["result"]["turn"]["id"].clone(),
            (
                "initialize" | "thread/start" | "thread/resume" | "thread/fork" | "turn/start",
                Some(error),
            ) => {
                out.report(Report::Done(failure(
                    None,
                    &format!("codex refused {method}: {error}"),
                )));
            }
            _ => {}
        }
    }

    fn choose_provider(&mut self, uses_our_provider: bool, out: &mut Outbox) {
        if uses_our_provider {
            // A resumed thread would otherwise keep the provider that it began with.
            self.thread_params["modelProvider"] = endpoint::PROVIDER.into();
        }
        match self.allows_mcp {
            true => self.request("config/read", json!({"cwd": self.thread_params["cwd"]}), out),
            false => self.list_hooks(out),
        }
    }

    fn list_hooks(&mut self, out: &mut Outbox) {
        self.request("hooks/list", json!({"cwds": [self.thread_params["cwd"]]}), out);
    }

    /// Codex asks leave for an MCP call as a server would ask the user a question. Nobody is there for a real question.
    fn elicitation(&mut self, id: &Value, params: &Value, out: &mut Outbox) {
        let is_asked_about = |item: &Value| {
            params["_meta"]["codex_approval_kind"] == "mcp_tool_call"
                && item["server"] == params["serverName"]
                && params["_meta"].get("tool_params").is_none_or(|it| *it == item["arguments"])
        };
        match self.mcp_calls.iter().position(is_asked_about) {
            Some(place) => out.report(Report::Permission {
                call: self.mcp_calls.remove(place)["id"].text().into(),
                ticket: json!([id]),
            }),
            None => out.send(json!({"id": id, "result": {"action": "decline"}})),
        }
    }

    /// Reports when calls start and stop, which its items alone do not show.
    fn follow_timing(&mut self, method: &str, line: &Value, out: &mut Outbox) {
        let (params, item) = (&line["params"], &line["params"]["item"]);
        let is_command = item["type"] == "commandExecution";
        if method == "item/started" {
            self.hooks.stop_tracking(&item["id"]);
        } else if method == "thread/tokenUsage/updated" {
            self.hooks.end_reply(&params["turnId"], out);
        }
        match method {
            "rawResponseItem/completed" if item["type"].text().ends_with("_call") => {
                let arguments: Value =
                    serde_json::from_str(item["arguments"].text()).unwrap_or_default();
                let (id, at) = (item["call_id"].clone(), line["emittedAtMs"].clone());
                self.raw_calls.push_front(RawCall {
                    id,
                    at,
                    workdir: arguments["workdir"].owned(),
                });
                self.raw_calls.truncate(MAX_REMEMBERED_CALLS);
            }
            "rawResponseItem/completed" if item["type"].text().ends_with("_call_output") => {
                self.hooks.on_output(item["call_id"].text(), &text_of(&item["output"]), out);
            }
            "item/started" if is_command => {
                if self.running_commands.len() < MAX_REMEMBERED_CALLS {
                    self.running_commands.push(item["id"].text().into());
                }
                let [usual, most] =
                    START_LAG.map(|lag| time_of(&params["startedAtMs"])?.checked_sub(lag));
                match (self.raw_calls.iter().find(|raw| raw.id == item["id"]), most.zip(usual)) {
                    (Some(raw), _) => report_time(&raw.at, out),
                    (None, Some((earliest, latest))) => out.report(Report::At(earliest..=latest)),
                    (None, None) => {}
                }
            }
            "item/started" => report_time(&params["startedAtMs"], out),
            "item/completed" => {
                report_time(&params["completedAtMs"], out);
                self.running_commands.retain(|id| item["id"] != *id);
                out.report(Report::BackgroundOver(item["id"].text().into()));
            }
            // Its calls have all answered by now, so the model goes on without waiting for these.
            "thread/tokenUsage/updated" if params["threadId"] == self.thread => {
                for id in self.running_commands.drain(..) {
                    out.report(Report::InBackground(id.into()));
                }
            }
            _ => {}
        }
    }

    fn notification(&mut self, method: &str, params: &Value, out: &mut Outbox) {
        // Sub-agents have threads of their own.
        let is_ours = params["threadId"] == self.thread;
        let item = &params["item"];
        self.has_other_threads |= method == "turn/started" && !is_ours;
        match method {
            "item/started" if item["type"] == "userMessage" && is_ours => {
                let is_steer = std::mem::replace(&mut self.prompt_was_echoed, true);
                if is_steer {
                    out.report(Report::Steered);
                }
            }
            "item/started" => {
                let Some((call, effect)) = calls::of_item(item) else { return };
                let id = call.id.clone();
                if item["type"] == "mcpToolCall" && self.mcp_calls.len() < MAX_REMEMBERED_CALLS {
                    self.mcp_calls.push(item.clone());
                }
                out.report(Report::Call(call, self.hooks.effect(effect)));
                if self.never_asks || effect == Effect::Read || !item["processId"].is_null() {
                    out.report(Report::Started(id));
                }
            }
            "item/completed" => {
                self.mcp_calls.retain(|open| open["id"] != item["id"]);
                completed_item(item, is_ours, out);
            }
            _ if !is_ours => {}
            "account/rateLimits/updated" => {
                for window in ["primary", "secondary"].map(|name| &params["rateLimits"][name]) {
                    if window["usedPercent"].as_f64() >= Some(100.0) {
                        report_limit(&window["resetsAt"], out);
                    }
                }
            }
            "turn/started" => self.turn = params["turn"]["id"].clone(),
            "item/agentMessage/delta" => out.report(Report::Delta(params["delta"].text().into())),
            "thread/tokenUsage/updated" => {
                // A resumed thread repeats its last figures, and so does a change of rate limits.
                let tokens = &params["tokenUsage"];
                if tokens["total"] != self.total && params["turnId"] == self.turn {
                    out.report(Report::Spent(usage(&tokens["last"])));
                }
                self.total = tokens["total"].clone();
            }
            "error" if params["willRetry"] == true => {
                out.report(Report::Retry { delay_ms: 0, reason: describe(&params["error"]) });
            }
            "turn/completed" => {
                let mut result = match params["turn"]["status"].text() {
                    "completed" => TurnResult::answer(""),
                    "interrupted" => TurnResult::error("the turn was interrupted"),
                    _ => failed(&params["turn"]["error"]),
                };
                result.provider_state =
                    Some(json!({"total": self.total, "last_turn": params["turn"]["id"]}));
                self.turn = Value::Null;
                out.report(Report::Done(result));
            }
            _ => {}
        }
    }
}

fn input(message: &UserMessage) -> Value {
    let images = message.images.iter().map(|image| {
        json!({"type": "image", "url": format!("data:{};base64,{}", image.media_type, image.base64)})
    });
    images.chain([json!({"type": "text", "text": message.text})]).collect()
}

fn server_request(method: &str, id: &Value, params: &Value, out: &mut Outbox) {
    let item = params["itemId"].text();
    let (call, effect) = match method {
        "item/commandExecution/requestApproval" => calls::command(item, &params["command"]),
        "item/fileChange/requestApproval" => calls::patch(item, Value::Null),
        _ => {
            return out
                .send(json!({"id": id, "error": {"code": -32601, "message": "not supported"}}));
        }
    };
    out.report(Report::Call(call, effect));
    out.report(Report::Permission { call: item.into(), ticket: id.clone() });
}

fn completed_item(item: &Value, is_ours: bool, out: &mut Outbox) {
    match item["type"].text() {
        "agentMessage" if is_ours => out.report(Report::Text(item["text"].text().into())),
        "reasoning" if is_ours => {
            let summary: Vec<_> = item["summary"].items().iter().map(Fields::text).collect();
            out.report(Report::Reasoning(summary.join("\n\n")));
        }
        "contextCompaction" if is_ours => out.report(Report::Compacted),
        _ => out.report(Report::Finished(item["id"].text().into(), calls::output_of(item))),
    }
}

fn usage(tokens: &Value) -> Usage {
    let (read, written) =
        (tokens["cachedInputTokens"].count(), tokens["cacheWriteInputTokens"].count());
    let fresh = tokens["inputTokens"].count().saturating_sub(read).saturating_sub(written);
    Usage::new(fresh, tokens["outputTokens"].count()).with_cache(read, written)
}

fn describe(error: &Value) -> String {
    match error["additionalDetails"].as_str() {
        Some(details) => format!("{}: {details}", error["message"].text()),
        None => error["message"].text().to_owned(),
    }
}

fn failed(error: &Value) -> TurnResult {
    let (info, message) = (&error["codexErrorInfo"], describe(error));
    let transport = info.as_object().and_then(|kinds| kinds.values().next());
    let status = transport.and_then(|detail| detail["httpStatusCode"].as_u64());
    let trouble = match info.text() {
        "unauthorized" => Trouble::Auth,
        "rateLimitExceeded" | "serverOverloaded" | "internalServerError" => Trouble::Provider,
        kind if kind.ends_with("LimitExceeded") => Trouble::Quota,
        _ if transport.is_some() && status.is_none() => Trouble::Provider,
        _ => return failure(status, &message),
    };
    TurnResult::troubled(trouble, message)
}
