//! The calls that were not allowed to run, as a fold over the journal.

use std::collections::HashMap;

use moorline_backend::{Action, CallId, EventKind, ToolCall};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::Record;

const MAX_DENIALS: usize = 100;
const MAX_PART_BYTES: usize = 2048;

/// A call that a guard or a person stopped.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Denial {
    /// The call. Arguments of more than 2 KiB are given as a string, the start of their JSON.
    pub call: ToolCall,
    /// What the model was told, up to 2 KiB.
    pub reason: String,
}

impl Denial {
    fn new(mut call: ToolCall, reason: &str) -> Self {
        let arguments = call.arguments.to_string();
        if arguments.len() > MAX_PART_BYTES {
            call.arguments = start_of(&arguments).into();
        }
        if json!(call.action).to_string().len() > MAX_PART_BYTES {
            call.action = Action::Other;
        }
        call.name = start_of(&call.name);
        Self { call, reason: start_of(reason) }
    }
}

fn start_of(text: &str) -> String {
    match text.len() > MAX_PART_BYTES {
        true => format!("{}…", &text[..text.floor_char_boundary(MAX_PART_BYTES)]),
        false => text.into(),
    }
}

#[derive(Debug, Default)]
pub(crate) struct Denials {
    open_calls: HashMap<CallId, ToolCall>,
    pub(crate) of_task: Vec<Denial>,
    /// Those of the latest turn.
    pub(crate) of_turn: Vec<Denial>,
}

impl Denials {
    pub(crate) fn apply(&mut self, record: &Record) {
        match record {
            Record::TurnStarted { .. } => {
                self.open_calls.clear();
                self.of_turn.clear();
            }
            Record::Agent(
                EventKind::ToolUse { call } | EventKind::ApprovalRequest { call, .. },
            ) => {
                self.open_calls.insert(call.id.clone(), call.clone());
            }
            Record::Agent(EventKind::ToolResult { call_id, output }) => {
                if let Some(call) = self.open_calls.remove(call_id).filter(|_| output.denied) {
                    let denial = Denial::new(call, &output.text);
                    for list in [&mut self.of_task, &mut self.of_turn] {
                        list.extend((list.len() < MAX_DENIALS).then(|| denial.clone()));
                    }
                }
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use moorline_backend::ToolOutput;

    use super::*;

    #[test]
    fn many_large_denials_stay_small() {
        let (mut denials, long) = (Denials::default(), "é".repeat(50_000));
        for number in 0..2 * MAX_DENIALS {
            let call = ToolCall::new(format!("c{number}"), "write", json!({"text": long}));
            let (call_id, output) = (call.id.clone(), ToolOutput::denied(&long));
            denials.apply(&Record::Agent(EventKind::ToolUse { call }));
            denials.apply(&Record::Agent(EventKind::ToolResult { call_id, output }));
        }
        assert_eq!(denials.of_task.len(), MAX_DENIALS);
        assert_eq!(denials.of_task[0].call.id.as_str(), "c0");
        assert!(json!(denials.of_task).to_string().len() < MAX_DENIALS * 3 * MAX_PART_BYTES);
    }
}
