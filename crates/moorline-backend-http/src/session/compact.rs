//! Keeping the conversation within the model's context.

use moorline_backend::{Usage, UserMessage};

use super::turn::Agent;
use crate::compaction::{self, Compacted, Dropped, MIN_EXCERPT_BYTES, Plan, Urgency, clip};
use crate::exchange::{Deltas, Question};
use crate::failure::{Failure, Kind};
use crate::gauge::{BYTES_PER_TOKEN, Measurement, SMALLEST_WINDOW};
use crate::reply::{ModelReply, Stop};
use crate::wire::{Decoded, Items, Options, Preamble};

/// The room that is kept for a reply whose length nobody has limited, in a window that can spare it.
const REPLY_TOKENS: u64 = 32_000;
/// No server's own limit on a reply is lower.
const SMALLEST_OUTPUT_LIMIT: u64 = 256;
/// llama.cpp rounds its context to a multiple of this.
const WINDOW_UNIT: u64 = 256;
/// How often a session takes a cut for a full context on no better ground than that it came early.
const MAX_DOUBTFUL_CUTS: u32 = 3;

impl Agent {
    /// The most tokens that a request may have and still leave room for its reply.
    fn input_limit(&self) -> Option<u64> {
        let window = self.tuning.window?;
        let reply = match self.tuning.max_output_tokens {
            Some(limit) => u64::from(limit).clamp(window / 10, window / 2),
            None => REPLY_TOKENS.min(window / 4),
        };
        Some(window - reply)
    }

    pub(super) fn is_nearly_full(&self, weight: u64) -> bool {
        self.input_limit()
            .is_some_and(|limit| self.transcript.totals.gauge.estimate(weight) > limit)
    }

    pub(super) fn exceeds_window(&self, weight: u64) -> bool {
        let estimate = self.transcript.totals.gauge.estimate(weight);
        self.tuning.window.is_some_and(|window| estimate > window)
    }

    /// An overflow that the server did not report as one.
    pub(super) fn hidden_overflow(
        &mut self,
        reply: &ModelReply,
        usage: Usage,
        size: Measurement,
    ) -> Option<Failure> {
        // The vendors' own servers refuse what does not fit.
        let may_truncate = self.backend.endpoint.chosen_base_url().is_some();
        let truncated = self.transcript.totals.gauge.truncated_to(size).filter(|_| may_truncate);
        if let Some(window) = truncated {
            self.notice(
                "the server dropped part of the conversation without saying so; give it a larger \
                 context, and name the size with --context-window"
                    .into(),
            );
            self.learn_window(window);
            let message = format!("the server truncated the request to about {window} tokens");
            return Some(Failure::new(Kind::Overflow, message));
        }
        // A cut call is reported to the model, whose next request then overflows in the usual way.
        let total = usage.total();
        if reply.stop != Stop::OutOfTokens
            || reply.calls().next().is_some()
            || size.tokens < SMALLEST_WINDOW
        {
            return None;
        }
        // llama.cpp ends a reply that fills the context as it ends one that reaches the output limit.
        let tuning = &self.tuning;
        let limit = self.wire.output_limit(tuning.max_output_tokens, tuning.effort.as_deref());
        let limit = limit.map(|limit| u64::from(limit - limit / 10));
        let fills_window = tuning.window.is_some_and(|window| total >= window - window / 50);
        if limit.is_some_and(|limit| usage.output_tokens >= limit) {
            return None;
        } else if fills_window || total.saturating_add(1) % WINDOW_UNIT <= 2 {
            self.learn_window(total);
        } else if usage.output_tokens < SMALLEST_OUTPUT_LIMIT
            && tuning.doubtful_cuts < MAX_DOUBTFUL_CUTS
        {
            self.tuning.doubtful_cuts += 1;
        } else {
            return None;
        }
        let message = format!("the model ran out of output tokens with {total} in its context");
        Some(Failure::new(Kind::Overflow, message))
    }

    fn learn_window(&mut self, tokens: u64) {
        self.tuning.window = Some(self.tuning.window.map_or(tokens, |known| known.min(tokens)));
    }

    /// For the request that was last built, which had this weight.
    pub(super) fn plan(&self, weight: u64, urgency: Urgency) -> Option<Plan> {
        let builder = &self.prepared.as_ref()?.builder;
        let tokens = self.transcript.totals.gauge.estimate(weight).max(1);
        let room = self.input_limit().map(|limit| {
            let whole =
                usize::try_from(limit.saturating_mul(weight) / tokens).unwrap_or(usize::MAX);
            whole.saturating_sub(builder.preamble_weight())
        });
        Plan::new(&self.transcript, builder.weights(), room, urgency)
    }

    pub(super) async fn compact(&mut self, plan: Plan) -> Result<(), Failure> {
        let (mut compacted, summary) = match plan {
            Plan::ShortenResults(limit) => {
                let all = Compacted::keeping(self.transcript.entries().len());
                (Compacted { result_limit: Some(limit), ..all }, String::new())
            }
            Plan::Summarize(dropped) => {
                (Compacted::keeping(dropped.keep), self.summarize(dropped).await?)
            }
        };
        tracing::debug!(compacted.keep, compacted.result_limit, "compacting the conversation");
        compacted.usage = std::mem::take(&mut self.discarded);
        compacted.cost_usd = self.backend.cost(&self.model, compacted.usage);
        self.record(compacted.into_event(summary)).await;
        self.tools.after_compaction();
        Ok(())
    }

    /// Asks the model for a summary. If it cannot give one, a short excerpt serves instead.
    async fn summarize(&mut self, mut dropped: Dropped) -> Result<String, Failure> {
        let options =
            Options { system: compaction::INSTRUCTIONS, schema: None, ..self.options(&[]) };
        let dialect = self.dialect();
        let preamble = Preamble::new(dialect, options);
        let window_bytes = self.tuning.window.map(|window| window.saturating_mul(BYTES_PER_TOKEN));
        let fitting = window_bytes.and_then(|bytes| bytes.try_into().ok()).unwrap_or(usize::MAX);
        let weight = dropped.weight.min(fitting);
        for divisor in [2, 8, 32] {
            let mut messages = Items::default();
            let excerpt = UserMessage::new(dropped.excerpt(weight / divisor));
            dialect.encode_user(&excerpt, &mut messages);
            let (model, body) = (&self.model, preamble.body(&messages, None).into());
            let question = Question { model, dialect, body, deltas: Deltas::Hidden };
            match self.exchange.ask(question, &self.control).await {
                Ok(Decoded { reply, usage }) => {
                    self.discarded += usage;
                    let (summary, room) = (reply.text(), MIN_EXCERPT_BYTES.max(weight / 4));
                    if reply.stop != Stop::Refused && !summary.trim().is_empty() {
                        return Ok(clip(summary.trim(), room).into_owned());
                    }
                    dropped.forget_unanswered();
                    break;
                }
                Err(Failure { kind: Kind::Overflow, .. }) => {
                    if excerpt.text.len() <= 2 * MIN_EXCERPT_BYTES {
                        break;
                    }
                }
                Err(Failure { kind: Kind::Fatal, .. }) => {
                    dropped.forget_unanswered();
                    break;
                }
                Err(trouble) => return Err(trouble),
            }
        }
        tracing::debug!("the model gave no summary; an excerpt stands in");
        Ok(dropped.excerpt(weight / 32))
    }
}
