//! The conversation with Claude Code.

use std::collections::{HashSet, VecDeque};

use moorline_backend::{
    Action, Approval, Question, ToolCall, ToolOutput, TurnResult, Usage, UserMessage,
};
use serde_json::{Value, json};

use super::{COMMANDS, EDITS};
use crate::{
    dialect::{Effect, Outbox, Protocol, Report, Reuse, failure},
    dialects::{
        Fields, context_for_model, denial, leading_number, not_a_command, report_limit,
        report_time, text_of, texts_at,
    },
};

/// A sub-agent counts as a read, since each of its own calls is judged.
#[rustfmt::skip]
const READS: &[&str] = &[
    "Read", "Glob", "Grep", "LSP", "ToolSearch", "TodoWrite", "Skill", "Task", "Agent", "StructuredOutput",
    "TaskCreate", "TaskGet", "TaskList", "TaskUpdate", "TaskOutput", "ListAgents", "CronList", "ReportFindings",
];
/// Tools that may have it start a turn of its own later, or work in another folder.
const OUTLASTING_TOOLS: &[&str] =
    &["CronCreate", "ScheduleWakeup", "Monitor", "Workflow", "EnterWorktree"];
const MAX_BACKGROUND_AGENTS: usize = 256;
const HOOK_TIMEOUT_S: u32 = 24 * 3600;

#[derive(Default)]
pub(in crate::dialects) struct StreamJson {
    /// Whether even a read asks for permission, as it does under a guard.
    pub(super) reads_ask: bool,
    /// A guard or a person will want to know where a command runs.
    pub(super) follows_shell: bool,
    pub(super) follows_up: bool,
    shell_folder: Option<String>,
    /// The sub-agents that are at work in the background. Each that ends gives the main agent another go.
    background_agents: HashSet<String>,
    /// What the results that came while they worked had cost.
    earlier_spend: (Usage, Option<f64>),
    /// How many calls have been announced in this turn and have no result.
    open_calls: usize,
    pub(super) total_cost: f64,
    /// Output tokens of the streaming reply that are already reported.
    output_tokens: u64,
    /// The texts of steering messages that have not been echoed.
    offered: VecDeque<String>,
    /// Whether it has yet to take up our prompt.
    awaits_echo: bool,
    /// Why we interrupted the turn ourselves.
    given_up: Option<TurnResult>,
    /// The id of the latest message in its transcript.
    last_message: Option<String>,
    has_used_lasting_tool: bool,
    last_text: String,
    /// What it says when it ends a turn although a `Stop` hook objects. Its result then has no text.
    overruled: Option<String>,
}

impl Protocol for StreamJson {
    fn open(&mut self, out: &mut Outbox) {
        if self.follows_shell {
            let callback = json!([{"hookCallbackIds": ["moorline"], "timeout": HOOK_TIMEOUT_S}]);
            let mut hooks = json!({"PreToolUse": callback});
            if self.follows_up {
                (hooks["PostToolUse"], hooks["PostToolUseFailure"]) = (callback.clone(), callback);
            }
            let request = json!({"subtype": "initialize", "hooks": hooks});
            out.send(json!({"type": "control_request", "request_id": "hooks", "request": request}));
        }
    }

    fn prompt(&mut self, message: &UserMessage, out: &mut Outbox) {
        self.awaits_echo = true;
        // A steering message that came too late is already in the agent's queue.
        if self.offered.pop_front().is_none() {
            out.send(user_line(message));
        }
    }

    fn steer(&mut self, message: &UserMessage, out: &mut Outbox) {
        self.offered.push_back(message.text.clone());
        out.send(user_line(message));
    }

    fn receive(&mut self, line: &Value, out: &mut Outbox) {
        let is_main_agent = line["parent_tool_use_id"].is_null();
        report_time(&line["timestamp"], out);
        if is_main_agent
            && matches!(line["type"].text(), "assistant" | "user")
            && line["isReplay"] != true
        {
            self.last_message = line["uuid"].owned();
        }
        match line["type"].text() {
            "system" => self.system(line, out),
            "stream_event" if is_main_agent => self.stream_event(&line["event"], out),
            // A provider's error comes as a reply of the model `<synthetic>`. It is skipped here, since the result
            // repeats it.
            "assistant" if line["message"]["model"] != "<synthetic>" => {
                for block in line["message"]["content"].items() {
                    self.assistant_block(block, is_main_agent, out);
                }
            }
            "user" => self.user(line, out),
            "control_request" => self.control_request(line, out),
            "result" => self.result(line, out),
            "rate_limit_event" if line["rate_limit_info"]["status"] == "rejected" => {
                report_limit(&line["rate_limit_info"]["resetsAt"], out)
            }
            _ => {}
        }
    }

