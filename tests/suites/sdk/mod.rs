//! The official Python clients, with strict response validation on, against the fake provider.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use moorline_e2e::{binary, peers};

const PACKAGES: [&str; 2] = ["openai==3.76.1", "anthropic==2.25.0"];

struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[test]
fn the_official_clients_accept_every_kind_of_reply() {
    let python = peers::pip("sdk", &PACKAGES);
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("suites/sdk");
    let mut command = Command::new(binary("moorline-fake-provider"));
    command.env_clear().args(["--api-key", "dummy", "--script"]).arg(folder.join("script.json"));
    let mut server = Server(command.stdout(Stdio::piped()).spawn().unwrap());
    let url = BufReader::new(server.0.stdout.take().unwrap()).lines().next().unwrap().unwrap();

    let home = tempfile::tempdir().unwrap();
    let report = peers::run(
        Command::new(python)
            .env_clear()
            .env("HOME", home.path())
            .arg(folder.join("clients.py"))
            .arg(url),
    );
    println!("{report}");
    assert_eq!(report.lines().last(), Some("18 of 18"));
}
