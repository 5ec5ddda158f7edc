//! The one way in which every backend offers, judges and runs the tools that are not an agent's own.

use std::{
    collections::HashSet,
    fmt,
    sync::{Arc, Mutex, PoisonError},
};

use crate::{
    Action, BackendError, Capability, Guard, Question, Ruling, SessionSpec, ToolCall,
    ToolDefinition, ToolEffect, ToolOutput, ToolProvider, Verdict,
    question::{self, ASK_USER},
};

/// Providers take 64 characters, and agent CLIs put a prefix before the name.
const MAX_ADDED_NAME: usize = 48;

type Definitions = Arc<[ToolDefinition]>;

/// For a backend: a spec's [tools](SessionSpec::tools), its [added ones](SessionSpec::added_tools) and `ask_user`, as
/// one set behind its guard.
pub struct SessionTools {
    base: Option<Arc<dyn ToolProvider>>,
    added: Option<Arc<dyn ToolProvider>>,
    guard: Option<Arc<dyn Guard>>,
    capability: Capability,
    has_ask_user: bool,
    latest: Mutex<Option<JoinedTools>>,
}

/// The joined list of tools, kept until either provider's list changes.
struct JoinedTools {
    /// The base and the added list that it was made from.
    sources: [Option<Definitions>; 2],
    joined: Definitions,
}

impl SessionTools {
    /// The tools of this spec.
    ///
    /// # Errors
    /// [`BackendError::Invalid`] for an added tool whose name is taken, too long or not plain enough for every agent,
    /// or whose parameters are not an object.
    pub fn of(spec: &SessionSpec) -> Result<Self, BackendError> {
        let tools = Self {
            base: spec.tools.clone(),
            added: spec.added_tools.clone(),
            guard: spec.guard.clone(),
            capability: spec.capability,
            has_ask_user: spec.questions,
            latest: Mutex::default(),
        };
        let [base, added] = tools.sources().map(Option::unwrap_or_default);
        let mut taken: HashSet<_> = base.iter().map(|tool| tool.name.as_str()).collect();
        taken.extend(spec.questions.then_some(ASK_USER));
        for ToolDefinition { name, parameters, .. } in added.iter() {
            let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-".contains(c);
            let problem = if name.is_empty() || !name.chars().all(is_plain) {
                "needs a name of letters, digits, `_` and `-`".to_owned()
            } else if name.len() > MAX_ADDED_NAME {
                format!("has a name of over {MAX_ADDED_NAME} characters")
            } else if parameters["type"] != "object" {
                r#"needs parameters with `"type": "object"`"#.to_owned()
            } else if !taken.insert(name) {
                "has the name of another tool".to_owned()
            } else {
                continue;
            };
            return Err(BackendError::Invalid(format!("the added tool `{name}` {problem}")));
        }
        Ok(tools)
    }

    /// For an agent that asks with a tool of its own.
    #[must_use]
    pub fn without_ask_user(self) -> Self {
        Self { has_ask_user: false, latest: Mutex::default(), ..self }
    }

    /// The tools on offer now; the same allocation while nothing has changed.
    pub fn definitions(&self) -> Arc<[ToolDefinition]> {
        let sources = self.sources();
        let mut latest = self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        let address = |list: &Option<Definitions>| list.as_ref().map(Arc::as_ptr);
        if let Some(cached) = &*latest
            && cached.sources.each_ref().map(address) == sources.each_ref().map(address)
        {
            return Arc::clone(&cached.joined);
        }
        let joined = self.join(&sources);
        *latest = Some(JoinedTools { sources, joined: Arc::clone(&joined) });
        joined
    }

    /// See [`ToolProvider::before_reply`].
    pub fn before_reply(&self) {
        self.providers().for_each(ToolProvider::before_reply);
    }

    /// See [`ToolProvider::after_compaction`].
    pub fn after_compaction(&self) {
        self.providers().for_each(ToolProvider::after_compaction);
    }

    /// What a call does.
    pub fn action(&self, call: &ToolCall) -> Action {
        if self.is_ask_user(call) {
            return Action::ask([Question::from_arguments(&call.arguments)]);
        }
        let provider = self.added_provider_of(call).or(self.base.as_deref());
        provider.map_or_else(|| call.action.clone(), |provider| provider.action(call))
    }

    /// See [`ToolProvider::runs_side_by_side`].
    pub fn runs_side_by_side(&self, call: &ToolCall) -> bool {
        let provider = self.added_provider_of(call).or(self.base.as_deref());
        provider.is_some_and(|provider| provider.runs_side_by_side(call))
    }

