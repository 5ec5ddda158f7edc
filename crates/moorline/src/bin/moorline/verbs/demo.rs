//! A real child `moorline` mends a scratch project, is killed mid-turn and is resumed, and its work is rewound.
//! Only the model is scripted.

use std::{fmt::Display, fs, path::PathBuf};

use moorline::Environment;
use moorline_fake_provider::{FakeProvider, Reply, Script, ToolCall, When, Wire};
use moorline_process::{Child, Command};
use moorline_protocol::Demo;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};

use super::Outcome;
use crate::{
    exit::{Exit, Failure},
    interrupt,
    output::{self, FAINT, GOOD, STRONG, styled},
};

const PROMPT: &str = "make check.sh pass, and note the fix in CHANGELOG";
const GATE: &str = "mid-turn";
const PROJECT: [(&str, &str); 3] = [
    ("total.sh", "# Prints the sum of two numbers.\necho $(($1 - $2))\n"),
    (
        "check.sh",
        "total=$(sh total.sh 2 3)\n[ \"$total\" = 5 ] && echo 'ok: 2 + 3 = 5' && exit\necho \"FAILED: 2 + 3 gave $total\"\nexit 1\n",
    ),
    ("CHANGELOG", "Changes\n"),
];

fn script() -> Script {
    let shell = |command| ToolCall::new("shell", json!({"command": command}));
    let fix = json!({"operations": [{"op": "replace", "path": "total.sh", "old": "$1 - $2", "new": "$1 + $2"}]});
    let steps = [
        Reply::tool_calls([
            shell("sh check.sh"),
            ToolCall::new("read", json!({"path": "total.sh"})),
        ]),
        // Appending is the kind of effect that shows if it runs twice.
        Reply::tool_calls([
            ToolCall::new("files", fix),
            shell("echo '- total.sh adds' >> CHANGELOG"),
        ]),
        Reply::tool_calls([shell("sh check.sh")]).gated(GATE),
        Reply::chunks([
            "total.sh subtracted instead of adding. ",
            "I fixed it, and the check passes.",
        ]),
    ];
    (1..)
        .zip(steps)
        .fold(Script::new(), |script, (step, reply)| script.rule(When::new().step(step), reply))
}

struct Stage {
    scratch: TempDir,
    program: PathBuf,
    path: String,
    quiet: bool,
}

pub(super) async fn run(environment: &Environment, json: bool) -> Outcome {
    let interrupted = interrupt::listen()?;
    let stage = Stage {
        scratch: tempfile::Builder::new().prefix("moorline-demo-").tempdir().map_err(broke)?,
        program: std::env::current_exe().map_err(broke)?,
        path: environment.get("PATH").unwrap_or("/usr/bin:/bin".into()),
        quiet: json,
    };
    let report = tokio::select! {
        report = stage.play() => report?,
        exit = interrupted => return Ok(exit),
    };
    if json {
        output::json(&report);
    }
    Ok(Exit::Done)
}

fn broke(cause: impl Display) -> Failure {
    Failure::refused(format_args!("the demo went wrong: {cause}"))
}

fn expect(holds: bool, otherwise: &str) -> Result<(), Failure> {
    if holds { Ok(()) } else { Err(broke(otherwise)) }
}

