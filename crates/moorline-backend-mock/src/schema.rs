//! Holds a script's answers to the spec's output schema, as a real backend would.

use jsonschema::Validator;
use moorline_backend::{BackendError, SessionSpec, TurnResult};

pub(crate) struct OutputSchema(Validator);

impl OutputSchema {
    pub(crate) fn of(spec: &SessionSpec) -> Result<Option<Self>, BackendError> {
        let validator = spec.output_schema.as_ref().map(jsonschema::validator_for).transpose();
        let invalid =
            |error| BackendError::Invalid(format!("the output schema is not valid: {error}"));
        Ok(validator.map_err(invalid)?.map(Self))
    }

    /// Makes an answer a checked value, or else an error.
    pub(crate) fn enforce(&self, result: &mut TurnResult) {
        if result.is_error {
            return;
        }
        let value = result.structured.take().or_else(|| serde_json::from_str(&result.text).ok());
        let fault = match value.as_ref().map(|value| self.0.validate(value)) {
            Some(Ok(())) => return result.structured = value,
            Some(Err(error)) => format!("at `#{}`: {error}", error.instance_path()),
            None => "since it is not JSON".to_owned(),
        };
        result.text = format!("the answer does not match the output schema {fault}");
        (result.is_error, result.misfit) = (true, true);
    }
}
