use std::{path::Path, time::Duration};

use moorline_backend::{Image, ToolEffect, ToolOutput};
use moorline_mcp::{HubEvent, McpHub, ServerConfig};
use serde_json::json;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

fn server() -> ServerConfig {
    ServerConfig::stdio("t", "bash", ["-c", include_str!("server.sh")])
}

async fn connect(
    servers: impl IntoIterator<Item = ServerConfig>,
) -> (McpHub, UnboundedReceiver<HubEvent>) {
    let (sender, events) = unbounded_channel();
    let hub =
        McpHub::new([("PATH".into(), env!("PATH").into())].into(), move |e| drop(sender.send(e)));
    hub.add_root("/work dir");
    servers.into_iter().for_each(|server| hub.add(server));
    hub.connect().await;
    (hub, events)
}

async fn call(hub: &McpHub, tool: &str) -> ToolOutput {
    hub.call(&format!("mcp__t__{tool}"), &json!({})).await
}

#[tokio::test]
async fn a_noisy_server_of_either_revision_works_and_ends_with_the_hub() {
    for config in [server(), server().env("MODERN", "1")] {
        let (hub, mut events) = connect([config]).await;
        assert_eq!(events.recv().await, Some(HubEvent::ToolsChanged));
        let effect = |name| hub.tools().iter().find(|tool| tool.name == name).unwrap().effect;
        assert_eq!(effect("mcp__t__pid"), ToolEffect::ReadOnly);
        assert_eq!(effect("mcp__t__grow"), ToolEffect::Mutating);
        assert_eq!(call(&hub, "fail").await, ToolOutput::error("broke"));
        let picture =
            ToolOutput::ok("[image image/png]").with_image(Image::new("image/png", "AAAA"));
        assert_eq!(call(&hub, "picture").await, picture);

        let process = format!("/proc/{}", call(&hub, "pid").await.text);
        assert!(Path::new(&process).exists());
        hub.shutdown().await;
        assert!(!Path::new(&process).exists());
    }
}

#[tokio::test]
async fn a_tool_that_is_listed_badly_does_not_cost_the_others() {
    for config in [server(), server().env("MODERN", "1")] {
        let (hub, mut events) = connect([config.env("SLOPPY", "1")]).await;
        let event = events.recv().await.unwrap();
        assert!(
            matches!(&event, HubEvent::ToolLeftOut { tool, .. } if tool == "wrong"),
            "{event:?}"
        );
        let is_offered = |name| hub.origin(&format!("mcp__t__{name}")).is_some();
        assert_eq!(["first", "pid", "bare", "wrong"].map(is_offered), [true, true, true, false]);
    }
}

#[tokio::test]
async fn long_names_fit_a_provider_and_stay_distinct() {
    let (hub, _events) = connect([server()]).await;
    let mut answers = Vec::new();
    for tool in hub.tools().iter().filter(|tool| tool.name.contains("long")) {
        assert!(tool.name.len() <= 64 && !tool.name.contains('.'), "{}", tool.name);
        answers.push(hub.call(&tool.name, &json!({})).await.text);
    }
    answers.sort();
    assert_eq!(answers, ["a", "b"]);
}

#[tokio::test]
async fn a_list_change_is_followed() {
    let (hub, mut events) = connect([server()]).await;
    events.recv().await;
    call(&hub, "grow").await;
    assert_eq!(events.recv().await, Some(HubEvent::ToolsChanged));
    assert_eq!(hub.origin("mcp__t__grown"), Some(("t".into(), "grown".into())));
    assert!(hub.remove("t") && hub.tools().is_empty());
}

#[tokio::test]
async fn a_call_that_hangs_times_out_and_the_server_is_told() {
    let (hub, _events) = connect([server().call_timeout(Duration::from_millis(50))]).await;
    assert!(call(&hub, "hang").await.text.contains("timed out"));

    let (hub, _events) = connect([server()]).await;
    tokio::select! {
        biased;
        _ = call(&hub, "hang") => panic!("it never answers"),
        // Answered only after the server has read the call before it.
        _ = call(&hub, "pid") => {}
    }
    assert_eq!(call(&hub, "cancelled").await.text, "yes");
}

#[tokio::test]
async fn a_dead_server_is_reported_and_restarted() {
    let (hub, mut events) = connect([server()]).await;
    assert!(call(&hub, "die").await.is_error);
    while let Some(event) = events.recv().await {
        if let HubEvent::ServerLost { cause, .. } = event {
            assert!(cause.ends_with("last words") && cause.len() < 1000, "{cause}");
            break;
        }
    }
    assert!(hub.tools().is_empty());
    hub.connect().await;
    assert!(!call(&hub, "pid").await.is_error);
}

#[tokio::test]
async fn servers_that_do_not_start_leave_the_others_working() {
    let silent =
        ServerConfig::stdio("silent", "sleep", ["600"]).start_timeout(Duration::from_millis(50));
    let missing = ServerConfig::stdio("missing", "/no/such/server", [""; 0]);
    let (hub, mut events) =
        connect([silent, missing, ServerConfig::http("url", "nonsense"), server()]).await;
    let mut lost = Vec::new();
    while let Ok(event) = events.try_recv() {
        if let HubEvent::ServerLost { server, cause, .. } = event {
            lost.push(format!("{server} {cause}"));
        }
    }
    lost.sort();
    assert!(
        lost[0].starts_with("missing did not start: cannot start `/no/such/server`"),
        "{lost:?}"
    );
    assert_eq!(lost[1], "silent did not start within 50ms");
    assert!(lost[2].contains("its URL is not valid"));
    assert!(!call(&hub, "pid").await.is_error);
}

#[tokio::test]
async fn an_http_server_gets_its_headers_and_its_refusal_shows_no_token() {
    use std::io::{BufRead, BufReader, Write};

    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/mcp?token=private", listener.local_addr().unwrap());
    let server = std::thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        let lines = BufReader::new(&stream).lines().map(Result::unwrap);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        stream.write_all(b"HTTP/1.1 401 Unauthorized\r\nContent-Length: 0\r\n\r\n").unwrap();
        (head, stream)
    });
    let (_hub, mut events) =
        connect([ServerConfig::http("h", url).header("Authorization", "Bearer t")]).await;
    assert!(server.join().unwrap().0.contains(&"authorization: Bearer t".to_owned()));
    let Some(HubEvent::ServerLost { cause, .. }) = events.recv().await else { panic!("not lost") };
    assert!(
        cause.contains("401") && !cause.contains("rmcp::") && !cause.contains("private"),
        "{cause}"
    );
}

#[tokio::test]
async fn structured_content_instructions_and_roots_get_through() {
    let (hub, _events) = connect([server()]).await;
    assert_eq!(call(&hub, "summary").await.text, "found\n{\"n\":2}");
    assert_eq!(call(&hub, "repeated").await.text, r#"{"n": 2}"#);
    assert_eq!(hub.instructions("t").as_deref(), Some("Be kind."));
    assert_eq!(call(&hub, "roots").await.text, "file:///work%20dir");
}
