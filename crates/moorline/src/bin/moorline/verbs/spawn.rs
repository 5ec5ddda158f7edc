//! Records a task, and drives it unless that is left to `wait`.

use moorline::{Agent, Handle};
use moorline_protocol::Spawned;
use moorline_store::TaskId;

use super::{Context, VerbResult, wait};
use crate::{
    args::Spawn,
    exit::{Exit, Failure},
    input::{Input, UNREAD_NOTICE},
    next,
    output::{self, FAINT, styled},
};

pub(super) async fn run(context: &Context, prompt: Input, arguments: Spawn) -> VerbResult {
    let caller = context.moorline.environment().caller()?;
    let drives = arguments.drive || (!arguments.resumable && caller.is_none());
    let here = arguments.folder.as_deref().unwrap_or(".".as_ref());
    let previous =
        match arguments.previous.as_ref().or(arguments.continues_last.then_some(&Handle::LAST)) {
            Some(handle) => Some(context.moorline.find_task(handle, here).await?),
            None => None,
        };
    let parent = caller.filter(|_| !arguments.detached);
    let (agent, is_private) = agent(context, &arguments, previous, parent).await?;
    if drives {
        agent.require_provider()?;
    }
    context.moorline.require_fit(&agent, &prompt.message)?;
    let sharing_notice = match is_private {
        true => None,
        false => context.moorline.shared_folder_notice(agent.workspace()).await?,
    };
    let leaves_data = prompt.leaves_data();
    let mut notices = sharing_notice.into_iter().chain(leaves_data.then(|| UNREAD_NOTICE.into()));
    let agent = notices.try_fold(agent, Agent::with_notice)?;
    let mut request = agent.request(prompt.message.clone());
    if let Some(parent) = parent {
        request = request.child_of(parent);
    }
    if let Some(previous) = previous {
        request = request.continuing(previous);
    }
    let task = context.moorline.spawn(request).await?;
    let folder = if is_private { context.private_folder(task).await } else { None };

    if drives {
        if !context.json {
            output::note(styled(FAINT, format_args!("task {task}")));
            if let Some(folder) = &folder {
                output::note(styled(FAINT, format_args!("folder {}", output::path(folder))));
            }
        }
        let exit = wait::drive(context, wait::WaitTarget::fresh(task, arguments.time_limit)).await;
        if !context.json {
            // A slow program before the pipe had written nothing at the start.
            if !leaves_data && prompt.leaves_data() {
                output::notice(UNREAD_NOTICE);
            }
            output::note(styled(FAINT, format_args!("next: use `moorline watch {task}`")));
        }
        return exit;
    }
    let next = next::wait(task);
    if context.json {
        let mut spawned = Spawned::resumable(task, next, agent.notices().to_vec());
        spawned.folder = folder;
        output::json(&spawned);
    } else {
        agent.notices().iter().for_each(|notice| output::notice(notice));
        output::line(format_args!("task {task}: resumable"));
        output::note(styled(FAINT, format_args!("next: use `{next}`")));
    }
    Ok(Exit::Done)
}

/// Also says whether its task will work in a private folder.
async fn agent(
    context: &Context,
    arguments: &Spawn,
    previous: Option<TaskId>,
    parent: Option<TaskId>,
) -> Result<(Agent, bool), Failure> {
    let (moorline, mut flags) = (&context.moorline, arguments.settings.clone());
    if let Some(parent) = parent {
        flags = moorline.with_rules_of(parent, flags).await?;
    }
    let Some(previous) = previous else {
        let agent = moorline.agent(arguments.folder.as_deref().unwrap_or(".".as_ref()), flags)?;
        let is_private = agent.options().isolate;
        return Ok((agent, is_private));
    };
    let mut view = moorline.engine().inspect(previous).await?;
    // It goes on with the agent that it was moved to.
    view.task.options = view.options;
    if view.settlement.is_none() {
        return Err(Failure::refused(format_args!(
            "refused: task {previous} has not settled; use `moorline send {previous} TEXT`, or `moorline wait {previous}` first"
        )));
    }
    let agent = moorline.agent_after(
        &view.task,
        arguments.folder.as_ref().unwrap_or(&view.workspace),
        flags,
    )?;
    let is_private = agent.options().isolate || view.task.private_folder.is_some();
    Ok((agent, is_private))
}
