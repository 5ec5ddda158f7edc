//! Fits a rig to the task that got it. One [`Rig`] may serve every task, whatever their folders and its backend.

use std::path::{Path, PathBuf};

use moorline_backend::Feature;

use crate::{Pause, PauseCode, Rig};

const NOT_CONFINED: &str = "the agent uses its own tools, which follow the workspace's rules and hooks but run outside its sandbox";

impl Rig {
    /// An agent CLI cannot take tools in place of its own. So the rig's tools become a guard on the agent's, or else
    /// are added beside them.
    pub(crate) fn fitted_to_backend(mut self) -> Self {
        if self.backend.features().has(Feature::HostTools) {
            return self;
        }
        match self.tools.as_ref().and_then(|tools| tools.guard_for_agent()) {
            Some(guard) => {
                self.tools = None;
                self.notices.push(NOT_CONFINED.into());
                self.with_guard(guard)
            }
            None if self.added_tools.is_none() => Self { added_tools: self.tools.take(), ..self },
            None => self,
        }
    }

    /// Refuses a task whose work would be done in another folder than its own.
    pub(crate) async fn require_folder(&self, folder: &Path) -> Result<(), Pause> {
        let takes_tools = self.backend.features().has(Feature::HostTools);
        let of_tools = [&self.tools, &self.added_tools].into_iter().flatten();
        let bound = of_tools
            .filter_map(|tools| tools.works_in())
            .chain(self.boundary.as_ref().and_then(|boundary| boundary.watches()));
        for bound in Vec::from_iter(bound) {
            // An agent CLI is started in the task's folder, and its paths would be judged from the other.
            let fits =
                |folder: &Path| bound == folder || (takes_tools && bound.starts_with(folder));
            if !fits(folder) && !fits(&canonical(folder).await) {
                let (folder, bound) = (folder.display(), bound.display());
                return Err(Pause::new(
                    PauseCode::Workspace,
                    format_args!(
                        "the task is to work in {folder}, but this engine's tools work in {bound}"
                    ),
                ));
            }
        }
        Ok(())
    }
}

async fn canonical(folder: &Path) -> PathBuf {
    let given = folder.to_owned();
    match tokio::task::spawn_blocking(move || given.canonicalize()).await {
        Ok(Ok(real)) => real,
        _ => folder.to_owned(),
    }
}
