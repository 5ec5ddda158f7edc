//! What a turn has spent: as the gateway counted it, or else as the agent tells.

use std::{collections::BTreeSet, mem};

use moorline_backend::{EventKind, Price, PriceList, Reply, TurnResult, Usage};
use moorline_gateway::Spent;

const MAX_UNPRICED_MODELS: usize = 8;

#[derive(Clone, Copy, Default)]
pub(crate) struct UsageTotal {
    pub(crate) usage: Usage,
    pub(crate) cost_usd: Option<f64>,
}

impl UsageTotal {
    fn add(&mut self, usage: Usage, cost_usd: Option<f64>) {
        self.usage += usage;
        self.cost_usd = self.cost_usd.into_iter().chain(cost_usd).reduce(|sum, cost| sum + cost);
    }

    pub(crate) fn add_event(&mut self, event: &EventKind) {
        if let EventKind::Spent { usage, cost_usd, .. }
        | EventKind::ReplyComplete(Reply { usage, cost_usd, .. }) = event
        {
            self.add(*usage, *cost_usd);
        }
    }
}

/// Finds the price of a session's requests.
#[derive(Clone, Default)]
pub(crate) struct Pricing {
    pub(crate) list: PriceList,
    /// The spec's model, which may be an alias such as `sonnet`.
    pub(crate) asked_for: Option<String>,
    /// What the agent says that it runs.
    pub(crate) running: Option<String>,
}

impl Pricing {
    /// Whether `model` is the one that the agent says it runs. The agent may give an alias such as `pro`, or put a
    /// provider before the name or a size after it, and the provider may add a date.
    fn is_running(&self, model: &str) -> bool {
        let bare =
            self.running.as_deref().and_then(|name| name.rsplit('/').next()?.split('[').next());
        let is_alias = bare.is_some_and(|bare| model.split('-').any(|part| part == bare));
        is_alias
            || bare
                .and_then(|bare| model.strip_prefix(bare))
                .is_some_and(|rest| rest.is_empty() || rest.starts_with("-20"))
    }

    /// The price of `model`, or with none of the session's, and whether it is the user's own.
    fn of(&self, model: Option<&str>) -> Option<(Price, bool)> {
        let is_main = model.is_none_or(|model| self.is_running(model));
        let main = [&self.running, &self.asked_for].into_iter().flatten().filter(|_| is_main);
        let names = || model.into_iter().chain(main.clone().map(String::as_str));
        let own = names().find(|name| self.list.is_own(name));
        let price = own.into_iter().chain(names()).find_map(|name| self.list.get(name))?;
        Some((price, own.is_some()))
    }
}

#[derive(Default)]
pub(super) struct Spending {
    /// What the turn had spent in earlier sessions that were cut off.
    pub(super) inherited: UsageTotal,
    /// What the gateway has counted, with `inherited` included. `None` until it has seen a request.
    counted: Option<UsageTotal>,
    unpriced: BTreeSet<String>,
    /// What the agent has told in this session: in all, and since the last reply was committed.
    reported: Usage,
    unassigned: Usage,
    /// The agent's own figures for those of the turn's prompts that another has followed.
    interim: UsageTotal,
    /// The price of what it has told, if the user has given one.
    own_price: Option<Price>,
}

impl Spending {
    /// From now on the agent's own figures are passed over.
    pub(super) fn expect_count(&mut self) {
        self.counted.get_or_insert(self.inherited);
    }

    pub(super) fn count(&mut self, spent: Spent, pricing: &Pricing) -> EventKind {
        let Spent { model, usage, hour_cache_write_tokens, .. } = spent;
        let price = pricing.of(model.as_deref());
        let cost_usd =
            price.map(|(price, _)| price.cost_of_request(usage, hour_cache_write_tokens));
        if price.is_none() && self.unpriced.len() < MAX_UNPRICED_MODELS {
            self.unpriced.extend(model.clone().or(pricing.running.clone()));
        }
        self.counted.get_or_insert(self.inherited).add(usage, cost_usd);
        EventKind::spent(model, usage, cost_usd)
    }

    pub(super) fn add_reported(&mut self, usage: Usage, pricing: &Pricing) {
        if self.counted.is_none() {
            self.reported += usage;
            self.unassigned += usage;
            self.own_price = pricing.of(None).and_then(|(price, is_own)| is_own.then_some(price));
        }
    }

    pub(super) fn add_interim_result(&mut self, result: &TurnResult) {
        self.interim.add(result.usage, result.cost_usd);
    }

    pub(super) fn close_reply(&mut self) -> Reply {
        let usage = mem::take(&mut self.unassigned);
        Reply::new(usage).with_cost(self.own_price.map(|price| price.cost(usage)))
    }

    /// Puts the whole turn's figures in the place of the agent's.
    pub(super) fn settle(mut self, result: &mut TurnResult, pricing: &Pricing) {
        self.add_interim_result(result);
        (result.usage, result.cost_usd) = (self.interim.usage, self.interim.cost_usd);
        let agents_cost = result.cost_usd.filter(|_| self.inherited.usage.total() == 0);
        match self.counted {
            Some(UsageTotal { usage, cost_usd }) if self.unpriced.is_empty() => {
                (result.usage, result.cost_usd) = (usage, cost_usd)
            }
            Some(UsageTotal { usage, cost_usd: None })
                if agents_cost.is_some() || result.cost_usd.is_none() =>
            {
                result.usage = usage
            }
            Some(UsageTotal { usage, cost_usd }) => {
                (result.usage, result.cost_usd) = (usage, cost_usd.or(result.cost_usd));
                let models = Vec::from_iter(self.unpriced).join(", ");
                result
                    .notices
                    .push(format!("the cost is too low, since there is no price for {models}"));
            }
            None => {
                if result.usage.total() == 0 {
                    result.usage = self.reported;
                }
                result.usage += self.inherited.usage;
                if let Some((price, is_own)) = pricing.of(None).filter(|_| result.usage.total() > 0)
                    && (is_own || agents_cost.is_none())
                {
                    result.cost_usd = Some(price.cost(result.usage));
                }
            }
        }
    }
}
