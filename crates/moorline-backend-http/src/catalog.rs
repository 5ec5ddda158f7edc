//! The models that a Codex sign-in may use. They change every few months, so none is named here.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::Deserialize;
use url::Url;

/// The release of Codex whose requests ours follow. The list leaves out models that need a later one.
const CLIENT_VERSION: &str = "0.177.3";
const LIFETIME: Duration = Duration::from_secs(3600);
/// The list is large, since each model comes with Codex's instructions for it.
pub(crate) const MAX_BYTES: usize = 16 << 20;

#[derive(Debug, Deserialize)]
pub(crate) struct Catalog {
    models: Vec<Model>,
}

#[derive(Clone, Debug, Deserialize)]
pub(crate) struct Model {
    pub(crate) slug: String,
    pub(crate) context_window: Option<u64>,
    #[serde(default)]
    pub(crate) use_responses_lite: bool,
    visibility: Option<String>,
    /// The lowest is the one that Codex itself starts with.
    priority: Option<i64>,
}

impl Catalog {
    /// The URL of the list, given that of model requests.
    pub(crate) fn url(responses: &Url) -> Url {
        let mut url = responses.clone();
        url.set_path(&format!("{}/models", responses.path().trim_end_matches("/responses")));
        url.query_pairs_mut().append_pair("client_version", CLIENT_VERSION);
        url
    }

    pub(crate) fn named(&self, slug: &str) -> Option<&Model> {
        self.models.iter().find(|model| model.slug == slug)
    }

    pub(crate) fn listed(&self) -> impl Iterator<Item = &Model> {
        self.models.iter().filter(|model| model.visibility.as_deref().is_none_or(|v| v == "list"))
    }

    pub(crate) fn preferred(&self) -> Option<&Model> {
        self.listed().min_by_key(|model| model.priority.unwrap_or(i64::MAX))
    }
}

/// Keeps the list for an hour, so that the sessions of one backend do not each fetch it.
#[derive(Debug, Default)]
pub(crate) struct CatalogCache(Mutex<Option<(Instant, Arc<Catalog>)>>);

impl CatalogCache {
    pub(crate) fn get(&self) -> Option<Arc<Catalog>> {
        let (fetched, catalog) = self.0.lock().clone()?;
        (fetched.elapsed() < LIFETIME).then_some(catalog)
    }

    pub(crate) fn set(&self, catalog: Arc<Catalog>) {
        *self.0.lock() = Some((Instant::now(), catalog));
    }
}
