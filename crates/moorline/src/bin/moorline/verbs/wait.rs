//! Driving a task or waiting for it, and telling how that ended.

use std::{
    path::PathBuf,
    sync::{Arc, OnceLock},
    time::{Duration, UNIX_EPOCH},
};

use moorline_backend::EventKind;
use moorline_engine::{
    MessageId, Outcome as Found, PauseCode, Record, Settlement, State, WaitOptions,
};
use moorline_protocol::{Paused, Settled, StopCause, Unfinished};
use moorline_store::TaskId;
use parking_lot::Mutex;
use tokio::sync::mpsc;

use super::{Context, Outcome};
use crate::{
    approver,
    args::{Patience, Wait},
    exit::{Exit, Failure},
    interrupt, next,
    output::{self, BAD, WARN, safe, styled},
    progress::Progress,
    watchdog::Watchdog,
};

/// For a task that waits on another and has no deadline, so that a cycle of such waits ends in good time.
const CALLER_TIMEOUT: Duration = Duration::from_secs(30 * 60);
const MAX_QUEUED_APPROVALS: usize = 256;

pub(super) struct Goal {
    task: TaskId,
    message: Option<MessageId>,
    folder: Option<PathBuf>,
    patience: Patience,
}

impl Goal {
    pub(super) fn fresh(task: TaskId, patience: Patience) -> Self {
        Self { task, message: None, folder: None, patience }
    }
}

pub(super) async fn run(context: &Context, arguments: Wait) -> Outcome {
    let folder =
        arguments.folder.map(|folder| context.moorline.destination(&folder)).transpose()?;
    // A task that is driven here gets its files as it attaches; one that is over never does.
    if let Some(folder) = &folder
        && let Ok(Some(_)) = context.moorline.engine().settlement(arguments.target.task).await
    {
        context.moorline.fetch_files(arguments.target.task, folder).await?;
    }
    if let Some(agent) = &arguments.agent {
        context.moorline.move_to_agent(arguments.target.task, agent).await?;
        if !context.json {
            output::note(format_args!("the task goes on with the agent `{}`", safe(agent)));
        }
    }
    let message = arguments.message.as_deref().map(MessageId::from);
    drive(
        context,
        Goal { task: arguments.target.task, message, folder, patience: arguments.patience },
    )
    .await
}

pub(super) async fn drive(context: &Context, goal: Goal) -> Outcome {
    let patience = timeout(context, &goal.patience).await?;
    let signalled = Arc::new(OnceLock::new());
    let (signal, seen) = (interrupt::listen()?, Arc::clone(&signalled));
    let mut options = WaitOptions::new().timeout(patience).until(async move {
        let _ = seen.set(signal.await);
    });
    if let Some(message) = &goal.message {
        options = options.message(message.clone());
    }
    if let Some(folder) = &goal.folder {
        options = options.workspace(folder);
    }
    let (task, message, json) = (goal.task, goal.message.clone(), context.json);
    let watchdog = Watchdog::start(patience, move |signal| {
        // The store cannot be asked, and with this process gone its lock is free.
        print_unfinished(task, message.as_ref(), None, State::Resumable, signal, json)
    })?;
    let progress = (!json).then(|| Arc::new(Mutex::new(Progress::new(task))));
    let found = match &progress {
        Some(progress) => wait_showing(context, task, options, progress).await,
        None => context.moorline.engine().wait(task, options).await.map_err(Failure::from),
    };
    // Under the watchdog, since it asks the store.
    let folder = match found {
        Ok(Found::Paused(_) | Found::Unfinished(_)) if json => context.private_folder(task).await,
        _ => None,
    };
    drop(watchdog);
    let mut progress = progress.as_ref().map(|progress| progress.lock());
    progress.iter_mut().for_each(|progress| progress.make_room());
    match (found?, &mut progress) {
        (Found::Unfinished(state), _) => Ok(print_unfinished(
            task,
            goal.message.as_ref(),
            folder,
            state,
            signalled.get().copied(),
            json,
        )),
        (found, Some(progress)) => print_text(task, &found, progress),
        (found, None) => print_json(goal, folder, found),
    }
}

/// Drives a task on the way to something else, so it shows the progress and prints no outcome.
pub(super) async fn drive_quietly(context: &Context, task: TaskId) -> Result<Found, Failure> {
    let interrupted = interrupt::listen()?;
    let options = WaitOptions::new().until(async {
        interrupted.await;
    });
    if context.json {
        return Ok(context.moorline.engine().wait(task, options).await?);
    }
    let progress = Arc::new(Mutex::new(Progress::new(task)));
    let found = wait_showing(context, task, options, &progress).await;
    progress.lock().make_room();
    found
}

