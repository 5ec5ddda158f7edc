//! What a task and its descendants have spent, and the budgets that they share.
//!
//! A total is a fold over their journals, like everything else, so it is the same in every process.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Weak},
};

use moorline_backend::{EventKind, Usage};
use moorline_store::{StoreError, TaskId};
use tokio::sync::Mutex;

use crate::{
    Bound, Engine, EngineError, Follower, Settlement, Task,
    driver::Driver,
    error::if_found,
    inbox::{InboxRecord, InboxState},
    ledger::Ledger,
    signals::Halt,
};

/// Less than any request costs. Prices that add up to a budget exactly must not fall short of it by a rounding error.
const ROUNDING_USD: f64 = 1e-9;
const UNPRICED: &str = "a model with no known price was used, so the cost budget cannot be kept; give its price under `prices`";
const UNMETERED: &str =
    "the provider does not say what a request has used, so the cost budget cannot be kept";
const UNCOUNTED: &str = "a reply broke off before its usage was told, so the cost may be too low";

/// Tokens and their price.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Spend {
    /// The tokens.
    pub usage: Usage,
    /// In US dollars, as far as it is known.
    pub cost_usd: Option<f64>,
}

impl Spend {
    fn is_unpriced(&self) -> bool {
        self.cost_usd.is_none() && self.usage.total() > 0
    }

    pub(crate) fn add(&mut self, usage: Usage, cost_usd: Option<f64>) {
        self.usage += usage;
        self.cost_usd = self.cost_usd.into_iter().chain(cost_usd).reduce(|sum, cost| sum + cost);
    }
}

/// The spending of a task and its descendants. Each look reads only what is new.
pub(crate) struct FamilySpend {
    unsettled: Vec<FamilyMember>,
    seen: HashSet<TaskId>,
    settled: Spend,
    has_unpriced: bool,
}

struct FamilyMember {
    id: TaskId,
    journal: Follower,
    ledger: Ledger,
    inbox: InboxState,
    /// What its parent was told, if it had been removed by the time that it was found.
    left_behind: Option<Spend>,
}

impl FamilyMember {
    fn new(engine: &Engine, id: TaskId, left_behind: Option<Spend>) -> Self {
        let (journal, ledger) = (engine.follower(id), Ledger::default());
        Self { id, journal, ledger, inbox: InboxState::new(id), left_behind }
    }

    /// Gives its own spending, and whether that is final.
    async fn catch_up(&mut self, engine: &Engine) -> Result<(Spend, bool), EngineError> {
        let settlement = engine.settlement(self.id).await?;
        self.inbox.refresh(&*engine.store).await?;
        if let Some(Settlement { usage, cost_usd, .. }) = settlement {
            return Ok((Spend { usage, cost_usd }, true));
        }
        self.journal.drain(|entry| self.ledger.apply(&entry)).await?;
        Ok((self.ledger.spend(), false))
    }
}

impl FamilySpend {
    fn new(engine: &Engine, root: TaskId) -> Self {
        let (unsettled, seen) =
            (vec![FamilyMember::new(engine, root, None)], HashSet::from([root]));
        Self { unsettled, seen, settled: Spend::default(), has_unpriced: false }
    }

    /// Cancel-safe.
    async fn total(&mut self, engine: &Engine) -> Result<Spend, EngineError> {
        let (mut running, mut next) = (Spend::default(), 0);
        while let Some(member) = self.unsettled.get_mut(next) {
            // Of a task that has been removed, what was seen still counts.
            let (own, is_final) = if_found(member.catch_up(engine).await)?
                .unwrap_or_else(|| (member.left_behind.unwrap_or(member.ledger.spend()), true));
            self.has_unpriced |= member.ledger.has_unpriced || own.is_unpriced();
            let children = std::mem::take(&mut member.inbox.children);
            let new = children.into_iter().filter(|&child| self.seen.insert(child));
            let removed = std::mem::take(&mut member.inbox.removed_children);
            self.unsettled.extend(
                new.map(|child| FamilyMember::new(engine, child, removed.get(&child).copied())),
            );
            if is_final {
                self.settled.add(own.usage, own.cost_usd);
                self.unsettled.swap_remove(next);
            } else {
                running.add(own.usage, own.cost_usd);
                next += 1;
            }
        }
        running.add(self.settled.usage, self.settled.cost_usd);
        Ok(running)
    }
}