impl Stage {
    async fn play(&self) -> Result<Demo, Failure> {
        fs::create_dir(self.project()).map_err(broke)?;
        for (name, content) in PROJECT {
            fs::write(self.project().join(name), content).map_err(broke)?;
        }
        let fake = FakeProvider::start(script()).map_err(broke)?;
        self.say("The model in this demo is scripted and runs in this process. The command, its tools and the kill are real.");

        self.heading("A scratch project has a failing check");
        expect(!self.check().await?, "the check passed before the fix")?;

        self.heading("An agent starts on it");
        let base_url = fake.base_url(Wire::Chat);
        let mut agent =
            self.start("moorline", &[PROMPT, "--base-url", &base_url, "--model", "scripted"])?;
        tokio::select! {
            biased;
            ended = self.relay(&mut agent) => return Err(broke(format_args!("the agent ended early: {}", ended?))),
            () = fake.gate(GATE).reached(1).into_future() => {}
        }

        self.heading(format_args!(
            "Mid-turn, with the edits made, process {} gets SIGKILL",
            agent.id()
        ));
        agent.kill().await.map_err(broke)?;
        self.relay(&mut agent).await?;
        fake.gate(GATE).open();
        let listing = self.show("moorline", &["list"]).await?.1;
        let task = listing.split_whitespace().next().ok_or_else(|| broke("no task was stored"))?;

        self.heading("Another process picks it up from the journal");
        expect(self.show("moorline", &["wait", task]).await?.0, "the task did not succeed")?;

        self.heading("The check passes, and no step ran twice");
        expect(self.check().await?, "the check still fails")?;
        let notes = self.show("cat", &["CHANGELOG"]).await?.1.matches("total.sh adds").count();
        let (calls, starts) = self.count_calls(task).await?;
        expect(notes == 1 && calls == starts, "a step ran twice")?;
        self.say(styled(GOOD, format_args!("The journal has {calls} calls and {starts} starts, and CHANGELOG has its line once.")));

        self.heading("What it changed, through its edit tool and through the shell");
        let (_, patch) = self.show("moorline", &["diff", task]).await?;
        expect(patch.contains("+- total.sh adds"), "the diff lacks the shell's change")?;

        self.heading("And a rewind takes it all back");
        expect(self.show("moorline", &["rewind", task]).await?.0, "the rewind failed")?;
        let is_back = |&(name, content): &(&str, &str)| {
            fs::read_to_string(self.project().join(name)).is_ok_and(|now| now == content)
        };
        expect(PROJECT.iter().all(is_back), "a file was not put back")?;
        self.say(styled(GOOD, "Every file is byte for byte as it was."));
        Ok(Demo::new(task.parse().map_err(broke)?, calls, starts))
    }

    fn project(&self) -> PathBuf {
        self.scratch.path().join("project")
    }

    fn say(&self, line: impl Display) {
        if !self.quiet {
            output::line(line);
        }
    }

    fn heading(&self, title: impl Display) {
        self.say(format_args!("\n{}", styled(STRONG, title)));
    }

    async fn check(&self) -> Result<bool, Failure> {
        Ok(self.show("sh", &["check.sh"]).await?.0)
    }

    /// With nothing of the user's: no keys, configuration or data.
    fn command(&self, program: &str, arguments: &[&str]) -> Command {
        let program = if program == "moorline" { self.program.clone() } else { program.into() };
        Command::new("sh")
            .args(["-c", "exec \"$@\" 2>&1", "sh"])
            .arg(program)
            .args(arguments)
            .current_dir(self.project())
            .env("PATH", &self.path)
            .env("HOME", self.scratch.path().join("home"))
    }

    fn start(&self, program: &str, arguments: &[&str]) -> Result<Child, Failure> {
        let quoted = shlex::try_join(arguments.iter().copied()).map_err(broke)?;
        self.say(styled(FAINT, format_args!("$ {program} {quoted}")));
        self.command(program, arguments).spawn().map_err(broke)
    }

    /// Shows a child's output until it ends, and returns it.
    async fn relay(&self, child: &mut Child) -> Result<String, Failure> {
        let mut all = String::new();
        if let Some(stdout) = child.take_stdout() {
            let mut lines = BufReader::new(stdout).lines();
            while let Some(line) = lines.next_line().await.map_err(broke)? {
                self.say(format_args!("  {line}"));
                all.extend([&line, "\n"]);
            }
        }
        Ok(all)
    }

    async fn show(&self, program: &str, arguments: &[&str]) -> Result<(bool, String), Failure> {
        let mut child = self.start(program, arguments)?;
        let output = self.relay(&mut child).await?;
        Ok((child.wait().await.map_err(broke)?.success(), output))
    }

    async fn count_calls(&self, task: &str) -> Result<(usize, usize), Failure> {
        let watch = self.command("moorline", &["watch", task, "--json"]);
        let journal =
            watch.run(moorline_process::RunOptions::new()).await.map_err(broke)?.stdout.text();
        let records: Vec<Value> =
            journal.lines().map(serde_json::from_str).collect::<Result<_, _>>().map_err(broke)?;
        let count = |kind: &str| records.iter().filter(|record| record["type"] == kind).count();
        Ok((count("tool_use"), count("tool_started")))
    }
}
