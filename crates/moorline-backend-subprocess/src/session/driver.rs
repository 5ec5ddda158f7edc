//! Runs one agent for one session.

use std::{future::poll_fn, mem, sync::Arc, task::Poll, time::Duration};

use moorline_backend::{
    Approval, BackendError, EventKind, ExitStatus, SessionMode, SessionSpec, SessionTools, Trouble,
    TurnResult, UserMessage,
};
use moorline_gateway::{Gateway, Pass, Traffic};
use serde_json::Value;
use tokio::time::timeout;
use tracing::debug;

use super::{
    agent::{AgentProcess, Stop},
    control::{Control, Delivery},
    host_calls::{HostCalls, is_host_ticket},
    pipes::PipeEvent,
};
use crate::{
    SubprocessBackend,
    dialect::{Outbox, Report, Resume, Reuse},
    policy::Policy,
    resume, schema,
    sequencer::{DriverAction, Sequencer, Turn},
};

const STDERR_QUOTE_BYTES: usize = 2_000;
const JOBS_LOST: &str =
    "the agent had to be started again, so the background jobs of earlier prompts no longer run";
const TOOLS_IGNORED: &str = "the agent never started the MCP server that it was given, so it had no added tools and could ask no questions";

pub(super) struct Driver {
    pub(super) backend: SubprocessBackend,
    pub(super) spec: SessionSpec,
    pub(super) control: Arc<Control>,
    pub(super) sequencer: Sequencer,
    pub(super) outbox: Outbox,
    pub(super) host: HostCalls,
    /// `None` only if the history already holds the answer.
    pub(super) agent: Option<AgentProcess>,
    /// For the requests that the gateway holds.
    passes: Vec<Pass>,
    resume: Option<Resume>,
    /// The running turn's latest message; `None` for a turn that was cut off.
    message: Option<UserMessage>,
}

impl Driver {
    pub(super) async fn start(
        backend: SubprocessBackend,
        spec: SessionSpec,
        control: Arc<Control>,
    ) -> Result<Self, BackendError> {
        let name = backend.dialect.name();
        let mut sequencer = Sequencer::new(name, &spec, Policy::of(&backend, &spec))?;
        sequencer.pricing.list = backend.prices.clone();
        let may_keep = backend.pool.is_some() && spec.mode == SessionMode::SingleShot;
        sequencer.kept_as = may_keep.then(|| format!("{:016x}", fastrand::u64(..)));
        sequencer.keeps_jobs =
            may_keep && backend.pool.as_ref().is_some_and(|pool| pool.keeps_jobs);
        let answer_tool = backend.dialect.answer_tool().filter(|_| spec.output_schema.is_some());
        let is_answered = resume::cut_off_turn(&spec)
            .is_some_and(|turn| sequencer.resume_turn(turn, answer_tool));
        if let Some(prompt) = &spec.prompt {
            sequencer.open_turn(prompt.clone());
        }
        control
            .shared
            .lock()
            .asked
            .extend(sequencer.turn.iter().flat_map(Turn::unanswered).cloned());
        let (resume, message) = (Resume::find(name, &spec), spec.prompt.clone());
        let (outbox, tools) = (Outbox::default(), SessionTools::of(&spec)?);
        let has_own = backend.dialect.has_question_tool();
        let host = HostCalls::new(if has_own { tools.without_ask_user() } else { tools });
        let mut driver = Self {
            backend,
            spec,
            control,
            sequencer,
            outbox,
            host,
            agent: None,
            passes: Vec::new(),
            resume,
            message,
        };
        if is_answered {
            let own = driver.resume.as_ref().filter(|resume| !resume.fork);
            let transcript = own.map(|resume| resume.transcript.clone());
            driver.outbox.report(Report::Ready { transcript, model: None });
            driver.outbox.report(Report::Done(TurnResult::answer("")));
        } else {
            driver.launch().await?;
        }
        Ok(driver)
    }

    pub(super) async fn run(mut self) -> Result<ExitStatus, BackendError> {
        let ended = self.run_turns().await;
        let is_aborted = self.control.is_aborted();
        self.host.stop();
        self.keep_or_stop_agent(ended.is_ok() && !is_aborted).await;
        match ended {
            _ if is_aborted => Ok(ExitStatus::Aborted),
            Err(error) => Err(self.diagnose(error).await),
            Ok(()) if self.sequencer.last_turn_failed => Ok(ExitStatus::Failed),
            Ok(()) => Ok(ExitStatus::Completed),
        }
    }