/// The totals that one wait has cached, so that a flow's many agents do not each read all the others' journals.
#[derive(Clone, Default)]
pub(crate) struct FamilySpends {
    by_root: Arc<parking_lot::Mutex<HashMap<TaskId, Weak<Mutex<FamilySpend>>>>>,
}

impl FamilySpends {
    fn of(&self, engine: &Engine, root: TaskId) -> Arc<Mutex<FamilySpend>> {
        let mut all = self.by_root.lock();
        all.retain(|_, family_spend| family_spend.strong_count() > 0);
        all.get(&root).and_then(Weak::upgrade).unwrap_or_else(|| {
            let family_spend = Arc::new(Mutex::new(FamilySpend::new(engine, root)));
            all.insert(root, Arc::downgrade(&family_spend));
            family_spend
        })
    }
}

/// Whether a session's provider tells what its replies use.
#[derive(Default)]
pub(crate) struct UsageWatch {
    has_counted: bool,
    replies_with_calls: u32,
    // These three are of the latest request.
    is_counted: bool,
    has_output: bool,
    has_call: bool,
}

impl UsageWatch {
    /// Only a figure with input tokens counts. Output alone may be the placeholder that opens a reply.
    fn count(&mut self, usage: Usage) {
        self.is_counted |= usage.total() > usage.output_tokens;
        self.has_counted |= self.is_counted;
    }
}

pub(crate) struct Budget {
    usd: f64,
    family_spend: Arc<Mutex<FamilySpend>>,
}

impl Engine {
    /// What a task and all its descendants have spent so far.
    ///
    /// # Errors
    /// If one of the tasks cannot be read, or `id` does not exist.
    pub async fn total_spend(&self, id: TaskId) -> Result<Spend, EngineError> {
        match self.settlement(id).await? {
            Some(Settlement { total_usage: Some(usage), total_cost_usd: cost_usd, .. }) => {
                Ok(Spend { usage, cost_usd })
            }
            _ => FamilySpend::new(self, id).total(self).await,
        }
    }

    /// Each ancestor that has a cost budget, with that.
    pub(crate) async fn budgets_above(
        &self,
        task: &Task,
    ) -> Result<Vec<(TaskId, f64)>, EngineError> {
        let (mut ancestors, mut budgets) = (self.walk(task, |task| task.parent), Vec::new());
        while let Some((id, Some(ancestor))) = ancestors.next().await? {
            budgets.extend(ancestor.options.cost_budget.map(|usd| (id, usd)));
        }
        Ok(budgets)
    }

    /// Records in the parent's inbox what a child that is being removed has spent, so that it still counts against the
    /// budget. A parent of format 1 has no budget, and can take no such record.
    pub(crate) async fn leave_spend_with(
        &self,
        parent: TaskId,
        child: TaskId,
    ) -> Result<(), EngineError> {
        let leaving = async {
            if self.task(parent).await?.format < Some(2) {
                return Ok(());
            }
            let Spend { usage, cost_usd } = self.total_spend(child).await?;
            InboxRecord::ChildRemoved { task: child, usage, cost_usd }
                .post(&*self.store, parent)
                .await
        };
        match leaving.await {
            Err(EngineError::Store(StoreError::Closed(_) | StoreError::NotFound(_))) => Ok(()),
            Err(error) if error.is_about_one_task() => {
                tracing::warn!(%error, "what a removed child has spent no longer counts");
                Ok(())
            }
            left => left,
        }
    }

