//! A small editor.

use std::{
    collections::HashMap,
    io::{BufRead, BufReader, Write},
    process::{ChildStdin, Command},
    sync::mpsc::{self, Receiver, RecvTimeoutError},
    time::Duration,
};

use moorline_e2e::scene::{Json, Run, Running, Scene};
use serde_json::{Value, json};

use super::schema::{Checker, Side};
use crate::agents::Agent;

/// Only bounds a failure.
const PATIENCE: Duration = Duration::from_secs(60);

pub(super) struct Client {
    pub(super) process: Running,
    /// The parameters that open a session.
    pub(super) opening: Value,
    input: Option<ChildStdin>,
    /// It holds nothing, so the agent's output backs up while the test does not read.
    lines: Receiver<String>,
    checker: Checker,
    last_id: u64,
    responses: HashMap<u64, Value>,
    /// The agent's requests and notifications that the test has not taken.
    heard: Vec<Value>,
}

pub(super) fn command(agent: Agent, scene: &Scene, flags: &[&str]) -> Command {
    agent.chosen_for(scene.moorline(&["acp"]), scene, flags)
}

impl Client {
    /// On the http backend, with no optional capability.
    pub(super) fn start(scene: &Scene, flags: &[&str]) -> Self {
        Self::on(Agent::Http, scene, flags)
    }

    pub(super) fn on(agent: Agent, scene: &Scene, flags: &[&str]) -> Self {
        Self::connect(scene, command(agent, scene, flags)).initialized(json!({}))
    }

    pub(super) fn connect(scene: &Scene, mut command: Command) -> Self {
        let (mut process, output) = scene.start_piped(&mut command);
        let (sender, lines) = mpsc::sync_channel(0);
        std::thread::spawn(move || {
            BufReader::new(output).lines().try_for_each(|line| sender.send(line.unwrap()))
        });
        let opening = json!({"cwd": scene.workspace(), "mcpServers": []});
        let (checker, last_id, responses, heard) = Default::default();
        let input = Some(process.take_stdin());
        Self { process, opening, input, lines, checker, last_id, responses, heard }
    }

    pub(super) fn initialized(mut self, capabilities: Value) -> Self {
        let params = json!({"protocolVersion": 1, "clientCapabilities": capabilities});
        self.call("initialize", params).has(json!({"protocolVersion": 1}));
        self
    }

    /// Sends bytes that need not be a message, and gives the next response.
    pub(super) fn send_raw(&mut self, line: &[u8], id: Value) -> Value {
        self.checker.expect_response(Side::Client, &id, "wrong");
        self.input.as_mut().unwrap().write_all(&[line, b"\n"].concat()).unwrap();
        loop {
            let message = self.read().expect("the agent has gone");
            if message.get("method").is_none() {
                return message.has(json!({"id": id}))["error"].clone();
            }
        }
    }

    fn send(&mut self, mut message: Value) {
        message["jsonrpc"] = "2.0".into();
        self.checker.require(Side::Client, &message);
        self.input.as_mut().unwrap().write_all(format!("{message}\n").as_bytes()).unwrap();
    }

    pub(super) fn request(&mut self, method: &str, params: Value) -> u64 {
        self.last_id += 1;
        self.send(json!({"id": self.last_id, "method": method, "params": params}));
        self.last_id
    }

    pub(super) fn answer(&mut self, request: &Value, result: Value) {
        self.send(json!({"id": request["id"], "result": result}));
    }

    pub(super) fn refuse(&mut self, request: &Value) {
        self.send(
            json!({"id": request["id"], "error": {"code": -32601, "message": "no such thing"}}),
        );
    }

    pub(super) fn choose(&mut self, request: &Value, kind: &str) {
        let options = request["params"]["options"].as_array().unwrap();
        let option = &options.iter().find(|option| option["kind"] == kind).unwrap()["optionId"];
        self.answer(request, json!({"outcome": {"outcome": "selected", "optionId": option}}));
    }

    pub(super) fn cancel(&mut self, session: &str) {
        self.send(json!({"method": "session/cancel", "params": {"sessionId": session}}));
    }

    /// `None` at the end of the output.
    fn read(&mut self) -> Option<Value> {
        let line = match self.lines.recv_timeout(PATIENCE) {
            Err(RecvTimeoutError::Timeout) => panic!("silence after {:#?}", self.heard),
            line => line.ok()?,
        };
        let message: Value = serde_json::from_str(&line).unwrap();
        self.checker.require(Side::Agent, &message);
        match message["id"].as_u64().filter(|_| message.get("method").is_none()) {
            Some(id) => drop(self.responses.insert(id, message.clone())),
            None => self.heard.push(message.clone()),
        }
        Some(message)
    }

    fn response(&mut self, id: u64) -> Value {
        while !self.responses.contains_key(&id) {
            self.read().expect("the agent has gone");
        }
        self.responses.remove(&id).unwrap()
    }

    #[track_caller]
    pub(super) fn result(&mut self, id: u64) -> Value {
        let response = self.response(id);
        let Some(result) = response.get("result") else {
            panic!("{response} after {:#?}", self.heard)
        };
        result.clone()
    }

