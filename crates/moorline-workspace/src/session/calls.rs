//! Runs a session's tool calls: first the guards, then the tool, then the hooks that follow it.

use std::{
    collections::{BTreeMap, VecDeque},
    path::Path,
    sync::Arc,
};

use moorline_backend::{
    Action, Admission, BoundaryError, CallId, Capability, Guard, Ruling, ToolCall, ToolDefinition,
    ToolEffect, ToolOutput, ToolProvider, Verdict, async_trait,
};
use moorline_hooks::HookEvent;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, Span, debug, info_span};

use super::{
    Session,
    agent_guard::AgentGuard,
    guard::{GuardOutcome, SessionGuard},
};
use crate::{
    CallOutcome, Denial, WorkspaceEventKind,
    blocking::blocking,
    checkpointer::{CallKind, RunningCall},
    error::Optional,
    terminal::{LongText, command_words},
    tools::{Selection, ToolError, Toolset},
};

/// How many calls may have passed the guards and not yet run. An older one is judged again when it runs.
const MAX_ADMITTED: usize = 256;
/// How many remarks on doubtful relative paths one result gets.
const MAX_DOUBTS: usize = 3;
/// Of a command's words, how many are taken for paths.
const MAX_WORDS: usize = 32;
/// Above what the built-in tools allow themselves, so this cuts only MCP results and the like.
const MAX_OUTPUT: usize = 160 * 1024;

#[derive(Default)]
pub(super) struct Calls {
    running: BTreeMap<u64, (CallId, CancellationToken)>,
    next: u64,
    admitted: VecDeque<Admitted>,
    /// What hooks said for the model before an agent's own calls. It goes with the next result.
    pub(super) waiting_notes: Vec<String>,
}

/// A call that has passed the guards, with what the hooks added.
struct Admitted {
    asked: ToolCall,
    is_rewritten: bool,
    /// With its arguments put in order, and any that a hook has changed.
    call: ToolCall,
    context: Vec<String>,
    /// The guards ran in it, and so will the tool.
    span: Span,
}

impl Calls {
    pub(super) fn running(&self) -> usize {
        self.running.len()
    }

    pub(super) fn cancel(&self, wanted: impl Fn(&CallId) -> bool) -> usize {
        let mut count = 0;
        for (_, token) in self.running.values().filter(|(id, _)| wanted(id)) {
            token.cancel();
            count += 1;
        }
        count
    }

    pub(super) fn end_turn(&mut self) {
        self.cancel(|_| true);
        self.admitted.clear();
    }

    fn take_admitted(&mut self, call: &ToolCall) -> Option<Admitted> {
        let is_it = |it: &Admitted| it.asked == *call || (it.is_rewritten && it.call == *call);
        self.admitted.remove(self.admitted.iter().position(is_it)?)
    }
}

#[async_trait]
impl ToolProvider for Session {
    fn tools(&self) -> Arc<[ToolDefinition]> {
        self.state.toolset.lock().definitions()
    }

    fn capability_for(&self, tool: &ToolDefinition) -> Capability {
        self.state.toolset.lock().capability_for(tool)
    }

    fn works_in(&self) -> Option<&Path> {
        match &*self.state.settings.tools {
            Selection::Own(tools) => tools.works_in(),
            _ => Some(self.folder()),
        }
    }

    fn guard_for_agent(&self) -> Option<Arc<dyn Guard>> {
        if matches!(*self.state.settings.tools, Selection::Own(_)) {
            return None;
        }
        self.state.turns.lock().guards_agent = true;
        Some(Arc::new(AgentGuard::new(self.clone())))
    }

    fn before_reply(&self) {
        self.state.carryover.begin_reply();
    }

    fn after_compaction(&self) {
        self.state.instructions.forget_results();
    }

    fn action(&self, call: &ToolCall) -> Action {
        self.state.toolset().action(call).within(self.folder())
    }

    fn runs_side_by_side(&self, call: &ToolCall) -> bool {
        let host = self.state.tool_context.host.as_ref().filter(|_| call.name == "spawn");
        self.state.toolset().is_builtin(&call.name)
            && host.is_some_and(|host| host.keeps_to_itself(call))
    }

    async fn admit(&self, call: &ToolCall) -> Admission {
        match self.judge(call).await.map(|ruling| ruling.verdict) {
            Ok(Verdict::Ask(reason) | Verdict::Doubt(reason)) => Admission::Ask { reason },
            Ok(_) => Admission::Allow,
            Err(output) => Admission::Refuse(output),
        }
    }

