//! Pinned copies of the real agent CLIs, against the fake provider.

mod attribution;
pub(crate) mod cases;
mod codex;
mod command;
mod confinement;
mod endings;
mod engines;
mod export;
mod gateway;
pub(crate) mod guards;
mod host_tools;
mod isolation;
mod keeping;
mod library;
mod more_acp;
mod questions;
mod rig;
mod table;
mod terminal;
mod traces;
mod unattended;

use std::{ffi::OsString, process::Command, sync::LazyLock};

use moorline_e2e::{peers, scene::Scene};
use moorline_fake_provider::{Reply, Script, ToolCall, Usage, When};
use serde_json::{Value, json};

static PATH: LazyLock<OsString> = LazyLock::new(peers::path_with_agents);

const ACP_PINS: [&str; 2] = ["opencode-ai@1.19.5", "@agentclientprotocol/claude-agent-acp@0.101.0"];

static WITH_ACP_AGENTS: LazyLock<String> = LazyLock::new(|| with_agents("acp-agents", &ACP_PINS));

/// Installs agents that need a newer Node, and returns the start of a command for one of them.
fn with_agents(name: &str, pins: &[&str]) -> String {
    let (folder, node) = peers::npm_on_node_22(name, pins);
    // opencode would otherwise install its plugin package from the network.
    let offline = "npm_config_offline=true npm_config_registry=http://127.0.0.1:1";
    format!("env {offline} 'PATH={}/.bin:{}:/usr/bin:/bin'", folder.display(), node.display())
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Agent {
    Claude,
    Codex,
    Gemini,
    /// Gemini CLI again, as any ACP agent.
    Acp,
    /// Moorline's own loop, for the cases that every backend must pass.
    Http,
    Opencode,
    ClaudeAcp,
}

impl Agent {
    fn name(self) -> &'static str {
        ["claude", "codex", "gemini", "acp", "http", "acp", "acp"][self as usize]
    }

    fn command(self) -> String {
        match self {
            Self::Acp => "gemini --acp".into(),
            Self::Opencode => format!("{} opencode acp", *WITH_ACP_AGENTS),
            Self::ClaudeAcp => format!("{} claude-agent-acp", *WITH_ACP_AGENTS),
            _ => self.name().into(),
        }
    }

    fn is_acp(self) -> bool {
        self.name() == "acp"
    }

    fn model(self) -> &'static str {
        [
            "claude-sonnet-4-5",
            "gpt-5.5",
            "gemini-2.5-flash",
            "gemini-2.5-flash",
            "m",
            "anthropic/claude-sonnet-4-5",
            "default",
        ][self as usize]
    }

    pub(crate) fn shell(self, command: &str) -> Reply {
        Reply::tool_calls([self.shell_call(command)])
    }

    fn shell_call(self, command: &str) -> ToolCall {
        match self {
            Self::Claude | Self::ClaudeAcp => ToolCall::new("Bash", json!({"command": command})),
            Self::Opencode => {
                ToolCall::new("bash", json!({"command": command, "description": "run"}))
            }
            Self::Codex => {
                ToolCall::new("exec_command", json!({"cmd": command, "yield_time_ms": 30_000}))
            }
            Self::Http => ToolCall::new("shell", json!({"command": command})),
            _ => ToolCall::new("run_shell_command", json!({"command": command})),
        }
    }

    /// Writes `hello.txt` with the agent's own tool for files.
    pub(crate) fn write(self, scene: &Scene) -> Reply {
        let file = json!({"file_path": scene.workspace().join("hello.txt"), "content": "hello\n"});
        let patch = "*** Begin Patch\n*** Add File: hello.txt\n+hello\n*** End Patch\n";
        match self {
            Self::Claude | Self::ClaudeAcp => Reply::tool_call("Write", file),
            Self::Opencode => Reply::tool_call(
                "write",
                json!({"filePath": file["file_path"], "content": "hello\n"}),
            ),
            Self::Codex => Reply::tool_calls([ToolCall::custom("apply_patch", patch)]),
            Self::Http => Reply::tool_calls([crate::cli::write("hello.txt", "hello\n")]),
            _ => Reply::tool_call("write_file", file),
        }
    }

    /// Reads a file with the agent's own tool for that.
    fn read(self, scene: &Scene, name: &str) -> Reply {
        let file = json!({"file_path": scene.workspace().join(name)});
        match self {
            Self::Claude | Self::ClaudeAcp => Reply::tool_call("Read", file),
            Self::Opencode => Reply::tool_call("read", json!({"filePath": file["file_path"]})),
            Self::Codex => self.shell(&format!("cat {name}")),
            Self::Http => Reply::tool_call("read", json!({"path": name})),
            _ => Reply::tool_call("read_file", file),
        }
    }

    /// Calls a tool of the host, by the name that this agent gives its model.
    pub(crate) fn call_added(self, name: &str, arguments: Value) -> Reply {
        let prefix = match self {
            Self::Codex => {
                return Reply::tool_calls([
                    ToolCall::new(name, arguments).in_namespace("mcp__hosttools")
                ]);
            }
            Self::Claude | Self::ClaudeAcp => "mcp__hosttools__",
            Self::Gemini | Self::Acp => "mcp_hosttools_",
            Self::Opencode => "hosttools_",
            Self::Http => "",
        };
        Reply::tool_call(format!("{prefix}{name}"), arguments)
    }

    /// Asks the user, with the options `red` and `blue`.
    pub(crate) fn ask(self, question: &str) -> Reply {
        let options = ["red", "blue"].map(|label| json!({"label": label, "description": label}));
        let mut own = json!({"question": question, "header": "Colour", "options": options});
        match self {
            Self::Claude => {
                own["multiSelect"] = false.into();
                Reply::tool_call("AskUserQuestion", json!({"questions": [own]}))
            }
            Self::Codex => {
                own["id"] = "colour".into();
                Reply::tool_call("request_user_input", json!({"questions": [own]}))
            }
            _ => self.call_added(
                if self == Self::Http { "ask_user" } else { "do_ask_user" },
                json!({"question": question, "options": ["red", "blue"]}),
            ),
        }
    }

    /// `moorline spawn --json` on this agent, whose home folder has had no set-up.
    fn spawn(self, scene: &Scene, prompt: &str, flags: &[&str]) -> Command {
        self.chosen_for(scene.moorline(&["spawn", prompt, "--json"]), scene, flags)
    }

    pub(crate) fn chosen_for(self, mut command: Command, scene: &Scene, flags: &[&str]) -> Command {
        command.args(["--backend", self.name()]);
        command.args(["--base-url", &scene.fake.url(), "--model", self.model()]).args(flags);
        if self.is_acp() && !flags.contains(&"--agent-command") {
            command.args(["--agent-command", &self.command()]);
        }
        command
    }

    #[track_caller]
    fn run(self, scene: &Scene, prompt: &str, flags: &[&str], code: i32) -> Value {
        scene.finish(&mut self.spawn(scene, prompt, flags)).object(code)
    }
}

