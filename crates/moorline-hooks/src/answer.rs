//! Reads a hook's exit status and output, and adds what they say to the outcome of its event.

use moorline_process::Output;
use serde_json::{Map, Value};

use crate::{Hook, HookEvent, Origin, hook::Dialect};

/// What the hooks of an event decided. Reasons name their hook.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Decision {
    /// None objected.
    #[default]
    Allow,
    /// One wants a person to approve.
    Ask(String),
    /// One objected. After a tool call or a turn, this is feedback on what is already done.
    Deny(String),
}

/// What the hooks of an event said.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct HookOutcome {
    /// The strictest decision.
    pub decision: Decision,
    /// The arguments to call the tool with instead, if a hook changed them.
    pub arguments: Option<Value>,
    /// Text for the model.
    pub context: Vec<String>,
    /// Text for the user.
    pub notices: Vec<String>,
    /// Whether a Claude Code hook of the user's, or of a trusted project, has said that the call needs no prompt.
    pub approves: bool,
    /// Whether the decision is that of a Claude Code hook, whose objection to the end of a turn makes the agent go on.
    pub wants_more: bool,
    /// Set when a Claude Code hook printed `"continue": false`: why the turn is to end.
    pub stop: Option<String>,
}

impl HookOutcome {
    pub(crate) fn deny(&mut self, hook: &Hook, reason: &str) {
        if hook.is_in_background() {
            return;
        }
        let reason = Some(reason.trim()).filter(|reason| !reason.is_empty()).unwrap_or("denied");
        let reason = format!("hook `{}`: {reason}", hook.name);
        self.decision = match std::mem::take(&mut self.decision) {
            Decision::Deny(earlier) => Decision::Deny(format!("{earlier}\n{reason}")),
            _ => Decision::Deny(reason),
        };
    }

    /// The hook gave no answer. A guard fails closed.
    pub(crate) fn fail(&mut self, hook: &Hook, what: &str) {
        self.notices.push(format!("hook `{}` {what}", hook.name));
        if hook.event.is_guard() {
            self.deny(hook, &format!("it {what}"));
        }
    }

    /// Takes in one run, and returns the tool input that the hook asks for instead, if any.
    pub(crate) fn add_answer(
        &mut self,
        hook: &Hook,
        output: &Output,
    ) -> Option<Map<String, Value>> {
        let (stdout, stderr) = (output.stdout.text(), output.stderr.text());
        let (stdout, stderr) = (stdout.trim_start_matches('\u{feff}').trim(), stderr.trim());
        let answer = parse(stdout);
        let objection = answer.as_ref().and_then(objection);
        let is_claudes = hook.dialect != Dialect::Moorline && !hook.is_in_background();
        if let Some(answer) = answer.as_ref().filter(|it| is_claudes && it["continue"] == false) {
            let reason = text(answer, &["stopReason"]).unwrap_or(reason(answer));
            self.stop = Some(format!("stopped by hook `{}`: {reason}", hook.name));
        }
        self.wants_more |= is_claudes && (objection.is_some() || output.status.code() == Some(2));
        let asks = answer
            .as_ref()
            .and_then(decision_word)
            .is_some_and(|decision_word| decision_word == "ask");
        let ended = || format!("failed ({}) {stderr}", output.status).trim_end().to_owned();
        match (output.status.code(), objection) {
            _ if output.timed_out => {
                self.fail(hook, &format!("timed out after {:?}", hook.timeout))
            }
            (Some(0), _) => return self.add_successful_answer(hook, stdout, answer),
            (_, Some(reason)) => self.deny(hook, reason),
            (Some(2), None) => self.deny(hook, stderr),
            (Some(..126), None) if is_claudes && asks => {
                return self.add_successful_answer(hook, stdout, answer);
            }
            // To Claude Code other codes are mere warnings. A shell gives 126 and above for a
            // program that could not start or was killed.
            (Some(..126), None) if hook.dialect != Dialect::Moorline => {
                self.notices.push(format!("hook `{}` {}", hook.name, ended()));
            }
            (_, None) => self.fail(hook, &ended()),
        }
        None
    }

    fn add_successful_answer(
        &mut self,
        hook: &Hook,
        stdout: &str,
        answer: Option<Value>,
    ) -> Option<Map<String, Value>> {
        let Some(answer) = answer else {
            if hook.dialect == Dialect::Moorline && stdout.starts_with('{') {
                self.fail(hook, "printed JSON that does not parse");
            } else if matches!(hook.event, HookEvent::SessionStart | HookEvent::PromptSubmit) {
                self.context.extend((!stdout.is_empty()).then(|| stdout.to_owned()));
            }
            return None;
        };
        self.context.extend(text(&answer, &["additionalContext", "context"]).map(Into::into));
        self.notices.extend(text(&answer, &["systemMessage"]).map(Into::into));
        match (objection(&answer), decision_word(&answer).as_deref()) {
            (Some(reason), _) => self.deny(hook, reason),
            _ if hook.is_in_background() => return None,
            (None, None) => {}
            (None, Some("allow" | "approve")) => {
                self.approves |=
                    hook.dialect != Dialect::Moorline && hook.origin != Origin::Project;
            }
            (None, Some("ask")) if self.decision != Decision::Allow => {}
            (None, Some("ask")) => {
                self.decision = Decision::Ask(format!("hook `{}`: {}", hook.name, reason(&answer)));
            }
            (None, Some(other)) => self.fail(hook, &format!("gave the unknown decision `{other}`")),
        }
        answer["hookSpecificOutput"]["updatedInput"].as_object().cloned()
    }
}

/// The whole output, or else its last line: hooks often log before they answer.
fn parse(stdout: &str) -> Option<Value> {
    let object = |text| serde_json::from_str(text).ok().filter(Value::is_object);
    object(stdout).or_else(|| object(stdout.lines().last()?))
}

fn text<'a>(answer: &'a Value, keys: &[&str]) -> Option<&'a str> {
    keys.iter().find_map(|&key| answer["hookSpecificOutput"][key].as_str().or(answer[key].as_str()))
}

fn decision_word(answer: &Value) -> Option<String> {
    text(answer, &["permissionDecision", "decision"]).map(str::to_lowercase)
}

fn reason(answer: &Value) -> &str {
    text(answer, &["permissionDecisionReason", "reason", "stopReason"]).unwrap_or("no reason given")
}

/// The reason, if the answer denies or stops.
fn objection(answer: &Value) -> Option<&str> {
    let objects = matches!(decision_word(answer).as_deref(), Some("deny" | "block"));
    (objects || answer["continue"] == false).then(|| reason(answer))
}
