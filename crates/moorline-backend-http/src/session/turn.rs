//! The loop: turns, their steps, and compaction.

use std::sync::Arc;

use jsonschema::Validator;
use moorline_backend::{
    BackendError, EventKind, ExitStatus, Reply, SessionMode, SessionSpec, SystemPrompt,
    ToolDefinition, ToolProvider, TurnResult, Usage, UserMessage,
};

use super::calls::NoTools;
use super::{Control, answer};
use crate::HttpBackend;
use crate::compaction::{self, Compacted, MIN_EXCERPT_BYTES, Plan, clip};
use crate::endpoint::UNNAMED_MODEL;
use crate::exchange::{Deltas, Exchange};
use crate::failure::{Failure, Kind};
use crate::transcript::Transcript;
use crate::wire::{Decoded, Items, Options, Preamble, Wire};

const MAX_COMPACTIONS_IN_A_ROW: u32 = 3;

pub(super) struct Agent {
    pub(super) spec: SessionSpec,
    pub(super) control: Arc<Control>,
    pub(super) transcript: Transcript,
    pub(super) exchange: Exchange,
    pub(super) tools: Arc<dyn ToolProvider>,
    backend: HttpBackend,
    wire: Wire,
    model: String,
    system: String,
    schema: Option<Validator>,
    /// The start of each request, and the tools that it lists.
    preamble: Option<(Preamble, Arc<[ToolDefinition]>)>,
}

fn system_prompt(spec: &SessionSpec) -> String {
    let own = format!(
        "You are a coding agent working in {}. Use the tools to look before you change anything, \
         do what was asked and no more, check your work, and end with a short, truthful answer.",
        spec.cwd.display()
    );
    let prompt = match &spec.system_prompt {
        None => own,
        Some(SystemPrompt::Append(more)) => format!("{own}\n\n{more}"),
        Some(SystemPrompt::Replace(other)) => other.clone(),
    };
    match &spec.output_schema {
        None => prompt,
        Some(schema) => format!(
            "{prompt}\n\nYour final answer must be one JSON value that matches this JSON Schema, \
             with nothing around it:\n{schema}"
        ),
    }
}

impl Agent {
    pub(super) fn new(
        backend: HttpBackend,
        spec: SessionSpec,
        control: Arc<Control>,
    ) -> Result<Self, BackendError> {
        let wire = Wire::of(backend.endpoint.provider());
        Ok(Self {
            schema: spec.output_schema.as_ref().map(answer::compile).transpose()?,
            model: spec.model.as_deref().unwrap_or(backend.endpoint.model()).to_owned(),
            system: system_prompt(&spec),
            tools: spec.tools.clone().unwrap_or_else(|| Arc::new(NoTools::default())),
            transcript: Transcript::new(wire),
            exchange: Exchange::new(backend.clone(), spec.session_id.clone()),
            preamble: None,
            spec,
            control,
            backend,
            wire,
        })
    }

    pub(super) async fn run(mut self) {
        // Letting go of the history spares its owner a copy at the next push.
        let history = std::mem::take(&mut self.spec.history);
        history.events().iter().for_each(|event| self.transcript.apply(event));
        let mut resuming = history.open_turn().is_some();
        drop(history);

        let (session_id, model) = (self.spec.session_id.clone(), Some(self.model.clone()));
        self.record(EventKind::init(session_id, model, None)).await;
        loop {
            match self.spec.prompt.take() {
                Some(prompt) => self.hear(prompt, false).await,
                None if resuming => {}
                None => self.hear(self.control.next_message().await, false).await,
            }
            resuming = false;
            let result = self.turn().await.unwrap_or_else(|failure| self.failed(failure));
            if self.spec.mode == SessionMode::SingleShot {
                let status =
                    if result.is_error { ExitStatus::Failed } else { ExitStatus::Completed };
                self.control.end(status);
            }
            let spent = self.transcript.spent;
            let result = result.with_usage(spent.usage, spent.cost_usd, spent.replies);
            self.record(EventKind::Result(result)).await;
        }
    }

    pub(super) async fn record(&mut self, event: EventKind) {
        self.transcript.apply(&event);
        self.control.emit(event).await;
    }

    async fn hear(&mut self, mut message: UserMessage, steer: bool) {
        self.exchange.redactor.text(&mut message.text);
        self.record(EventKind::user_message(message, steer)).await;
    }

