//! One running agent, from its start to its stop. It may serve several sessions in turn.

use std::time::Duration;

use moorline_backend::{BackendError, CallId, SessionSpec};
use moorline_gateway::Gateway;
use tokio::time::timeout;
use tracing::debug;

use super::{
    pipes::{PipeEvent, Pipes},
    start_settings::StartSettings,
};
use crate::{
    SubprocessBackend,
    dialect::{Launch, Outbox, Protocol, Report, Resume},
    hook::Hook,
    launch::{blocking, cannot_write},
    tool_server::Listener,
};

/// How long the agent has to end its turn when asked in-band.
const INTERRUPT_GRACE: Duration = Duration::from_secs(1);
/// The same between turns, when nobody waits for it.
const OWN_TURN_GRACE: Duration = Duration::from_secs(5);

pub(super) struct AgentProcess {
    pub(super) pipes: Pipes,
    pub(super) protocol: Box<dyn Protocol>,
    pub(super) gateway: Option<Gateway>,
    pub(super) start_settings: StartSettings,
    /// The id of its own transcript, as it last told that.
    pub(super) transcript: Option<String>,
    pub(super) model: Option<String>,
    /// What the user should know of each of its turns.
    pub(super) notices: Vec<String>,
    /// Its background jobs, while it is kept between turns.
    pub(super) jobs: Vec<CallId>,
    pub(super) schema_is_native: bool,
    pub(super) was_prompted: bool,
    pub(super) is_exiting: bool,
    pub(super) is_mid_turn: bool,
    exit_timeout: Duration,
}

/// How long an agent is given to exit by itself, before it is signalled.
#[derive(Clone, Copy)]
pub(super) enum Stop {
    /// The exit timeout, in which it can save its transcript.
    AfterSaving,
    AtOnce,
}

impl AgentProcess {
    pub(super) async fn start(
        backend: &SubprocessBackend,
        spec: &SessionSpec,
        resume: Option<&Resume>,
        outbox: &mut Outbox,
    ) -> Result<Self, BackendError> {
        let inputs = (backend.clone(), spec.clone(), resume.cloned());
        // A dialect reads and writes files here.
        let prepare = move || {
            let (backend, spec, resume) = &inputs;
            (
                StartSettings::of(backend, spec),
                Launch::new(backend, spec, resume.as_ref()).prepare(),
            )
        };
        let (start_settings, prepared) = blocking(prepare).await?;
        let mut prepared = prepared?;
        let hook = prepared
            .hook_folder
            .map(|folder| Hook::open(folder.clone()).map_err(cannot_write(&folder)));
        let tools = prepared
            .tools_folder
            .map(|folder| Listener::open(folder.clone()).map_err(cannot_write(&folder)));
        let (hook, tools) = (hook.transpose()?, tools.transpose()?);
        let child = prepared.command.spawn().map_err(|error| backend.explain_spawn(error))?;
        let transcript = resume.map(|resume| &resume.transcript);
        debug!(agent = backend.dialect.name(), pid = child.id(), transcript, "started an agent");
        prepared.protocol.open(outbox);
        Ok(Self {
            pipes: Pipes::new(child, hook, tools, prepared.temp_files, prepared.log),
            protocol: prepared.protocol,
            gateway: prepared.gateway,
            start_settings,
            transcript: None,
            model: None,
            notices: prepared.notices,
            jobs: Vec::new(),
            schema_is_native: prepared.schema_is_native,
            was_prompted: false,
            is_exiting: false,
            is_mid_turn: false,
            exit_timeout: backend.exit_timeout,
        })
    }

    /// Reads what an agent says between turns, and returns if it ends or sets to work by itself. Cancel-safe.
    pub(super) async fn until_active_or_ended(&mut self) {
        use Report::{Broken, Call, Delta, Done, Permission, Text};
        let had_jobs = !self.jobs.is_empty();
        loop {
            let mut outbox = Outbox::default();
            match self.pipes.listen().await {
                PipeEvent::Line(line) if line.is_object() => {
                    self.protocol.receive(&line, &mut outbox)
                }
                PipeEvent::Line(_) => {}
                PipeEvent::Inferred(report) => outbox.report(report),
                _ => return,
            }
            let mut begins_turn = false;
            for report in &outbox.reports {
                match report {
                    Report::BackgroundOver(job) => self.jobs.retain(|running| running != job),
                    // Codex tells of a job's end with its call.
                    Call(..) if had_jobs => {}
                    // Claude Code begins a turn of its own when a job has ended.
                    Report::Ready { .. } => begins_turn = true,
                    Broken(_) | Call(..) | Delta(_) | Done(_) | Permission { .. } | Text(_) => {
                        return;
                    }
                    _ => {}
                }
            }
            self.pipes.queue(&mut outbox);
            if begins_turn && !(had_jobs && self.break_off_turn().await) {
                return;
            }
        }
    }

    /// Ends a turn that nobody asked for, and says whether the agent is idle again. If this is cancelled, the agent
    /// stays marked as mid-turn.
    async fn break_off_turn(&mut self) -> bool {
        let mut outbox = Outbox::default();
        self.is_mid_turn = true;
        self.protocol.interrupt(&mut outbox);
        self.pipes.queue(&mut outbox);
        self.is_mid_turn = timeout(OWN_TURN_GRACE, self.turn_ends()).await != Ok(true);
        // Its request was held, and is refused by dropping it.
        while self.gateway.as_mut().and_then(Gateway::try_next).is_some() {}
        debug!(is_idle = !self.is_mid_turn, "broke off a turn that a kept agent began by itself");
        !self.is_mid_turn
    }

    /// Asks the agent to stop through its protocol, then signals it, and then kills its process tree.
    pub(super) async fn stop(mut self, how: Stop) {
        // Not the session's outbox: whatever was still to be sent may be a permission.
        let mut outbox = Outbox::default();
        match self.is_mid_turn {
            true => self.protocol.interrupt(&mut outbox),
            false => self.protocol.close(&mut outbox),
        }
        let awaits_turn_end = self.is_mid_turn && !outbox.input.is_empty();
        self.pipes.queue(&mut outbox);
        if awaits_turn_end && timeout(INTERRUPT_GRACE, self.turn_ends()).await.is_err() {
            debug!("the agent did not end its turn when asked");
        }
        // An agent that waits for a request of its own would not exit.
        self.gateway = None;
        let grace = match how {
            Stop::AfterSaving => self.exit_timeout,
            Stop::AtOnce => Duration::ZERO,
        };
        self.pipes.stop(grace).await;
    }

    /// Waits until the agent ends its turn. False if it exits instead.
    async fn turn_ends(&mut self) -> bool {
        loop {
            let mut outbox = Outbox::default();
            match self.pipes.listen().await {
                PipeEvent::Line(line) => self.protocol.receive(&line, &mut outbox),
                PipeEvent::Inferred(report) => outbox.report(report),
                PipeEvent::Client(..) => continue,
                _ => return false,
            }
            for report in outbox.reports {
                match report {
                    Report::BackgroundOver(job) => self.jobs.retain(|running| *running != job),
                    Report::Done(_) => return true,
                    _ => {}
                }
            }
        }
    }
}
