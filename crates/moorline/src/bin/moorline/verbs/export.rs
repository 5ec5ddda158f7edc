//! Gives a stored run in a form that another program reads.

use clap::{ArgGroup, Args};
use moorline::TraceError;
use moorline_store::TaskId;

use super::{Context, VerbResult};
use crate::{
    args::Target,
    exit::{Exit, Failure},
    output,
};

#[derive(Args)]
#[command(group(ArgGroup::new("form").required(true)))]
pub(crate) struct Export {
    #[command(flatten)]
    target: Target,
    /// Print a script with which moorline-fake-provider replays the task's model
    #[arg(long, group = "form")]
    script: bool,
    /// Send the spans of the task and its descendants to the collector at OTEL_EXPORTER_OTLP_ENDPOINT
    #[arg(long, group = "form")]
    otlp: bool,
}

pub(super) async fn run(context: &Context, arguments: Export) -> VerbResult {
    let task = context.find(&arguments.target).await?;
    if arguments.otlp {
        return send_spans(context, task).await;
    }
    let script = context.moorline.export_script(task).await?;
    let notes = script["notes"].as_array().into_iter().flatten();
    notes.filter_map(|note| note.as_str()).for_each(output::notice);
    if context.json {
        output::json(&script);
    } else {
        output::raw(format!("{script:#}\n"));
    }
    Ok(Exit::Done)
}

async fn send_spans(context: &Context, task: TaskId) -> VerbResult {
    let sent = context.showing("sending", context.moorline.export_spans(task)).await;
    let sent = sent.map_err(|error| match error {
        TraceError::Engine(error) => error.into(),
        TraceError::Settings(_) => Failure::usage(error),
        error => Failure::refused(error),
    })?;
    if context.json {
        output::json(&sent);
    } else {
        sent.notices.iter().for_each(|notice| output::notice(notice));
        output::line(format_args!(
            "sent {} of trace {}",
            output::count(sent.spans, "span"),
            sent.trace_id
        ));
    }
    Ok(Exit::Done)
}
