//! What lets one session serve any task of an engine, on any backend.

use std::{
    fs::{self, Permissions},
    os::unix::fs::{MetadataExt, PermissionsExt, symlink},
    path::PathBuf,
    sync::Arc,
};

use moorline_backend::{Action, Capability, ToolCall, ToolProvider, Toolbox, Verdict};
use moorline_policy::Rules;
use moorline_workspace::{SessionOptions, WorkspaceOptions};
use serde_json::json;

use crate::{Scratch, begin, extensions::Host, finish, open, read, shell, write};

#[test]
fn a_reader_is_offered_no_way_to_an_effect() {
    let scratch = Scratch::new();
    let (handle, _) = open(scratch.options());
    for (capability, may_spawn) in [(Capability::All, false), (Capability::ReadOnly, true)] {
        let options = SessionOptions::new(capability.as_str()).capability(capability);
        let session = handle.create_session(options.host(Arc::new(Host::default()))).unwrap();
        let offers = |name: &str| {
            let tool = session.tools().iter().find(|tool| tool.name == name).cloned();
            tool.is_some_and(|tool| session.capability_for(&tool) == Capability::ReadOnly)
        };
        let names = ["read", "recall_memory", "spawn", "commit_memory", "files", "shell"];
        assert_eq!(names.map(offers), [true, true, may_spawn, false, false, false]);
    }
}

#[tokio::test]
async fn an_agents_tool_with_the_name_of_ours_is_still_judged() {
    let scratch = Scratch::new();
    let (handle, _) = open(scratch.options());
    let rules = Rules::new().deny("Read(secret)".parse().unwrap());
    let session = handle.create_session(SessionOptions::new("s").add_rules(rules)).unwrap();
    let guard = session.guard_for_agent().unwrap();
    let reading = |path| ToolCall::new("c", "read", json!({})).with_action(Action::read([path]));
    assert!(matches!(guard.check(&reading("secret")).await.verdict, Verdict::Deny(_)));
    assert_eq!(guard.check(&reading("other")).await.verdict, Verdict::Pass);
    assert!(guard.is_aimed_at(&Action::read([""; 0])) && !guard.is_aimed_at(&Action::fetch(None)));

    let own = SessionOptions::new("own").toolset(Arc::new(Toolbox::new()));
    assert!(handle.create_session(own).unwrap().guard_for_agent().is_none());
}

fn note_folder(scratch: &Scratch) -> PathBuf {
    scratch.at(&format!("moorline-edits-{}", scratch.at("root").metadata().unwrap().uid()))
}

#[tokio::test]
#[cfg_attr(any(not(target_os = "linux"), moorline_portable), ignore = "needs the sandbox")]
async fn the_notes_of_a_temporary_home_are_private_and_leave_nothing() {
    let scratch = Scratch::new();
    scratch.write("second/f", "");
    let (handle, session) = open(scratch.options().confined(false));
    let temp = [("TMPDIR", scratch.at(""))];
    let second = open(WorkspaceOptions::new(scratch.at("second")).environment(temp));
    assert!(
        !write(&session, "a", "1").await.is_error && !write(&second.1, "a", "1").await.is_error
    );

    let folder = note_folder(&scratch);
    assert_eq!(folder.metadata().unwrap().mode() & 0o777, 0o700);
    let notes: Vec<_> = folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    assert_eq!(notes.len(), 2, "one session id in two roots");
    let note = notes[0].to_str().unwrap();
    assert!(read(&session, note).await.denied);
    assert!(shell(&session, &format!("cat {note}")).await.is_error);

    handle.shutdown().await;
    drop((handle, session, second));
    assert!(!folder.exists());
}

#[tokio::test]
async fn a_folder_of_notes_that_is_not_private_is_not_used() {
    for is_link in [true, false] {
        let scratch = Scratch::new();
        let named = note_folder(&scratch);
        let real = if is_link { scratch.at("elsewhere") } else { named.clone() };
        fs::create_dir(&real).unwrap();
        let mode = if is_link { 0o700 } else { 0o777 };
        fs::set_permissions(&real, Permissions::from_mode(mode)).unwrap();
        if is_link {
            symlink(&real, &named).unwrap();
        }
        let session = scratch.session();
        let notices = begin(&session).await.notices;
        assert!(notices[0].contains("will not be taken back"), "{notices:?}");
        assert!(!write(&session, "a", "1").await.is_error);
        assert_eq!(real.read_dir().unwrap().count(), 0);
        finish(&session).await;
    }
}

#[test]
fn only_toolchains_come_from_the_process_and_only_if_wanted() {
    let scratch = Scratch::new();
    let options = WorkspaceOptions::new(scratch.at("root")).sandbox(crate::SANDBOX);
    let inherited = open(options.clone()).1.environment();
    assert_eq!(inherited["PATH"], std::env::var("PATH").unwrap());
    assert!(!inherited.contains_key("HOME"));

    let given = open(options.clone().environment([("PATH", "/given")])).1.environment();
    assert_eq!(given["PATH"], "/given");
    let fixed = open(options.inherits_toolchains(false)).1.environment();
    assert_eq!(fixed, [("PATH".into(), "/usr/local/bin:/usr/bin:/bin".into())].into());
}
