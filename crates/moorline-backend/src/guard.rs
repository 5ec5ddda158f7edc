//! The one way in which every backend decides whether a call may run.

use std::sync::Arc;

use async_trait::async_trait;

use crate::{Action, ApprovalMode, ToolCall, ToolOutput};

/// Judges calls before they run, whoever runs them. A closure from `&ToolCall` to [`Verdict`] is one.
///
/// A backend first applies the capability, then asks its [guard](crate::SessionSpec::guard), and then goes by
/// [`Verdict::under`] the approval mode.
///
/// ```
/// use moorline_backend::{Action, Guard, Ruling, ToolCall, Verdict, async_trait};
///
/// struct Offline;
///
/// #[async_trait]
/// impl Guard for Offline {
///     async fn check(&self, call: &ToolCall) -> Ruling {
///         match call.action {
///             Action::Fetch { .. } => Verdict::Deny("Work without the web.".into()).into(),
///             _ => Verdict::Pass.into(),
///         }
///     }
///
///     // Some agents search the web without asking, and must then lose that tool.
///     fn is_aimed_at(&self, kind: &Action) -> bool {
///         matches!(kind, Action::Fetch { .. })
///     }
/// }
/// ```
#[async_trait]
pub trait Guard: Send + Sync {
    /// Judges a call before it is recorded as started. Go by its [action](ToolCall::action) to mean the same on every
    /// backend. [`Verdict`] says what each answer does.
    ///
    /// The call waits for the answer. The future is dropped if the session is aborted, and a call that had not started
    /// is judged again after a crash.
    async fn check(&self, call: &ToolCall) -> Ruling;

    /// Whether it was written to hold back actions of this kind. A backend that cannot make its agent wait before such a
    /// call takes that tool away, or refuses the session. Any other call that did not wait is judged when it has run,
    /// and an objection then fails the turn.
    fn is_aimed_at(&self, _kind: &Action) -> bool {
        false
    }

    /// Whether it wants [`follow_up`](Self::follow_up). It is asked when a session starts, so the answer must not
    /// change.
    fn follows_up(&self) -> bool {
        false
    }

    /// Called after a call has run, if [`follows_up`](Self::follows_up) says so. The texts that it returns are added to
    /// what the model hears of the call; where an agent has no way to take them, the user gets them as notices. The
    /// future is dropped if the session is aborted.
    async fn follow_up(&self, _call: &ToolCall, _output: &ToolOutput) -> Vec<String> {
        Vec::new()
    }
}

#[async_trait]
impl<F: Fn(&ToolCall) -> Verdict + Send + Sync> Guard for F {
    async fn check(&self, call: &ToolCall) -> Ruling {
        self(call).into()
    }
}

/// What a guard says of a call, from the mildest to the strictest.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// Nothing; the approval mode decides.
    #[default]
    Pass,
    /// It needs no prompt. This never overrides a capability, another guard or [`ApprovalMode::Never`].
    Allow,
    /// It waits for a person, who is told this reason. Under [`ApprovalMode::Never`] it is denied.
    Ask(String),
    /// As `Ask` under [`ApprovalMode::Prompt`]. Under any other mode it is denied, so that no unattended task waits.
    Doubt(String),
    /// It does not run, and the model is told this.
    Deny(String),
}

/// What becomes of a call.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Clearance {
    /// It runs.
    Run,
    /// It waits for a person. The reason is a guard's.
    Ask(Option<String>),
    /// It does not run, and the model is told this.
    Deny(String),
}

impl Verdict {
    /// The stricter of two; of equals, this one.
    #[must_use]
    pub fn and(self, other: Self) -> Self {
        if other.strictness() > self.strictness() { other } else { self }
    }

    /// Applies the approval mode.
    pub fn under(self, mode: ApprovalMode, has_effects: bool) -> Clearance {
        use ApprovalMode::{Always, Never, Prompt};
        match (self, mode) {
            (Self::Deny(reason), _) => Clearance::Deny(reason),
            (Self::Ask(reason), Always | Prompt) | (Self::Doubt(reason), Prompt) => {
                Clearance::Ask(Some(reason))
            }
            (Self::Ask(reason) | Self::Doubt(reason), _) => Clearance::Deny(format!(
                "This call was denied: it needs approval, and nobody can be asked. {reason}"
            )),
            _ if !has_effects => Clearance::Run,
            (_, Never) => Clearance::Deny(
                "This call was denied: calls with effects are not approved in this session.".into(),
            ),
            (Self::Pass, Prompt) => Clearance::Ask(None),
            (Self::Allow, Prompt) | (_, Always) => Clearance::Run,
        }
    }