    async fn launch(&mut self) -> Result<(), BackendError> {
        self.outbox = Outbox::default();
        let kept = match &self.backend.pool {
            Some(pool) => pool.take(&self.backend, &self.spec, self.resume.as_ref()).await?,
            None => None,
        };
        let agent = match kept {
            Some(mut agent) => {
                let (transcript, model) = (agent.transcript.clone(), agent.model.clone());
                self.outbox.reports.extend([Report::now(), Report::Ready { transcript, model }]);
                self.sequencer.earlier_jobs.clone_from(&agent.jobs);
                self.outbox.reports.extend(agent.jobs.drain(..).map(Report::InBackground));
                agent
            }
            None => {
                let had_jobs =
                    self.resume.as_ref().is_some_and(|it| it.state[resume::LEFT_JOBS] == true);
                if let Some(turn) = &mut self.sequencer.turn
                    && had_jobs
                    && self.sequencer.keeps_jobs
                {
                    turn.notices.push(JOBS_LOST.into());
                }
                AgentProcess::start(
                    &self.backend,
                    &self.spec,
                    self.resume.as_ref(),
                    &mut self.outbox,
                )
                .await?
            }
        };
        self.sequencer.has_tool_server = agent.pipes.has_tool_server();
        if let Some(turn) = &mut self.sequencer.turn {
            turn.notices.retain(|notice| !agent.notices.contains(notice));
            turn.notices.extend(agent.notices.iter().cloned());
        }
        self.agent = Some(agent);
        self.prompt();
        Ok(())
    }

    /// Tells the agent of the open turn, with whatever it needs of the past.
    fn prompt(&mut self) {
        let (Some(agent), Some(turn)) = (&mut self.agent, &mut self.sequencer.turn) else {
            return;
        };
        let was_prompted = mem::replace(&mut agent.was_prompted, true);
        let knows_the_past = was_prompted || self.resume.is_some();
        let mut message = match &self.message {
            Some(message) if was_prompted => message.clone(),
            Some(message) if knows_the_past => resume::after_given_up_turn(&self.spec, message),
            None if knows_the_past => {
                resume::go_on(&self.spec, resume::cut_off_turn(&self.spec).unwrap_or_default())
            }
            next => {
                let (message, is_rebuilt) = resume::rebuild(&self.spec, next.as_ref());
                if is_rebuilt {
                    turn.notices.push(format!(
                        "{} has no transcript of its own to resume here, so the conversation was rebuilt from the journal",
                        self.backend.dialect.name()
                    ));
                }
                message
            }
        };
        if self.message.is_none() {
            let cut_off = resume::cut_off_turn(&self.spec).unwrap_or_default();
            message.text.push_str(&resume::about_calls(cut_off, &self.host.tools.definitions()));
        }
        if let Some(schema) = self.spec.output_schema.as_ref().filter(|_| !agent.schema_is_native) {
            message.text.push_str(&schema::instruction(schema));
        }
        agent.is_mid_turn = true;
        agent.protocol.prompt(&message, &mut self.outbox);
    }

    /// An agent that takes only one prompt is started again for another, on its transcript.
    async fn prompt_again(&mut self, state: Value) -> Result<(), BackendError> {
        let Some(mut agent) = self.agent.take_if(|it| it.protocol.reuse() == Reuse::Never) else {
            self.prompt();
            return Ok(());
        };
        let transcript = agent.transcript.take();
        self.resume = transcript.map(|transcript| Resume {
            transcript,
            fork: false,
            state,
            has_grown: false,
        });
        agent.is_mid_turn = false;
        agent.stop(Stop::AfterSaving).await;
        self.launch().await
    }

    /// Returns when a single-shot turn is over, or at an abort.
    async fn run_turns(&mut self) -> Result<(), BackendError> {
        let mut line = None;
        loop {
            let applied = self.apply_line(line.take()).await;
            self.hand_over().await;
            applied?;
            let is_over =
                self.spec.mode == SessionMode::SingleShot && self.sequencer.turn.is_none();
            if is_over || self.control.is_aborted() {
                return Ok(());
            }
            self.take_commands();
            if self.agent.is_none() && self.sequencer.turn.is_some() {
                self.launch().await?;
            }
            if self.sequencer.events.is_empty() && self.outbox.reports.is_empty() {
                line = self.listen().await?;
            }
        }
    }

