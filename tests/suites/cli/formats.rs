//! What an earlier release stored still opens. A fixture is never edited; a new format gets a new one.

use std::path::Path;

use moorline_e2e::scene::{Json, Scene};
use moorline_fake_provider::Reply;
use serde_json::json;

use super::tool_results;

/// It ran one turn, and was killed in the first of two calls of its second.
const FORMAT_1_TASK: &str = "c149219573bf2cd3/a4cff4da139b12cbc5d938c6fcc3eba3";

#[test]
fn a_task_of_format_1_resumes_and_rewinds() {
    let mut scene = Scene::new([Reply::text("second answer")]);
    scene.set_env("MOORLINE_BASE_URL", scene.fake.url());
    let archive = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/format-1.tar.gz");
    scene.finish(scene.command("tar").args(["-C", "..", "-xzf"]).arg(archive)).exited(0);

    scene.json(&["wait", FORMAT_1_TASK, "-C", "."], 0).has(json!({"result": "second answer"}));
    assert_eq!(scene.read("log"), "zero\none\ntwo\nthree\n");
    assert!(tool_results(&scene)[1].contains("interrupted"));
    scene.json(&["inbox", FORMAT_1_TASK], 0)["messages"][0]
        .has(json!({"text": "a second message", "state": "succeeded"}));

    scene.json(&["rewind", FORMAT_1_TASK], 0);
    assert_eq!(scene.read("log"), "zero\n");
}
