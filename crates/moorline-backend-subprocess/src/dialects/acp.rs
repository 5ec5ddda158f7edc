//! Any agent that speaks the Agent Client Protocol, version 1.

use std::{collections::HashMap, path::PathBuf};

use agent_client_protocol_schema::{ProtocolVersion, v1 as acp};
use moorline_backend::{
    Approval, BackendError, Feature, Features, ToolCall, ToolOutput, Trouble, TurnResult, Usage,
    UserMessage,
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Fields, claude, gemini, not_a_command};
use crate::dialect::{Dialect, Effect, Launch, Outbox, Program, Protocol, Report, Resume, failure};

const AUTH_REQUIRED: i64 = -32000;

/// Any ACP agent. It has no default command; give one with
/// [`with_command`](crate::SubprocessBackend::with_command).
///
/// The protocol cannot take tools away, so a capability or approval mode binds only the calls that the agent asks about.
#[derive(Clone, Copy, Debug)]
pub struct Acp;

impl Dialect for Acp {
    fn name(&self) -> &str {
        "acp"
    }

    fn features(&self) -> Features {
        use Feature::*;
        Features::of([Streaming, Approvals, Model, Capability, Images])
    }

    #[rustfmt::skip]
    fn program(&self) -> Program {
        Program::new(&[], "install an ACP agent and give its command, such as `gemini --acp`").variables(&[
            "ANTHROPIC_*", "CLAUDE_CONFIG_DIR", "OPENAI_*", "CODEX_HOME", "GEMINI_API_KEY", "GEMINI_CLI_*", "GOOGLE_*",
        ])
    }

    fn launch(&self, launch: &mut Launch<'_>) -> Result<Box<dyn Protocol>, BackendError> {
        // The agent is unknown, so it is pointed at the endpoint in each vendor's way.
        if launch.api_key_in("OPENAI_API_KEY") {
            if let Some(url) = launch.base_url() {
                launch.env("OPENAI_BASE_URL", format!("{url}/v1"));
            }
            claude::point_at_endpoint(launch);
            gemini::set_up(launch, json!({}), "")?;
        }
        Ok(Box::new(Client::new(launch, launch.spec().model.clone())?))
    }
}

#[derive(Default)]
pub(super) struct Client {
    cwd: PathBuf,
    resume: Option<Resume>,
    model: Option<String>,
    session: Option<acp::SessionId>,
    /// Until then, updates are a replay of the past.
    is_ready: bool,
    takes_images: bool,
    held: Option<UserMessage>,
    /// The id and method of the one request that is out.
    pending: (u64, &'static str),
    /// The latest output of each open call: its last update need not repeat it.
    outputs: HashMap<String, String>,
    cost_before_turn: f64,
    total_cost: Option<f64>,
}

impl Protocol for Client {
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
        let images = message.images.iter().map(|image| {
            acp::ContentBlock::Image(acp::ImageContent::new(&image.base64, &image.media_type))
        });
        let text = acp::ContentBlock::Text(acp::TextContent::new(not_a_command(&message.text)));
        let prompt = acp::PromptRequest::new(session, images.chain([text]).collect());
        self.request("session/prompt", prompt, out);
    }

