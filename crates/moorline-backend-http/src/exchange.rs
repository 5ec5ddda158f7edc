//! Getting one reply: credentials, the request, its stream, and retries.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use moorline_backend::{EventKind, SessionId, Trouble, Usage};
use reqwest::Response;
use reqwest::header::{HeaderMap, HeaderValue};
use tokio::time::{sleep, timeout};
use tracing::field::Empty;
use tracing::{Instrument, Level, Span};

use crate::catalog::{self, Catalog};
use crate::clip::clip;
use crate::codex_auth::AuthError;
use crate::codex_auth::account_of;
use crate::config::Config;
use crate::control::Control;
use crate::endpoint::Credentials;
use crate::failure::{Failure, FailureKind};
use crate::network::{body_up_to, describe, small_body};
use crate::provider::Provider;
use crate::redact::Redactor;
use crate::retry::retry_after;
use crate::wire::{Decoded, Reader, WireVariant};

const MAX_MESSAGE_BYTES: usize = 2000;
/// How long the end of a body may lag its last event before the connection is given up on.
const REUSE_GRACE: Duration = Duration::from_millis(50);
const CATALOG_TIMEOUT: Duration = Duration::from_secs(30);
const REQUEST_ID_HEADERS: [&str; 5] =
    ["request-id", "x-request-id", "x-oai-request-id", "apim-request-id", "x-amzn-requestid"];
/// Of a reply, no more than this is held for the log.
const MAX_LOGGED_BYTES: usize = 4 << 20;

/// Whether a reply's text is shown as it streams.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Deltas {
    Shown,
    Hidden,
}

/// A request for a reply.
pub(crate) struct ModelRequest<'a> {
    pub(crate) model: &'a str,
    pub(crate) variant: WireVariant,
    pub(crate) body: Bytes,
    pub(crate) deltas: Deltas,
}

#[derive(Clone, Copy)]
enum Route<'a> {
    Reply(&'a ModelRequest<'a>),
    Catalog,
}

/// One session's connection to its provider.
pub(crate) struct Exchange {
    config: Config,
    session: SessionId,
    /// Masks the key, or the access token last used.
    pub(crate) redactor: Redactor,
    /// Whether the latest attempt streamed any text to the reader.
    pub(crate) showed_text: bool,
    /// Whether the reader is told before each request.
    pub(crate) is_metered: bool,
    /// What the latest attempt had used when its stream was last read.
    used: Usage,
    /// What the provider calls the latest attempt.
    request_id: Option<String>,
}

impl Exchange {
    pub(crate) fn new(config: Config, session: SessionId) -> Self {
        let key = match &config.endpoint.credentials {
            Credentials::Key(key) | Credentials::Bearer(key) => Some(key.as_str()),
            Credentials::None | Credentials::Codex(_) => None,
        };
        let redactor = Redactor::new(&config.endpoint, key);
        Self {
            config,
            session,
            redactor,
            is_metered: false,
            used: Usage::default(),
            showed_text: false,
            request_id: None,
        }
    }

    /// Makes the request, with retries, and returns the whole reply.
    pub(crate) async fn ask(
        &mut self,
        model_request: ModelRequest<'_>,
        control: &Control,
    ) -> Result<Decoded, Failure> {
        let mut attempt = 0;
        loop {
            attempt += 1;
            if self.is_metered {
                control.emit(EventKind::Requesting).await;
            }
            let span = tracing::info_span!(
                "request",
                provider = self.config.endpoint.provider().as_str(),
                model = model_request.model,
                attempt,
                status = Empty,
                request_id = Empty,
            );
            match self.attempt(&model_request, control).instrument(span.clone()).await {
                // A metered session must count every request, whoever reads it. The engine makes a looser check of its
                // own, for backends that cannot tell this at once.
                Ok(Decoded { usage, .. }) if self.is_metered && usage.total() == 0 => {
                    let why = "the provider does not say what a request has used, so a cost budget cannot be kept";
                    return Err(Failure::new(FailureKind::Fatal, why));
                }
                Ok(mut decoded) => {
                    let (usage, stop) = (decoded.usage, decoded.reply.stop);
                    tracing::debug!(parent: &span, ?usage, ?stop, "the model replied");
                    decoded.reply.redact(&self.redactor.secrets);
                    return Ok(decoded);
                }
                Err(failure) => {
                    let failure = span.in_scope(|| self.masked_and_logged(failure));
                    drop(span);
                    // A reply that broke off is paid for too.
                    if self.is_metered && self.used.total() > 0 {
                        let cost_usd = self.config.cost(model_request.model, self.used);
                        control
                            .emit(EventKind::spent(
                                Some(model_request.model.into()),
                                self.used,
                                cost_usd,
                            ))
                            .await;
                    }
                    self.wait_to_retry(failure, attempt, control).await?;
                }
            }
        }
    }

