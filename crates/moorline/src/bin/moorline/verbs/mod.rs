//! One module for each verb or family of verbs.

mod account;
mod acp;
mod canary;
mod completions;
mod demo;
mod diff;
mod doctor;
mod export;
mod gc;
mod land;
mod mail;
mod manual;
mod read;
mod remove;
mod rewind;
mod serve;
mod spawn;
mod wait;

use std::{path::PathBuf, time::Duration};

use moorline::{Environment, Moorline};
use moorline_store::{StoreError, TaskId};

pub(crate) use self::{
    acp::Acp, canary::Canaries, diff::Diff, export::Export, gc::Gc, land::Land, rewind::Rewind,
    serve::Serve,
};
use crate::{
    args::{Cli, Target, Verb},
    exit::{Exit, Failure},
    input::{Input, words},
    spinner::Spinner,
};

/// `--timeout 0s` asks how a task stands, which still takes a connection.
const MIN_OPEN_TIMEOUT: Duration = Duration::from_secs(15);
const SLOW_OPEN_NOTICE_AFTER: Duration = Duration::from_secs(5);

type VerbResult = Result<Exit, Failure>;

/// What most verbs need.
struct Context {
    moorline: Moorline,
    json: bool,
    /// Whether the journal is printed before the object.
    streams_json: bool,
}

impl Context {
    async fn find(&self, target: &Target) -> Result<TaskId, Failure> {
        Ok(self.moorline.find_task(&target.task, ".".as_ref()).await?)
    }

    async fn showing<T>(&self, doing: &'static str, work: impl Future<Output = T>) -> T {
        if self.json { work.await } else { Spinner::during(doing, work).await }
    }

    /// The task's private folder, for a report. `None` too if the task cannot be read.
    async fn private_folder(&self, task: TaskId) -> Option<PathBuf> {
        let task = self.moorline.engine().task(task).await.ok()?;
        self.moorline.private_folder(&task).await.ok()?
    }
}

