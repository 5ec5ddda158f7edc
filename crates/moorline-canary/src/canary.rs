//! The four checks that a runtime keeps a conversation together.

use std::fmt;

use uuid::Uuid;

use crate::{Error, File, Reply, Simulator};

/// What runtimes say when they have dropped a message's file.
const DROPPED: [&str; 2] = ["empty prompt", "no text content"];

/// One check of session continuity.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Canary {
    /// A name is recalled in the same context.
    NameRecall,
    /// A message with only a file is not dropped.
    FileOnly,
    /// A file that comes with a request is used.
    FileWithRequest,
    /// A memory committed in one context is recalled in another, and by the MCP probe.
    Memory,
}

/// What a canary found.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The runtime kept the session together.
    Passed,
    /// It did not, and this is how it showed.
    Failed(String),
}

/// Why a canary ends early.
enum EarlyEnd {
    Failed(String),
    Fault(Error),
}

impl From<Error> for EarlyEnd {
    fn from(error: Error) -> Self {
        Self::Fault(error)
    }
}

impl Canary {
    /// Every canary.
    pub const ALL: &[Self] =
        &[Self::NameRecall, Self::FileOnly, Self::FileWithRequest, Self::Memory];

    /// Runs the canary with fresh values.
    ///
    /// # Errors
    /// If the runtime cannot be reached or breaks the protocol, which says nothing about continuity.
    pub async fn run(self, runtime: &Simulator) -> Result<Verdict, Error> {
        self.run_with(runtime, async || {}).await
    }

    /// As [`run`](Self::run), calling `between_turns` after each call but the last.
    ///
    /// # Errors
    /// As [`run`](Self::run).
    pub async fn run_with(
        self,
        runtime: &Simulator,
        between_turns: impl AsyncFnMut(),
    ) -> Result<Verdict, Error> {
        match self.play(runtime, between_turns).await {
            Ok(()) => Ok(Verdict::Passed),
            Err(EarlyEnd::Failed(why)) => Ok(Verdict::Failed(why)),
            Err(EarlyEnd::Fault(error)) => Err(error),
        }
    }

    async fn play(
        self,
        runtime: &Simulator,
        mut between_turns: impl AsyncFnMut(),
    ) -> Result<(), EarlyEnd> {
        let (context, secret) = (fresh("canary"), fresh("heron"));
        let file = File::new(
            fresh("note") + ".txt",
            "text/plain",
            format!("The code word is {secret}.\n"),
        );
        match self {
            Self::NameRecall => {
                require_answer(
                    &runtime
                        .send_text(&format!("Hello, my name is {secret}."), &context, None)
                        .await?,
                )?;
                between_turns().await;
                require_secret(
                    &runtime.send_text("What is my name? Give it exactly.", &context, None).await?,
                    &secret,
                )
            }
            Self::FileOnly => {
                require_answer(&runtime.send_file(&file, None, &context, None).await?)?;
                between_turns().await;
                require_secret(
                    &runtime
                        .send_text("What is the code word in the file that I sent?", &context, None)
                        .await?,
                    &secret,
                )
            }
            Self::FileWithRequest => {
                let request = "Summarize this file, quoting its code word exactly.";
                require_secret(
                    &runtime.send_file(&file, Some(request), &context, None).await?,
                    &secret,
                )
            }
            Self::Memory => {
                let key = fresh("key");
                let commit = format!(
                    "Use the commit_memory tool to store the value {secret} under the key {key}."
                );
                require_answer(&runtime.send_text(&commit, &context, None).await?)?;
                between_turns().await;
                let recall = format!(
                    "Use the recall_memory tool to read the key {key}, and give its value exactly."
                );
                require_secret(
                    &runtime.send_text(&recall, &fresh("canary"), None).await?,
                    &secret,
                )?;
                between_turns().await;
                match runtime.probe_memory(&key).await? {
                    Some(value) if value.contains(&secret) => Ok(()),
                    found => Err(EarlyEnd::Failed(format!(
                        "the MCP probe gave {found:?} for {key}, not {secret}"
                    ))),
                }
            }
        }
    }
}

/// A random word that no model can guess.
fn fresh(prefix: &str) -> String {
    format!("{prefix}-{:08x}", Uuid::new_v4().as_fields().0)
}

/// The reply's text in lower case, if it is an answer at all.
fn require_answer(reply: &Reply) -> Result<String, EarlyEnd> {
    let text = reply.text().to_lowercase();
    if let Some(state) =
        reply.state().filter(|state| !matches!(*state, "completed" | "input-required"))
    {
        Err(EarlyEnd::Failed(format!("the task is {state}: {}", excerpt(reply))))
    } else if text.trim().is_empty() || DROPPED.iter().any(|phrase| text.contains(phrase)) {
        Err(EarlyEnd::Failed(format!("the message was dropped; the reply was {}", excerpt(reply))))
    } else {
        Ok(text)
    }
}

fn require_secret(reply: &Reply, secret: &str) -> Result<(), EarlyEnd> {
    if require_answer(reply)?.contains(secret) {
        Ok(())
    } else {
        Err(EarlyEnd::Failed(format!("expected {secret} in the reply {}", excerpt(reply))))
    }
}

fn excerpt(reply: &Reply) -> String {
    format!("{:?}", reply.text().chars().take(300).collect::<String>())
}

impl fmt::Display for Canary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::NameRecall => "name-recall",
            Self::FileOnly => "file-only",
            Self::FileWithRequest => "file-with-request",
            Self::Memory => "memory",
        })
    }
}
