//! Decides whether a failed request is made again, and after how long.

use std::time::{Duration, SystemTime};

use reqwest::header::HeaderMap;

use crate::failure::Failure;

const RETRIES: u32 = 4;
/// With the default backoff, these take more than a minute however the jitter falls.
const RATE_LIMIT_RETRIES: u32 = 8;

/// How often, and after how long, a failed request is made again.
///
/// By default there are four retries, after 0.5 s doubling up to 8 s, less up to a quarter of
/// jitter. A rate limit gets eight, doubling up to 32 s, which outlasts a limit that is counted by
/// the minute. A wait that the provider asks for replaces the backoff, up to two minutes.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[must_use]
pub struct RetryPolicy {
    max_retries: Option<u32>,
    first_delay: Duration,
    max_delay: Duration,
    max_rate_limit_delay: Duration,
    max_retry_after: Duration,
}

impl Default for RetryPolicy {
    fn default() -> Self {
        Self {
            max_retries: None,
            first_delay: Duration::from_millis(500),
            max_delay: Duration::from_secs(8),
            max_rate_limit_delay: Duration::from_secs(32),
            max_retry_after: Duration::from_secs(120),
        }
    }
}

impl RetryPolicy {
    /// Sets how many times one request may be repeated, for a rate limit too.
    pub fn with_max_retries(self, max_retries: u32) -> Self {
        Self { max_retries: Some(max_retries), ..self }
    }

    /// Sets the first delay, and the longest that doubling it may reach.
    pub fn with_backoff(self, first_delay: Duration, max_delay: Duration) -> Self {
        Self { first_delay, max_delay, max_rate_limit_delay: max_delay, ..self }
    }

    /// Sets the longest `Retry-After` that is waited out. A longer one ends the turn as troubled.
    pub fn with_max_retry_after(self, max_retry_after: Duration) -> Self {
        Self { max_retry_after, ..self }
    }

    /// The wait before retry number `attempt`, counted from 1, or `None` to give up.
    pub(crate) fn delay(&self, attempt: u32, failure: &Failure) -> Option<Duration> {
        let (retries, max_delay) = match failure.rate_limited {
            true => (RATE_LIMIT_RETRIES, self.max_rate_limit_delay),
            false => (RETRIES, self.max_delay),
        };
        if attempt > self.max_retries.unwrap_or(retries) {
            return None;
        }
        if let Some(asked) = failure.retry_after {
            return (asked <= self.max_retry_after).then_some(asked);
        }
        let doubled = self.first_delay.saturating_mul(2u32.saturating_pow(attempt - 1));
        let delay = doubled.min(max_delay);
        Some(delay - (delay / 4).mul_f64(fastrand::f64()))
    }
}

/// The wait that a response's headers ask for.
pub(crate) fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let header = |name| Some(headers.get(name)?.to_str().ok()?.trim());
    let number = |name, per_second: f64| {
        Duration::try_from_secs_f64(header(name)?.parse::<f64>().ok()? / per_second).ok()
    };
    number("retry-after-ms", 1000.0).or_else(|| number("retry-after", 1.0)).or_else(|| {
        let date = httpdate::parse_http_date(header("retry-after")?).ok()?;
        Some(date.duration_since(SystemTime::now()).unwrap_or_default())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn backoff_doubles_up_to_its_cap() {
        let (policy, failure) =
            (RetryPolicy::default().with_max_retries(99), Failure::transient(""));
        for (attempt, millis) in [(1, 500), (2, 1000), (5, 8000), (99, 8000)] {
            let delay = policy.delay(attempt, &failure).unwrap().as_millis();
            assert!((millis * 3 / 4..=millis).contains(&delay), "{attempt}: {delay}");
        }
        assert_eq!(policy.delay(100, &failure), None);
    }

    #[test]
    fn the_default_retries_outlast_a_limit_counted_by_the_minute() {
        let limit = Failure::from_response(429, b"");
        let waited: Duration = (1..).map_while(|n| RetryPolicy::default().delay(n, &limit)).sum();
        assert!((61..100).contains(&waited.as_secs()), "{waited:?}");
    }

    #[test]
    fn a_wait_is_read_from_wherever_the_body_has_it() {
        let bodies = [
            (r#"[{"error":{"details":[{},{"retryDelay":"12s"}]}}]"#, Some(12_000)),
            (r#"{"error":{"resets_in_seconds":7}}"#, Some(7000)),
            (r#"{"error":{"resets_at":1}}"#, Some(0)),
            (r#"{"error":{"message":"Please try again in 1.5s. Visit us."}}"#, Some(1500)),
            (r#"{"error":{"message":"Please try again in 1m30s."}}"#, Some(90_000)),
            (r#"{"error":{"message":"Please retry after 20 seconds."}}"#, Some(20_000)),
            (r#"{"error":{"message":"Try again in a while."}}"#, None),
        ];
        for (body, millis) in bodies {
            let asked = Failure::from_response(429, body.as_bytes()).retry_after;
            assert_eq!(asked, millis.map(Duration::from_millis), "{body}");
        }
    }
}
