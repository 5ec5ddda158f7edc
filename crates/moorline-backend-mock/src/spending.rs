//! Makes a turn cost what its scripted requests did, as it does behind a real backend's gateway.

use moorline_backend::{EventKind, SessionSpec, TurnResult, Usage};

use crate::resume;

pub(crate) struct Spending {
    /// The tokens and their price. `None` until the turn has a `Spent` event; without one, its result stays as scripted.
    total: Option<(Usage, Option<f64>)>,
}

impl Spending {
    /// What the spec's open turn had spent when it was cut off.
    pub(crate) fn before(spec: &SessionSpec) -> Self {
        let mut spending = Self { total: None };
        let (_, resumed_turn) = resume::split(spec);
        for event in resumed_turn {
            spending.add(event);
        }
        spending
    }

    pub(crate) fn add(&mut self, event: &EventKind) {
        if let EventKind::Spent { usage, cost_usd, .. } = event {
            let (all_usage, all_cost) = self.total.get_or_insert_default();
            *all_usage += *usage;
            *all_cost = all_cost.iter().chain(cost_usd).copied().reduce(|sum, cost| sum + cost);
        }
    }

    pub(crate) fn settle(&mut self, result: &mut TurnResult) {
        if let Some(figures) = self.total.take() {
            (result.usage, result.cost_usd) = figures;
        }
    }
}
