//! One prompt, from its request to its stop reason.

use std::{sync::Arc, time::Duration};

use agent_client_protocol_schema::v1::{ContentBlock, Error};
use moorline_backend::{Usage, UserMessage};
use moorline_engine::{
    Bound, Ending, EngineError, Outcome, Progress, Settlement, State, Task, WaitOptions,
};
use moorline_store::TaskId;
use serde_json::{Value, json};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use super::{
    asking::{self, Requests},
    commands::Command,
    content, errors,
    session::{BetweenPrompts, Claim, EditorSession},
    view::{Severity, View, add_costs},
};
use crate::output::excerpt;

/// A request for approval may well wait over a holiday.
const WAIT_TIMEOUT: Duration = Duration::from_hours(365 * 24);
const MAX_TITLE_CHARS: usize = 120;

pub(super) async fn run(
    session: &Arc<EditorSession>,
    Claim { mut between, cancel }: Claim,
    blocks: Vec<ContentBlock>,
) -> Result<Value, Error> {
    let message = content::message(blocks)?;
    let ended = match Command::parse(&message) {
        Some(command) => command.run(session, &mut between).await.map(|()| stopped("end_turn")),
        None => converse(session, &mut between, &cancel, message).await,
    };
    session.report_servers().await;
    // The protocol wants this reason whatever else has happened meanwhile.
    Ok(match ended {
        ended if !cancel.is_cancelled() => ended?,
        ended => {
            let mut response = ended.unwrap_or(json!({}));
            response["stopReason"] = "cancelled".into();
            response
        }
    })
}

fn stopped(reason: &str) -> Value {
    json!({"stopReason": reason})
}

async fn converse(
    session: &Arc<EditorSession>,
    between: &mut BetweenPrompts,
    cancel: &CancellationToken,
    message: UserMessage,
) -> Result<Value, Error> {
    // Checked first, so that an empty prompt does not cancel an unfinished one.
    if message.text.trim().is_empty() && message.images.is_empty() {
        return Err(errors::of(EngineError::EmptyPrompt));
    }
    if cancel.run_until_cancelled(session.start_servers()).await.is_none() {
        return Ok(stopped("cancelled"));
    } else if session.stop.is_cancelled() {
        return Err(errors::stopping());
    }
    let mut run = match answer_question(session, between, &message).await? {
        Some(run) => run,
        None => begin(session, between, message).await?,
    };
    let (task, before) = (run.view.task, run.view.total.usage);
    let cancelling = async {
        cancel.cancelled().await;
        match session.engine().cancel(task, None).await {
            Ok(_) => std::future::pending().await,
            Err(error) => Err(errors::of(error)),
        }
    };
    let mut requests = Requests::new(session, cancel);
    let ended = tokio::select! {
        ended = run.show(session, &mut requests, cancel) => ended,
        failed = cancelling => failed,
    };
    requests.withdraw_all().await;
    between.notices.clone_from(&run.view.notices);
    let (usage, is_blocked) =
        (describe_usage(run.view.total.usage.since(before)), run.view.is_blocked);
    let reason = match ended {
        Ok(None) => {
            between.asking = Some(run);
            "end_turn"
        }
        Ok(Some(Outcome::Settled(end))) => {
            between.cost = Some((task, run.view.cost()));
            stop_reason(task, &end, is_blocked)?
        }
        unfinished => {
            run.view.cut_off();
            let shown = run.view.take();
            run.leave().await;
            session.show(shown).await;
            return Err(match unfinished? {
                Some(Outcome::Paused(pause)) => errors::paused(task, &pause),
                _ => errors::stopping(),
            });
        }
    };
    Ok(json!({"stopReason": reason, "usage": usage}))
}

async fn begin(
    session: &EditorSession,
    between: &mut BetweenPrompts,
    message: UserMessage,
) -> Result<PromptRun, Error> {
    close_unfinished(session, between).await?;
    let task = session.conversation.say(message).await.map_err(errors::of)?;
    let task = session.engine().task(task).await.map_err(errors::of)?;
    let run = PromptRun::new(session, between, &task).await?;
    if task.continues.is_none() && !task.prompt.trim().is_empty() {
        let title = excerpt(&task.prompt, MAX_TITLE_CHARS);
        session.update(json!({"sessionUpdate": "session_info_update", "title": title})).await;
    }
    Ok(run)
}

/// Takes the message as an answer if a question is open, and gives the task that has asked.
async fn answer_question(
    session: &EditorSession,
    between: &mut BetweenPrompts,
    message: &UserMessage,
) -> Result<Option<PromptRun>, Error> {
    let engine = session.engine();
    let Some(task) = session.conversation.unfinished().await.map_err(errors::of)? else {
        return Ok(None);
    };
    let run = match between.asking.take().filter(|run| run.view.task == task) {
        Some(run) => run,
        None => {
            let task = engine.task(task).await.map_err(errors::of)?;
            let mut run = PromptRun::new(session, between, &task).await?;
            // The editor has seen all this. A journal that cannot be read has no question to answer, and is closed.
            while let Ok(Some(update)) = run.progress.try_next().await {
                run.view.apply(&update);
                run.view.take();
            }
            run
        }
    };
    let run = between.asking.insert(run);
    let Ok(Some(question)) = asking::open_question(engine, &run.view).await else {
        return Ok(None);
    };
    if !message.images.is_empty() {
        return Err(errors::invalid_params("the answer to a question must be text alone"));
    }
    session.conversation.take_up().await.map_err(errors::of)?;
    engine.answer(question.task, &question.call.id, &message.text).await.map_err(errors::of)?;
    Ok(between.asking.take())
}

