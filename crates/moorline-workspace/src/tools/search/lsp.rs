use std::{
    io::{BufRead, BufReader, Read},
    path::{Path, PathBuf},
};

use moorline_backend::ToolCall;
use moorline_search::{Diagnostic, LanguageServer, Locations, Position, SearchError};
use serde::Deserialize;
use serde_json::json;

use super::{Listing, limit, shown_place, target};
use crate::{
    Session, WorkspaceError,
    navigation::cancellable,
    tools::{Builtin, Reply, ToolError, arguments, read::READ, schema},
};

/// No server is given a larger file.
const MAX_SCANNED: u64 = 2 << 20;

pub(in crate::tools) const LSP: Builtin = Builtin {
    name: "lsp",
    description: "Ask a language server, if one is set up, for a file's diagnostics, or for the \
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
    run: |session, call| Box::pin(lsp(session, call)),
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

async fn lsp(session: &Session, call: &ToolCall) -> Reply {
    let asked: Arguments = arguments(call)?;
    let (path, limit) = (target(session, Some(asked.path.clone()))?, limit(asked.limit, 100));
    let server = server(session, &path).await?;
    let at = position(session, &asked);
    let Locations { locations, total, outside, .. } = match asked.action {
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
                    format!("{}: {severity}: {message}", shown_place(session, location))
                });
            return Listing::of(rows).out_of(all.len(), "no problems").finish();
        }
    };
    let rows = locations.iter().map(|at| format!("{}: {}", shown_place(session, at), at.text));
    Listing::of(rows.take(limit))
        .out_of(total, "none in the workspace")
        .note_if(outside > 0, format!("{outside} outside the workspace; `hover` describes it"))
        .finish()
}

async fn server(session: &Session, path: &Path) -> Result<std::sync::Arc<LanguageServer>, String> {
    session.language_server(path).await.map_err(|error| {
        let WorkspaceError::Search(SearchError::NoServer(_)) = error else {
            return error.to_string();
        };
        if session.0.shared.navigation.servers.withheld {
            let why = "this project's language servers were not started: its configuration is not \
                trusted as it stands; look it over, then run `moorline trust`";
            session.0.recorder.notice(why.into());
            format!("{error}; the project's own do not start until the user runs `moorline trust`")
        } else {
            format!(
                "{error}; use the other search tools, or the user can add one to .moorline/lsp.json"
            )
        }
    })
}

/// Models count columns badly, so they may name the symbol instead.
async fn position(session: &Session, asked: &Arguments) -> Result<Position, ToolError> {
    let line = asked.line.filter(|&line| line > 0);
    let Some(symbol) = asked.symbol.clone().filter(|symbol| !symbol.is_empty()) else {
        let at = line.zip(asked.column).map(|(line, column)| Position { line, column });
        return Ok(at.ok_or("give `symbol`, or `line` and `column`".to_owned())?);
    };
    let path = session.0.settings.place.resolve(&asked.path)?;
    let place = line.map_or(format!("in {path}"), |line| format!("on line {line} of {path}"));
    let missing = format!("`{symbol}` is not {place}");
    let found = cancellable(move |_| {
        let file = path
            .open_file()
            .map_err(|cause| SearchError::Io { path: path.to_string().into(), cause })?;
        let lines =
            (1..).zip(BufReader::new(file.take(MAX_SCANNED)).split(b'\n').map_while(Result::ok));
        Ok(lines.filter(|(number, _)| line.is_none_or(|line| line == *number)).find_map(
            |(line, text)| {
                Some(Position {
                    line,
                    column: column_of(&symbol, &String::from_utf8_lossy(&text))?,
                })
            },
        ))
    });
    Ok(found.await?.ok_or(missing)?)
}

/// Where the last name of `symbol`, which may be `a.b` or `A::b`, first stands as a whole word.
fn column_of(symbol: &str, line: &str) -> Option<u32> {
    let line = line.trim_start_matches('\u{feff}');
    let in_word = |character: char| character.is_alphanumeric() || character == '_';
    let (start, _) = line.match_indices(symbol).find(|&(start, _)| {
        !line[..start].ends_with(in_word) && !line[start + symbol.len()..].starts_with(in_word)
    })?;
    let last_name = symbol.rfind(['.', ':']).map_or(0, |at| at + 1);
    u32::try_from(line[..start + last_name].chars().count() + 1).ok()
}
