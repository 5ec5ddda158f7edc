//! The slash commands, which Moorline answers itself.

use agent_client_protocol_schema::v1::Error;
use moorline_backend::UserMessage;
use moorline_checkpoint::{CheckpointError, Conflict, DiffOptions, RewindOptions, RewindReport};
use serde_json::{Value, json};

use super::{
    content::{fenced, quoted},
    errors, prompt,
    session::{BetweenPrompts, EditorSession},
};
use crate::{
    output::{self, count, excerpt},
    view::words::describe_agent,
};

const REWIND_FLAGS: &str = "[--dry-run] [--force] [--skip-unsure] [--undo]";
const MAX_DIFF_BYTES: usize = 1 << 20;
const MAX_LINES_LISTED: usize = 200;
const MAX_HEADING_CHARS: usize = 80;

pub(super) fn available() -> Value {
    json!({"sessionUpdate": "available_commands_update", "availableCommands": [
        {"name": "diff", "description": "Show what this session has changed"},
        {
            "name": "rewind",
            "description": "Take back the changes of the latest prompt that made any",
            "input": {"hint": REWIND_FLAGS},
        },
        {"name": "agent", "description": "Go on with another agent", "input": {"hint": "NAME"}},
    ]})
}

pub(super) struct Command {
    name: String,
    arguments: Vec<String>,
    has_pictures: bool,
}

impl Command {
    /// Any other prompt that starts with a slash, such as a path or an agent CLI's own command, goes to the agent.
    pub(super) fn parse(message: &UserMessage) -> Option<Self> {
        let mut words = message.text.split_whitespace().map(str::to_owned);
        let name = words.next().filter(|name| ["/diff", "/rewind", "/agent"].contains(&&**name))?;
        Some(Self { name, arguments: words.collect(), has_pictures: !message.images.is_empty() })
    }

    pub(super) async fn run(
        self,
        session: &EditorSession,
        between: &mut BetweenPrompts,
    ) -> Result<(), Error> {
        let answer = match (&*self.name, &self.arguments[..]) {
            _ if self.has_pictures => {
                return Err(errors::invalid_params("a command takes no picture"));
            }
            ("/diff", []) => diff(session).await.map_err(errors::of)?,
            ("/diff", _) => return Err(usage("/diff")),
            ("/agent", [name]) => {
                session.conversation.use_agent(name).await.map_err(errors::of)?;
                let agent = session.conversation.agent().await.map_err(errors::of)?;
                format!("The session goes on with `{name}`: {}.", describe_agent(&agent))
            }
            ("/agent", _) => return Err(usage("/agent NAME")),
            (_, flags) => rewind(session, between, flags).await?,
        };
        session.tell(&answer).await;
        Ok(())
    }
}

fn usage(form: &str) -> Error {
    errors::invalid_params(format!("the command is `{form}`"))
}

async fn diff(session: &EditorSession) -> Result<String, moorline::Error> {
    let (mut paragraphs, mut room) = (Vec::new(), MAX_DIFF_BYTES);
    for (task, report) in session.conversation.diff(DiffOptions::new()).await? {
        let prompt = session.engine().task(task).await?.prompt;
        paragraphs.push(format!("**{}**", excerpt(&prompt, MAX_HEADING_CHARS)));
        let (mut patch, mut left_out) = (String::new(), 0);
        for file in &report.files {
            let text = match file.binary {
                true => format!("Binary file {} {}\n", output::path(&file.path), file.kind).into(),
                false => String::from_utf8_lossy(&file.patch),
            };
            match room.checked_sub(text.len()) {
                Some(left) => (room, patch) = (left, patch + &text),
                None => left_out += 1,
            }
        }
        paragraphs.extend((!patch.is_empty()).then(|| fenced("diff", &patch)));
        let mut notices = [report.gaps, report.notes].concat();
        if left_out > 0 {
            let files = count(left_out, "file");
            notices.push(format!("{files} did not fit here; `moorline diff {task}` has all"));
        }
        if !report.unsure.is_empty() {
            let files = count(report.unsure.len(), "file");
            notices.push(format!(
                "left out {files} that may be someone else's; see `moorline diff {task} --unsure`"
            ));
        }
        paragraphs.extend(notices.iter().map(|notice| quoted(notice)));
    }
    Ok(if paragraphs.is_empty() { "No files changed.".into() } else { paragraphs.join("\n\n") })
}