    async fn judge(&self, call: &ToolCall) -> Result<Ruling, ToolOutput> {
        let judged = self.cancellable(call, self.run_guards(call)).instrument(span_of(call)).await;
        let (admitted, verdict) = match judged.unwrap_or_else(|| Err(self.cancelled())) {
            Ok(judged) => judged,
            Err(output) => {
                self.state.recorder.flush().await;
                return Err(self.redact_and_cut(output).await);
            }
        };
        let mut ruling = Ruling::from(verdict);
        ruling.rewritten = admitted.is_rewritten.then(|| admitted.call.clone());
        let mut calls = self.state.calls.lock();
        calls.take_admitted(call);
        if calls.admitted.len() == MAX_ADMITTED {
            calls.admitted.pop_front();
        }
        calls.admitted.push_back(admitted);
        Ok(ruling)
    }

    async fn call(&self, call: &ToolCall) -> ToolOutput {
        let admitted = self.state.calls.lock().take_admitted(call);
        let span =
            admitted.as_ref().map_or_else(|| span_of(call), |admitted| admitted.span.clone());
        let output = self.cancellable(call, async {
            match admitted {
                Some(admitted) => self.run(admitted).await,
                None => match self.run_guards(call).await {
                    Ok((_, Verdict::Doubt(why))) => {
                        self.fail(call, ToolError::Denied(Denial::Hook, why))
                    }
                    Ok((_, Verdict::Ask(why))) => {
                        self.fail(call, ToolError::Denied(Denial::Rule, why))
                    }
                    Ok((admitted, _)) => self.run(admitted).await,
                    Err(output) => output,
                },
            }
        });
        let output = output.instrument(span).await;
        self.state.checkpointer.catch_up().await;
        self.state.recorder.flush().await;
        self.redact_and_cut(output.unwrap_or_else(|| self.cancelled())).await
    }

    async fn judge_added(&self, call: &ToolCall) -> Ruling {
        SessionGuard { session: self.clone() }.check(call).await
    }

    async fn call_added(&self, call: &ToolCall, added: &dyn ToolProvider) -> ToolOutput {
        let output = self.cancellable(call, self.run_added(call, added));
        let output = output.instrument(span_of(call)).await;
        self.state.checkpointer.catch_up().await;
        self.state.recorder.flush().await;
        self.redact_and_cut(output.unwrap_or_else(|| self.cancelled())).await
    }
}

fn span_of(call: &ToolCall) -> Span {
    info_span!("call", id = %call.id, tool = call.name)
}

impl Session {
    /// Fits a call's arguments and applies the rules and hooks. A denial comes as the error, so the verdict is never
    /// one.
    async fn run_guards(&self, asked: &ToolCall) -> Result<(Admitted, Verdict), ToolOutput> {
        let (toolset, fail) = (self.state.toolset(), |error| self.fail(asked, error));
        let mut call = toolset.accept(asked).await.map_err(fail)?;
        call.action = self.action(&call);
        let GuardOutcome { mut verdict, arguments, mut context } =
            self.apply_guards(&call, &call.name, &call.arguments).await.map_err(fail)?;
        if let Selection::Own(tools) = &*self.state.settings.tools {
            match tools.admit(asked).await {
                Admission::Refuse(output) => return Err(output),
                Admission::Ask { reason } => verdict = verdict.and(Verdict::Doubt(reason)),
                _ => {}
            }
        }
        let is_rewritten = arguments.is_some();
        if let Some(arguments) = arguments {
            context.push(format!("A hook changed this call's arguments to {arguments}"));
            call.arguments = arguments;
            call = toolset.accept(&call).await.map_err(fail)?;
            call.action = self.action(&call);
            verdict = verdict.and(self.apply_rules(&call).await.map_err(fail)?);
        }
        Ok((
            Admitted { asked: asked.clone(), is_rewritten, call, context, span: Span::current() },
            verdict,
        ))
    }

