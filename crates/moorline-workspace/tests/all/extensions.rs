use std::{collections::BTreeMap, os::unix::fs::symlink, sync::Arc};

use moorline_backend::{CallId, Capability, HostError, ToolHost, async_trait};
use moorline_workspace::{ServerConfig, SessionOptions, TrustStore, WorkspaceEventKind};
use parking_lot::Mutex;
use serde_json::json;

use crate::{Scratch, alive, background, begin, call, open, shell, tool_names};

/// An MCP server with the one tool `ping`.
const SERVER: &str = r#"while read -r line; do
  [[ $line =~ \"id\":([0-9]+) ]] || continue
  case $line in
    *initialize*) r='"protocolVersion":"2025-11-25","capabilities":{"tools":{}},"serverInfo":{"name":"t","version":"1"},"instructions":"Ping first."' ;;
    *tools/list*) r='"tools":[{"name":"ping","inputSchema":{"properties":{"n":{"type":"integer"}}}}]' ;;
    *'"n":1'*) r='"content":[{"type":"image","mimeType":"image/png","data":"AAAA"}]' ;;
    *) r='"content":[{"type":"text","text":"pong"}]' ;;
  esac
  echo "{\"jsonrpc\":\"2.0\",\"id\":${BASH_REMATCH[1]},\"result\":{$r}}"
done"#;

#[tokio::test]
async fn an_mcp_change_rebuilds_tools_around_the_same_terminal() {
    let scratch = Scratch::new();
    let (handle, main) = open(scratch.options());
    let reader = handle
        .create_session(SessionOptions::new("reader").capability(Capability::ReadOnly))
        .unwrap();
    let own = handle
        .create_session(SessionOptions::new("own").toolset(scratch.session().tool_provider()))
        .unwrap();
    shell(&main, "v=kept").await;
    background(&main, "echo $$ >pid; sleep 600").await;
    let (pid, own_tools, mut bus) =
        (scratch.pid("root/pid").await, tool_names(&own), handle.subscribe());

    handle.add_mcp_server(ServerConfig::stdio("t", "bash", ["-c", SERVER])).await;
    let events: Vec<_> =
        std::iter::from_fn(|| bus.try_recv().ok()).map(|e| (e.session, e.kind)).collect();
    assert_eq!(events, ["main", "reader"].map(|id| (id.into(), WorkspaceEventKind::ToolsChanged)));
    assert_eq!(call(&main, "mcp__t__ping", json!({})).await.text, "pong");
    assert!(
        std::iter::from_fn(|| bus.try_recv().ok())
            .any(|e| matches!(e.kind, WorkspaceEventKind::McpCall { .. }))
    );
    assert!(call(&reader, "mcp__t__ping", json!({})).await.denied);
    assert_eq!((tool_names(&own), shell(&own, "echo own").await.text), (own_tools, "own\n".into()));

    assert!(handle.remove_mcp_server("t") && !tool_names(&main).contains("mcp__"));
    assert!(alive(&pid) && shell(&main, "echo $v").await.text == "kept\n");
}

#[tokio::test]
async fn a_projects_servers_and_plugins_wait_for_trust() {
    let scratch = Scratch::new();
    let servers = |name: &str, script: &str| {
        json!({"mcpServers": {name: {"command": "bash", "args": [script]}}}).to_string()
    };
    scratch.write("root/server.sh", SERVER);
    scratch.write("config/mcp.json", servers("user", "server.sh"));
    scratch.write("root/.mcp.json", servers("dead", "missing.sh"));
    let plugin =
        |name: &str, text: &str| scratch.write(&format!("root/.moorline/plugins/p/{name}"), text);
    plugin(".mcp.json", &servers("plugin", "${CLAUDE_PLUGIN_ROOT}/s.sh"));
    plugin("s.sh", SERVER);
    plugin("skills/k/SKILL.md", "Bundled");
    plugin(
        "hooks/hooks.json",
        r#"{"hooks": {"SessionStart": [{"hooks": [{"command": "basename $CLAUDE_PLUGIN_ROOT"}]}]}}"#,
    );
    let grants = TrustStore::new(scratch.at("trust"));
    let reopen = || open(scratch.options().config_dir(scratch.at("config")).trust(grants.clone()));

    let (_handle, session) = reopen();
    let opening = begin(&session).await;
    assert!(opening.context.is_empty() && opening.notices[0].contains("moorline trust"));
    assert!(tool_names(&session).ends_with("kill_task mcp__user__ping"));

    grants.grant(&scratch.at("root")).unwrap();
    let (handle, session) = reopen();
    // A session must follow its servers even when nobody keeps the handle.
    drop(handle);
    let opening = begin(&session).await;
    assert!(opening.context == ["p"] && opening.notices[0].contains("`dead` did not start"));
    assert!(tool_names(&session).ends_with("skill mcp__plugin__ping mcp__user__ping"));
}