    fn answer(&mut self, ticket: &Value, approval: &Approval, out: &mut Outbox) {
        let mut input = ticket["input"].clone();
        let response = match (approval, denial(approval)) {
            (Approval::Answer { text }, _) if ticket["is_question"] == true => {
                let questions = ticket["input"]["questions"].items().iter();
                input["answers"] = questions.map(|it| (it["question"].text(), &**text)).collect();
                json!({"behavior": "allow", "updatedInput": input})
            }
            (_, None) => json!({"behavior": "allow", "updatedInput": input}),
            (_, Some(reason)) => json!({"behavior": "deny", "message": reason}),
        };
        respond(&ticket["id"], response, out);
    }

    fn rewrite(&mut self, ticket: &mut Value, command: &str) -> bool {
        let Some(input) = ticket["input"].as_object_mut() else { return false };
        let old_command = input.insert("command".into(), command.into());
        old_command.is_some()
    }

    fn reports_runs(&self) -> bool {
        true
    }

    fn follow_up(&mut self, ticket: &Value, text: &str, out: &mut Outbox) {
        respond(&ticket["id"], context_for_model(&ticket["event"], text), out);
    }

    fn reuse(&self) -> Reuse {
        match self.last_message {
            _ if self.has_used_lasting_tool => Reuse::Never,
            Some(_) => Reuse::AnySession,
            None => Reuse::SameSession,
        }
    }

    fn interrupt(&mut self, out: &mut Outbox) {
        // With a call open, an interrupt would tell the model later that the user rejected that call. Sending nothing
        // has the driver use a signal.
        if self.open_calls > 0 {
            return;
        }
        let request = json!({"subtype": "interrupt"});
        out.send(json!({"type": "control_request", "request_id": "stop", "request": request}));
    }
}

impl StreamJson {
    fn system(&mut self, line: &Value, out: &mut Outbox) {
        match line["subtype"].text() {
            "init" => out.report(Report::Ready {
                transcript: line["session_id"].owned(),
                model: line["model"].owned(),
            }),
            "api_retry" => {
                let status = line["error_status"].as_u64();
                let suffix = status.map(|status| format!(" (HTTP {status})")).unwrap_or_default();
                let reason = format!("{}{suffix}", line["error"].text());
                // It would try a bad key for three minutes. One retry is enough to refresh a token.
                if status == Some(401) && line["attempt"].count() == 2 {
                    self.given_up =
                        Some(failure(status, &format!("the key was refused: {reason}")));
                    self.open_calls = 0;
                    return self.interrupt(out);
                }
                out.report(Report::Retry { delay_ms: line["retry_delay_ms"].count(), reason });
            }
            // A sub-agent in the background is no job, since each of its calls is reported.
            "task_started"
                if line["is_backgrounded"] == true && line["task_type"] != "local_agent" =>
            {
                out.report(Report::InBackground(line["task_id"].text().into()));
            }
            "task_started"
                if line["is_backgrounded"] == true
                    && self.background_agents.len() < MAX_BACKGROUND_AGENTS =>
            {
                self.background_agents.insert(line["task_id"].text().into());
            }
            "task_notification" => {
                self.background_agents.remove(line["task_id"].text());
                out.report(Report::BackgroundOver(line["task_id"].text().into()))
            }
            "notification" if line["key"] == "stop-hook-block-cap" => {
                self.overruled = line["text"].owned()
            }
            "compact_boundary" => out.report(Report::Compacted),
            _ => {}
        }
    }

    fn stream_event(&mut self, event: &Value, out: &mut Outbox) {
        match event["type"].text() {
            "message_start" => {
                let usage = usage(&event["message"]["usage"]);
                self.output_tokens = usage.output_tokens;
                out.report(Report::Spent(usage));
            }
            "message_delta" => {
                let so_far = event["usage"]["output_tokens"].count().max(self.output_tokens);
                out.report(Report::Spent(Usage::new(0, so_far - self.output_tokens)));
                self.output_tokens = so_far;
            }
            "content_block_delta" if event["delta"]["type"] == "text_delta" => {
                out.report(Report::Delta(event["delta"]["text"].text().into()));
            }
            _ => {}
        }
    }

