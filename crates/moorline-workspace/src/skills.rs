//! Folders of instructions that the model is told of, and reads when it needs them.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use moorline_config::ConfigError;

use crate::{confine::Confinement, sources::subfolders};

const MAX_SKILLS: usize = 256;
const MAX_DESCRIPTION: usize = 1024;

pub(crate) struct Skill {
    pub(crate) description: String,
    /// With no links in it.
    pub(crate) folder: PathBuf,
}

/// By name. Of two with one name, the one loaded later wins.
#[derive(Default)]
pub(crate) struct Skills(pub(crate) BTreeMap<String, Skill>);

impl Skills {
    /// A project's skills must lie within `confinement`, or a link could show the model any file.
    pub(crate) fn load(
        &mut self,
        parent: &Path,
        confinement: Option<&Confinement>,
        errors: &mut Vec<ConfigError>,
    ) {
        for folder in subfolders(parent) {
            if self.0.len() >= MAX_SKILLS && folder.join("SKILL.md").exists() {
                let cause = format!(
                    "it and those after it are left out: there are over {MAX_SKILLS} skills"
                );
                return errors.push(ConfigError::new(folder, cause));
            }
            if let Err(error) = self.load_one(&folder, confinement) {
                errors.push(error);
            }
        }
    }

    fn load_one(
        &mut self,
        folder: &Path,
        confinement: Option<&Confinement>,
    ) -> Result<(), ConfigError> {
        let file = folder.join("SKILL.md");
        if let Some(confinement) = confinement {
            for path in [folder, &file] {
                confinement.resolve(path).map_err(|error| ConfigError::new(&file, error))?;
            }
        }
        let Some(text) = moorline_config::read_text(&file)? else { return Ok(()) };
        let (header, body) = split_front_matter(&text).ok_or_else(|| {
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
        let mut description = field(&header, "description").or_else(first_line).unwrap_or_default();
        description.truncate(description.floor_char_boundary(MAX_DESCRIPTION));
        let folder = folder.canonicalize().map_err(|error| ConfigError::new(&file, error))?;
        self.0
            .insert(field(&header, "name").unwrap_or_else(own_name), Skill { description, folder });
        Ok(())
    }
}

fn split_front_matter(text: &str) -> Option<(Vec<&str>, Vec<&str>)> {
    let mut lines: Vec<_> = text.trim_start().lines().map(str::trim_end).collect();
    if lines.first() != Some(&"---") {
        return Some((Vec::new(), lines));
    }
    let end = lines.iter().skip(1).position(|&line| line == "---")?;
    let body = lines.split_off(end + 2);
    Some((lines, body))
}

/// A top-level value on one line or several. Not a YAML parser: headers in the wild often hold
/// an unquoted colon, which one would reject.
fn field(header: &[&str], key: &str) -> Option<String> {
    let mut lines = header.iter();
    let first =
        lines.find_map(|line| line.strip_prefix(key)?.trim_start().strip_prefix(':'))?.trim();
    let first = if first.len() <= 2 && first.starts_with(['>', '|']) { "" } else { first };
    let more = lines.take_while(|line| line.is_empty() || line.starts_with([' ', '\t']));
    let words: Vec<_> =
        [&first].into_iter().chain(more).flat_map(|line| line.split_whitespace()).collect();
    let value = words.join(" ");
    let unquoted = ['"', '\''].into_iter().find_map(|q| value.strip_prefix(q)?.strip_suffix(q));
    Some(unquoted.unwrap_or(&value).to_owned()).filter(|value| !value.is_empty())
}
