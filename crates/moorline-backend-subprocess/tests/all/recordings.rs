//! What the pinned agents printed for one script: text and a write, a command, and an answer.

use moorline_backend::Usage;
use moorline_backend_subprocess::{Claude, Codex, Gemini, dialect::Dialect};

use crate::support::{Stub, outline, result_of};

async fn check(dialect: impl Dialect, model: Option<&str>) {
    let file = format!("{}/tests/fixtures/{}.jsonl", env!("CARGO_MANIFEST_DIR"), dialect.name());
    let stub = Stub::replaying(dialect, &std::fs::read(file).unwrap());
    let mut spec = stub.spec();
    spec.model = model.map(Into::into);
    let events = stub.events(spec).await.unwrap();
    let call = "tool_use reply_complete tool_started tool_result";
    assert_eq!(
        outline(&events),
        format!(
            "init user_message assistant_text {call} {call} assistant_text reply_complete result"
        )
    );
    let result = result_of(&events);
    assert_eq!(
        (&result.text[..], result.usage, result.num_turns),
        ("All done.", Usage::new(300, 30), 3)
    );
}

#[tokio::test]
async fn every_agent_gives_the_same_events() {
    check(Claude, None).await;
    check(Codex, None).await;
    check(Gemini, None).await;
    #[cfg(feature = "acp")]
    check(moorline_backend_subprocess::Acp, Some("gemini-2.5-flash")).await;
}
