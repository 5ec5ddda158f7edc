//! Which sessions a rule answers.

use std::{fmt, sync::Arc};

use moorline_backend::{EventKind, SessionSpec, SystemPrompt};

type Condition = Arc<dyn Fn(&SessionSpec) -> bool + Send + Sync>;

/// The conditions of a [rule](crate::MockBackend::rule), all of which must hold. A `&str` converts to
/// [`When::prompt`].
#[derive(Clone, Default)]
#[must_use]
pub struct When {
    conditions: Vec<Condition>,
}

impl When {
    /// Matches every session.
    pub fn new() -> Self {
        Self::default()
    }

    /// The turn's prompt contains this. For a resumed session, that is the open turn's message.
    pub fn prompt(text: impl Into<String>) -> Self {
        Self::new().and_prompt(text)
    }

    /// The turn's prompt contains this too.
    pub fn and_prompt(self, text: impl Into<String>) -> Self {
        let text = text.into();
        self.matching(move |spec| prompt_of(spec).is_some_and(|prompt| prompt.contains(&text)))
    }

    /// The turn has this number in its conversation, counted from 1.
    pub fn turn(self, number: usize) -> Self {
        self.matching(move |spec| turn_of(spec) == number)
    }

    /// The spec's system prompt contains this.
    pub fn system(self, text: impl Into<String>) -> Self {
        let text = text.into();
        self.matching(move |spec| match &spec.system_prompt {
            Some(SystemPrompt::Append(system) | SystemPrompt::Replace(system)) => {
                system.contains(&text)
            }
            None => false,
        })
    }

    /// The spec names this model.
    pub fn model(self, name: impl Into<String>) -> Self {
        let name = name.into();
        self.matching(move |spec| spec.model.as_ref() == Some(&name))
    }

    /// The spec has an output schema.
    pub fn wants_json(self) -> Self {
        self.matching(|spec| spec.output_schema.is_some())
    }

    /// The spec passes this test.
    pub fn matching(mut self, test: impl Fn(&SessionSpec) -> bool + Send + Sync + 'static) -> Self {
        self.conditions.push(Arc::new(test));
        self
    }

    pub(crate) fn matches(&self, spec: &SessionSpec) -> bool {
        self.conditions.iter().all(|holds| holds(spec))
    }
}

impl From<&str> for When {
    fn from(text: &str) -> Self {
        Self::prompt(text)
    }
}

impl fmt::Debug for When {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("When").field("conditions", &self.conditions.len()).finish()
    }
}

pub(crate) fn prompt_of(spec: &SessionSpec) -> Option<&str> {
    match (&spec.prompt, spec.history.open_turn()) {
        (Some(message), _) | (None, Some([EventKind::UserMessage { message, .. }, ..])) => {
            Some(&message.text)
        }
        _ => None,
    }
}

fn turn_of(spec: &SessionSpec) -> usize {
    let opens = |event: &&EventKind| matches!(event, EventKind::UserMessage { steer: false, .. });
    let is_resumed = spec.prompt.is_none() && spec.history.open_turn().is_some();
    spec.history.events().iter().filter(opens).count() + usize::from(!is_resumed)
}