    /// As [`under`](Self::under), but a question that is not denied waits for the user in any mode.
    pub fn on(self, action: &Action, mode: ApprovalMode, has_effects: bool) -> Clearance {
        match self {
            Self::Deny(reason) => Clearance::Deny(reason),
            _ if action.is_question() => Clearance::Ask(None),
            verdict => verdict.under(mode, has_effects),
        }
    }

    fn strictness(&self) -> u8 {
        match self {
            Self::Pass => 0,
            Self::Allow => 1,
            Self::Ask(_) => 2,
            Self::Doubt(_) => 3,
            Self::Deny(_) => 4,
        }
    }
}

/// A verdict, and the call that it is on if that is not the one that was asked for.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Ruling {
    /// The verdict.
    pub verdict: Verdict,
    /// What is to run instead. An agent CLI can be given another command; any other change denies its call.
    pub rewritten: Option<ToolCall>,
}

impl From<Verdict> for Ruling {
    fn from(verdict: Verdict) -> Self {
        Self { verdict, rewritten: None }
    }
}

impl Ruling {
    /// Unless this denies `call`, asks one more guard about it as it now stands. The strictest verdict wins.
    pub async fn then(self, guard: &dyn Guard, call: &ToolCall) -> Self {
        if matches!(self.verdict, Verdict::Deny(_)) {
            return self;
        }
        let next = guard.check(self.rewritten.as_ref().unwrap_or(call)).await;
        // An earlier `Allow` was for the call before this rewrite, so it no longer counts.
        let is_stale = next.rewritten.is_some() && self.verdict == Verdict::Allow;
        let earlier = if is_stale { Verdict::Pass } else { self.verdict };
        Self { verdict: earlier.and(next.verdict), rewritten: next.rewritten.or(self.rewritten) }
    }
}

/// A guard that asks `first` and then `second`.
pub fn both_guards(first: Arc<dyn Guard>, second: Arc<dyn Guard>) -> Arc<dyn Guard> {
    Arc::new(BothGuards { first, second })
}

struct BothGuards {
    first: Arc<dyn Guard>,
    second: Arc<dyn Guard>,
}

#[async_trait]
impl Guard for BothGuards {
    async fn check(&self, call: &ToolCall) -> Ruling {
        self.first.check(call).await.then(&*self.second, call).await
    }

    fn is_aimed_at(&self, kind: &Action) -> bool {
        self.first.is_aimed_at(kind) || self.second.is_aimed_at(kind)
    }

    fn follows_up(&self) -> bool {
        self.first.follows_up() || self.second.follows_up()
    }

    async fn follow_up(&self, call: &ToolCall, output: &ToolOutput) -> Vec<String> {
        let mut notes = self.first.follow_up(call, output).await;
        notes.extend(self.second.follow_up(call, output).await);
        notes
    }
}

#[test]
fn the_whole_approval_table() {
    let why = || "why".to_owned();
    // Under `Always`, `Prompt` and `Never`: for a read, and for a call with effects.
    let table = [
        (Verdict::Pass, "yyy y?-"),
        (Verdict::Allow, "yyy yy-"),
        (Verdict::Ask(why()), "??- ??-"),
        (Verdict::Doubt(why()), "-?- -?-"),
        (Verdict::Deny(why()), "--- ---"),
    ];
    for (verdict, expected) in table {
        let row = |has_effects| {
            let modes = [ApprovalMode::Always, ApprovalMode::Prompt, ApprovalMode::Never];
            String::from_iter(modes.map(|mode| match verdict.clone().under(mode, has_effects) {
                Clearance::Run => 'y',
                Clearance::Ask(_) => '?',
                Clearance::Deny(_) => '-',
            }))
        };
        assert_eq!([false, true].map(row).join(" "), expected, "{verdict:?}");
    }
}
