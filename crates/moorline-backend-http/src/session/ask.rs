//! Getting the model's next reply, whatever has to be shortened or left out for that.

use std::sync::Arc;

use moorline_backend::{EventKind, ToolDefinition, Usage};

use super::state::{AcceptedReply, RequestTemplate, ToolLoop};
use crate::compaction::{CompactionPlan, Urgency};
use crate::exchange::{Deltas, ModelRequest};
use crate::failure::{Failure, FailureKind};
use crate::gauge::Measurement;
use crate::reply::{ModelReply, Omissions, RequestNote, Stop};
use crate::request::{Request, RequestBuilder};
use crate::tool_list::ToolList;

use crate::wire::{Decoded, RequestOptions, WireVariant};

const MAX_SUMMARIES_IN_A_ROW: u32 = 3;

impl ToolLoop {
    pub(super) fn variant(&self) -> WireVariant {
        let mut variant = WireVariant::new(self.wire, &self.model);
        variant.lite = self.tuning.lite;
        variant.reasoning_content = self.transcript.totals.reasoning_content;
        variant
    }

    pub(super) fn options<'a>(&'a self, tools: &'a [ToolDefinition]) -> RequestOptions<'a> {
        RequestOptions {
            model: &self.model,
            system: &self.system,
            tools,
            effort: self.tuning.effort.as_deref(),
            reasoning_summary: self.tuning.reasoning_summary,
            schema: self.spec.output_schema.as_ref(),
            max_output_tokens: self.tuning.max_output_tokens,
        }
    }

    fn current_template(&mut self) -> RequestTemplate {
        let (host_tools, variant) = (self.tools.definitions(), self.variant());
        let is_current = |template: &RequestTemplate| {
            Arc::ptr_eq(&template.host_tools, &host_tools) && template.builder.variant() == variant
        };
        if let Some(template) = self.template.take().filter(is_current) {
            return template;
        }
        let ToolList { tools, notices } =
            ToolList::new(&host_tools, self.wire, &self.model, &self.tuning.refused_tools);
        for notice in notices {
            self.notice(notice);
        }
        RequestTemplate {
            builder: RequestBuilder::new(variant, self.options(&tools)),
            host_tools,
            tools,
        }
    }

    fn request(&mut self, omitted: Omissions) -> (Request, WireVariant) {
        let mut template = self.current_template();
        let (mut request, mut variant) = (template.builder.build(&self.transcript), self.variant());
        if !omitted.is_empty() {
            let mut trial = self.transcript.clone();
            trial.omit(omitted);
            variant.reasoning_content = trial.totals.reasoning_content;
            request = RequestBuilder::new(variant, self.options(&template.tools)).build(&trial);
        }
        self.template = Some(template);
        (request, variant)
    }

    /// Asks until there is a reply to keep. After each refusal or overflow the request is made smaller or plainer.
    /// There are only so many ways to do that, so the loop ends.
    pub(super) async fn next_reply(&mut self) -> Result<AcceptedReply, Failure> {
        let (mut omitted, mut summaries, mut repeats) = (Omissions::default(), 0, 0);
        self.tools.before_reply();
        loop {
            let (Request { body, weight, prefix }, variant) = self.request(omitted);
            if summaries == 0
                && self.is_nearly_full(weight)
                && let Some(plan) = self.plan(weight, Urgency::Precaution)
            {
                summaries += u32::from(matches!(plan, CompactionPlan::Summarize(_)));
                self.compact(plan).await?;
                continue;
            }

            let (model, body) = (&self.model, body.into());
            let model_request = ModelRequest { model, variant, body, deltas: Deltas::Shown };
            let mut urgency = Urgency::Overflowed;
            let mut failure = match self.exchange.ask(model_request, &self.control).await {
                Ok(Decoded { reply, usage }) => {
                    let size = Measurement {
                        weight,
                        tokens: usage.total().saturating_sub(usage.output_tokens),
                    };
                    let Some(failure) = self.reason_to_discard(&reply, usage, size, omitted) else {
                        let reply = ModelReply { wire: Some(self.wire), prefix, ..reply };
                        return Ok(self.accept(reply, usage, size, omitted));
                    };
                    self.discarded += usage;
                    // The provider did accept the request, so the latest results need not be dropped before the model
                    // has seen them.
                    urgency = Urgency::Precaution;
                    failure
                }
                Err(failure) => failure,
            };

            let mut plan = None;
            if failure.kind == FailureKind::Fatal && !self.remedy(&failure, &mut omitted) {
                // The request is larger than the context window, so that is the cause, whatever the provider says.
                if !self.exceeds_window(weight) {
                    return Err(failure);
                }
                failure.kind = FailureKind::Overflow;
            }
            if failure.kind == FailureKind::Overflow {
                plan = self.plan(weight, urgency);
                summaries += u32::from(matches!(plan, Some(CompactionPlan::Summarize(_))));
                if plan.is_none() || summaries > MAX_SUMMARIES_IN_A_ROW {
                    return Err(failure);
                }
            } else if failure.kind != FailureKind::Fatal {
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
    fn reason_to_discard(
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
                .then(|| Failure::new(FailureKind::Fatal, "the model refused to answer"));
        }
        self.hidden_overflow(reply, usage, size)
    }

    fn accept(
        &mut self,
        reply: ModelReply,
        usage: Usage,
        size: Measurement,
        omitted: Omissions,
    ) -> AcceptedReply {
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
        AcceptedReply { reply, usage, request }
    }
}