    /// Goes on from wherever the transcript stands, so a fresh turn and a resumed one are alike.
    async fn turn(&mut self) -> Result<TurnResult, Failure> {
        loop {
            self.run_open_calls().await;
            while let Some(message) = self.control.take_steering() {
                self.hear(message, true).await;
            }
            if let Some(said) = self.transcript.final_reply() {
                return Ok(answer::conclude(said, self.schema.as_ref()));
            }
            let Decoded { mut said, usage } = self.next_reply().await?;
            self.transcript.claim_call_ids(&mut said);
            let (events, state) = said.into_events(self.wire);
            for event in events {
                self.record(event).await;
            }
            let reply = Reply::new(usage).with_cost(self.backend.cost(usage));
            self.record(EventKind::ReplyComplete(reply.with_provider_state(state))).await;
        }
    }

    fn failed(&self, mut failure: Failure) -> TurnResult {
        if failure.kind == Kind::Fatal && self.model == UNNAMED_MODEL {
            failure.message.push_str("; no model was named, and this server may need --model");
        }
        failure.into_result()
    }

    fn options<'a>(&'a self, tools: &'a [ToolDefinition]) -> Options<'a> {
        Options {
            model: &self.model,
            system: &self.system,
            tools,
            effort: self.spec.effort.as_deref(),
            schema: self.spec.output_schema.as_ref(),
            max_output_tokens: self.backend.max_output_tokens,
        }
    }

    fn request_body(&mut self) -> String {
        let tools = self.tools.tools();
        let preamble = match self.preamble.take() {
            Some((preamble, listed)) if Arc::ptr_eq(&listed, &tools) => preamble,
            _ => Preamble::new(self.wire, self.options(&tools)),
        };
        self.preamble.insert((preamble, tools)).0.body(self.transcript.encoded())
    }

    async fn next_reply(&mut self) -> Result<Decoded, Failure> {
        let mut compactions = 0;
        loop {
            let body = self.request_body();
            let overflow = match self.exchange.ask(body, Deltas::Shown, &self.control).await {
                Err(failure) if failure.kind == Kind::Overflow => failure,
                outcome => return outcome,
            };
            compactions += 1;
            let plan =
                Plan::new(&self.transcript).filter(|_| compactions <= MAX_COMPACTIONS_IN_A_ROW);
            let Some(plan) = plan else { return Err(overflow) };
            if self.exchange.showed_text {
                // Tells the reader that what was streamed before the overflow is void.
                let (attempt, reason) = (compactions, overflow.message);
                self.record(EventKind::retry(attempt, 0, reason)).await;
            }
            let (summary, usage) = self.summarize(&plan).await?;
            let state = Compacted::state(plan.keep, usage, self.backend.cost(usage));
            self.record(EventKind::compaction(summary, Some(state))).await;
        }
    }

    /// Asks the model for a summary. If it cannot give one, a short excerpt serves instead.
    async fn summarize(&mut self, plan: &Plan) -> Result<(String, Usage), Failure> {
        let options =
            Options { system: compaction::INSTRUCTIONS, schema: None, ..self.options(&[]) };
        let preamble = Preamble::new(self.wire, options);
        let fallback = |usage| (plan.excerpt(plan.dropped_bytes / 32), usage);
        for divisor in [2, 8, 32] {
            let mut messages = Items::default();
            let excerpt = UserMessage::new(plan.excerpt(plan.dropped_bytes / divisor));
            self.wire.encode_user(&excerpt, &mut messages);
            match self.exchange.ask(preamble.body(&messages), Deltas::Hidden, &self.control).await {
                Ok(Decoded { said, usage }) => {
                    let room = MIN_EXCERPT_BYTES.max(plan.dropped_bytes / 4);
                    return Ok(match said.text().trim() {
                        "" => fallback(usage),
                        summary => (clip(summary, room).into_owned(), usage),
                    });
                }
                Err(Failure { kind: Kind::Overflow, .. })
                    if excerpt.text.len() > 2 * MIN_EXCERPT_BYTES => {}
                Err(Failure { kind: Kind::Overflow | Kind::Fatal, .. }) => break,
                Err(trouble) => return Err(trouble),
            }
        }
        Ok(fallback(Usage::default()))
    }
}