async fn timeout(context: &Context, patience: &Patience) -> Result<Duration, Failure> {
    let Some(caller) = context.moorline.environment().caller()? else {
        return Ok(patience.duration());
    };
    // A caller that this store does not know has no deadline to go by.
    let deadline_at =
        context.moorline.engine().task(caller).await.ok().and_then(|task| task.deadline_at_ms);
    let time_left = deadline_at.map(|at| {
        Duration::from_millis(at).saturating_sub(UNIX_EPOCH.elapsed().unwrap_or_default())
    });
    // A child shares the deadline, and gets a moment to report that it tripped.
    let time_left = time_left.map(|left| left + Duration::from_secs(2));
    Ok(patience.timeout.into_iter().chain(time_left).min().unwrap_or(CALLER_TIMEOUT))
}

async fn wait_showing(
    context: &Context,
    task: TaskId,
    options: WaitOptions,
    progress: &Arc<Mutex<Progress>>,
) -> Result<Found, Failure> {
    let engine = context.moorline.engine();
    if let Ok(None) = engine.settlement(task).await {
        let mut earlier = engine.follower(task);
        // The wait itself reports a journal that cannot be read.
        while let Ok(Some(entry)) = earlier.try_next().await {
            progress.lock().recall(&entry.record);
        }
    }
    let (ask, requests) = mpsc::channel(MAX_QUEUED_APPROVALS);
    let progress = Arc::clone(progress);
    let options = options.observe(move |task, entry| {
        progress.lock().show(task, &entry.record);
        if let Record::Agent(EventKind::ApprovalRequest { call, reason, .. }) = &entry.record {
            // One that does not fit can still be answered with `moorline approve`.
            let _ = ask.try_send(approver::Request {
                task,
                seq: entry.seq(),
                call: call.clone(),
                reason: reason.clone(),
            });
        }
    });
    let approve = async {
        approver::serve(engine, requests).await;
        std::future::pending().await
    };
    tokio::select! {
        found = engine.wait(task, options) => Ok(found?),
        never = approve => never,
    }
}

fn unknown(found: &Found) -> Failure {
    Failure::refused(format_args!("unexpected outcome: {found:?}"))
}

fn print_json(Goal { task, message, .. }: Goal, folder: Option<PathBuf>, found: Found) -> Outcome {
    match found {
        Found::Settled(settlement) => {
            let exit = Exit::of(&settlement);
            output::json(&Settled::new(task, message, settlement));
            Ok(exit)
        }
        Found::Paused(pause) => {
            let mut paused = Paused::new(task, message, pause, Some(next::wait(task)));
            paused.folder = folder;
            output::json(&paused);
            Ok(Exit::Failed)
        }
        other => Err(unknown(&other)),
    }
}

fn print_unfinished(
    task: TaskId,
    message: Option<&MessageId>,
    folder: Option<PathBuf>,
    state: State,
    signal: Option<Exit>,
    json: bool,
) -> Exit {
    if json {
        let cause = if signal.is_some() { StopCause::Interrupted } else { StopCause::Timeout };
        let mut unfinished =
            Unfinished::new(task, message.cloned(), cause, state, Some(next::wait(task)));
        unfinished.folder = folder;
        output::json(&unfinished);
    } else {
        let why = styled(WARN, if signal.is_some() { "interrupted:" } else { "timed out:" });
        let next = next::wait(task);
        output::note(format_args!("{why} the task is {state}; to go on, run `{next}`"));
    }
    signal.unwrap_or(Exit::Bounded)
}

fn print_text(task: TaskId, found: &Found, progress: &mut Progress) -> Outcome {
    let next = next::wait(task);
    match found {
        Found::Settled(settlement) => {
            print_settlement(settlement, progress);
            Ok(Exit::of(settlement))
        }
        Found::Paused(pause) => {
            output::note(format_args!(
                "{} {}",
                styled(WARN, format_args!("paused ({}):", pause.code)),
                safe(&pause.error)
            ));
            match pause.code {
                PauseCode::Program => output::note("Nothing is lost."),
                _ => output::note(format_args!(
                    "Nothing is lost. Once that is mended, run `{next}`."
                )),
            }
            if pause.code == PauseCode::Corrupt {
                output::note(
                    "If it cannot be mended, `moorline cancel` settles the damaged task. If that one had settled already, use `moorline remove`.",
                );
            }
            Ok(Exit::Failed)
        }
        other => Err(unknown(other)),
    }
}

fn print_settlement(settlement: &Settlement, progress: &mut Progress) {
    if let Some(answer) = &settlement.result {
        progress.answer(answer);
    }
    settlement.notices.iter().for_each(|notice| progress.notice(notice));
    if !settlement.denied_egress.is_empty() {
        output::notice(&format!(
            "refused connections to {}; see --allow-host",
            settlement.denied_egress.join(", ")
        ));
    }
    if Exit::of(settlement) != Exit::Done {
        let error = settlement.error.as_deref().unwrap_or("no reason was recorded");
        output::note(format_args!(
            "{} {}",
            styled(BAD, format_args!("{}:", settlement.state)),
            safe(error)
        ));
    }
}
