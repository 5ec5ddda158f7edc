//! Finds the JSON in a model's answer, and checks it against an output schema.

use jsonschema::Validator;
use serde_json::Value;

use crate::BackendError;

const FENCE: &str = "```";

/// For a backend: a compiled [`SessionSpec::output_schema`](crate::SessionSpec::output_schema). No model or agent can be
/// relied on to follow one, so every answer is checked.
///
/// ```
/// use moorline_backend::OutputSchema;
/// use serde_json::json;
///
/// let schema = OutputSchema::compile(&json!({"type": "object", "required": ["passed"]}))?;
/// let (_text, value) = OutputSchema::find_json(r#"{"passed": true}"#)?;
/// schema.check(&value)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct OutputSchema {
    validator: Validator,
}

/// Where and why a value fails an [`OutputSchema`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("at `#{pointer}`: {reason}")]
#[non_exhaustive]
pub struct SchemaMismatch {
    /// A JSON Pointer to the part that fails; empty for the whole value.
    pub pointer: String,
    /// What is wrong there. It may quote that part, however long it is.
    pub reason: String,
}

impl OutputSchema {
    /// Compiles a JSON Schema.
    ///
    /// # Errors
    /// [`BackendError::Invalid`] if it is not a valid one.
    pub fn compile(schema: &Value) -> Result<Self, BackendError> {
        match jsonschema::validator_for(schema) {
            Ok(validator) => Ok(Self { validator }),
            Err(error) => {
                Err(BackendError::Invalid(format!("the output schema is not valid: {error}")))
            }
        }
    }

    /// The JSON in an answer, as text and as a value. That is the whole answer, or else the first Markdown code block
    /// that holds JSON, since models like to put one around it.
    ///
    /// # Errors
    /// Why the whole answer is not JSON, if no code block is either.
    pub fn find_json(answer: &str) -> Result<(&str, Value), serde_json::Error> {
        let error = match serde_json::from_str(answer) {
            Ok(value) => return Ok((answer.trim(), value)),
            Err(error) => error,
        };
        // The widest block is tried first, since a string in the JSON may itself hold a fence.
        for block in widest_block(answer).into_iter().chain(code_blocks(answer)) {
            if let Ok(value) = serde_json::from_str(block) {
                return Ok((block, value));
            }
        }
        Err(error)
    }

    /// Checks a value against the schema.
    ///
    /// # Errors
    /// The first place at which it fails.
    pub fn check(&self, value: &Value) -> Result<(), SchemaMismatch> {
        self.validator.validate(value).map_err(|error| SchemaMismatch {
            pointer: error.instance_path().to_string(),
            reason: error.to_string(),
        })
    }
}

/// All that stands between the first fence and the last.
fn widest_block(text: &str) -> Option<&str> {
    let (_, after_first) = text.split_once(FENCE)?;
    let (inside, _) = after_first.rsplit_once(FENCE)?;
    without_language_line(inside)
}

/// Each code block in turn. The last may lack its closing fence.
fn code_blocks(text: &str) -> impl Iterator<Item = &str> {
    text.split(FENCE).skip(1).step_by(2).filter_map(without_language_line)
}

fn without_language_line(block: &str) -> Option<&str> {
    let (_language, body) = block.split_once('\n')?;
    Some(body.trim())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn json_is_found_bare_or_in_any_code_block() {
        let cases = [
            (" [1]\n", Some("[1]")),
            ("Here:\n```json\n[1]\n```\nDone.", Some("[1]")),
            ("```\n[1]\n```", Some("[1]")),
            ("```json\n[\"```sh\\nls\\n```\"]\n```", Some("[\"```sh\\nls\\n```\"]")),
            ("```sh\nls\n```\nand so:\n```json\n[1]\n```", Some("[1]")),
            ("```json\n[1]\n```\n```json\n[2]\n```", Some("[1]")),
            ("```json\n[1]", Some("[1]")),
            ("Looks good! [1]", None),
            ("```[1]```", None),
            ("```json\n[1\n```", None),
            ("", None),
        ];
        for (answer, json) in cases {
            let expected = json.map(|json| (json, serde_json::from_str::<Value>(json).unwrap()));
            assert_eq!(OutputSchema::find_json(answer).ok(), expected, "{answer:?}");
        }
    }

    #[test]
    fn a_mismatch_says_where_and_why() {
        let schema = json!({"properties": {"n": {"type": "integer"}}});
        let schema = OutputSchema::compile(&schema).unwrap();
        assert_eq!(schema.check(&json!({"n": 1})), Ok(()));
        let mismatch = schema.check(&json!({"n": "one"})).unwrap_err();
        assert_eq!(mismatch.to_string(), r#"at `#/n`: "one" is not of type "integer""#);
    }
}
