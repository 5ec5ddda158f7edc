//! Getting one reply: credentials, the request, its stream, and retries.

use std::time::Duration;

use bytes::Bytes;
use moorline_backend::{EventKind, SessionId, Trouble};
use reqwest::Response;
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue};
use tokio::time::{sleep, timeout};

use crate::codex_auth::account_of;
use crate::compaction::clip;
use crate::endpoint::Credentials;
use crate::failure::{Failure, Kind};
use crate::network::{describe, small_body};
use crate::redact::Redactor;
use crate::retry::retry_after;
use crate::session::Control;
use crate::wire::{Decoded, Reader, Wire};
use crate::{AuthError, HttpBackend, Provider};

const MAX_MESSAGE_BYTES: usize = 2000;
/// How long the end of a body may lag its last event before the connection is given up on.
const REUSE_GRACE: Duration = Duration::from_millis(50);

/// Whether a reply's text is shown as it streams.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Deltas {
    Shown,
    Hidden,
}

pub(crate) struct Exchange {
    backend: HttpBackend,
    session: SessionId,
    /// Masks the key, or the access token last used.
    pub(crate) redactor: Redactor,
    /// Whether the latest attempt streamed any text to the reader.
    pub(crate) showed_text: bool,
}

impl Exchange {
    pub(crate) fn new(backend: HttpBackend, session: SessionId) -> Self {
        let redactor = match &backend.endpoint.credentials {
            Credentials::Key(key) => Redactor::new(key),
            _ => Redactor::default(),
        };
        Self { backend, session, redactor, showed_text: false }
    }

    pub(crate) async fn ask(
        &mut self,
        body: String,
        deltas: Deltas,
        control: &Control,
    ) -> Result<Decoded, Failure> {
        let body = Bytes::from(body);
        let mut attempt = 0;
        loop {
            let mut failure = match self.attempt(&body, deltas, control).await {
                Ok(mut decoded) => {
                    decoded.said.redact(&self.redactor);
                    return Ok(decoded);
                }
                Err(failure) => failure,
            };
            failure.message =
                clip(&self.redactor.message(&failure.message), MAX_MESSAGE_BYTES).into();
            attempt += 1;
            let delay = self.backend.retry.delay(attempt, failure.retry_after);
            let Some(delay) = delay.filter(|_| failure.kind == Kind::Transient) else {
                return Err(self.explain(failure, attempt));
            };
            let delay_ms = delay.as_millis().try_into().unwrap_or(u64::MAX);
            control.emit(EventKind::retry(attempt, delay_ms, failure.message)).await;
            sleep(delay).await;
        }
    }

    /// Adds where the failure came from, and what the user can do.
    fn explain(&self, failure: Failure, attempts: u32) -> Failure {
        let endpoint = &self.backend.endpoint;
        let advice = match (failure.kind, &endpoint.credentials) {
            (Kind::Trouble(Trouble::Auth), Credentials::Codex(_)) => String::new(),
            (Kind::Trouble(Trouble::Auth), _) => match endpoint.provider().vendor_variables() {
                Some((variable, _)) => format!("; check {variable} or MOORLINE_API_KEY"),
                None => "; check MOORLINE_API_KEY".into(),
            },
            (Kind::Transient, _) => match failure.retry_after {
                Some(wait) => format!("; it asks for a wait of {} s", wait.as_secs_f64().ceil()),
                None => format!("; gave up after attempt {attempts}"),
            },
            _ => String::new(),
        };
        let message = format!("{} ({}{advice})", failure.message, endpoint.url());
        Failure { message: self.redactor.message(&message), ..failure }
    }

    async fn attempt(
        &mut self,
        body: &Bytes,
        deltas: Deltas,
        control: &Control,
    ) -> Result<Decoded, Failure> {
        self.showed_text = false;
        let response = self.authorized(body).await?;
        if response.status().is_success() {
            return self.read(response, deltas, control).await;
        }
        let (status, asked) = (response.status().as_u16(), retry_after(response.headers()));
        let should_retry = response.headers().get("x-should-retry").map(|value| value == "true");
        let body = small_body(response, self.backend.idle_timeout).await;
        let failure = Failure::from_response(status, &body);
        let kind = match (failure.kind, should_retry) {
            (Kind::Transient, Some(false)) => Kind::Trouble(Trouble::Provider),
            (Kind::Fatal, Some(true)) => Kind::Transient,
            (kind, _) => kind,
        };
        Err(Failure { kind, retry_after: asked, ..failure })
    }

