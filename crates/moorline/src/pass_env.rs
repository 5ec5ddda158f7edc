//! The variables that `pass-env` hands to an agent CLI.

use globset::{Glob, GlobSet};

use crate::{Environment, Error};

/// Reads the patterns. A key or a password that Moorline keeps from tools cannot be asked for by name.
pub(crate) fn patterns(names: &[String], environment: &Environment) -> Result<GlobSet, Error> {
    let globs = names.iter().map(|name| {
        let invalid = |why: &dyn ToString| {
            Error::Invalid(format!("pass-env: `{}` {}", name.escape_debug(), why.to_string()))
        };
        if name.is_empty()
            || name.contains(['=', ' '])
            || (name.contains(',') && !name.contains('{'))
        {
            return Err(invalid(&"is not one variable's name, or a pattern such as 'DATABASE_*'"));
        }
        if environment.secret_names().any(|secret| secret == name) {
            return Err(invalid(
                &"is a secret of Moorline's; an agent is given only its own vendor's key",
            ));
        }
        Glob::new(name)
            .map_err(|error| invalid(&format_args!("is not a pattern: {}", error.kind())))
    });
    GlobSet::new(globs.collect::<Result<Vec<_>, _>>()?)
        .map_err(|error| Error::Invalid(format!("pass-env: {error}")))
}

/// A pattern matches no secret, no copy of one, and not the id with which a command could act as another task.
pub(crate) fn variables(
    names: &[String],
    environment: &Environment,
) -> Result<Vec<(String, String)>, Error> {
    if names.is_empty() {
        return Ok(Vec::new());
    }
    let (patterns, secrets) = (patterns(names, environment)?, environment.secrets());
    let is_private = |name: &str, value: &str| {
        name == "MOORLINE_TASK_ID"
            || environment.secret_names().any(|secret| secret == name)
            || secrets.occur_in(value)
    };
    let text = environment.iter().filter_map(|(name, value)| name.to_str().zip(value.to_str()));
    let passed = text.filter(|(name, value)| patterns.is_match(name) && !is_private(name, value));
    Ok(passed.map(|(name, value)| (name.into(), value.into())).collect())
}
