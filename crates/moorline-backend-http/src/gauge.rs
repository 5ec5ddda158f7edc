//! How full the model's context is.
//!
//! No tokenizer is at hand. A request is weighed by its bytes of text, and the provider's own
//! token count for an earlier request turns a weight into tokens.

use serde::{Deserialize, Serialize};

/// What a picture weighs, however large its file: providers scale it to about 1,600 tokens.
pub(crate) const IMAGE_WEIGHT: usize = 4800;
/// What the framing of one message, call or result weighs.
pub(crate) const FRAME_WEIGHT: usize = 32;
/// On the low side, as for code, so that an estimate errs towards compacting early.
pub(crate) const BYTES_PER_TOKEN: u64 = 3;
/// No model's context is smaller, so a lower count says nothing about one.
pub(crate) const SMALLEST_WINDOW: u64 = 1024;
/// No tokenizer packs this many bytes of real text into a token.
const IMPOSSIBLE_BYTES_PER_TOKEN: u64 = 32;
const UNLIKELY_BYTES_PER_TOKEN: u64 = 6;
/// Less growth than this may vanish in how a server rounds or formats.
const SIGNIFICANT_GROWTH: u64 = 2000;

/// The weight of one request, and the input tokens that the provider counted in it.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct Measurement {
    pub(crate) weight: u64,
    pub(crate) tokens: u64,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub(crate) struct ContextGauge {
    /// The latest request whose count kept up with its weight.
    baseline: Option<Measurement>,
    saw_reasoning: bool,
    /// Servers drop earlier reasoning at a new message, so the next count may honestly fall.
    may_fall: bool,
    /// Some gateways leave cached tokens out of their count, which then says nothing of the context.
    counts_only_part: bool,
}

impl ContextGauge {
    pub(crate) fn note_reply(&mut self, request: Option<Measurement>, reasoned: bool) {
        self.counts_only_part |= request.is_some_and(|request| self.collapsed(request));
        if let Some(request) = request.filter(|request| self.kept_up(*request)) {
            (self.baseline, self.may_fall) = (Some(request), false);
        }
        self.saw_reasoning |= reasoned;
    }

    pub(crate) fn note_message(&mut self) {
        self.may_fall |= std::mem::take(&mut self.saw_reasoning);
    }

    /// After a compaction, counts cannot be compared with earlier ones.
    pub(crate) fn note_rewrite(&mut self) {
        self.may_fall = true;
    }

    /// A small picture counts for far fewer tokens than it weighs, which must not pass for truncation.
    pub(crate) fn note_pictures(&mut self) {
        self.may_fall = true;
    }

    fn comparable(&self) -> Option<Measurement> {
        self.baseline.filter(|_| !self.may_fall)
    }

    /// Whether the provider's count has grown as much as the request has since the baseline.
    fn kept_up(&self, request: Measurement) -> bool {
        let Some(baseline) = self.comparable() else { return true };
        // A count that is a power of two is likely the size of a context that the server has cut the request to, so
        // less is needed to suspect that.
        let bytes_per_token = match request.tokens.is_power_of_two() {
            true => UNLIKELY_BYTES_PER_TOKEN,
            false => IMPOSSIBLE_BYTES_PER_TOKEN,
        };
        let more_tokens = request.tokens.saturating_sub(baseline.tokens);
        more_tokens.saturating_mul(bytes_per_token)
            >= request.weight.saturating_sub(baseline.weight)
    }

    /// Whether the count has fallen so far that it must leave something out, such as cached tokens. Truncation cannot
    /// explain that, since a server that truncates keeps as much as fits.
    fn collapsed(&self, request: Measurement) -> bool {
        self.comparable().is_some_and(|baseline| {
            request.weight >= baseline.weight && request.tokens < baseline.tokens / 4
        })
    }

    /// The size of the server's context, if this count shows that it dropped part of the request.
    pub(crate) fn truncated_to(&self, request: Measurement) -> Option<u64> {
        if self.baseline.is_none() && !self.may_fall {
            let is_at_a_limit = request.tokens.is_power_of_two()
                && request.tokens >= SMALLEST_WINDOW
                && request.weight / UNLIKELY_BYTES_PER_TOKEN > request.tokens;
            return is_at_a_limit.then_some(request.tokens);
        }
        let baseline = self.baseline.filter(|_| !self.counts_only_part)?;
        let stalled = !self.kept_up(request)
            && !self.collapsed(request)
            && request.weight.saturating_sub(baseline.weight) >= SIGNIFICANT_GROWTH
            && request.tokens >= SMALLEST_WINDOW
            && request.weight / 2 > request.tokens;
        stalled.then_some(request.tokens.max(baseline.tokens))
    }

    /// The tokens in a request of this weight.
    pub(crate) fn estimate(&self, weight: u64) -> u64 {
        match self.baseline {
            None => weight / BYTES_PER_TOKEN,
            Some(known) => match weight.checked_sub(known.weight) {
                Some(added) => known.tokens.saturating_add(added / BYTES_PER_TOKEN),
                None => known.tokens.saturating_mul(weight) / known.weight,
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn size(weight: u64, tokens: u64) -> Measurement {
        Measurement { weight, tokens }
    }

    #[test]
    fn a_count_that_stalls_over_several_small_steps_is_noticed() {
        let mut gauge = ContextGauge::default();
        gauge.note_reply(Some(size(16_000, 4090)), false);
        for (weight, tokens) in [(16_700, 4000), (17_400, 4080)] {
            assert_eq!(gauge.truncated_to(size(weight, tokens)), None);
            gauge.note_reply(Some(size(weight, tokens)), false);
        }
        assert_eq!(gauge.truncated_to(size(18_100, 3900)), Some(4090));
        assert_eq!(gauge.truncated_to(size(18_100, 4500)), None);
    }

    #[test]
    fn a_count_that_rises_to_a_round_size_and_no_further_is_noticed_at_once() {
        let mut gauge = ContextGauge::default();
        gauge.note_reply(Some(size(12_000, 3000)), false);
        assert_eq!(gauge.truncated_to(size(30_000, 4096)), Some(4096));
        assert_eq!(gauge.truncated_to(size(16_000, 4096)), None);
    }

    #[test]
    fn a_first_request_that_is_cut_to_a_round_size_is_noticed() {
        assert_eq!(ContextGauge::default().truncated_to(size(38_000, 4096)), Some(4096));
        assert_eq!(ContextGauge::default().truncated_to(size(16_000, 4096)), None);
    }

    #[test]
    fn a_gateway_that_counts_only_uncached_tokens_is_not_taken_to_truncate() {
        let mut gauge = ContextGauge::default();
        gauge.note_reply(Some(size(20_000, 5000)), false);
        for (weight, tokens) in [(24_500, 1100), (36_000, 3000)] {
            assert_eq!(gauge.truncated_to(size(weight, tokens)), None);
            gauge.note_reply(Some(size(weight, tokens)), false);
        }
    }

    #[test]
    fn a_count_may_fall_when_a_new_message_drops_earlier_reasoning() {
        for (reasoned, window) in [(true, None), (false, Some(9000))] {
            let mut gauge = ContextGauge::default();
            gauge.note_reply(Some(size(16_000, 9000)), reasoned);
            gauge.note_message();
            assert_eq!(gauge.truncated_to(size(20_000, 5000)), window);
        }
    }
}