    async fn authorized(&mut self, body: &Bytes) -> Result<Response, Failure> {
        let endpoint = std::sync::Arc::clone(&self.backend.endpoint);
        let auth = match &endpoint.credentials {
            Credentials::None => return self.send(body, None, None).await,
            Credentials::Key(key) => return self.send(body, Some(key), None).await,
            Credentials::Codex(auth) => auth,
        };
        // After a 401, first a token that another process has stored since, then a refreshed one.
        let mut rejected = None;
        for _ in 0..3 {
            let tokens = auth.tokens(rejected.as_deref()).await?;
            self.redactor = Redactor::new(&tokens.access_token);
            let response = self.send(body, Some(&tokens.access_token), tokens.account_id).await?;
            if response.status() != 401 {
                return Ok(response);
            }
            if tokens.refreshed {
                break;
            }
            rejected = Some(tokens.access_token);
        }
        Err(AuthError::SignedOut("Codex refuses the sign-in (HTTP 401)".into()).into())
    }

    async fn send(
        &self,
        body: &Bytes,
        key: Option<&str>,
        account: Option<String>,
    ) -> Result<Response, Failure> {
        let (endpoint, idle) = (&self.backend.endpoint, self.backend.idle_timeout);
        let client = self.backend.client();
        let client = client.map_err(|why| Failure::new(Kind::Trouble(Trouble::Provider), why))?;
        let request = client.post(endpoint.url.clone()).headers(self.headers(key, account));
        match timeout(idle, request.body(body.clone()).send()).await {
            Ok(sent) => sent.map_err(|e| Failure::transient(format!("no answer: {}", describe(e)))),
            Err(_) => Err(silence(idle)),
        }
    }

    fn headers(&self, key: Option<&str>, account: Option<String>) -> HeaderMap {
        let mut headers = HeaderMap::new();
        let mut add = |name: &'static str, value: &str| {
            // Only a session id can fail here, and it is a mere hint to the provider's cache.
            if let Ok(mut value) = HeaderValue::from_str(value) {
                value.set_sensitive(name == AUTHORIZATION || name == "x-api-key");
                headers.insert(name, value);
            }
        };
        add("content-type", "application/json");
        add("accept", "text/event-stream, application/json");
        let provider = self.backend.endpoint.provider();
        match (key, provider) {
            (Some(key), Provider::Anthropic) => add("x-api-key", key),
            (Some(key), _) => add("authorization", &format!("Bearer {key}")),
            (None, _) => {}
        }
        if provider == Provider::Anthropic {
            add("anthropic-version", "2023-06-01");
        } else if provider == Provider::Codex {
            add("originator", "moorline");
            add("session-id", self.session.as_str());
            if let Some(account) = account.or_else(|| account_of(key?)) {
                add("chatgpt-account-id", &account);
            }
        }
        headers
    }

    async fn read(
        &mut self,
        mut response: Response,
        deltas: Deltas,
        control: &Control,
    ) -> Result<Decoded, Failure> {
        let idle = self.backend.idle_timeout;
        let mut reader = Reader::new(Wire::of(self.backend.endpoint.provider()));
        let mut held = String::new();
        let broken = loop {
            let pushed = match timeout(idle, response.chunk()).await {
                Ok(Ok(Some(chunk))) => reader.push(&chunk),
                Ok(Ok(None)) => break None,
                Ok(Err(e)) => {
                    break Some(Failure::transient(format!("the stream broke: {}", describe(e))));
                }
                Err(_) => break Some(silence(idle)),
            };
            for piece in std::mem::take(&mut reader.deltas) {
                if deltas == Deltas::Shown {
                    self.showed_text = true;
                    held.push_str(&piece);
                    show(self.redactor.release(&mut held), control).await;
                }
            }
            pushed?;
            if reader.is_over() {
                let _ = timeout(REUSE_GRACE, response.chunk()).await;
                break None;
            }
        };
        // A connection that breaks after the reply is known to be whole has cost nothing.
        let decoded = reader.finish().map_err(|failure| match failure.kind {
            Kind::Transient => broken.unwrap_or(failure),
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

fn silence(idle: Duration) -> Failure {
    Failure::transient(format!("timed out: the provider sent nothing for {idle:?}"))
}

impl From<AuthError> for Failure {
    fn from(error: AuthError) -> Self {
        match error {
            AuthError::Issuer(_) => Self::transient(error.to_string()),
            _ => Self::new(Kind::Trouble(Trouble::Auth), error.to_string()),
        }
    }
}
