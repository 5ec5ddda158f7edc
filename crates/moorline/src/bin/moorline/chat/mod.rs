//! `moorline chat`: a conversation in a plain, scrolling terminal.

pub(crate) mod above_prompt;
mod commands;
mod keyboard;
mod piped;
mod turn;

use std::{collections::VecDeque, path::PathBuf, sync::Arc, time::Instant};

use clap::Args;
use moorline::{Conversation, Handle, Moorline, Settings};
use moorline_store::ListQuery;
use parking_lot::Mutex;

use self::{
    commands::Command,
    keyboard::{Keyboard, MAX_HISTORY, Typed},
};
use crate::{
    exit::{Exit, Failure},
    interrupt::{INTERRUPTED, Signals},
    next,
    output::{self, FAINT, count, safe, styled},
    view::{progress::Progress, transcript::Transcript, words::describe_agent},
};

/// How many of a conversation's prompts are shown again when it is taken up.
const PROMPTS_RECALLED: usize = 3;
/// A longer prompt was not typed, and would be in the way of those that were.
const MAX_HISTORY_LINE_BYTES: usize = 4096;

#[derive(Args)]
pub(crate) struct Chat {
    /// The first prompt
    prompt: Option<String>,
    /// The workspace
    #[arg(short = 'C', value_name = "DIR", value_hint = clap::ValueHint::DirPath, default_value = ".")]
    folder: PathBuf,
    /// Take up this workspace's latest conversation, or if it has none its last task
    #[arg(short = 'c', conflicts_with = "previous")]
    continues_latest: bool,
    /// Take up the conversation of this task
    #[arg(long = "continue", value_name = "TASK")]
    previous: Option<Handle>,
    #[command(flatten)]
    settings: Settings,
}

struct ChatLoop {
    moorline: Moorline,
    conversation: Conversation,
    keyboard: Keyboard,
    signals: Signals,
    progress: Option<Arc<Mutex<Progress>>>,
    /// What has been said and waits for a turn of its own.
    next_prompts: VecDeque<String>,
    /// The exit code that the latest prompt would have given.
    last_exit: Exit,
}

enum UserInput {
    /// A line for the agent, and when its first key was pressed.
    Words(String, Instant),
    Command(Command),
    Stop,
    Leave(Exit),
}

pub(crate) async fn run(moorline: Moorline, arguments: Chat) -> Result<Exit, Failure> {
    let conversation = open(&moorline, &arguments).await?;
    let agent = conversation.agent().await?;
    agent.require_provider()?;
    output::note(styled(
        FAINT,
        format_args!("{}\n/help lists the commands, and Ctrl-D leaves", describe_agent(&agent)),
    ));
    recall(&moorline, &conversation).await?;
    let mut chat = ChatLoop {
        signals: Signals::catch()?,
        keyboard: Keyboard::start(history(&moorline, &conversation).await?).await?,
        moorline: moorline.clone(),
        conversation: conversation.clone(),
        progress: None,
        next_prompts: arguments.prompt.into_iter().collect(),
        last_exit: Exit::Done,
    };
    let exit = chat.converse().await;
    drop(chat);
    let jobs = conversation.jobs();
    conversation.close().await;
    if !jobs.is_empty() {
        output::notice(&format!("stopped what ran in the background: {}", jobs.join(", ")));
    }
    say_goodbye(&moorline, &conversation).await?;
    exit
}

async fn open(moorline: &Moorline, arguments: &Chat) -> Result<Conversation, Failure> {
    let Chat { folder, settings, .. } = arguments;
    let previous = match &arguments.previous {
        Some(handle) => moorline.find_task(handle, folder).await?,
        None if arguments.continues_latest => {
            match moorline.conversations(Some(folder), 1).await?.first() {
                Some(conversation) => conversation.latest,
                None => moorline.find_task(&Handle::LAST, folder).await?,
            }
        }
        None => return Ok(moorline.converse(folder, settings.clone()).await?),
    };
    Ok(moorline.converse_after(previous, settings.clone()).await?)
}

async fn recall(moorline: &Moorline, conversation: &Conversation) -> Result<(), Failure> {
    let tasks = conversation.tasks().await?;
    let (earlier, latest) = tasks.split_at(tasks.len().saturating_sub(PROMPTS_RECALLED));
    if !earlier.is_empty() {
        output::note(styled(FAINT, format_args!("… {}", count(earlier.len(), "earlier prompt"))));
    }
    for &task in latest {
        Transcript::recall(moorline.engine(), &moorline.engine().inspect(task).await?).await?;
    }
    Ok(())
}

