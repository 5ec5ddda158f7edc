//! Doing things side by side.

use std::fmt::Display;

use futures_util::{StreamExt, stream::FuturesUnordered};
use moorline_engine::{Cancellation, PauseCode};
use moorline_store::TaskId;

use crate::{
    Flow, Result, name,
    step::{Begun, describe},
};

impl Flow {
    /// Does `work` for each item, at most `limit` at once, and gives the results in the items' order. One that fails
    /// stops no other.
    ///
    /// Each gets a [scope](Self::scope) that is named by its item, so the items must differ when they are displayed.
    pub async fn each<T: Display, R>(
        &self,
        items: impl IntoIterator<Item = T>,
        limit: usize,
        work: impl AsyncFn(Flow, T) -> Result<R>,
    ) -> Vec<Result<R>> {
        // All the scopes now, so that an item which is new is told from one that was renamed, whatever their order.
        let items = Vec::from_iter(items.into_iter().map(|item| (self.scope(&item), item)));
        let (mut items, mut running) = (items.into_iter().enumerate(), FuturesUnordered::new());
        let mut results = Vec::new();
        loop {
            for (place, (flow, item)) in items.by_ref().take(limit.max(1) - running.len()) {
                running.push(numbered(place, work(flow, item)));
            }
            let Some(result) = running.next().await else { break };
            results.push(result);
        }
        results.sort_by_key(|(place, _)| *place);
        results.into_iter().map(|(_, result)| result).collect()
    }

    /// Does `work` for all the items at once, and gives the result of the first to succeed. The others are dropped,
    /// and their agents are cancelled. The winner is recorded, so a replay runs only that one.
    ///
    /// # Errors
    /// The first item's, if all fail.
    pub async fn race<T: Display, R>(
        &self,
        name: &str,
        items: impl IntoIterator<Item = T>,
        work: impl AsyncFn(Flow, T) -> Result<R>,
    ) -> Result<R> {
        let (race, items) = (self.scope(name), Vec::from_iter(items));
        let names = Vec::from_iter(items.iter().map(ToString::to_string));
        let start = describe(self.full_name(name), &format!("race {}", names.join(", ")), "");
        let branches = Vec::from_iter(names.iter().map(|name| race.scope(name)));
        let mut entrants = branches.iter().cloned().zip(items);

        let mut step = match self.attach.begin_as(start, true).await {
            Begun::Replayed(_, winner) => {
                let winner: usize = winner?;
                self.abandon_all_but(winner, &branches).await;
                let (flow, item) =
                    entrants.nth(winner).ok_or("the winner of a race is not among its items")?;
                return work(flow, item).await;
            }
            Begun::Live(step) => step,
        };
        step.only_waits();
        step.start(true).await?;
        self.attach
            .state
            .lock()
            .branches_of_races
            .extend(branches.iter().map(|it| it.scope.to_string()));
        let mut running = FuturesUnordered::new();
        for (place, (flow, item)) in entrants.enumerate() {
            running.push(numbered(place, work(flow, item)));
        }
        let mut first_error = None;
        while let Some((place, result)) = running.next().await {
            match result {
                Ok(won) => {
                    drop(running);
                    // Now, or a loser's pause could take effect while the win is being recorded.
                    self.forget_pauses_of(&branches);
                    step.end(Ok(place), false).await.1?;
                    self.abandon_all_but(place, &branches).await;
                    return Ok(won);
                }
                Err(error) if place == 0 => first_error = Some(error),
                Err(error) => tracing::debug!(%error, "a branch of a race has failed"),
            }
        }
        Err(first_error.unwrap_or_else(|| "a race needs at least one item".into()))
    }

    /// An error in the code stands, whichever branch has it.
    fn forget_pauses_of(&self, branches: &[Flow]) {
        let mut state = self.attach.state.lock();
        for Flow { scope, .. } in branches {
            state.branches_of_races.retain(|branch| *branch != **scope);
            state.pauses.retain(|(step, pause)| {
                pause.code == PauseCode::Program || !name::is_within(step, scope)
            });
        }
    }

    async fn abandon_all_but(&self, winner: usize, branches: &[Flow]) {
        let mut children = Vec::new();
        for (_, loser) in branches.iter().enumerate().filter(|(place, _)| *place != winner) {
            children.extend(self.attach.state.lock().replay.abandon(&loser.scope));
        }
        self.attach.changed.notify_waiters();
        futures_util::future::join_all(children.into_iter().map(|child| self.cancel_child(child)))
            .await;
    }

    /// If this does not work, the end of the flow cancels it.
    async fn cancel_child(&self, child: TaskId) {
        let site = &self.attach.site;
        let settled = match site.engine().cancel(child, None).await {
            Ok(Cancellation::Requested) => site.wait_for_child(child).await.map(drop),
            settled => settled.map(drop),
        };
        if let Err(error) = settled {
            tracing::debug!(%error, %child, "a loser of a race was not cancelled");
        }
    }
}

async fn numbered<T>(place: usize, work: impl Future<Output = T>) -> (usize, T) {
    (place, work.await)
}