/// Cancels a prompt that was cut off or paused. To finish it first would do things that nobody now expects, while this
/// way the model still sees all that it had done.
pub(super) async fn close_unfinished(
    session: &EditorSession,
    between: &mut BetweenPrompts,
) -> Result<(), Error> {
    if let Some(run) = between.asking.take() {
        run.leave().await;
    }
    let engine = session.engine();
    let Some(task) = session.conversation.unfinished().await.map_err(errors::of)? else {
        return Ok(());
    };
    if engine.state(task).await.map_err(errors::of)? == State::Running {
        return Err(errors::invalid_request(format!(
            "another process is running this session's last prompt; wait for it, or run `moorline cancel {task}`. With a shared store, a process that was killed counts until its lease is out"
        )));
    }
    engine.cancel(task, None).await.map_err(errors::of)?;
    let options = WaitOptions::new().until(session.stop.clone().cancelled_owned());
    match engine.wait(task, options).await.map_err(errors::of)? {
        Outcome::Settled(_) => {
            let news = "the last prompt had not finished, and is now closed";
            session.notice(Severity::Info, news.into()).await;
            Ok(())
        }
        Outcome::Paused(pause) => Err(errors::paused(task, &pause)),
        _ => Err(errors::stopping()),
    }
}

/// A prompt's task, and how far it has been shown.
pub(super) struct PromptRun {
    view: View,
    progress: Progress,
    /// The wait runs as a Tokio task of its own, so that the agent goes on while the editor is slow to read.
    driver: Option<JoinHandle<Result<Outcome, EngineError>>>,
    leave: CancellationToken,
}

impl PromptRun {
    async fn new(
        session: &EditorSession,
        between: &mut BetweenPrompts,
        task: &Task,
    ) -> Result<Self, Error> {
        let (known, notices) = (between.cost, between.notices.clone());
        let cost = match known {
            Some((latest, cost)) if task.continues == Some(latest) => cost,
            _ => cost_so_far(session).await.map_err(errors::of)?,
        };
        Ok(Self {
            view: View::new(task, cost, notices),
            progress: session.engine().progress([task.id]),
            driver: None,
            leave: session.stop.child_token(),
        })
    }

    /// Drives the task and shows what happens. `None` if it waits for the next prompt to answer a question.
    async fn show(
        &mut self,
        session: &EditorSession,
        requests: &mut Requests,
        cancel: &CancellationToken,
    ) -> Result<Option<Outcome>, Error> {
        let driver = self.driver.get_or_insert_with(|| {
            let (engine, task) = (session.engine().clone(), self.view.task);
            let options = WaitOptions::new().timeout(WAIT_TIMEOUT);
            let options = options.until(self.leave.clone().cancelled_owned());
            tokio::spawn(async move { engine.wait(task, options).await })
        });
        let outcome = loop {
            if requests.follow(&self.view)
                && let Some(question) =
                    asking::open_question(session.engine(), &self.view).await.map_err(errors::of)?
                && !cancel.is_cancelled()
            {
                session.tell(&asking::in_words(&question)).await;
                return Ok(None);
            }
            let update = tokio::select! {
                outcome = &mut *driver => break outcome,
                update = self.progress.next() => update.map_err(errors::of)?,
            };
            let Some(update) = update else { break driver.await };
            self.view.apply(&update);
            session.show(self.view.take()).await;
        };
        self.driver = None;
        let outcome = outcome.map_err(errors::of)?.map_err(errors::of)?;
        while let Some(update) = self.progress.try_next().await.map_err(errors::of)? {
            self.view.apply(&update);
            session.show(self.view.take()).await;
        }
        Ok(Some(outcome))
    }

    /// Stops driving the task, which stays as it is.
    pub(super) async fn leave(mut self) {
        self.leave.cancel();
        if let Some(driver) = self.driver.take() {
            let ended = driver.await;
            tracing::debug!(?ended, "left a task");
        }
    }
}

impl Drop for PromptRun {
    fn drop(&mut self) {
        self.leave.cancel();
    }
}

/// What the conversation's settled prompts have cost.
async fn cost_so_far(session: &EditorSession) -> Result<Option<f64>, moorline::Error> {
    let mut cost = None;
    for task in session.conversation.tasks().await? {
        let end = session.engine().settlement(task).await?;
        cost = add_costs(cost, end.and_then(|end| end.total_cost_usd.or(end.cost_usd)));
    }
    Ok(cost)
}

fn stop_reason(task: TaskId, end: &Settlement, is_blocked: bool) -> Result<&'static str, Error> {
    Ok(match (end.state, end.stopped_by) {
        (Ending::Succeeded, _) => "end_turn",
        (Ending::Cancelled, _) => "cancelled",
        (_, Some(Bound::TokenBudget | Bound::CostBudget)) => "max_tokens",
        (_, Some(_)) => "max_turn_requests",
        _ if is_blocked => "refusal",
        _ => {
            let why = end.error.as_deref().unwrap_or("the prompt failed");
            return Err(errors::failed(why).data(json!({"task": task})));
        }
    })
}

fn describe_usage(usage: Usage) -> Value {
    json!({
        "totalTokens": usage.total(),
        "inputTokens": usage.input_tokens,
        "outputTokens": usage.output_tokens,
        "cachedReadTokens": usage.cache_read_tokens,
        "cachedWriteTokens": usage.cache_write_tokens,
    })
}
