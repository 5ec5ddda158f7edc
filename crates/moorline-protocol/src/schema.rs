//! Builds the JSON Schema of all the public objects.

use schemars::generate::SchemaSettings;
use serde_json::{Value, json};

/// A JSON Schema (draft 2020-12) that any object or journal record passes.
///
/// Each type is under `$defs` by its name in this crate, so `{"$ref": "#/$defs/Settled"}` checks for one alone.
pub fn schema() -> Value {
    let mut generator = SchemaSettings::draft2020_12().into_generator();
    let objects = [
        generator.subschema_for::<crate::Waited>(),
        generator.subschema_for::<crate::TimedOut>(),
        generator.subschema_for::<crate::Spawned>(),
        generator.subschema_for::<crate::Sent>(),
        generator.subschema_for::<crate::CancelRequested>(),
        generator.subschema_for::<crate::Answered>(),
        generator.subschema_for::<crate::Removed>(),
        generator.subschema_for::<crate::Submitted>(),
        generator.subschema_for::<crate::SpansSent>(),
        generator.subschema_for::<crate::TaskList>(),
        generator.subschema_for::<crate::Inbox>(),
        generator.subschema_for::<crate::TaskDetails>(),
        generator.subschema_for::<crate::JournalRecord>(),
        generator.subschema_for::<crate::Diff>(),
        generator.subschema_for::<crate::Rewound>(),
        generator.subschema_for::<crate::RewindRefused>(),
        generator.subschema_for::<crate::Landed>(),
        generator.subschema_for::<crate::LandRefused>(),
        generator.subschema_for::<crate::Collected>(),
        generator.subschema_for::<crate::Checkup>(),
        generator.subschema_for::<crate::TrustGrant>(),
        generator.subschema_for::<crate::SignedIn>(),
        generator.subschema_for::<crate::Canaries>(),
        generator.subschema_for::<crate::Demo>(),
        generator.subschema_for::<crate::Completions>(),
        generator.subschema_for::<crate::ManPage>(),
        generator.subschema_for::<crate::ManPages>(),
    ];
    json!({
        "$schema": generator.settings().meta_schema,
        "title": "Moorline's output",
        "description": "An object that the command or an MCP tool emits, or a record of a journal. Objects only gain keys.",
        "anyOf": objects,
        "$defs": generator.take_definitions(true),
    })
}
