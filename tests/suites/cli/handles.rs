//! Naming a task, attaching files, and streaming records.

use std::fs;

use moorline_e2e::{
    binary,
    scene::{Json, Scene, json_lines},
};
use serde_json::json;

use super::echo_scene;

/// One red pixel.
pub(super) const PNG: &[u8] = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\x01\0\0\0\x01\x08\x02\0\0\0\x90wS\xde\0\0\0\x0cIDATx\x9cc\xf8\xcf\xc0\0\0\x03\x01\x01\0\xc9\xfe\x92\xef\0\0\0\0IEND\xaeB`\x82";

fn write_by_hand(scene: &Scene, task: &str) {
    let meta = json!({"id": task, "workspace": scene.workspace(), "prompt": "by hand"});
    fs::create_dir_all(scene.task_folder(task)).unwrap();
    fs::write(scene.task_folder(task).join("meta.json"), meta.to_string()).unwrap();
}

#[test]
fn a_prefix_names_a_task_unless_it_fits_several() {
    let scene = echo_scene();
    let tasks = [("1", "abcd1"), ("2", "abcd2")].map(|(key, id)| format!("{key:0<16}/{id:0<32}"));
    tasks.iter().for_each(|task| write_by_hand(&scene, task));
    for prefix in ["abcd2", "ABCD20", "2000000000000000/abcd"] {
        scene.json(&["inbox", prefix], 0).has(json!({"task": tasks[1]}));
    }
    let refused = scene.run(&["cancel", "abcd"]).exited(2);
    assert!(tasks.iter().all(|task| refused.stderr.contains(task)), "{refused:?}");
    scene.run(&["show", "abc"]).complained(2, "first 4 or more digits");
    scene.json(&["show", "ffff"], 1).has(json!({"code": "not_found"}));
}

#[test]
fn last_is_this_workspaces_newest_task_with_no_parent() {
    let scene = echo_scene();
    scene.json(&["wait", "last"], 1).has(json!({"code": "not_found"}));
    let parent = scene.record("the first", &[]);
    scene.finish(scene.spawn("a child", &[]).env("MOORLINE_TASK_ID", &parent)).exited(0);
    scene.record("elsewhere", &["-C", "../home"]);
    scene.json(&["wait", "last"], 0).has(json!({"task": parent}));
    scene.json(&["-c", "the second"], 0).has(json!({"result": "re: the second"}));
    scene.json(&["show", "last"], 0).has(json!({"continues": parent}));
}

#[test]
fn text_and_pictures_are_attached() {
    let scene = echo_scene();
    scene.write("saved by notepad.txt", [0xff, 0xfe, b'h', 0, 0xe9, 0, b'\r', 0, b'\n', 0]);
    scene.write("shot", PNG);
    let flags = ["--json", "--attach", "saved by notepad.txt", "--attach", "-", "--attach", "shot"];
    let end = scene.start(&mut scene.spawn("look", &flags)).feed(b"piped\n").finish().object(0);
    let text = "re: look\n\n<attachment name=\"saved by notepad.txt\">\nhé\n</attachment>\n\n<attachment name=\"standard input\">\npiped\n</attachment>";
    end.has(json!({"result": text, "notices": []}));
    assert!(crate::agents::guards::latest_request(&scene).contains("data:image/png;base64,iVBOR"));
}

#[test]
fn what_cannot_be_attached_is_refused_before_a_task_is_made() {
    let scene = echo_scene();
    scene.write("program", b"\x7fELF\0\0");
    scene.write("torn.png", &PNG[..14]);
    scene.write("large", vec![b'x'; 11 << 20]);
    for (file, why) in [
        ("program", "neither text"),
        ("torn.png", "damaged"),
        ("large", "over the limit"),
        ("missing", "cannot read missing"),
        (".", "directory"),
    ] {
        scene.finish(&mut scene.spawn("look", &["--attach", file])).complained(2, why);
    }
    scene.finish(&mut scene.spawn("-", &["--attach", "-"])).complained(2, "only once");
    scene.json(&["list"], 0).has(json!({"tasks": []}));
}

#[test]
fn data_that_waits_on_a_pipe_gets_a_notice_and_stays_unread() {
    let scene = echo_scene();
    scene.write("data", "a diff");
    let (url, moorline) = (scene.fake.url(), binary("moorline"));
    let script = r#"{ "$0" "review it" --base-url "$1" --model m --json; cat >&2; } < data"#;
    let run =
        scene.finish(scene.command("sh").args(["-c", script]).arg(moorline).arg(url)).exited(0);
    assert!(
        json_lines(&run.stdout)[0]["notices"][0].as_str().unwrap().contains("`--attach -`"),
        "{run:?}"
    );
    assert_eq!(run.stderr, "a diff");
    let run = scene.start(&mut scene.spawn("review it", &[])).feed(b"a diff").finish();
    assert_eq!(run.stderr.matches("`--attach -`").count(), 1, "{run:?}");
}

#[test]
fn stream_json_prints_the_journal_and_then_the_object() {
    let scene = echo_scene();
    let run = scene.finish(&mut scene.spawn("go", &["--stream-json"])).exited(0);
    let end = scene.json(&["wait", "last"], 0);
    assert_eq!(json_lines(&run.stdout), [scene.journal(&end.text("task")), vec![end]].concat());
    assert_eq!(run.stderr, "");
    assert_eq!(scene.run(&["wait", "last", "--stream-json"]).exited(0).stdout, run.stdout);
    json_lines(&scene.run(&["wait", "ffff", "--stream-json"]).exited(1).stdout)[0]
        .has(json!({"code": "not_found"}));
}

#[test]
fn bash_completes_tasks_and_still_flags() {
    let scene = echo_scene();
    let task = scene.record("go", &[]);
    let script = r#"source <("$0" completions bash); COMP_WORDS=("$0" "$@"); COMP_CWORD=$#
        _moorline_with_tasks "$0" "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[*]}""#;
    let offers = |words: &[&str]| {
        scene
            .finish(scene.command("bash").args(["-c", script]).arg(binary("moorline")).args(words))
            .exited(0)
            .stdout
    };
    let short = &task[17..25];
    assert_eq!(offers(&["rewind", ""]), format!("last {short}\n"));
    assert_eq!(offers(&["spawn", "--continue", &short[..2]]), format!("{short}\n"));
    assert_eq!(offers(&["chat", "--continue", "=", &task[..19]]), format!("{task}\n"));
    assert_eq!(offers(&["rewind", "--dry"]), "--dry-run\n");
}
