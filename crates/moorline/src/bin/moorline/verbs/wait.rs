//! Driving a task or waiting for it, and telling how that ended.

use std::{
    io::{self, IsTerminal},
    path::PathBuf,
    sync::{Arc, OnceLock},
    time::{Duration, Instant, UNIX_EPOCH},
};

use moorline_engine::{Ending, MessageId, Outcome, Pause, PauseCode, State, WaitOptions};
use moorline_protocol::{Paused, Settled, StopCause, Unfinished};
use moorline_store::TaskId;
use parking_lot::Mutex;

use super::{Context, VerbResult};
use crate::{
    approver,
    args::{TimeLimit, Wait},
    exit::{Exit, Failure},
    interrupt, next,
    output::{self, FAINT, WARN, safe, styled},
    view::{
        closing,
        progress::{self, Progress},
        words::describe_pause,
    },
    watchdog::Watchdog,
};

/// For a task that waits on another and has no deadline, so that a cycle of such waits ends in good time.
const CALLER_TIMEOUT: Duration = Duration::from_secs(30 * 60);

pub(super) struct WaitTarget {
    task: TaskId,
    message: Option<MessageId>,
    folder: Option<PathBuf>,
    time_limit: TimeLimit,
}

impl WaitTarget {
    pub(super) fn fresh(task: TaskId, time_limit: TimeLimit) -> Self {
        Self { task, message: None, folder: None, time_limit }
    }
}

pub(super) async fn run(context: &Context, arguments: Wait) -> VerbResult {
    let task = context.find(&arguments.target).await?;
    let folder =
        arguments.folder.map(|folder| context.moorline.destination(&folder)).transpose()?;
    // A task that is driven here gets its files as it attaches; one that is over never does.
    if let Some(folder) = &folder
        && let Ok(Some(_)) = context.moorline.engine().settlement(task).await
    {
        context.moorline.fetch_files(task, folder).await?;
    }
    if let Some(agent) = &arguments.agent {
        context.moorline.move_to_agent(task, agent).await?;
        if !context.json {
            output::note(format_args!("the task goes on with the agent `{}`", safe(agent)));
        }
    }
    let message = arguments.message.as_deref().map(MessageId::from);
    drive(context, WaitTarget { task, message, folder, time_limit: arguments.time_limit }).await
}

pub(super) async fn drive(context: &Context, target: WaitTarget) -> VerbResult {
    let time_limit = timeout(context, &target.time_limit).await?;
    let signalled = Arc::new(OnceLock::new());
    let (signal, seen) = (interrupt::listen()?, Arc::clone(&signalled));
    let mut options = WaitOptions::new().timeout(time_limit).until(async move {
        let _ = seen.set(signal.await);
    });
    if let Some(message) = &target.message {
        options = options.message(message.clone());
    }
    if let Some(folder) = &target.folder {
        options = options.workspace(folder);
    }
    let (task, message, json) = (target.task, target.message.clone(), context.json);
    let watchdog = Watchdog::start(time_limit, move |signal| {
        // The store cannot be asked, and with this process gone its lock is free.
        print_unfinished(task, message.as_ref(), None, State::Resumable, signal, json)
    })?;
    let (engine, began) = (context.moorline.engine(), Instant::now());
    let was_over = !json && matches!(engine.settlement(task).await, Ok(Some(_)));
    let progress = (!json).then(|| Arc::new(Mutex::new(Progress::new(task))));
    let found = match &progress {
        Some(progress) => wait_showing(context, task, options, progress).await,
        None if context.streams_json => wait_streaming(context, task, options).await,
        None => engine.wait(task, options).await.map_err(Failure::from),
    };
    // Under the watchdog, since it asks the store.
    let folder = match found {
        Ok(Outcome::Paused(_) | Outcome::Unfinished(_)) if json => {
            context.private_folder(task).await
        }
        _ => None,
    };
    drop(watchdog);
    match (found?, progress) {
        (Outcome::Unfinished(state), _) => Ok(print_unfinished(
            task,
            target.message.as_ref(),
            folder,
            state,
            signalled.get().copied(),
            json,
        )),
        (found, None) => print_json(target, folder, found),
        (Outcome::Settled(settlement), Some(progress)) => {
            progress.lock().settle(&settlement);
            // A message's reply is not the end of the run.
            if target.message.is_none() {
                let has_changes =
                    closing::print(&context.moorline, task, (!was_over).then(|| began.elapsed()))
                        .await;
                advise(
                    task,
                    has_changes,
                    settlement.folder.is_some() && settlement.state == Ending::Succeeded,
                    settlement.backend.is_some(),
                );
            }
            Ok(Exit::of(&settlement))
        }
        (Outcome::Paused(pause), Some(_)) => Ok(print_pause(task, &pause)),
        (other, Some(_)) => Err(unknown(&other)),
    }
}