#[tokio::test]
async fn instructions_and_skills_are_listed_and_read_on_demand() {
    let scratch = Scratch::new();
    for (path, text) in [
        ("root/AGENTS.md", "\u{feff}top"),
        ("root/CLAUDE.md", "shadowed"),
        ("root/sub/CLAUDE.md", "inner"),
        ("secret", "private"),
        (
            "root/.claude/skills/x/SKILL.md",
            "\u{feff}---\r\nname: \"a\"\r\ndescription: >-\r\n  Use when: two\r\n  lines\r\n---\r\nbody",
        ),
        ("root/.agents/skills/b/SKILL.md", "# Plain"),
        ("root/.moorline/skills/bad/SKILL.md", "---\nname: never closed"),
        ("config/skills/c/SKILL.md", "---\ndescription: Mine\n---"),
        ("config/skills/c/more.md", "more"),
        ("root/sub/deep/f", ""),
    ] {
        scratch.write(path, text);
    }
    symlink(scratch.at("secret"), scratch.at("root/sub/deep/AGENTS.md")).unwrap();
    let (handle, _) = open(scratch.options().config_dir(scratch.at("config")));
    let session = handle.create_session(SessionOptions::new("s").folder("sub/deep")).unwrap();
    let text = session.instructions();
    assert!(text.starts_with("# Instructions from AGENTS.md\n\ntop\n\n# Instructions from sub/CLAUDE.md\n\ninner\n\n# Skills"), "{text}");
    assert!(text.ends_with("- a: Use when: two lines\n- b: Plain\n- c: Mine"), "{text}");
    assert!(handle.load_errors()[0].to_string().contains("bad/SKILL.md:1"));
    assert!(call(&session, "skill", json!({"name": "a"})).await.text.ends_with("body"));
    assert!(
        call(&session, "skill", json!({"name": "c", "path": "more.md"}))
            .await
            .text
            .ends_with("\nmore")
    );
    assert!(call(&session, "skill", json!({"name": "c", "path": "../../../secret"})).await.denied);
}

#[derive(Default)]
pub(super) struct Host(Mutex<BTreeMap<String, String>>);

#[async_trait]
impl ToolHost for Host {
    async fn spawn_child(
        &self,
        call: &CallId,
        prompt: &str,
        capability: Option<Capability>,
    ) -> Result<String, HostError> {
        Ok(format!("{call} {prompt} {}", capability.unwrap()))
    }

    async fn commit_memory(&self, key: &str, value: &str) -> Result<(), HostError> {
        self.0.lock().insert(key.into(), value.into());
        Ok(())
    }

    async fn recall_memory(&self, key: &str) -> Result<Option<String>, HostError> {
        Ok(self.0.lock().get(key).cloned())
    }

    async fn list_memory(&self) -> Result<(Vec<String>, usize), HostError> {
        Ok((self.0.lock().keys().cloned().collect(), 0))
    }
}

#[tokio::test]
async fn spawn_obeys_the_fork_rules_and_memory_goes_to_the_host() {
    let (scratch, host) = (Scratch::new(), Arc::new(Host::default()));
    let (handle, _) = open(scratch.options());
    let options = SessionOptions::new("p").capability(Capability::ReadWrite).fork_budget(1);
    let parent = handle.create_session(options.host(host.clone())).unwrap();
    let fork = handle.fork_session(parent.id(), SessionOptions::new("f").host(host)).unwrap();
    assert_eq!(call(&parent, "spawn", json!({"prompt": "go"})).await.text, "c go read-write");
    assert!(call(&parent, "spawn", json!({"prompt": "go", "capability": "execute"})).await.denied);
    assert!(call(&fork, "spawn", json!({"prompt": "go"})).await.denied);

    call(&parent, "commit_memory", json!({"key": "k", "value": "blue"})).await;
    assert_eq!(call(&fork, "recall_memory", json!({"key": "k"})).await.text, "blue");
    assert_eq!(call(&fork, "recall_memory", json!({})).await.text, "k");
    assert!(call(&fork, "recall_memory", json!({"key": "x"})).await.text.contains("nothing"));
}

#[tokio::test]
async fn a_server_is_heard_and_given_no_unknown_argument_and_its_bad_picture_is_held_back() {
    let scratch = Scratch::new();
    let (handle, session) = open(scratch.options());
    handle.add_mcp_server(ServerConfig::stdio("t", "bash", ["-c", SERVER])).await;
    assert_eq!(session.instructions(), "# From the MCP server `t`\n\nPing first.");
    crate::assert_refused(
        call(&session, "mcp__t__ping", json!({"dry_run": true})).await,
        "`dry_run`",
    );
    let picture = call(&session, "mcp__t__ping", json!({"n": "1"})).await;
    assert!(picture.images.is_empty() && picture.text.contains("is not shown"), "{picture:?}");
}
