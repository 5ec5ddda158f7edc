//! Makes a turn cost what its scripted requests did, as it does behind a real backend's gateway.

use moorline_backend::{EventKind, SessionSpec, TurnResult, Usage};

/// `None` until the turn has a `Spent` event. Without one, its result stays as it was scripted.
pub(crate) struct Spending(Option<(Usage, Option<f64>)>);

impl Spending {
    /// What the spec's open turn had spent when it was cut off.
    pub(crate) fn before(spec: &SessionSpec) -> Self {
        let mut spending = Self(None);
        let cut_off = spec.history.open_turn().filter(|_| spec.prompt.is_none());
        cut_off.into_iter().flatten().for_each(|event| spending.add(event));
        spending
    }

    pub(crate) fn add(&mut self, event: &EventKind) {
        if let EventKind::Spent { usage, cost_usd, .. } = event {
            let (all_usage, all_cost) = self.0.get_or_insert_default();
            *all_usage += *usage;
            *all_cost = all_cost.iter().chain(cost_usd).copied().reduce(|sum, cost| sum + cost);
        }
    }

    pub(crate) fn settle(&mut self, result: &mut TurnResult) {
        if let Some(figures) = self.0.take() {
            (result.usage, result.cost_usd) = figures;
        }
    }
}