/// What a person would do next.
fn advise(task: TaskId, has_changes: bool, can_land: bool, can_continue: bool) {
    let short = next::short(task);
    let steps = [
        (has_changes, format!("moorline diff {short}"), "shows the changes"),
        (can_land, format!("moorline land {short}"), "brings them here from its own folder"),
        (has_changes && !can_land, format!("moorline rewind {short}"), "takes them back"),
        (
            can_continue,
            format!("moorline chat --continue {short}"),
            "goes on with the conversation",
        ),
    ];
    for (_, command, effect) in steps.iter().filter(|(applies, ..)| *applies) {
        output::note(styled(FAINT, format_args!("`{command}` {effect}")));
    }
}

/// Drives a task on the way to something else, so it shows the progress and prints no outcome.
pub(super) async fn drive_quietly(context: &Context, task: TaskId) -> Result<Outcome, Failure> {
    let interrupted = interrupt::listen()?;
    let options = WaitOptions::new().until(async {
        interrupted.await;
    });
    if context.json {
        return Ok(context.moorline.engine().wait(task, options).await?);
    }
    wait_showing(context, task, options, &Arc::new(Mutex::new(Progress::new(task)))).await
}

async fn timeout(context: &Context, time_limit: &TimeLimit) -> Result<Duration, Failure> {
    let Some(caller) = context.moorline.environment().caller()? else {
        return Ok(time_limit.duration());
    };
    // A caller that this store does not know has no deadline to go by.
    let deadline_at =
        context.moorline.engine().task(caller).await.ok().and_then(|task| task.deadline_at_ms);
    let time_left = deadline_at.map(|at| {
        Duration::from_millis(at).saturating_sub(UNIX_EPOCH.elapsed().unwrap_or_default())
    });
    // A child shares the deadline, and gets a moment to report that it tripped.
    let time_left = time_left.map(|left| left + Duration::from_secs(2));
    Ok(time_limit.timeout.into_iter().chain(time_left).min().unwrap_or(CALLER_TIMEOUT))
}

async fn wait_showing(
    context: &Context,
    task: TaskId,
    options: WaitOptions,
    progress: &Arc<Mutex<Progress>>,
) -> Result<Outcome, Failure> {
    let engine = context.moorline.engine();
    let (options, requests) = progress::observing(engine, task, options, progress).await;
    let approve = async {
        approver::serve(engine, requests).await;
        std::future::pending().await
    };
    let found = tokio::select! {
        found = engine.wait(task, options) => found,
        never = approve => never,
    };
    progress.lock().make_room();
    Ok(found?)
}

/// Prints the whole journal as it grows, whoever drives the task.
async fn wait_streaming(
    context: &Context,
    task: TaskId,
    options: WaitOptions,
) -> Result<Outcome, Failure> {
    let engine = context.moorline.engine();
    let mut journal = engine.follower(task);
    let print = |entry: moorline_engine::Entry| output::raw([entry.json(), "\n"].concat());
    let follow = async {
        // The wait itself reports a journal that cannot be read.
        while journal.next().await.is_ok_and(|entry| entry.is_some_and(print)) {}
        std::future::pending().await
    };
    let found = tokio::select! {
        found = engine.wait(task, options) => found?,
        never = follow => never,
    };
    while journal.try_next().await.is_ok_and(|entry| entry.is_some_and(print)) {}
    Ok(found)
}

fn unknown(found: &Outcome) -> Failure {
    Failure::refused(format_args!("unexpected outcome: {found:?}"))
}

fn print_json(
    WaitTarget { task, message, .. }: WaitTarget,
    folder: Option<PathBuf>,
    found: Outcome,
) -> VerbResult {
    match found {
        Outcome::Settled(settlement) => {
            let exit = Exit::of(&settlement);
            output::json(&Settled::new(task, message, settlement));
            Ok(exit)
        }
        Outcome::Paused(pause) => {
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
        // The terminal has echoed `^C`, perhaps after a prompt.
        let gap = if signal == Some(interrupt::INTERRUPTED) && io::stderr().is_terminal() {
            "\n"
        } else {
            ""
        };
        output::note(format_args!("{gap}{why} the task is {state}; to go on, run `{next}`"));
    }
    signal.unwrap_or(Exit::Bounded)
}

fn print_pause(task: TaskId, pause: &Pause) -> Exit {
    output::note(describe_pause(pause));
    match pause.code {
        PauseCode::Program => output::note("Nothing is lost."),
        _ => output::note(format_args!(
            "Nothing is lost. Once that is mended, run `{}`.",
            next::wait(task)
        )),
    }
    if pause.code == PauseCode::Corrupt {
        output::note(
            "If it cannot be mended, `moorline cancel` settles the damaged task. If that one had settled already, use `moorline remove`.",
        );
    }
    Exit::Failed
}