async fn rewind(
    session: &EditorSession,
    between: &mut BetweenPrompts,
    flags: &[String],
) -> Result<String, Error> {
    let known = ["--dry-run", "--force", "--skip-unsure", "--undo"];
    if flags.iter().any(|flag| !known.contains(&&**flag)) {
        return Err(usage(&format!("/rewind {REWIND_FLAGS}")));
    }
    let [dry_run, force, skip_unsure, undo] = known.map(|flag| flags.iter().any(|it| it == flag));
    if !dry_run {
        prompt::close_unfinished(session, between).await?;
    }
    let options = RewindOptions::new().dry_run(dry_run).force(force).skip_unsure(skip_unsure);
    let rewound = match undo {
        true => session.conversation.undo_rewind(options).await,
        false => session.conversation.rewind(options).await,
    };
    let (task, report) = match rewound {
        Ok(Some(rewound)) => rewound,
        Ok(None) if undo => return Ok("There is no rewind to undo.".into()),
        Ok(None) => return Ok("There is nothing to take back.".into()),
        Err(moorline::Error::Checkpoint(CheckpointError::Conflicts(conflicts))) => {
            return Ok(describe_conflicts(&conflicts));
        }
        Err(error) => return Err(errors::of(error)),
    };
    let prompt = session.engine().task(task).await.map_err(errors::of)?.prompt;
    let prompt = excerpt(&prompt, MAX_HEADING_CHARS);
    let mut paragraphs = vec![match (dry_run, undo) {
        (true, _) => format!("A dry run for **{prompt}**; nothing was touched."),
        (_, true) => format!("The changes of **{prompt}** are back."),
        _ if report.incomplete => {
            format!("Some changes of **{prompt}** cannot be taken back, and stay.")
        }
        _ => format!("Took back the changes of **{prompt}**. `/rewind --undo` reverses this."),
    }];
    paragraphs.extend(listed(lines_of(&report)));
    paragraphs.extend(report.notes.iter().map(|note| quoted(note)));
    Ok(paragraphs.join("\n\n"))
}

fn lines_of(RewindReport { paths, git, forced, skipped, .. }: &RewindReport) -> Vec<String> {
    let paths = paths.iter().map(|it| format!("{} {}", it.kind, output::path(&it.path)));
    paths
        .chain(git.iter().map(|item| format!("moved git {item}")))
        .chain(forced.iter().map(|conflict| format!("forced {conflict}")))
        .chain(
            skipped.iter().map(|it| format!("skipped {} ({})", output::path(&it.path), it.reason)),
        )
        .collect()
}

fn describe_conflicts(conflicts: &[Conflict]) -> String {
    let list = listed(conflicts.iter().map(ToString::to_string).collect()).unwrap_or_default();
    let skip = match conflicts.iter().any(Conflict::is_unsure) {
        true => ", and `--skip-unsure` leaves alone those that may be someone else's",
        false => "",
    };
    format!(
        "Nothing was touched, because these have been changed since, or by someone else:\n\n{list}\n\n\
         `--force` overwrites them{skip}."
    )
}

fn listed(mut lines: Vec<String>) -> Option<String> {
    if lines.len() > MAX_LINES_LISTED {
        let more = lines.split_off(MAX_LINES_LISTED).len();
        lines.push(format!("and {more} more"));
    }
    (!lines.is_empty()).then(|| fenced("", &lines.join("\n")))
}