pub(crate) async fn run(Cli { verb, json }: Cli, environment: Environment) -> VerbResult {
    let runs_agents = matches!(
        verb,
        Verb::Spawn(_) | Verb::Chat(_) | Verb::Wait(_) | Verb::Serve(_) | Verb::Acp(_)
    ) || matches!(&verb, Verb::Land(arguments) if arguments.resolve);
    // These do one thing and end. The others have agents, clients or a person to hear, even while a disk is slow.
    let reads_inline = matches!(verb, Verb::Rewind(_) | Verb::Diff(_));
    let time_limit = match &verb {
        Verb::Spawn(arguments) => arguments.time_limit.timeout,
        Verb::Wait(arguments) => arguments.time_limit.timeout,
        Verb::Watch { time_limit, .. } => time_limit.timeout,
        _ => None,
    };
    let streams_json = verb.streams_json();
    let opened = std::cell::OnceCell::new();
    let open = async || {
        let mut builder = Moorline::builder(environment.clone()).like_the_command();
        if !runs_agents {
            // A mistake in that file must not keep anyone from looking at a task, or from stopping or undoing it.
            builder = builder.without_user_settings();
        }
        let opening = if reads_inline { builder.with_inline_reads() } else { builder }.open();
        // A full database is waited for, but not for much longer than the user would wait for the task.
        let limit = time_limit.map_or(Duration::MAX, |time_limit| time_limit.max(MIN_OPEN_TIMEOUT));
        let moorline = open_within(limit, opening).await?;
        opened.get_or_init(|| moorline.clone());
        Ok::<_, Failure>(Context { moorline, json, streams_json })
    };
    let open_at = async |target: Target| {
        let context = open().await?;
        context.find(&target).await.map(|task| (context, task))
    };
    let outcome = match verb {
        Verb::Spawn(arguments) => {
            let prompt = Input::read("prompt", &arguments.prompt, &arguments.attachments.files)?;
            spawn::run(&open().await?, prompt, *arguments).await
        }
        Verb::Chat(_) if json => Err(Failure::usage(
            "`chat` is for a person; a program uses `spawn --stream-json`, or `acp`",
        )),
        // Their tasks would be nobody's children, and so free of that task's limits and rules.
        Verb::Chat(_) | Verb::Acp(_) if environment.caller()?.is_some() => Err(Failure::usage(
            "a conversation cannot be a task's child; unset MOORLINE_TASK_ID, or use `spawn`",
        )),
        Verb::Chat(arguments) => crate::chat::run(open().await?.moorline, *arguments).await,
        Verb::Send { target, text, attachments, steer, id } => {
            let message = Input::read("message", &text, &attachments.files)?;
            let (context, task) = open_at(target).await?;
            mail::send(&context, task, message, steer, id).await
        }
        Verb::Wait(arguments) => wait::run(&open().await?, arguments).await,
        Verb::Watch { target, time_limit } => {
            let (context, task) = open_at(target).await?;
            read::watch(&context, task, time_limit.duration()).await
        }
        Verb::Inbox(target) => {
            let (context, task) = open_at(target).await?;
            read::inbox(&context, task).await
        }
        Verb::List(arguments) => read::list(&open().await?, arguments).await,
        Verb::Show(target) => {
            let (context, task) = open_at(target).await?;
            read::show(&context, task).await
        }
        Verb::Cancel(target) => {
            let (context, task) = open_at(target).await?;
            mail::cancel(&context, task).await
        }
        Verb::Approve { target, call, deny, reason, always } => {
            let approval = if deny {
                crate::approver::denial(reason)
            } else {
                moorline_backend::Approval::Allow
            };
            let (context, task) = open_at(target).await?;
            mail::approve(&context, task, call.map(Into::into), approval, always).await
        }
        Verb::Answer { target, text, call } => {
            let text = words("answer", &text)?;
            let (context, task) = open_at(target).await?;
            mail::answer(&context, task, call.map(Into::into), text).await
        }
        Verb::Diff(arguments) => diff::run(&open().await?, arguments).await,
        Verb::Rewind(arguments) => rewind::run(&open().await?, arguments).await,
        Verb::Land(arguments) => land::run(&open().await?, arguments).await,
        Verb::Export(arguments) => export::run(&open().await?, arguments).await,
        Verb::Remove { target, force } => {
            let (context, task) = open_at(target).await?;
            remove::run(&context, task, force).await
        }
        Verb::Gc(arguments) => gc::run(&open().await?, arguments).await,
        Verb::Trust { dir, revoke } => account::trust(&open().await?, &dir, revoke),
        Verb::Login { provider } => account::login(&open().await?, provider).await,
        Verb::Serve(arguments) => serve::run(&open().await?, *arguments).await,
        Verb::Acp(arguments) => acp::run(&open().await?, *arguments).await,
        Verb::Canary(arguments) => canary::run(&environment, arguments, json).await,
        Verb::Doctor => doctor::run(&environment, json).await,
        Verb::Demo => demo::run(&environment, json).await,
        Verb::Schema => manual::schema(json),
        Verb::Completions { shell, tasks: true } => completions::tasks(&open().await?, shell).await,
        Verb::Completions { shell, .. } => completions::script(shell, json),
        Verb::Man { into } => manual::man(into.as_deref(), json),
    };
    if let Some(moorline) = opened.get() {
        moorline.flush_traces().await;
    }
    outcome
}

/// Gives `opening` this long, and says meanwhile what the wait is for.
async fn open_within(
    limit: Duration,
    opening: impl Future<Output = Result<Moorline, moorline::Error>>,
) -> Result<Moorline, moorline::Error> {
    let time_limit = async {
        tokio::time::sleep(SLOW_OPEN_NOTICE_AFTER).await;
        crate::output::notice("waiting for the store, which is slow or has no connection left");
        tokio::time::sleep(limit.saturating_sub(SLOW_OPEN_NOTICE_AFTER)).await;
        StoreError::Unavailable(format!("the store did not take a connection in {limit:?}"))
    };
    tokio::select! {
        opened = opening => opened,
        error = time_limit => Err(error.into()),
    }
}
