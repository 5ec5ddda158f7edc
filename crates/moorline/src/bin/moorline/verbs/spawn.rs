use moorline::Agent;
use moorline_protocol::Spawned;

use super::{Context, Outcome, wait};
use crate::{
    args::Spawn,
    exit::{Exit, Failure},
    next,
    output::{self, FAINT, styled},
};

pub(super) async fn run(context: &Context, prompt: String, arguments: Spawn) -> Outcome {
    let caller = context.moorline.environment().caller()?;
    let drives = arguments.drive || (!arguments.resumable && caller.is_none());
    let (agent, is_private) = agent(context, &arguments).await?;
    if drives {
        agent.require_provider()?;
    }
    let company = match is_private {
        true => None,
        false => context.moorline.shared_folder_notice(agent.workspace()).await?,
    };
    let agent = company.into_iter().try_fold(agent, Agent::with_notice)?;
    let mut request = agent.request(prompt);
    if let Some(parent) = caller.filter(|_| !arguments.detached) {
        request = request.child_of(parent);
    }
    if let Some(previous) = arguments.previous {
        request = request.continuing(previous);
    }
    let task = context.moorline.spawn(request).await?;
    let folder = if is_private { context.private_folder(task).await } else { None };

    if drives {
        if !context.json {
            output::note(styled(FAINT, format_args!("task {task}")));
            folder.iter().for_each(|it| {
                output::note(styled(FAINT, format_args!("folder {}", output::path(it))))
            });
        }
        let exit = wait::drive(context, wait::Goal::fresh(task, arguments.patience)).await;
        if !context.json {
            if is_private && matches!(exit, Ok(Exit::Done)) {
                output::note(format_args!(
                    "its changes are in its own folder; `moorline land {task}` brings them here"
                ));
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
async fn agent(context: &Context, arguments: &Spawn) -> Result<(Agent, bool), Failure> {
    let (moorline, flags) = (&context.moorline, arguments.settings.clone());
    let Some(previous) = arguments.previous else {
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
