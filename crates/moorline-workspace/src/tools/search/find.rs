//! The `find` tool: paths by fuzzy name.

use std::{path::PathBuf, sync::Arc};

use moorline_backend::ToolCall;
use moorline_search::FindOptions;
use serde::Deserialize;
use serde_json::json;

use super::{Listing, limit, shown, target};
use crate::{
    navigation::{SessionSearch, cancellable},
    tools::{Builtin, Reply, ToolError, arguments, read::READ, schema, text},
};

pub(in crate::tools) const FIND: Builtin = Builtin {
    name: "find",
    description: "Find files and folders by fuzzy name, best first. Every word must match: \
        'word exactly, ^word at the start, word$ at the end (as in .rs$), !word not at all.",
    parameters: || {
        let properties = json!({
            "query": {"type": "string"},
            "path": {"type": "string", "description": "The folder to look in"},
            "folders_only": {"type": "boolean"},
            "ignored": {"type": "boolean", "description": "Include what git ignores"},
            "limit": {"type": "integer"},
        });
        schema(properties, &["query"])
    },
    run: |tool_context, call| text(find(&tool_context.finder, call)),
    ..READ
};

#[derive(Deserialize)]
struct Arguments {
    query: String,
    path: Option<PathBuf>,
    folders_only: Option<bool>,
    ignored: Option<bool>,
    limit: Option<usize>,
}

async fn find(finder: &Arc<SessionSearch>, call: &ToolCall) -> Reply {
    let asked: Arguments = arguments(call)?;
    let (searcher, query) = (Arc::clone(finder), without_globs(&asked.query));
    let options = FindOptions::new()
        .hidden(true)
        .gitignore(asked.ignored != Some(true))
        .folders_only(asked.folders_only == Some(true))
        .limit(limit(asked.limit, 30));
    let found = cancellable(move |stop| {
        let scope = searcher.scope()?.within(target(&searcher, asked.path)?)?;
        Ok::<_, ToolError>(moorline_search::find(&scope, &query, &options, stop)?)
    })
    .await?;
    let rows = found
        .matches
        .iter()
        .map(|found| shown(finder, &found.path) + if found.is_folder { "/" } else { "" });
    Listing::of(rows)
        .out_of(found.total, "no path matches")
        .note_if(found.truncated, "the tree is too large to list whole; give a `path`")
        .finish()
}

/// Models often send a glob: `src/**/*.rs` becomes `'src/ .rs$`.
fn without_globs(query: &str) -> String {
    let word = |word: &str| {
        let word = word.trim_start_matches("./").replace("**/", "*");
        let Some((start, end)) = word.rsplit_once('*') else { return word };
        let exact = start.split('*').filter(|piece| !piece.is_empty()).map(|p| format!("'{p}"));
        Vec::from_iter(exact.chain((!end.is_empty()).then(|| format!("{end}$")))).join(" ")
    };
    Vec::from_iter(query.split_whitespace().map(word)).join(" ")
}
