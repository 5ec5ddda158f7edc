use std::time::{Duration, SystemTime};

use reqwest::header::HeaderMap;

/// How often, and after how long, a failed request is made again.
///
/// By default there are four retries, after 0.5 s doubling up to 8 s, less up to a quarter of
/// jitter. A provider's `Retry-After` replaces the backoff, up to two minutes.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[must_use]
pub struct RetryPolicy {
    max_retries: u32,
    first_delay: Duration,
    max_delay: Duration,
    max_retry_after: Duration,
}

impl Default for RetryPolicy {
    fn default() -> Self {
        Self {
            max_retries: 4,
            first_delay: Duration::from_millis(500),
            max_delay: Duration::from_secs(8),
            max_retry_after: Duration::from_secs(120),
        }
    }
}

impl RetryPolicy {
    /// Sets how many times one request may be repeated.
    pub fn with_max_retries(self, max_retries: u32) -> Self {
        Self { max_retries, ..self }
    }

    /// Sets the first delay, and the longest that doubling it may reach.
    pub fn with_backoff(self, first_delay: Duration, max_delay: Duration) -> Self {
        Self { first_delay, max_delay, ..self }
    }

    /// Sets the longest `Retry-After` that is waited out. A longer one ends the turn as troubled.
    pub fn with_max_retry_after(self, max_retry_after: Duration) -> Self {
        Self { max_retry_after, ..self }
    }

    /// The wait before retry number `attempt`, counted from 1, or `None` to give up.
    pub(crate) fn delay(&self, attempt: u32, asked: Option<Duration>) -> Option<Duration> {
        if attempt > self.max_retries {
            return None;
        }
        if let Some(asked) = asked {
            return (asked <= self.max_retry_after).then_some(asked);
        }
        let doubled = self.first_delay.saturating_mul(2u32.saturating_pow(attempt - 1));
        let delay = doubled.min(self.max_delay);
        Some(delay - (delay / 4).mul_f64(fastrand::f64()))
    }
}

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
        let policy = RetryPolicy::default().with_max_retries(99);
        for (attempt, millis) in [(1, 500), (2, 1000), (5, 8000), (99, 8000)] {
            let delay = policy.delay(attempt, None).unwrap().as_millis();
            assert!((millis * 3 / 4..=millis).contains(&delay), "{attempt}: {delay}");
        }
        assert_eq!(policy.delay(100, None), None);
    }
}
