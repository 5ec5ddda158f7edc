//! Deletes old tasks and the checkpoints that nothing needs.

use std::time::Duration;

use clap::Args;
use indicatif::HumanBytes;
use moorline::Garbage;
use serde_json::json;

use super::{Context, Outcome};
use crate::{exit::Exit, output};

#[derive(Args)]
pub(crate) struct Gc {
    /// Delete the tasks that settled at least this long ago, such as 7d or 0s
    #[arg(long, value_name = "DURATION", default_value = "30d", value_parser = moorline::Settings::parse_duration)]
    older_than: Duration,
    /// Only list those tasks
    #[arg(long)]
    dry_run: bool,
}

pub(super) async fn run(context: &Context, Gc { older_than, dry_run }: Gc) -> Outcome {
    let (tasks, freed) = if dry_run {
        (context.moorline.engine().expired(older_than).await?, Default::default())
    } else {
        let Garbage { tasks, checkpoints, .. } =
            context.showing("collecting", context.moorline.collect_garbage(older_than)).await?;
        (tasks, checkpoints)
    };
    let count = output::count(tasks.len(), "task");
    if context.json {
        output::json(
            &json!({"tasks": tasks, "objects": freed.objects, "bytes": freed.bytes, "dry_run": dry_run}),
        );
    } else if dry_run {
        tasks.iter().all(output::line);
        output::line(format_args!("would delete {count}"));
    } else {
        output::line(format_args!(
            "deleted {count}, and freed {} of checkpoints",
            HumanBytes(freed.bytes)
        ));
    }
    Ok(Exit::Done)
}
