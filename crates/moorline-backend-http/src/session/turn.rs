//! The tool loop: runs turns, each as a series of replies and their calls.

use std::sync::Arc;

use moorline_backend::{
    BackendError, EventKind, ExitStatus, OutputSchema, Reply, SessionMode, SessionSpec,
    SessionTools, TurnResult, Usage, UserMessage,
};

use super::state::{AcceptedReply, ToolLoop, Tuning};
use super::{answer, prompt};
use crate::config::Config;
use crate::control::{Control, Delivery};

use crate::exchange::Exchange;
use crate::failure::{Failure, FailureKind};
use crate::provider::{UNNAMED_MODEL, Wire};
use crate::reply::{Part, Stop};
use crate::transcript::Transcript;

impl ToolLoop {
    pub(super) fn new(
        config: Config,
        spec: SessionSpec,
        control: Arc<Control>,
    ) -> Result<Self, BackendError> {
        let wire = Wire::of(config.endpoint.provider());
        let model = spec.model.as_deref().unwrap_or(config.endpoint.model()).to_owned();
        if spec.metered && config.cost(&model, Usage::default()).is_none() {
            let why = format!("a cost budget needs a price, and none is known for `{model}`");
            return Err(BackendError::Invalid(why));
        }
        let mut exchange = Exchange::new(config.clone(), spec.session_id.clone());
        exchange.is_metered = spec.metered;
        Ok(Self {
            schema: spec.output_schema.as_ref().map(OutputSchema::compile).transpose()?,
            wire,
            model,
            system: prompt::system_prompt(&spec),
            tuning: Tuning::new(&config, &spec, wire),
            tools: Arc::new(SessionTools::of(&spec)?),
            transcript: Transcript::default(),
            exchange,
            template: None,
            discarded: Usage::default(),
            notices: Vec::new(),
            catalog: None,
            spec,
            control,
            config,
        })
    }

    pub(super) async fn run(mut self) {
        // The history is shared with the caller, who would have to copy it at the next push if it were kept here.
        let history = std::mem::take(&mut self.spec.history);
        self.transcript = Transcript::of(&history);
        let mut resuming = history.open_turn().is_some();
        drop(history);

        if self.wire == Wire::Codex
            && let Err(failure) = self.consult_catalog().await
        {
            tracing::debug!(error = failure.message, "starting without Codex's list of models");
        }
        if self.wire == Wire::Codex && self.config.max_output_tokens.is_some() {
            self.notice("Codex takes no limit on output tokens, so none was sent".into());
        }
        let (session_id, model) = (self.spec.session_id.clone(), Some(self.model.clone()));
        self.record(EventKind::init(session_id, model, None)).await;
        loop {
            match self.spec.prompt.take() {
                Some(prompt) => self.record_message(prompt, Delivery::OwnTurn).await,
                None if resuming => {}
                None => {
                    self.record_message(self.control.next_message().await, Delivery::OwnTurn).await
                }
            }
            resuming = false;
            let result = self.turn().await.unwrap_or_else(|failure| self.failed(failure));
            self.end_turn(result).await;
        }
    }

    async fn end_turn(&mut self, mut result: TurnResult) {
        if self.spec.mode == SessionMode::SingleShot {
            let status = if result.is_error { ExitStatus::Failed } else { ExitStatus::Completed };
            self.control.end(status);
        }
        let (mut tally, discarded) =
            (self.transcript.totals.turn.clone(), std::mem::take(&mut self.discarded));
        tally.spend(
            discarded,
            self.config.cost(&self.model, discarded).filter(|_| discarded.total() > 0),
        );
        result.notices = std::mem::take(&mut self.notices);
        let result = result.with_usage(tally.usage, tally.cost_usd, tally.replies);
        self.record(EventKind::Result(result)).await;
    }

