//! Listing, showing, diffing, rewinding and landing for a server's clients.

use std::path::{Path, PathBuf};

use moorline_backend::async_trait;
use moorline_checkout::CheckoutError;
use moorline_checkpoint::{CheckpointError, DiffOptions, RewindOptions};
use moorline_engine::WaitOptions;
use moorline_protocol::{Diff, Failure, LandState, Landed, Rewound, TaskDetails, TaskList};
use moorline_server::{DiffCall, LandCall, Review, ReviewRefusal, RewindCall};
use moorline_store::{ListQuery, TaskId, WorkspaceKey};

use crate::{Error, LandRequest, Moorline, RewindTarget, report};

pub(crate) struct ServedReview {
    pub(crate) moorline: Moorline,
    pub(crate) workspace: PathBuf,
    /// The served agent's.
    pub(crate) check: Option<String>,
}

impl From<Error> for ReviewRefusal {
    fn from(error: Error) -> Self {
        let code = match &error {
            Error::Engine(error) if error.is_not_found() => "not_found",
            Error::Running(_) => "running",
            Error::Invalid(_)
            | Error::Checkout(CheckoutError::Invalid(_))
            | Error::Checkpoint(
                CheckpointError::UnknownPath(_) | CheckpointError::OutsideFolder(_),
            ) => "usage",
            _ => "refused",
        };
        Self::Other(Failure::new(code, error.to_string()))
    }
}

impl ServedReview {
    /// A task may have run in another replica's folder, or have been moved. Only the served one is ever changed.
    fn instead_of(&self, folder: &Path) -> Option<&Path> {
        (folder != self.workspace).then_some(&self.workspace)
    }

    async fn rewind_files(&self, call: &RewindCall) -> Result<Rewound, Error> {
        let is_whole = call.to_turn.is_none() && !call.skip_unsure;
        let target = match (call.undo, call.redo) {
            (false, false) => RewindTarget::BeforeTurn(call.to_turn.unwrap_or(1)),
            (true, false) if is_whole => RewindTarget::Undo,
            (false, true) if is_whole => RewindTarget::Redo,
            _ => return Err(invalid("`undo` and `redo` go only with `force` and `dry_run`")),
        };
        let (moorline, task) = (&self.moorline, call.task);
        let view = moorline.engine().inspect(task).await?;
        let folder =
            self.instead_of(&view.workspace).filter(|_| view.task.private_folder.is_none());
        let paths = moorline.paths_in_task(task, folder, &self.workspace, &call.paths).await?;
        let options = RewindOptions::new()
            .force(call.force)
            .skip_unsure(call.skip_unsure)
            .dry_run(call.dry_run);
        let rewound = moorline.rewind_paths(task, folder, target, &paths, options).await?;
        Ok(report::rewound(task, target, call.dry_run, &rewound))
    }

    async fn land_files(&self, call: &LandCall) -> Result<Landed, Error> {
        let (moorline, task) = (&self.moorline, call.task);
        if call.undo {
            if call.branch.is_some()
                || call.message.is_some()
                || call.check
                || !call.paths.is_empty()
            {
                return Err(invalid("`undo` goes only with `dry_run`"));
            }
            let undone = moorline.undo_landing(task, call.dry_run).await?;
            return Ok(report::landed(task, LandState::Undone, call.dry_run, undone));
        }
        if call.message.as_ref().is_some_and(|text| text.trim().is_empty() || call.branch.is_none())
        {
            return Err(invalid("`message` needs `branch`, and cannot be blank"));
        }
        if call.check && self.check.is_none() {
            return Err(invalid("the server has no check; start it with --check"));
        }
        let folder = self.instead_of(&moorline.engine().task(task).await?.workspace);
        let paths = moorline.paths_in_task(task, folder, &self.workspace, &call.paths).await?;
        let mut request = LandRequest::new().paths(paths).dry_run(call.dry_run);
        if let Some(branch) = &call.branch {
            request = request.branch(branch);
        }
        if let Some(message) = &call.message {
            request = request.message(message);
        }
        if let Some(check) = &self.check
            && call.check
        {
            request = request.check(check);
        }
        if let Some(folder) = folder {
            request = request.folder(folder);
        }
        let drive = |resolver| async move {
            Ok::<_, Error>(moorline.engine().wait(resolver, WaitOptions::new()).await?)
        };
        let done = moorline.land_with(task, &request, drive).await?;
        let mut landed = report::landed(task, LandState::Landed, call.dry_run, done.landed);
        landed.resolved_by = done.resolved_by;
        Ok(landed)
    }
}

fn invalid(why: &str) -> Error {
    Error::Invalid(why.into())
}

#[async_trait]
impl Review for ServedReview {
    async fn list(
        &self,
        workspace: WorkspaceKey,
        query: ListQuery,
    ) -> Result<TaskList, ReviewRefusal> {
        Ok(self.moorline.list(Some(workspace), query).await?)
    }

    async fn show(&self, task: TaskId, max_bytes: usize) -> Result<TaskDetails, ReviewRefusal> {
        Ok(self.moorline.details_within(task, max_bytes).await?)
    }

    async fn diff(&self, call: DiffCall) -> Result<Diff, ReviewRefusal> {
        let paths =
            self.moorline.paths_in_task(call.task, None, &self.workspace, &call.paths).await?;
        let options = DiffOptions::new().paths(&paths).unsure(call.unsure);
        Ok(report::diff(call.task, &self.moorline.diff_with(call.task, options).await?, call.stat))
    }

    async fn rewind(&self, call: RewindCall) -> Result<Rewound, ReviewRefusal> {
        self.rewind_files(&call).await.map_err(|error| match error {
            Error::Checkpoint(CheckpointError::Conflicts(conflicts)) => {
                ReviewRefusal::Rewind(report::rewind_refused(call.task, &conflicts).into())
            }
            error => error.into(),
        })
    }

    async fn land(&self, call: LandCall) -> Result<Landed, ReviewRefusal> {
        self.land_files(&call).await.map_err(|error| {
            match report::land_refused(call.task, &error) {
                Some(refused) => ReviewRefusal::Land(refused.into()),
                None => error.into(),
            }
        })
    }
}
