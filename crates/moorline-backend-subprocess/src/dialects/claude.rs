//! Claude Code, over `stream-json` in both directions.

use std::{
    collections::{HashSet, VecDeque},
    path::Path,
};

use moorline_backend::{
    Action, Approval, BackendError, Feature, Features, Question, SessionMode, SystemPrompt,
    ToolCall, ToolOutput, TurnResult, Usage, UserMessage,
};
use serde_json::{Value, json};

use super::{
    Fields, context_for_model, denial, denies, leading_number, not_a_command, report_time, text_of,
    texts_at,
};
use crate::{
    backend::is_on,
    dialect::{Dialect, Effect, Launch, Outbox, Program, Protocol, Report, ToolServer, failure},
};

const EDITS: &[&str] = &["Edit", "Write", "NotebookEdit"];
const COMMANDS: &[&str] = &["Bash", "PowerShell", "Monitor"];
/// A sub-agent counts as a read, since each of its own calls is judged.
#[rustfmt::skip]
const READS: &[&str] = &[
    "Read", "Glob", "Grep", "LSP", "ToolSearch", "TodoWrite", "Skill", "Task", "Agent", "StructuredOutput",
    "TaskCreate", "TaskGet", "TaskList", "TaskUpdate", "TaskOutput", "ListAgents", "CronList", "ReportFindings",
];
/// Tools that change the repository or start work without asking.
const UNGUARDED: &[&str] = &["EnterWorktree", "ExitWorktree", "CronCreate", "Workflow"];
/// What sends it to a cloud's models instead, and what it then needs to sign in there.
#[rustfmt::skip]
pub(super) const CLOUDS: &[(&str, &[&str])] = &[
    (BEDROCK, &["AWS_*", "CLAUDE_CODE_SKIP_BEDROCK_AUTH"]),
    (VERTEX, &["CLOUD_ML_REGION", "VERTEX_REGION_*", "GOOGLE_*", "GCLOUD_PROJECT", "CLOUDSDK_CONFIG", "CLAUDE_CODE_SKIP_VERTEX_AUTH"]),
    (FOUNDRY, &["AZURE_CLIENT_*", "AZURE_TENANT_ID", "CLAUDE_CODE_SKIP_FOUNDRY_AUTH"]),
];
const BEDROCK: &str = "CLAUDE_CODE_USE_BEDROCK";
const VERTEX: &str = "CLAUDE_CODE_USE_VERTEX";
const FOUNDRY: &str = "CLAUDE_CODE_USE_FOUNDRY";
const MAX_HELPERS: usize = 256;
const HOOK_TIMEOUT_S: u32 = 24 * 3600;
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
        Features::of([Streaming, Steering, Approvals, Model, Effort, Capability, Images, Guard])
            .with(AddedTools)
            .with(Questions)
            .with(AppendSystemPrompt)
            .with(ReplaceSystemPrompt)
    }

    fn reports_every_call(&self) -> bool {
        true
    }

    fn has_question_tool(&self) -> bool {
        true
    }

    fn answer_tool(&self) -> Option<&str> {
        Some("StructuredOutput")
    }

    #[rustfmt::skip]
    fn program(&self) -> Program {
        Program::new(&["claude"], "install it with `npm install -g @anthropic-ai/claude-code`")
            .oldest([2, 1, 0])
            .variables(&[
                "ANTHROPIC_*", "CLAUDE_CONFIG_DIR", "CLAUDE_CODE_OAUTH_TOKEN", "CLAUDE_CODE_MAX_*",
                "CLAUDE_CODE_DISABLE_*",
            ])
            .switches(CLOUDS)
            .provider(&["api.anthropic.com", "platform.claude.com", "claude.ai"], "ANTHROPIC_BASE_URL")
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
        let ask = match spec.guard {
            Some(_) => vec!["*"],
            None => [EDITS, COMMANDS, &["WebFetch", "WebSearch", "mcp__*"]].concat(),
        };
        let mut settings = json!({"permissions": {"defaultMode": "default", "ask": ask}});
        if let Some(url) = launch.base_url() {
            settings["env"] =
                json!({"ANTHROPIC_BASE_URL": url, BEDROCK: "0", VERTEX: "0", FOUNDRY: "0"});
        }
        launch.args([format!("--settings={settings}")]);
        point_at_endpoint(launch);
        keep_state(launch)?;

        if let Some(ToolServer { name, command, args }) = launch.tool_server()? {
            let server = json!({"command": command, "args": args, "alwaysLoad": true});
            launch.args([format!("--mcp-config={}", json!({"mcpServers": {name: server}}))]);
        }

        let mut removed = Vec::from_iter((!spec.questions).then_some("AskUserQuestion"));
        for (effect, tools) in
            [(Effect::Edit, EDITS), (Effect::Execute, COMMANDS), (Effect::Unknown, UNGUARDED)]
        {
            removed.extend(tools.iter().filter(|_| denies(launch, effect)));
        }
        if !removed.is_empty() {
            launch.args([format!("--disallowedTools={}", removed.join(","))]);
        }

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
        let mut protocol = StreamJson {
            reads_ask: spec.guard.is_some(),
            follows_up: spec.guard.as_ref().is_some_and(|guard| guard.follows_up()),
            ..StreamJson::default()
        };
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

pub(super) fn keep_state(launch: &mut Launch<'_>) -> Result<(), BackendError> {
    launch.keep(launch.folder("CLAUDE_CONFIG_DIR", ".claude"));
    launch.entrust(launch.variable("HOME").map(|home| Path::new(home).join(".claude.json")));
    for (switch, variable, usual) in [
        (BEDROCK, "AWS_SHARED_CREDENTIALS_FILE", ".aws"),
        (VERTEX, "CLOUDSDK_CONFIG", ".config/gcloud"),
        (FOUNDRY, "AZURE_CONFIG_DIR", ".azure"),
    ] {
        if launch.variable(switch).is_some_and(is_on) {
            launch.entrust(launch.folder(variable, usual));
        }
    }
    if launch.is_confined() {
        // For its commands' files it ignores `TMPDIR`.
        let folder = launch.own_temp_folder()?;
        launch.env("CLAUDE_CODE_TMPDIR", folder);
    }
    Ok(())
}

pub(super) fn point_at_endpoint(launch: &mut Launch<'_>) {
    if launch.api_key_in("ANTHROPIC_API_KEY") {
        launch.env_remove("ANTHROPIC_AUTH_TOKEN");
        launch.env_remove("CLAUDE_CODE_OAUTH_TOKEN");
    }
    if let Some(url) = launch.base_url() {
        launch.env("ANTHROPIC_BASE_URL", url);
        launch.env("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1");
        CLOUDS.iter().for_each(|(switch, _)| launch.env_remove(switch));
    }
    if let Some(retries) = launch.max_retries() {
        launch.env("CLAUDE_CODE_MAX_RETRIES", retries.to_string());
    }
}

#[derive(Default)]
pub(super) struct StreamJson {
    reads_ask: bool,
    follows_up: bool,
    shell_folder: Option<String>,
    /// The sub-agents that are at work in the background. Each that ends gives the main agent another go.
    helpers: HashSet<String>,
    /// What the results that came while they worked had cost.
    earlier_spend: (Usage, Option<f64>),
    /// How many calls have been announced in this turn and have no result.
    open_calls: usize,
    total_cost: f64,
    /// Output tokens of the streaming reply that are already reported.
    output_tokens: u64,
    /// The texts of steering messages that have not been echoed.
    offered: VecDeque<String>,
    /// Why we interrupted the turn ourselves.
    given_up: Option<TurnResult>,
}

impl Protocol for StreamJson {
    fn open(&mut self, out: &mut Outbox) {
        if self.reads_ask {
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
        match line["type"].text() {
            "system" => self.system(line, out),
            "stream_event" if is_main_agent => self.stream_event(&line["event"], out),
            // A provider's error comes dressed as a reply, and again in the result.
            "assistant" if line["message"]["model"] != "<synthetic>" => {
                for block in line["message"]["content"].items() {
                    self.assistant_block(block, is_main_agent, out);
                }
            }
            "user" => self.user(line, out),
            "control_request" => self.control_request(line, out),
            "result" => self.result(line, out),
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
        ticket["input"]
            .as_object_mut()
            .and_then(|input| input.insert("command".into(), command.into()))
            .is_some()
    }

    fn reports_runs(&self) -> bool {
        true
    }

    fn follow_up(&mut self, ticket: &Value, text: &str, out: &mut Outbox) {
        respond(&ticket["id"], context_for_model(&ticket["event"], text), out);
    }

    fn interrupt(&mut self, out: &mut Outbox) {
        // Its model would later hear that the user rejected the call, and that it must stop.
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
                if line["is_backgrounded"] == true && self.helpers.len() < MAX_HELPERS =>
            {
                self.helpers.insert(line["task_id"].text().into());
            }
            "task_notification" => {
                self.helpers.remove(line["task_id"].text());
                out.report(Report::BackgroundOver(line["task_id"].text().into()))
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
            "text" if is_main_agent => out.report(Report::Text(block["text"].text().into())),
            "thinking" if is_main_agent => {
                out.report(Report::Reasoning(block["thinking"].text().into()))
            }
            "tool_use" => {
                let (call, effect) = call_of(&block["id"], &block["name"], &block["input"]);
                self.open_calls += 1;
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
            let echo = text_of(content);
            while self.offered.pop_front_if(|text| echo.contains(text.trim())).is_some() {
                out.report(Report::Steered);
            }
        }
        // A command that takes too long is moved to the background.
        if let Some(job) = line["tool_use_result"]["backgroundTaskId"].as_str() {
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
                _ => ToolOutput::ok(text),
            };
            self.open_calls = self.open_calls.saturating_sub(1);
            out.report(Report::Finished(id.text().into(), output));
        }
    }

    fn result(&mut self, line: &Value, out: &mut Outbox) {
        self.open_calls = 0;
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
        let (usage, cost_usd) = std::mem::take(&mut self.earlier_spend);
        result.usage += usage;
        result.cost_usd = result.cost_usd.into_iter().chain(cost_usd).reduce(|a, b| a + b);
        if self.helpers.is_empty() || result.is_error {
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
