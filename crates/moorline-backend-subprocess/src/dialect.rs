//! How to add support for another agent program.
//!
//! A [`Dialect`] says how to start the program. Its [`Protocol`] translates, with no I/O of its own: lines of JSON come
//! in, and lines to send and [`Report`]s go out. The driver does the rest: the order of events, unique call ids, the
//! approval policy, resuming, checking structured output, timeouts and stopping.
//!
//! ```
//! use moorline_backend::{BackendError, Features, TurnResult, UserMessage};
//! use moorline_backend_subprocess::dialect::{Dialect, Launch, Outbox, Program, Protocol, Report};
//! use serde_json::{Value, json};
//!
//! /// An agent that reads `{"ask": TEXT}` and prints `{"answer": TEXT}`.
//! struct Oracle;
//!
//! impl Dialect for Oracle {
//!     fn name(&self) -> &str { "oracle" }
//!     fn features(&self) -> Features { Features::default() }
//!     fn program(&self) -> Program { Program::new(&["oracle"], "install it with `cargo install oracle`") }
//!     fn launch(&self, launch: &mut Launch<'_>) -> Result<Box<dyn Protocol>, BackendError> {
//!         launch.args(["--json"]);
//!         Ok(Box::new(Oracle))
//!     }
//! }
//!
//! impl Protocol for Oracle {
//!     fn open(&mut self, out: &mut Outbox) {
//!         out.report(Report::Ready { transcript: None, model: None });
//!     }
//!     fn prompt(&mut self, message: &UserMessage, out: &mut Outbox) {
//!         out.send(json!({"ask": message.text}));
//!     }
//!     fn receive(&mut self, line: &Value, out: &mut Outbox) {
//!         if let Some(answer) = line["answer"].as_str() {
//!             out.report(Report::Done(TurnResult::answer(answer)));
//!         }
//!     }
//! }
//! ```

use std::{collections::VecDeque, ops::RangeInclusive, path::PathBuf, time::SystemTime};

use moorline_backend::{
    Approval, BackendError, CallId, Features, ToolCall, ToolOutput, TurnResult, Usage, UserMessage,
};
use serde_json::Value;

use crate::tool_server::ConnectionId;
pub use crate::{
    launch::Launch,
    policy::{Effect, Verdict},
    resume::Resume,
    tool_server::ToolServer,
    trouble::failure,
};

/// One kind of agent program: what it can do, and how to start it. The [module](self) has an example.
///
/// One value serves all sessions of a backend. Its methods other than [`launch`](Self::launch) are asked often, and
/// must always give the same answer.
pub trait Dialect: Send + Sync + 'static {
    /// A short name, for messages and to tell this agent's resume tokens from others'.
    fn name(&self) -> &str;

    /// What the agent can be asked. Resuming, output schemas and environment variables come with the driver.
    /// Declare [`Guard`](moorline_backend::Feature::Guard) if the agent is made to ask [permission](Report::Permission)
    /// for its calls, and [`AddedTools`](moorline_backend::Feature::AddedTools) if it is given the
    /// [tool server](Launch::tool_server).
    fn features(&self) -> Features;

    /// Whether each call that may change files is reported, from its start to its end. Otherwise all that changes during
    /// a turn counts as the agent's work.
    fn reports_every_call(&self) -> bool {
        false
    }

    /// The tool whose arguments are the structured answer, if the agent has one. A turn that was cut off after such a
    /// call had been accepted ends with that answer.
    fn answer_tool(&self) -> Option<&str> {
        None
    }

    /// Whether the agent asks the user with a tool of its own, whose calls have the action
    /// [`Ask`](moorline_backend::Action::Ask) and ask [permission](Report::Permission). Otherwise the
    /// [tool server](Launch::tool_server) has one for it.
    fn has_question_tool(&self) -> bool {
        false
    }

    /// How to find and install the program.
    fn program(&self) -> Program;

    /// Turns a spec into arguments, variables and files, and returns the protocol for that process.
    ///
    /// It is called before each process is started, on a thread that may block. That may be more than once for a
    /// session, as when a transcript is missing, or never, if a pool has kept an agent. What it makes through `launch`
    /// is cleaned up afterwards.
    ///
    /// # Errors
    /// [`BackendError::Invalid`] if the agent cannot do what the spec asks, or the error of a method of [`Launch`]. No
    /// process is then started.
    fn launch(&self, launch: &mut Launch<'_>) -> Result<Box<dyn Protocol>, BackendError>;
}

