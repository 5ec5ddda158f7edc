//! Small phrases that several views share.

use std::time::{Duration, UNIX_EPOCH};

use anstyle::Style;
use moorline::Agent;
use moorline_backend::Usage;
use moorline_engine::{Ending, Pause, State};

use super::call::end_of_output;
use crate::output::{ACCENT, BAD, GOOD, WARN, excerpt, safe, styled};

pub(crate) fn labelled(style: Style, label: &str, text: &str) -> String {
    format!("{} {}", styled(style, format_args!("{label}:")), safe(text.trim_end()))
}

pub(crate) fn describe_usage(usage: Usage, cost_usd: Option<f64>) -> String {
    let cached = usage.cache_read_tokens.saturating_add(usage.cache_write_tokens);
    let cached = if cached > 0 { format!(", {cached} cached") } else { String::new() };
    let cost = cost_usd.map(|cost| format!(", ${cost:.4}")).unwrap_or_default();
    format!("{} tokens in, {} out{cached}{cost}", usage.input_tokens, usage.output_tokens)
}

pub(super) fn describe_check(attempt: u32, passed: bool, output: &str, width: usize) -> String {
    if passed {
        return styled(GOOD, "the check passed");
    }
    let heading = styled(WARN, format_args!("the check failed (attempt {attempt}):"));
    [vec![heading], end_of_output(output, true, width)].concat().join("\n")
}

pub(super) fn describe_wait(until_ms: u64, because: &Pause) -> String {
    labelled(WARN, &format!("waiting until {}", describe_time(until_ms)), &because.error)
}

pub(crate) fn describe_pause(pause: &Pause) -> String {
    labelled(WARN, &format!("paused ({})", pause.code), &pause.error)
}

pub(crate) fn describe_time(unix_ms: u64) -> String {
    /// The end of the year 9999, past which no date can be written.
    const LAST_MS: u64 = 253_402_300_799_000;
    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_millis(unix_ms.min(LAST_MS)))
        .to_string()
}

pub(crate) fn state_style(state: State) -> Style {
    match state {
        State::Settled(Ending::Succeeded) => GOOD,
        State::Settled(Ending::Failed) => BAD,
        State::Running => ACCENT,
        _ => WARN,
    }
}

/// Its name, backend, model and endpoint, as far as it has them.
pub(crate) fn describe_agent(agent: &Agent) -> String {
    let options = agent.options();
    let setting = |name| options.provisioner.get(name)?.as_str();
    let backend = setting("backend").or(Some("http"));
    let names = [
        options.agent.as_deref(),
        backend,
        options.model.as_deref().or(Some("its default model")),
        setting("base_url"),
    ];
    excerpt(&Vec::from_iter(names.into_iter().flatten()).join(", "), 200)
}