    /// Waits until the events have been read and the session is polled again. Only then is anything sent, so an
    /// engine has recorded a call as started, or has aborted, before the agent hears that it may run.
    pub(super) async fn hand_over(&mut self) {
        poll_fn(|context| {
            let mut shared = self.control.shared.lock();
            shared.events.append(&mut self.sequencer.events);
            if shared.aborted {
                shared.events.clear();
            }
            if shared.events.is_empty() {
                return Poll::Ready(());
            }
            // The read that is polling returns with an event, unless an abort takes it first.
            context.waker().wake_by_ref();
            Poll::Pending
        })
        .await;
    }

    /// Passes a line of the agent's output to its protocol, and acts on all the reports that are waiting.
    async fn apply_line(&mut self, line: Option<Value>) -> Result<(), BackendError> {
        // A reply is counted before the agent can tell of it.
        while let Some(traffic) = self.gateway().and_then(Gateway::try_next) {
            self.on_traffic(traffic);
        }
        let earlier_events = self.sequencer.events.len();
        if let (Some(line @ Value::Object(_)), Some(agent)) = (&line, &mut self.agent) {
            self.outbox.report(Report::At(agent.pipes.written.clone()));
            agent.protocol.receive(line, &mut self.outbox);
        }
        while let Some(mut report) = self.outbox.reports.pop_front() {
            if let (Report::Ready { transcript, model }, Some(agent)) = (&report, &mut self.agent) {
                agent.transcript.clone_from(transcript);
                agent.model.clone_from(model);
            }
            if let (Report::Done(result), Some(agent)) = (&mut report, &self.agent)
                && agent.pipes.ignores_tool_server()
                && !result.is_error
            {
                result.notices.push(TOOLS_IGNORED.into());
            }
            let inferred =
                self.agent.as_mut().and_then(|agent| agent.pipes.inferred_before(&report));
            for report in inferred.into_iter().chain([report]) {
                if let Some(action) = self.sequencer.apply(report)? {
                    self.perform(action).await?;
                }
            }
        }
        let events = &mut self.sequencer.events;
        if line.is_some() && events.len() <= earlier_events && self.sequencer.is_ready {
            events.push_back(EventKind::Other.into());
        }
        let is_ours = |kind: &EventKind| {
            matches!(
                kind,
                EventKind::ReplyComplete(_)
                    | EventKind::UserMessage { steer: false, .. }
                    | EventKind::Requesting
                    | EventKind::Spent { .. }
            )
        };
        if let Some(event) = events.iter_mut().rfind(|event| !is_ours(&event.kind)) {
            event.raw = line;
        }
        Ok(())
    }

    async fn perform(&mut self, action: DriverAction) -> Result<(), BackendError> {
        let action = match action {
            DriverAction::Judge { call, ticket } if is_host_ticket(&ticket) => {
                self.judge_host_call(call, ticket).await
            }
            DriverAction::Judge { call, ticket } => self.judge(call, ticket).await,
            action => Some(action),
        };
        let (Some(agent), Some(action)) = (&mut self.agent, action) else { return Ok(()) };
        match action {
            DriverAction::Judge { .. } => {}
            DriverAction::Answer { ticket, approval } => self.answer(&ticket, &approval),
            DriverAction::Ask(call) => {
                self.control.shared.lock().asked.insert(call);
            }
            DriverAction::FollowUp { ran, ticket } => {
                let notes = match ran {
                    Some((call, output)) => self.follow_up(&call, &output).await,
                    None => Vec::new(),
                };
                if let Some(agent) = &mut self.agent {
                    agent.protocol.follow_up(&ticket, &notes.join("\n\n"), &mut self.outbox);
                }
            }
            DriverAction::Review(ended) => {
                self.control.shared.lock().asked.remove(&ended.call.id);
                self.review(ended).await?;
            }
            DriverAction::AwaitExit => agent.is_exiting = true,
            DriverAction::EndTurn { untaken } => {
                // The agent may be about to make a turn of a message that came too late.
                agent.is_mid_turn = !untaken.is_empty();
                self.host.stop();
                let mut shared = self.control.shared.lock();
                shared.asked.clear();
                for late in untaken.into_iter().rev() {
                    shared.messages.push_front((late, Delivery::OwnTurn));
                }
            }
            DriverAction::Remind { reminder, state } => {
                self.message = Some(reminder.message(&self.host.tools.definitions()));
                self.prompt_again(state).await?;
            }
            DriverAction::Relaunch => {
                debug!("the agent does not have its transcript");
                agent.pipes.stop(Duration::ZERO).await;
                if self.resume.take().is_none() {
                    return Err(self.agent_failure("asked for a transcript that it was not given"));
                }
                self.launch().await?;
            }
        }
        Ok(())
    }