    fn assistant_block(&mut self, block: &Value, is_main_agent: bool, out: &mut Outbox) {
        match block["type"].text() {
            "text" if is_main_agent => {
                block["text"].text().clone_into(&mut self.last_text);
                out.report(Report::Text(self.last_text.clone()));
            }
            "thinking" if is_main_agent => {
                out.report(Report::Reasoning(block["thinking"].text().into()))
            }
            "tool_use" => {
                let (call, effect) = call_of(&block["id"], &block["name"], &block["input"]);
                self.open_calls += 1;
                self.has_used_lasting_tool |= OUTLASTING_TOOLS.contains(&&*call.name);
                out.report(Report::Call(call, effect));
                if effect == Effect::Read && !self.reads_ask {
                    out.report(Report::Started(block["id"].text().into()));
                }
            }
            _ => {}
        }
    }

    fn control_request(&mut self, line: &Value, out: &mut Outbox) {
        let (id, request) = (&line["request_id"], &line["request"]);
        let input = &request["input"];
        match request["subtype"].text() {
            "can_use_tool" => {
                let (mut call, effect) =
                    call_of(&request["tool_use_id"], &request["tool_name"], input);
                if let Action::Run { folder, .. } = &mut call.action {
                    folder.clone_from(&self.shell_folder);
                }
                let is_question = call.action.is_question();
                let (call_id, edited) = (call.id.clone(), call.action.paths().first().cloned());
                out.report(Report::Call(call, effect));
                if let Some(path) = edited.filter(|_| effect == Effect::Edit) {
                    out.report(Report::Edits(call_id.clone(), path.into()));
                }
                if request["hook_asked"] == true {
                    let reason =
                        format!("a hook of Claude Code's: {}", request["hook_ask_reason"].text());
                    out.report(Report::Doubt(call_id.clone(), reason));
                }
                out.report(Report::Permission {
                    call: call_id,
                    ticket: json!({"id": id, "input": input, "is_question": is_question}),
                });
            }
            // Only a hook is told where an earlier `cd` has left the shell.
            "hook_callback" if input["hook_event_name"] == "PreToolUse" => {
                self.shell_folder = input["cwd"].owned();
                respond(id, json!({}), out);
            }
            "hook_callback" => {
                let response = &input["tool_response"];
                let output = match (input["error"].owned(), response["stdout"].as_str()) {
                    (Some(error), _) => failed_call(error),
                    (None, Some(stdout)) => {
                        ToolOutput::ok([stdout, response["stderr"].text()].concat())
                    }
                    (None, None) => ToolOutput::ok(response.to_string()),
                };
                let ticket = json!({"id": id, "event": input["hook_event_name"]});
                out.report(Report::Ran {
                    call: input["tool_use_id"].text().into(),
                    output,
                    ticket,
                });
            }
            _ => {
                let response =
                    json!({"subtype": "error", "request_id": id, "error": "not supported"});
                out.send(json!({"type": "control_response", "response": response}));
            }
        }
    }

    fn user(&mut self, line: &Value, out: &mut Outbox) {
        let content = &line["message"]["content"];
        if line["isReplay"] == true {
            self.awaits_echo = false;
            let echo = text_of(content);
            while self.offered.pop_front_if(|text| echo.contains(text.trim())).is_some() {
                out.report(Report::Steered);
            }
        }
        // A command that takes too long is moved to the background.
        let job = line["tool_use_result"]["backgroundTaskId"].as_str();
        if let Some(job) = job {
            out.report(Report::InBackground(job.into()));
        }
        for block in content.items().iter().filter(|block| block["type"] == "tool_result") {
            let (id, text) = (&block["tool_use_id"], text_of(&block["content"]));
            let is_rejected = line["tool_result_meta"].items().iter().any(|meta| {
                meta["id"] == *id && meta["permission_decision"]["decision"] == "reject"
            });
            let output = match block["is_error"].as_bool() {
                Some(true) if is_rejected => ToolOutput::denied(text),
                Some(true) => failed_call(text),
                _ => ToolOutput::ok(text).with_background(job.is_some()),
            };
            self.open_calls = self.open_calls.saturating_sub(1);
            out.report(Report::Finished(id.text().into(), output));
        }
    }