    /// Asks every guard, and changes `call` if one rewrites it.
    ///
    /// # Errors
    /// The result to give the model, if a provider refuses the call or a question has no text.
    pub async fn judge(&self, call: &mut ToolCall) -> Result<Verdict, ToolOutput> {
        // A call that the first release stored has no action.
        call.action = self.action(call);
        let mut verdict = self.ask_providers(call).await?;
        if let Some(guard) = &self.guard {
            let ruling = Ruling::from(verdict).then(&**guard, call).await;
            verdict = ruling.verdict;
            if let Some(rewritten) = ruling.rewritten {
                call.arguments = rewritten.arguments;
                call.action = self.action(call);
                verdict = verdict.and(self.ask_providers(call).await?);
            }
        }
        Ok(verdict)
    }

    /// Runs a call that may run, and adds what the guard says afterwards. A question is not run, but answered.
    pub async fn run(&self, call: &ToolCall) -> ToolOutput {
        let mut output = match (self.added_provider_of(call), &self.base) {
            (Some(added), Some(base)) => base.call_added(call, added).await,
            (Some(added), None) => added.call(call).await,
            (None, Some(base)) => base.call(call).await,
            (None, None) => ToolOutput::error(format!("unknown tool `{}`", call.name)),
        };
        if let Some(guard) = self.guard.as_ref().filter(|it| it.follows_up() && !output.denied) {
            for note in guard.follow_up(call, &output).await {
                output.text.extend(["\n\n", &note]);
            }
        }
        output
    }

    async fn ask_providers(&self, call: &mut ToolCall) -> Result<Verdict, ToolOutput> {
        if call.action == Action::ask([Question::default()]) {
            return Err(ToolOutput::error("`question` must be given, as text."));
        }
        let (added, mut verdict) = (self.added_provider_of(call), Verdict::Pass);
        if let Some(base) = &self.base {
            let is_not_base_tool = added.is_some() || self.is_ask_user(call);
            let ruling = if is_not_base_tool {
                base.judge_added(call).await
            } else {
                base.judge(call).await?
            };
            verdict = self.apply(ruling, call);
        }
        if let Some(added) = added.filter(|_| !matches!(verdict, Verdict::Deny(_))) {
            verdict = verdict.and(self.apply(added.judge(call).await?, call));
        }
        Ok(verdict)
    }

    fn apply(&self, ruling: Ruling, call: &mut ToolCall) -> Verdict {
        if let Some(rewritten) = ruling.rewritten {
            *call = rewritten;
            call.action = self.action(call);
        }
        ruling.verdict
    }

    fn providers(&self) -> impl Iterator<Item = &(dyn ToolProvider + 'static)> {
        self.base.as_deref().into_iter().chain(self.added.as_deref())
    }

    fn sources(&self) -> [Option<Definitions>; 2] {
        [&self.base, &self.added].map(|provider| provider.as_ref().map(|it| it.tools()))
    }

    fn join(&self, [base, added]: &[Option<Definitions>; 2]) -> Definitions {
        let mut base = base.clone().unwrap_or_default();
        if let Some(provider) = self.base.as_ref().filter(|_| self.capability != Capability::All) {
            let is_allowed = |tool: &&ToolDefinition| {
                provider.capability_for(tool).is_subset_of(self.capability)
            };
            base = base.iter().filter(is_allowed).cloned().collect();
        }
        if added.is_none() && !self.has_ask_user {
            return base;
        }
        // Nothing says whether an added tool's effect is an edit or a command, so it needs both.
        let is_allowed = |tool: &&ToolDefinition| {
            tool.effect == ToolEffect::ReadOnly || self.capability == Capability::All
        };
        let added = added.iter().flat_map(|list| list.iter()).filter(is_allowed).cloned();
        let mut joined: Vec<_> = added.chain(self.has_ask_user.then(question::ask_user)).collect();
        // The base tools may have gained one of these names since the session began. The added tool keeps it.
        let names: HashSet<_> = joined.iter().map(|tool| tool.name.clone()).collect();
        joined.splice(..0, base.iter().filter(|tool| !names.contains(&tool.name)).cloned());
        joined.into()
    }

    fn is_ask_user(&self, call: &ToolCall) -> bool {
        self.has_ask_user && call.name == ASK_USER
    }

    /// The provider of the added tools, if the call is to one of them.
    fn added_provider_of(&self, call: &ToolCall) -> Option<&(dyn ToolProvider + 'static)> {
        let added = self.added.as_deref()?;
        added.tools().iter().any(|tool| tool.name == call.name).then_some(added)
    }
}

impl fmt::Debug for SessionTools {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.definitions().iter().map(|tool| &tool.name)).finish()
    }
}