    /// Codex's list of models, in one attempt.
    pub(crate) async fn catalog(&mut self) -> Result<Arc<Catalog>, Failure> {
        if let Some(catalog) = self.config.catalog.get() {
            return Ok(catalog);
        }
        let response = self
            .successful_response(Route::Catalog)
            .await
            .map_err(|f| self.masked_and_logged(f))?;
        let body = body_up_to(catalog::MAX_BYTES, response, CATALOG_TIMEOUT).await;
        let catalog = serde_json::from_slice(&body).map_err(|error| {
            self.masked_and_logged(Failure::transient(format!(
                "the list of models is not valid: {error}"
            )))
        })?;
        let catalog = Arc::new(catalog);
        self.config.catalog.set(Arc::clone(&catalog));
        Ok(catalog)
    }

    /// Masks, shortens and logs the failure of one attempt.
    fn masked_and_logged(&self, mut failure: Failure) -> Failure {
        failure.message = clip(&self.redactor.message(&failure.message), MAX_MESSAGE_BYTES).into();
        if let Some(id) = &self.request_id {
            failure.message.push_str(&format!(" [request id {id}]"));
        }
        tracing::debug!(kind = ?failure.kind, error = failure.message, "the request failed");
        failure
    }

    /// Returns once the next attempt is due, or gives the failure back as the last one.
    pub(crate) async fn wait_to_retry(
        &self,
        failure: Failure,
        attempt: u32,
        control: &Control,
    ) -> Result<(), Failure> {
        let delay = self.config.retry.delay(attempt, &failure);
        let Some(delay) = delay.filter(|_| failure.kind == FailureKind::Transient) else {
            return Err(self.explain(failure, attempt));
        };
        let delay_ms = delay.as_millis().try_into().unwrap_or(u64::MAX);
        control.emit(EventKind::retry(attempt, delay_ms, failure.message)).await;
        sleep(delay).await;
        Ok(())
    }

    /// Adds where the failure came from, and what the user can do.
    fn explain(&self, failure: Failure, attempts: u32) -> Failure {
        let endpoint = &self.config.endpoint;
        let wait = failure.retry_after.map(|wait| wait.as_secs_f64().ceil());
        let advice = match (failure.kind, &endpoint.credentials, wait) {
            (FailureKind::Trouble(Trouble::Auth), Credentials::Codex(_), _) => String::new(),
            (FailureKind::Trouble(Trouble::Auth), Credentials::Bearer(_), _) => {
                "; check ANTHROPIC_AUTH_TOKEN".into()
            }
            (FailureKind::Trouble(Trouble::Auth), ..) => {
                match endpoint.provider().vendor_variables() {
                    Some((variable, _)) => format!("; check {variable} or MOORLINE_API_KEY"),
                    None => "; check MOORLINE_API_KEY".into(),
                }
            }
            (FailureKind::Trouble(Trouble::Quota), _, Some(wait)) => {
                format!("; the limit resets in {} min", (wait / 60.0).ceil())
            }
            (FailureKind::Transient, _, Some(wait)) => format!("; it asks for a wait of {wait} s"),
            (FailureKind::Transient, _, None) => format!("; gave up after attempt {attempts}"),
            _ => String::new(),
        };
        let url = self.redactor.message(&endpoint.url());
        Failure { message: format!("{} ({url}{advice})", failure.message), ..failure }
    }

