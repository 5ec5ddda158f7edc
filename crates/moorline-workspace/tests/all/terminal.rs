use moorline_backend::ToolOutput;
use moorline_workspace::SessionOptions;
use serde_json::json;

use crate::{DETACH, Scratch, alive, background, call, open, shell, until};

#[tokio::test]
async fn the_shell_keeps_its_state_whatever_a_command_does() {
    let scratch = Scratch::new();
    let session = scratch.session();
    shell(&session, "mkdir 'a b'; cd 'a b'; export A=\"it's\"; b=$'2\\n3'; f() { echo f; }").await;
    let expected = ToolOutput::ok("a b it's 2\n3\nf\n");
    for (command, ends) in [
        ("printf x; printf y >&2", "xy"),
        ("cat", "[no output]"),
        ("echo 'unclosed", "[exit code 2]"),
        ("exec >/dev/null 6>&- 7>&-", "[no output]"),
        ("echo bye; exit 3", "bye\n[exit code 3]"),
        ("set -e; false; echo unreached", "[exit code 1]"),
        ("set -eux", "[no output]"),
        ("printf last; exec true", "last"),
        ("kill -9 $$", "[ended by signal 9]"),
        ("set | wc -l >/dev/null; declare -f; echo end", "end\n"),
        ("head -c 3000000 /dev/zero | tr '\\0' x; echo end", "xend\n"),
    ] {
        let text = shell(&session, command).await.text;
        assert!(text.ends_with(ends) && text.len() < 60_000, "{command}: {text}");
        assert_eq!(shell(&session, r#"echo "${PWD##*/} $A $b"; f"#).await, expected, "{command}");
    }
    let slow = call(&session, "shell", json!({"command": "sleep 600", "timeout_s": 0.05})).await;
    assert!(slow.is_error && slow.text.contains("timed out"));
    assert_eq!(shell(&session, r#"echo "${PWD##*/} $A $b"; f"#).await, expected);
}

#[tokio::test]
async fn background_tasks_start_from_the_shell_and_can_be_read_and_killed() {
    let scratch = Scratch::new();
    let session = scratch.session();
    scratch.write("root/vars", "v=kept");
    shell(&session, ". ./vars").await;
    background(&session, "echo $v; exit 4").await;
    let output = call(&session, "task_output", json!({"task_ids": ["c"], "timeout_s": 60})).await;
    assert_eq!(output.text, "[task c: exit code 4]\nkept\n");

    let restarted = scratch.session();
    let lost = call(&restarted, "task_output", json!({"task_ids": ["c"]})).await;
    assert!(lost.is_error && lost.text.starts_with("task c is not") && lost.text.contains("lost"));

    background(&restarted, &format!("{DETACH} sleep 600 & echo $! >pid")).await;
    let pid = scratch.pid("root/pid").await;
    assert_eq!(restarted.activity().background_tasks, 1);
    assert_eq!(
        call(&restarted, "kill_task", json!({"task_id": "c"})).await.text,
        "[task c: killed]"
    );
    assert!(!alive(&pid) && restarted.activity().is_idle());
}

#[tokio::test]
async fn ending_a_session_stops_its_processes_and_not_its_parents() {
    let scratch = Scratch::new();
    let (handle, parent) = open(scratch.options());
    let fork = handle.fork_session(parent.id(), SessionOptions::new("fork")).unwrap();
    background(&parent, "echo $$ >parent; sleep 600").await;
    background(&fork, "echo $$ >task; sleep 600").await;
    let job = shell(&fork, "sleep 600 & echo $!").await.text;
    let temp = shell(&fork, "printf $TMPDIR").await.text;
    let (task, kept) = (scratch.pid("root/task").await, scratch.pid("root/parent").await);
    assert!(alive(&job) && alive(&task));

    handle.drop_session(fork.id(), fork.id()).await.unwrap();
    assert!(!alive(&job) && !alive(&task) && alive(&kept) && !std::fs::exists(temp).unwrap());
    assert!(shell(&fork, "true").await.text.contains("ended"));

    drop((handle, parent, fork));
    until(|| !alive(&kept)).await;
}

#[tokio::test]
async fn cancelling_or_dropping_a_call_stops_it() {
    for how in ["one", "all", "drop"] {
        let scratch = Scratch::new();
        let session = scratch.session();
        let caller = session.clone();
        let running = tokio::spawn(async move {
            shell(&caller, &format!("{DETACH} sleep 600 & echo $! >pid; wait")).await
        });
        let pid = scratch.pid("root/pid").await;
        assert_eq!(session.activity().calls, 1);
        match how {
            "one" => {
                assert!(!session.cancel_call(&"other".into()) && session.cancel_call(&"c".into()))
            }
            "all" => assert_eq!(session.cancel_calls(), 1),
            _ => running.abort(),
        }
        assert_eq!(
            running.await.ok().map(|output| output.interrupted),
            (how != "drop").then_some(true)
        );
        until(|| !alive(&pid)).await;
        assert!(session.activity().is_idle());
        assert_eq!(shell(&session, "echo on").await.text, "on\n");
    }
}

#[tokio::test]
async fn what_a_job_prints_never_becomes_part_of_the_saved_state() {
    let scratch = Scratch::new();
    let session = scratch.session();
    shell(&session, "v=kept; yes 'touch ran' &").await;
    for _ in 0..20 {
        shell(&session, ":").await;
    }
    shell(&session, "exit").await;
    assert_eq!(shell(&session, "echo $v; ls").await.text, "kept\n");
}

#[tokio::test]
async fn options_end_with_their_command_and_a_job_does_not_die_unannounced() {
    let scratch = Scratch::new();
    let session = scratch.session();
    let options =
        async || shell(&session, "set +o; shopt; trap -p ERR DEBUG; printf %q \"$IFS\"").await;
    let before = options().await;
    shell(
        &session,
        "set -aCfEeuo pipefail; shopt -s nullglob; IFS=:; trap 'exit 9' ERR; trap 'echo x' DEBUG",
    )
    .await;
    assert_eq!(options().await, before);
    assert_eq!(
        shell(&session, "seq 200000 | head -1 && echo fine").await,
        ToolOutput::ok("1\nfine\n")
    );

    for ending in
        [json!({"command": "set -e; false"}), json!({"command": "sleep 600", "timeout_s": 0.05})]
    {
        shell(&session, "sleep 601 &").await;
        let text = call(&session, "shell", ending).await.text;
        assert!(text.contains("with it its jobs: `sleep 601`"), "{text}");
        assert_eq!(shell(&session, "echo on").await.text, "on\n");
    }
}

#[tokio::test]
async fn output_is_as_a_terminal_shows_it_and_the_whole_can_be_read() {
    let scratch = Scratch::new();
    let session = scratch.session();
    let bar = r"bar() { for i in $(seq 3000); do printf '\r\033[32m%d of 3000\033[0m' $i; done; }";
    let command = format!(r"{bar}; bar; printf '\r\033[Kerror: no disk\n'; bar");
    assert_eq!(shell(&session, &command).await.text, "error: no disk\n3000 of 3000");

    background(&session, "seq 200000").await;
    let task = call(&session, "task_output", json!({"task_ids": ["c"], "timeout_s": 60})).await;
    for text in [shell(&session, "seq 200000").await.text, task.text] {
        let (_, rest) = text.split_once("finds the whole output in ").unwrap();
        let path = rest.split_once(']').unwrap().0;
        let middle =
            call(&session, "read", json!({"path": path, "offset": 100_000, "limit": 1})).await;
        assert!(middle.text.starts_with("100000\n"), "{middle:?}");
        assert_eq!(std::fs::read_to_string(path).unwrap().lines().count(), 200_000);
    }
}

#[tokio::test]
async fn a_system_with_no_bash_still_has_a_shell() {
    let scratch = Scratch::new();
    scratch.write("root/sub/f", "");
    let (_, session) = open(scratch.options().environment([("PATH", "/nowhere")]));
    assert_eq!(shell(&session, "set -eu; cd sub; export A=kept").await.text, "[no output]");
    assert_eq!(
        shell(&session, "false; echo $UNSET$A *; exit 3").await.text,
        "kept f\n[exit code 3]"
    );
    assert_eq!(shell(&session, "echo $A *").await.text, "kept f\n");
}