/// The workspace's latest prompts, the oldest first. They are stored anyway, so the history needs no file, and a task
/// that is removed leaves nothing in it.
async fn history(moorline: &Moorline, conversation: &Conversation) -> Result<Vec<String>, Failure> {
    let (engine, workspace) =
        (moorline.engine(), moorline.workspace_key(conversation.workspace())?);
    let mut lines = Vec::new();
    for id in engine
        .store()
        .list(workspace, ListQuery::newest(MAX_HISTORY))
        .await?
        .tasks
        .into_iter()
        .rev()
    {
        // One that cannot be read has no prompt to offer.
        let typed =
            engine.task(id).await.ok().filter(|task| task.parent.is_none() && task.flow.is_none());
        lines.extend(
            typed
                .filter(|task| task.prompt.len() <= MAX_HISTORY_LINE_BYTES)
                .map(|task| safe(&task.prompt).into()),
        );
    }
    Ok(lines)
}

async fn say_goodbye(moorline: &Moorline, conversation: &Conversation) -> Result<(), Failure> {
    let Some(latest) = conversation.latest().await? else { return Ok(()) };
    let short = next::short(latest);
    if conversation.unfinished().await?.is_some() {
        output::note("the latest prompt is not finished; nothing of it is lost");
    } else if moorline.engine().task(latest).await?.private_folder.is_some() {
        output::note(format_args!(
            "`moorline land {short}` brings its changes here from its own folder"
        ));
    }
    output::note(styled(
        FAINT,
        format_args!("`moorline chat --continue {short}` takes this up again"),
    ));
    Ok(())
}

impl ChatLoop {
    async fn converse(&mut self) -> Result<Exit, Failure> {
        let mut step = self.go_on().await;
        loop {
            match step {
                Ok(Some(exit)) => return Ok(exit),
                // The lines of a script after one that failed would be said to no purpose.
                Ok(None) if !self.keyboard.is_live() && self.last_exit != Exit::Done => {
                    return Ok(self.last_exit);
                }
                Err(failure) if !self.keyboard.is_live() => return Err(failure),
                Ok(None) => {}
                Err(failure) => {
                    failure.report(false);
                }
            }
            let input = match self.next_prompts.pop_front() {
                Some(prompt) => UserInput::Words(prompt, Instant::now()),
                None => self.listen(true).await,
            };
            step = self.between_turns(input).await;
        }
    }

    async fn between_turns(&mut self, input: UserInput) -> Result<Option<Exit>, Failure> {
        if let UserInput::Leave(exit) = input {
            return Ok(Some(exit));
        }
        match (input, self.conversation.unfinished().await?) {
            (UserInput::Words(line, _), Some(task)) => self.steer(task, line).await?,
            (UserInput::Words(line, _), None) if !line.trim().is_empty() => {
                self.conversation.say(line.into()).await?;
            }
            (UserInput::Stop, Some(task)) => drop(self.moorline.engine().cancel(task, None).await?),
            (UserInput::Command(command), _) => {
                let moves_on = matches!(command, Command::Agent { name: Some(_) });
                command.run(&self.moorline, &self.conversation).await?;
                if !moves_on {
                    return Ok(None);
                }
            }
            _ => return Ok(None),
        }
        self.go_on().await
    }

    /// Drives the latest prompt, unless it has settled.
    async fn go_on(&mut self) -> Result<Option<Exit>, Failure> {
        match self.conversation.take_up().await? {
            Some(task) => self.drive(task).await,
            None => Ok(None),
        }
    }

    /// Cancel-safe. A script's next line is not taken during a turn.
    async fn listen(&mut self, takes_lines: bool) -> UserInput {
        loop {
            let is_live = self.keyboard.is_live();
            let typed = tokio::select! {
                signal = self.signals.next() => {
                    return if signal == INTERRUPTED && is_live { UserInput::Stop } else { UserInput::Leave(signal) };
                }
                typed = self.keyboard.next(), if takes_lines => typed,
            };
            return match typed {
                Ok(Some(Typed::Line(line, at))) => match Command::of(&line) {
                    None => UserInput::Words(line, at),
                    Some(Ok(Command::Exit)) => UserInput::Leave(Exit::Done),
                    Some(Ok(command)) => UserInput::Command(command),
                    Some(Err(failure)) if is_live => {
                        failure.report(false);
                        continue;
                    }
                    Some(Err(failure)) => UserInput::Leave(failure.report(false)),
                },
                Ok(Some(Typed::CtrlC)) => UserInput::Stop,
                Ok(Some(Typed::Nothing)) => continue,
                Ok(None) => UserInput::Leave(Exit::Done),
                Err(failure) => UserInput::Leave(failure.report(false)),
            };
        }
    }
}
