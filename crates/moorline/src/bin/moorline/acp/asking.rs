//! Puts requests for approval and questions to the editor's user.

use std::{collections::HashMap, sync::Arc};

use moorline_backend::{Action, Approval, Question};
use moorline_engine::{Engine, EngineError};
use serde_json::{Map, Value, json};
use tokio::task::JoinSet;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{
    calls::{Call, words},
    content::fenced,
    session::EditorSession,
    view::{Severity, Stage, View},
};
use crate::{
    approver::{denial, edits_against},
    view::call::USUAL_REASON,
};

const NO_ANSWER: &str = "The user chose not to answer.";

/// The requests that one prompt has put to the editor.
pub(super) struct Requests {
    session: Arc<EditorSession>,
    /// Cancels the whole prompt.
    cancel: CancellationToken,
    /// The open requests, by the id of their call. Dropping one withdraws it.
    open: HashMap<String, DropGuard>,
    work: JoinSet<()>,
}

impl Requests {
    pub(super) fn new(session: &Arc<EditorSession>, cancel: &CancellationToken) -> Self {
        let (session, cancel) = (Arc::clone(session), cancel.clone());
        Self { session, cancel, open: HashMap::new(), work: JoinSet::new() }
    }

    /// Asks about each call that has come to wait, and withdraws what has been answered elsewhere. Says whether a new
    /// question waits that the editor has no form for.
    pub(super) fn follow(&mut self, view: &View) -> bool {
        while self.work.try_join_next().is_some() {}
        self.open.retain(|id, _| view.waiting().any(|open| open.call.id() == *id));
        let mut needs_words = false;
        for open in view.waiting() {
            let (Stage::Waiting(reason), false) =
                (&open.stage, self.open.contains_key(&open.call.id()))
            else {
                continue;
            };
            let withdrawn = CancellationToken::new();
            self.open.insert(open.call.id(), withdrawn.clone().drop_guard());
            if open.call.call.action.is_question() && !self.session.editor.shows_forms() {
                needs_words = true;
                continue;
            }
            let (session, cancel) = (Arc::clone(&self.session), self.cancel.clone());
            let (call, reason) = (open.call.clone(), reason.clone());
            self.work.spawn(Request { session, call, reason, cancel, withdrawn }.run());
        }
        needs_words
    }

    pub(super) async fn withdraw_all(mut self) {
        self.open.clear();
        while self.work.join_next().await.is_some() {}
    }
}

struct Request {
    session: Arc<EditorSession>,
    call: Call,
    reason: Option<String>,
    cancel: CancellationToken,
    withdrawn: CancellationToken,
}

impl Request {
    async fn run(self) {
        match self.ask().await {
            // Someone else was first, or the task has stopped.
            Ok(()) | Err(EngineError::NotPending(..) | EngineError::NotAsked(..)) => {}
            Err(_) if self.cancel.is_cancelled() => {}
            Err(error) => {
                let news = format!("stopping, since an answer cannot be recorded: {error}");
                self.session.notice(Severity::Warning, news).await;
                self.cancel.cancel();
            }
        }
    }

    async fn ask(&self) -> Result<(), EngineError> {
        let (engine, Call { task, call, .. }) = (self.session.engine(), &self.call);
        // An answer that was given for always is not in the journal yet.
        if !is_unanswered(engine, &self.call).await? || self.cancel.is_cancelled() {
            return Ok(());
        }
        let answer = match &call.action {
            Action::Ask { questions, .. } => self.ask_questions(questions).await,
            _ => self.ask_permission().await,
        };
        match answer {
            None => Ok(()),
            Some((Approval::Answer { text }, _)) => engine.answer(*task, &call.id, text).await,
            Some((approval, true)) => engine.approve_always(*task, &call.id, approval).await,
            Some((approval, false)) => engine.approve(*task, &call.id, approval).await,
        }
    }

    /// The answer, and whether it is for always.
    async fn ask_permission(&self) -> Option<(Approval, bool)> {
        let mut call = self.call.describe();
        call["content"] = self.what_it_would_do().await.into();
        let options = [
            ("allow_once", "Allow"),
            ("allow_always", "Always allow"),
            ("reject_once", "Reject"),
            ("reject_always", "Always reject"),
        ];
        let options =
            options.map(|(kind, name)| json!({"optionId": kind, "kind": kind, "name": name}));
        let params = json!({"sessionId": self.session.id(), "toolCall": call, "options": options});
        let answer = self.session.editor.ask("session/request_permission", params, &self.withdrawn);
        let outcome = match answer.await? {
            Ok(mut answer) if answer.is_object() => answer["outcome"].take(),
            Ok(_) => Value::Null,
            Err(error) => return self.unanswerable(&error).await,
        };
        match (outcome["outcome"].as_str(), outcome["optionId"].as_str()) {
            // The protocol has this only for a turn that is cancelled.
            (Some("cancelled"), _) => {
                self.cancel.cancel();
                None
            }
            (Some("selected"), Some("allow_once")) => Some((Approval::Allow, false)),
            (Some("selected"), Some("allow_always")) => Some((Approval::Allow, true)),
            (Some("selected"), Some("reject_once")) => Some((denial(None), false)),
            (Some("selected"), Some("reject_always")) => Some((denial(None), true)),
            _ => self.unanswerable("its answer is none of the options").await,
        }
    }

