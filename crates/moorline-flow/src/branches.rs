//! Doing things side by side.

use std::fmt::Display;

use futures_util::{StreamExt, future, stream::FuturesUnordered};
use moorline_engine::{Cancellation, PauseCode};
use moorline_store::TaskId;

use crate::{
    Flow, Result,
    races::BRANCHES,
    step::{Begun, FlowFolder, StepKind, describe},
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
        // All scopes are visited before any work begins, so that a new item can be told from a renamed one, whatever
        // their order.
        let items = Vec::from_iter(items.into_iter().map(|item| (self.scope(&item), item)));
        for (flow, _) in &items {
            self.attach.state.lock().replay.note_item(&flow.scope);
        }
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
    /// and their agents are cancelled. The winner is recorded, so a replay has the same one.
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
        let run = |recorded_winner: Option<usize>| {
            let (outer, running) =
                (BRANCHES.try_with(Vec::clone).unwrap_or_default(), FuturesUnordered::new());
            for (place, (flow, item)) in branches.iter().zip(items).enumerate() {
                let has_lost = recorded_winner.is_some_and(|winner| winner != place);
                self.attach.state.lock().races.enter(&flow.scope, has_lost);
                let within = [&outer[..], &[flow.scope.to_string()]].concat();
                running.push(numbered(place, BRANCHES.scope(within, work(flow.clone(), item))));
            }
            running
        };

        let mut step = match self.attach.begin_as(start, StepKind::Race).await {
            Begun::Replayed(seq, winner) => {
                let winner: usize = winner?;
                // The losers run as far as they got, since the winner and later steps may have seen what they did.
                let mut running = run(Some(winner));
                let won = loop {
                    match running.next().await {
                        Some((place, won)) if place == winner => break won,
                        Some(_) => {}
                        None => return Err("the winner of a race is not among its items".into()),
                    }
                };
                drop(running);
                self.end_race(Some(winner), &branches);
                self.attach.wait_until_next(seq).await;
                return won;
            }
            Begun::Live(step) => step,
        };
        step.only_waits();
        let finish = async {
            let (mut running, mut first_error) = (run(None), None);
            while let Some((place, result)) = running.next().await {
                match result {
                    Ok(won) => {
                        drop(running);
                        return Ok((place, won, self.end_race(Some(place), &branches)));
                    }
                    Err(error) if place == 0 => first_error = Some(error),
                    Err(error) => tracing::debug!(%error, "a branch of a race has failed"),
                }
            }
            self.end_race(None, &branches);
            Err(first_error.unwrap_or_else(|| "a race needs at least one item".into()))
        };
        // Side by side, since in a replay too the branches begin at once.
        let ((), finished) = future::join(step.start_repeatable(), finish).await;
        let (place, won, losers) = finished?;
        future::join_all(losers.into_iter().map(|child| self.cancel_child(child))).await;
        step.end(Ok(place), FlowFolder::Untouched).await?;
        Ok(won)
    }

    /// Gives the children that were still at work for the losers.
    fn end_race(&self, winner: Option<usize>, branches: &[Flow]) -> Vec<TaskId> {
        let (mut state, mut children) = (self.attach.state.lock(), Vec::new());
        for (place, branch) in branches.iter().enumerate() {
            let is_its = state.races.leave(&branch.scope);
            // An error in the code stands, whichever branch has it.
            state.pauses.retain(|(step, pause)| pause.code == PauseCode::Program || !is_its(step));
            if Some(place) != winner {
                children.extend(state.replay.abandon(is_its));
            }
        }
        drop(state);
        self.attach.reconsider();
        children
    }

    /// Cancels a loser's child. A failure is only logged, since the end of the flow cancels it too.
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
