use std::os::unix::process::ExitStatusExt;

use moorline_process::{Capture, Command, Error, RunOptions};

use crate::bash;

#[tokio::test]
async fn status_and_both_streams_are_the_programs() {
    let output = bash("cat; echo e >&2; exit 3").run(RunOptions::new().stdin("in")).await.unwrap();
    assert_eq!(output.status.code(), Some(3));
    assert_eq!((output.stdout.text(), output.stderr.text()), ("in".into(), "e\n".into()));
    let output = bash("kill -USR1 0").run(RunOptions::new()).await.unwrap();
    assert_eq!(output.status.signal(), Some(libc::SIGUSR1));
}

#[tokio::test]
async fn a_flood_is_drained_and_unread_input_is_fine() {
    let options = RunOptions::new().output_limit(8).stdin(vec![b'x'; 1 << 20]);
    let flood = bash("printf head; head -c 5000000 /dev/zero; printf tail");
    assert_eq!(
        flood.run(options).await.unwrap().stdout.text(),
        "head\n[5000000 bytes omitted]\ntail"
    );
}

#[test]
fn a_capture_is_the_same_however_it_is_fed() {
    for size in 1..=10 {
        let mut capture = Capture::new(5);
        b"0123456789".chunks(size).for_each(|chunk| capture.push(chunk));
        assert_eq!((capture.bytes(), capture.omitted()), (b"01789".to_vec(), 5));
    }
}

#[tokio::test]
async fn stderr_of_a_long_lived_child_is_a_bounded_tail() {
    let mut child = bash("head -c 1000000 /dev/zero >&2; printf last >&2").spawn().unwrap();
    child.wait().await.unwrap();
    assert!(child.stderr_tail().ends_with("last") && child.stderr_tail().len() < 17_000);
}

#[tokio::test]
async fn the_environment_is_only_what_was_given() {
    let output = Command::new("/usr/bin/env").env("A", "b").run(RunOptions::new()).await.unwrap();
    assert_eq!(output.stdout.text(), "A=b\n");
}

#[tokio::test]
async fn a_missing_program_or_folder_is_named() {
    let error = Command::new("/no/such/program").spawn().unwrap_err();
    assert!(error.to_string().starts_with("cannot start `/no/such/program`: No such"), "{error}");
    assert!(matches!(bash(":").current_dir("/no/such").spawn(), Err(Error::Folder(_))));
}

#[test]
fn concealing_is_refused_among_threads() {
    let among_threads = std::thread::spawn(|| moorline_process::conceal_variables(["PATH"]));
    assert!(matches!(among_threads.join().unwrap(), Err(Error::Conceal(_))));
}
