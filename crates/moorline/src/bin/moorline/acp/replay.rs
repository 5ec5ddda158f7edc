//! Showing a stored conversation again.

use agent_client_protocol_schema::v1::Error;
use moorline_engine::{EngineError, State};
use moorline_store::TaskId;

use super::{
    asking, content, errors,
    session::{BetweenPrompts, EditorSession},
    view::{Shown, View},
};

pub(super) async fn run(
    session: &EditorSession,
    between: &mut BetweenPrompts,
) -> Result<(), Error> {
    (between.cost, between.notices) = (None, Vec::new());
    for task in session.conversation.tasks().await.map_err(errors::of)? {
        if let Err(error) = replay(session, task, between).await {
            // One damaged prompt must not take the others with it.
            session.tell(&content::quoted(&format!("the rest cannot be shown: {error}"))).await;
        }
    }
    Ok(())
}

async fn replay(
    session: &EditorSession,
    task: TaskId,
    between: &mut BetweenPrompts,
) -> Result<(), EngineError> {
    let engine = session.engine();
    let (request, state) = (engine.task(task).await?, engine.state(task).await?);
    let (cost, notices) = (between.cost.and_then(|(_, cost)| cost), between.notices.clone());
    let mut view = View::new(&request, cost, notices).for_replay(&request);
    let mut progress = engine.progress([task]);
    show(session, view.take()).await;
    while let Some(update) = progress.try_next().await? {
        view.apply(&update);
        show(session, view.take()).await;
    }
    between.notices.clone_from(&view.notices);
    if matches!(state, State::Settled(_)) {
        between.cost = Some((task, view.cost()));
    } else if let Some(question) = asking::open_question(engine, &view).await? {
        session.tell(&asking::in_words(&question)).await;
    } else if state == State::Running {
        let news = format!("another process is running this prompt; see `moorline watch {task}`");
        session.tell(&content::quoted(&news)).await;
    } else {
        view.cut_off();
        show(session, view.take()).await;
        let news = format!(
            "this prompt was interrupted. The next one goes on from what it had done, or `moorline wait {task}` finishes it"
        );
        session.tell(&content::quoted(&news)).await;
    }
    Ok(())
}

/// The protocol's notices are news, and no part of a history, so here each is a message.
async fn show(session: &EditorSession, all: Vec<Shown>) {
    for shown in all {
        match shown {
            Shown::Update(update) => session.update(update).await,
            Shown::Notice(_, text) => session.tell(&content::quoted(&text)).await,
        }
    }
}