    /// The whole of what is approved, since a title is cut short.
    async fn what_it_would_do(&self) -> Vec<Value> {
        let call = &self.call.call;
        let edits = edits_against(call, &self.call.folder).await;
        let mut shown = self.call.diffs(&edits);
        if edits.iter().any(|edit| edit.is_everywhere) {
            shown.push(words("Wherever that text occurs.".into()));
        }
        if let Action::Run { command, folder, .. } = &call.action {
            shown.push(words(fenced("sh", command)));
            shown.extend(folder.iter().map(|it| words(format!("In `{}`.", self.call.path(it)))));
        } else if shown.is_empty() {
            shown.push(words(fenced("json", &format!("{:#}", call.arguments))));
        }
        let reason = self.reason.as_deref().unwrap_or(USUAL_REASON);
        shown.push(words(format!("Why you are asked: {reason}")));
        shown
    }

    async fn ask_questions(&self, questions: &[Question]) -> Option<(Approval, bool)> {
        let texts = Vec::from_iter(questions.iter().map(|question| &*question.text));
        let params = json!({
            "sessionId": self.session.id(),
            "toolCallId": self.call.id(),
            "mode": "form",
            "message": texts.join("\n"),
            "requestedSchema": {"type": "object", "properties": fields(questions)},
        });
        let answer =
            match self.session.editor.ask("elicitation/create", params, &self.withdrawn).await? {
                Ok(answer) => answer,
                Err(error) => return self.unanswerable(&error).await,
            };
        let text = read_form(questions, &answer["content"]);
        Some(match answer["action"] == "accept" && !text.is_empty() {
            true => (Approval::Answer { text }, false),
            false => (Approval::Deny { reason: NO_ANSWER.into() }, false),
        })
    }

    /// Nobody else is going to answer, and the agent must not wait for ever.
    async fn unanswerable(&self, why: &str) -> Option<(Approval, bool)> {
        if self.cancel.is_cancelled() {
            return None;
        }
        let news = format!("a call was denied, since the editor could not ask you: {why}");
        self.session.notice(Severity::Warning, news).await;
        Some((Approval::Deny { reason: "The user could not be asked.".into() }, false))
    }
}

/// Options are only suggestions, so each question also has a field for any answer.
fn fields(questions: &[Question]) -> Map<String, Value> {
    let mut fields = Map::new();
    for (number, Question { text, options, .. }) in (1..).zip(questions) {
        let mut title = &**text;
        if !options.is_empty() {
            let choice = json!({"type": "string", "title": text, "enum": options});
            fields.insert(format!("{number}_choice"), choice);
            title = "Or in your own words";
        }
        fields.insert(format!("{number}_words"), json!({"type": "string", "title": title}));
    }
    fields
}

fn read_form(questions: &[Question], form: &Value) -> String {
    let mut lines = Vec::new();
    for (number, question) in (1..).zip(questions) {
        let given = ["choice", "words"].map(|field| form[format!("{number}_{field}")].as_str());
        let given = given.into_iter().flatten().map(str::trim).filter(|text| !text.is_empty());
        match Vec::from_iter(given).join("; ") {
            answer if answer.is_empty() => {}
            answer if questions.len() == 1 => lines.push(answer),
            answer => lines.push(format!("{} {answer}", question.text)),
        }
    }
    lines.join("\n")
}

async fn is_unanswered(engine: &Engine, call: &Call) -> Result<bool, EngineError> {
    let view = engine.inspect(call.task).await?;
    Ok(view.pending_approvals.iter().chain(&view.pending_questions).any(|it| *it == call.call))
}

/// The question that the next prompt would answer.
pub(super) async fn open_question(
    engine: &Engine,
    view: &View,
) -> Result<Option<Call>, EngineError> {
    for open in view.waiting() {
        if open.call.call.action.is_question() && is_unanswered(engine, &open.call).await? {
            return Ok(Some(open.call.clone()));
        }
    }
    Ok(None)
}

/// A question as a message, for an editor with no forms.
pub(super) fn in_words(call: &Call) -> String {
    let mut text = String::new();
    if let Action::Ask { questions, .. } = &call.call.action {
        for question in questions {
            text += &format!("{}\n\n", question.text);
            question.options.iter().for_each(|option| text += &format!("- {option}\n"));
            text.push('\n');
        }
    }
    text + "Your next message is the answer."
}
