//! Run with `--no-default-features`.

use std::{collections::BTreeMap, sync::mpsc};

use moorline_mcp::{HubEvent, McpHub, ServerConfig};
use serde_json::json;

#[tokio::test]
async fn a_server_is_reported_once_as_not_started() {
    let (sender, events) = mpsc::channel();
    let hub = McpHub::new(BTreeMap::new(), move |event| sender.send(event).unwrap());
    hub.add(ServerConfig::stdio("docs", "true", [""; 0]));
    hub.connect().await;
    hub.connect().await;

    let events: Vec<_> = events.try_iter().collect();
    let [HubEvent::ServerLost { server, cause, .. }] = &events[..] else { panic!("{events:?}") };
    assert_eq!((&**server, &**cause), ("docs", "did not start: this build has no MCP client"));
    assert_eq!((hub.servers(), hub.tools().len()), (vec!["docs".to_owned()], 0));
    assert!(hub.call("mcp__docs__find", &json!({})).await.is_error);
}
