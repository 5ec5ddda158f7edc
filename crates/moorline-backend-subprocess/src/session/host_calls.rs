//! Takes an agent's calls to the host's tools through the same steps as its own, and then runs them.

use std::{sync::Arc, time::Duration};

use futures_util::{
    FutureExt, StreamExt,
    future::{AbortHandle, Abortable, BoxFuture},
    stream::FuturesUnordered,
};
use moorline_backend::{Approval, CallId, SessionTools, ToolCall, ToolEffect, ToolOutput};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep_until};

use super::driver::Driver;
use crate::{
    dialect::{Effect, Report},
    sequencer::DriverAction,
    tool_server::{
        ConnectionId,
        messages::{self, ClientRequest},
    },
};

/// The key of such a call's ticket, under which its id stands.
const TICKET: &str = "moorline/host-call";
const MAX_OPEN_CALLS: usize = 256;
/// An MCP client gives up on a call that shows no progress, often after a minute. A person takes longer.
const PROGRESS_EVERY: Duration = Duration::from_secs(15);

pub(super) struct HostCalls {
    pub(super) tools: Arc<SessionTools>,
    open: Vec<HostCall>,
    running: FuturesUnordered<Abortable<BoxFuture<'static, (CallId, ToolOutput)>>>,
    /// Held alone by a call with effects and together by the others, so that they run in the order that they came.
    run_order: Arc<tokio::sync::RwLock<()>>,
    next_progress: Instant,
}

struct HostCall {
    /// As it was reported. The transcript may know it by the id of a parked call that it repeats.
    id: CallId,
    connection: ConnectionId,
    request: Value,
    progress: Option<(Value, u64)>,
    has_effects: bool,
    /// As it is to run.
    call: ToolCall,
    work: Option<AbortHandle>,
}

pub(super) enum HostCallEvent {
    Finished(CallId, ToolOutput),
    ProgressIsDue,
}

impl HostCalls {
    pub(super) fn new(tools: SessionTools) -> Self {
        Self {
            tools: tools.into(),
            open: Vec::new(),
            running: FuturesUnordered::new(),
            run_order: Arc::default(),
            next_progress: Instant::now(),
        }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.open.is_empty()
    }

    /// Stops the calls of a turn that is over.
    pub(super) fn stop(&mut self) {
        self.open.clear();
        self.running.clear();
    }

    /// The calls run only while this is polled. Cancel-safe.
    pub(super) async fn next(&mut self) -> HostCallEvent {
        if self.is_idle() && self.running.is_empty() {
            return std::future::pending().await;
        }
        tokio::select! {
            Some(finished) = self.running.next() => match finished {
                Ok((id, output)) => HostCallEvent::Finished(id, output),
                // It was withdrawn, and has been dropped only now.
                Err(_) => HostCallEvent::ProgressIsDue,
            },
            () = sleep_until(self.next_progress) => HostCallEvent::ProgressIsDue,
        }
    }

    fn with_ticket(&mut self, ticket: &Value) -> Option<&mut HostCall> {
        self.open.iter_mut().find(|open| ticket[TICKET] == open.id.as_str())
    }
}

pub(super) fn is_host_ticket(ticket: &Value) -> bool {
    ticket.get(TICKET).is_some()
}

impl Driver {
    /// Takes a message of the agent's MCP client, or the end of its connection.
    pub(super) fn on_client_message(&mut self, connection: ConnectionId, message: Option<Value>) {
        let Some(message) = message else {
            return self.withdraw(|open| open.connection == connection);
        };
        match messages::read(&message, &self.host.tools) {
            ClientRequest::Nothing => {}
            ClientRequest::Reply(reply) => self.tell_client(connection, reply),
            ClientRequest::Cancel { request } => {
                self.withdraw(|open| open.connection == connection && open.request == request)
            }
            ClientRequest::Call { request, name, arguments, progress_token } => {
                // Agents do not say which of their calls this is, so it gets an id of its own.
                let id = format!("host_{:016x}", fastrand::u64(..));
                let mut call = ToolCall::new(id, name, arguments);
                call.action = self.host.tools.action(&call);
                match self.effect_of(&call) {
                    Ok(effect) => self.open_host_call(HostCall {
                        id: call.id.clone(),
                        connection,
                        request,
                        progress: progress_token.map(|token| (token, 0)),
                        has_effects: effect != ToolEffect::ReadOnly,
                        call,
                        work: None,
                    }),
                    Err(why) => self.tell_client(
                        connection,
                        messages::result(&request, &ToolOutput::error(why)),
                    ),
                }
            }
        }
    }