    async fn run(&self, Admitted { call, mut context, .. }: Admitted) -> ToolOutput {
        let (toolset, mcp) = (self.state.toolset(), &self.state.shared.mcp);
        let _running = match self.kind_of(&toolset, &call) {
            Some(kind) => match self.state.checkpointer.enter(kind).await {
                Err(refusal) => return ToolOutput::error(refusal),
                Ok(running) => Some(running),
            },
            None => None,
        };
        let mut record = CallEvents::start(self, &call);
        if let Some((server, tool)) = mcp
            .origin(&call.name)
            .filter(|_| !matches!(*self.state.settings.tools, Selection::Own(_)))
        {
            self.state.recorder.record(WorkspaceEventKind::McpCall {
                call: call.id.clone(),
                server,
                tool,
            });
        }
        self.state.recorder.flush().await;
        let mut output =
            toolset.run(&call, mcp).await.unwrap_or_else(|error| self.fail(&call, error));
        record.outcome = if output.is_error { CallOutcome::Error } else { CallOutcome::Ok };
        drop(record);

        self.state.shared.setup.secrets.redact(&mut output.text);
        if !output.denied {
            context.extend(self.notes_after(&toolset, &call, &output).await);
            context.extend(self.hooks_after(&call, &output, toolset.has_effects(&call.name)).await);
        }
        for text in context {
            output.text.extend(["\n\n", &text]);
        }
        output
    }

    /// Awaits commands of the host's that change files for the open turn, as a formatter does, so that those changes count
    /// as the turn's and a rewind takes them back. Run them in a session that [works for](crate::SessionOptions::works_for)
    /// this one.
    ///
    /// # Errors
    /// If the checkpoint before it cannot be taken. The work has then not begun.
    pub async fn attribute<T>(&self, work: impl Future<Output = T>) -> Result<T, BoundaryError> {
        let running = self
            .state
            .checkpointer
            .enter(CallKind::Command)
            .await
            .map_err(BoundaryError::Storage)?;
        let done = work.await;
        drop(running);
        self.state.checkpointer.catch_up().await;
        Ok(done)
    }

    async fn run_added(&self, call: &ToolCall, added: &dyn ToolProvider) -> ToolOutput {
        let is_read =
            |tool: &ToolDefinition| tool.name == call.name && tool.effect == ToolEffect::ReadOnly;
        let running = match added.tools().iter().any(is_read) {
            true => None,
            false => match self.state.checkpointer.enter(CallKind::Tool).await {
                Err(refusal) => return ToolOutput::error(refusal),
                Ok(running) => Some(running),
            },
        };
        let mut record = CallEvents::start(self, call);
        let mut output = added.call(call).await;
        record.outcome = if output.is_error { CallOutcome::Error } else { CallOutcome::Ok };
        drop((record, running));
        let guard = SessionGuard { session: self.clone() };
        if guard.follows_up() && !output.denied {
            for note in guard.follow_up(call, &output).await {
                output.text.extend(["\n\n", &note]);
            }
        }
        output
    }

    /// `None` unless the call may change files that it does not name.
    fn kind_of(&self, toolset: &Toolset, call: &ToolCall) -> Option<CallKind> {
        let settings = &self.state.settings;
        match call.name.as_str() {
            name if !toolset.is_builtin(name) => {
                toolset.has_effects(name).then_some(CallKind::Tool)
            }
            "shell" => Some(CallKind::Command),
            // A read-only child changes nothing, and an isolated one has its checkpoints around the landing.
            "spawn" if self.runs_side_by_side(call) => None,
            "spawn" => {
                let host = settings.host.as_ref().filter(|_| settings.adopts_children);
                let child = host.and_then(|host| host.child_session(&call.id));
                Some(
                    child
                        .map_or(CallKind::UnknownChild, |child| CallKind::Child(child.to_string())),
                )
            }
            _ => None,
        }
    }

    /// Has what the hooks of `event` change count as the agent's work, as for a formatter after an edit. If no
    /// checkpoint can be taken they run all the same, since a hook may be a guard.
    pub(super) async fn watch_hooks(
        &self,
        event: HookEvent,
        has_acted: bool,
    ) -> Option<RunningCall> {
        if !has_acted || !self.state.settings.hooks.handles(event) {
            return None;
        }
        let entered = self.state.checkpointer.enter(CallKind::Command).await;
        entered.inspect_err(|why| debug!(why, "the hooks run with no checkpoint")).ok()
    }

