//! What servers send, read leniently.
//!
//! The types of `lsp_types` refuse a whole answer for one odd field, even a field that nothing here uses. So these types
//! name only what is used, and a field that is missing or malformed takes its default.

use lsp_types::{DiagnosticSeverity, Url};
use serde::{Deserialize, Deserializer, de::DeserializeOwned};
use serde_json::Value;

/// A `Position`, which counts lines and UTF-16 units from 0.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(default)]
pub(super) struct Position {
    #[serde(deserialize_with = "lenient")]
    pub(super) line: u32,
    #[serde(deserialize_with = "lenient")]
    pub(super) character: u32,
}

/// A `Range`, of which only the start is shown.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default)]
pub(super) struct Range {
    #[serde(deserialize_with = "lenient")]
    pub(super) start: Position,
}

/// A `Location` or a `LocationLink`.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Target {
    #[serde(deserialize_with = "lenient")]
    uri: Option<Url>,
    #[serde(deserialize_with = "lenient")]
    range: Range,
    #[serde(deserialize_with = "lenient")]
    target_uri: Option<Url>,
    #[serde(deserialize_with = "lenient")]
    target_selection_range: Range,
}

impl Target {
    pub(super) fn start(&self) -> Option<(&Url, Position)> {
        match &self.target_uri {
            Some(uri) => Some((uri, self.target_selection_range.start)),
            None => Some((self.uri.as_ref()?, self.range.start)),
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Hover {
    #[serde(deserialize_with = "lenient_list")]
    contents: Vec<Option<HoverPart>>,
}

/// A `MarkedString` or a `MarkupContent`, of any language or kind.
#[derive(Deserialize)]
#[serde(untagged)]
enum HoverPart {
    Plain(String),
    Marked { value: String },
}

impl Hover {
    pub(super) fn into_text(self) -> String {
        let text = |(HoverPart::Plain(value) | HoverPart::Marked { value })| value;
        let parts: Vec<_> = self.contents.into_iter().flatten().map(text).collect();
        parts.join("\n\n").trim().into()
    }
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(super) struct Diagnostic {
    #[serde(deserialize_with = "lenient")]
    pub(super) range: Range,
    #[serde(deserialize_with = "lenient")]
    pub(super) severity: Option<DiagnosticSeverity>,
    #[serde(deserialize_with = "lenient")]
    pub(super) message: String,
}

/// The answer to `textDocument/diagnostic`.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct DiagnosticReport {
    #[serde(deserialize_with = "lenient_list")]
    pub(super) items: Vec<Diagnostic>,
}

/// The parameters of `textDocument/publishDiagnostics`.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct PublishedDiagnostics {
    #[serde(deserialize_with = "lenient")]
    pub(super) uri: Option<Url>,
    #[serde(deserialize_with = "lenient")]
    pub(super) version: Option<i32>,
    #[serde(deserialize_with = "lenient_list")]
    pub(super) diagnostics: Vec<Diagnostic>,
}

/// The default if `value` is no `T`.
pub(super) fn read<T: DeserializeOwned + Default>(value: Value) -> T {
    serde_json::from_value(value).unwrap_or_default()
}

/// Takes null, one value or a list. A malformed item spoils no other.
pub(super) fn read_list<T: DeserializeOwned + Default>(value: Value) -> Vec<T> {
    match value {
        Value::Null => Vec::new(),
        Value::Array(items) => items.into_iter().map(read).collect(),
        one => vec![read(one)],
    }
}

fn lenient<'de, D: Deserializer<'de>, T: DeserializeOwned + Default>(
    field: D,
) -> Result<T, D::Error> {
    Value::deserialize(field).map(read)
}

fn lenient_list<'de, D: Deserializer<'de>, T: DeserializeOwned + Default>(
    field: D,
) -> Result<Vec<T>, D::Error> {
    Value::deserialize(field).map(read_list)
}

#[test]
fn an_odd_field_costs_only_itself() {
    use serde_json::json;

    let range = json!({"start": {"line": 3, "character": -1}, "end": {"line": 1e300}});
    let odd = json!({"range": range, "severity": "high", "message": "m", "code": 1.5, "tags": 7});
    let report: DiagnosticReport = read(json!({"items": [odd, {"severity": 2}, null]}));
    let seen = |it: &Diagnostic| (it.range.start.line, it.range.start.character, it.severity);
    let warning = Some(DiagnosticSeverity::WARNING);
    assert_eq!(
        Vec::from_iter(report.items.iter().map(seen)),
        [(3, 0, None), (0, 0, warning), (0, 0, None)]
    );
    assert_eq!(report.items[0].message, "m");

    let link = json!({"targetUri": "file:///[a]", "targetSelectionRange": range});
    let targets: Vec<Target> = read_list(json!([link, {"uri": "file:///b"}, {"uri": "no uri"}]));
    let starts = targets.iter().map(|it| it.start().map(|(uri, at)| (uri.path(), at.line)));
    assert_eq!(Vec::from_iter(starts), [Some(("/[a]", 3)), Some(("/b", 0)), None]);
    assert_eq!(read_list::<Target>(link).len(), 1);

    for (contents, text) in [
        (json!(null), ""),
        (json!({"kind": "html", "value": "a"}), "a"),
        (json!(["a", 7, {"language": "c", "value": "b\n"}]), "a\n\nb"),
    ] {
        assert_eq!(read::<Hover>(json!({"contents": contents})).into_text(), text);
    }
}
