use std::{fs, sync::Barrier};

use moorline_backend::{Capability::*, TurnBoundary, TurnEnd, TurnOutcome, TurnStart};
use moorline_workspace::{SessionOptions, WorkspaceError as E, WorkspaceHandle, WorkspaceMetrics};
use serde_json::{Value, json};

use crate::{Scratch, begin, call, files, finish, open, shell, tool_names};

fn named(id: &str) -> SessionOptions {
    SessionOptions::new(id)
}

#[tokio::test]
async fn sessions_are_created_found_and_dropped_with_typed_errors() {
    let scratch = Scratch::new();
    let handle = WorkspaceHandle::open(scratch.options()).unwrap();
    assert!(handle.sessions().is_empty());
    let a = handle.clone().create_session(named("a")).unwrap();
    let create = |options| handle.create_session(options).unwrap_err();
    assert!(matches!(create(named(" ")), E::EmptyId));
    assert!(matches!(create(named("a")), E::DuplicateId(_)));
    assert!(matches!(create(named("b").tools(["fly"])), E::UnknownTool(_)));
    assert!(matches!(create(named("b").root("x")), E::UnknownRoot(_)));
    assert!(matches!(create(named("b").folder("..")), E::OutsideRoot(_)));
    assert!(matches!(handle.fork_session(&"x".into(), named("b")), Err(E::UnknownParent(_))));
    assert!(matches!(handle.drop_session(&"x".into(), a.id()).await, Err(E::NotOwner { .. })));

    handle.drop_session(a.id(), a.id()).await.unwrap();
    assert!(handle.session(a.id()).is_none());
    let again = handle.create_session(named("a")).unwrap();
    a.end().await;
    assert!(handle.session(a.id()).is_some());

    begin(&again).await;
    handle.drain();
    assert!(matches!(create(named("b")), E::Draining));
    assert!(handle.activity().draining && handle.activity().open_turns == 1);
    finish(&again).await;
    assert!(
        handle.activity().is_idle() && again.before_turn(&TurnStart::new(2, "")).await.is_err()
    );
}

#[tokio::test]
async fn capabilities_filter_the_roster_the_call_and_forks() {
    let scratch = Scratch::new();
    let (handle, _) = open(scratch.options());
    for (capability, roster, below) in [
        (ReadOnly, "read list", &[ReadOnly][..]),
        (ReadWrite, "read list files", &[ReadOnly, ReadWrite]),
        (Execute, "read list shell task_output kill_task", &[ReadOnly, Execute]),
        (All, "read list files shell task_output kill_task", &[ReadOnly, ReadWrite, Execute, All]),
    ] {
        let session =
            handle.create_session(named(capability.as_str()).capability(capability)).unwrap();
        let symbols = if cfg!(feature = "symbols") { " symbols" } else { "" };
        let roster = roster.replace("list", &format!("list find search{symbols}"));
        assert_eq!(tool_names(&session), roster);
        assert_eq!(shell(&session, "true").await.denied, !roster.contains("shell"));
        assert_eq!(files(&session, json!([])).await.denied, !roster.contains("files"));
        for asked in [ReadOnly, ReadWrite, Execute, All] {
            let fork = handle.fork_session(
                session.id(),
                named(&format!("{capability}/{asked}")).capability(asked),
            );
            assert_eq!(fork.is_ok(), below.contains(&asked));
        }
    }
    let parent = handle.create_session(named("p").no_shell(true)).unwrap();
    let fork = handle.fork_session(parent.id(), named("f").tools(["shell"])).unwrap();
    assert!(shell(&parent, "true").await.denied && shell(&fork, "true").await.denied);
}

#[tokio::test]
async fn a_fork_copies_its_parent_within_a_budget() {
    let scratch = Scratch::new();
    scratch.write("root/sub/f", "");
    let (handle, _) = open(scratch.options());
    let options = named("p").folder("sub").tools(["shell"]).context(json!(7)).fork_budget(2);
    let parent = handle.create_session(options.env("A", "1").env("B", "1")).unwrap();
    let fork = handle.fork_session(parent.id(), named("f").env("B", "2").fork_budget(9)).unwrap();
    assert_eq!(
        (fork.parent(), fork.context(), fork.fork_budget()),
        (Some(parent.id()), &json!(7), 1)
    );
    assert_eq!(tool_names(&fork), "shell");
    assert_eq!(shell(&fork, "echo $A $B *").await.text, "1 2 f\n");

    let last = handle
        .fork_session(parent.id(), named("g").folder(".").tools(["read"]).fork_budget(0))
        .unwrap();
    assert_eq!((last.folder(), tool_names(&last).as_str()), (handle.root(), "read"));
    assert!(matches!(handle.fork_session(last.id(), named("h")), Err(E::ForkBudget(_))));

    let start = Barrier::new(16);
    let race = || {
        start.wait();
        handle.fork_session(parent.id(), named("raced")).is_ok()
    };
    let won =
        std::thread::scope(|scope| [(); 16].map(|()| scope.spawn(race)).map(|t| t.join().unwrap()));
    assert_eq!(won.iter().filter(|&&won| won).count(), 1);
}

