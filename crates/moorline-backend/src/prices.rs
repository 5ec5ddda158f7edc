//! What tokens cost.

mod table;

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::Usage;

/// A model's rates, in US dollars per million tokens. Rates are taken as given, so check those that
/// come from a user.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Price {
    rates: Rates,
    /// The most input that a request may have at `rates`, and the rates beyond that.
    long_context: Option<(u64, Rates)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Rates {
    input: f64,
    output: f64,
    cache_read: f64,
    cache_write: f64,
    hour_cache_write: Option<f64>,
}

impl Price {
    /// A price at which cache reads and writes cost as much as other input.
    pub const fn new(input: f64, output: f64) -> Self {
        let rates =
            Rates { input, output, cache_read: input, cache_write: input, hour_cache_write: None };
        Self { rates, long_context: None }
    }

    /// Sets the rates for reading from and writing to the prompt cache.
    #[must_use]
    pub const fn with_cache(self, read: f64, write: f64) -> Self {
        Self { rates: Rates { cache_read: read, cache_write: write, ..self.rates }, ..self }
    }

    /// Sets the rate for cache writes that are kept for an hour. Without it they cost as others do.
    #[must_use]
    pub const fn with_hour_cache_write(self, write: f64) -> Self {
        Self { rates: Rates { hour_cache_write: Some(write), ..self.rates }, ..self }
    }

    /// Charges the whole of a request at the rates of `price` if its input, cache reads and writes
    /// included, is more than `above_tokens`. A tier of `price` itself is ignored.
    #[must_use]
    pub const fn with_long_context(self, above_tokens: u64, price: Self) -> Self {
        Self { long_context: Some((above_tokens, price.rates)), ..self }
    }

    /// The dollars for usage that may be a sum of requests, so the long-context tier never applies.
    pub fn cost(&self, usage: Usage) -> f64 {
        self.rates.cost(usage, 0)
    }

    /// The dollars for one request. `hour_cache_write_tokens` is a part of its cache writes.
    pub fn cost_of_request(&self, usage: Usage, hour_cache_write_tokens: u64) -> f64 {
        let cached = usage.cache_read_tokens.saturating_add(usage.cache_write_tokens);
        let rates = match self.long_context {
            Some((above, rates)) if usage.input_tokens.saturating_add(cached) > above => rates,
            _ => self.rates,
        };
        rates.cost(usage, hour_cache_write_tokens)
    }
}

impl Rates {
    fn cost(&self, usage: Usage, hour_writes: u64) -> f64 {
        let hour_writes = hour_writes.min(usage.cache_write_tokens);
        let parts = [
            (usage.input_tokens, self.input),
            (usage.output_tokens, self.output),
            (usage.cache_read_tokens, self.cache_read),
            (usage.cache_write_tokens - hour_writes, self.cache_write),
            (hour_writes, self.hour_cache_write.unwrap_or(self.cache_write)),
        ];
        parts.into_iter().map(|(tokens, rate)| tokens as f64 * rate).sum::<f64>() / 1e6
    }
}

/// Prices by a model's name. It is cheap to clone.
///
/// ```
/// use moorline_backend::{Price, PriceList, Usage};
///
/// let prices = PriceList::vendors().with("my-model", Price::new(2.0, 8.0));
/// let price = prices.get("local/my-model-20261201").unwrap();
/// assert_eq!(price.cost(Usage::new(500_000, 250_000)), 3.0);
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PriceList {
    own: Arc<BTreeMap<String, Price>>,
    shipped: &'static [(&'static str, Price)],
}

impl PriceList {
    /// A list with no prices.
    pub fn new() -> Self {
        Self::default()
    }

    /// List prices of the Anthropic, OpenAI and Google models that coding agents use, as gathered
    /// on 30 December 2026.
    ///
    /// They come from the price file of LiteLLM 1.115.1, but for `claude-opus-5-6`, which it lacks.
    /// That one is from an undated copy of Anthropic's page for the model, and its cache reads are
    /// the 5% of input that the reseller LaoZhang gives as the list price.
    ///
    /// They are the standard rates for text. Fast, priority and batch service, audio, OpenAI's
    /// 12-hour cache and fees for server-side tools are not covered. `gemini-3.8-flash` is left out,
    /// since its price was an offer that ends with 2026.
    pub fn vendors() -> Self {
        Self { shipped: table::VENDORS, ..Self::default() }
    }

    /// Adds the user's own price, which wins over any shipped one that a name also matches.
    #[must_use]
    pub fn with(mut self, model: impl Into<String>, price: Price) -> Self {
        Arc::make_mut(&mut self.own).insert(model.into(), price);
        self
    }

    /// The price under this name, else under the name without a prefix such as `openai/` or
    /// `models/`, a `[1m]`, or a date such as `-20250929`, `-2025-09-29` or `@20250929`.
    ///
    /// Nothing else is left off, so `gpt-5.5-pro` never gets the price of `gpt-5.5`.
    pub fn get(&self, model: &str) -> Option<Price> {
        let shipped = |name| self.shipped.iter().find(|(known, _)| *known == name);
        self.own(model).or_else(|| names(model).find_map(shipped).map(|(_, price)| *price))
    }

