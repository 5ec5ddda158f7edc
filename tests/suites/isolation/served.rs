//! `serve --isolate`.

use moorline_e2e::{
    scene::Json,
    served::{Served, message, say},
};
use serde_json::json;

use super::last_output;
use crate::rewind::{REPO, obedient, sh};

#[test]
fn contexts_share_no_files_and_each_keeps_its_own() {
    let scene = obedient(REPO);
    let server = Served::start(&scene, &["--isolate"]);
    let upload = json!([{"kind": "text", "text": "$echo one > mine"}, {"raw": "aGk=", "filename": "up.txt"}]);
    let first = server.result("message/send", message("one", "m", upload)).text("id");
    let look = "$cat mine .moorline/uploads/*/up.txt 2>/dev/null; echo .";
    server.result("message/send", say("two", look));
    assert_eq!(last_output(&scene).trim(), ".");

    scene.json(&["land", &first, "--branch", "one"], 0);
    server.result("message/send", say("one", look));
    assert_eq!(last_output(&scene).trim(), "one\nhi.");
    assert_eq!(sh(&scene, "ls -A; git ls-tree --name-only one"), ".git\na\na\nmine\n");
}