    fn result(&mut self, line: &Value, out: &mut Outbox) {
        self.open_calls = 0;
        let errors: Vec<_> = line["errors"].items().iter().map(Fields::text).collect();
        let text = line["result"].owned().unwrap_or_else(|| errors.join("\n"));
        let missing = ["No conversation found", "No message found"];
        if errors.iter().any(|error| missing.iter().any(|start| error.starts_with(start))) {
            out.report(Report::TranscriptMissing);
        }
        // A provider's error has the subtype `success`.
        let has_failed = line["is_error"] == true || line["subtype"].text().starts_with("error");
        let mut result = match self.given_up.take() {
            // A hook has turned the prompt down, and the text says why.
            _ if !has_failed && line["num_turns"] == 0 => TurnResult::error(text),
            _ if !has_failed => TurnResult::answer(text),
            Some(given_up) => given_up,
            None if text.is_empty() => TurnResult::error(line["subtype"].text()),
            None => failure(line["api_error_status"].as_u64(), &text),
        };
        if let Some(notice) = self.overruled.take().filter(|_| !has_failed) {
            result.text = std::mem::take(&mut self.last_text);
            result.notices.push(notice);
        }
        result.structured = line.get("structured_output").filter(|value| !value.is_null()).cloned();
        result.misfit = line["subtype"] == "error_max_structured_output_retries";
        // Only the figures by model include its sub-agents.
        match line["model_usage_since_last_result"].as_object() {
            Some(models) => models.values().for_each(|model| result.usage += usage_of_model(model)),
            None => result.usage = usage(&line["usage"]),
        }

        // The total runs on across turns and resumes; newer releases also say what is new.
        let total = line["total_cost_usd"].as_f64();
        result.cost_usd = match line["model_usage_since_last_result"].as_object() {
            Some(models) => {
                models.values().filter_map(|it| it["costUSD"].as_f64()).reduce(|a, b| a + b)
            }
            None => total
                .map(|total| if total < self.total_cost { total } else { total - self.total_cost }),
        };
        self.total_cost = total.unwrap_or(self.total_cost);
        result.provider_state =
            Some(json!({"total_cost_usd": self.total_cost, "last_message": self.last_message}));
        let (usage, cost_usd) = std::mem::take(&mut self.earlier_spend);
        result.usage += usage;
        result.cost_usd = result.cost_usd.into_iter().chain(cost_usd).reduce(|a, b| a + b);
        // Before it takes our prompt, it may have a turn of its own about a job that has ended, or did not outlive it.
        let is_own_turn = self.awaits_echo && line["origin"]["kind"] == "task-notification";
        if !is_own_turn && (self.background_agents.is_empty() || result.is_error) {
            out.report(Report::Done(result));
        } else {
            self.earlier_spend = (result.usage, result.cost_usd);
        }
    }
}

fn user_line(message: &UserMessage) -> Value {
    let images = message.images.iter().map(|image| {
        let source =
            json!({"type": "base64", "media_type": image.media_type, "data": image.base64});
        json!({"type": "image", "source": source})
    });
    let text = json!({"type": "text", "text": not_a_command(&message.text)});
    let content: Vec<_> = images.chain([text]).collect();
    json!({"type": "user", "message": {"role": "user", "content": content}})
}

fn respond(request: &Value, response: Value, out: &mut Outbox) {
    let response = json!({"subtype": "success", "request_id": request, "response": response});
    out.send(json!({"type": "control_response", "response": response}));
}

fn failed_call(text: String) -> ToolOutput {
    let code = text.strip_prefix("Exit code ").and_then(leading_number);
    ToolOutput::error(text).with_exit_code(code)
}

fn call_of(id: &Value, name: &Value, input: &Value) -> (ToolCall, Effect) {
    let paths = || texts_at(input, &["file_path", "notebook_path", "filePath", "path"]);
    let call = ToolCall::new(id.text(), name.text(), input.clone());
    let (action, effect) = match name.text() {
        name if EDITS.contains(&name) => (Action::edit(paths()), Effect::Edit),
        name if COMMANDS.contains(&name) => (Action::run(input["command"].text()), Effect::Execute),
        "Read" => (Action::read(paths()), Effect::Read),
        "Glob" | "Grep" | "LSP" => (Action::search(paths()), Effect::Read),
        "Task" | "Agent" => (Action::Spawn, Effect::Read),
        "WebFetch" | "WebSearch" => (Action::fetch(input["url"].owned()), Effect::Unknown),
        "AskUserQuestion" => (
            Action::ask(input["questions"].items().iter().map(Question::from_arguments)),
            Effect::Read,
        ),
        name if READS.contains(&name) => return (call, Effect::Read),
        _ => return (call, Effect::Unknown),
    };
    (call.with_action(action), effect)
}

fn usage(usage: &Value) -> Usage {
    Usage::new(usage["input_tokens"].count(), usage["output_tokens"].count()).with_cache(
        usage["cache_read_input_tokens"].count(),
        usage["cache_creation_input_tokens"].count(),
    )
}

fn usage_of_model(usage: &Value) -> Usage {
    Usage::new(usage["inputTokens"].count(), usage["outputTokens"].count()).with_cache(
        usage["cacheReadInputTokens"].count(),
        usage["cacheCreationInputTokens"].count(),
    )
}
