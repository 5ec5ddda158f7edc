//! A program's own tools, made of typed async functions.

use std::{
    fmt,
    panic::AssertUnwindSafe,
    path::{Path, PathBuf},
    sync::Arc,
};

use futures_util::{FutureExt, future::BoxFuture};
use moorline_backend::{
    CallId, SessionSpec, SessionTools, ToolDefinition, ToolEffect, ToolOutput, Toolbox,
};
use moorline_engine::Task;
use moorline_flow::BoxError;
use moorline_store::TaskId;
use schemars::{JsonSchema, generate::SchemaSettings};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use crate::Error;

type Handler = Arc<dyn Fn(Caller, Value) -> BoxFuture<'static, ToolOutput> + Send + Sync>;

/// A tool for [`Builder::tool`](crate::Builder::tool). It runs in this process, outside the sandbox, on every backend.
///
/// ```
/// /// The doc comments go to the model.
/// #[derive(serde::Deserialize, schemars::JsonSchema)]
/// struct Lookup {
///     /// The ticket's number.
///     ticket: u32,
/// }
///
/// let tool = moorline::Tool::new("lookup", "Reads a ticket", async |Lookup { ticket }| Ok(format!("ticket {ticket} is open")));
/// let tool = tool.read_only();
/// ```
#[derive(Clone)]
#[must_use]
pub struct Tool {
    definition: ToolDefinition,
    handler: Handler,
}

/// Who has called a [`Tool`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Caller {
    /// The task.
    pub task: TaskId,
    /// The step of a flow that asked for that task.
    pub step: Option<String>,
    /// The folder that it works in.
    pub folder: PathBuf,
    /// The call, which no other of this task shares.
    pub call: CallId,
}

impl Tool {
    /// A tool with effects: a call that has begun never runs again, and a read-only agent is not offered it.
    ///
    /// Its arguments are a struct. The model is given a string as it is, any other result as JSON, and an error's words.
    pub fn new<A, R, F>(
        name: &str,
        description: &str,
        run: impl Fn(A) -> F + Send + Sync + 'static,
    ) -> Self
    where
        A: DeserializeOwned + JsonSchema,
        R: Serialize + 'static,
        F: Future<Output = Result<R, BoxError>> + Send + 'static,
    {
        Self::with_caller(name, description, move |_, arguments| run(arguments))
    }

    /// As [`new`](Self::new), for a function that wants to know who calls it.
    pub fn with_caller<A, R, F>(
        name: &str,
        description: &str,
        run: impl Fn(Caller, A) -> F + Send + Sync + 'static,
    ) -> Self
    where
        A: DeserializeOwned + JsonSchema,
        R: Serialize + 'static,
        F: Future<Output = Result<R, BoxError>> + Send + 'static,
    {
        let mut settings = SchemaSettings::draft2020_12();
        (settings.inline_subschemas, settings.meta_schema) = (true, None);
        let parameters = settings.into_generator().into_root_schema_for::<A>().to_value();
        let handler = move |caller, arguments| match serde_json::from_value(arguments) {
            Ok(arguments) => run(caller, arguments).map(output_of).boxed(),
            Err(error) => {
                std::future::ready(ToolOutput::error(format!("bad arguments: {error}"))).boxed()
            }
        };
        let definition = ToolDefinition::new(name, description, parameters, ToolEffect::Mutating);
        Self { definition, handler: Arc::new(handler) }
    }

    /// Says that it changes nothing. Any agent may then call it, with no approval, and it runs again after a crash.
    pub fn read_only(mut self) -> Self {
        self.definition.effect = ToolEffect::ReadOnly;
        self
    }
}

fn output_of<R: Serialize>(result: Result<R, BoxError>) -> ToolOutput {
    match result.and_then(|result| Ok(serde_json::to_value(result)?)) {
        Ok(Value::String(text)) => ToolOutput::ok(text),
        Ok(Value::Null) => ToolOutput::ok("Done."),
        Ok(value) => ToolOutput::ok(value.to_string()),
        Err(error) => ToolOutput::error(error.to_string()),
    }
}

/// The tools, as one task calls them.
pub(crate) fn toolbox(tools: &[Tool], task: &Task, folder: &Path) -> Toolbox {
    tools.iter().cloned().fold(Toolbox::new(), |toolbox, Tool { definition, handler }| {
        let (task, step, folder) = (task.id, task.step.clone(), folder.to_owned());
        toolbox.with(definition, move |call| {
            let caller = Caller { task, step: step.clone(), folder: folder.clone(), call: call.id };
            let handler = Arc::clone(&handler);
            // One tool's bug must not stop every task that this process drives.
            let running = AssertUnwindSafe(async move { handler(caller, call.arguments).await })
                .catch_unwind();
            running.map(|ran| {
                ran.unwrap_or_else(|_| {
                    ToolOutput::error("The tool crashed. It may have taken effect.")
                })
            })
        })
    })
}

/// Refuses tools that every task would fail on.
pub(crate) fn require_usable(tools: &[Tool]) -> Result<(), Error> {
    if tools.is_empty() {
        return Ok(());
    }
    let never_run = |toolbox: Toolbox, tool: &Tool| {
        toolbox.with(tool.definition.clone(), |_| std::future::pending())
    };
    let toolbox = tools.iter().fold(Toolbox::new(), never_run);
    let spec =
        SessionSpec::new("check", "").with_questions(true).with_added_tools(Arc::new(toolbox));
    SessionTools::of(&spec).map(drop).map_err(|error| Error::Invalid(error.to_string()))
}

impl fmt::Debug for Tool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tool").field("name", &self.definition.name).finish_non_exhaustive()
    }
}
