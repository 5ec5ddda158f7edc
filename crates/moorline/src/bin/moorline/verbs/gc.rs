//! Deletes old tasks and the checkpoints that nothing needs.

use std::time::Duration;

use clap::Args;
use indicatif::HumanBytes;
use moorline::GarbageOptions;
use moorline_protocol::Collected;

use super::{Context, VerbResult};
use crate::{exit::Exit, output};

#[derive(Args)]
pub(crate) struct Gc {
    /// Delete the tasks that settled at least this long ago, such as 7d or 0s
    #[arg(long, value_name = "DURATION", default_value = "30d", value_parser = moorline::Settings::parse_duration)]
    older_than: Duration,
    /// Only list those tasks
    #[arg(long)]
    dry_run: bool,
    /// Also delete tasks with changes that have not landed, and finished flows, which would then run again
    #[arg(long)]
    force: bool,
}

pub(super) async fn run(context: &Context, Gc { older_than, dry_run, force }: Gc) -> VerbResult {
    let options = GarbageOptions::older_than(older_than).force(force).dry_run(dry_run);
    let garbage =
        context.showing("collecting", context.moorline.collect_garbage_with(options)).await?;
    let mut report = Collected::default();
    (report.tasks, report.unlanded, report.notices) =
        (garbage.tasks, garbage.unlanded, garbage.notices);
    (report.objects, report.bytes) = (garbage.checkpoints.objects, garbage.checkpoints.bytes);
    report.dry_run = dry_run;
    if context.json {
        output::json(&report);
        return Ok(Exit::Done);
    }
    for notice in &report.notices {
        output::notice(&format!("{notice}; it was kept, and `moorline remove` deletes it"));
    }
    for task in &report.unlanded {
        output::notice(&format!(
            "task {task} is kept, since its changes have not landed; --force deletes it"
        ));
    }
    let count = output::count(report.tasks.len(), "task");
    if dry_run {
        for task in &report.tasks {
            output::line(task);
        }
        output::line(format_args!("would delete {count}"));
    } else {
        let freed = HumanBytes(report.bytes);
        output::line(format_args!("deleted {count}, and freed {freed} of checkpoints"));
    }
    Ok(Exit::Done)
}