    /// The gateway, during a turn. Between turns it is not read, so a request waits for the next turn and is counted
    /// there.
    fn gateway(&mut self) -> Option<&mut Gateway> {
        self.agent.as_mut()?.gateway.as_mut().filter(|_| self.sequencer.turn.is_some())
    }

    fn answer(&mut self, ticket: &Value, approval: &Approval) {
        match &mut self.agent {
            Some(_) if is_host_ticket(ticket) => self.settle_host_call(ticket, approval),
            Some(agent) => agent.protocol.answer(ticket, approval, &mut self.outbox),
            None => {}
        }
    }

    /// Acts on the messages and approvals that callers have given.
    fn take_commands(&mut self) {
        let control = Arc::clone(&self.control);
        let mut shared = control.shared.lock();
        if self.sequencer.turn.is_none() {
            let Some((message, _)) = shared.messages.pop_front() else { return };
            drop(shared);
            self.sequencer.open_turn(message.clone());
            self.message = Some(message);
            return self.prompt();
        }
        let Some(agent) = &mut self.agent else { return };
        // With a call open there is sure to be another step for the message to join.
        while self.sequencer.has_open_call()
            && let Some(turn) = &mut self.sequencer.turn
            && let Some(place) =
                shared.messages.iter().position(|(_, delivery)| *delivery == Delivery::Steer)
            && let Some((message, _)) = shared.messages.remove(place)
        {
            agent.protocol.steer(&message, &mut self.outbox);
            turn.steers.push_back(message);
        }
        let answers = mem::take(&mut shared.answers);
        drop(shared);
        for (call, approval) in answers {
            if let Some(DriverAction::Answer { ticket, approval }) =
                self.sequencer.answer(&call, approval)
            {
                self.answer(&ticket, &approval);
            }
        }
    }

    /// Sends what is due and waits for a line, or for a caller.
    async fn listen(&mut self) -> Result<Option<Value>, BackendError> {
        let Some(agent) = &mut self.agent else {
            self.control.changed.notified().await;
            return Ok(None);
        };
        agent.pipes.queue(&mut self.outbox);
        self.passes.drain(..).for_each(Pass::admit);
        let is_working = self.sequencer.turn.is_some()
            && self.host.is_idle()
            && self.control.shared.lock().asked.is_empty();
        let time_limit = match (agent.is_exiting, is_working) {
            (true, _) => self.backend.exit_timeout,
            (_, true) => self.backend.silence_timeout,
            _ => Duration::MAX,
        };
        let traffic = async {
            match agent.gateway.as_mut().filter(|_| self.sequencer.turn.is_some()) {
                Some(gateway) => gateway.next().await,
                None => std::future::pending().await,
            }
        };
        let event = tokio::select! {
            biased;
            () = self.control.changed.notified() => return Ok(None),
            traffic = traffic => {
                self.on_traffic(traffic);
                return Ok(None);
            }
            host_event = self.host.next() => {
                self.on_host_event(host_event);
                return Ok(None);
            }
            event = timeout(time_limit, agent.pipes.listen()) => event,
        };
        let grace =
            match event {
                Ok(PipeEvent::Line(line)) => return Ok(Some(line)),
                Ok(PipeEvent::Inferred(report)) => {
                    self.outbox.reports.extend([Report::now(), report]);
                    return Ok(None);
                }
                Ok(PipeEvent::Client(connection, message)) => {
                    self.on_client_message(connection, message);
                    return Ok(None);
                }
                Ok(PipeEvent::HookFailed(error)) => {
                    return Err(self
                        .agent_failure(&format!("ran a hook that could not be heard ({error})")));
                }
                Ok(PipeEvent::Overflow) => {
                    return Err(self.agent_failure("printed a line of over 64 MiB"));
                }
                Ok(PipeEvent::End) => self.backend.exit_timeout,
                Err(_) if agent.is_exiting => Duration::ZERO,
                Err(_) => {
                    return Err(self
                        .agent_failure(&format!("was silent for {time_limit:?} and was stopped")));
                }
            };
        let status = agent.pipes.stop(grace).await;
        let code = status.and_then(|status| status.code());
        agent.protocol.exited(code, &agent.pipes.stderr(), &mut self.outbox);
        let explains =
            |report: &Report| matches!(report, Report::Done(_) | Report::TranscriptMissing);
        if self.sequencer.turn.is_some() && self.outbox.reports.iter().any(explains) {
            return Ok(None);
        }
        let status = status.map_or("status unknown".into(), |status| status.to_string());
        Err(self.agent_failure(&format!("ended unexpectedly ({status})")))
    }