    fn effect_of(&self, call: &ToolCall) -> Result<ToolEffect, &'static str> {
        let offered = self.host.tools.definitions();
        match offered.iter().find(|tool| tool.name == call.name) {
            None => Err("There is no such tool."),
            Some(_) if !call.arguments.is_object() => Err("The arguments must be an object."),
            Some(_) if self.host.open.len() == MAX_OPEN_CALLS => Err("Too many calls are open."),
            Some(tool) => Ok(tool.effect),
        }
    }

    fn open_host_call(&mut self, open: HostCall) {
        let effect = if open.has_effects { Effect::Unknown } else { Effect::Read };
        self.outbox.reports.extend([
            Report::now(),
            Report::Call(open.call.clone(), effect),
            Report::Permission { call: open.id.clone(), ticket: json!({TICKET: open.id}) },
        ]);
        if self.host.is_idle() {
            self.host.next_progress = Instant::now() + PROGRESS_EVERY;
        }
        self.host.open.push(open);
    }

    pub(super) async fn judge_host_call(
        &mut self,
        mut call: ToolCall,
        ticket: Value,
    ) -> Option<DriverAction> {
        let judged = self.control.unless_aborted(self.host.tools.judge(&mut call)).await?;
        let open = self.host.with_ticket(&ticket)?;
        match judged {
            Ok(verdict) => {
                open.call = call.clone();
                self.sequencer.rule(call, verdict, ticket)
            }
            Err(refusal) => {
                let id = open.id.clone();
                self.finish_host_call(&id, refusal);
                None
            }
        }
    }

    /// A call that is allowed begins only at the next wait, by when its start has been read.
    pub(super) fn settle_host_call(&mut self, ticket: &Value, approval: &Approval) {
        let (tools, run_order) = (Arc::clone(&self.host.tools), Arc::clone(&self.host.run_order));
        let Some(open) = self.host.with_ticket(ticket) else { return };
        let (id, call, has_effects) = (open.id.clone(), open.call.clone(), open.has_effects);
        let output = match approval {
            _ if call.action.is_question() => ToolOutput::of_answer(approval),
            Approval::Allow => {
                let (handle, registration) = AbortHandle::new_pair();
                open.work = Some(handle);
                let work = async move {
                    let _lock = match has_effects {
                        true => (Some(run_order.write().await), None),
                        false => (None, Some(run_order.read().await)),
                    };
                    (id, tools.run(&call).await)
                };
                return self.host.running.push(Abortable::new(work.boxed(), registration));
            }
            Approval::Deny { reason } if !reason.trim().is_empty() => ToolOutput::denied(reason),
            _ => ToolOutput::denied("The user denied this call."),
        };
        self.finish_host_call(&id, output);
    }

    pub(super) fn on_host_event(&mut self, host_event: HostCallEvent) {
        match host_event {
            HostCallEvent::Finished(id, output) => self.finish_host_call(&id, output),
            HostCallEvent::ProgressIsDue => {
                self.host.next_progress = Instant::now() + PROGRESS_EVERY;
                for HostCall { connection, progress, .. } in &mut self.host.open {
                    if let Some((token, count)) = progress {
                        *count += 1;
                        let message = messages::progress(token, *count);
                        self.outbox.tool_replies.push((*connection, message));
                    }
                }
            }
        }
    }

    fn finish_host_call(&mut self, id: &CallId, output: ToolOutput) {
        let Some(open) = self.host.open.extract_if(.., |open| open.id == *id).next() else {
            return;
        };
        self.tell_client(open.connection, messages::result(&open.request, &output));
        self.close_host_call(id, output);
    }

    /// Ends the calls whose results the agent no longer waits for.
    fn withdraw(&mut self, is_given_up: impl FnMut(&mut HostCall) -> bool) {
        for open in self.host.open.extract_if(.., is_given_up).collect::<Vec<_>>() {
            let output = match open.work {
                Some(work) => {
                    work.abort();
                    ToolOutput::interrupted()
                }
                None => ToolOutput::denied("The agent stopped waiting for the user's answer."),
            };
            self.close_host_call(&open.id, output);
        }
    }

    fn close_host_call(&mut self, id: &CallId, output: ToolOutput) {
        if let Some(call) = self.sequencer.finish_now(id, output) {
            self.control.shared.lock().asked.remove(&call);
        }
    }

    /// It is sent at the next wait, so a model hears of a result only once that has been read.
    fn tell_client(&mut self, connection: ConnectionId, message: Value) {
        self.outbox.tool_replies.push((connection, message));
    }
}