    /// Gives the message.
    #[track_caller]
    pub(super) fn error(&mut self, id: u64, code: i32) -> String {
        let response = self.response(id);
        assert_eq!(response["error"]["code"], code, "{response}");
        response["error"].text("message")
    }

    #[track_caller]
    pub(super) fn call(&mut self, method: &str, params: Value) -> Value {
        let id = self.request(method, params);
        self.result(id)
    }

    #[track_caller]
    pub(super) fn refused(&mut self, method: &str, params: Value, code: i32) -> String {
        let id = self.request(method, params);
        self.error(id, code)
    }

    /// Waits for the agent's next request or notification of this method.
    pub(super) fn next(&mut self, method: &str) -> Value {
        self.take(|message| message["method"] == method)
    }

    pub(super) fn take(&mut self, is_wanted: impl Fn(&Value) -> bool) -> Value {
        loop {
            match self.heard.iter().position(&is_wanted) {
                Some(place) => return self.heard.remove(place),
                None => drop(self.read().expect("the agent has gone")),
            }
        }
    }

    /// Gives the session's id.
    pub(super) fn open(&mut self) -> String {
        self.call("session/new", self.opening.clone()).text("sessionId")
    }

    pub(super) fn opening_of(&self, session: &str) -> Value {
        let mut params = self.opening.clone();
        params["sessionId"] = session.into();
        params
    }

    #[track_caller]
    pub(super) fn load(&mut self, session: &str) -> Updates {
        self.call("session/load", self.opening_of(session));
        self.updates(session)
    }

    pub(super) fn begin(&mut self, session: &str, text: &str) -> u64 {
        let prompt = json!([{"type": "text", "text": text}]);
        self.request("session/prompt", json!({"sessionId": session, "prompt": prompt}))
    }

    #[track_caller]
    pub(super) fn end(&mut self, session: &str, prompt: u64, reason: &str) -> Updates {
        self.result(prompt).has(json!({"stopReason": reason}));
        self.updates(session)
    }

    #[track_caller]
    pub(super) fn prompt(&mut self, session: &str, text: &str) -> Updates {
        let prompt = self.begin(session, text);
        self.end(session, prompt, "end_turn")
    }

    /// Takes those that have been read.
    pub(super) fn updates(&mut self, session: &str) -> Updates {
        let is_update = |it: &mut Value| {
            it["method"] == "session/update" && it["params"]["sessionId"] == session
        };
        Updates(
            self.heard.extract_if(.., is_update).map(|it| it["params"]["update"].clone()).collect(),
        )
    }

    /// Closes the agent's input. It must exit well and in silence, and leave no process.
    #[track_caller]
    pub(super) fn leave(mut self) {
        self.input = None;
        assert_eq!(self.finish().exited(0).stderr, "");
    }

    pub(super) fn finish(mut self) -> Run {
        while self.read().is_some() {}
        self.process.finish()
    }
}

#[derive(Debug)]
pub(super) struct Updates(pub(super) Vec<Value>);

impl Updates {
    pub(super) fn of(&self, kind: &str) -> Vec<&Value> {
        self.0.iter().filter(|update| update["sessionUpdate"] == kind).collect()
    }

    pub(super) fn text_of(&self, kind: &str) -> String {
        self.of(kind).iter().filter_map(|chunk| chunk["content"]["text"].as_str()).collect()
    }

    /// What the agent has said, without Moorline's own words.
    pub(super) fn said(&self) -> String {
        let chunks = self.of("agent_message_chunk").into_iter();
        chunks
            .filter(|it| it["messageId"].is_string())
            .map(|it| it["content"].text("text"))
            .collect()
    }

    #[track_caller]
    pub(super) fn mention(&self, words: &str) -> &Self {
        assert!(self.text_of("agent_message_chunk").contains(words), "no {words:?} in {self:#?}");
        self
    }

    /// Each call as an editor has it in the end.
    pub(super) fn calls(&self) -> Vec<Value> {
        let mut calls: Vec<Value> = Vec::new();
        for update in &self.0 {
            let known = calls.iter_mut().find(|call| call["toolCallId"] == update["toolCallId"]);
            match (update["sessionUpdate"].as_str().unwrap(), known) {
                ("tool_call", None) => calls.push(update.clone()),
                ("tool_call_update", Some(call)) => {
                    call.as_object_mut().unwrap().extend(update.as_object().unwrap().clone());
                }
                ("tool_call" | "tool_call_update", _) => panic!("out of order: {update}"),
                _ => {}
            }
        }
        calls
    }

    pub(super) fn outcomes(&self) -> Vec<String> {
        self.calls().iter().map(|call| call["rawOutput"].text("outcome")).collect()
    }
}

/// The texts of a call's content.
pub(super) fn shown(call: &Value) -> String {
    let content = call["content"].as_array().unwrap().iter();
    content.filter_map(|it| it["content"]["text"].as_str()).collect()
}
