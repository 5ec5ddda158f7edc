//! One request to the collector.

use moorline_gateway::network::{LazyClient, Network, NetworkError};
use prost::Message;
use reqwest::header::{CONTENT_TYPE, HeaderValue};

use super::{
    TraceError,
    otlp::{
        ExportRequest, ExportResponse, KeyValue, Resource, ResourceSpans, RpcStatus, Scope,
        ScopeSpans, Span,
    },
    settings::{self, OtelSettings},
};
use crate::Environment;

const MAX_ANSWER_BYTES: usize = 64 << 10;
const MAX_REASON_CHARS: usize = 300;

pub(super) struct Collector {
    pub(super) settings: OtelSettings,
    client: LazyClient,
}

impl Collector {
    pub(super) fn of(environment: &Environment) -> Result<Self, TraceError> {
        let settings = OtelSettings::of(environment)?;
        let certificate = settings::of_exporter(environment, "CERTIFICATE").map(|(_, file)| file);
        let network = Network::from_env(|name| {
            certificate
                .clone()
                .filter(|_| name == "SSL_CERT_FILE")
                .or_else(|| environment.get(name))
        });
        let client = network
            .client(&settings.url)
            .map_err(|error| TraceError::Settings(error.to_string()))?;
        Ok(Self { settings, client })
    }

    pub(super) async fn send(&self, spans: &[Span]) -> Result<(), TraceError> {
        let origin = self.settings.url.origin().ascii_serialization();
        let (status, answer) = match self.post(self.encode(spans)).await {
            Ok(answered) => answered,
            Err(cause) => return Err(TraceError::Unreachable { origin, cause: cause.into() }),
        };
        let said = if (200..300).contains(&status) {
            let partial = ExportResponse::decode(&*answer).ok().and_then(|it| it.partial_success);
            let Some(partial) = partial.filter(|it| it.rejected_spans > 0) else { return Ok(()) };
            format!(
                "{} of {} were rejected. {}",
                partial.rejected_spans,
                spans.len(),
                partial.error_message
            )
        } else {
            RpcStatus::decode(&*answer)
                .map_or_else(|_| String::from_utf8_lossy(&answer).into(), |it| it.message)
        };
        let said: String = said.trim().chars().take(MAX_REASON_CHARS).collect();
        let why = if said.is_empty() { said } else { format!(": {said}") };
        Err(TraceError::Refused { origin, status, why })
    }

    fn encode(&self, spans: &[Span]) -> Vec<u8> {
        let attributes =
            self.settings.resource.iter().map(|(key, value)| KeyValue::new(key, &**value));
        let scope = Scope { name: "moorline".into(), version: env!("CARGO_PKG_VERSION").into() };
        let resource_spans = vec![ResourceSpans {
            resource: Some(Resource { attributes: attributes.collect() }),
            scope_spans: vec![ScopeSpans { scope: Some(scope), spans: spans.to_vec() }],
        }];
        ExportRequest { resource_spans }.encode_to_vec()
    }

    async fn post(&self, body: Vec<u8>) -> Result<(u16, Vec<u8>), NetworkError> {
        let mut headers = self.settings.headers.clone();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/x-protobuf"));
        let request = self.client.get().await?.post(self.settings.url.clone());
        let mut response =
            request.headers(headers).timeout(self.settings.timeout).body(body).send().await?;
        let mut answer = Vec::new();
        while answer.len() < MAX_ANSWER_BYTES
            && let Some(chunk) = response.chunk().await?
        {
            answer.extend(chunk);
        }
        Ok((response.status().as_u16(), answer))
    }
}