    /// Adds an event to the transcript, and waits until the reader has taken it and asked for the next.
    pub(super) async fn record(&mut self, mut event: EventKind) {
        if let EventKind::ToolUse { call } = &mut event {
            call.action = self.tools.action(call);
        }
        self.transcript.apply(&event);
        self.control.emit(event).await;
    }

    /// Tells the user, with the turn's result.
    pub(super) fn notice(&mut self, text: String) {
        if !self.notices.contains(&text) {
            tracing::info!("{text}");
            self.notices.push(text);
        }
    }

    async fn record_message(&mut self, mut message: UserMessage, delivery: Delivery) {
        self.exchange.redactor.secrets.redact(&mut message.text);
        self.record(EventKind::user_message(message, delivery == Delivery::Steer)).await;
    }

    /// Goes on from wherever the transcript stands, so a fresh turn and a resumed one are alike.
    async fn turn(&mut self) -> Result<TurnResult, Failure> {
        loop {
            self.run_open_calls().await;
            while let Some(message) = self.control.take_steering() {
                self.record_message(message, Delivery::Steer).await;
            }
            if let Some(reply) = self.transcript.final_reply() {
                return Ok(answer::conclude(reply, self.schema.as_ref()));
            }
            if let Some(result) = self.result_if_stuck() {
                return Ok(result);
            }
            self.choose_model().await?;
            let accepted = self.next_reply().await?;
            self.commit(accepted).await;
        }
    }

    async fn commit(&mut self, AcceptedReply { mut reply, mut usage, request }: AcceptedReply) {
        if reply.stop == Stop::Refused {
            reply.blocks.retain(|block| !matches!(block.part, Part::Call(_)));
            reply.remove_seals();
        }
        reply.correction =
            answer::correction(&reply, self.schema.as_ref(), &self.transcript.totals.turn);
        self.transcript.claim_call_ids(&mut reply);
        let (events, state) = reply.into_events(request);
        for event in events {
            self.record(event).await;
        }
        usage += std::mem::take(&mut self.discarded);
        let reply = Reply::new(usage).with_cost(self.config.cost(&self.model, usage));
        self.record(EventKind::ReplyComplete(reply.with_provider_state(state))).await;
    }

    /// Learns from Codex which model to use where none was named, and how to talk to it.
    async fn consult_catalog(&mut self) -> Result<(), Failure> {
        let catalog = self.exchange.catalog().await?;
        if self.model == UNNAMED_MODEL {
            let none = || Failure::new(FailureKind::Fatal, "Codex lists no model for this account");
            self.model = catalog.preferred().ok_or_else(none)?.slug.clone();
        }
        if let Some(model) = catalog.named(&self.model) {
            self.tuning.lite = model.use_responses_lite;
            self.tuning.window = self.tuning.window.or(model.context_window);
        }
        self.catalog = Some(catalog);
        Ok(())
    }

    /// If no model was named for Codex, fetches its list, with retries, to choose one. A named model needs no list.
    async fn choose_model(&mut self) -> Result<(), Failure> {
        let mut attempt = 0;
        while self.wire == Wire::Codex && self.model == UNNAMED_MODEL {
            attempt += 1;
            match self.consult_catalog().await {
                Ok(()) => break,
                Err(failure) => {
                    self.exchange.wait_to_retry(failure, attempt, &self.control).await?
                }
            }
        }
        Ok(())
    }

    fn failed(&self, mut failure: Failure) -> TurnResult {
        let unlisted = self.catalog.as_ref().filter(|catalog| catalog.named(&self.model).is_none());
        if failure.kind == FailureKind::Fatal && self.model == UNNAMED_MODEL {
            failure.message.push_str("; no model was named, and this server may need --model");
        } else if let (FailureKind::Fatal, Some(catalog)) = (failure.kind, unlisted) {
            let names: Vec<_> = catalog.listed().map(|model| model.slug.as_str()).collect();
            failure.message.push_str(&format!("; the models on offer are: {}", names.join(", ")));
        }
        failure.into_result()
    }
}
