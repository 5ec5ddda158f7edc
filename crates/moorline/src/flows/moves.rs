//! One order moves all that a flow asks of an agent, now and later, to another.
//!
//! The order may come from the command, which does not know the program's agents. So only names are kept with the flow, and
//! the program moves each child as it comes to it.

use std::collections::BTreeMap;

use moorline_engine::{EngineError, Record};
use moorline_store::{StoreError, TaskId};

use crate::{Error, Moorline};

/// The flow's blob that maps each replaced agent's name to that of its replacement.
const BLOB: &str = "moved agents";

impl Moorline {
    /// Has `name` stand in for the agent that last paused the flow.
    pub(crate) async fn move_flow(&self, flow: TaskId, name: &str) -> Result<(), Error> {
        let engine = self.engine();
        if engine.settlement(flow).await?.is_some() {
            return Err(StoreError::Closed(flow).into());
        }
        let (mut journal, mut origin) = (engine.follower(flow), None);
        while let Some(entry) = journal.try_next().await? {
            if let Record::Paused(pause) = entry.record {
                origin = pause.origin.filter(|_| pause.is_about_the_agent()).or(origin);
            }
        }
        let origin = origin.ok_or(EngineError::IsFlow(flow))?;
        let failed = engine.inspect(origin).await?.options.agent.unwrap_or_default();
        let mut moves = self.moves_of(flow).await?;
        moves.values_mut().filter(|agent| **agent == failed).for_each(|agent| *agent = name.into());
        moves.insert(failed, name.into());
        moves.remove(name);
        let json = serde_json::to_vec(&moves).map_err(Error::Settings)?;
        Ok(engine.store().put_blob(flow, BLOB, json).await?)
    }

    /// Moves a child of the flow, if its agent has been replaced.
    pub(super) async fn apply_moves(&self, flow: TaskId, child: TaskId) -> Result<(), Error> {
        let moves = self.moves_of(flow).await?;
        if moves.is_empty() {
            return Ok(());
        }
        let agent = self.engine().inspect(child).await?.options.agent;
        let Some(name) = agent.and_then(|agent| moves.get(&agent)) else { return Ok(()) };
        match self.move_to_agent(child, name).await {
            Err(Error::Engine(EngineError::Store(StoreError::Closed(_)))) => Ok(()),
            moved => moved,
        }
    }

    pub(crate) async fn moves_of(&self, flow: TaskId) -> Result<BTreeMap<String, String>, Error> {
        let stored = self.engine().store().blob(flow, BLOB).await?;
        stored.map_or(Ok(BTreeMap::new()), |json| {
            serde_json::from_slice(&json).map_err(Error::Settings)
        })
    }
}