#[tokio::test]
async fn the_event_log_records_a_session_in_order() {
    let scratch = Scratch::new();
    let (handle, main) = open(scratch.options().event_log(true));
    let session = handle.fork_session(main.id(), named("../odd")).unwrap();
    assert!(!session.always_approve());
    let mut turn = TurnStart::new(1, "hi");
    (turn.model, turn.message_count, turn.always_approve) = (Some("m".into()), 4, Some(true));
    session.before_turn(&turn).await.unwrap();
    call(&session, "list", json!({})).await;
    let cancelled = TurnOutcome::Cancelled { category: "user".into(), context: Some("why".into()) };
    session.after_turn(&TurnEnd::new(1, cancelled)).await.unwrap();
    session.before_turn(&turn).await.unwrap();
    assert!(session.always_approve());
    session.end().await;

    let path = session.event_log().unwrap();
    assert!(path.starts_with(scratch.at("")), "the default home is temporary");
    let parse = |line| {
        let mut event: serde_json::Map<String, Value> = serde_json::from_str(line).unwrap();
        assert!(["format", "at_ms", "session"].iter().all(|&key| event.remove(key).is_some()));
        Value::from(event)
    };
    let started = json!({"type": "turn_started", "number": 1, "model": "m", "message_count": 4, "subagent": true});
    let expected = json!([
        started,
        {"type": "always_approve", "on": true},
        {"type": "tool_started", "call": "c", "tool": "list"},
        {"type": "tool_ended", "call": "c", "outcome": "ok"},
        {"type": "turn_ended", "number": 1, "outcome": "cancelled", "category": "user", "context": "why"},
        started,
        {"type": "session_ended"},
    ]);
    assert_eq!(fs::read_to_string(path).unwrap().lines().map(parse).collect::<Value>(), expected);
    let mut descriptors = fs::read_dir("/proc/self/fd").unwrap().flatten();
    assert!(!descriptors.any(|fd| fs::read_link(fd.path()).is_ok_and(|open| open == path)));
}

/// With no runtime, starting a process, a task or the proxy would panic.
#[test]
fn a_thousand_idle_sessions_start_nothing_and_touch_no_disk() {
    let scratch = Scratch::new();
    let (handle, _) =
        open(scratch.options().home(scratch.at("home")).allow_host("localhost".parse().unwrap()));
    (1..1000).for_each(|n| drop(handle.create_session(named(&n.to_string())).unwrap()));
    assert_eq!(handle.sessions().len(), 1000);
    assert_eq!(fs::read_dir(scratch.at("")).unwrap().count(), 1);
}

#[tokio::test]
async fn a_turn_with_the_log_off_writes_nothing_and_needs_its_folder() {
    let scratch = Scratch::new();
    let (_, session) = open(scratch.options().home(scratch.at("home")));
    fs::remove_dir(scratch.at("root")).unwrap();
    assert!(session.before_turn(&TurnStart::new(1, "")).await.is_err());
    fs::create_dir(scratch.at("root")).unwrap();
    begin(&session).await;
    assert!(!call(&session, "list", json!({})).await.is_error);
    session.end().await;
    assert!(!scratch.at("home").exists());
}

#[tokio::test]
async fn metrics_start_at_zero_and_their_labels_are_closed() {
    let (scratch, registry) = (Scratch::new(), prometheus::Registry::new());
    let metrics = WorkspaceMetrics::register(&registry).unwrap();
    let scrape = || prometheus::TextEncoder::new().encode_to_string(&registry.gather()).unwrap();
    let before = scrape();
    assert!(
        before.contains("orphaned_terminals_total 0") && before.contains("toolset_swaps_total 0")
    );
    for guard in ["capability", "confinement", "hook", "rule", "egress"] {
        assert!(before.contains(&format!(r#"denials_total{{guard="{guard}"}} 0"#)), "{guard}");
    }
    let (_handle, session) = open(scratch.options().metrics(metrics));
    for (tool, path) in [("list", "."), ("list", ".."), ("invented", ".")] {
        call(&session, tool, json!({"path": path})).await;
    }
    for line in ["sessions 1", r#"{outcome="ok",tool="list"} 1"#, r#"{guard="confinement"} 1"#] {
        assert!(scrape().contains(line), "{line}");
    }
    assert_eq!(scrape().lines().count(), before.lines().count());
    session.end().await;
    assert!(scrape().contains("sessions 0"));
}
