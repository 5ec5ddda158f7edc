use moorline_checkpoint::{Author, CheckpointOptions, Checkpoints, RewindOptions};
use moorline_workspace::{SessionOptions, WorkspaceError, WorkspaceHandle};
use serde_json::json;

use crate::{Scratch, begin, call, files, finish, open, shell};

#[tokio::test]
async fn a_turn_that_only_reads_costs_nothing() {
    let scratch = Scratch::new();
    let (_handle, session) = open(scratch.options().home(scratch.at("home")));
    begin(&session).await;
    assert!(!call(&session, "list", json!({"path": "."})).await.is_error);
    assert_eq!(finish(&session).await.checkpoint, None);
    assert!(!scratch.at("home").exists());
}

#[tokio::test]
async fn the_shell_and_edits_of_ignored_files_are_rewound_and_the_model_hears_once() {
    let scratch = Scratch::new();
    scratch.write("root/.gitignore", ".env\n");
    scratch.write("root/.env", "old");
    let session = scratch.session();
    begin(&session).await;
    shell(&session, "echo new > made").await;
    files(&session, json!([{"op": "write", "path": ".env", "content": "new"}])).await;
    assert!(finish(&session).await.checkpoint.is_some());
    session.timeline().rewind(1, RewindOptions::new()).unwrap();
    assert_eq!([scratch.read("root/.env"), scratch.read("root/made")], ["old", ""]);
    assert!(begin(&session).await.context[0].contains(r#""made" (deleted)"#));
    finish(&session).await;
    assert_eq!(begin(&session).await.context, [""; 0]);
}

#[tokio::test]
async fn an_agent_with_its_own_tools_is_checkpointed_up_front() {
    let scratch = Scratch::new();
    let handle = WorkspaceHandle::open(scratch.options()).unwrap();
    let session = handle.create_session(SessionOptions::new("s").without_tools()).unwrap();
    begin(&session).await;
    scratch.write("root/a", "1\n");
    finish(&session).await;
    assert_eq!(session.timeline().diff().unwrap()[0].added, 1);
}

#[tokio::test]
async fn a_shared_tracker_sees_its_sessions_hunks_and_no_others() {
    let scratch = Scratch::new();
    let handle = WorkspaceHandle::open(scratch.options()).unwrap();
    let tracker = handle.checkpoints().timeline("mine", handle.root()).hunk_tracker();
    let first =
        handle.create_session(SessionOptions::new("a").hunk_tracker(tracker.clone())).unwrap();
    let fork = handle.fork_session(first.id(), SessionOptions::new("b")).unwrap();
    for (session, path) in [(&first, "a"), (&fork, "b")] {
        begin(session).await;
        files(session, json!([{"op": "write", "path": path, "content": "x"}])).await;
    }
    finish(&first).await;
    finish(&fork).await;
    let [hunk] = &tracker.hunks().unwrap()[..] else { panic!() };
    assert_eq!((hunk.path.to_str(), hunk.author), (Some("a"), Author::Agent { turn: 1 }));
    assert_eq!(fork.hunk_tracker().hunks().unwrap().len(), 1);

    let foreign = handle.checkpoints().timeline("x", scratch.at("")).hunk_tracker();
    let refused = handle.create_session(SessionOptions::new("c").hunk_tracker(foreign));
    assert!(matches!(refused, Err(WorkspaceError::OutsideRoot(_))));
}

#[tokio::test]
async fn a_workspace_too_large_gets_a_notice_and_the_agent_still_runs() {
    let scratch = Scratch::new();
    scratch.write("root/a", "");
    let store = Checkpoints::new(CheckpointOptions::new(scratch.at("store")).max_entries(0));
    let (_handle, session) = open(scratch.options().checkpoints(store));
    begin(&session).await;
    shell(&session, "echo ran > a").await;
    assert!(
        finish(&session).await.notices.iter().any(|text| text.contains("too large to snapshot"))
    );
    assert_eq!(scratch.read("root/a"), "ran\n");
}

#[tokio::test]
async fn a_call_does_not_run_if_its_checkpoint_cannot_be_saved() {
    let scratch = Scratch::new();
    let (_handle, session) = open(scratch.options().home(scratch.at("home")));
    begin(&session).await;
    scratch.write("home/checkpoints", "a file in the way");
    assert!(shell(&session, "echo ran > a").await.text.contains("no checkpoint"));
    assert!(!scratch.at("root/a").exists());
}