    async fn attempt(
        &mut self,
        model_request: &ModelRequest<'_>,
        control: &Control,
    ) -> Result<Decoded, Failure> {
        (self.showed_text, self.used) = (false, Usage::default());
        let response = self.successful_response(Route::Reply(model_request)).await?;
        let mut logged = tracing::enabled!(Level::TRACE).then(Vec::new);
        let outcome = self.read(response, model_request, &mut logged, control).await;
        if let Some(body) = logged {
            self.log_stream(&body, &outcome);
        }
        outcome
    }

    /// Logs the response. If the model has repeated a key, the decoded reply is logged instead: in the stream the key
    /// is split between events, where masking would miss it.
    fn log_stream(&self, body: &[u8], outcome: &Result<Decoded, Failure>) {
        let Ok(Decoded { reply, .. }) = outcome else {
            let last_line = body.trim_ascii_end().rsplit(|byte| *byte == b'\n').next();
            return self.log_body("end of the response", last_line.unwrap_or_default());
        };
        let whole = format!("{reply:?}");
        let holds_secret = self.redactor.message(&whole) != whole;
        self.log_body("response", if holds_secret { whole.as_bytes() } else { body });
    }

    fn log_body(&self, of: &str, body: &[u8]) {
        tracing::trace!(body = self.redactor.message(&String::from_utf8_lossy(body)), "{of} body");
    }

    /// A response whose status says that it holds what was asked for.
    async fn successful_response(&mut self, route: Route<'_>) -> Result<Response, Failure> {
        self.request_id = None;
        let response = self.send_with_credentials(route).await?;
        let (status, headers) = (response.status(), response.headers());
        let id = REQUEST_ID_HEADERS.iter().find_map(|name| headers.get(*name)?.to_str().ok());
        self.request_id = id.map(|id| format!("{:.128}", self.redactor.message(id)));
        if matches!(route, Route::Reply(_)) {
            let span = Span::current();
            span.record("status", status.as_u16()).record("request_id", self.request_id.as_deref());
        }
        if status.is_success() {
            return Ok(response);
        }
        let asked = retry_after(headers);
        let should_retry = headers.get("x-should-retry").map(|value| value == "true");
        let body = small_body(response, self.config.idle_timeout).await;
        self.log_body("response", &body);
        let failure = Failure::from_response(status.as_u16(), &body);
        let kind = match (failure.kind, should_retry) {
            (FailureKind::Transient, Some(false)) => FailureKind::Trouble(Trouble::Provider),
            (FailureKind::Fatal, Some(true)) => FailureKind::Transient,
            (kind, _) => kind,
        };
        Err(Failure { kind, retry_after: asked.or(failure.retry_after), ..failure })
    }

    async fn send_with_credentials(&mut self, route: Route<'_>) -> Result<Response, Failure> {
        let endpoint = Arc::clone(&self.config.endpoint);
        let auth = match &endpoint.credentials {
            Credentials::None => return self.send(route, None, None).await,
            Credentials::Key(key) | Credentials::Bearer(key) => {
                return self.send(route, Some(key), None).await;
            }
            Credentials::Codex(auth) => auth,
        };
        // After a 401, first a token that another process has stored since, then a refreshed one.
        let mut rejected = None;
        for _ in 0..3 {
            let tokens = auth.tokens(rejected.as_deref()).await?;
            self.redactor = Redactor::new(&endpoint, Some(&tokens.access_token));
            let response = self.send(route, Some(&tokens.access_token), tokens.account_id).await?;
            if response.status() != 401 {
                return Ok(response);
            }
            tracing::debug!(refreshed = tokens.refreshed, "Codex refused an access token");
            if tokens.refreshed {
                break;
            }
            rejected = Some(tokens.access_token);
        }
        Err(AuthError::SignedOut("Codex refuses the sign-in (HTTP 401)".into()).into())
    }

    async fn send(
        &self,
        route: Route<'_>,
        key: Option<&str>,
        account: Option<String>,
    ) -> Result<Response, Failure> {
        let (url, idle) = (&self.config.endpoint.url, self.config.idle_timeout);
        let client = self.config.client();
        let client =
            client.map_err(|why| Failure::new(FailureKind::Trouble(Trouble::Provider), why))?;
        let (request, idle) = match route {
            Route::Reply(model_request) => {
                self.log_body("request", &model_request.body);
                (client.post(url.clone()).body(model_request.body.clone()), idle)
            }
            Route::Catalog => (client.get(Catalog::url(url)), idle.min(CATALOG_TIMEOUT)),
        };
        match timeout(idle, request.headers(self.headers(route, key, account)).send()).await {
            Ok(sent) => sent.map_err(|e| Failure::transient(format!("no answer: {}", describe(e)))),
            Err(_) => Err(idle_failure(idle)),
        }
    }

