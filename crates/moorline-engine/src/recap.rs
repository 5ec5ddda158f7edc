//! The summary that a record may carry, so that a reader can start in the middle of a journal.

use serde::{Deserialize, Serialize};

/// All that a [`Glance`](crate::Glance) needs of the records before the one that carries this. None is written while the task waits.
#[derive(Serialize, Deserialize)]
pub(crate) struct Recap {
    pub(crate) backend: Option<String>,
    pub(crate) ended_turns_usd: Option<f64>,
    pub(crate) has_open_turn: bool,
    pub(crate) open_turn_usd: Option<f64>,
}

impl Recap {
    /// The one in this line of a journal, if it has any.
    pub(crate) fn carried_by(line: &str) -> Option<Self> {
        #[derive(Deserialize)]
        struct Carrier {
            recap: Option<Recap>,
        }
        serde_json::from_str::<Carrier>(line).ok()?.recap
    }
}
