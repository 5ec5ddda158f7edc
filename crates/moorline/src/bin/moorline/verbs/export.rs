//! Prints a stored run in a form that another program reads.

use clap::{ArgGroup, Args};

use super::{Context, Outcome};
use crate::{args::Target, exit::Exit, output};

#[derive(Args)]
#[command(group(ArgGroup::new("form").required(true)))]
pub(crate) struct Export {
    #[command(flatten)]
    target: Target,
    /// Print a script with which moorline-fake-provider replays the task's model
    #[arg(long, group = "form")]
    script: bool,
}

pub(super) async fn run(context: &Context, arguments: Export) -> Outcome {
    let script = context.moorline.export_script(context.find(&arguments.target).await?).await?;
    let notes = script["notes"].as_array().into_iter().flatten();
    notes.filter_map(|note| note.as_str()).for_each(output::notice);
    if context.json {
        output::json(&script);
    } else {
        output::raw(format!("{script:#}\n"));
    }
    Ok(Exit::Done)
}
