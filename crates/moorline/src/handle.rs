//! The ways in which a person names a task.

use std::{path::Path, str::FromStr};

use moorline_store::{ListQuery, TaskId};

use crate::{Error, Moorline};

const MIN_DIGITS: usize = 4;
const MAX_MATCHES_NAMED: usize = 20;
const PAGE: usize = 64;

/// A task as a person names it: `KEY/ID`, the first four or more digits of the `ID`, or `last`.
/// [`Moorline::find_task`] looks it up.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Handle(Kind);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Kind {
    Whole(TaskId),
    /// With the `KEY/` before it, if that was given.
    Prefix(String),
    Last,
}

impl Handle {
    /// A workspace's newest task that has no parent.
    pub const LAST: Self = Self(Kind::Last);
}

impl FromStr for Handle {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let plain = text.trim().to_ascii_lowercase();
        let (key, digits) =
            plain.split_once('/').map_or((None, &*plain), |(key, id)| (Some(key), id));
        let is_prefix = key.is_none_or(|key| key.parse::<moorline_store::WorkspaceKey>().is_ok())
            && (MIN_DIGITS..=32).contains(&digits.len())
            && digits.bytes().all(|digit| digit.is_ascii_hexdigit());
        match plain.parse() {
            Ok(task) => Ok(Self(Kind::Whole(task))),
            Err(_) if plain == "last" => Ok(Self::LAST),
            Err(_) if is_prefix => Ok(Self(Kind::Prefix(plain))),
            Err(malformed) => Err(Error::Invalid(format!(
                "{malformed}; the first {MIN_DIGITS} or more digits of the ID will do too, or `last`"
            ))),
        }
    }
}

impl Moorline {
    /// The task that a handle names. A prefix is looked for in every workspace, and `last` in that of `folder`. A whole
    /// handle is given back without a look.
    ///
    /// # Errors
    /// If no task fits, several do, or the store cannot be read.
    pub async fn find_task(&self, handle: &Handle, folder: &Path) -> Result<TaskId, Error> {
        match &handle.0 {
            Kind::Whole(task) => Ok(*task),
            Kind::Prefix(prefix) => self.find_by_prefix(prefix).await,
            Kind::Last => self.find_last(folder).await,
        }
    }

    async fn find_by_prefix(&self, prefix: &str) -> Result<TaskId, Error> {
        let fits = |task: &TaskId| {
            let handle = task.to_string();
            match prefix.contains('/') {
                true => handle.starts_with(prefix),
                false => handle.split_once('/').is_some_and(|(_, id)| id.starts_with(prefix)),
            }
        };
        let mut matches = Vec::new();
        for workspace in self.engine().store().workspaces().await? {
            matches.extend(self.engine().tasks(workspace, false).await?.into_iter().filter(fits));
        }
        match matches[..] {
            [] => Err(Error::NoTask(format!("no task's ID begins with {prefix}"))),
            [task] => Ok(task),
            _ => {
                let named =
                    matches.iter().take(MAX_MATCHES_NAMED).map(|task| format!("\n  {task}"));
                Err(Error::Invalid(format!(
                    "{prefix} fits {} tasks:{}",
                    matches.len(),
                    String::from_iter(named)
                )))
            }
        }
    }

    async fn find_last(&self, folder: &Path) -> Result<TaskId, Error> {
        let (workspace, mut query) = (self.workspace_key(folder)?, ListQuery::newest(PAGE));
        loop {
            let page = self.engine().store().list(workspace, query.clone()).await?;
            for id in page.tasks {
                match self.engine().task(id).await {
                    Ok(task) if task.parent.is_some() => {}
                    Err(error) if error.is_not_found() => {}
                    // Passing over a damaged one would have the verb act on another than the user means.
                    _ => return Ok(id),
                }
            }
            if page.next.is_none() {
                return Err(Error::NoTask("there is no task in this workspace yet".into()));
            }
            query = query.after(page.next);
        }
    }
}
