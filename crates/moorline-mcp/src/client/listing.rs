//! Asks a server for its tools. Each is read on its own, so that one bad tool does not cost the others.

use rmcp::{
    Peer, RoleClient,
    model::{ClientRequest, ListToolsRequest, PaginatedRequestParams, Tool},
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::connection::{with_causes, without_query};
use crate::ServerConfig;

const MAX_TOOLS: usize = 512;
const MAX_PAGES: usize = 1000;

#[derive(Default)]
pub(crate) struct Listing {
    pub(crate) tools: Vec<Tool>,
    /// The names of the tools that cannot be read, each with the reason.
    pub(crate) left_out: Vec<(String, String)>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Page {
    tools: Vec<Value>,
    next_cursor: Option<String>,
}

pub(crate) async fn list_tools(
    peer: &Peer<RoleClient>,
    config: &ServerConfig,
) -> Result<Listing, String> {
    let (mut listing, mut cursor) = (Listing::default(), None);
    if peer.peer_info().is_some_and(|info| info.capabilities.tools.is_none()) {
        return Ok(listing);
    }
    for _ in 0..MAX_PAGES {
        let page = fetch_page(peer, config, cursor).await?;
        for tool in page.tools {
            listing.add(tool, config);
        }
        if listing.tools.len() + listing.left_out.len() > MAX_TOOLS {
            return Err(format!(
                "it has over {MAX_TOOLS} tools; list the ones you need in `tools`"
            ));
        }
        cursor = page.next_cursor.filter(|cursor| !cursor.is_empty());
        if cursor.is_none() {
            return Ok(listing);
        }
    }
    Err(format!("its list of tools has over {MAX_PAGES} pages"))
}

async fn fetch_page(
    peer: &Peer<RoleClient>,
    config: &ServerConfig,
    cursor: Option<String>,
) -> Result<Page, String> {
    let request =
        ListToolsRequest::with_param(PaginatedRequestParams::default().with_cursor(cursor));
    let result = peer.send_request(ClientRequest::ListToolsRequest(request)).await;
    let result = result.map_err(|error| without_query(with_causes(&error), &config.transport))?;
    Page::deserialize(json!(result)).map_err(|error| format!("its list of tools is wrong: {error}"))
}

impl Listing {
    fn add(&mut self, mut tool: Value, config: &ServerConfig) {
        let name = tool["name"].as_str().unwrap_or("?").to_owned();
        if config.only.as_ref().is_some_and(|only| !only.contains(&name)) {
            return;
        }
        // Servers leave the schema out for a tool that takes no arguments.
        if tool.is_object() && tool["inputSchema"].is_null() {
            tool["inputSchema"] = json!({});
        }
        match Tool::deserialize(tool) {
            Ok(tool) => self.tools.push(tool),
            Err(error) => self.left_out.push((name, error.to_string())),
        }
    }
}
