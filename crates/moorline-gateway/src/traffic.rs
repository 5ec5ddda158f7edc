//! What a gateway tells its owner.

use std::time::SystemTime;

use moorline_backend::Usage;
use tokio::sync::oneshot;

/// Something that happened at a [`Gateway`](crate::Gateway).
#[derive(Debug)]
#[non_exhaustive]
pub enum Traffic {
    /// A request that costs tokens waits to go upstream.
    Request(Pass),
    /// A request has ended, and its reply reported usage or fell short.
    Spent(Spent),
    /// The provider has refused a request, and its headers say when to ask again.
    LimitedUntil(SystemTime),
}

/// Holds one request. Dropping it refuses the request, and nothing goes upstream.
#[derive(Debug)]
#[must_use = "dropping a pass refuses its request"]
pub struct Pass(pub(crate) oneshot::Sender<()>);

impl Pass {
    /// Sends the request upstream, unless the agent has hung up meanwhile.
    pub fn admit(self) {
        if self.0.send(()).is_err() {
            tracing::debug!("the agent hung up before its request was admitted");
        }
    }
}

/// What one request used. For a reply that was cut or cancelled, what it had reported by then.
#[derive(Clone, Debug, Default, Eq, PartialEq)]
#[non_exhaustive]
pub struct Spent {
    /// The model that the reply named, else the one that the request did.
    pub model: Option<String>,
    /// The four counts, which do not overlap.
    pub usage: Usage,
    /// The part of the cache writes that Anthropic keeps for an hour, at a higher price.
    pub hour_cache_write_tokens: u64,
    /// Why a reply is not whole; a cut or a refusal is told only on Gemini's API. Such a reply is told of even if it reported no usage.
    pub shortfall: Option<Shortfall>,
}

/// Why a reply is not whole.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Shortfall {
    /// It ended without saying why.
    Cut,
    /// It reached the output limit.
    OutOfTokens,
    /// The provider stopped it for what it said, or blocked its prompt.
    Refused,
    /// The provider dropped a tool call that the model had got wrong.
    MalformedCall,
    /// The provider ended it for some other reason than that the model had finished.
    Stopped,
    /// It holds nothing of the API's, as with a proxy's web page.
    Unreadable,
}
