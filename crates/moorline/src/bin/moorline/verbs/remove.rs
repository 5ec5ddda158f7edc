//! Deletes one task.

use moorline_store::TaskId;

use super::{Context, VerbResult};
use crate::{exit::Exit, output};

pub(super) async fn run(context: &Context, task: TaskId, force: bool) -> VerbResult {
    let removed = match force {
        true => context.moorline.remove_by_force(task).await?,
        false => context.moorline.remove(task).await?,
    };
    if context.json {
        output::json(&removed);
    } else {
        removed.notices.iter().for_each(|notice| output::notice(notice));
        output::line(format_args!("task {task}: removed"));
    }
    Ok(Exit::Done)
}
