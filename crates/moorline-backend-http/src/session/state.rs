//! The data that the tool loop works on. Each sibling module adds the methods for one part of the loop.

use std::sync::Arc;

use moorline_backend::{OutputSchema, SessionSpec, SessionTools, ToolDefinition, Usage};

use crate::catalog::Catalog;
use crate::config::Config;
use crate::control::Control;
use crate::exchange::Exchange;
use crate::provider::Wire;
use crate::reply::{ModelReply, RequestNote};
use crate::request::RequestBuilder;
use crate::transcript::Transcript;

pub(super) struct ToolLoop {
    pub(super) spec: SessionSpec,
    pub(super) control: Arc<Control>,
    pub(super) transcript: Transcript,
    pub(super) exchange: Exchange,
    pub(super) tools: Arc<SessionTools>,
    pub(super) config: Config,
    pub(super) wire: Wire,
    pub(super) model: String,
    pub(super) system: String,
    pub(super) tuning: Tuning,
    /// Made again whenever the tools or the tuning change.
    pub(super) template: Option<RequestTemplate>,
    /// What was spent on replies that were thrown away. The next event that has a usage takes it.
    pub(super) discarded: Usage,
    pub(super) notices: Vec<String>,
    pub(super) catalog: Option<Arc<Catalog>>,
    pub(super) schema: Option<OutputSchema>,
}

/// All of a request that stays the same from step to step.
pub(super) struct RequestTemplate {
    pub(super) builder: RequestBuilder,
    /// What the host offered.
    pub(super) host_tools: Arc<[ToolDefinition]>,
    /// What the request lists, in its order.
    pub(super) tools: Vec<ToolDefinition>,
}

/// A reply that is to be kept.
pub(super) struct AcceptedReply {
    pub(super) reply: ModelReply,
    pub(super) usage: Usage,
    pub(super) request: RequestNote,
}

/// What a session asks of its model, as far as the provider has turned out to allow.
pub(super) struct Tuning {
    pub(super) effort: Option<String>,
    pub(super) reasoning_summary: bool,
    pub(super) max_output_tokens: Option<u32>,
    pub(super) window: Option<u64>,
    /// How many replies were cut early, for no cause that their counts showed.
    pub(super) doubtful_cuts: u32,
    pub(super) lite: bool,
    pub(super) refused_tools: Vec<String>,
}

impl Tuning {
    pub(super) fn new(config: &Config, spec: &SessionSpec, wire: Wire) -> Self {
        // A wire that needs a limit must not by default give the reply most of a small window.
        let usual = wire.output_limit(None, spec.effort.as_deref());
        let share = config.context_window.map(|window| window / 4);
        let fitting = share.filter(|share| usual.is_some_and(|usual| *share < usual));
        Self {
            effort: spec.effort.clone(),
            reasoning_summary: true,
            max_output_tokens: config.max_output_tokens.or(fitting),
            window: config.context_window.map(u64::from),
            doubtful_cuts: 0,
            lite: false,
            refused_tools: Vec::new(),
        }
    }
}