    /// What a model should hear besides the result.
    async fn notes_after(
        &self,
        toolset: &Toolset,
        call: &ToolCall,
        output: &ToolOutput,
    ) -> Vec<String> {
        let (tool_context, for_model) = (&self.state.tool_context, self.state.settings.for_model);
        let named = toolset.paths_in(call);
        let doubts = named.iter().filter_map(|path| tool_context.paths.doubt_about(path.as_ref()));
        let doubts = doubts.filter(|doubt| !output.text.contains(doubt)).take(MAX_DOUBTS);
        // A program takes the result of any tool but `files` for content, so it gets no remarks there.
        let doubts = doubts.filter(|_| for_model || call.name == "files");
        let mut notes: Vec<_> = doubts.map(|doubt| format!("[{doubt}]")).collect();
        if !for_model {
            return notes;
        }
        let news = tool_context.terminal.take_news();
        let mut paths: Vec<_> = named.iter().map(|path| self.folder().join(path)).collect();
        let command = call.arguments["command"].as_str().filter(|_| toolset.is_builtin(&call.name));
        let mut shown = Vec::new();
        if let Some(command) = command {
            let folder = tool_context.terminal.folder().unwrap_or_else(|| self.folder().into());
            let in_folder = |word| folder.join(word);
            shown.extend(command_words::files_shown(command).take(MAX_WORDS).map(in_folder));
            paths.extend(command_words::paths(command).take(MAX_WORDS).map(in_folder));
            paths.push(folder);
        }
        if !paths.is_empty() || !news.is_empty() {
            let session = self.clone();
            let found = blocking(move || {
                session.state.tool_context.editor.mark_shown_by_command(&shown);
                session.state.carry_terminal_over();
                session.state.instructions.first_needed_for(&paths)
            });
            notes.extend(
                found.await.or_log("look for instructions", self.folder()).unwrap_or_default(),
            );
        }
        notes.extend(self.state.turns.lock().take_rewind_notes());
        notes.extend(news);
        notes
    }

    pub(super) fn fail(&self, call: &ToolCall, error: ToolError) -> ToolOutput {
        match error {
            ToolError::Failed(text) => ToolOutput::error(text),
            ToolError::Denied(by, text) => {
                debug!(?by, "the call is denied");
                self.state.shared.setup.count(|metrics| metrics.count_denial(by));
                self.state.recorder.record(WorkspaceEventKind::ToolDenied {
                    call: call.id.clone(),
                    tool: call.name.clone(),
                    by,
                });
                ToolOutput::denied(text)
            }
        }
    }

    /// Masks keys in a tool's result. Of one over 160 KiB it leaves out the middle, and saves the whole in a file.
    ///
    /// The session does this for every call that it runs. It is for the results of tools that go around it.
    pub async fn redact_and_cut(&self, mut output: ToolOutput) -> ToolOutput {
        self.state.shared.setup.secrets.redact(&mut output.text);
        if output.text.len() > MAX_OUTPUT {
            let mut text = LongText::new(&self.state.jail.scratch, MAX_OUTPUT);
            text.push(&output.text);
            output.text = text.finish().await;
        }
        output
    }

    fn cancelled(&self) -> ToolOutput {
        let why = if self.state.ending.is_cancelled() {
            "its session has ended"
        } else {
            "it may have taken effect"
        };
        let mut output = ToolOutput::error(format!("This call was cancelled; {why}."));
        output.interrupted = true;
        output
    }

    /// Counts `work` as a running call, and drops it when that call is cancelled.
    async fn cancellable<T>(&self, call: &ToolCall, work: impl Future<Output = T>) -> Option<T> {
        struct Registered<'a> {
            calls: &'a Mutex<Calls>,
            key: u64,
        }

        impl Drop for Registered<'_> {
            fn drop(&mut self) {
                self.calls.lock().running.remove(&self.key);
            }
        }

        let token = self.state.ending.child_token();
        let _registered = {
            let mut calls = self.state.calls.lock();
            calls.next += 1;
            let key = calls.next;
            calls.running.insert(key, (call.id.clone(), token.clone()));
            Registered { calls: &self.state.calls, key }
        };
        tokio::select! {
            biased;
            () = token.cancelled() => None,
            result = work => Some(result),
        }
    }
}

/// Records a call's start, and its end even when its future is dropped.
struct CallEvents<'a> {
    session: &'a Session,
    call: &'a ToolCall,
    outcome: CallOutcome,
}

impl<'a> CallEvents<'a> {
    fn start(session: &'a Session, call: &'a ToolCall) -> Self {
        debug!("the call starts");
        session.state.recorder.record(WorkspaceEventKind::ToolStarted {
            call: call.id.clone(),
            tool: call.name.clone(),
        });
        Self { session, call, outcome: CallOutcome::Cancelled }
    }
}

impl Drop for CallEvents<'_> {
    fn drop(&mut self) {
        let Self { session, call, outcome } = *self;
        debug!(?outcome, "the call has ended");
        session.state.shared.setup.count(|metrics| metrics.count_call(&call.name, outcome));
        session
            .state
            .recorder
            .record(WorkspaceEventKind::ToolEnded { call: call.id.clone(), outcome });
    }
}