/// opencode and claude-agent-acp ask for a title at a moment of their own choosing.
const TITLE_PROMPTS: [&str; 2] = ["title generator", "naming a coding session"];

pub(crate) fn scene(replies: impl IntoIterator<Item = Reply>) -> Scene {
    let with_title = |script: Script, words| {
        script.rule(
            When::new().system_contains(words),
            Reply::text("Title").with_usage(Usage::new(0, 0)),
        )
    };
    let script = TITLE_PROMPTS.into_iter().fold(Script::new(), with_title);
    let mut scene = Scene::new(replies.into_iter().fold(script, Script::reply));
    scene.set_env("PATH", &*PATH);
    scene
}

/// Runs each named function of `module` as a test of each agent in the list.
macro_rules! on_each {
    ($agents:tt: $($module:ident::$case:ident),* $(,)?) => {$(on_each!(@case $agents $module $case);)*};
    (@case [$($name:ident $agent:ident),*] $module:ident $case:ident) => {
        mod $case {
            $(#[test] fn $name() { super::$module::$case(super::Agent::$agent) })*
        }
    };
}

on_each! {
    [claude Claude, codex Codex, gemini Gemini, acp Acp, http Http, opencode Opencode, claude_acp ClaudeAcp]:
    cases::effects_are_denied,
    guards::calls_have_the_same_action_and_outcome,
    guards::a_rule_on_reading_binds_or_is_refused,
    confinement::a_closed_network_leaves_the_provider,
    confinement::a_confined_conversation_goes_on,
    isolation::an_isolated_conversation_commits_lands_and_forks,
}

on_each! {
    [claude Claude, codex Codex, gemini Gemini, acp Acp, http Http]:
    guards::an_ask_rule_parks_and_an_allow_rule_spares_the_prompt,
    guards::claude_codes_hooks_run_once,
    guards::a_rewritten_command_is_what_is_approved_and_run,
    guards::a_stop_hook_makes_the_agent_go_on,
    guards::always_answers_the_same_call_again,
    guards::the_tool_budget_binds_before_the_call,
    traces::a_resumed_run_has_a_span_for_each_request_and_call,
}

on_each! {
    [claude Claude, codex Codex, gemini Gemini, acp Acp]:
    cases::text_goes_both_ways_whole,
    cases::a_file_is_written,
    confinement::an_unconfined_agent_is_reported_and_gets_the_variables_named,
    confinement::a_confined_reader_only_reads,
    cases::a_narrow_capability_holds,
    cases::a_person_approves_and_denies,
    cases::turns_share_a_conversation,
    cases::a_refused_request_fails_the_task,
    cases::trouble_pauses_the_task,
    cases::prose_is_not_structured_output,
    cases::cancel_leaves_no_survivor,
    cases::kill_9_is_resumed,
    attribution::a_persons_work_between_calls_stays,
    attribution::a_persons_work_just_before_a_call_stays,
    attribution::a_persons_work_during_an_approval_stays,
    attribution::a_persons_work_while_a_replys_second_call_is_parked_stays,
    attribution::a_persons_work_after_a_kill_stays,
    library::conforms,
}

on_each! {
    [claude Claude, codex Codex, gemini Gemini, opencode Opencode, claude_acp ClaudeAcp]:
    keeping::one_agent_takes_a_tasks_turns,
}

on_each! {
    [claude Claude, codex Codex, gemini Gemini, acp Acp, opencode Opencode, claude_acp ClaudeAcp]:
    guards::a_model_is_held_to_an_approved_call,
    guards::an_approval_holds_only_for_the_folder_that_was_shown,
    guards::a_path_rule_follows_a_commands_folder_in_a_later_task_too,
    guards::a_rule_binds_a_call_that_reaches_outside_the_folder,
    keeping::a_server_keeps_the_agent_and_a_fork_ends_where_its_task_did,
}

on_each! {
    [claude Claude, codex Codex, gemini Gemini]:
    gateway::a_vendors_own_variables_go_through_the_gateway,
}

on_each! {
    [acp Acp, opencode Opencode, claude_acp ClaudeAcp]:
    guards::a_denial_among_the_calls_of_one_reply,
}

on_each! {
    [claude Claude, codex Codex, http Http]:
    library::a_refused_picture_is_not_sent_again,
}

on_each! {
    [claude Claude, codex Codex, gemini Gemini, acp Acp, http Http, opencode Opencode, claude_acp ClaudeAcp]:
    export::a_run_replays_elsewhere,
}

on_each! {
    [claude Claude, codex Codex, gemini Gemini, http Http]:
    export::a_changed_tool_result_fails_the_replay,
    export::a_host_tool_is_replayed,
    export::a_conversation_is_replayed_whole,
}

on_each! {
    [claude Claude, codex Codex, http Http]:
    engines::four_tickets_end_the_same,
    engines::four_tickets_survive_kills,
}

on_each! {
    [claude Claude, codex Codex, gemini Gemini]:
    unattended::a_quota_hands_over_and_the_check_and_the_budget_bind,
}

on_each! {
    [claude Claude, codex Codex, gemini Gemini, acp Acp, http Http, opencode Opencode, claude_acp ClaudeAcp]:
    terminal::calls_look_the_same,
}

on_each! {
    [claude Claude, codex Codex, gemini Gemini, acp Acp, http Http]:
    terminal::a_failed_edit_is_in_plain_sight,
    terminal::a_chat_is_approved_stopped_rewound_and_taken_up,
    terminal::a_background_job_lasts_from_prompt_to_prompt,
}
