//! The `symbols` tool: definitions and references from the code index.

use std::{path::PathBuf, sync::Arc};

use moorline_backend::ToolCall;
use moorline_search::{Role, Symbol};
use serde::Deserialize;
use serde_json::json;

use super::{Listing, SOME_DENIED, has_guarded_files, limit, may_show, shown_place, target};
use crate::{
    navigation::{SessionSearch, cancellable},
    tools::{Builtin, Reply, ToolError, arguments, read::READ, schema, text},
};

pub(in crate::tools) const SYMBOLS: Builtin = Builtin {
    name: "symbols",
    description: "Find where a name is defined, or with `references` used, in Rust, Python, Go, \
        JavaScript and TypeScript. With only `path`, outline that file or folder.",
    parameters: || {
        let properties = json!({
            "name": {"type": "string", "description": "One identifier, in its exact case"},
            "references": {"type": "boolean"},
            "path": {"type": "string", "description": "The file or folder to look in"},
            "limit": {"type": "integer"},
        });
        schema(properties, &[])
    },
    run: |tool_context, call| text(symbols(&tool_context.finder, call)),
    ..READ
};

#[derive(Deserialize)]
struct Arguments {
    name: Option<String>,
    references: Option<bool>,
    path: Option<PathBuf>,
    limit: Option<usize>,
}

async fn symbols(finder: &Arc<SessionSearch>, call: &ToolCall) -> Reply {
    let asked: Arguments = arguments(call)?;
    // The index knows `Store::open` and `store.open` as `open`.
    let name = asked.name.as_deref().and_then(|name| name.trim().rsplit([':', '.']).next());
    let name = name.filter(|name| !name.is_empty());
    let role = if asked.references == Some(true) { Role::Reference } else { Role::Definition };
    if name.is_none() && (asked.path.is_none() || role == Role::Reference) {
        return Err(ToolError::Failed("give a `name`, or only a `path` to outline".into()));
    }
    let (searcher, name) = (Arc::clone(finder), name.map(str::to_owned));
    let limit = limit(asked.limit, 100);
    let found = cancellable(move |cancel| {
        let under = target(&searcher, asked.path)?;
        let may_show = may_show(&searcher, &under);
        Ok::<_, ToolError>(searcher.look_up(
            name.as_deref(),
            role,
            &under,
            limit,
            may_show,
            cancel,
        )?)
    });
    let found = found.await?;
    let rows = found.symbols.iter().map(|Symbol { kind, location, .. }| match role {
        Role::Definition => {
            format!("{}: {kind}: {}", shown_place(finder, location), location.text)
        }
        Role::Reference => format!("{}: {}", shown_place(finder, location), location.text),
    });
    Listing::of(rows)
        .out_of(found.total, "none found; `search` also covers other languages and hidden files")
        .note_if(has_guarded_files(finder), SOME_DENIED)
        .note_if(found.skipped > 0, format!("{} files are too large or unreadable", found.skipped))
        .note_if(found.truncated, "the tree is too large to index whole")
        .finish()
}
