//! The parts of a session, and how they are put together.

use std::sync::Arc;

use moorline_hooks::HookContext;
use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tokio_util::sync::CancellationToken;

use super::{calls::Calls, options::Settings, turns::Turns};
use crate::{
    WorkspaceError,
    carryover::{Carryover, CarryoverLine},
    checkpointer::Checkpointer,
    config::Instructions,
    edits::{EditNote, Editor},
    hook_runner::{HookLauncher, HookRunner},
    jail::Jail,
    navigation::SessionSearch,
    paths::Paths,
    recorder::Recorder,
    shared::Shared,
    terminal::Terminal,
    tools::{Host, ToolContext, Toolset},
};

pub(crate) struct SessionState {
    pub(super) shared: Arc<Shared>,
    pub(super) settings: Settings,
    pub(super) recorder: Arc<Recorder>,
    pub(super) jail: Arc<Jail>,
    pub(super) hooks: HookRunner,
    pub(super) checkpointer: Arc<Checkpointer>,
    pub(super) carryover: Arc<Carryover>,
    pub(super) instructions: Instructions,
    pub(super) tool_context: Arc<ToolContext>,
    pub(super) toolset: Mutex<Toolset>,
    pub(super) calls: Mutex<Calls>,
    pub(super) turns: Mutex<Turns>,
    /// Held by the blocking work of a turn boundary, which outlives a dropped future.
    pub(super) boundary: Arc<tokio::sync::Mutex<()>>,
    pub(super) ending: CancellationToken,
    pub(super) ended: OnceCell<()>,
}

impl SessionState {
    pub(super) fn new(shared: &Arc<Shared>, settings: Settings) -> Result<Self, WorkspaceError> {
        let (setup, skills, ending) =
            (&shared.setup, &shared.config.skills, CancellationToken::new());
        let Settings { id, place, .. } = &settings;
        let recorder = Arc::new(Recorder::new(id.clone(), setup.clone(), shared.bus.clone()));
        let process_log = settings.process_log.clone();
        let terminal = terminal_for(shared, &settings, &recorder, &ending);
        let jail = terminal.jail.clone();
        let paths = Arc::new(Paths {
            setup: setup.clone(),
            place: place.clone(),
            scratch: jail.scratch.clone(),
            terminal: terminal.clone(),
        });
        let carryover = Arc::new(match settings.for_model {
            true => Carryover::stored(&setup.home, id, settings.continues.as_ref()),
            false => Carryover::default(),
        });
        let timeline = settings.timeline.clone();
        let checkpointer = Arc::new(Checkpointer::new(
            timeline,
            recorder.clone(),
            terminal.clone(),
            place.clone(),
        ));
        let tool_context = Arc::new(ToolContext {
            editor: Arc::new(Editor {
                paths: paths.clone(),
                checkpointer: checkpointer.clone(),
                carryover: carryover.clone(),
                lock: shared.edit_lock.clone(),
                note: match &setup.note_folder {
                    Some(folder) => folder.note(place, id),
                    None => EditNote::in_home(&setup.home, id),
                },
                for_model: settings.for_model,
                ending: ending.clone(),
            }),
            finder: Arc::new(SessionSearch {
                session: id.clone(),
                navigation: shared.navigation.clone(),
                paths: paths.clone(),
                rules: Arc::clone(&settings.rules),
                recorder: recorder.clone(),
                ending: ending.clone(),
            }),
            paths,
            terminal,
            skills: skills.clone(),
            host: settings.host.clone().map(|engine| Host {
                engine,
                rights: settings.rights(),
                checkpointer: checkpointer.clone(),
            }),
            has_shell: !settings.no_shell,
            numbers_lines: settings.for_model,
        });
        let toolset = Toolset::new(
            tool_context.clone(),
            settings.tools.clone(),
            settings.capability,
            &shared.mcp,
            &mut shared.latest_tools.lock(),
        );
        if toolset.offers("shell") {
            setup.enforcement.admit_shell(|notice| recorder.notice(notice))?;
        }
        let mut context = HookContext::new(id.as_str(), &setup.options.root);
        context.cwd.clone_from(&place.folder);
        context.home = setup.tilde().map(Into::into);
        context.copy.clone_from(&setup.options.copy);
        setup.count(|metrics| metrics.sessions.inc());
        Ok(Self {
            shared: shared.clone(),
            hooks: HookRunner::new(
                &settings.hooks,
                settings.claude_hooks.clone(),
                HookLauncher {
                    context,
                    process_log,
                    setup: setup.clone(),
                    jail: jail.clone(),
                    recorder: recorder.clone(),
                },
            ),
            instructions: Instructions::new(setup.clone(), place.clone(), recorder.clone()),
            settings,
            recorder,
            jail,
            checkpointer,
            carryover,
            tool_context,
            toolset: Mutex::new(toolset),
            calls: Mutex::default(),
            turns: Mutex::default(),
            boundary: Arc::default(),
            ending,
            ended: OnceCell::new(),
        })
    }

    /// The tools as they are now.
    pub(super) fn toolset(&self) -> Toolset {
        let mut toolset = self.toolset.lock();
        toolset.definitions();
        toolset.clone()
    }

    /// Keeps the terminal's state for a session that takes over from this one. Blocks.
    pub(super) fn carry_terminal_over(&self) {
        self.carryover.record(CarryoverLine::Terminal(self.tool_context.terminal.to_carry_over()));
    }
}

fn terminal_for(
    shared: &Shared,
    settings: &Settings,
    recorder: &Arc<Recorder>,
    ending: &CancellationToken,
) -> Arc<Terminal> {
    let Settings { place, env, process_log, .. } = settings;
    let make = |closing| {
        let (setup, skills) = (shared.setup.clone(), shared.config.skills.clone());
        let jail = Jail::new(setup, recorder.clone(), skills, place.clone(), env.clone());
        Arc::new(Terminal::new(jail.into(), closing, process_log.clone()))
    };
    let Some(shell) = &settings.shell else { return make(ending.child_token()) };
    let terminal = shell.terminal(|kept| kept.jail.is_for(&shared.setup, place, env), make);
    terminal.hand_to(recorder.clone(), process_log.clone());
    terminal
}

impl Drop for SessionState {
    fn drop(&mut self) {
        if !self.ending.is_cancelled() {
            self.ending.cancel();
            self.shared.setup.count(|metrics| metrics.sessions.dec());
        }
    }
}