/// How to find and install an agent's program.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Program {
    pub(crate) command: &'static [&'static str],
    pub(crate) install: &'static str,
    pub(crate) oldest: Option<[u32; 3]>,
    pub(crate) variables: &'static [&'static str],
    pub(crate) switches: &'static [(&'static str, &'static [&'static str])],
    pub(crate) hosts: &'static [&'static str],
    pub(crate) url_variable: Option<&'static str>,
}

impl Program {
    /// The default command, and advice that follows a semicolon in messages.
    pub fn new(command: &'static [&'static str], install: &'static str) -> Self {
        Self {
            command,
            install,
            oldest: None,
            variables: &[],
            switches: &[],
            hosts: &[],
            url_variable: None,
        }
    }

    /// The oldest version that the dialect is meant for, as `--version` prints it.
    pub fn oldest(self, version: [u32; 3]) -> Self {
        Self { oldest: Some(version), ..self }
    }

    /// Adds the vendor's variables to the allow-list. A trailing `*` matches any ending.
    pub fn variables(self, variables: &'static [&'static str]) -> Self {
        Self { variables, ..self }
    }

    /// Adds each of these switches to the allow-list, and its variables wherever the switch is set.
    pub fn switches(self, switches: &'static [(&'static str, &'static [&'static str])]) -> Self {
        Self { switches, ..self }
    }

    /// The vendor's hosts for models and sign-in, and the variable that names another endpoint. A closed network lets
    /// the agent reach these.
    pub fn provider(self, hosts: &'static [&'static str], url_variable: &'static str) -> Self {
        Self { hosts, url_variable: Some(url_variable), ..self }
    }
}

/// Translates between the driver and one process. The [module](self) has an example.
///
/// The driver calls [`open`](Self::open) once and [`prompt`](Self::prompt) for each turn, and passes every line of
/// output to [`receive`](Self::receive). No method may block or do I/O: each puts lines to send and [`Report`]s in the
/// [`Outbox`]. The lines are sent only once the events that the reports lead to have been read. The protocol is dropped
/// with its process, at any point. The [module](self) has an example.
pub trait Protocol: Send {
    /// Called once, when the process has started. Begin any handshake here.
    fn open(&mut self, _out: &mut Outbox) {}

    /// Opens a turn. The first call comes right after [`open`](Self::open), so hold the message through any handshake.
    fn prompt(&mut self, message: &UserMessage, out: &mut Outbox);

    /// The agent printed a JSON object. One that leads to no report becomes an `Other` event.
    fn receive(&mut self, line: &Value, out: &mut Outbox);

    /// Answers a [`Report::Permission`], with that report's ticket. A person may take any time over it, and it is never
    /// called if the turn ends first.
    fn answer(&mut self, _ticket: &Value, _approval: &Approval, _out: &mut Outbox) {}

    /// Changes a permission's ticket so that, if the call is allowed, this command runs instead. False if it cannot.
    fn rewrite(&mut self, _ticket: &mut Value, _command: &str) -> bool {
        false
    }

    /// Whether it gives [`Report::Ran`] when the spec's guard [follows up](moorline_backend::Guard::follows_up).
    /// Otherwise the guard hears of a call when it has finished, and what it says goes to the user.
    fn reports_runs(&self) -> bool {
        false
    }

    /// Answers a [`Report::Ran`] with text for the model, which may be empty.
    fn follow_up(&mut self, _ticket: &Value, _text: &str, _out: &mut Outbox) {}

    /// Offers a message to the running turn while a call is open. [`Report::Steered`] says that the agent took it.
    fn steer(&mut self, _message: &UserMessage, _out: &mut Outbox) {}

    /// Asks the agent to end its turn. If this sends nothing, the driver goes straight to SIGTERM.
    fn interrupt(&mut self, _out: &mut Outbox) {}

    /// Asked after a turn that went well: whether the agent can be [kept](crate::AgentPool) for a later
    /// [`prompt`](Self::prompt).
    fn reuse(&self) -> Reuse {
        Reuse::Never
    }

    /// No more turns will come. The agent's input is closed next.
    fn close(&mut self, _out: &mut Outbox) {}

    /// The process ended during a turn; there is no `code` after a signal. Unless this reports
    /// [`Done`](Report::Done) or [`TranscriptMissing`](Report::TranscriptMissing), it counts as a crash.
    fn exited(&mut self, _code: Option<i32>, _stderr: &str, _out: &mut Outbox) {}
}