    fn headers(&self, route: Route, key: Option<&str>, account: Option<String>) -> HeaderMap {
        let (endpoint, mut headers) = (&self.config.endpoint, HeaderMap::new());
        let mut add = |name: &'static str, value: &str| match HeaderValue::from_str(value) {
            Ok(mut value) => {
                value.set_sensitive(name == "authorization" || name.ends_with("api-key"));
                headers.insert(name, value);
            }
            // Only a session id can fail here, and it is a mere hint to the provider's cache.
            Err(error) => tracing::debug!(name, %error, "a header was left out"),
        };
        if let Route::Reply(model_request) = route {
            add("content-type", "application/json");
            add("accept", "text/event-stream, application/json");
            if model_request.variant.lite {
                add("x-openai-internal-codex-responses-lite", "true");
            }
        }
        if let Some((name, value)) = key.map(|key| endpoint.key_header(key)) {
            add(name, &value);
        }
        if endpoint.provider() == Provider::Anthropic {
            add("anthropic-version", "2023-06-01");
        } else if endpoint.provider() == Provider::Codex {
            add("originator", "moorline");
            add("session-id", self.session.as_str());
            if let Some(account) = account.or_else(|| account_of(key?)) {
                add("chatgpt-account-id", &account);
            }
        }
        for header in &endpoint.headers {
            headers.insert(header.name.clone(), header.encoded.clone());
        }
        headers
    }

    async fn read(
        &mut self,
        mut response: Response,
        model_request: &ModelRequest<'_>,
        logged: &mut Option<Vec<u8>>,
        control: &Control,
    ) -> Result<Decoded, Failure> {
        let idle = self.config.idle_timeout;
        let mut reader = Reader::new(model_request.variant.wire);
        let mut held = String::new();
        let broken = loop {
            let chunk = match timeout(idle, response.chunk()).await {
                Ok(Ok(Some(chunk))) => chunk,
                Ok(Ok(None)) => break None,
                Ok(Err(e)) => {
                    break Some(Failure::transient(format!("the stream broke: {}", describe(e))));
                }
                Err(_) => break Some(idle_failure(idle)),
            };
            if let Some(logged) = logged.as_mut().filter(|logged| logged.len() < MAX_LOGGED_BYTES) {
                logged.extend_from_slice(&chunk);
            }
            let pushed = reader.push(&chunk);
            self.used = reader.usage_so_far();
            for piece in std::mem::take(&mut reader.deltas) {
                if model_request.deltas == Deltas::Shown {
                    self.showed_text = true;
                    held.push_str(&piece);
                    show(self.redactor.secrets.release(&mut held), control).await;
                }
            }
            pushed?;
            if reader.is_over() {
                if !matches!(timeout(REUSE_GRACE, response.chunk()).await, Ok(Ok(None))) {
                    tracing::trace!(
                        "the body did not end with the reply; its connection is dropped"
                    );
                }
                break None;
            }
        };
        // A connection that breaks after the reply is known to be whole has cost nothing.
        if let Some(broken) = &broken {
            tracing::debug!(error = broken.message, "the response broke off");
        }
        let decoded = reader.finish().map_err(|failure| match failure.kind {
            FailureKind::Transient => broken.unwrap_or(failure),
            _ => failure,
        })?;
        show(held, control).await;
        Ok(decoded)
    }
}

async fn show(text: String, control: &Control) {
    if !text.is_empty() {
        control.emit(EventKind::TextDelta { text }).await;
    }
}

fn idle_failure(idle: Duration) -> Failure {
    Failure::transient(format!("timed out: the provider sent nothing for {idle:?}"))
}

impl From<AuthError> for Failure {
    fn from(error: AuthError) -> Self {
        match error {
            AuthError::Issuer(_) => Self::transient(error.to_string()),
            _ => Self::new(FailureKind::Trouble(Trouble::Auth), error.to_string()),
        }
    }
}