    /// For a task whose `children` have all settled.
    pub(crate) async fn add_up_totals(
        &self,
        settlement: &mut Settlement,
        children: &[TaskId],
        removed: &HashMap<TaskId, Spend>,
    ) -> Result<(), EngineError> {
        let mut total = Spend { usage: settlement.usage, cost_usd: settlement.cost_usd };
        let mut has_unpriced = total.is_unpriced();
        for child in children {
            if let Some(spend) =
                if_found(self.total_spend(*child).await)?.or(removed.get(child).copied())
            {
                total.add(spend.usage, spend.cost_usd);
                has_unpriced |= spend.is_unpriced();
            }
        }
        if has_unpriced && total.cost_usd.is_some() {
            settlement.notices.push(
                "the total cost is too low, since a model with no known price did part of the work"
                    .into(),
            );
        }
        (settlement.total_usage, settlement.total_cost_usd) = (Some(total.usage), total.cost_usd);
        Ok(())
    }
}

impl Driver<'_> {
    /// Whether the task's cost budget, or one above it, allows no further request.
    pub(crate) async fn is_over_budget(&mut self) -> Result<bool, Halt> {
        if self.budgets.is_none() {
            self.budgets = Some(self.find_budgets().await?);
        }
        let Some(budgets) = self.budgets.as_ref().filter(|budgets| !budgets.is_empty()) else {
            return Ok(false);
        };
        self.journal.flush().await?;
        for budget in budgets {
            let mut family_spend = budget.family_spend.lock().await;
            let spent = family_spend.total(&self.waiter.engine).await?.cost_usd.unwrap_or_default();
            if family_spend.has_unpriced {
                self.journal.note(&[UNPRICED.into()])?;
            }
            if family_spend.has_unpriced || spent + ROUNDING_USD >= budget.usd {
                return Ok(true);
            }
        }
        Ok(false)
    }

    async fn find_budgets(&self) -> Result<Vec<Budget>, EngineError> {
        let engine = &self.waiter.engine;
        let budget =
            |owner, usd| Budget { usd, family_spend: self.waiter.family_spends.of(engine, owner) };
        let own = self.options.cost_budget.map(|usd| (self.task.id, usd));
        let all = own.into_iter().chain(engine.budgets_above(self.task).await?);
        Ok(all.map(|(owner, usd)| budget(owner, usd)).collect())
    }

    /// Under a budget, adds a notice when a reply has gone uncounted, and stops the task if all of them do.
    ///
    /// This is for any backend, so it has to allow for counts that come late. A backend that can tell at once that a
    /// request went uncounted, as the HTTP one can, fails the turn before this.
    pub(crate) fn check_usage_is_told(
        &mut self,
        usage_watch: &mut UsageWatch,
        event: &EventKind,
    ) -> Result<(), Halt> {
        if !self.has_budget() {
            return Ok(());
        }
        match event {
            EventKind::Spent { usage, .. } => usage_watch.count(*usage),
            EventKind::ReplyComplete(reply) => usage_watch.count(reply.usage),
            EventKind::ToolUse { .. } => {
                (usage_watch.has_output, usage_watch.has_call) = (true, true)
            }
            EventKind::TextDelta { .. } | EventKind::Text { .. } | EventKind::Reasoning { .. } => {
                usage_watch.has_output = true
            }
            EventKind::Retry { .. } if usage_watch.has_output && !usage_watch.is_counted => {
                self.journal.note(&[UNCOUNTED.into()])?
            }
            EventKind::Requesting => {
                usage_watch.replies_with_calls += u32::from(usage_watch.has_call);
                (usage_watch.has_output, usage_watch.has_call, usage_watch.is_counted) =
                    (false, false, false);
                // One such reply may be from before the session, or have its count still to come.
                if !usage_watch.has_counted && usage_watch.replies_with_calls > 1 {
                    self.journal.note(&[UNMETERED.into()])?;
                    return Err(Halt::BoundReached(Bound::CostBudget));
                }
            }
            _ => {}
        }
        Ok(())
    }

    pub(crate) fn has_budget(&self) -> bool {
        self.budgets.as_ref().is_some_and(|budgets| !budgets.is_empty())
    }
}
