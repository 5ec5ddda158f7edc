//! Any agent that speaks the Agent Client Protocol, version 1.

mod asking;
mod calls;
mod denials;
mod known;
mod opening;
mod requests;
mod session_reuse;

use std::{collections::HashMap, path::PathBuf};

use agent_client_protocol_schema::{ProtocolVersion, v1 as acp};
use moorline_backend::{
    Action, Approval, BackendError, Feature, Features, ToolOutput, Trouble, TurnResult, Usage,
    UserMessage,
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use self::{
    asking::PermissionSetup,
    denials::{AfterPrompt, DenialRoute, Denials},
    requests::PermissionRequests,
    session_reuse::SessionReuse,
};
use super::{Fields, claude, denial, gemini, not_a_command};
use crate::{
    dialect::{
        Dialect, Launch, Outbox, Program, Protocol, Report, Resume, Reuse, ToolServer, failure,
    },
    hook,
};

const AUTH_REQUIRED: i64 = -32000;
const DROPPED: &str = "The agent dropped this call before it was permitted. It may be made again.";

/// Any ACP agent. It has no default command; give one with
/// [`with_command`](crate::SubprocessBackend::with_command).
///
/// The protocol cannot take tools away, so guards bind only the calls that the agent asks about. It is put in a mode
/// in which it asks, and a call that should have waited and did not fails the turn.
#[derive(Clone, Copy, Debug)]
pub struct Acp;

impl Dialect for Acp {
    fn name(&self) -> &str {
        "acp"
    }

    fn features(&self) -> Features {
        use Feature::*;
        Features::of([
            Streaming, Approvals, Model, Capability, Images, Guard, AddedTools, Questions,
        ])
    }

    fn reports_every_call(&self) -> bool {
        true
    }

    #[rustfmt::skip]
    fn program(&self) -> Program {
        Program::new(&[], "install an ACP agent and give its command, such as `gemini --acp`").variables(&[
            "ANTHROPIC_*", "CLAUDE_CONFIG_DIR", "OPENAI_*", "CODEX_HOME", "GEMINI_API_KEY", "GEMINI_CLI_*", "GOOGLE_*",
        ]).switches(claude::CLOUDS)
    }

    fn launch(&self, launch: &mut Launch<'_>) -> Result<Box<dyn Protocol>, BackendError> {
        let mut client = AcpClient::new(launch, launch.spec().model.clone())?;
        client.tool_server = launch.tool_server()?;
        let known = known::KnownAgent::of(launch);
        known::relay(known, launch)?;
        client.endpoint_check = known::EndpointCheck::of(known, launch);
        if let Some(agent) = known {
            agent.set_up(launch, client.asking.is_needed)?;
            if agent.is_given_its_model(launch) {
                client.model = None;
            }
        }
        // The agent may be behind any command, so it is pointed at the endpoint in each vendor's way.
        if launch.api_key_in("OPENAI_API_KEY") {
            if let Some(url) = launch.endpoint() {
                launch.env("OPENAI_BASE_URL", format!("{url}/v1"));
            }
            claude::point_at_endpoint(launch);
            known::point_codex_at_endpoint(launch);
            gemini::set_up(launch, json!({}), "")?;
        }
        client.asking.set_up_opencode(launch);
        client.asking.install_hook(launch)?;
        Ok(Box::new(client))
    }
}

/// The protocol for one ACP agent.
#[derive(Default)]
pub(super) struct AcpClient {
    asking: PermissionSetup,
    endpoint_check: known::EndpointCheck,
    /// The mode to set before the first prompt.
    mode: Option<&'static str>,
    /// The requests for permission that came before their calls' input, by call.
    early_requests: HashMap<String, Value>,
    cwd: PathBuf,
    tool_server: Option<ToolServer>,
    resume: Option<Resume>,
    model: Option<String>,
    session: Option<acp::SessionId>,
    /// Whether the session is open. Until it is, updates are only a replay of the past.
    is_ready: bool,
    is_opencode: bool,
    takes_images: bool,
    /// The prompt, if it came before the session was open.
    held: Option<UserMessage>,
    /// The id and method of the one request that is out.
    pending_id: u64,
    pending_method: &'static str,
    /// All that has been said of each open call: an update gives only what is new.
    calls: HashMap<String, acp::ToolCallUpdateFields>,
    requests: PermissionRequests,
    session_reuse: SessionReuse,
    route: DenialRoute,
    denials: Denials,
    /// codex-acp ends a failed turn as any other, with the error as its last words.
    has_failed: bool,
    /// What the agent said last, unless a call was denied since.
    last_chunk: String,
    /// claude-agent-acp gives each reply of its model an id of its own.
    numbers_replies: bool,
    reply_id: Option<String>,
    /// The agent's latest warning, such as that it has overruled a hook.
    warning: Option<String>,
    cost_before_turn: f64,
    total_cost: Option<f64>,
}

impl Protocol for AcpClient {
    fn open(&mut self, out: &mut Outbox) {
        self.request("initialize", acp::InitializeRequest::new(ProtocolVersion::V1), out);
    }

    fn prompt(&mut self, message: &UserMessage, out: &mut Outbox) {
        let Some(session) = self.session.clone().filter(|_| self.is_ready) else {
            self.held = Some(message.clone());
            return;
        };
        if !message.images.is_empty() && !self.takes_images {
            return out
                .report(Report::Done(TurnResult::error("this ACP agent does not take images")));
        }
        self.denials = Denials::default();
        self.requests.reset(out);
        let images = message.images.iter().map(|image| {
            acp::ContentBlock::Image(acp::ImageContent::new(&image.base64, &image.media_type))
        });
        let text = acp::ContentBlock::Text(acp::TextContent::new(not_a_command(&message.text)));
        let prompt = acp::PromptRequest::new(session, images.chain([text]).collect());
        self.request("session/prompt", prompt, out);
    }

    fn receive(&mut self, line: &Value, out: &mut Outbox) {
        if let Some(ticket) = line.get(hook::TICKET) {
            self.asking.shell_folder = line["input"]["cwd"].owned();
            return out.answer_hook(ticket, json!({}));
        }
        if line["method"] == "session/update" {
            self.session_reuse.on_update(&line["params"]["update"]);
        }
        match (line["method"].as_str(), line.get("id")) {
            (Some("session/update"), None) if self.is_ready => {
                if self.take_extension(&line["params"]["update"], out) {
                    return;
                }
                // An update of a kind that is newer than the schema is passed on as `Other`.
                match acp::SessionNotification::deserialize(&line["params"]) {
                    Ok(notice) => self.update(notice.update, out),
                    // Not the error's text, which quotes what the agent wrote.
                    Err(error) => {
                        tracing::debug!(kind = ?error.classify(), "an update is not understood")
                    }
                }
            }
            (Some(method), Some(id)) => {
                match acp::RequestPermissionRequest::deserialize(&line["params"]) {
                    Ok(request) if method == "session/request_permission" => {
                        self.permission(id, request, out)
                    }
                    _ => {
                        let error = acp::Error::method_not_found();
                        out.send(json!({"jsonrpc": "2.0", "id": id, "error": error}));
                    }
                }
            }
            (None, Some(id)) if *id == self.pending_id => {
                let method = std::mem::take(&mut self.pending_method);
                if !line["error"].is_null() {
                    return refused(method, &line["error"], out);
                }
                if let Err(error) = self.response(method, &line["result"], out) {
                    let message =
                        format!("the ACP agent's reply to {method} is not valid: {error}");
                    out.report(Report::Broken(BackendError::unavailable(
                        Trouble::Provider,
                        message,
                    )));
                }
            }
            _ => {}
        }
    }

    fn answer(&mut self, ticket: &Value, approval: &Approval, out: &mut Outbox) {
        let (id, call) = (&ticket["id"], ticket["call"].text());
        if !self.requests.settle(id, denial(approval).is_none()) {
            return;
        }
        let Some(reason) = denial(approval) else {
            return requests::answer(id, ticket["allow"].owned(), out);
        };
        let known = self.calls.remove(call);
        if let Some(error) = self.route.error(reason) {
            out.send(json!({"jsonrpc": "2.0", "id": id, "error": error}));
        } else {
            requests::answer(id, ticket["deny"].owned(), out);
            self.denials.note(known.map(|known| calls::call_of(call, &known).0), reason);
            self.last_chunk.clear();
        }
        // Not every agent says what became of a call that was refused.
        out.report(Report::Finished(call.into(), ToolOutput::denied(reason)));
    }

    fn reuse(&self) -> Reuse {
        self.session_reuse.reuse()
    }

    fn interrupt(&mut self, out: &mut Outbox) {
        if let Some(session) = self.session.clone() {
            let params = acp::CancelNotification::new(session);
            out.send(json!({"jsonrpc": "2.0", "method": "session/cancel", "params": params}));
        }
        self.requests.reset(out);
        self.denials = Denials::default();
    }
}

impl AcpClient {
    pub(super) fn new(launch: &Launch<'_>, model: Option<String>) -> Result<Self, BackendError> {
        let cwd = std::path::absolute(&launch.spec().cwd).ok().filter(|cwd| cwd.to_str().is_some());
        let cwd =
            cwd.ok_or(BackendError::Invalid("ACP needs a folder whose path is UTF-8".into()))?;
        let resume = launch.resume().cloned();
        let cost_before_turn =
            resume.as_ref().and_then(|it| it.state["total_cost_usd"].as_f64()).unwrap_or_default();
        Ok(Self {
            asking: PermissionSetup::of(launch),
            session_reuse: SessionReuse::of(launch),
            cwd,
            resume,
            model,
            cost_before_turn,
            ..Self::default()
        })
    }

    fn request(&mut self, method: &'static str, params: impl Serialize, out: &mut Outbox) {
        self.pending_id += 1;
        self.pending_method = method;
        let mut params = json!(params);
        if ["session/new", "session/load", "session/fork"].contains(&method) {
            if let Some(meta) = self.asking.session_meta() {
                params["_meta"] = meta;
            }
            if let Some(ToolServer { name, command, args }) =
                self.tool_server.as_ref().filter(|_| self.session_reuse.fork.is_none())
            {
                params["mcpServers"] =
                    json!([{"name": name, "command": command, "args": args, "env": []}]);
            }
        }
        out.send(
            json!({"jsonrpc": "2.0", "id": self.pending_id, "method": method, "params": params}),
        );
    }

    /// Reads what agents put in an update's `_meta`. Returns whether that is all there is to the update.
    fn take_extension(&mut self, update: &Value, out: &mut Outbox) -> bool {
        let meta = &update["_meta"];
        self.has_failed |= meta["codex"]["threadStatus"]["type"] == "systemError";
        if let Some(call) = self.calls.get_mut(update["toolCallId"].text()) {
            calls::add_output(call, meta["terminal_output_delta"]["data"].text());
        }
        // Qwen's, for each request.
        if let Some(tokens) =
            meta.get("usage").filter(|_| update["sessionUpdate"] == "agent_message_chunk")
        {
            let cached = tokens["cachedReadTokens"].count();
            let fresh = tokens["inputTokens"].count().saturating_sub(cached);
            out.report(Report::Spent(
                Usage::new(fresh, tokens["outputTokens"].count()).with_cache(cached, 0),
            ));
        }
        // Gemini CLI's, when it asks again for a reply that it could not use.
        if meta["retry"] == true && update["sessionUpdate"] == "agent_thought_chunk" {
            out.report(Report::Retry { delay_ms: 0, reason: "the reply could not be used".into() });
            return true;
        }
        // claude-agent-acp's own remarks are no part of the answer.
        if meta["claudeCode"]["kind"] == "informational" {
            if meta["claudeCode"]["level"] == "warning" {
                self.warning = update["content"]["text"].owned();
            }
            return true;
        }
        // Nor is a reply that another follows, as when its `Stop` hook turns one down.
        if self.numbers_replies
            && update["sessionUpdate"] == "agent_message_chunk"
            && let Some(id) = update["messageId"].as_str()
            && self.reply_id.replace(id.into()).is_some_and(|earlier| earlier != id)
        {
            out.report(Report::Reprompted);
        }
        false
    }

    fn update(&mut self, update: acp::SessionUpdate, out: &mut Outbox) {
        match update {
            acp::SessionUpdate::AgentMessageChunk(chunk) => {
                text_in(&chunk.content).clone_into(&mut self.last_chunk);
                out.report(Report::Delta(text_in(&chunk.content).into()));
            }
            acp::SessionUpdate::AgentThoughtChunk(chunk) => {
                out.report(Report::Reasoning(text_in(&chunk.content).into()));
            }
            acp::SessionUpdate::ToolCall(call) => {
                self.requests.begin_call(&call.tool_call_id.to_string());
                self.calls.entry(call.tool_call_id.to_string()).or_default();
                self.progress(call.into(), out);
            }
            acp::SessionUpdate::ToolCallUpdate(call) => self.progress(call, out),
            acp::SessionUpdate::UsageUpdate(usage) => {
                let dollars = usage.cost.filter(|cost| cost.currency == "USD");
                self.total_cost = dollars.map(|cost| cost.amount).or(self.total_cost);
            }
            _ => {}
        }
    }

    fn progress(&mut self, update: acp::ToolCallUpdate, out: &mut Outbox) {
        use acp::ToolCallStatus::*;
        let (id, status) = (update.tool_call_id.to_string(), update.fields.status);
        let Some(known) = self.calls.get_mut(&id) else { return };
        calls::merge(known, update.fields);
        let (call, effect) = calls::call_of(&id, known);
        let is_over = matches!(status, Some(Completed | Failed));
        if let Some(ticket) = self.early_requests.remove(&id).filter(|_| !is_over) {
            out.report(Report::Call(call.clone(), effect));
            out.report(Report::Permission { call: call.id.clone(), ticket });
        }
        let report = match status {
            // opencode says so before it asks.
            Some(InProgress) if !self.asking.is_certain => Report::Started(call.id.clone()),
            Some(status @ (Completed | Failed)) => {
                let output = match self.requests.end_call(&id, out) && status == Failed {
                    true => ToolOutput::denied(DROPPED),
                    false => calls::output_of(known, status == Failed),
                };
                self.calls.remove(&id);
                Report::Finished(call.id.clone(), output)
            }
            // Its input may not be whole yet.
            _ => return,
        };
        out.report(Report::Call(call, effect));
        out.report(report);
    }

    fn permission(&mut self, id: &Value, request: acp::RequestPermissionRequest, out: &mut Outbox) {
        use acp::PermissionOptionKind::*;
        let option = |kinds: &[_]| {
            let offered = |kind| request.options.iter().find(|option| option.kind == kind);
            kinds.iter().copied().find_map(offered).map(|option| &option.option_id)
        };
        let call = request.tool_call.tool_call_id.to_string();
        let (allow, deny) = (option(&[AllowOnce, AllowAlways]), option(&[RejectOnce]));
        let ticket = json!({"id": id, "call": call, "allow": allow, "deny": deny});
        if !self.requests.take(id, &call, out) {
            return;
        }
        let known = self.calls.entry(call.clone()).or_default();
        let earlier_input = known.raw_input.clone().filter(|input| input["command"].is_string());
        calls::merge(known, request.tool_call.fields);
        // opencode leaves a command's folder out of its request, and tells that in an update before or after.
        let is_in_parts = self.is_opencode && known.kind == Some(acp::ToolKind::Execute);
        if is_in_parts && earlier_input.is_some() {
            known.raw_input.clone_from(&earlier_input);
        }
        let mcp = &json!(request.tool_call.meta)["gemini-cli"]["mcp"];
        if let (Some(server), Some(tool)) = (mcp["server_name"].as_str(), mcp["tool_name"].as_str())
        {
            known.name = Some(format!("mcp__{server}__{tool}"));
        }
        let is_about_files =
            matches!(known.kind, Some(acp::ToolKind::Read | acp::ToolKind::Search));
        let lacks_input = (is_about_files && known.raw_input.is_none())
            || (is_in_parts && earlier_input.is_none());
        if self.asking.is_certain && lacks_input && !self.early_requests.contains_key(&call) {
            self.early_requests.insert(call, ticket);
            return;
        }
        let (mut announced, effect) = calls::call_of(&call, known);
        if let Action::Run { folder: folder @ None, .. } = &mut announced.action {
            folder.clone_from(&self.asking.shell_folder);
        }
        out.report(Report::Call(announced, effect));
        out.report(Report::Permission { call: call.into(), ticket });
    }

    fn conclude(&mut self, response: acp::PromptResponse, out: &mut Outbox) {
        for (call, _) in self.calls.drain() {
            if self.requests.end_call(&call, out) {
                out.report(Report::Finished(call.into(), ToolOutput::denied(DROPPED)));
            }
        }
        self.requests.reset(out);
        self.early_requests.clear();
        self.reply_id = None;
        if let Some(tokens) = response.usage {
            let read = tokens.cached_read_tokens.unwrap_or_default();
            let written = tokens.cached_write_tokens.unwrap_or_default();
            // Agents differ on whether input includes the cache and output the thinking; the total settles it.
            let cached = read.saturating_add(written);
            let uncached = tokens.total_tokens.saturating_sub(cached);
            let input = match tokens.input_tokens.saturating_add(tokens.output_tokens) > uncached {
                true => tokens.input_tokens.saturating_sub(cached),
                false => tokens.input_tokens,
            };
            let output = uncached.saturating_sub(input).max(tokens.output_tokens);
            out.report(Report::Spent(Usage::new(input, output).with_cache(read, written)));
        }
        let (has_failed, last_words) =
            (std::mem::take(&mut self.has_failed), std::mem::take(&mut self.last_chunk));
        let has_ended = response.stop_reason == acp::StopReason::EndTurn;
        let after_prompt = match has_ended || response.stop_reason == acp::StopReason::Cancelled {
            true => self.denials.after_prompt(has_ended && !last_words.is_empty()),
            false => AfterPrompt::EndOfTurn,
        };
        let mut result = match after_prompt {
            _ if has_failed => failure(None, last_words.trim()),
            AfterPrompt::Prompt(text) => {
                out.report(Report::Reprompted);
                let prompt = json!([{"type": "text", "text": text}]);
                let params = json!({"sessionId": self.session, "prompt": prompt});
                return self.request("session/prompt", params, out);
            }
            AfterPrompt::Failure(why) => TurnResult::error(why),
            AfterPrompt::EndOfTurn if has_ended => TurnResult::answer(""),
            AfterPrompt::EndOfTurn => TurnResult::error(format!(
                "the agent stopped early: {}",
                json!(response.stop_reason).text()
            )),
        };
        result.notices.extend(self.warning.take());
        if let Some(total) = self.total_cost {
            let before = std::mem::replace(&mut self.cost_before_turn, total);
            result.cost_usd = Some(if total < before { total } else { total - before });
            result.provider_state = Some(json!({"total_cost_usd": total}));
        }
        let state = result.provider_state.get_or_insert(json!({}));
        state["folder"] = json!(self.cwd);
        self.session_reuse.mark_end(state);
        out.report(Report::Done(result));
    }
}

fn refused(method: &str, error: &Value, out: &mut Outbox) {
    let details = error["data"]["details"].as_str().or(error["data"].as_str()).unwrap_or_default();
    let message = format!("{} {details}", error["message"].text());
    let message = message.trim();
    out.report(match method {
        _ if error["code"] == AUTH_REQUIRED => {
            Report::Done(TurnResult::troubled(Trouble::Auth, message))
        }
        "session/load" | "session/fork" => Report::TranscriptMissing,
        "session/set_config_option" | "session/set_model" => Report::Broken(BackendError::Invalid(
            format!("the ACP agent cannot use that model: {message}"),
        )),
        // Some agents pass the provider's HTTP status on as the code.
        _ => Report::Done(failure(
            error["code"].as_u64().filter(|code| (400..600).contains(code)),
            message,
        )),
    });
}

fn text_in(block: &acp::ContentBlock) -> &str {
    match block {
        acp::ContentBlock::Text(block) => &block.text,
        _ => "",
    }
}
