//! Claude Code, over `stream-json` in both directions.

use std::collections::VecDeque;

use moorline_backend::{
    Approval, BackendError, Feature, Features, SessionMode, SystemPrompt, ToolCall, ToolOutput,
    TurnResult, Usage, UserMessage,
};
use serde_json::{Value, json};

use super::{Fields, denies, not_a_command, text_of};
use crate::dialect::{Dialect, Effect, Launch, Outbox, Program, Protocol, Report, failure};

const EDITS: &[&str] = &["Edit", "Write", "NotebookEdit"];
const COMMANDS: &[&str] = &["Bash", "PowerShell", "Monitor"];
/// A sub-agent counts as a read, since each of its own calls is judged.
#[rustfmt::skip]
const READS: &[&str] = &[
    "Read", "Glob", "Grep", "LSP", "ToolSearch", "TodoWrite", "Skill", "Task", "Agent", "StructuredOutput",
];
/// Tools that change the repository or start work without asking.
const UNGUARDED: &[&str] = &["EnterWorktree", "ExitWorktree", "CronCreate", "Workflow"];
/// Linux refuses an argument of 128 KiB.
const MAX_ARGUMENT_BYTES: usize = 100_000;

/// Claude Code.
#[derive(Clone, Copy, Debug)]
pub struct Claude;

impl Dialect for Claude {
    fn name(&self) -> &str {
        "claude"
    }

    fn features(&self) -> Features {
        use Feature::*;
        Features::of([Streaming, Steering, Approvals, Model, Effort, Capability, Images])
            .with(AppendSystemPrompt)
            .with(ReplaceSystemPrompt)
    }

    #[rustfmt::skip]
    fn program(&self) -> Program {
        Program::new(&["claude"], "install it with `npm install -g @anthropic-ai/claude-code`")
            .oldest([2, 1, 0])
            .variables(&[
                "ANTHROPIC_*", "CLAUDE_CONFIG_DIR", "CLAUDE_CODE_OAUTH_TOKEN", "CLAUDE_CODE_MAX_*",
                "CLAUDE_CODE_DISABLE_*",
            ])
    }

    fn launch(&self, launch: &mut Launch<'_>) -> Result<Box<dyn Protocol>, BackendError> {
        let spec = launch.spec();
        launch.args([
            "-p",
            "--verbose",
            "--output-format=stream-json",
            "--input-format=stream-json",
        ]);
        launch.args(["--include-partial-messages", "--replay-user-messages"]);
        // Answering each request ourselves also works as root, where skipping permissions is refused.
        launch.args(["--permission-prompt-tool", "stdio"]);

        // `ask` outranks any `allow` in the user's or the repository's settings, and this `env` outranks theirs.
        let ask = [EDITS, COMMANDS, &["WebFetch", "WebSearch", "mcp__*"]].concat();
        let mut settings = json!({"permissions": {"defaultMode": "default", "ask": ask}});
        if let Some(url) = launch.base_url() {
            settings["env"] = json!({"ANTHROPIC_BASE_URL": url});
        }
        launch.args([format!("--settings={settings}")]);
        point_at_endpoint(launch);

        // Nobody is there to answer a question.
        let mut removed = vec!["AskUserQuestion"];
        for (effect, tools) in
            [(Effect::Edit, EDITS), (Effect::Execute, COMMANDS), (Effect::Unknown, UNGUARDED)]
        {
            removed.extend(tools.iter().filter(|_| denies(launch, effect)));
        }
        launch.args([format!("--disallowedTools={}", removed.join(","))]);

        launch.args(spec.model.iter().map(|model| format!("--model={model}")));
        launch.args(spec.effort.iter().map(|effort| format!("--effort={effort}")));
        if let Some(prompt) = &spec.system_prompt {
            let (flag, text) = match prompt {
                SystemPrompt::Append(text) => ("--append-system-prompt-file", text),
                SystemPrompt::Replace(text) => ("--system-prompt-file", text),
            };
            let file = launch.file("system-prompt.md", text)?;
            launch.args([flag.as_ref(), file.as_os_str()]);
        }
        // It becomes a tool's parameters, so it must describe an object.
        let schema = spec.output_schema.iter().find(|schema| schema["type"] == "object");
        if let Some(schema) =
            schema.map(Value::to_string).filter(|it| it.len() < MAX_ARGUMENT_BYTES)
        {
            launch.args([format!("--json-schema={schema}")]);
            launch.schema_is_native();
        }
        if spec.mode == SessionMode::Streaming {
            // A background task that ends would open a turn that nobody asked for.
            launch.env("CLAUDE_CODE_DISABLE_BACKGROUND_TASKS", "1");
        }
        let mut protocol = StreamJson::default();
        if let Some(resume) = launch.resume() {
            launch.args([format!("--resume={}", resume.transcript)]);
            launch.args(resume.fork.then_some("--fork-session"));
            // Otherwise the system prompt that the conversation began with is used again.
            launch.args(spec.system_prompt.as_ref().map(|_| "--system-prompt-snapshot=off"));
            protocol.total_cost = resume.state["total_cost_usd"].as_f64().unwrap_or_default();
        }
        Ok(Box::new(protocol))
    }
}

pub(super) fn point_at_endpoint(launch: &mut Launch<'_>) {
    if launch.api_key_in("ANTHROPIC_API_KEY") {
        launch.env_remove("ANTHROPIC_AUTH_TOKEN");
        launch.env_remove("CLAUDE_CODE_OAUTH_TOKEN");
    }
    if let Some(url) = launch.base_url() {
        launch.env("ANTHROPIC_BASE_URL", url);
        launch.env("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1");
    }
    if let Some(retries) = launch.max_retries() {
        launch.env("CLAUDE_CODE_MAX_RETRIES", retries.to_string());
    }
}

