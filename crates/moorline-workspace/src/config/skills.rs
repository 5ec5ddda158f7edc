//! Loads skills: folders of instructions that the model is told of, and reads when it needs them.

use std::{
    collections::BTreeMap,
    path::{Component, Path, PathBuf},
};

use moorline_config::ConfigError;
use moorline_hooks::Origin;

use super::{
    front_matter::{self, field},
    subfolders,
};
use crate::confine::{ConfinedPath, Confinement, PathError, real_path};

const MAX_SKILLS: usize = 256;
const MAX_DESCRIPTION: usize = 1024;

pub(crate) struct Skill {
    description: String,
    /// With no links in it.
    pub(crate) folder: PathBuf,
    /// How far a link in the folder may lead.
    reach: Confinement,
}

impl Skill {
    /// A file in its folder, which may be a link, as a manager of dotfiles makes. Blocks.
    pub(crate) fn resolve(&self, path: &Path) -> Result<ConfinedPath, PathError> {
        let own = Confinement {
            hidden: self.reach.hidden.clone(),
            ..Confinement::within(self.folder.clone())
        };
        let names_a_file_here = self.folder.join(path).starts_with(&self.folder)
            && !path.components().any(|part| part == Component::ParentDir);
        match own.resolve(path) {
            Err(PathError::Outside(_)) if names_a_file_here => {
                Confinement { folder: self.folder.clone(), ..self.reach.clone() }.resolve(path)
            }
            resolved => resolved,
        }
    }
}

/// By name. Of two with one name, the one loaded later wins.
#[derive(Default)]
pub(crate) struct Skills {
    pub(crate) by_name: BTreeMap<String, Skill>,
}

impl Skills {
    /// For the system prompt.
    pub(crate) fn list(&self) -> String {
        let mut list =
            "# Skills\n\nWhen one of these fits the work, first read it with the `skill` tool.\n"
                .to_owned();
        for (name, skill) in &self.by_name {
            list += &format!("\n- {name}: {}", skill.description);
        }
        list
    }

    /// The skill whose folder an absolute path names.
    pub(crate) fn holding(&self, path: &Path) -> Option<&Skill> {
        self.by_name.values().find(|skill| path.starts_with(&skill.folder))
    }

    /// The folder of a skill that nobody has vouched for must itself lie within `reach`, or a link
    /// could show the model any file.
    pub(super) fn load(
        &mut self,
        parent: &Path,
        reach: &Confinement,
        origin: Origin,
        errors: &mut Vec<ConfigError>,
    ) {
        for folder in subfolders(parent) {
            if self.by_name.len() >= MAX_SKILLS && folder.join("SKILL.md").exists() {
                let cause = format!(
                    "it and those after it are left out: there are over {MAX_SKILLS} skills"
                );
                return errors.push(ConfigError::new(folder, cause));
            }
            if let Err(error) = self.load_one(&folder, reach, origin) {
                errors.push(error);
            }
        }
    }

    fn load_one(
        &mut self,
        folder: &Path,
        reach: &Confinement,
        origin: Origin,
    ) -> Result<(), ConfigError> {
        let file = folder.join("SKILL.md");
        let unreadable = |error| ConfigError::new(&file, error);
        if origin == Origin::Project {
            reach.resolve(folder).map_err(unreadable)?;
        }
        let mut skill =
            Skill { description: String::new(), folder: real_path(folder), reach: reach.clone() };
        // Resolved as the tool will resolve it, so that no skill is offered that cannot be read.
        skill.resolve(Path::new("SKILL.md")).map_err(unreadable)?;
        let Some(text) = moorline_config::read_text(&file)? else { return Ok(()) };
        let (header, body) = front_matter::split(&text).ok_or_else(|| {
            ConfigError::new(&file, "the `---` header is never closed").at(&text, 0)
        })?;
        if field(&header, "disable-model-invocation").as_deref() == Some("true") {
            return Ok(());
        }
        let own_name = || folder.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let first_line = || {
            Some(
                body.iter()
                    .map(|line| line.trim_matches(['#', ' ']))
                    .find(|l| !l.is_empty())?
                    .into(),
            )
        };
        skill.description = field(&header, "description").or_else(first_line).unwrap_or_default();
        skill.description.truncate(skill.description.floor_char_boundary(MAX_DESCRIPTION));
        self.by_name.insert(field(&header, "name").unwrap_or_else(own_name), skill);
        Ok(())
    }
}
