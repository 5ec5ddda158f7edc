//! Tells an ACP agent's model why a call was denied, for which the answer to a request for permission has no room.

use std::{collections::HashSet, mem};

use moorline_backend::ToolCall;
use serde_json::{Value, json};

use super::asking::{CLAUDE_AGENT, GEMINI};
use crate::resume::clip;

/// The most prompts that denials add to one turn.
const MAX_PROMPTS: u32 = 50;
const MAX_UNTOLD: usize = 32;
const MAX_PART_BYTES: usize = 2_000;
const OPENING: &str = "These calls of yours were denied, and did not run:";
/// opencode rejects every call that waits, along with the one that was denied.
const CLOSING: &str = "No other call was denied, so you may make again any that was rejected along with them. \
    Go on with the task, and end with your whole answer.";
/// Agents reword the errors whose codes they know.
const DENIED: i64 = 403;

/// How a reason gets to an agent's model.
#[derive(Clone, Copy, Default)]
pub(super) enum DenialRoute {
    /// In a prompt, once the agent has ended the one before.
    #[default]
    Prompt,
    /// As the error of the request. The agent is known to refuse the call then, and to make that its result.
    Error,
    /// The same, but the agent would show an error object as `[object Object]`.
    BareError,
}

impl DenialRoute {
    pub(super) fn to(agent: &str, version: &str) -> Self {
        match agent {
            CLAUDE_AGENT => Self::Error,
            // That is not quite JSON-RPC, so it goes only to the version that is known to take it.
            GEMINI if version.starts_with("0.72.") => Self::BareError,
            _ => Self::Prompt,
        }
    }

    /// The error to answer a request for permission with, if that is the way.
    pub(super) fn error(self, reason: &str) -> Option<Value> {
        let message = format!("Permission was denied. {reason}");
        match self {
            Self::Prompt => None,
            Self::Error => Some(json!({"code": DENIED, "message": message})),
            Self::BareError => Some(message.into()),
        }
    }
}

/// The denials of one turn whose reasons have to follow in a prompt.
#[derive(Default)]
pub(super) struct Denials {
    /// Each call, and the reason.
    untold: Vec<(String, String)>,
    told_reasons: HashSet<String>,
    prompts: u32,
}

/// What follows when the agent ends a prompt.
pub(super) enum AfterPrompt {
    EndOfTurn,
    Prompt(String),
    Failure(String),
}

impl Denials {
    pub(super) fn note(&mut self, call: Option<ToolCall>, reason: &str) {
        let call = call.map_or("a call".into(), |it| format!("{} {}", it.name, it.arguments));
        if self.untold.len() < MAX_UNTOLD {
            let short = |text| clip(text, MAX_PART_BYTES).to_string();
            self.untold.push((short(&call), short(reason)));
        }
    }

    /// `has_answered` says that the model has had its say since the last denial. Some agents stop at one.
    pub(super) fn after_prompt(&mut self, has_answered: bool) -> AfterPrompt {
        let untold = mem::take(&mut self.untold);
        let Some((_, last_reason)) = untold.last() else { return AfterPrompt::EndOfTurn };
        let has_news = untold.iter().any(|(_, reason)| !self.told_reasons.contains(reason));
        let is_at_limit = self.prompts == MAX_PROMPTS;
        if has_answered && (is_at_limit || !has_news) {
            return AfterPrompt::EndOfTurn;
        }
        if is_at_limit {
            return AfterPrompt::Failure(format!(
                "the agent was told of denied calls {MAX_PROMPTS} times in one turn, and stopped at another: {last_reason}"
            ));
        }
        self.prompts += 1;
        let list: String = untold.iter().map(|(call, why)| format!("- {call}: {why}\n")).collect();
        self.told_reasons.extend(untold.into_iter().map(|(_, reason)| reason));
        AfterPrompt::Prompt(format!("{OPENING}\n{list}\n{CLOSING}"))
    }
}