#[derive(Default)]
pub(super) struct StreamJson {
    total_cost: f64,
    /// Output tokens of the streaming reply that are already reported.
    output_tokens: u64,
    /// The texts of steering messages that have not been echoed.
    offered: VecDeque<String>,
    /// Why we interrupted the turn ourselves.
    given_up: Option<TurnResult>,
}

impl Protocol for StreamJson {
    fn prompt(&mut self, message: &UserMessage, out: &mut Outbox) {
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
        match line["type"].text() {
            "system" => self.system(line, out),
            "stream_event" if is_main_agent => self.stream_event(&line["event"], out),
            // A provider's error comes dressed as a reply, and again in the result.
            "assistant" if line["message"]["model"] != "<synthetic>" => {
                for block in line["message"]["content"].items() {
                    assistant_block(block, is_main_agent, out);
                }
            }
            "user" => self.user(line, out),
            "control_request" => control_request(line, out),
            "result" => self.result(line, out),
            _ => {}
        }
    }

    fn answer(&mut self, ticket: &Value, approval: &Approval, out: &mut Outbox) {
        let response = match approval {
            Approval::Allow => json!({"behavior": "allow", "updatedInput": ticket["input"]}),
            Approval::Deny { reason } => json!({"behavior": "deny", "message": reason}),
            _ => json!({"behavior": "deny", "message": "The call was denied."}),
        };
        let response =
            json!({"subtype": "success", "request_id": ticket["id"], "response": response});
        out.send(json!({"type": "control_response", "response": response}));
    }

    fn interrupt(&mut self, out: &mut Outbox) {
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
                    return self.interrupt(out);
                }
                out.report(Report::Retry { delay_ms: line["retry_delay_ms"].count(), reason });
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

    fn user(&mut self, line: &Value, out: &mut Outbox) {
        let content = &line["message"]["content"];
        if line["isReplay"] == true {
            let echo = text_of(content);
            while self.offered.pop_front_if(|text| echo.contains(text.trim())).is_some() {
                out.report(Report::Steered);
            }
        }
        for block in content.items().iter().filter(|block| block["type"] == "tool_result") {
            let (id, text) = (&block["tool_use_id"], text_of(&block["content"]));
            let is_rejected = line["tool_result_meta"].items().iter().any(|meta| {
                meta["id"] == *id && meta["permission_decision"]["decision"] == "reject"
            });
            let output = match block["is_error"].as_bool() {
                Some(true) if is_rejected => ToolOutput::denied(text),
                Some(true) => ToolOutput::error(text),
                _ => ToolOutput::ok(text),
            };
            out.report(Report::Finished(id.text().into(), output));
        }
    }

    fn result(&mut self, line: &Value, out: &mut Outbox) {
        let errors: Vec<_> = line["errors"].items().iter().map(Fields::text).collect();
        let text = line["result"].owned().unwrap_or_else(|| errors.join("\n"));
        if errors.iter().any(|error| error.starts_with("No conversation found")) {
            out.report(Report::TranscriptMissing);
        }
        // A provider's error has the subtype `success`.
        let has_failed = line["is_error"] == true || line["subtype"].text().starts_with("error");
        let mut result = match self.given_up.take() {
            _ if !has_failed => TurnResult::answer(text),
            Some(given_up) => given_up,
            None if text.is_empty() => TurnResult::error(line["subtype"].text()),
            None => failure(line["api_error_status"].as_u64(), &text),
        };
        result.structured = line.get("structured_output").filter(|value| !value.is_null()).cloned();
        result.usage = usage(&line["usage"]);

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
        result.provider_state = Some(json!({"total_cost_usd": self.total_cost}));
        out.report(Report::Done(result));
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

fn assistant_block(block: &Value, is_main_agent: bool, out: &mut Outbox) {
    match block["type"].text() {
        "text" if is_main_agent => out.report(Report::Text(block["text"].text().into())),
        "thinking" if is_main_agent => {
            out.report(Report::Reasoning(block["thinking"].text().into()))
        }
        "tool_use" => announce(&block["id"], &block["name"], &block["input"], out),
        _ => {}
    }
}

fn announce(id: &Value, name: &Value, input: &Value, out: &mut Outbox) {
    let effect = match name.text() {
        name if READS.contains(&name) => Effect::Read,
        name if EDITS.contains(&name) => Effect::Edit,
        name if COMMANDS.contains(&name) => Effect::Execute,
        _ => Effect::Unknown,
    };
    out.report(Report::Call(ToolCall::new(id.text(), name.text(), input.clone()), effect));
    if effect == Effect::Read {
        out.report(Report::Started(id.text().into()));
    }
}

fn control_request(line: &Value, out: &mut Outbox) {
    let (id, request) = (&line["request_id"], &line["request"]);
    if request["subtype"] != "can_use_tool" {
        let response = json!({"subtype": "error", "request_id": id, "error": "not supported"});
        return out.send(json!({"type": "control_response", "response": response}));
    }
    announce(&request["tool_use_id"], &request["tool_name"], &request["input"], out);
    let ticket = json!({"id": id, "input": request["input"]});
    out.report(Report::Permission { call: request["tool_use_id"].text().into(), ticket });
}

fn usage(usage: &Value) -> Usage {
    Usage::new(usage["input_tokens"].count(), usage["output_tokens"].count()).with_cache(
        usage["cache_read_input_tokens"].count(),
        usage["cache_creation_input_tokens"].count(),
    )
}
