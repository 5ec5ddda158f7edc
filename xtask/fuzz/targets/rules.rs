//! The first line is a rule, and the rest is what a call acts on. No text makes the parser or a judgement panic, a rule
//! reads back as it is stored, and an allow rule never beats the same rule as a denial.
#![no_main]

use moorline_backend::{Action, ToolCall, Verdict};
use moorline_policy::{Place, Rule, Rules, git_commands};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let (rule, subject) = text.split_once('\n').unwrap_or((text, ""));
    git_commands(subject);
    let Ok(rule) = rule.parse::<Rule>() else { return };
    assert_eq!(rule.to_string().parse::<Rule>().ok().as_ref(), Some(&rule));

    let allowing = Rules::new().allow(rule.clone());
    let both = allowing.clone().deny(rule);
    let place = Place::new("/no such folder");
    for action in [
        Action::run(subject),
        Action::edit([subject]),
        Action::read([subject]),
        Action::fetch(Some(subject.into())),
        Action::mcp("server", subject),
    ] {
        let call = ToolCall::new("1", "tool", Default::default()).with_action(action);
        allowing.judge(&call, &place);
        assert_ne!(both.judge(&call, &place), Verdict::Allow, "{call:?}");
    }
});
