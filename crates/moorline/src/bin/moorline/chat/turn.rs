//! Drives one prompt's task, and listens to the person meanwhile.

use std::{sync::Arc, time::Instant};

use moorline_engine::{Delivery, EngineError, Message, Outcome, State, WaitOptions};
use moorline_store::{StoreError, TaskId};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::{ChatLoop, UserInput};
use crate::{
    approver::{ANSWERED_ELSEWHERE, Request},
    exit::{Exit, Failure},
    output::{self, FAINT, WARN, excerpt, styled},
    view::{
        closing,
        progress::{self, Progress},
        words::describe_pause,
    },
    watchdog::STOP_GRACE,
};

/// A request that is on the screen, and since when.
type ShownRequest = Option<(Request, Instant)>;

impl ChatLoop {
    /// Returns when the task has settled or paused, or with an exit code if the person leaves.
    pub(super) async fn drive(&mut self, task: TaskId) -> Result<Option<Exit>, Failure> {
        let (engine, began) = (self.moorline.engine().clone(), Instant::now());
        if engine.state(task).await? == State::Running {
            output::note(styled(
                WARN,
                "another process is running this prompt; `moorline watch last` shows it",
            ));
        } else if self.keyboard.is_live() {
            output::note(styled(FAINT, "working… (type to steer; Ctrl-C stops)"));
        }
        let progress = self.progress_for(task);
        let (leave, left) = oneshot::channel::<()>();
        let options = WaitOptions::new().until(async move { drop(left.await) });
        let (options, mut requests) = progress::observing(&engine, task, options, &progress).await;
        // On a task of its own, so that it goes on while a command is carried out.
        let mut driver = tokio::spawn({
            let engine = engine.clone();
            async move { engine.wait(task, options).await }
        });
        let (mut asking, is_live): (ShownRequest, _) = (None, self.keyboard.is_live());
        let exit = loop {
            let answered_elsewhere = async {
                let (request, _) = asking.as_ref()?;
                request.answered_elsewhere(&engine).await;
                Some(())
            };
            let input = tokio::select! {
                found = &mut driver => {
                    self.close_turn(task, found.map_err(moorline::Error::from)??, &progress, began).await?;
                    return Ok(None);
                }
                Some(request) = requests.recv(), if asking.is_none() => {
                    asking = self.ask(request).await;
                    continue;
                }
                Some(()) = answered_elsewhere => {
                    output::note(styled(FAINT, ANSWERED_ELSEWHERE));
                    asking = None;
                    continue;
                }
                input = self.listen(is_live) => input,
            };
            let done = match input {
                UserInput::Leave(exit) => break exit,
                UserInput::Stop => {
                    asking = None;
                    engine.cancel(task, None).await.map(drop).map_err(Failure::from)
                }
                UserInput::Command(command) => {
                    command.run(&self.moorline, &self.conversation).await
                }
                // What was begun before the request came was no answer to it.
                UserInput::Words(line, at) => match asking.take_if(|(_, since)| at > *since) {
                    Some((request, since)) => {
                        match request.read_reply(&line) {
                            Some(reply) => request.answer(&engine, reply).await,
                            None => asking = Some((request, since)),
                        }
                        Ok(())
                    }
                    None => {
                        if let Some((request, _)) = &asking {
                            output::note("That line was begun earlier, so it steers the agent.");
                            output::note(styled(WARN, request.prompt().trim_end()));
                        }
                        self.steer(task, line).await
                    }
                },
            };
            if let Err(failure) = done {
                failure.report(false);
            }
        };
        drop(leave);
        if tokio::time::timeout(STOP_GRACE, driver).await.is_err() {
            tracing::warn!("the agent is slow to stop, and ends with this process");
        }
        progress.lock().make_room();
        Ok(Some(exit))
    }

    fn progress_for(&mut self, task: TaskId) -> Arc<Mutex<Progress>> {
        if let Some(progress) = &self.progress {
            progress.lock().turn_to(task);
        }
        Arc::clone(self.progress.get_or_insert_with(|| Arc::new(Mutex::new(Progress::new(task)))))
    }

    async fn ask(&self, request: Request) -> ShownRequest {
        if !request.show_if_open(self.moorline.engine()).await {
            return None;
        }
        if !self.keyboard.is_live() {
            request.explain();
            return None;
        }
        let since = Instant::now();
        output::note(styled(WARN, request.prompt().trim_end()));
        Some((request, since))
    }

    /// A line that comes too late for the task is the next prompt.
    pub(super) async fn steer(&mut self, task: TaskId, line: String) -> Result<(), Failure> {
        if line.trim().is_empty() {
            return Ok(());
        }
        let message = Message::new(line.as_str()).delivery(Delivery::Steer);
        match self.moorline.engine().send_message(task, message).await {
            Err(EngineError::Store(StoreError::Closed(_))) => self.next_prompts.push_back(line),
            sent => drop(sent?),
        }
        Ok(())
    }

    async fn close_turn(
        &mut self,
        task: TaskId,
        found: Outcome,
        progress: &Mutex<Progress>,
        began: Instant,
    ) -> Result<(), Failure> {
        progress.lock().make_room();
        match found {
            Outcome::Settled(settlement) => {
                progress.lock().settle(&settlement);
                for unheard in self
                    .moorline
                    .engine()
                    .inspect(task)
                    .await?
                    .messages
                    .iter()
                    .filter(|it| !it.delivered)
                {
                    output::notice(&format!(
                        "the agent never got “{}”",
                        excerpt(&unheard.message.text, 200)
                    ));
                }
                closing::print(&self.moorline, task, Some(began.elapsed())).await;
                self.last_exit = Exit::of(&settlement);
            }
            Outcome::Paused(pause) => {
                output::note(describe_pause(&pause));
                if self.keyboard.is_live() {
                    output::note(
                        "Enter tries again, /agent NAME goes on with another, and Ctrl-C gives it up.",
                    );
                }
                self.last_exit = Exit::Failed;
            }
            _ => {
                output::note("The turn has taken a day and was put aside; Enter goes on with it.");
                self.last_exit = Exit::Bounded;
            }
        }
        Ok(())
    }
}
