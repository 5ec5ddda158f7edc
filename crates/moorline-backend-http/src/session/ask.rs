//! Getting the model's next reply, whatever has to be shortened or left out for that.

use std::sync::Arc;

use moorline_backend::{EventKind, ToolDefinition, Usage};

use super::turn::Agent;
use crate::compaction::{Plan, Urgency};
use crate::exchange::{Deltas, Question};
use crate::failure::{Failure, Kind};
use crate::gauge::Measurement;
use crate::reply::{ModelReply, RequestNote, Stop};
use crate::request::{Request, RequestBuilder};
use crate::tool_list::ToolList;
use crate::transcript::Omissions;
use crate::wire::{Decoded, Dialect, Options};

const MAX_SUMMARIES_IN_A_ROW: u32 = 3;

/// All of a request that stays the same from step to step.
pub(super) struct Prepared {
    pub(super) builder: RequestBuilder,
    /// What the host offered.
    host_tools: Arc<[ToolDefinition]>,
    /// What the request lists, in its order.
    pub(super) tools: Vec<ToolDefinition>,
}

/// A reply that is to be kept.
pub(super) struct Answered {
    pub(super) reply: ModelReply,
    pub(super) usage: Usage,
    pub(super) request: RequestNote,
}

impl Agent {
    pub(super) fn dialect(&self) -> Dialect {
        let mut dialect = Dialect::new(self.wire, &self.model);
        dialect.lite = self.tuning.lite;
        dialect.reasoning_content = self.transcript.totals.reasoning_content;
        dialect
    }

    pub(super) fn options<'a>(&'a self, tools: &'a [ToolDefinition]) -> Options<'a> {
        Options {
            model: &self.model,
            system: &self.system,
            tools,
            effort: self.tuning.effort.as_deref(),
            reasoning_summary: self.tuning.reasoning_summary,
            schema: self.spec.output_schema.as_ref(),
            max_output_tokens: self.tuning.max_output_tokens,
        }
    }

    fn prepare(&mut self) -> Prepared {
        let (host_tools, dialect) = (self.tools.definitions(), self.dialect());
        let is_current = |prepared: &Prepared| {
            Arc::ptr_eq(&prepared.host_tools, &host_tools) && prepared.builder.dialect() == dialect
        };
        if let Some(prepared) = self.prepared.take().filter(is_current) {
            return prepared;
        }
        let ToolList { tools, notices } =
            ToolList::new(&host_tools, self.wire, &self.model, &self.tuning.refused_tools);
        notices.into_iter().for_each(|notice| self.notice(notice));
        Prepared { builder: RequestBuilder::new(dialect, self.options(&tools)), host_tools, tools }
    }

    fn request(&mut self, omitted: Omissions) -> (Request, Dialect) {
        let mut prepared = self.prepare();
        let (mut request, mut dialect) = (prepared.builder.build(&self.transcript), self.dialect());
        if !omitted.is_empty() {
            let mut trial = self.transcript.clone();
            trial.omit(omitted);
            dialect.reasoning_content = trial.totals.reasoning_content;
            request = RequestBuilder::new(dialect, self.options(&prepared.tools)).build(&trial);
        }
        self.prepared = Some(prepared);
        (request, dialect)
    }

    /// Each way round the loop makes the request smaller or plainer, and each way is used up in the end.
    pub(super) async fn next_reply(&mut self) -> Result<Answered, Failure> {
        let (mut omitted, mut summaries, mut repeats) = (Omissions::default(), 0, 0);
        self.tools.before_reply();
        loop {
            let (Request { body, weight, prefix }, dialect) = self.request(omitted);
            if summaries == 0
                && self.is_nearly_full(weight)
                && let Some(plan) = self.plan(weight, Urgency::Precaution)
            {
                summaries += u32::from(matches!(plan, Plan::Summarize(_)));
                self.compact(plan).await?;
                continue;
            }

            let (model, body) = (&self.model, body.into());
            let question = Question { model, dialect, body, deltas: Deltas::Shown };
            let mut urgency = Urgency::Overflowed;
            let mut failure = match self.exchange.ask(question, &self.control).await {
                Ok(Decoded { reply, usage }) => {
                    let size = Measurement {
                        weight,
                        tokens: usage.total().saturating_sub(usage.output_tokens),
                    };
                    let Some(failure) = self.objection(&reply, usage, size, omitted) else {
                        let reply = ModelReply { wire: Some(self.wire), prefix, ..reply };
                        return Ok(self.accept(reply, usage, size, omitted));
                    };
                    self.discarded += usage;
                    // The request itself was taken, which is no reason to drop results unseen.
                    urgency = Urgency::Precaution;
                    failure
                }
                Err(failure) => failure,
            };

            let mut plan = None;
            if failure.kind == Kind::Fatal && !self.remedy(&failure, &mut omitted) {
                // Whatever the provider's words, this is what is wrong with a request of that size.
                if !self.exceeds_window(weight) {
                    return Err(failure);
                }
                failure.kind = Kind::Overflow;
            }
            if failure.kind == Kind::Overflow {
                plan = self.plan(weight, urgency);
                summaries += u32::from(matches!(plan, Some(Plan::Summarize(_))));
                if plan.is_none() || summaries > MAX_SUMMARIES_IN_A_ROW {
                    return Err(failure);
                }
            } else if failure.kind != Kind::Fatal {
                return Err(failure);
            }
            if self.exchange.showed_text {
                // Tells the reader that what was streamed is void.
                repeats += 1;
                self.record(EventKind::retry(repeats, 0, failure.message)).await;
            }
            if let Some(plan) = plan {
                self.compact(plan).await?;
            }
        }
    }

    /// Why a reply that the provider calls whole is to be thrown away and asked for again.
    fn objection(
        &mut self,
        reply: &ModelReply,
        usage: Usage,
        size: Measurement,
        omitted: Omissions,
    ) -> Option<Failure> {
        if reply.stop == Stop::Refused {
            // What a model has refused once, it refuses in every later request that holds it.
            let may_be_earlier =
                !omitted.unanswered && self.transcript.possible_omissions().unanswered;
            return may_be_earlier
                .then(|| Failure::new(Kind::Fatal, "the model refused to answer"));
        }
        self.hidden_overflow(reply, usage, size)
    }

    fn accept(
        &mut self,
        reply: ModelReply,
        usage: Usage,
        size: Measurement,
        omitted: Omissions,
    ) -> Answered {
        let omitted = if reply.stop == Stop::Refused { Omissions::default() } else { omitted };
        if omitted.images {
            self.notice(
                "the provider refused the conversation's pictures, so they were left out".into(),
            );
        }
        if omitted.unanswered {
            self.notice("what the provider refused in an earlier turn was left out".into());
        }
        let request = RequestNote { omitted, size: (size.tokens > 0).then_some(size) };
        Answered { reply, usage, request }
    }
}
