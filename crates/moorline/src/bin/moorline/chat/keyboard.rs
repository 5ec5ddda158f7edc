//! The line editor. It runs on a thread of its own, so that a person can type while the agent works.

use std::{
    cell::Cell,
    io::{self, IsTerminal},
    time::Instant,
};

use rustix::termios::{OptionalActions, Termios, tcgetattr, tcsetattr};
use rustyline::{
    Behavior, Config, Context, Editor, Helper,
    completion::Completer,
    error::ReadlineError,
    highlight::Highlighter,
    hint::Hinter,
    history::DefaultHistory,
    validate::{ValidationContext, ValidationResult, Validator},
};
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    sync::mpsc,
};

use super::{
    above_prompt,
    commands::{self, Command},
    piped,
};
use crate::exit::Failure;

const PROMPT: &str = "> ";
pub(super) const MAX_HISTORY: usize = 200;
/// Lines that have been entered and not yet taken.
const MAX_QUEUED: usize = 64;
const MARK_PASTES: &str = "\x1b[?2004h";
/// Turns off the terminal's marking of pasted text, and clears the line that was being edited.
const LEAVE_EDITOR: &str = "\x1b[?2004l\r\x1b[K";

pub(super) enum Typed {
    /// With when its first key was pressed.
    Line(String, Instant),
    CtrlC,
    /// The editor is ready, and nothing has been typed.
    Nothing,
}

pub(super) struct Keyboard {
    typed: mpsc::Receiver<Result<Typed, ReadlineError>>,
    /// How the terminal was before the editor changed it. `None` if the lines come from a pipe or a file.
    terminal: Option<Termios>,
    /// How the editor has set it, if there is one.
    editing: Option<Termios>,
    continued: Signal,
}

/// The line editor's callbacks: completion, continued lines, and noting when a line was begun.
struct LineHelper {
    sender: mpsc::Sender<Result<Typed, ReadlineError>>,
    /// Held until the editor has the terminal again, so that what it leads to is not printed into the next prompt.
    held: Cell<Option<Typed>>,
    /// When the line was begun, unless it is empty.
    begun: Cell<Option<Instant>>,
}

impl Keyboard {
    /// `history` is the oldest first.
    pub(super) async fn start(history: Vec<String>) -> Result<Self, Failure> {
        let (sender, typed) = mpsc::channel(MAX_QUEUED);
        let continued = signal(SignalKind::from_raw(rustix::process::Signal::CONT.as_raw()))
            .map_err(Failure::refused)?;
        let mut keyboard =
            Self { typed, terminal: tcgetattr(io::stdin()).ok(), editing: None, continued };
        if !keyboard.is_live() {
            std::thread::spawn(move || pass_on_piped_lines(&sender));
            return Ok(keyboard);
        }
        let failed = |error| Failure::refused(format_args!("cannot use the terminal: {error}"));
        let config =
            Config::builder().max_history_size(MAX_HISTORY).map_err(failed)?.auto_add_history(true);
        // With the answers going to a file, the line is still edited on the screen.
        let is_redirected = io::stdin().is_terminal() && !io::stdout().is_terminal();
        let config =
            config.behavior(if is_redirected { Behavior::PreferTerm } else { Behavior::Stdio });
        let mut editor =
            Editor::<LineHelper, DefaultHistory>::with_config(config.build()).map_err(failed)?;
        history
            .into_iter()
            .try_for_each(|line| editor.add_history_entry(line).map(drop))
            .map_err(failed)?;
        // There is none for a terminal that cannot move its cursor.
        let printer = editor.create_external_printer().ok();
        let edits = printer.map(above_prompt::start).is_some();
        // Without an editor, a prompt would be in the way of whatever is printed next.
        let prompt = if edits { PROMPT } else { "" };
        editor.set_helper(Some(LineHelper {
            sender: sender.clone(),
            begun: Cell::new(None),
            held: Cell::new(edits.then_some(Typed::Nothing)),
        }));
        // It ends with the process, since a read of stdin cannot be cancelled.
        std::thread::spawn(move || {
            loop {
                let typed = match editor.readline(prompt) {
                    // As for Ctrl-D, so that no further prompt is drawn into the last words.
                    Ok(line) if edits && matches!(Command::of(&line), Some(Ok(Command::Exit))) => {
                        return;
                    }
                    Ok(line) => {
                        let begun = editor.helper().and_then(|helper| helper.begun.take());
                        Ok(Typed::Line(
                            line.replace("\\\n", "\n"),
                            begun.unwrap_or_else(Instant::now),
                        ))
                    }
                    Err(ReadlineError::Interrupted) => Ok(Typed::CtrlC),
                    Err(ReadlineError::Eof) => return,
                    Err(error) => Err(error),
                };
                match (typed, editor.helper()) {
                    (Ok(typed), Some(helper)) if edits => helper.held.set(Some(typed)),
                    (typed, _) => {
                        let has_failed = typed.is_err();
                        if sender.blocking_send(typed).is_err() || has_failed {
                            return;
                        }
                    }
                }
            }
        });
        if edits {
            keyboard.next().await?;
            keyboard.editing = tcgetattr(io::stdin()).ok();
        }
        Ok(keyboard)
    }

