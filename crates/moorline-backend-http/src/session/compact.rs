//! Keeping the conversation within the model's context.

use moorline_backend::{Usage, UserMessage};

use super::state::ToolLoop;
use crate::clip::clip;
use crate::compaction::{self, CompactionPlan, Dropped, MIN_EXCERPT_BYTES, Urgency};
use crate::exchange::{Deltas, ModelRequest};
use crate::failure::{Failure, FailureKind};
use crate::gauge::{BYTES_PER_TOKEN, Measurement, SMALLEST_WINDOW};
use crate::reply::{ModelReply, Stop};
use crate::transcript::Compacted;
use crate::wire::{Decoded, EncodedMessages, Preamble, RequestOptions};

/// The room that is kept for a reply whose length nobody has limited, in a window that can spare it.
const REPLY_TOKENS: u64 = 32_000;
/// No server's own limit on a reply is lower.
const SMALLEST_OUTPUT_LIMIT: u64 = 256;
/// llama.cpp rounds its context to a multiple of this.
const WINDOW_UNIT: u64 = 256;
/// How often a session assumes that its context is full merely because a reply was cut off early.
const MAX_DOUBTFUL_CUTS: u32 = 3;

impl ToolLoop {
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
        let may_truncate = self.config.endpoint.chosen_base_url().is_some();
        let truncated = self.transcript.totals.gauge.truncated_to(size).filter(|_| may_truncate);
        if let Some(window) = truncated {
            self.notice(
                "the server dropped part of the conversation without saying so; give it a larger \
                 context, and name the size with --context-window"
                    .into(),
            );
            self.learn_window(window);
            let message = format!("the server truncated the request to about {window} tokens");
            return Some(Failure::new(FailureKind::Overflow, message));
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
        Some(Failure::new(FailureKind::Overflow, message))
    }

    fn learn_window(&mut self, tokens: u64) {
        self.tuning.window = Some(self.tuning.window.map_or(tokens, |known| known.min(tokens)));
    }

    /// How to compact the conversation, given the weight of the request that was last built. `None` if nothing can be
    /// dropped.
    pub(super) fn plan(&self, weight: u64, urgency: Urgency) -> Option<CompactionPlan> {
        let builder = &self.template.as_ref()?.builder;
        let tokens = self.transcript.totals.gauge.estimate(weight).max(1);
        let room = self.input_limit().map(|limit| {
            let whole =
                usize::try_from(limit.saturating_mul(weight) / tokens).unwrap_or(usize::MAX);
            whole.saturating_sub(builder.preamble_weight())
        });
        CompactionPlan::new(&self.transcript, builder.weights(), room, urgency)
    }

    pub(super) async fn compact(&mut self, plan: CompactionPlan) -> Result<(), Failure> {
        let (mut compacted, summary) = match plan {
            CompactionPlan::ShortenResults(limit) => {
                let all = Compacted::keeping(self.transcript.entries().len());
                (Compacted { result_limit: Some(limit), ..all }, String::new())
            }
            CompactionPlan::Summarize(dropped) => {
                (Compacted::keeping(dropped.keep), self.summarize(dropped).await?)
            }
        };
        tracing::debug!(compacted.keep, compacted.result_limit, "compacting the conversation");
        compacted.usage = std::mem::take(&mut self.discarded);
        compacted.cost_usd = self.config.cost(&self.model, compacted.usage);
        self.record(compacted.into_event(summary)).await;
        self.tools.after_compaction();
        Ok(())
    }

    /// Asks the model for a summary. If it cannot give one, a short excerpt serves instead.
    async fn summarize(&mut self, mut dropped: Dropped) -> Result<String, Failure> {
        let options =
            RequestOptions { system: compaction::INSTRUCTIONS, schema: None, ..self.options(&[]) };
        let variant = self.variant();
        let preamble = Preamble::new(variant, options);
        let window_bytes = self.tuning.window.map(|window| window.saturating_mul(BYTES_PER_TOKEN));
        let fitting = window_bytes.and_then(|bytes| bytes.try_into().ok()).unwrap_or(usize::MAX);
        let weight = dropped.weight.min(fitting);
        for divisor in [2, 8, 32] {
            let mut messages = EncodedMessages::default();
            let excerpt = UserMessage::new(dropped.excerpt(weight / divisor));
            variant.encode_user(&excerpt, &mut messages);
            let (model, body) = (&self.model, preamble.body(&messages, None).into());
            let model_request = ModelRequest { model, variant, body, deltas: Deltas::Hidden };
            match self.exchange.ask(model_request, &self.control).await {
                Ok(Decoded { reply, usage }) => {
                    self.discarded += usage;
                    let (summary, room) = (reply.text(), MIN_EXCERPT_BYTES.max(weight / 4));
                    if reply.stop != Stop::Refused && !summary.trim().is_empty() {
                        return Ok(clip(summary.trim(), room).into_owned());
                    }
                    dropped.forget_unanswered();
                    break;
                }
                Err(Failure { kind: FailureKind::Overflow, .. }) => {
                    if excerpt.text.len() <= 2 * MIN_EXCERPT_BYTES {
                        break;
                    }
                }
                Err(Failure { kind: FailureKind::Fatal, .. }) => {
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
