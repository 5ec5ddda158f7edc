//! Running a flow's code for the driver of its task.

use std::sync::Arc;

use moorline_backend::async_trait;
use moorline_engine::{Ending, Engine, FlowBody, FlowSite, Outcome, Pause, PauseCode, WaitOptions};
use moorline_store::TaskId;
use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;
use tokio::sync::{Notify, mpsc, oneshot};

use crate::{
    Flow, Host, Result, RunError,
    error::with_sources,
    replay::Replay,
    step::{Attach, AttachState, recordable},
};

type Ended = Result<Value, String>;

/// Drives the flow `task` with this code, or waits for whoever drives it, and gives its result.
///
/// The code runs within this future, so it may borrow and need not be `Send`.
///
/// # Errors
/// [`RunError::Ended`] is final. After any other, running it again goes on.
pub async fn run<T: Serialize + DeserializeOwned>(
    engine: &Engine,
    host: Arc<dyn Host>,
    task: TaskId,
    options: WaitOptions,
    code: impl AsyncFn(Flow) -> Result<T>,
) -> Result<T, RunError> {
    let (relay, mut attaches) = mpsc::channel::<(FlowSite, oneshot::Sender<Ended>)>(1);
    let run_code = async {
        while let Some((site, mut reply)) = attaches.recv().await {
            let running = run_attached(site, Arc::clone(&host), |flow| code(flow));
            let ended = tokio::select! {
                biased;
                // The attach has ended.
                () = reply.closed() => continue,
                ended = running => ended,
            };
            if reply.send(ended).is_err() {
                tracing::debug!("a flow came to its end just as its attach did");
            }
        }
        std::future::pending().await
    };
    let outcome = tokio::select! {
        biased;
        never = run_code => never,
        outcome = engine.wait(task, options.flow(Arc::new(Relay(relay)))) => outcome?,
    };
    match outcome {
        Outcome::Settled(end) if end.state == Ending::Succeeded => {
            serde_json::from_value(end.structured.unwrap_or_default())
                .map_err(|source| RunError::OtherResult { task, source })
        }
        Outcome::Settled(end) => Err(RunError::Ended { task, settlement: Box::new(end) }),
        Outcome::Paused(pause) => Err(RunError::Paused { task, pause: Box::new(pause) }),
        _ => Err(RunError::Stopped(task)),
    }
}

/// Hands each attach over to [`run`], whose code the engine cannot hold.
struct Relay(mpsc::Sender<(FlowSite, oneshot::Sender<Ended>)>);

#[async_trait]
impl FlowBody for Relay {
    async fn run(&self, site: FlowSite) -> Ended {
        let (reply, replied) = oneshot::channel();
        if self.0.send((site, reply)).await.is_ok()
            && let Ok(ended) = replied.await
        {
            return ended;
        }
        // `run` is being dropped, and this with it.
        std::future::pending().await
    }
}

/// For a [`FlowBody`]: replays the flow's record through `code`, and goes on from there.
///
/// # Errors
/// The words of the error that `code` returned, or why its result cannot be recorded. If the flow has to pause, this
/// never returns.
pub async fn run_attached<T: Serialize, F: Future<Output = Result<T>>>(
    site: FlowSite,
    host: Arc<dyn Host>,
    code: impl FnOnce(Flow) -> F,
) -> Result<Value, String> {
    let (mut replay, mut journal) = (Replay::default(), site.engine().follower(site.task().id));
    loop {
        match journal.try_next().await {
            Ok(Some(entry)) => replay.apply(entry),
            Ok(None) => break,
            Err(error) => match site.pause(error.into()).await {},
        }
    }
    let attach = Arc::new(Attach {
        site,
        host,
        state: Mutex::new(AttachState { replay, ..AttachState::default() }),
        changed: Notify::new(),
        order_waker: Default::default(),
        landing: Default::default(),
    });
    let flow = Flow { attach: Arc::clone(&attach), scope: "".into() };
    let mut code = std::pin::pin!(code(flow));
    let result = match attach.run_in_order(code.as_mut()).await {
        Ok(result) => result.map_err(|error| with_sources(&error)).and_then(|result| {
            recordable(&result)
                .map_err(|why| format!("the flow's result cannot be recorded: {why}"))
        }),
        Err(pause) => match attach.site.pause(pause).await {},
    };
    let objection = {
        let state = attach.state.lock();
        // Code that has given up waiting for a paused step must not end the flow for good.
        let pause = state.pauses.first().map(|(_, pause)| pause.clone());
        let missed = state.replay.require_all_reached(result.as_ref().err()).err();
        pause.or(missed.map(|why| Pause::new(PauseCode::Program, why)))
    };
    match objection {
        Some(pause) => match attach.site.pause(pause).await {},
        None => result,
    }
}
