//! The `lsp` tool against real servers: ty is asked for its diagnostics, and Pyright sends them.

use std::{fs, path::Path};

use moorline_backend::{ToolCall, ToolProvider};
use moorline_e2e::{
    peers,
    scene::{Scene, steps},
};
use moorline_fake_provider::Reply;
use moorline_workspace::{Session, SessionOptions, TrustStore, WorkspaceHandle, WorkspaceOptions};
use serde_json::{Value, json};

const LIBRARY: &str =
    "def sail(knots: int) -> int:\n    \"\"\"Leaves the harbour.\"\"\"\n    return knots\n";
const MAIN: &str = "from boats import sail\nprint(\"🚢\", sail(\"fast\"))\n";

/// A configuration whose server adds its process id to `pids` at each start.
fn config(program: &Path, argument: &str) -> String {
    let server = json!({
        "command": "sh",
        "args": ["-c", "echo $$ >> pids; exec \"$0\" \"$1\"", program, argument],
        "env": {"PATH": std::env::var("PATH").unwrap()},
        "extensionToLanguage": {".py": "python"},
        "timeout_s": 300,
    });
    json!({"python": server}).to_string()
}

fn ty() -> String {
    config(&peers::pip("ty", &["ty==0.0.104"]).with_file_name("ty"), "server")
}

fn pyright() -> String {
    config(&peers::npm("pyright", &["pyright@1.1.414"]).join("pyright-langserver"), "--stdio")
}

async fn ask(session: &Session, arguments: Value) -> String {
    session.call(&ToolCall::new("c", "lsp", arguments)).await.text
}

async fn exercise(config: String) {
    let scratch = tempfile::tempdir().unwrap();
    let root = scratch.path().join("a project");
    fs::create_dir_all(root.join(".moorline")).unwrap();
    let write = |name, text: &str| fs::write(root.join(name), text).unwrap();
    write(".moorline/lsp.json", &config);
    write("boats.py", LIBRARY);
    write("main.py", MAIN);
    let grants = TrustStore::new(scratch.path().join("trust"));
    grants.grant(&root).unwrap();
    let handle = WorkspaceHandle::open(WorkspaceOptions::new(&root).trust(grants)).unwrap();
    let session = handle.create_session(SessionOptions::new("first")).unwrap();
    assert!(!root.join("pids").exists());

    let about =
        |action, symbol| json!({"action": action, "path": "main.py", "line": 2, "symbol": symbol});
    let problems = || json!({"action": "diagnostics", "path": "main.py"});
    let defined = "boats.py:1:5: def sail(knots: int) -> int:";
    assert_eq!(ask(&session, about("definition", "sail")).await, defined);
    let hover = ask(&session, about("hover", "sail")).await;
    assert!(hover.contains("knots: int") && hover.contains("Leaves the harbour"), "{hover}");
    let builtin = ask(&session, about("definition", "print")).await;
    assert!(builtin.contains("outside the workspace") && !builtin.contains(".pyi"), "{builtin}");
    assert_eq!(ask(&session, about("hover", "row")).await, "`row` is not on line 2 of main.py");
    let wrong = ask(&session, problems()).await;
    assert!(wrong.starts_with("main.py:2:17: error: "), "{wrong}");
    let used = ask(&session, about("references", "sail")).await;
    assert!(
        used.contains(defined) && used.ends_with("main.py:2:12: print(\"🚢\", sail(\"fast\"))"),
        "{used}"
    );

    // The server outlives the session that started it, and hears of changes to any file.
    session.end().await;
    let session = handle.create_session(SessionOptions::new("second")).unwrap();
    write("boats.py", &LIBRARY.replace("int", "str"));
    assert_eq!(ask(&session, problems()).await, "[no problems]");
    write("main.py", &format!("{MAIN}print(missing)\n"));
    let wrong = ask(&session, problems()).await;
    assert!(wrong.starts_with("main.py:3:7: error: "), "{wrong}");

    let pids = fs::read_to_string(root.join("pids")).unwrap();
    let process = Path::new("/proc").join(pids.trim());
    assert!(process.exists(), "exactly one server runs: {pids}");
    handle.shutdown().await;
    assert!(!process.exists());
}

#[tokio::test]
async fn ty_answers_every_question() {
    exercise(ty()).await;
}

#[tokio::test]
async fn pyright_answers_every_question() {
    exercise(pyright()).await;
}

#[test]
fn the_command_has_the_four_tools_and_starts_a_projects_server_only_under_trust() {
    let scene = Scene::new(steps([
        Reply::tool_call("find", json!({"query": "boats"})),
        Reply::tool_call("search", json!({"pattern": "harbour", "files_only": true})),
        Reply::tool_call("symbols", json!({"name": "sail"})),
        Reply::tool_call(
            "lsp",
            json!({"action": "definition", "path": "main.py", "symbol": "sail"}),
        ),
        Reply::text("done"),
    ]));
    scene.write("boats.py", LIBRARY);
    scene.write("main.py", MAIN);
    scene.write(".moorline/lsp.json", ty());
    let run = || {
        let flags = ["--json", "--capability", "read-only"];
        let outcome = scene.finish(&mut scene.spawn("look", &flags)).object(0);
        let journal = Value::from(scene.journal(outcome["task"].as_str().unwrap())).to_string();
        assert!(journal.contains("boats.py:1:5: function: def sail"), "{journal}");
        assert_eq!(journal.matches("\"boats.py\"").count(), 2, "{journal}");
        let is_held_back = outcome["notices"].to_string().contains("run `moorline trust`");
        (
            is_held_back,
            journal.contains("boats.py:1:5: def sail"),
            scene.read("pids").lines().count(),
        )
    };
    assert_eq!(run(), (true, false, 0));
    assert!(scene.json(&["trust"], 0)["covers"][0].as_str().unwrap().ends_with("lsp.json"));
    assert_eq!(run(), (false, true, 1));
    scene.write(".moorline/lsp.json", ty() + "\n// changed");
    assert_eq!(run(), (true, false, 1));
    // The user's own servers need no grant.
    scene.write("../config/lsp.json", ty());
    assert_eq!(run(), (false, true, 2));
    assert!(scene.read("pids").lines().all(|pid| !Path::new("/proc").join(pid).exists()));
}