    /// Whether [`get`](Self::get) gives a price that was added by [`with`](Self::with).
    pub fn is_own(&self, model: &str) -> bool {
        self.own(model).is_some()
    }

    fn own(&self, model: &str) -> Option<Price> {
        names(model).find_map(|name| self.own.get(name)).copied()
    }
}

/// The names under which a model may be listed, the most exact first.
fn names(model: &str) -> impl Iterator<Item = &str> {
    let without_prefixes = std::iter::successors(Some(model), |name| Some(name.split_once('/')?.1));
    without_prefixes.flat_map(|name| {
        let plain = name.strip_suffix("[1m]").unwrap_or(name);
        [name, plain].into_iter().chain(without_date(plain))
    })
}

fn without_date(name: &str) -> Option<&str> {
    ["-20######", "@20######", "-20##-##-##"].into_iter().find_map(|pattern| {
        let (stem, end) = name.split_at_checked(name.len().checked_sub(pattern.len())?)?;
        let fits = |(byte, wanted): (u8, u8)| match wanted {
            b'#' => byte.is_ascii_digit(),
            _ => byte == wanted,
        };
        end.bytes().zip(pattern.bytes()).all(fits).then_some(stem)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const MILLION: u64 = 1_000_000;

    #[test]
    fn each_count_has_its_rate() {
        let usage = Usage::new(MILLION, 2 * MILLION).with_cache(4 * MILLION, 8 * MILLION);
        let plain = Price::new(3.0, 15.0);
        assert_eq!(plain.cost(usage), 3.0 + 30.0 + 12.0 + 24.0);
        let cached = plain.with_cache(0.25, 4.0);
        assert_eq!(cached.cost_of_request(usage, MILLION), 33.0 + 1.0 + 32.0);
        let hourly = cached.with_hour_cache_write(6.0);
        assert_eq!(hourly.cost(usage), 33.0 + 1.0 + 32.0);
        assert_eq!(hourly.cost_of_request(usage, MILLION), 33.0 + 1.0 + 28.0 + 6.0);
        assert_eq!(hourly.cost_of_request(usage, u64::MAX), 33.0 + 1.0 + 48.0);
    }

    #[test]
    fn the_long_tier_goes_by_one_requests_whole_input() {
        let (short, long) = (Price::new(1.0, 2.0), Price::new(10.0, 20.0));
        let price = short.with_long_context(300, long);
        let at_limit = Usage::new(100, 5000).with_cache(100, 100);
        let past_limit = at_limit.with_cache(100, 101);
        assert_eq!(price.cost_of_request(at_limit, 0), short.cost(at_limit));
        assert_eq!(price.cost_of_request(past_limit, 0), long.cost(past_limit));
        assert_eq!(price.cost(past_limit), short.cost(past_limit));
    }

    #[test]
    fn only_known_decorations_are_left_off_a_name() {
        let price = Price::new(1.0, 2.0);
        let list = PriceList::new().with("m-4.5", price);
        for name in [
            "m-4.5",
            "models/m-4.5",
            "router/vendor/m-4.5",
            "m-4.5[1m]",
            "m-4.5-20250929",
            "m-4.5-2025-09-29",
            "vendor/m-4.5@20250929[1m]",
        ] {
            assert_eq!(list.get(name), Some(price), "{name}");
        }
        for name in
            ["", "m-4", "m-4.5-pro", "m-4.5-pro-20250929", "m-4.5-12345678", "m-4.5/x", "ééééééé"]
        {
            assert_eq!(list.get(name), None, "{name}");
        }
    }

    #[test]
    fn own_prices_win_and_the_most_exact_of_them() {
        let (general, exact) = (Price::new(1.0, 1.0), Price::new(2.0, 2.0));
        let shipped = PriceList::vendors();
        let list = shipped.clone().with("gpt-5.5", general).with("azure/gpt-5.5", exact);
        assert_eq!(list.get("openai/gpt-5.5"), Some(general));
        assert_eq!(list.get("azure/gpt-5.5-2026-04-23"), Some(exact));
        assert!(list.is_own("openai/gpt-5.5") && !list.is_own("gpt-5.4") && !list.is_own("x"));
        assert_eq!(shipped.get("gpt-5.5").unwrap().cost(Usage::new(MILLION, MILLION)), 35.0);
        assert_eq!(shipped.get("gpt-5.5-pro"), None);
        assert_eq!(PriceList::new().get("gpt-5.5"), None);
    }

    #[test]
    fn each_shipped_price_is_reachable_and_its_rates_are_in_order() {
        for (name, price) in table::VENDORS {
            assert_eq!(PriceList::vendors().get(name), Some(*price), "{name}");
            let long = price.long_context.map(|(_, rates)| rates);
            assert!(long.is_none_or(|long| long.input > price.rates.input), "{name}");
            for rates in long.into_iter().chain([price.rates]) {
                let hour = rates.hour_cache_write.unwrap_or(rates.cache_write);
                let rising = [0.001, rates.cache_read, rates.input, rates.cache_write, hour];
                assert!(rising.is_sorted() && hour < rates.output, "{name}");
            }
        }
    }
}
