//! Decides what to change in a request that the provider has refused.
//!
//! Which model takes which parameter changes with each release, and gateways rename the models. So no table of them is
//! kept: the refusal says what is wrong, and the request is made again without it.

use moorline_backend::ToolDefinition;

use super::state::ToolLoop;
use crate::failure::{Failure, GRAMMAR_WORDS};
use crate::provider::Wire;
use crate::reply::Omissions;
use crate::tool_list::is_from_mcp;

/// The thinking budget that stands for each effort, on models that take only the one or the other.
const BUDGETS: [(&str, u32); 3] = [("low", 4000), ("medium", 10_000), ("high", 24_000)];
const LOWEST_DEFAULT_OUTPUT_LIMIT: u32 = 4000;
const SEAL_WORDS: [&str; 6] = [
    "signature",
    "redacted_thinking",
    "thinking` block",
    "encrypted",
    "reasoning_content",
    "reasoning_details",
];
/// What stands before the position of a tool in an error, the most exact first.
const TOOL_POSITIONS: [&str; 3] = ["function_declarations[", "tools[", "tools."];

impl ToolLoop {
    /// Changes one thing that may have caused this refusal, and says whether there was any.
    pub(super) fn remedy(&mut self, refusal: &Failure, omitted: &mut Omissions) -> bool {
        let possible = self.transcript.possible_omissions();
        let try_without =
            |omitted: &mut bool, possible| possible && !std::mem::replace(omitted, true);
        if refusal.mentions(&SEAL_WORDS) {
            if try_without(&mut omitted.seals, possible.seals) {
                return true;
            }
        } else if self.retune(refusal) {
            self.template = None;
            return true;
        }
        if self.leave_out_tools(refusal) {
            self.template = None;
            return true;
        }
        let blames_image = refusal.mentions(&["image", "vision", "multimodal"]);
        (blames_image && try_without(&mut omitted.images, possible.images))
            || try_without(&mut omitted.unanswered, possible.unanswered)
            || try_without(&mut omitted.images, possible.images)
    }

    /// Changes a parameter that the provider has refused, and says whether it found one.
    fn retune(&mut self, refusal: &Failure) -> bool {
        let (tuning, model) = (&mut self.tuning, &self.model);
        let effort_is_as_given = tuning.effort == self.spec.effort;
        match (self.wire, tuning.effort.as_deref()) {
            // Only a verified organisation may have summaries.
            (Wire::Responses | Wire::Codex, Some(_))
                if tuning.reasoning_summary && refusal.mentions(&["summar"]) =>
            {
                tuning.reasoning_summary = false;
            }
            (Wire::Chat, effort)
                if effort != Some("none")
                    && refusal.mentions(&["reasoning_effort"])
                    && refusal.mentions(&["tools"]) =>
            {
                tuning.effort = Some("none".into());
                let notice = format!(
                    "over Chat Completions {model} takes tools only with its reasoning off, so it ran \
                     that way; --provider openai allows both"
                );
                self.notice(notice);
            }
            (Wire::Anthropic, Some(effort))
                if effort_is_as_given
                    && effort != "none"
                    && refusal.mentions(&["adaptive", "thinking.type", "effort parameter"]) =>
            {
                let other = other_form_of(effort);
                let notice =
                    format!("{model} does not take the effort {effort}, so it got {other}");
                tuning.effort = Some(other);
                self.notice(notice);
            }
            // The wire needs a limit, and ours may be more than an older model can write.
            (Wire::Anthropic, effort)
                if self.config.max_output_tokens.is_none() && refusal.mentions(&["max_tokens"]) =>
            {
                let tried = tuning.max_output_tokens.or(self.wire.output_limit(None, effort));
                let lower = tried.map(|n| n / 2).filter(|n| *n >= LOWEST_DEFAULT_OUTPUT_LIMIT);
                tuning.max_output_tokens = lower.or(tuning.max_output_tokens);
                return lower.is_some();
            }
            _ => return false,
        }
        true
    }

    /// Stops offering the MCP tools whose schemas the provider has refused, and says whether there were any.
    fn leave_out_tools(&mut self, refusal: &Failure) -> bool {
        let Some(template) = &self.template else { return false };
        let names: Vec<_> = match blamed_tool(refusal, &template.tools) {
            Some(tool) => vec![tool.name.clone()],
            // Not all say which failed: local servers compile all the schemas into one grammar.
            None if refusal.mentions(&GRAMMAR_WORDS) || blames_some_tool(refusal) => {
                let tools = template.tools.iter().filter(|tool| is_from_mcp(tool));
                tools.map(|tool| tool.name.clone()).collect()
            }
            None => Vec::new(),
        };
        if names.is_empty() {
            return false;
        }
        let (list, why) = (names.join("`, `"), &refusal.message);
        self.notice(format!("`{list}` was left out of the tools, for the provider said: {why}"));
        self.tuning.refused_tools.extend(names);
        true
    }
}

fn blames_some_tool(refusal: &Failure) -> bool {
    refusal.mentions(&["schema"])
        && refusal.mentions(&["tool", "function"])
        && !refusal.mentions(&TOOL_POSITIONS)
}

/// The tool from an MCP server that an error names. If one of the host's own is refused, the fault
/// is ours or the server's, and working on without it would hide that.
fn blamed_tool<'a>(refusal: &Failure, tools: &'a [ToolDefinition]) -> Option<&'a ToolDefinition> {
    let is_named = |tool: &&ToolDefinition| {
        let name = tool.name.to_lowercase();
        ["'", "\"", "`"].iter().any(|mark| refusal.clues.contains(&format!("{mark}{name}{mark}")))
    };
    let by_position = || {
        let rest = TOOL_POSITIONS.iter().find_map(|start| refusal.clues.rsplit_once(start))?.1;
        let digits = rest.split(|c: char| !c.is_ascii_digit()).next()?;
        tools.get(digits.parse::<usize>().ok()?)
    };
    let by_name =
        tools.iter().filter(|_| refusal.mentions(&["schema", "parameters"])).find(is_named);
    by_name.or_else(by_position).filter(|tool| is_from_mcp(tool))
}

/// The level for a budget, or the budget for a level.
fn other_form_of(effort: &str) -> String {
    let [.., highest] = BUDGETS;
    if let Ok(asked) = effort.parse::<u32>() {
        let (level, _) =
            BUDGETS.into_iter().find(|(_, budget)| asked <= *budget).unwrap_or(highest);
        return level.into();
    }
    let (_, budget) = BUDGETS.into_iter().find(|(level, _)| *level == effort).unwrap_or(highest);
    budget.to_string()
}
