use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use crate::client::*;

struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn command(script: &str) -> (Command, tempfile::NamedTempFile) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, script).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_moorline-fake-provider"));
    command.arg("--script").arg(file.path());
    (command, file)
}

#[test]
fn it_prints_its_url_and_its_gates_work_over_http() {
    let (mut command, _file) = command(r#"{"default": {"text": "held", "gate": "my gate"}}"#);
    let mut server = Running(command.stdout(Stdio::piped()).spawn().unwrap());
    let url = BufReader::new(server.0.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let address = url.strip_prefix("http://").unwrap().parse().unwrap();

    let socket = begin_chat(address);
    assert_eq!(send(address, "POST /__fake/gates/my%20gate/open", "", "").json()["open"], true);
    assert!(Answer::read(socket).body.contains("held"));
    assert_eq!(send(address, "POST /__fake/gates/my%20gate/close", "", "").json()["open"], false);
    let listed = send(address, "GET /__fake/requests", "", "").json();
    assert_eq!(listed["requests"][0]["user_text"], "hi");
}

#[test]
fn a_bad_script_exits_2() {
    let (mut command, _file) = command("{\n\"reply\": []}");
    let output = command.output().unwrap();
    assert_eq!((output.status.code(), output.stdout.len()), (Some(2), 0));
    assert!(String::from_utf8_lossy(&output.stderr).contains("unknown field `reply`"));
}

#[test]
fn a_mismatch_is_printed() {
    let (mut command, _file) = command(r#"{"replies": [{"expect": {"user": "ho"}}]}"#);
    let mut server =
        Running(command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap());
    let url = BufReader::new(server.0.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let address = url.strip_prefix("http://").unwrap().parse().unwrap();
    assert_eq!(Answer::read(begin_chat(address)).status, 400);
    let mut lines = BufReader::new(server.0.stderr.take().unwrap()).lines();
    assert_eq!(lines.nth(2).unwrap().unwrap(), r#"  expected: "ho""#);
}
