//! Three real child `moorline`s work on a scratch project at once. One is killed and resumed, two conflict, and all of
//! their work lands. Only the model is scripted.

use std::{fmt::Display, fs, path::PathBuf};

use moorline::Environment;
use moorline_fake_provider::{FakeProvider, Reply, Script, ToolCall, When, Wire};
use moorline_process::{Child, Command};
use moorline_protocol::Demo;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};

use super::VerbResult;
use crate::{
    exit::{Exit, Failure},
    interrupt,
    output::{self, FAINT, GOOD, STRONG, styled},
};

const PROMPTS: [&str; 3] = [
    "make check.sh pass, and note the fix in CHANGELOG",
    "add product.sh, and note it in CHANGELOG",
    "write a README",
];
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
    let fixing = vec![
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
    let one_command =
        |command, answer| vec![Reply::tool_calls([shell(command)]), Reply::text(answer)];
    let held = |mut steps: Vec<Reply>| {
        steps[1] = steps[1].clone().gated(GATE);
        steps
    };
    let plays = [
        (PROMPTS[0], fixing),
        (
            PROMPTS[1],
            held(one_command(
                "echo 'echo $(($1 * $2))' > product.sh; echo '- product.sh is new' >> CHANGELOG",
                "I added product.sh.",
            )),
        ),
        (
            PROMPTS[2],
            held(one_command("echo 'Small sums, in sh.' > README", "I wrote the README.")),
        ),
        (
            "These files conflict",
            one_command(
                "grep -v '^[<=>]' CHANGELOG > both && mv both CHANGELOG",
                "I kept both lines.",
            ),
        ),
    ];
    let mut script = Script::new();
    for (prompt, replies) in plays {
        for (step, reply) in (1..).zip(replies) {
            script = script.rule(When::new().user_contains(prompt).step(step), reply);
        }
    }
    script
}

struct DemoRun {
    scratch: TempDir,
    program: PathBuf,
    path: String,
    quiet: bool,
}

pub(super) async fn run(environment: &Environment, json: bool) -> VerbResult {
    let interrupted = interrupt::listen()?;
    let demo = DemoRun {
        scratch: tempfile::Builder::new().prefix("moorline-demo-").tempdir().map_err(failed)?,
        program: std::env::current_exe().map_err(failed)?,
        path: environment.get("PATH").unwrap_or("/usr/bin:/bin".into()),
        quiet: json,
    };
    let report = tokio::select! {
        report = demo.play() => report?,
        exit = interrupted => return Ok(exit),
    };
    if json {
        output::json(&report);
    }
    Ok(Exit::Done)
}

fn failed(cause: impl Display) -> Failure {
    Failure::refused(format_args!("the demo went wrong: {cause}"))
}

fn expect(holds: bool, otherwise: &str) -> Result<(), Failure> {
    if holds { Ok(()) } else { Err(failed(otherwise)) }
}

impl DemoRun {
    async fn play(&self) -> Result<Demo, Failure> {
        fs::create_dir(self.project()).map_err(failed)?;
        for (name, content) in PROJECT {
            fs::write(self.project().join(name), content).map_err(failed)?;
        }
        let fake = FakeProvider::start(script()).map_err(failed)?;
        self.say("The model in this demo is scripted and runs in this process. The command, its tools and the kill are real.");

        self.heading("A scratch project has a failing check");
        expect(!self.check().await?, "the check passed before the fix")?;

        let mut agents = Vec::new();
        let tasks = self.work(&fake, &mut agents).await;
        for agent in &mut agents {
            agent.kill().await.map_err(failed)?;
        }
        let tasks = tasks?;
        let (calls, starts) = self.count_calls(&tasks[0]).await?;
        expect(calls == starts, "a step ran twice")?;
        self.say(styled(
            GOOD,
            format_args!("Its journal has {calls} calls and {starts} starts: none ran twice."),
        ));

        self.heading(
            "What it changed in its own folder, through its edit tool and through the shell",
        );
        let (_, patch) = self.show("moorline", &["diff", &tasks[0]]).await?;
        expect(patch.contains("+- total.sh adds"), "the diff lacks the shell's change")?;
        expect(self.is_as_it_was(), "an agent has changed the project")?;

        self.land(&tasks).await?;

        self.heading("And each landing can be taken back");
        for task in tasks.iter().rev() {
            expect(self.show("moorline", &["land", task, "--undo"]).await?.0, "an undo failed")?;
        }
        expect(self.is_as_it_was(), "a file was not put back")?;
        self.say(styled(GOOD, "Every file is byte for byte as it was."));
        Ok(Demo::new(tasks[0].parse().map_err(failed)?, calls, starts))
    }

