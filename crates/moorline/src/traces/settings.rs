//! OpenTelemetry's standard variables.

use std::{collections::BTreeMap, time::Duration};

use percent_encoding::percent_decode_str;
use reqwest::{
    Url,
    header::{HeaderMap, HeaderName, HeaderValue},
};

use super::TraceError;
use crate::Environment;

pub(super) struct OtelSettings {
    pub(super) url: Url,
    pub(super) headers: HeaderMap,
    pub(super) timeout: Duration,
    /// Between two looks at a running task's journal.
    pub(super) delay: Duration,
    pub(super) resource: BTreeMap<String, String>,
    pub(super) has_content: bool,
}

/// A variable's name and value.
type Variable = (String, String);

fn variable(environment: &Environment, name: &str) -> Option<Variable> {
    Some((name.into(), environment.get(name)?.trim().into()))
}

/// The one for traces wins over the one for all signals.
pub(super) fn of_exporter(environment: &Environment, suffix: &str) -> Option<Variable> {
    let named = |signal| variable(environment, &format!("OTEL_EXPORTER_OTLP_{signal}{suffix}"));
    named("TRACES_").or_else(|| named(""))
}

fn is_one_of(environment: &Environment, name: &str, words: &[&str]) -> bool {
    variable(environment, name)
        .is_some_and(|(_, value)| words.contains(&&*value.to_ascii_lowercase()))
}

/// The error says why traces are off.
pub(super) fn endpoint(environment: &Environment) -> Result<Variable, &'static str> {
    let exporters = environment.get("OTEL_TRACES_EXPORTER").map(|names| names.to_ascii_lowercase());
    if is_one_of(environment, "OTEL_SDK_DISABLED", &["true"]) {
        Err("OTEL_SDK_DISABLED is true")
    } else if exporters.is_some_and(|names| names.split(',').all(|name| name.trim() != "otlp")) {
        Err("OTEL_TRACES_EXPORTER does not name otlp")
    } else {
        of_exporter(environment, "ENDPOINT")
            .ok_or("no collector is set; set OTEL_EXPORTER_OTLP_ENDPOINT to its URL, such as http://localhost:4318")
    }
}

impl OtelSettings {
    /// No error quotes a URL or a header, which may hold a key.
    pub(super) fn of(environment: &Environment) -> Result<Self, TraceError> {
        let endpoint = endpoint(environment).map_err(|why| TraceError::Settings(why.into()))?;
        if let Some((name, protocol)) = of_exporter(environment, "PROTOCOL")
            && !protocol.eq_ignore_ascii_case("http/protobuf")
        {
            return Err(invalid(
                &name,
                &format!("is {protocol:?}, but only http/protobuf is supported"),
            ));
        }
        let listed = variable(environment, "OTEL_RESOURCE_ATTRIBUTES");
        let mut resource = BTreeMap::from([("service.name".into(), "moorline".into())]);
        resource.extend(listed.as_ref().map(pairs).transpose()?.into_iter().flatten());
        resource.extend(
            variable(environment, "OTEL_SERVICE_NAME")
                .map(|(_, name)| ("service.name".into(), name)),
        );
        let capture = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT";
        Ok(Self {
            url: url(&endpoint)?,
            headers: of_exporter(environment, "HEADERS")
                .as_ref()
                .map(headers)
                .transpose()?
                .unwrap_or_default(),
            timeout: milliseconds(of_exporter(environment, "TIMEOUT"), 10_000),
            delay: milliseconds(variable(environment, "OTEL_BSP_SCHEDULE_DELAY"), 5000),
            resource,
            has_content: is_one_of(environment, capture, &["true", "span_only", "span_and_event"]),
        })
    }
}

fn invalid(name: &str, why: &str) -> TraceError {
    TraceError::Settings(format!("{name} {why}"))
}

fn url((name, text): &Variable) -> Result<Url, TraceError> {
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let mut url = url.ok_or_else(|| invalid(name, "is not an http:// or https:// URL"))?;
    if !name.contains("TRACES") {
        url.set_path(&format!("{}/v1/traces", url.path().trim_end_matches('/')));
    }
    Ok(url)
}

fn pairs((name, text): &Variable) -> Result<Vec<(String, String)>, TraceError> {
    let decode =
        |text: &str| Some(percent_decode_str(text.trim()).decode_utf8().ok()?.into_owned());
    let pair = |item: &str| {
        let (key, value) = item.split_once('=').filter(|(key, _)| !key.trim().is_empty())?;
        decode(key).zip(decode(value))
    };
    let pairs: Option<_> =
        text.split(',').filter(|item| !item.trim().is_empty()).map(pair).collect();
    pairs.ok_or_else(|| invalid(name, "is not a list such as key=value,other=value"))
}

fn headers(variable: &Variable) -> Result<HeaderMap, TraceError> {
    let header = |(name, value): (String, String)| {
        let mut value = HeaderValue::try_from(value).ok()?;
        value.set_sensitive(true);
        Some((HeaderName::try_from(name).ok()?, value))
    };
    let headers: Option<_> = pairs(variable)?.into_iter().map(header).collect();
    headers.ok_or_else(|| invalid(&variable.0, "has a name or value that no header may have"))
}

/// The standard says to go on with the default after a bad number.
fn milliseconds(variable: Option<Variable>, default: u32) -> Duration {
    let given = variable.and_then(|(name, text)| {
        let number = text.parse::<u32>().ok().filter(|&number| number > 0);
        if number.is_none() {
            tracing::warn!(name, "ignoring what is not a positive number of milliseconds");
        }
        number
    });
    Duration::from_millis(given.unwrap_or(default).into())
}

#[test]
fn only_the_general_endpoint_gets_the_path_and_no_error_quotes_a_header() {
    let general =
        Environment::default().with("OTEL_EXPORTER_OTLP_ENDPOINT", "http://localhost:1/otlp/");
    let url = |environment| OtelSettings::of(&environment).unwrap().url.to_string();
    assert_eq!(url(general.clone()), "http://localhost:1/otlp/v1/traces");
    let own =
        general.clone().with("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "http://localhost:2/spans");
    assert_eq!(url(own), "http://localhost:2/spans");
    let refusal = OtelSettings::of(&general.with("OTEL_EXPORTER_OTLP_HEADERS", "Bearer hunter2"))
        .err()
        .unwrap();
    assert!(!refusal.to_string().contains("hunter2"), "{refusal}");
}