/// Whose turns an agent that has ended one can take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reuse {
    /// Nobody's.
    Never,
    /// Those of the same session id.
    SameSession,
    /// Also those of another, in the same transcript. The dialect must then make a fork of it end where
    /// [`Resume::has_grown`] says.
    AnySession,
}

/// What a [`Protocol`] has understood. Call ids are the agent's own.
#[derive(Debug)]
#[non_exhaustive]
pub enum Report {
    /// The agent is up. Repeats are ignored.
    Ready {
        /// What [`Resume::transcript`] will be in a later session. With `None`, the conversation is rebuilt each time.
        transcript: Option<String>,
        /// The model, where known.
        model: Option<String>,
    },
    /// The transcript to resume is not there. The driver starts the program again without it.
    TranscriptMissing,
    /// A piece of text. If no [`Text`](Self::Text) follows, the pieces are joined.
    Delta(String),
    /// A whole block of text.
    Text(String),
    /// Reasoning, whole or in pieces.
    Reasoning(String),
    /// Tokens spent since the last such report.
    Spent(Usage),
    /// The model asked for a call, whose [action](ToolCall::action) may have absolute paths. A repeat replaces it for the guards, until it has asked or started.
    Call(ToolCall, Effect),
    /// The agent asks whether a call may run, and waits for [`Protocol::answer`].
    Permission {
        /// The call.
        call: CallId,
        /// Whatever the answer needs, such as the request's id.
        ticket: Value,
    },
    /// A call is running. Permission implies this, and so does a result that is not a denial.
    Started(CallId),
    /// A call is over.
    Finished(CallId, ToolOutput),
    /// The agent took the oldest message offered by [`Protocol::steer`].
    Steered,
    /// A request failed and will be made again.
    Retry {
        /// The wait before it, or 0 if not known.
        delay_ms: u64,
        /// What went wrong.
        reason: String,
    },
    /// The agent shortened its conversation.
    Compacted,
    /// The turn is over. An empty text stands for the last reply, and zero usage for all that was [`Spent`](Self::Spent).
    /// If that reply is empty too, and there is no structured answer, the turn fails.
    Done(TurnResult),
    /// The outcome depends on the exit status, so the agent has only the exit timeout left.
    Exiting,
    /// The session cannot go on.
    Broken(BackendError),
    /// When what the next reports of this line tell of happened. Without this it was shortly before the line was read.
    At(RangeInclusive<SystemTime>),
    /// An open call changes only this absolute path.
    Edits(CallId, PathBuf),
    /// An open call, or a job with an id of its own, runs on while the agent does other things.
    InBackground(CallId),
    /// That has ended.
    BackgroundOver(CallId),
    /// The agent's own guards want a person to approve this open call, for this reason.
    Doubt(CallId, String),
    /// A call has run, and the agent waits for [`Protocol::follow_up`] before its model hears of that.
    Ran {
        /// The call, which may have been reported as finished.
        call: CallId,
        /// What came of it, as far as is known.
        output: ToolOutput,
        /// Whatever the answer needs.
        ticket: Value,
    },
    /// An open call belongs to the batch with this number, of which none begins while one waits for its answer.
    InBatch(CallId, u64),
    /// The agent has stopped and is prompted again within the turn, so what it said last is not the answer.
    Reprompted,
    /// A usage limit has been reached, and ends at this time.
    LimitedUntil(SystemTime),
}

impl Report {
    pub(crate) fn now() -> Self {
        let now = SystemTime::now();
        Self::At(now..=now)
    }
}

/// Collects what a [`Protocol`] sends and reports.
#[derive(Debug, Default)]
pub struct Outbox {
    pub(crate) input: Vec<u8>,
    pub(crate) input_ends: bool,
    pub(crate) hook_answers: Vec<(u64, Value)>,
    pub(crate) tool_replies: Vec<(ConnectionId, Value)>,
    pub(crate) reports: VecDeque<Report>,
}

impl Outbox {
    /// Sends one line of JSON.
    pub fn send(&mut self, line: Value) {
        self.input.extend(line.to_string().bytes().chain([b'\n']));
    }

    /// Sends plain text and closes the agent's input.
    pub fn send_last(&mut self, text: &str) {
        self.input.extend(text.bytes());
        self.input_ends = true;
    }

    /// Lets the [hook](crate::hook) with this ticket print `output` and end.
    pub(crate) fn answer_hook(&mut self, ticket: &Value, output: Value) {
        self.hook_answers.extend(ticket.as_u64().map(|ticket| (ticket, output)));
    }

    /// Reports to the driver.
    pub fn report(&mut self, report: Report) {
        self.reports.push_back(report);
    }
}