    fn receive(&mut self, line: &Value, out: &mut Outbox) {
        match (line["method"].as_str(), line.get("id")) {
            (Some("session/update"), None) if self.is_ready => {
                // An update of a kind that is newer than the schema is passed on as `Other`.
                if let Ok(notice) = acp::SessionNotification::deserialize(&line["params"]) {
                    self.update(notice.update, out);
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
            (None, Some(id)) if *id == self.pending.0 => {
                let method = std::mem::take(&mut self.pending.1);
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
        let option = ticket[if *approval == Approval::Allow { "allow" } else { "deny" }].owned();
        let outcome = option.map_or(acp::RequestPermissionOutcome::Cancelled, |option| {
            acp::RequestPermissionOutcome::Selected(acp::SelectedPermissionOutcome::new(option))
        });
        let result = acp::RequestPermissionResponse::new(outcome);
        out.send(json!({"jsonrpc": "2.0", "id": ticket["id"], "result": result}));
        if let Approval::Deny { reason } = approval {
            // Not every agent says what became of a call that was refused.
            out.report(Report::Finished(ticket["call"].text().into(), ToolOutput::denied(reason)));
        }
    }

    fn interrupt(&mut self, out: &mut Outbox) {
        if let Some(session) = self.session.clone() {
            let params = acp::CancelNotification::new(session);
            out.send(json!({"jsonrpc": "2.0", "method": "session/cancel", "params": params}));
        }
    }
}

impl Client {
    pub(super) fn new(launch: &Launch<'_>, model: Option<String>) -> Result<Self, BackendError> {
        let cwd = std::path::absolute(&launch.spec().cwd).ok().filter(|cwd| cwd.to_str().is_some());
        let cwd =
            cwd.ok_or(BackendError::Invalid("ACP needs a folder whose path is UTF-8".into()))?;
        let resume = launch.resume().cloned();
        let cost_before_turn =
            resume.as_ref().and_then(|it| it.state["total_cost_usd"].as_f64()).unwrap_or_default();
        Ok(Self { cwd, resume, model, cost_before_turn, ..Self::default() })
    }

    fn request(&mut self, method: &'static str, params: impl Serialize, out: &mut Outbox) {
        self.pending = (self.pending.0 + 1, method);
        out.send(
            json!({"jsonrpc": "2.0", "id": self.pending.0, "method": method, "params": params}),
        );
    }

    fn response(
        &mut self,
        method: &str,
        result: &Value,
        out: &mut Outbox,
    ) -> serde_json::Result<()> {
        match method {
            "initialize" => {
                let agent = acp::InitializeResponse::deserialize(result)?;
                if agent.protocol_version != ProtocolVersion::V1 {
                    return Err(serde::de::Error::custom("it does not speak version 1"));
                }
                self.open_session(&agent.agent_capabilities, out);
            }
            "session/new" | "session/fork" | "session/load" => {
                let session = match &self.resume {
                    Some(resume) if !resume.fork => resume.transcript.clone().into(),
                    _ => acp::SessionId::deserialize(&result["sessionId"])?,
                };
                self.session = Some(session.clone());
                let mut options = result["configOptions"].items().iter();
                let option = options.find(|option| option["category"] == "model");
                match (&self.model, option) {
                    (Some(model), Some(option)) => {
                        let params =
                            json!({"sessionId": session, "configId": option["id"], "value": model});
                        self.request("session/set_config_option", params, out);
                    }
                    (Some(model), None) => {
                        let params = json!({"sessionId": session, "modelId": model});
                        self.request("session/set_model", params, out);
                    }
                    (None, _) => {
                        let current = option.map(|option| &option["currentValue"]);
                        self.model = current.unwrap_or(&result["models"]["currentModelId"]).owned();
                        self.ready(out);
                    }
                }
            }
            "session/set_config_option" | "session/set_model" => self.ready(out),
            "session/prompt" => self.conclude(acp::PromptResponse::deserialize(result)?, out),
            _ => {}
        }
        Ok(())
    }

    fn open_session(&mut self, agent: &acp::AgentCapabilities, out: &mut Outbox) {
        self.takes_images = agent.prompt_capabilities.image;
        let cwd = self.cwd.clone();
        match self.resume.clone() {
            None => self.request("session/new", acp::NewSessionRequest::new(cwd), out),
            Some(Resume { transcript, fork: false, .. }) if agent.load_session => {
                self.request("session/load", acp::LoadSessionRequest::new(transcript, cwd), out);
            }
            Some(Resume { transcript, fork: true, .. })
                if agent.session_capabilities.fork.is_some() =>
            {
                self.request("session/fork", acp::ForkSessionRequest::new(transcript, cwd), out);
            }
            Some(_) => out.report(Report::TranscriptMissing),
        }
    }

    fn ready(&mut self, out: &mut Outbox) {
        self.is_ready = true;
        let transcript = self.session.as_ref().map(ToString::to_string);
        out.report(Report::Ready { transcript, model: self.model.clone() });
        if let Some(message) = self.held.take() {
            self.prompt(&message, out);
        }
    }

    fn update(&mut self, update: acp::SessionUpdate, out: &mut Outbox) {
        match update {
            acp::SessionUpdate::AgentMessageChunk(chunk) => {
                out.report(Report::Delta(text_in(&chunk.content).into()));
            }
            acp::SessionUpdate::AgentThoughtChunk(chunk) => {
                out.report(Report::Reasoning(text_in(&chunk.content).into()));
            }
            acp::SessionUpdate::ToolCall(call) => {
                let call = acp::ToolCallUpdate::from(call);
                self.announce(&call, out);
                self.progress(call, out);
            }
            acp::SessionUpdate::ToolCallUpdate(call) => self.progress(call, out),
            acp::SessionUpdate::UsageUpdate(usage) => {
                let dollars = usage.cost.filter(|cost| cost.currency == "USD");
                self.total_cost = dollars.map(|cost| cost.amount).or(self.total_cost);
            }
            _ => {}
        }
    }

    fn announce(&mut self, call: &acp::ToolCallUpdate, out: &mut Outbox) {
        use acp::ToolKind::*;
        let (id, fields) = (call.tool_call_id.to_string(), &call.fields);
        let kind = fields.kind.unwrap_or_default();
        let effect = match kind {
            Read | Search | Think => Effect::Read,
            Edit | Delete | Move => Effect::Edit,
            Execute => Effect::Execute,
            _ => Effect::Unknown,
        };
        let name = fields.name.clone().unwrap_or_else(|| json!(kind).text().to_owned());
        // Whoever approves the call needs to see something of it.
        let described = || json!({"title": fields.title, "content": fields.content});
        let arguments = fields.raw_input.clone().unwrap_or_else(described);
        self.outputs.entry(id.clone()).or_default();
        out.report(Report::Call(ToolCall::new(id, name, arguments), effect));
    }

    fn progress(&mut self, call: acp::ToolCallUpdate, out: &mut Outbox) {
        let id = call.tool_call_id.to_string();
        let Some(output) = self.outputs.get_mut(&id) else { return };
        if let Some(content) = &call.fields.content {
            let texts = content.iter().filter_map(|part| match part {
                acp::ToolCallContent::Content(part) => Some(text_in(&part.content)),
                _ => None,
            });
            *output = texts.collect::<Vec<_>>().join("\n");
        }
        let output = match call.fields.status {
            Some(acp::ToolCallStatus::InProgress) => return out.report(Report::Started(id.into())),
            Some(acp::ToolCallStatus::Completed) => ToolOutput::ok(&*output),
            Some(acp::ToolCallStatus::Failed) => ToolOutput::error(&*output),
            _ => return,
        };
        self.outputs.remove(&id);
        out.report(Report::Finished(id.into(), output));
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
        self.announce(&request.tool_call, out);
        out.report(Report::Permission { call: call.into(), ticket });
    }

    fn conclude(&mut self, response: acp::PromptResponse, out: &mut Outbox) {
        self.outputs.clear();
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
        let mut result = match response.stop_reason {
            acp::StopReason::EndTurn => TurnResult::answer(""),
            reason => {
                TurnResult::error(format!("the agent stopped early: {}", json!(reason).text()))
            }
        };
        if let Some(total) = self.total_cost {
            let before = std::mem::replace(&mut self.cost_before_turn, total);
            result.cost_usd = Some(if total < before { total } else { total - before });
            result.provider_state = Some(json!({"total_cost_usd": total}));
        }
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