    /// Keeps the agent for a later turn, or stops it.
    async fn keep_or_stop_agent(&mut self, has_finished: bool) {
        let Some(mut agent) = self.agent.take() else { return };
        let is_idle = has_finished && !agent.is_mid_turn && !self.sequencer.has_left_calls;
        agent.jobs = mem::take(&mut self.sequencer.left_jobs);
        match (&self.backend.pool, self.sequencer.kept_as.take()) {
            (Some(pool), Some(name))
                if is_idle
                    && (agent.jobs.is_empty() || pool.keeps_jobs)
                    && !self.sequencer.last_turn_failed
                    && agent.protocol.reuse() != Reuse::Never =>
            {
                agent.pipes.queue(&mut self.outbox);
                pool.keep(name, self.spec.session_id.clone(), agent);
            }
            _ if has_finished => agent.stop(Stop::AfterSaving).await,
            _ => agent.stop(Stop::AtOnce).await,
        }
    }

    /// Takes what the gateway has to tell. A request goes on at the next wait, by when its event has been read.
    fn on_traffic(&mut self, traffic: Traffic) {
        match traffic {
            Traffic::Request(pass) => {
                let may_go_on = self.sequencer.note_request();
                self.passes.extend(may_go_on.then_some(pass));
            }
            Traffic::Spent(spent) => self.sequencer.note_spent(spent),
            Traffic::LimitedUntil(end) => self.sequencer.note_limit(end),
            _ => {}
        }
    }

    /// The error for an agent that has misbehaved, with the end of its stderr.
    fn agent_failure(&self, what: &str) -> BackendError {
        // The log leaves out its stderr, which may hold a key.
        tracing::warn!(agent = self.backend.dialect.name(), "the agent {what}");
        let stderr = self.agent.as_ref().map(|agent| agent.pipes.stderr()).unwrap_or_default();
        let stderr = stderr.trim();
        let tail =
            &stderr[stderr.ceil_char_boundary(stderr.len().saturating_sub(STDERR_QUOTE_BYTES))..];
        let separator = if tail.is_empty() { "" } else { ": " };
        let message = format!("{} {what}{separator}{tail}", self.backend.dialect.name());
        BackendError::unavailable(Trouble::Provider, message)
    }

    /// Adds to an error that the agent's version is too old, if it is, and masks the key. The version is asked for only
    /// here, so that a healthy session never pays for a second process.
    async fn diagnose(&mut self, error: BackendError) -> BackendError {
        let BackendError::Unavailable { trouble, mut message, .. } = error else { return error };
        if !self.sequencer.is_ready && self.backend.dialect.program().oldest.is_some() {
            let probe = tokio::select! {
                probe = self.backend.probe() => Some(probe),
                () = self.control.changed.notified() => None,
            };
            if let Some(problem) = probe.and_then(|probe| probe.problem) {
                message = format!("{message}\n{problem}");
            }
        }
        if let Some(key) = self.backend.api_key.as_ref().filter(|key| key.len() >= 8) {
            message = message.replace(key, moorline_backend::Secrets::MASK);
        }
        BackendError::unavailable(trouble, message)
    }
}