    /// Whether a person types the lines, and so may have something to say during a turn.
    pub(super) fn is_live(&self) -> bool {
        self.terminal.is_some()
    }

    /// `None` at the end of the input. Cancel-safe.
    pub(super) async fn next(&mut self) -> Result<Option<Typed>, Failure> {
        let typed = loop {
            tokio::select! {
                typed = self.typed.recv() => break typed.transpose(),
                // After Ctrl-Z the editor takes the terminal back too early, since its own thread stops last.
                _ = self.continued.recv() => if let Some(editing) = &self.editing {
                    let _ = tcsetattr(io::stdin(), OptionalActions::Now, editing);
                    tell_terminal(MARK_PASTES);
                    above_prompt::print("\n");
                },
            }
        };
        typed.map_err(|error| Failure::refused(format_args!("cannot read what is typed: {error}")))
    }
}

impl Drop for Keyboard {
    /// The editor may still be waiting for a line.
    fn drop(&mut self) {
        above_prompt::stop();
        if let Some(terminal) = self.terminal.as_ref().filter(|_| self.editing.is_some()) {
            let _ = tcsetattr(io::stdin(), OptionalActions::Now, terminal);
            tell_terminal(LEAVE_EDITOR);
        }
    }
}

/// Runs until the input ends or fails, or the chat is over.
fn pass_on_piped_lines(sender: &mpsc::Sender<Result<Typed, ReadlineError>>) {
    while let Some(line) = piped::next_line(&mut io::stdin().lock()).transpose() {
        let has_failed = line.is_err();
        let typed = line.map(|line| Typed::Line(line, Instant::now())).map_err(ReadlineError::Io);
        if sender.blocking_send(typed).is_err() || has_failed {
            return;
        }
    }
}

/// Through stdin, which is the one stream that is sure to be the terminal.
fn tell_terminal(sequence: &str) {
    let _ = rustix::io::write(io::stdin(), sequence.as_bytes());
}

impl Hinter for LineHelper {
    type Hint = String;

    /// The editor asks this first of all for each line, and after each change.
    fn hint(&self, line: &str, _at: usize, _context: &Context<'_>) -> Option<String> {
        self.begun.set((!line.is_empty()).then(|| self.begun.get().unwrap_or_else(Instant::now)));
        // Waiting for room here could stop the printing, which is this thread's work too.
        let is_lost =
            self.held.take().is_some_and(|typed| self.sender.try_send(Ok(typed)).is_err());
        is_lost.then(|| " (that line came too fast and was not taken; Up has it)".into())
    }
}

impl Completer for LineHelper {
    type Candidate = String;

    fn complete(
        &self,
        line: &str,
        at: usize,
        _context: &Context<'_>,
    ) -> rustyline::Result<(usize, Vec<String>)> {
        let names =
            commands::names().filter(|name| line.starts_with('/') && name.starts_with(&line[..at]));
        Ok((0, names.collect()))
    }
}

impl Validator for LineHelper {
    fn validate(&self, context: &mut ValidationContext<'_>) -> rustyline::Result<ValidationResult> {
        Ok(if context.input().ends_with('\\') {
            ValidationResult::Incomplete
        } else {
            ValidationResult::Valid(None)
        })
    }
}

impl Highlighter for LineHelper {}

impl Helper for LineHelper {}