    /// Returns the tasks, once all have succeeded.
    async fn work(
        &self,
        fake: &FakeProvider,
        agents: &mut Vec<Child>,
    ) -> Result<Vec<String>, Failure> {
        self.heading("Three agents start at once, each in a private copy of it");
        let base_url = fake.base_url(Wire::Chat);
        // Not the usual `strict`, which not every Linux has. With no sandbox at all, a check runs only if it is `off`.
        let sandbox =
            if moorline_process::SandboxPolicy::new().check().is_ok() { "auto" } else { "off" };
        for prompt in PROMPTS {
            let flags =
                ["--isolate", "--sandbox", sandbox, "--base-url", &base_url, "--model", "scripted"];
            agents.push(self.start("moorline", &[&[prompt][..], &flags].concat())?);
        }
        let [first, second, third] = &mut agents[..] else {
            return Err(failed("an agent is missing"));
        };
        tokio::select! {
            biased;
            () = fake.gate(GATE).reached(PROMPTS.len()).into_future() => {}
            _ = first.wait() => return Err(failed(self.relay(first).await?)),
            _ = second.wait() => return Err(failed(self.relay(second).await?)),
            _ = third.wait() => return Err(failed(self.relay(third).await?)),
        }

        self.heading(format_args!(
            "Mid-turn, with its edits made, the first (process {}) gets SIGKILL",
            first.id()
        ));
        first.kill().await.map_err(failed)?;
        let mut outputs = vec![self.relay(first).await?];
        self.heading("The other two finish");
        fake.gate(GATE).open();
        for agent in [second, third] {
            outputs.push(self.relay(agent).await?);
            expect(agent.wait().await.map_err(failed)?.success(), "an agent failed")?;
        }
        let task_in = |output: &String| {
            Some(output.lines().find_map(|line| line.strip_prefix("task "))?.to_owned())
        };
        let tasks: Vec<_> = outputs
            .iter()
            .map(task_in)
            .collect::<Option<_>>()
            .ok_or_else(|| failed("no task was stored"))?;
        self.show("moorline", &["list"]).await?;

        self.heading("Another process picks the first up from its journal");
        expect(self.show("moorline", &["wait", &tasks[0]]).await?.0, "the task did not succeed")?;
        Ok(tasks)
    }

    async fn land(&self, tasks: &[String]) -> Result<(), Failure> {
        let land = async |task: &str, more: &[&str]| {
            self.show("moorline", &[&["land", task, "--check", "sh check.sh"], more].concat())
                .await
                .map(|ran| ran.0)
        };
        self.heading("The first lands, since the check passes on the merged files");
        expect(land(&tasks[0], &[]).await?, "the first did not land")?;
        self.heading("The second wrote at the same place in CHANGELOG, so its agent resolves that");
        expect(!land(&tasks[1], &[]).await?, "the second landed in spite of a conflict")?;
        expect(land(&tasks[1], &["--resolve"]).await?, "the second did not land")?;
        self.heading("The third lands, and the project has the work of all three");
        expect(land(&tasks[2], &[]).await?, "the third did not land")?;
        expect(self.check().await?, "the check still fails")?;
        let (_, all) = self.show("cat", &["CHANGELOG", "README"]).await?;
        let whole = "Changes\n- total.sh adds\n- product.sh is new\nSmall sums, in sh.\n";
        expect(all == whole, "some work is missing, or there twice")
    }

    fn is_as_it_was(&self) -> bool {
        let is_there = |&(name, content): &(&str, &str)| {
            fs::read_to_string(self.project().join(name)).is_ok_and(|now| now == content)
        };
        PROJECT.iter().all(is_there)
            && fs::read_dir(self.project()).is_ok_and(|all| all.count() == PROJECT.len())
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
        let quoted = shlex::try_join(arguments.iter().copied()).map_err(failed)?;
        self.say(styled(FAINT, format_args!("$ {program} {quoted}")));
        self.command(program, arguments).spawn().map_err(failed)
    }

    /// Shows a child's output until it ends, and returns it.
    async fn relay(&self, child: &mut Child) -> Result<String, Failure> {
        let mut all = String::new();
        if let Some(stdout) = child.take_stdout() {
            let mut lines = BufReader::new(stdout).lines();
            while let Some(line) = lines.next_line().await.map_err(failed)? {
                self.say(format_args!("  {line}"));
                all.extend([&line, "\n"]);
            }
        }
        Ok(all)
    }

    async fn show(&self, program: &str, arguments: &[&str]) -> Result<(bool, String), Failure> {
        let mut child = self.start(program, arguments)?;
        let output = self.relay(&mut child).await?;
        Ok((child.wait().await.map_err(failed)?.success(), output))
    }

    async fn count_calls(&self, task: &str) -> Result<(usize, usize), Failure> {
        let watch = self.command("moorline", &["watch", task, "--json"]);
        let journal =
            watch.run(moorline_process::RunOptions::new()).await.map_err(failed)?.stdout.text();
        let records: Vec<Value> =
            journal.lines().map(serde_json::from_str).collect::<Result<_, _>>().map_err(failed)?;
        let count = |kind: &str| records.iter().filter(|record| record["type"] == kind).count();
        Ok((count("tool_use"), count("tool_started")))
    }
}
