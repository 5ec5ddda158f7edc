//! The way of one request: checked, held for its pass, and sent upstream.

use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Either, Full};
use hyper::body::Incoming;
use hyper::header::{HeaderName, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Request, Response};
use serde::Deserialize;
use tokio::sync::{mpsc, oneshot};

use crate::meter::Meter;
use crate::network::{LazyClient, Network};
use crate::refusal::Refusal;
use crate::reply::{self, ReplyBody};
use crate::route::{Route, Wire};
use crate::token::Token;
use crate::{Api, Error, Pass, Traffic, Upstream, headers};

const MAX_REQUEST_MIB: usize = 64;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);

/// An upstream whose key and proxy have been checked.
pub(crate) struct Destination {
    upstream: Upstream,
    key_header: Option<(HeaderName, HeaderValue)>,
    client: LazyClient,
}

impl Destination {
    pub(crate) fn new(upstream: Upstream, network: &Network) -> Result<Self, Error> {
        let (key_header, client) = (upstream.key_header()?, network.client(&upstream.base)?);
        Ok(Self { upstream, key_header, client })
    }

    async fn send(&self, head: Parts, body: Bytes) -> Result<reqwest::Response, Refusal> {
        let url = self.upstream.url(head.uri.path(), head.uri.query().unwrap_or_default());
        let mut headers = headers::for_upstream(head.headers);
        headers.extend(self.key_header.clone());
        let sent = async {
            let request = self.client.get().await?.request(head.method, url);
            Ok(request.headers(headers).body(body).send().await?)
        };
        sent.await.map_err(|source| Refusal::Unreachable { origin: self.upstream.origin(), source })
    }
}

pub(crate) struct Relay {
    pub(crate) token: Token,
    pub(crate) destinations: Vec<Destination>,
    pub(crate) traffic: mpsc::Sender<Traffic>,
}

impl Relay {
    pub(crate) async fn answer(
        &self,
        request: Request<Incoming>,
    ) -> Response<Either<ReplyBody, Full<Bytes>>> {
        let (head, body) = request.into_parts();
        let uri = head.uri.clone();
        let caller = self.token.carried_as(&head.headers, uri.query().unwrap_or_default());
        let first = self.destinations.first().map(|destination| destination.upstream.api);
        let likely_api = caller.or(first).unwrap_or(Api::OpenAi);
        let route = Route::of(&head.method, uri.path(), likely_api);
        let api = route.as_ref().map_or(likely_api, |route| route.api);
        let destination = self.destinations.iter().find(|known| known.upstream.api == api);

        let checked = match route.zip(destination) {
            _ if headers::asks_for_websocket(&head.headers) => Err(Refusal::WebSocket),
            None => Err(Refusal::NoRoute),
            Some(_) if caller.is_none() => Err(Refusal::WrongToken),
            Some(found) => Ok(found),
        };
        let relayed = match checked {
            Ok((route, destination)) => self.relay(route, destination, head, body).await,
            Err(refusal) => {
                // Closing on a client that is still writing would reset it before it read why.
                if let Err(error) = read(body, |_| {}).await {
                    tracing::debug!(%error, "a refused request was not read to its end");
                }
                Err(refusal)
            }
        };
        match relayed {
            Ok(response) => response.map(Either::Left),
            Err(refusal) => {
                tracing::debug!(%api, path = uri.path(), %refusal, "did not relay a request");
                refusal.response(api).map(Either::Right)
            }
        }
    }

    async fn relay(
        &self,
        route: Route<'_>,
        destination: &Destination,
        head: Parts,
        incoming: Incoming,
    ) -> Result<Response<ReplyBody>, Refusal> {
        let mut body = Vec::new();
        read(incoming, |bytes| body.extend_from_slice(bytes)).await?;
        let meter = match route.wire {
            Some(wire) => {
                let model = route.model.map(str::to_owned).or_else(|| model_of(&body));
                Some(self.await_admission(wire, model).await.ok_or(Refusal::NotAdmitted)?)
            }
            None => None,
        };
        let response = destination.send(head, body.into()).await?;
        tracing::debug!(api = %route.api, status = %response.status(), "relayed a request");
        if meter.is_some()
            && response.status().as_u16() >= 400
            && let Some(end) = headers::end_of_limit(response.headers())
        {
            // Before the reply, so that it is known when the agent gives up.
            let told = self.traffic.send(Traffic::LimitedUntil(end)).await;
            told.map_err(|_| Refusal::NotAdmitted)?;
        }
        reply::for_agent(response, meter, destination.upstream.key())
    }

    /// `None` if the pass was dropped.
    async fn await_admission(&self, wire: Wire, model: Option<String>) -> Option<Meter> {
        // Reserved now, because a reply that is being dropped cannot wait for room in the queue.
        let place = self.traffic.clone().reserve_owned().await.ok()?;
        let (pass, admitted) = oneshot::channel();
        self.traffic.send(Traffic::Request(Pass(pass))).await.ok()?;
        admitted.await.ok()?;
        Some(Meter::new(wire, model, place))
    }
}

/// Hands a request's body to `take`, within the limits of size and time.
async fn read(mut body: Incoming, mut take: impl FnMut(&[u8])) -> Result<(), Refusal> {
    let reading = async {
        let mut size = 0;
        while let Some(frame) = body.frame().await {
            let Ok(bytes) = frame.map_err(Refusal::Unreadable)?.into_data() else { continue };
            size += bytes.len();
            if size > MAX_REQUEST_MIB << 20 {
                return Err(Refusal::TooLarge(MAX_REQUEST_MIB));
            }
            take(&bytes);
        }
        Ok(())
    };
    tokio::time::timeout(REQUEST_TIMEOUT, reading).await.unwrap_or(Err(Refusal::TooSlow))
}

fn model_of(body: &[u8]) -> Option<String> {
    #[derive(Deserialize)]
    struct Named {
        model: String,
    }
    let named = serde_json::from_slice::<Named>(body).ok()?;
    Some(named.model).filter(|model| (1..=crate::outline::MAX_STRING_BYTES).contains(&model.len()))
}
