//! What holds from one session of a conversation to the next.

use moorline_backend::{TurnBoundary, TurnStart};
use moorline_workspace::{SessionOptions, forget_session};
use serde_json::json;

use crate::{Scratch, assert_refused, background, begin, call, finish, read, shell, until, write};

#[tokio::test]
#[cfg_attr(any(not(target_os = "linux"), moorline_portable), ignore = "needs the sandbox")]
async fn the_facts_about_the_environment_are_short_and_stay_the_same() {
    let scratch = Scratch::new();
    scratch.sh("git init -qb trunk; for i in $(seq 300); do echo >long-name-$i; done; git add .; git commit -qm 1; rm long*");
    let first = scratch.model_session(SessionOptions::new("1")).instructions();
    let (root, system) = (scratch.at("root").display().to_string(), std::env::consts::OS);
    for fact in [
        &root,
        system,
        "Date: 2",
        "branch trunk",
        "long-name-1,",
        " more",
        "in a sandbox",
        "$TMPDIR",
    ] {
        assert!(first.contains(fact), "{fact} is not in {first}");
    }
    assert!(first.len() < 2000, "{}", first.len());

    scratch.sh("git switch -qc other");
    for options in [
        SessionOptions::new("1"),
        SessionOptions::new("2").continues("1"),
        SessionOptions::new("3").continues("2"),
    ] {
        assert_eq!(scratch.model_session(options).instructions(), first);
    }
    forget_session(&scratch.at("data"), &"1".into()).unwrap();
    assert!(
        scratch.model_session(SessionOptions::new("1")).instructions().contains("branch other")
    );
    assert_eq!(scratch.session().instructions(), "");
}

#[tokio::test]
async fn a_file_that_a_command_showed_is_guarded_like_one_that_was_read() {
    let scratch = Scratch::new();
    let session = scratch.model_session(SessionOptions::new("s"));
    for name in ["kept", "edited"] {
        scratch.write(&format!("root/{name}"), "old");
    }
    shell(&session, "cat kept; head -n 5 <'edited'").await;
    scratch.write("root/edited", "the user's");
    shell(&session, "tail -1 edited").await;
    assert_refused(write(&session, "edited", "new").await, "`read` it again");
    assert!(!write(&session, "kept", "new").await.is_error);
    for command in ["cat kept > own", "sed -i s/e/o/ own", "echo more >> own"] {
        shell(&session, command).await;
    }
    assert!(!write(&session, "own", "new").await.is_error);
    assert_eq!([scratch.read("root/kept"), scratch.read("root/edited")], ["new", "the user's"]);
}

#[tokio::test]
async fn a_later_session_knows_what_was_read_where_the_shell_was_and_what_has_died() {
    let scratch = Scratch::new();
    scratch.write("root/web/f", "old");
    let first = scratch.model_session(SessionOptions::new("1"));
    begin(&first).await;
    read(&first, "web/f").await;
    shell(&first, "cd web; sleep 601 &").await;
    background(&first, "sleep 602").await;
    let names = "task c (`sleep 602`), `sleep 601`";
    assert!(finish(&first).await.notices[0].ends_with(names));
    first.end().await;
    scratch.write("root/web/f", "the user's");

    let second = scratch.model_session(SessionOptions::new("2").continues("1"));
    let told = begin(&second).await.context;
    assert!(told[0].contains("no longer running") && told[0].contains(names), "{told:?}");
    assert_refused(write(&second, "web/f", "new").await, "`read` it again");
    assert_eq!(shell(&second, "cat f").await.text, "the user's");
    assert_eq!(finish(&second).await.notices, [""; 0]);
    let third = scratch.model_session(SessionOptions::new("3").continues("2"));
    assert_eq!(begin(&third).await.context, [""; 0]);

    // A resumed turn has no prompt for it to go with.
    let (resumed, mut turn) =
        (scratch.model_session(SessionOptions::new("1")), TurnStart::new(1, "go"));
    turn.resumed = true;
    resumed.before_turn(&turn).await.unwrap();
    assert!(shell(&resumed, "true").await.text.contains(names));
}

#[tokio::test]
async fn the_model_hears_once_that_a_background_task_has_ended() {
    let scratch = Scratch::new();
    let session = scratch.model_session(SessionOptions::new("s"));
    background(&session, "until [ -e gate ]; do sleep 0.01; done; exit 3").await;
    scratch.write("root/gate", "");
    until(|| session.activity().background_tasks == 0).await;
    assert!(call(&session, "list", json!({})).await.text.contains("has ended: exit code 3"));
    assert_eq!(call(&session, "list", json!({})).await.text, "gate");
}
