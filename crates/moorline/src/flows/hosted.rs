//! Flows whose code the builder was given.
//!
//! Each run has a thread of its own. The compiler often cannot tell that a future with async closures in it is `Send`,
//! and code that runs in place should run on a worker unchanged.

use std::{panic::AssertUnwindSafe, sync::Arc};

use futures_util::{FutureExt, future::LocalBoxFuture};
use moorline_backend::async_trait;
use moorline_engine::{FlowBody, FlowSite, Pause, PauseCode};
use moorline_flow::{Flow, Host};
use serde::Serialize;
use serde_json::Value;
use tokio::{runtime::Handle, sync::oneshot};
use tracing::Instrument;

use super::host::FlowHost;
use crate::{Moorline, provision::TaskProvisioner};

/// As much as a main thread has, where the same code may have been tried first.
const STACK_BYTES: usize = 8 << 20;

/// A flow's code with its closure and result types erased, so that flows can be kept in one map.
trait Code: Send + Sync {
    fn run(&self, site: FlowSite, host: Arc<dyn Host>)
    -> LocalBoxFuture<'_, Result<Value, String>>;
}

impl<T: Serialize, F: AsyncFn(Flow) -> moorline_flow::Result<T> + Send + Sync> Code for F {
    fn run(
        &self,
        site: FlowSite,
        host: Arc<dyn Host>,
    ) -> LocalBoxFuture<'_, Result<Value, String>> {
        Box::pin(async move { moorline_flow::run_attached(site, host, |flow| self(flow)).await })
    }
}

#[derive(Clone)]
pub(crate) struct FlowCode(Arc<dyn Code>);

impl FlowCode {
    pub(crate) fn new<T: Serialize>(
        code: impl AsyncFn(Flow) -> moorline_flow::Result<T> + Send + Sync + 'static,
    ) -> Self {
        Self(Arc::new(code))
    }

    pub(crate) fn on(&self, provisioner: Arc<TaskProvisioner>) -> Arc<dyn FlowBody> {
        Arc::new(Hosted { code: self.clone(), provisioner })
    }
}

struct Hosted {
    code: FlowCode,
    provisioner: Arc<TaskProvisioner>,
}

#[async_trait]
impl FlowBody for Hosted {
    async fn run(&self, site: FlowSite) -> Result<Value, String> {
        let host =
            Arc::new(FlowHost(Moorline::of(Arc::clone(&self.provisioner), site.engine().clone())));
        let (code, its_site, runtime) = (self.code.clone(), site.clone(), Handle::current());
        let ((mut reply, replied), span) = (oneshot::channel(), tracing::Span::current());
        let run = move || {
            let until_dropped = async {
                tokio::select! {
                    biased;
                    () = reply.closed() => None,
                    ended = AssertUnwindSafe(code.0.run(its_site, host)).catch_unwind() => Some(ended.ok()),
                }
            };
            if let Some(Some(ended)) = runtime.block_on(until_dropped.instrument(span)) {
                drop(reply.send(ended));
            }
        };
        let why = match std::thread::Builder::new()
            .name("flow".into())
            .stack_size(STACK_BYTES)
            .spawn(run)
        {
            Ok(_) => match replied.await {
                Ok(ended) => return ended,
                // Pause and do not fail: the worker's other tasks go on, and so can this flow once its code is mended.
                Err(_) => "the flow's code has panicked".into(),
            },
            Err(error) => format!("the flow cannot have a thread: {error}"),
        };
        match site.pause(Pause::new(PauseCode::Program, why)).await {}
    }
}
