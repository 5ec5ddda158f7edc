use std::{
    os::unix::process::ExitStatusExt,
    path::Path,
    process::Stdio,
    time::{Duration, Instant},
};

use moorline_process::{Child, RunOptions};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWriteExt, BufReader};

use crate::bash;

/// Prints the ids of itself, a plain child, a `setsid` one and a double-forked one deaf to SIGTERM.
const TREE: &str = r#"
    echo "pid $$"
    sleep 600 & echo "pid $!"
    setsid sh -c 'echo "pid $$"; exec sleep 600' &
    (setsid sh -c 'trap "" TERM HUP; echo "pid $$"; exec sleep 600' &)
    read -r _"#;

/// The portable code reaches only the process group, so there the children stay in it.
fn within_reach(script: &str) -> String {
    match cfg!(any(not(target_os = "linux"), moorline_portable)) {
        true => script.replace("setsid ", ""),
        false => script.into(),
    }
}

async fn read_pids(output: impl AsyncRead + Unpin) -> Vec<u32> {
    let mut lines = BufReader::new(output).lines();
    let mut pids = Vec::new();
    while pids.len() < 4 {
        let line = lines.next_line().await.unwrap().unwrap();
        pids.extend(line.rsplit_once("pid ").map(|(_, pid)| pid.parse::<u32>().unwrap()));
    }
    assert!(pids.iter().all(alive));
    pids
}

async fn tree() -> (Child, Vec<u32>) {
    let mut child = bash(&within_reach(TREE)).spawn().unwrap();
    let pids = read_pids(child.take_stdout().unwrap()).await;
    assert_eq!(pids[0], child.id());
    (child, pids)
}

fn alive(pid: &u32) -> bool {
    Path::new(&format!("/proc/{pid}")).exists()
}

async fn all_end(pids: &[u32]) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while pids.iter().any(alive) {
        assert!(Instant::now() < deadline, "still running: {pids:?}");
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

#[tokio::test]
async fn kill_returns_once_the_tree_is_gone() {
    let (mut child, pids) = tree().await;
    assert_eq!(child.kill().await.unwrap().signal(), Some(9));
    assert!(!pids.iter().any(alive));
}

#[tokio::test]
async fn drop_kills_the_tree_though_a_killer_remains() {
    let (child, pids) = tree().await;
    let _killer = child.killer();
    drop(child);
    all_end(&pids).await;
}

#[tokio::test]
async fn descendants_end_with_the_program() {
    let (mut child, pids) = tree().await;
    child.take_stdin().unwrap().write_all(b"\n").await.unwrap();
    assert!(child.wait().await.unwrap().success());
    assert!(!pids.iter().any(alive));
}

#[tokio::test]
async fn shutdown_asks_first_then_kills() {
    for (trap, grace, code) in [("exit 7", 60_000, Some(7)), ("", 10, None)] {
        let script = format!("trap '{trap}' TERM; echo; while :; do read -rt 0.05 _; done");
        let mut child = bash(&script).spawn().unwrap();
        BufReader::new(child.take_stdout().unwrap()).lines().next_line().await.unwrap();
        assert_eq!(child.shutdown(Duration::from_millis(grace)).await.unwrap().code(), code);
    }
}

#[tokio::test]
async fn a_timeout_kills() {
    let options = RunOptions::new().timeout(Duration::from_millis(50));
    let output = bash(&within_reach("setsid sleep 600 & sleep 600")).run(options).await.unwrap();
    assert!(output.timed_out);
    assert_eq!(output.status.signal(), Some(9));
}

#[tokio::test]
async fn a_child_outlives_the_thread_that_spawned_it() {
    let runtime = tokio::runtime::Handle::current();
    let spawn = move || {
        let _inside = runtime.enter();
        bash("read -r code; exit $code").spawn().unwrap()
    };
    let mut child = std::thread::spawn(spawn).join().unwrap();
    child.take_stdin().unwrap().write_all(b"5\n").await.unwrap();
    assert_eq!(child.wait().await.unwrap().code(), Some(5));
}

#[tokio::test]
async fn no_lock_is_inherited() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let held = file.reopen().unwrap();
    held.lock().unwrap();
    let _child = bash("sleep 600").spawn().unwrap();
    drop(held);
    // Blocks for as long as the child or its supervisor holds the old descriptor.
    let locked = tokio::task::spawn_blocking(move || file.as_file().lock());
    tokio::time::timeout(Duration::from_secs(30), locked).await.unwrap().unwrap().unwrap();
}

/// Runs itself again as the owner, which it then kills.
#[tokio::test]
async fn the_tree_ends_with_its_owner() {
    if std::env::var_os("BE_THE_OWNER").is_some() {
        let mut child = bash(&format!("{}; sleep 600", within_reach(TREE))).spawn().unwrap();
        let mut lines = BufReader::new(child.take_stdout().unwrap()).lines();
        while let Some(line) = lines.next_line().await.unwrap() {
            println!("{line}");
        }
        return;
    }
    for (signal, group) in [("KILL", ""), ("KILL", "-"), ("TERM", ""), ("TERM", "-")] {
        let mut owner = tokio::process::Command::new(std::env::current_exe().unwrap())
            .args(["--exact", "lifetime::the_tree_ends_with_its_owner", "--nocapture"])
            .env("BE_THE_OWNER", "1")
            .process_group(0)
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        let pids = read_pids(owner.stdout.as_mut().unwrap()).await;
        let kill = format!("kill -{signal} -- {group}{}", owner.id().unwrap());
        assert!(bash(&kill).run(RunOptions::new()).await.unwrap().status.success());
        assert!(owner.wait().await.unwrap().signal().is_some());
        all_end(&pids).await;
    }
}

#[tokio::test]
async fn a_lifetime_log_can_be_moved() {
    let logs = [(); 2].map(|()| tempfile::NamedTempFile::new().unwrap());
    let mut child = bash("sleep 600").log_lifetime(logs[0].path()).spawn().unwrap();
    child.end_lifetime_log();
    child.move_lifetime_log(logs[1].path()).await.unwrap();
    // Whoever reads the new log from here on must learn that something runs.
    assert_eq!(std::fs::read(&logs[1]).unwrap()[0], b'S');
    assert!(logs[1].as_file().try_lock().is_err());
    child.kill().await.unwrap();
    assert!(child.move_lifetime_log(logs[0].path()).await.is_err());
    let kinds = logs.map(|log| Vec::from_iter(std::fs::read(log).unwrap().into_iter().step_by(9)));
    assert_eq!(kinds, [&b"SG"[..], b"SKG"]);
}
