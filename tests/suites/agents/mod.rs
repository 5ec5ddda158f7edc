//! Pinned copies of the real agent CLIs, against the fake provider.

mod cases;
mod command;
mod library;

use std::{ffi::OsString, path::PathBuf, process::Command, sync::LazyLock};

use moorline_e2e::{peers, scene::Scene};
use moorline_fake_provider::{Reply, Script, ToolCall};
use serde_json::{Value, json};

const PINS: [&str; 3] =
    ["@anthropic-ai/claude-code@2.1.358", "@openai/codex@0.177.3", "@google/gemini-cli@0.72.0"];

/// The pinned programs, then Node, then the system's tools.
static PATH: LazyLock<OsString> = LazyLock::new(|| {
    let node = peers::run(Command::new("node").args(["-p", "path.dirname(process.execPath)"]));
    let folders =
        [peers::npm("agents", &PINS), node.trim().into(), "/usr/bin".into(), "/bin".into()];
    std::env::join_paths::<_, PathBuf>(folders).unwrap()
});

#[derive(Clone, Copy, Debug, PartialEq)]
enum Agent {
    Claude,
    Codex,
    Gemini,
    /// Gemini CLI again, as any ACP agent.
    Acp,
}

impl Agent {
    fn name(self) -> &'static str {
        ["claude", "codex", "gemini", "acp"][self as usize]
    }

    fn command(self) -> &'static str {
        if self == Self::Acp { "gemini --acp" } else { self.name() }
    }

    fn model(self) -> &'static str {
        ["claude-sonnet-4-5", "gpt-5.5", "gemini-2.5-flash", "gemini-2.5-flash"][self as usize]
    }

    fn shell(self, command: &str) -> Reply {
        match self {
            Self::Claude => Reply::tool_call("Bash", json!({"command": command})),
            Self::Codex => {
                Reply::tool_call("exec_command", json!({"cmd": command, "yield_time_ms": 30_000}))
            }
            _ => Reply::tool_call("run_shell_command", json!({"command": command})),
        }
    }

    /// Writes `hello.txt` with the agent's own tool for files.
    fn write(self, scene: &Scene) -> Reply {
        let file = json!({"file_path": scene.workspace().join("hello.txt"), "content": "hello\n"});
        let patch = "*** Begin Patch\n*** Add File: hello.txt\n+hello\n*** End Patch\n";
        match self {
            Self::Claude => Reply::tool_call("Write", file),
            Self::Codex => Reply::tool_calls([ToolCall::custom("apply_patch", patch)]),
            _ => Reply::tool_call("write_file", file),
        }
    }

    /// `moorline spawn --json` on this agent, whose home folder has had no set-up.
    fn spawn(self, scene: &Scene, prompt: &str, flags: &[&str]) -> Command {
        let mut command = scene.moorline(&["spawn", prompt, "--json", "--backend", self.name()]);
        command.args(["--base-url", &scene.fake.url(), "--model", self.model()]).args(flags);
        if self == Self::Acp && !flags.contains(&"--agent-command") {
            command.args(["--agent-command", self.command()]);
        }
        command
    }

    #[track_caller]
    fn run(self, scene: &Scene, prompt: &str, flags: &[&str], code: i32) -> Value {
        scene.finish(&mut self.spawn(scene, prompt, flags)).object(code)
    }
}

fn scene(replies: impl IntoIterator<Item = Reply>) -> Scene {
    let mut scene = Scene::new(replies.into_iter().fold(Script::new(), Script::reply));
    scene.set_env("PATH", &*PATH);
    scene
}

/// Runs each named function of `module` as a test of each agent.
macro_rules! on_every_agent {
    ($($module:ident::$case:ident),* $(,)?) => {$(
        mod $case {
            use super::{Agent, $module::$case as case};
            #[test] fn claude() { case(Agent::Claude) }
            #[test] fn codex() { case(Agent::Codex) }
            #[test] fn gemini() { case(Agent::Gemini) }
            #[test] fn acp() { case(Agent::Acp) }
        }
    )*};
}

on_every_agent! {
    cases::text_goes_both_ways_whole,
    cases::a_file_is_written,
    cases::effects_are_denied,
    cases::a_narrow_capability_holds,
    cases::a_person_approves_and_denies,
    cases::turns_share_a_conversation,
    cases::a_refused_request_fails_the_task,
    cases::trouble_pauses_the_task,
    cases::prose_is_not_structured_output,
    cases::cancel_leaves_no_survivor,
    cases::kill_9_is_resumed,
    library::conforms,
}
