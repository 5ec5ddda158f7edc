//! The shipped prices. Their date and sources are on [`PriceList::vendors`](crate::PriceList::vendors).

use super::Price;

#[rustfmt::skip]
pub(super) const VENDORS: &[(&str, Price)] = &[
    ("claude-opus-5-6", anthropic(4.0, 20.0, 0.2, 5.0, 8.0)),
    ("claude-opus-5-5", anthropic(4.0, 20.0, 0.2, 5.0, 8.0)),
    ("claude-opus-5", anthropic(5.0, 25.0, 0.5, 6.25, 10.0)),
    ("claude-opus-4-8", anthropic(5.0, 25.0, 0.5, 6.25, 10.0)),
    ("claude-opus-4-7", anthropic(5.0, 25.0, 0.5, 6.25, 10.0)),
    ("claude-opus-4-6", anthropic(5.0, 25.0, 0.5, 6.25, 10.0)),
    ("claude-fable-5-2", anthropic(8.0, 40.0, 0.2, 10.0, 16.0)),
    ("claude-fable-5-1", anthropic(10.0, 50.0, 0.25, 12.5, 20.0)),
    ("claude-sonnet-5-5", anthropic(2.0, 10.0, 0.1, 2.5, 4.0)),
    ("claude-sonnet-5", anthropic(2.0, 10.0, 0.2, 2.5, 4.0)),
    ("claude-sonnet-4-6", anthropic(3.0, 15.0, 0.3, 3.75, 6.0)),
    ("claude-sonnet-4-5", anthropic(3.0, 15.0, 0.3, 3.75, 6.0)),
    ("claude-haiku-5-5", anthropic(0.1, 0.5, 0.01, 0.125, 0.2).with_long_context(100_000, anthropic(0.5, 2.5, 0.05, 0.625, 1.0))),
    ("claude-haiku-4-5", anthropic(1.0, 5.0, 0.1, 1.25, 2.0)),
    ("gpt-6.3-astra", priced_writes(8.0, 40.0, 0.4, 10.0).with_long_context(272_000, priced_writes(16.0, 60.0, 0.8, 20.0))),
    ("gpt-6.2-astra", priced_writes(8.0, 40.0, 0.4, 10.0).with_long_context(272_000, priced_writes(16.0, 60.0, 0.8, 20.0))),
    ("gpt-6.2-sol", priced_writes(2.0, 10.0, 0.1, 2.5).with_long_context(272_000, priced_writes(4.0, 15.0, 0.2, 5.0))),
    ("gpt-6.1-sol", priced_writes(2.0, 10.0, 0.1, 2.5).with_long_context(272_000, priced_writes(4.0, 15.0, 0.2, 5.0))),
    ("gpt-6.1-terra", priced_writes(1.0, 5.0, 0.05, 1.25).with_long_context(272_000, priced_writes(2.0, 7.5, 0.1, 2.5))),
    ("gpt-6-astra", priced_writes(10.0, 50.0, 1.0, 12.5).with_long_context(272_000, priced_writes(20.0, 75.0, 2.0, 25.0))),
    ("gpt-6-sol", priced_writes(2.0, 10.0, 0.2, 2.5).with_long_context(272_000, priced_writes(4.0, 15.0, 0.4, 5.0))),
    ("gpt-6-luna", priced_writes(0.1, 0.5, 0.01, 0.125).with_long_context(272_000, priced_writes(0.2, 0.75, 0.02, 0.25))),
    ("gpt-5.5", plain_writes(5.0, 30.0, 0.5).with_long_context(272_000, plain_writes(10.0, 45.0, 1.0))),
    ("gpt-5.4", plain_writes(2.5, 15.0, 0.25).with_long_context(272_000, plain_writes(5.0, 22.5, 0.5))),
    ("gpt-5.4-mini", plain_writes(0.75, 4.5, 0.075)),
    ("gpt-5.3-codex", plain_writes(1.75, 14.0, 0.175)),
    ("gemini-3.5-flash", plain_writes(1.5, 9.0, 0.15)),
    ("gemini-3.5-flash-lite", plain_writes(0.3, 2.5, 0.03)),
    ("gemini-3.1-pro-preview", plain_writes(2.0, 12.0, 0.2).with_long_context(200_000, plain_writes(4.0, 18.0, 0.4))),
    ("gemini-3.1-pro-preview-customtools", plain_writes(2.0, 12.0, 0.2).with_long_context(200_000, plain_writes(4.0, 18.0, 0.4))),
    ("gemini-3.1-flash-lite", plain_writes(0.25, 1.5, 0.025)),
    ("gemini-3-flash-preview", plain_writes(0.5, 3.0, 0.05)),
    ("gemini-2.5-pro", plain_writes(1.25, 10.0, 0.125).with_long_context(200_000, plain_writes(2.5, 15.0, 0.25))),
    ("gemini-2.5-flash", plain_writes(0.3, 2.5, 0.03)),
    ("gemini-2.5-flash-lite", plain_writes(0.1, 0.4, 0.01)),
];

/// Writing to the cache costs the same as other input.
const fn plain_writes(input: f64, output: f64, read: f64) -> Price {
    priced_writes(input, output, read, input)
}

const fn priced_writes(input: f64, output: f64, read: f64, write: f64) -> Price {
    Price::new(input, output).with_cache(read, write)
}

const fn anthropic(input: f64, output: f64, read: f64, write: f64, hour_write: f64) -> Price {
    priced_writes(input, output, read, write).with_hour_cache_write(hour_write)
}
