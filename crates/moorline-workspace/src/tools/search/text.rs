//! The `search` tool: lines by regular expression.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use moorline_backend::ToolCall;
use moorline_search::{ContentBatch, ContentSearch, Line, SearchError};
use serde::Deserialize;
use serde_json::json;

use super::{Listing, SOME_DENIED, has_guarded_files, limit, may_show, shown, target};
use crate::{
    navigation::{SessionSearch, cancellable},
    tools::{Builtin, Reply, ToolError, arguments, read::READ, schema, text},
};

/// More are gathered than are shown, so that the same search shows the same lines, and a total.
const MAX_GATHERED: u64 = 5000;
const MAX_CONTEXT: usize = 10;

pub(in crate::tools) const SEARCH: Builtin = Builtin {
    name: "search",
    description: "Search the text of files with a regular expression in ripgrep's syntax. \
        Gives PATH:LINE:TEXT.",
    parameters: || {
        let flag = json!({"type": "boolean"});
        let properties = json!({
            "pattern": {"type": "string"},
            "path": {"type": "string", "description": "The file or folder to look in"},
            "glob": {"type": "string", "description": "Such as *.{ts,tsx}, or !tests"},
            "literal": flag,
            "ignore_case": flag,
            "context": {"type": "integer", "description": "Lines to show around each match"},
            "files_only": flag,
            "ignored": {"type": "boolean", "description": "Include what git ignores"},
            "limit": {"type": "integer"},
        });
        schema(properties, &["pattern"])
    },
    run: |tool_context, call| text(search(&tool_context.finder, call)),
    ..READ
};

#[derive(Deserialize)]
struct Arguments {
    pattern: String,
    path: Option<PathBuf>,
    glob: Option<String>,
    literal: Option<bool>,
    ignore_case: Option<bool>,
    context: Option<usize>,
    files_only: Option<bool>,
    ignored: Option<bool>,
    limit: Option<usize>,
}

impl Arguments {
    fn search(&self) -> ContentSearch {
        let search = ContentSearch::new(&self.pattern)
            .literal(self.literal == Some(true))
            .ignore_case(self.ignore_case == Some(true))
            .gitignore(self.ignored != Some(true))
            .hidden(true)
            .limit(MAX_GATHERED);
        let search = self.glob.iter().filter(|g| !g.is_empty()).fold(search, ContentSearch::glob);
        match self.files_only {
            Some(true) => search.limit_per_file(1),
            _ => search.context(self.context.unwrap_or(0).min(MAX_CONTEXT)),
        }
    }
}

async fn search(finder: &Arc<SessionSearch>, call: &ToolCall) -> Reply {
    let asked: Arguments = arguments(call)?;
    if asked.pattern.is_empty() {
        return Err(ToolError::Failed("the pattern is empty".into()));
    }
    let (search, searcher) = (asked.search(), Arc::clone(finder));
    let gathered = cancellable(move |cancel| {
        let named = target(&searcher, asked.path)?;
        let scope = searcher.scope()?.within(&named)?;
        let mut files = BTreeMap::<PathBuf, Vec<Line>>::new();
        let gather = |batch: ContentBatch| files.entry(batch.path).or_default().extend(batch.lines);
        match search.run_where(&scope, cancel, may_show(&searcher, &named), gather) {
            Ok(totals) => Ok((totals, files)),
            Err(error @ SearchError::Pattern(_)) => {
                Err(format!("{error}\n[to search for plain text, set `literal`]").into())
            }
            Err(error) => Err(ToolError::from(error)),
        }
    });
    let (totals, files) = gathered.await?;
    let rows = files.iter().flat_map(|(path, lines)| match asked.files_only {
        Some(true) => vec![shown(finder, path)],
        _ => rows(&shown(finder, path), lines),
    });
    let none = format!("no match in {} files", totals.searched);
    Listing::of(rows.take(limit(asked.limit, 100)))
        .out_of(totals.lines as usize, &none)
        .note_if(has_guarded_files(finder), SOME_DENIED)
        .note_if(totals.truncated, "the search stopped there; narrow it with `path` or `glob`")
        .note_if(totals.unreadable > 0, format!("{} paths could not be read", totals.unreadable))
        .finish()
}

/// One row for each match, with its context.
fn rows(path: &str, lines: &[Line]) -> Vec<String> {
    let (mut rows, mut row, mut has_match) = (Vec::new(), Vec::new(), false);
    for run in lines.chunk_by(|a, b| a.number + 1 == b.number) {
        for Line { number, text, is_match, .. } in run {
            if *is_match && std::mem::replace(&mut has_match, true) {
                rows.push(std::mem::take(&mut row).join("\n"));
            }
            let mark = if *is_match { ':' } else { '-' };
            row.push(format!("{path}{mark}{number}{mark}{text}"));
        }
        if std::mem::take(&mut has_match) {
            rows.push(std::mem::take(&mut row).join("\n"));
        }
    }
    rows
}
