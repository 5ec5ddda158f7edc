//! Lands the changes of the `spawn` tool's isolated child in its parent's folder, and words the outcome for the parent.

use std::path::Path;

use moorline_backend::HostError;
use moorline_checkout::{CheckoutError, LandOptions};
use moorline_engine::{Ending, Engine, Pause};
use moorline_store::TaskId;

use crate::{
    Error, blocking::blocking, discarded_work::may_have_discarded_work, landing::names,
    provision::TaskProvisioner, stored_files,
};

impl TaskProvisioner {
    /// See [`Provisioner::land_child`](moorline_engine::Provisioner::land_child).
    pub(crate) async fn land_in_parent(
        &self,
        engine: &Engine,
        child: TaskId,
        workspace: &Path,
    ) -> Result<Result<String, HostError>, Pause> {
        let not_landed = |why: &dyn std::fmt::Display| {
            Ok(Err(HostError::Failed(format!(
                "None of the child's changes are in your folder: {why}."
            ))))
        };
        match self.try_landing_in_parent(engine, child, workspace).await {
            Ok(Some(landed)) => Ok(Ok(landed)),
            Ok(None) => not_landed(&"it did not succeed"),
            Err(Error::Checkout(CheckoutError::Conflicts(paths))) => not_landed(&format_args!(
                "they conflict with what has changed here since it began, in {}. Make them yourself, or ask a new child, which starts from the files as they are now",
                names(&paths, ", ")
            )),
            Err(Error::Checkout(error @ (CheckoutError::Refused(_) | CheckoutError::Stale))) => {
                not_landed(&error)
            }
            Err(Error::Engine(error)) if error.is_not_found() => not_landed(&"it has been removed"),
            Err(error) => Err(stored_files::pause(error)),
        }
    }

    /// Says what the child has changed, or `None` if it did not succeed.
    async fn try_landing_in_parent(
        &self,
        engine: &Engine,
        id: TaskId,
        workspace: &Path,
    ) -> Result<Option<String>, Error> {
        let (child, settlement) = (engine.task(id).await?, engine.settlement(id).await?);
        let Some((checkout, _)) = self.checkout(engine, &child, workspace).await? else {
            return Ok(None);
        };
        let parent_stay = self.enter_parents_folder(engine, &child).await?;
        let folder = parent_stay.as_ref().map_or(workspace, |stay| stay.folder());
        let mut options = LandOptions::new()
            .into_folder(folder)
            .after_cleaning(may_have_discarded_work(engine, &child).await?);
        if let Some(parent) = child.parent {
            options = options.as_session(parent.to_string());
        }
        let has_succeeded =
            settlement.is_some_and(|settlement| settlement.state == Ending::Succeeded);
        blocking(move || {
            let (_parent_stay, name) = (parent_stay, id.to_string());
            let landed = has_succeeded.then(|| checkout.land(&name, &options)).transpose();
            // What did not land stays in its checkpoints, for `moorline land`.
            checkout.put_away()?;
            let Some(landed) = landed? else { return Ok::<_, Error>(None) };
            let mut paths = Vec::from_iter(landed.paths.into_iter().map(|it| it.path));
            // A landing that is repeated after a crash has none.
            if paths.is_empty() && landed.warnings.is_empty() {
                paths = checkout.changed_paths(&name)?;
            }
            let summary = match paths.is_empty() {
                true => "The child changed no files.".into(),
                false => {
                    format!("The child's changes are now in your folder: {}", names(&paths, ", "))
                }
            };
            Ok(Some([vec![summary], landed.warnings].concat().join("\nNote: ")))
        })
        .await
    }
}
