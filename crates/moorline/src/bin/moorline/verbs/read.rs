//! The verbs that only read.

use std::time::Duration;

use moorline_engine::{Ending, MessageView, Spend, State, TaskView};
use moorline_protocol::{Inbox, TaskList};
use moorline_store::{ListQuery, TaskId};

use super::{Context, VerbResult};
use crate::{
    args::List,
    exit::Exit,
    next,
    output::{self, FAINT, STRONG, WARN, safe, styled},
    view::{
        self,
        transcript::Transcript,
        words::{describe_time, describe_usage, state_style},
    },
};

pub(super) async fn watch(context: &Context, task: TaskId, timeout: Duration) -> VerbResult {
    let engine = context.moorline.engine();
    engine.task(task).await?;
    let (mut follower, mut transcript) = (engine.follower(task), Transcript::live(task));
    let mut time_is_up = std::pin::pin!(tokio::time::sleep(timeout));
    loop {
        // What is already in the journal is replayed however short the timeout.
        let entry = match follower.try_next().await? {
            Some(entry) => Some(entry),
            None => {
                let next = async {
                    tokio::select! {
                        biased;
                        entry = follower.next() => entry,
                        () = &mut time_is_up => Ok(None),
                    }
                };
                // A spinner would wipe out the start of a line that is being streamed.
                if transcript.is_mid_line() {
                    next.await?
                } else {
                    context.showing("following", next).await?
                }
            }
        };
        let Some(entry) = entry else { break };
        let is_read = if context.json {
            output::raw([entry.json(), "\n"].concat())
        } else {
            output::text(transcript.render(&entry.record))
        };
        if !is_read {
            return Ok(Exit::Done);
        }
    }
    output::text(transcript.end_line());
    if let Some(settlement) = engine.settlement(task).await? {
        return Ok(Exit::of(&settlement));
    }
    let (state, next) = (engine.state(task).await?, next::wait(task));
    output::note(format_args!(
        "{} the task is {state}; `{next}` sees it through",
        styled(WARN, "timed out:")
    ));
    Ok(Exit::Bounded)
}

fn message_state(message: &MessageView) -> String {
    let unanswered = if message.delivered { "running" } else { "accepted" };
    message.reply.as_ref().map_or(unanswered.into(), |reply| reply.state.to_string())
}

pub(super) async fn inbox(context: &Context, task: TaskId) -> VerbResult {
    let view = context.moorline.engine().inspect(task).await?;
    if context.json {
        output::json(&Inbox::from(view));
    } else if view.messages.is_empty() {
        output::note("no messages");
    } else {
        for message in &view.messages {
            output::line(format_args!(
                "{} {}",
                styled(STRONG, safe(message.id.as_str())),
                message_state(message)
            ));
            output::line(format_args!("> {}", safe(&message.message.text)));
            if let Some(reply) = message
                .reply
                .as_ref()
                .and_then(|reply| reply.result.as_ref().or(reply.error.as_ref()))
            {
                output::line(safe(reply));
            }
        }
    }
    Ok(Exit::Done)
}

pub(super) async fn list(context: &Context, arguments: List) -> VerbResult {
    let query = ListQuery::newest(arguments.limit as usize).after(arguments.after);
    let workspace = (!arguments.all).then(|| context.moorline.workspace_key(&arguments.folder));
    let list = context.moorline.list(workspace.transpose()?, query).await?;
    if context.json {
        output::json(&list);
        return Ok(Exit::Done);
    }
    let TaskList { tasks: rows, after, notices, .. } = list;
    view::list::print(&rows);
    notices.iter().for_each(|notice| output::notice(notice));
    match after {
        Some(cursor) => output::note(styled(FAINT, format_args!("more: add `--after {cursor}`"))),
        None if rows.is_empty() && notices.is_empty() => {
            output::note(if arguments.all { "no tasks" } else { "no tasks in this workspace" })
        }
        None => {}
    }
    Ok(Exit::Done)
}

pub(super) async fn show(context: &Context, task: TaskId) -> VerbResult {
    if context.json {
        output::json(&context.moorline.details(task).await?);
        return Ok(Exit::Done);
    }
    let engine = context.moorline.engine();
    let mut view = engine.inspect(task).await?;
    if view.folder.is_none() {
        view.folder = context.private_folder(task).await;
    }
    let total = match engine.total_spend(task).await {
        // One child that cannot be read must not hide its parent.
        Err(error) if error.is_about_one_task() => None,
        total => Some(total?),
    };
    print_head(&view, total);
    Transcript::print_so_far(engine, &view).await?;
    for waiting in context.moorline.waiting_below(&view).await? {
        output::line(styled(FAINT, format_args!("in task {}:", waiting.task)));
        Transcript::print_waiting(engine, waiting.task, &waiting.call).await?;
    }
    Ok(Exit::Done)
}

fn print_head(view: &TaskView, total: Option<Spend>) {
    let stopping = view.cancel_requested && view.state != State::Settled(Ending::Cancelled);
    let state = styled(state_style(view.state), view.state)
        + if stopping { " (cancel requested)" } else { "" };
    let fields = [
        ("task", Some(view.task.id.to_string())),
        ("state", Some(state)),
        ("workspace", Some(safe(&view.workspace.to_string_lossy()).into_owned())),
        ("folder", view.folder.as_deref().map(output::path)),
        ("step", view.task.step.as_ref().map(|step| safe(step).into_owned())),
        ("backend", view.backend.as_ref().map(|backend| safe(backend).into_owned())),
        ("agent", view.agent.as_ref().map(|agent| safe(agent).into_owned())),
        ("wakes", view.wakes_at_ms.map(describe_time)),
        ("model", view.model.as_ref().map(|model| safe(model).into_owned())),
        ("parent", view.task.parent.map(String::from)),
        ("continues", view.task.continues.map(String::from)),
        ("prompt", (view.turns == 0).then(|| safe(&view.task.prompt).into_owned())),
        ("calls", Some(view.tool_calls.to_string())),
        ("usage", Some(describe_usage(view.usage, view.cost_usd))),
        (
            "in all",
            total
                .filter(|_| !view.children.is_empty())
                .map(|it| describe_usage(it.usage, it.cost_usd)),
        ),
    ];
    let children = view.children.iter().map(|child| ("child", Some(child.to_string())));
    for (name, value) in fields.into_iter().chain(children) {
        if let Some(value) = value {
            output::line(format_args!("{} {value}", styled(FAINT, format_args!("{name:<9}"))));
        }
    }
    output::line("");
}
