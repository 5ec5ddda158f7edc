//! The command line.

use std::{ffi::OsString, path::PathBuf, time::Duration};

use clap::{Args, CommandFactory, Parser, Subcommand, ValueEnum};
use moorline::{Handle, Settings};

use crate::{chat::Chat, exit::Exit, output, verbs};

const EXAMPLES: &str = "\
Examples:
  moorline demo                    see three agents, a kill -9 and a landing; needs no key
  moorline \"fix the typo in a.md\"  short for `moorline spawn`
  moorline chat                    have a conversation; `chat -c` takes it up again
  moorline wait last               finish a task that was interrupted

Exit codes: 0 done; 1 failed, cancelled, paused or refused; 2 wrong invocation; 3 timed out, or a bound tripped.";

/// Runs coding agents as tasks that survive kill -9
#[derive(Parser)]
#[command(name = "moorline", version, after_help = EXAMPLES, arg_required_else_help = true)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) verb: Verb,
    /// Print one JSON object instead of text
    #[arg(long, global = true, help_heading = "Output")]
    pub(crate) json: bool,
}

#[derive(Subcommand)]
// Only the verb that is run has its flags built, which is a good part of a short verb's time.
#[command(defer = true)]
pub(crate) enum Verb {
    /// Make a task and drive it
    Spawn(Box<Spawn>),
    /// Have a conversation with an agent
    Chat(Box<Chat>),
    /// Drive a task if nobody does, else wait for whoever does
    Wait(Wait),
    /// Replay and follow a task's journal, without driving it
    Watch {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        time_limit: TimeLimit,
    },
    /// Queue a message as a later turn of a task
    Send {
        #[command(flatten)]
        target: Target,
        /// The message; `-` reads it from standard input
        text: String,
        #[command(flatten)]
        attachments: Attachments,
        /// Deliver it at the running turn's next step
        #[arg(long)]
        steer: bool,
        /// Your own id for it, which makes it safe to send again
        #[arg(long, value_name = "ID", allow_hyphen_values = true)]
        id: Option<String>,
    },
    /// Show the messages sent to a task, and their replies
    Inbox(Target),
    /// List this workspace's tasks, newest first
    List(List),
    /// Show a task's transcript, usage and cost
    Show(Target),
    /// Ask a task and its descendants to stop
    Cancel(Target),
    /// Answer a call that waits for approval
    Approve {
        #[command(flatten)]
        target: Target,
        /// The call's id, as `moorline show` gives it (default: the only one that waits)
        call: Option<String>,
        /// Refuse the call
        #[arg(long)]
        deny: bool,
        /// Tell the model why it is refused
        #[arg(long, value_name = "TEXT", requires = "deny", allow_hyphen_values = true)]
        reason: Option<String>,
        /// Give the same answer whenever this task wants the same command, files or tool again
        #[arg(long)]
        always: bool,
    },
    /// Answer the question that a task's agent has asked
    Answer {
        #[command(flatten)]
        target: Target,
        /// The answer, or `-` to read it from stdin
        #[arg(allow_hyphen_values = true)]
        text: String,
        /// The question's call, as `moorline show` gives it (default: the only one that waits)
        #[arg(long, value_name = "CALL")]
        call: Option<String>,
    },
    /// Show what a task changed, as a patch that `git apply` takes
    Diff(verbs::Diff),
    /// Put back the files and git state that a task changed
    Rewind(verbs::Rewind),
    /// Merge an isolated task's changes into the workspace, or commit them on a branch
    Land(verbs::Land),
    /// Print a stored run as a script that replays it offline
    Export(verbs::Export),
    /// Delete a task that nobody drives, a damaged one too
    Remove {
        #[command(flatten)]
        target: Target,
        /// Also if it has changes that have not landed
        #[arg(long)]
        force: bool,
    },
    /// Delete old settled tasks and the checkpoints that nothing needs
    Gc(verbs::Gc),
    /// Serve this workspace's agent over A2A and MCP
    Serve(Box<verbs::Serve>),
    /// Be an editor's agent, over the Agent Client Protocol on standard input and output
    Acp(Box<verbs::Acp>),
    /// Check that an A2A runtime keeps a session together
    Canary(verbs::Canaries),
    /// Let a project's hooks, MCP servers, language servers and plugins run, as they are now
    Trust {
        /// The project
        #[arg(default_value = ".")]
        dir: PathBuf,
        /// Withdraw the trust instead
        #[arg(long)]
        revoke: bool,
    },
    /// Sign in to a provider
    Login {
        /// The provider
        #[arg(value_enum, default_value = "codex")]
        provider: LoginProvider,
    },
    /// Report which backends, keys, sandbox and store are usable, and which tasks are damaged
    Doctor,
    /// Watch three agents work at once, survive kill -9 and land, with a scripted model, no key and no network
    Demo,
    /// Print the JSON Schema of every object and journal record
    Schema,
    /// Print a shell's completions
    Completions {
        /// The shell
        shell: clap_complete::Shell,
        /// Print this workspace's tasks instead, as that script asks for them
        #[arg(long, hide = true)]
        tasks: bool,
    },
    /// Print the man page, or write one for each verb
    Man {
        /// Write all the pages into this folder
        #[arg(long, value_name = "DIR", value_hint = clap::ValueHint::DirPath)]
        into: Option<PathBuf>,
    },
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum LoginProvider {
    /// A ChatGPT account, for `--provider codex`
    Codex,
}

#[derive(Args)]
pub(crate) struct Target {
    /// The task: KEY/ID, the first four or more digits of the ID, or `last`
    pub(crate) task: Handle,
}

#[derive(Args)]
pub(crate) struct Attachments {
    /// Add this text file or picture; `-` is standard input; may be repeated
    #[arg(long = "attach", value_name = "FILE", value_hint = clap::ValueHint::FilePath)]
    pub(crate) files: Vec<PathBuf>,
}

#[derive(Args)]
pub(crate) struct Streaming {
    /// Print the journal's records, one a line, and last the object that --json would print
    #[arg(long, help_heading = "Output")]
    pub(crate) stream_json: bool,
}

#[derive(Args, Default)]
pub(crate) struct TimeLimit {
    /// Give up after this long, such as 30s, and exit 3; the task is not harmed (default: 24h)
    #[arg(long, value_name = "DURATION", value_parser = Settings::parse_duration)]
    pub(crate) timeout: Option<Duration>,
}

impl TimeLimit {
    pub(crate) fn duration(&self) -> Duration {
        self.timeout.unwrap_or(Duration::from_secs(24 * 3600))
    }
}

#[derive(Args)]
pub(crate) struct Spawn {
    /// What to do; `-` reads it from standard input
    pub(crate) prompt: String,
    #[command(flatten)]
    pub(crate) attachments: Attachments,
    /// The workspace (default: the current folder)
    #[arg(short = 'C', value_name = "DIR", value_hint = clap::ValueHint::DirPath)]
    pub(crate) folder: Option<PathBuf>,
    /// Go on with a settled task's conversation, in its folder and with its settings; with --isolate, in a copy of that
    #[arg(long = "continue", value_name = "TASK")]
    pub(crate) previous: Option<Handle>,
    /// Short for --continue last
    #[arg(short = 'c', conflicts_with = "previous")]
    pub(crate) continues_last: bool,
    /// Do not make it a child of MOORLINE_TASK_ID
    #[arg(long)]
    pub(crate) detached: bool,
    /// Only record the task, for `moorline wait` to run (the default under MOORLINE_TASK_ID)
    #[arg(long, conflicts_with = "drive")]
    pub(crate) resumable: bool,
    /// Drive it even under MOORLINE_TASK_ID
    #[arg(long = "await")]
    pub(crate) drive: bool,
    #[command(flatten)]
    pub(crate) time_limit: TimeLimit,
    #[command(flatten)]
    pub(crate) streaming: Streaming,
    #[command(flatten)]
    pub(crate) settings: Settings,
}

#[derive(Args)]
pub(crate) struct Wait {
    #[command(flatten)]
    pub(crate) target: Target,
    /// Wait for the reply to this message instead
    #[arg(long, value_name = "ID", allow_hyphen_values = true)]
    pub(crate) message: Option<String>,
    /// Go on in this folder; with a shared store, an empty one is filled with the task's files
    #[arg(short = 'C', value_name = "DIR", value_hint = clap::ValueHint::DirPath)]
    pub(crate) folder: Option<PathBuf>,
    /// Move the task to the agent of the table `[agents.NAME]` in your config.toml
    #[arg(long, value_name = "NAME")]
    pub(crate) agent: Option<String>,
    #[command(flatten)]
    pub(crate) time_limit: TimeLimit,
    #[command(flatten)]
    pub(crate) streaming: Streaming,
}

#[derive(Args)]
pub(crate) struct List {
    /// The workspace
    #[arg(short = 'C', value_name = "DIR", value_hint = clap::ValueHint::DirPath, default_value = ".")]
    pub(crate) folder: PathBuf,
    /// Every workspace
    #[arg(long, conflicts_with = "folder")]
    pub(crate) all: bool,
    /// How many tasks to show
    #[arg(long, value_name = "N", default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..=100_000))]
    pub(crate) limit: u32,
    /// Go on from where an earlier page ended
    #[arg(long, value_name = "CURSOR")]
    pub(crate) after: Option<u64>,
}

impl Verb {
    pub(crate) fn streams_json(&self) -> bool {
        match self {
            Self::Spawn(arguments) => arguments.streaming.stream_json,
            Self::Wait(arguments) => arguments.streaming.stream_json,
            _ => false,
        }
    }
}

impl Cli {
    /// Prints help or a usage error itself.
    pub(crate) fn from_words(mut words: Vec<OsString>) -> Result<Self, Exit> {
        let bullet = bulleted_text(&words).map(|at| words.remove(at));
        words.extend(bullet.into_iter().flat_map(|text| ["--".into(), text]));
        if is_short_for_spawn(&words) {
            words.insert(1, "spawn".into());
        }
        let parsed = Self::try_parse_from(&words)
            .map(|cli| Self { json: cli.json || cli.verb.streams_json(), ..cli });
        parsed.map_err(|error| {
            let _ = error.print();
            if !error.use_stderr() {
                return Exit::Done;
            }
            if words.iter().any(|word| word == "--json" || word == "--stream-json") {
                let rendered = error.to_string();
                let cause =
                    rendered.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ");
                output::json(&moorline_protocol::Failure::new("usage", cause));
            }
            Exit::Usage
        })
    }
}

/// Where a prompt or message is that starts like a list, which would be taken for a flag.
fn bulleted_text(words: &[OsString]) -> Option<usize> {
    let is_bullet = |pair: &[OsString]| {
        pair[1].as_encoded_bytes().starts_with(b"- ")
            && !pair[0].as_encoded_bytes().ends_with(b"system-prompt")
    };
    words
        .windows(2)
        .position(is_bullet)
        .filter(|_| !words.contains(&"--".into()))
        .map(|before| before + 1)
}

/// A prompt is anything but one plain word, which is more likely a mistyped verb. Flags may come before it.
fn is_short_for_spawn(words: &[OsString]) -> bool {
    let Some(first) =
        words.iter().skip(1).find(|word| *word != "--json").map(|word| word.to_string_lossy())
    else {
        return false;
    };
    let is_prompt = |text: &str| {
        text == "-"
            || text.is_empty()
            || text.contains(|c: char| c.is_whitespace() || !c.is_ascii())
    };
    if !first.starts_with('-') || first == "-" {
        return is_prompt(&first);
    }
    let command = Cli::command();
    let names_verb = words.iter().skip(1).any(|word| command.find_subcommand(word).is_some());
    !names_verb && words.iter().skip(2).any(|word| is_prompt(&word.to_string_lossy()))
}
