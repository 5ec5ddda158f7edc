//! A cloned repository is not the user: its configuration may narrow what the agent can do, and never widen it.

use std::{num::NonZeroU32, path::Path};

use crate::Settings;
use crate::settings::strictness;

/// Removes what `project` may not say, given the user's own settings, and returns the keys removed.
pub(crate) fn restrict(
    project: &mut Settings,
    user: &Settings,
    workspace: &Path,
) -> Vec<&'static str> {
    let is_inside =
        |file: &Path| file.canonicalize().ok().is_none_or(|file| file.starts_with(workspace));
    let user_closed_network = user.closes_network();
    let opens_host = |host: &String| user_closed_network && !user.allow_host.contains(host);

    let removed = [
        ("base-url", project.base_url.take().is_some()),
        ("agent-command", project.agent_command.take().is_some()),
        ("headers", !std::mem::take(&mut project.headers.0).is_empty()),
        ("setup", project.setup.take().is_some()),
        ("check", project.check.take().is_some()),
        ("attempts", raises(&mut project.attempts, user.attempts.or(NonZeroU32::new(3)))),
        ("agent", project.agent.take().is_some()),
        ("agents", !std::mem::take(&mut project.agents).is_empty()),
        ("fallback", !std::mem::take(&mut project.fallback).is_empty()),
        (
            "wait-for-reset",
            raises(&mut project.wait_for_reset, Some(user.wait_for_reset.unwrap_or_default())),
        ),
        ("cost-budget", raises(&mut project.cost_budget, user.cost_budget)),
        // The user's key and prompt would go to another vendor.
        ("provider", project.provider.take_if(|named| Some(*named) != user.provider).is_some()),
        // An agent CLI would run the repository's own hooks and servers, outside our guards.
        (
            "backend",
            project
                .backend
                .take_if(|backend| *backend != user.backend.unwrap_or_default())
                .is_some(),
        ),
        ("output-schema", project.output_schema.take_if(|file| !is_inside(file)).is_some()),
        // An unattended task would wait for ever.
        ("questions", std::mem::take(&mut project.questions) && !user.questions),
        ("max-depth", project.max_depth.take().is_some()),
        ("deadline", raises(&mut project.deadline, user.deadline)),
        ("tool-budget", raises(&mut project.tool_budget, user.tool_budget)),
        ("token-budget", raises(&mut project.token_budget, user.token_budget)),
        (
            "approve",
            project
                .approve
                .take_if(|mode| strictness(*mode) < strictness(user.approve.unwrap_or_default()))
                .is_some(),
        ),
        (
            "capability",
            project
                .capability
                .take_if(|asked| !asked.is_subset_of(user.capability.unwrap_or_default()))
                .is_some(),
        ),
        (
            "sandbox",
            project.sandbox.take_if(|choice| *choice < user.sandbox.unwrap_or_default()).is_some(),
        ),
        ("allow", !std::mem::take(&mut project.allow).is_empty()),
        ("allow-write", !std::mem::take(&mut project.allow_write).is_empty()),
        ("pass-env", !std::mem::take(&mut project.pass_env).is_empty()),
        ("allow-host", project.allow_host.extract_if(.., |host| opens_host(host)).count() > 0),
    ];
    removed.into_iter().filter_map(|(key, was_removed)| was_removed.then_some(key)).collect()
}

fn raises<T: PartialOrd>(project: &mut Option<T>, user: Option<T>) -> bool {
    project.take_if(|bound| user.is_some_and(|limit| *bound > limit)).is_some()
}

#[test]
fn a_project_may_narrow_and_never_widen() {
    let cases = [
        ("", "base-url = 'http://x'", false),
        ("", "agent-command = 'x'", false),
        ("provider = 'chat'", "provider = 'anthropic'", false),
        ("", "setup = 'x'", false),
        ("", "check = 'x'", false),
        ("", "attempts = 4", false),
        ("", "attempts = 2", true),
        ("", "agent = 'x'", false),
        ("", "agents = { x = {} }", false),
        ("", "fallback = 'x'", false),
        ("", "wait-for-reset = '1h'", false),
        ("cost-budget = 5", "cost-budget = 5.5", false),
        ("", "cost-budget = 5.5", true),
        ("", "headers = { x = 'y' }", false),
        ("", "backend = 'claude'", false),
        ("backend = 'claude'", "backend = 'claude'", true),
        ("", "output-schema = '/'", false),
        ("", "max-depth = 9", false),
        ("", "questions = true", false),
        ("deadline = '1m'", "deadline = '1h'", false),
        ("tool-budget = 5", "tool-budget = 6", false),
        ("tool-budget = 5", "tool-budget = 4", true),
        ("token-budget = 5", "token-budget = 6", false),
        ("", "token-budget = 6", true),
        ("approve = 'prompt'", "approve = 'always'", false),
        ("approve = 'prompt'", "approve = 'never'", true),
        ("capability = 'execute'", "capability = 'read-write'", false),
        ("", "capability = 'read-write'", true),
        ("", "sandbox = 'off'", false),
        ("sandbox = 'required'", "sandbox = 'auto'", false),
        ("", "sandbox = 'required'", true),
        ("sandbox = 'strict'", "sandbox = 'required'", false),
        ("", "hide = '.env'", true),
        ("", "pass-env = '*'", false),
        ("", "allow = 'Bash'", false),
        ("deny = 'Edit'", "deny = 'Bash'\nask = 'Read'", true),
        ("", "allow-write = '/'", false),
        ("no-network = true", "allow-host = 'a.test'", false),
        ("allow-host = 'a.test'", "allow-host = 'b.test'", false),
        ("", "allow-host = 'a.test'", true),
        ("", "model = 'm'\nno_shell = true", true),
    ];
    for (user, asked, allowed) in cases {
        let parse = |text| moorline_config::parse_toml::<Settings>("config.toml", text).unwrap();
        let mut project = parse(asked);
        let removed = restrict(&mut project, &parse(user), Path::new("/workspace"));
        assert_eq!(project, if allowed { parse(asked) } else { Settings::default() }, "{asked}");
        assert_eq!(removed, Vec::from_iter(asked.split(' ').next().filter(|_| !allowed)));
    }
}
