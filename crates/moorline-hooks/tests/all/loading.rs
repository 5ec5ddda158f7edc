use std::fs;

use moorline_hooks::{Hook, HookEvent, HookRegistry, HookSet, Origin};

fn load(files: &[(&str, &str)]) -> HookRegistry {
    let (folder, mut registry) = (tempfile::tempdir().unwrap(), HookRegistry::new());
    for (name, text) in files {
        fs::write(folder.path().join(name), text).unwrap();
    }
    registry.load(folder.path(), Origin::Project);
    registry.load(&folder.path().join("missing"), Origin::User);
    registry
}

fn names(set: &HookSet) -> Vec<&str> {
    set.hooks().iter().map(Hook::name).collect()
}

#[test]
fn a_folder_is_merged_in_order_around_a_bad_file() {
    let registry = load(&[
        ("c.json", r#"{"hooks": {"Stop": [{"hooks": [{"type": "prompt"}, {"command": "c"}]}]}}"#),
        ("b.json", "{"),
        ("a.json", "\u{feff}{\r\n// why\r\n\"hooks\": [{\"command\": [\"a\",],},],}"),
        ("notes.txt", "{"),
    ]);
    assert_eq!(names(&registry.snapshot()), ["a", "c"]);
    let [bad, partial] = registry.errors() else { panic!("{:?}", registry.errors()) };
    assert!(bad.path.ends_with("b.json") && partial.message.contains("`prompt`"));
}

#[test]
fn mistakes_name_their_line_and_cause() {
    for (hook, cause) in [
        (r#"{"command": "a b"}"#, "must be a list"),
        (r#"{"command": []}"#, "must be a list"),
        (r#"{"command": ["a"], "event": "later"}"#, "unknown variant `later`"),
        (r#"{"command": ["a"], "matcher": "("}"#, "not a regular expression"),
        (r#"{"command": ["a"], "timeout_s": -1}"#, "positive"),
        (r#"{"command": ["a"], "mathcer": "x"}"#, "unknown field `mathcer`"),
    ] {
        let registry = load(&[("h.json", &format!("{{\"hooks\": [\n\n{hook}]}}"))]);
        let error = registry.errors()[0].to_string();
        assert!(error.contains("h.json:3:") && error.contains(cause), "{error}");
    }
    let newer = load(&[("h.json", r#"{"schema": 2, "hooks": []}"#)]);
    assert!(newer.errors()[0].message.contains("schema 2"));
}

#[test]
fn a_snapshot_does_not_change_and_survives_storage() {
    let settings =
        r#"{"hooks": {"PreToolUse": [{"matcher": "B.*", "hooks": [{"command": "a"}]}]}}"#;
    let mut registry = load(&[("a.json", settings)]);
    let before = registry.snapshot();
    registry.add(Hook::new("b", HookEvent::Stop, ["b"]));
    assert_eq!((names(&before), names(&registry.snapshot())), (vec!["a"], vec!["a", "b"]));

    let stored = serde_json::to_string(&before).unwrap();
    assert_eq!(serde_json::from_str::<HookSet>(&stored).unwrap(), before);
    assert!(
        serde_json::from_str::<HookSet>(&stored.replace("\"format\":1", "\"format\":2")).is_err()
    );
}
