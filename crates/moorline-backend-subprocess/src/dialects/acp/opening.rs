//! The steps from an agent's first reply to a session that takes prompts.

use agent_client_protocol_schema::{ProtocolVersion, v1 as acp};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    AcpClient,
    asking::{CLAUDE_AGENT, OPENCODE},
    denials::DenialRoute,
};
use crate::{
    dialect::{Outbox, Protocol, Report, Resume},
    dialects::Fields,
};

impl AcpClient {
    /// Takes the reply to the request that is out.
    pub(super) fn response(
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
                let name = result["agentInfo"]["name"].text();
                self.route = DenialRoute::to(name, result["agentInfo"]["version"].text());
                self.is_opencode = name == OPENCODE;
                self.requests.rejection_drops_all = self.is_opencode;
                self.numbers_replies = name == CLAUDE_AGENT;
                match self.endpoint_check.check(name).and_then(|()| self.asking.note_agent(name)) {
                    Ok(()) => self.open_session(&agent.agent_capabilities, out),
                    Err(refusal) => out.report(Report::Broken(refusal)),
                }
            }
            "session/fork" if let Some(original) = self.session_reuse.original() => {
                let replay = acp::LoadSessionRequest::new(original.to_owned(), self.cwd.clone());
                self.session_reuse.await_replay(result);
                self.request("session/load", replay, out);
            }
            "session/load" if let Some(fork) = self.session_reuse.fork.take() => {
                match self.session_reuse.end_replay(out) {
                    true => self.enter_session(&fork, out)?,
                    false => out.report(Report::TranscriptMissing),
                }
            }
            "session/new" | "session/fork" | "session/load" => self.enter_session(result, out)?,
            "session/set_config_option" | "session/set_model" | "session/set_mode" => {
                self.ready(out)
            }
            "session/prompt" => self.conclude(acp::PromptResponse::deserialize(result)?, out),
            _ => {}
        }
        Ok(())
    }

    fn open_session(&mut self, agent: &acp::AgentCapabilities, out: &mut Outbox) {
        self.takes_images = agent.prompt_capabilities.image;
        self.session_reuse.note_agent(agent);
        let cwd = self.cwd.clone();
        match self.resume.clone() {
            None => self.request("session/new", acp::NewSessionRequest::new(cwd), out),
            // opencode would go on working in the folder that the session began in.
            Some(Resume { state, .. })
                if state["folder"].as_str().is_some_and(|it| cwd.as_os_str() != it) =>
            {
                out.report(Report::TranscriptMissing);
            }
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

    /// `opened` is the reply that opened it.
    fn enter_session(&mut self, opened: &Value, out: &mut Outbox) -> serde_json::Result<()> {
        let session = match &self.resume {
            Some(resume) if !resume.fork => resume.transcript.clone().into(),
            _ => acp::SessionId::deserialize(&opened["sessionId"])?,
        };
        (self.session, self.mode) = (Some(session.clone()), self.asking.mode(opened));
        let mut options = opened["configOptions"].items().iter();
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
                self.model = current.unwrap_or(&opened["models"]["currentModelId"]).owned();
                self.ready(out);
            }
        }
        Ok(())
    }

    fn ready(&mut self, out: &mut Outbox) {
        if let Some(mode) = self.mode.take() {
            return self.request(
                "session/set_mode",
                json!({"sessionId": self.session, "modeId": mode}),
                out,
            );
        }
        self.is_ready = true;
        let transcript = self.session.as_ref().map(ToString::to_string);
        out.report(Report::Ready { transcript, model: self.model.clone() });
        if let Some(message) = self.held.take() {
            self.prompt(&message, out);
        }
    }
}
