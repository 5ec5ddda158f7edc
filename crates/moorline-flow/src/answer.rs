//! An agent's answer, as text or as a Rust type.

use std::collections::BTreeMap;

use moorline_engine::{Ending, Settlement};
use moorline_store::TaskId;
use schemars::{JsonSchema, generate::SchemaSettings};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use crate::StepError;

/// What an agent answered.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Answer {
    /// Its last words.
    pub text: String,
    /// The task that gave it, for `moorline show` and `diff`.
    pub task: TaskId,
    /// What that and its children cost in US dollars, where known.
    pub cost_usd: Option<f64>,
    /// How many answers the check was run on; 0 with no check.
    pub attempts: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) structured: Option<Value>,
}

impl Answer {
    pub(crate) fn of(task: TaskId, end: Settlement) -> Result<Self, StepError> {
        let message = end.error.unwrap_or_default();
        match end.state {
            Ending::Succeeded => Ok(Self {
                text: end.result.unwrap_or_default(),
                task,
                cost_usd: end.total_cost_usd,
                attempts: end.check.map_or(0, |check| check.attempts),
                structured: end.structured,
            }),
            _ if end.misfit => Err(StepError::BadAnswer { task, message }),
            _ => Err(StepError::Agent { task, message, stopped_by: end.stopped_by }),
        }
    }
}

/// The output schema for a type.
pub(crate) struct AnswerSchema {
    pub(crate) schema: Value,
    /// Providers and agent CLIs want an object, so anything else is asked for as the member `value` of one.
    is_wrapped: bool,
}

impl AnswerSchema {
    pub(crate) fn of<T: JsonSchema>() -> Self {
        let mut settings = SchemaSettings::draft2020_12();
        (settings.inline_subschemas, settings.meta_schema) = (true, None);
        let mut schema = settings.clone().into_generator().into_root_schema_for::<T>().to_value();
        let is_wrapped = schema["type"] != "object";
        if is_wrapped {
            // As a part, and not as a root, so that a type which contains itself does not refer to the wrapper.
            let mut generator = settings.into_generator();
            let value = generator.subschema_for::<T>();
            schema = json!({
                "type": "object", "properties": {"value": value}, "required": ["value"], "additionalProperties": false,
            });
            let definitions = generator.take_definitions(true);
            if !definitions.is_empty() {
                schema["$defs"] = definitions.into();
            }
        }
        Self { schema, is_wrapped }
    }

    /// A type may refuse more than its schema does.
    pub(crate) fn read<T: DeserializeOwned>(&self, answer: &Answer) -> Result<T, StepError> {
        let whole = answer.structured.as_ref().unwrap_or(&Value::Null);
        T::deserialize(if self.is_wrapped { &whole["value"] } else { whole }).map_err(|error| {
            StepError::BadAnswer {
                task: answer.task,
                message: format!("the answer is not what was asked for: {error}"),
            }
        })
    }
}

/// A schema without its words for the model, which change with a doc comment, and with its members in one order.
pub(crate) fn outline(schema: &Value) -> Value {
    match schema {
        Value::Object(members) => {
            let is_words = |name: &str, value: &Value| {
                matches!(name, "description" | "title") && value.is_string()
            };
            let kept = members.iter().filter(|(name, value)| !is_words(name, value));
            let sorted = BTreeMap::from_iter(kept.map(|(name, value)| (name, outline(value))));
            json!(sorted)
        }
        Value::Array(items) => items.iter().map(outline).collect(),
        other => other.clone(),
    }
}
