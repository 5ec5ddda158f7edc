//! The `lsp` tool: questions to a language server.

use std::{
    io::Read,
    path::{Path, PathBuf},
    sync::Arc,
};

use moorline_backend::ToolCall;
use moorline_search::{Diagnostic, LanguageServer, Locations, Position, SearchError};
use serde::Deserialize;
use serde_json::json;

use super::{Listing, SOME_DENIED, has_guarded_files, limit, may_show, shown_place, target};
use crate::{
    WorkspaceError,
    navigation::{SessionSearch, cancellable},
    tools::{Builtin, Reply, ToolError, arguments, read::READ, schema, text},
};

/// No server is given a larger file.
const MAX_SCANNED: u64 = 2 << 20;

pub(in crate::tools) const LSP: Builtin = Builtin {
    name: "lsp",
    description: "Ask a language server for a file's diagnostics, or for the \
        definition, references or hover (type and docs) of a `symbol` in it.",
    parameters: || {
        let actions = ["definition", "references", "hover", "diagnostics"];
        let properties = json!({
            "action": {"type": "string", "enum": actions},
            "path": {"type": "string"},
            "symbol": {"type": "string", "description": "The name as it stands in the file"},
            "line": {"type": "integer", "description": "Its line, from 1"},
            "column": {"type": "integer", "description": "From 1, in place of `symbol`"},
            "limit": {"type": "integer"},
        });
        schema(properties, &["action", "path"])
    },
    available: |tool_context| tool_context.finder.navigation.has_language_servers(),
    run: |tool_context, call| text(lsp(&tool_context.finder, call)),
    ..READ
};

#[derive(Deserialize)]
struct Arguments {
    action: Action,
    path: PathBuf,
    symbol: Option<String>,
    line: Option<u32>,
    column: Option<u32>,
    limit: Option<usize>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Action {
    Definition,
    References,
    Hover,
    Diagnostics,
}

async fn lsp(finder: &Arc<SessionSearch>, call: &ToolCall) -> Reply {
    let asked: Arguments = arguments(call)?;
    let (searcher, path, limit) = (Arc::clone(finder), asked.path.clone(), limit(asked.limit, 100));
    let path = cancellable(move |_| target(&searcher, Some(path))).await?;
    let server = server(finder, &path).await?;
    let at = position(finder, &asked);
    let Locations { mut locations, total, outside, .. } = match asked.action {
        Action::Definition => server.definition(&path, at.await?).await?,
        Action::References => server.references(&path, at.await?).await?,
        Action::Hover => {
            let text = server.hover(&path, at.await?).await?;
            let lines = Listing::of(text.lines().map(Into::into));
            return lines.out_of(text.lines().count(), "the server knows nothing here").finish();
        }
        Action::Diagnostics => {
            let all = server.diagnostics(&path).await?;
            let rows =
                all.iter().take(limit).map(|Diagnostic { severity, message, location, .. }| {
                    format!("{}: {severity}: {message}", shown_place(finder, location))
                });
            return Listing::of(rows).out_of(all.len(), "no problems").finish();
        }
    };
    let searcher = Arc::clone(finder);
    let judging = cancellable::<_, ToolError>(move |_| {
        let (may_show, before) = (may_show(&searcher, &path), locations.len());
        locations.retain(|at| may_show(&at.path));
        Ok((before - locations.len(), locations))
    });
    let (denied, locations) = judging.await?;
    let rows = locations.iter().map(|at| format!("{}: {}", shown_place(finder, at), at.text));
    Listing::of(rows.take(limit))
        .out_of(total - denied, "none in the workspace")
        .note_if(has_guarded_files(finder), SOME_DENIED)
        .note_if(outside > 0, format!("{outside} outside the workspace; `hover` describes it"))
        .finish()
}

async fn server(finder: &Arc<SessionSearch>, path: &Path) -> Result<Arc<LanguageServer>, String> {
    finder.language_server(path).await.map_err(|error| {
        let WorkspaceError::Search(SearchError::NoServer(_)) = error else {
            return error.to_string();
        };
        if let Some(notice) = &finder.navigation.withheld {
            finder.recorder.notice(notice.clone());
            let names_flags = finder.paths.setup.options.names_flags;
            let trusts = if names_flags { "runs `moorline trust`" } else { "trusts it" };
            return format!("{error}; the project's own do not start until the user {trusts}");
        }
        format!(
            "{error}; use the other search tools, or the user can add one to .moorline/lsp.json"
        )
    })
}

/// Models count columns badly, so they may name the symbol instead.
async fn position(finder: &Arc<SessionSearch>, asked: &Arguments) -> Result<Position, ToolError> {
    let line = asked.line.filter(|&line| line > 0);
    let Some(symbol) = asked.symbol.clone().filter(|symbol| !symbol.is_empty()) else {
        let at = line.zip(asked.column).map(|(line, column)| Position { line, column });
        return Ok(at.ok_or("give `symbol`, or `line` and `column`".to_owned())?);
    };
    let (place, given) = (finder.paths.place.clone(), asked.path.clone());
    let within = line.map_or("in".into(), |line| format!("on line {line} of"));
    let missing = format!("`{symbol}` is not {within} {}", given.display());
    let found = cancellable::<_, ToolError>(move |_| {
        let path = place.resolve(&given)?;
        let mut bytes = Vec::new();
        let read = path.open_file().and_then(|file| file.take(MAX_SCANNED).read_to_end(&mut bytes));
        read.map_err(|cause| SearchError::Io { path: given, cause })?;
        let source = encoding_rs::UTF_8.decode(&bytes).0;
        let mut lines =
            (1..).zip(source.lines()).filter(|(number, _)| line.is_none_or(|line| line == *number));
        Ok(lines
            .find_map(|(line, text)| Some(Position { line, column: column_of(&symbol, text)? })))
    });
    Ok(found.await?.ok_or(missing)?)
}

/// Where the last name of `symbol`, which may be `a.b` or `A::b`, first stands as a whole word.
fn column_of(symbol: &str, line: &str) -> Option<u32> {
    let in_word = |character: char| character.is_alphanumeric() || character == '_';
    let (start, _) = line.match_indices(symbol).find(|&(start, _)| {
        !line[..start].ends_with(in_word) && !line[start + symbol.len()..].starts_with(in_word)
    })?;
    let last_name = symbol.rfind(['.', ':']).map_or(0, |at| at + 1);
    u32::try_from(line[..start + last_name].chars().count() + 1).ok()
}
