#![allow(clippy::unwrap_used, missing_docs)]

use std::{fs, os::unix::fs::symlink};

use moorline_backend::{Action, ToolCall, Verdict};
use moorline_policy::{Place, Rule, Rules};
use serde_json::json;

fn rule(text: &str) -> Rule {
    text.parse().unwrap()
}

fn call(action: Action) -> ToolCall {
    ToolCall::new("1", "tool", json!({})).with_action(action)
}

fn place() -> Place {
    let mut place = Place::new("/nowhere/work");
    place.home = Some("/nowhere/home".into());
    place
}

#[track_caller]
fn check_denies(text: &str, action: impl Fn(&str) -> Action, caught: &[&str], passed: &[&str]) {
    let rules = Rules::new().deny(rule(text));
    let is_denied =
        |it: &&&str| matches!(rules.judge(&call(action(it)), &place()), Verdict::Deny(_));
    assert_eq!(
        Vec::from_iter(caught.iter().filter(|it| !is_denied(it))),
        [&""; 0],
        "{text} missed"
    );
    assert_eq!(Vec::from_iter(passed.iter().filter(is_denied)), [&""; 0], "{text} caught");
}

fn run(command: &str) -> Action {
    Action::run(command)
}

#[test]
fn a_deny_rule_finds_its_command_wherever_a_shell_would_run_it() {
    let caught = [
        "git push",
        "  git   push  origin main",
        "make && git push; echo done",
        "true || git push &",
        "make\ngit push",
        "echo $(git push) `date`",
        "echo \"`git push`\"",
        "cat <(git push)",
        "(cd x; git push)",
        "if true; then git push; fi",
        "for r in a b; do git push $r; done",
        "f() { git push; }; f",
        "X=1 git push",
        "env -u Y X=1 git push",
        "sudo -u me timeout -s KILL 5 nice -n 3 git push",
        "echo origin | xargs -n 1 git push",
        "bash -lc 'cd x && git push'",
        "bash -euo pipefail -c \"sh -c 'git push'\"",
        "eval git push",
        "bash <<EOF\ngit push\nEOF",
        "sh <<< 'git push'",
        "find . -name x -exec git push \\;",
        "/usr/bin/git push",
        "git -C repo -c a=b --no-pager push",
        "'git' \"push\" -f",
        "\\git pu''sh",
        "git \\\n push",
        "git 2>/dev/null push",
        "git push\nif then (",
    ];
    let passed = [
        "git pushy",
        "git status",
        "echo git push",
        "echo 'a; git push'",
        "git commit -m 'git push later'",
        "cat <<'EOF'\ngit push\nEOF",
        "# git push",
        "command -v git push",
    ];
    for text in
        ["Bash(git push *)", "Bash(git push:*)", "Bash(git push: *)", " Bash( git  push * ) "]
    {
        check_denies(text, run, &caught, &passed);
    }
    check_denies("Bash(git status)", run, &["git status; echo"], &["git status -s"]);
    check_denies("Bash(curl * | sh)", run, &["curl x | sh"], &["curl x"]);
    check_denies("Bash(git * --force)", run, &["git push origin --force"], &["git push"]);
    check_denies("Bash", run, &["ls", ""], &[]);
}

#[test]
fn an_allow_rule_must_cover_every_part() {
    let texts =
        ["Bash(git status *)", "Bash(npm test)", "Bash(find *)", "Edit(/logs/**)", "Bash(a | b)"];
    let rules = texts.into_iter().map(rule).fold(Rules::new(), Rules::allow);
    for (command, is_allowed) in [
        ("git status", true),
        ("git status -s && npm test 2>&1 >/dev/null", true),
        ("CI=1 timeout 60 npm test", true),
        ("env CI=1 bash -c 'npm test; git status'", true),
        ("npm test > logs/out", true),
        ("a | b", true),
        ("find . -name x", true),
        ("npm test -- x", false),
        ("git status; rm -r x", false),
        ("git status $(rm x)", false),
        ("git status > ~/.bashrc", false),
        ("npm test > logs/$X", false),
        ("bash -c 'npm test; rm x'", false),
        ("find . -exec rm {} +", false),
        ("PATH=. npm test", false),
        ("env LD_PRELOAD=x npm test", false),
        ("./git status", false),
        ("git -c core.fsmonitor=x status", false),
        ("git status 'unclosed", false),
        ("export X=1; git status", false),
        ("", false),
    ] {
        assert_eq!(
            rules.judge(&call(run(command)), &place()) == Verdict::Allow,
            is_allowed,
            "{command}"
        );
    }
}

#[test]
fn paths_are_as_in_a_gitignore() {
    let read = |path: &str| Action::read([path]);
    check_denies(
        "Read(./.env)",
        read,
        &[".env", "a/../.env", "/nowhere/work/.env"],
        &["a/.env", ".envrc"],
    );
    check_denies("Read(.env)", read, &[".env", "a/b/.env"], &["env"]);
    check_denies("Read(*.pem)", read, &["a/k.pem"], &["k.pem.txt"]);
    check_denies("Read(secrets/**)", read, &["secrets", "secrets/a/b", "x/secrets/a"], &["secret"]);
    check_denies("Read(~/.ssh/**)", read, &["/nowhere/home/.ssh/id"], &[".ssh/id"]);
    check_denies("Read(//etc/shadow)", read, &["/etc/shadow"], &["etc/shadow"]);
    check_denies("Read(../other/)", read, &["/nowhere/other/a"], &["other/a"]);
    check_denies("Read(./.env)", |path| Action::search([path]), &[".env"], &["src"]);
    let edit = |path: &str| Action::edit(["harmless", path]);
    check_denies("Edit(/src/**)", edit, &["src/a", "./src/b/c"], &["lib/src/a", "srcs"]);
    check_denies("Write(/src/*.rs)", edit, &["src/a.rs"], &["src/a/b.rs"]);
    check_denies("Read(./.env)", edit, &[".env"], &[]);
    check_denies("Edit(/src/**)", read, &[], &["src/a"]);
}

#[test]
fn path_rules_see_the_files_of_common_commands() {
    let caught = [
        "cat .env",
        "sed -n 1,9p ./.env",
        "cd a && head ../.env",
        "wc < .env",
        ". $PWD/.env",
        "cp .env x",
    ];
    check_denies(
        "Read(./.env)",
        run,
        &caught,
        &["ls .env", "grep .env .gitignore", "echo .env >> .gitignore"],
    );
    let caught =
        ["echo x >> src/a", "rm -r src", "sed -i s/a/b/ src/a", "cd src; touch a", "cp x src/a"];
    check_denies("Edit(/src/**)", run, &caught, &["cat src/a", "cp src/a x"]);
    let caught = [
        "git mv a src/a",
        "find src -name a -delete",
        "perl -pi -e s/a/b/ src/a",
        "touch ../src/a",
    ];
    check_denies("Edit(/src/**)", run, &caught, &["(cd src; ls); touch a", "find src -name a"]);
    check_denies(
        "Edit(/src/**)",
        |line| Action::run_in(line, Some("src".into())),
        &["touch a"],
        &["touch ../a"],
    );
    check_denies("NotebookEdit", |path| Action::edit([path]), &[], &["a"]);
    check_denies("Edit", run, &[], &["echo x > a"]);
}

#[test]
fn links_and_globs_are_followed() {
    let top = tempfile::tempdir().unwrap();
    fs::create_dir(top.path().join("src")).unwrap();
    fs::write(top.path().join(".env"), "").unwrap();
    symlink("../.env", top.path().join("src/link")).unwrap();
    let judge = |rules: &Rules, action| rules.judge(&call(action), &Place::new(top.path()));
    let denying = Rules::new().deny(rule("Read(./.env)"));
    for action in [Action::read(["src/link"]), run("cat .e*")] {
        assert_eq!(
            judge(&denying, action),
            Verdict::Deny("Denied by the rule `Read(./.env)`.".into())
        );
    }
    assert_eq!(judge(&denying, run("cat *")), Verdict::Pass);
    let allowing = Rules::new().allow(rule("Edit(/src/**)"));
    assert_eq!(judge(&allowing, Action::edit(["src/new"])), Verdict::Allow);
    assert_eq!(judge(&allowing, Action::edit(["src/link"])), Verdict::Pass);
}

#[test]
fn other_tools_go_by_name() {
    let mcp = |name: &str| Action::of_mcp_tool(name).unwrap();
    check_denies("mcp__git", mcp, &["mcp__git__push"], &["mcp__github__push"]);
    check_denies("mcp__my-db__drop-it", mcp, &["mcp__my_db__drop_it"], &[]);
    check_denies("mcp__git__*", mcp, &["mcp__git__push"], &["mcp__github__push"]);
    check_denies("mcp__git__push", mcp, &["mcp__git__push"], &["mcp__git__pull"]);
    let fetch = |url: &str| Action::fetch(Some(url.into()));
    check_denies(
        "WebFetch(domain:a.test)",
        fetch,
        &["https://A.test./x"],
        &["https://b.test/a.test"],
    );
    check_denies("WebSearch", |_| Action::fetch(None), &[""], &[]);
    check_denies("Agent", |_| Action::Spawn, &[""], &[]);
    check_denies("tool", |_| Action::Other, &[""], &[]);
    assert_eq!(
        Rules::new().allow(rule("*")).judge(&call(Action::ask([])), &place()),
        Verdict::Pass
    );
}

#[test]
fn deny_beats_ask_beats_allow_also_when_stored() {
    let above = Rules::new().deny(rule("Edit(/work/lock)"));
    let rules = Rules::new().allow(rule("Edit")).ask(rule("Edit(lock*)")).and(above, "..");
    let rules: Rules = serde_json::from_value(json!(rules)).unwrap();
    let judge = |path| rules.judge(&call(Action::edit([path])), &place());
    assert!(matches!(
        [judge("a"), judge("locks"), judge("lock")],
        [Verdict::Allow, Verdict::Ask(_), Verdict::Deny(_)]
    ));
}

#[test]
fn a_rule_that_could_never_match_is_refused() {
    for (text, words) in [
        ("Bash(git push", "must be `Tool` or"),
        ("Bash(rm *), Read(.env)", "must be `Tool` or"),
        ("git push", "must be `Tool` or"),
        ("", "must be `Tool` or"),
        ("bash(git push)", "did you mean `Bash`"),
        ("Bsah", "did you mean `Bash`"),
        ("Ｂａｓｈ", "did you mean `Bash`"),
        ("Ｂａｓｈ(git push *)", "did you mean `Bash`"),
        ("ｍｃｐ__docs", "did you mean `mcp__docs`"),
        ("Reed(.env)", "did you mean `Read`"),
        ("Terminal(rm *)", "has a pattern"),
        ("Read([a)", "bad path"),
    ] {
        let error = text.parse::<Rule>().unwrap_err().to_string();
        assert!(error.contains(words), "{text}: {error}");
    }
}

#[test]
fn deep_nesting_is_judged_without_overflow() {
    let nested = format!("{}git push{}", "$(".repeat(5_000), ")".repeat(5_000));
    check_denies(
        "Bash(git push *)",
        run,
        &[&nested, &format!("{}git push", "eval ".repeat(7))],
        &[],
    );
}

#[test]
fn a_rule_is_about_the_same_path_in_a_project_and_its_copy() {
    let mut place = place();
    place.copy = Some(moorline_policy::CopiedProject::new("/nowhere/home/project", &place.folder));
    let judge = |rules: Rules, command| rules.judge(&call(Action::run_in(command, None)), &place);
    for (text, command, is_denied) in [
        ("Read(~/project/secret)", "cat secret", true),
        ("Edit(//nowhere/home/project/src/**)", "rm src/a", true),
        ("Edit(/nowhere/home/project/src/**)", "rm src/a", true),
        ("Read(./secret)", "cat /nowhere/home/project/secret", true),
        ("Read(../beside/**)", "cat /nowhere/home/beside/a", true),
        ("Read(~/project/secret)", "cat other", false),
    ] {
        let verdict = judge(Rules::new().deny(rule(text)), command);
        assert_eq!(matches!(verdict, Verdict::Deny(_)), is_denied, "{text}: {command}");
    }
    let edit = |text, path: &str| {
        Rules::new().allow(rule(text)).judge(&call(Action::edit([path])), &place)
    };
    assert_eq!(edit("Edit(~/project/src/**)", "src/a"), Verdict::Allow);
    assert_eq!(edit("Edit(./src/**)", "/nowhere/home/project/src/a"), Verdict::Pass);
}

#[test]
fn allowing_a_search_tool_allows_no_read() {
    let judge = |action| Rules::new().allow(rule("Grep")).judge(&call(action), &place());
    assert_eq!(judge(Action::search(["a"])), Verdict::Allow);
    assert_eq!(judge(Action::read(["a"])), Verdict::Pass);
}

#[test]
fn a_line_past_a_limit_is_refused_by_any_rule_that_could_catch_a_command() {
    let within = ["env ".repeat(16) + "ls", "eval ".repeat(8) + "ls", "cd a; cat b; ".repeat(200)];
    let past = [
        "env ".repeat(17) + "ls",
        "env ".repeat(17) + "ls; )",
        format!("find -exec {} ls +", "env ".repeat(17)),
        "eval ".repeat(9) + "ls",
        "echo $(".repeat(5000) + &")".repeat(5000),
        "cat <(".repeat(5000) + &")".repeat(5000),
        "echo $(".repeat(5000) + &"a;".repeat(6000),
        "cd a; cat b; ".repeat(3000),
        "ls; ".repeat(20_000),
        format!("rm {}", "a ".repeat(60_000)),
    ];
    let judge = |rules: &Rules, line: &str| rules.judge(&call(run(line)), &place());
    for text in ["Bash(touch *)", "Read(.env)"] {
        let (denying, asking) = (Rules::new().deny(rule(text)), Rules::new().ask(rule(text)));
        for line in &within {
            assert_eq!(judge(&denying, line), Verdict::Pass, "{line:.60}");
        }
        for line in &past {
            let verdict = judge(&denying, line);
            assert!(
                matches!(&verdict, Verdict::Deny(why) if why.contains("Split it")),
                "{line:.60}: {verdict:?}"
            );
        }
        assert!(matches!(judge(&asking, &past[0]), Verdict::Ask(_)));
    }
    let unrelated = Rules::new().deny(rule("WebSearch")).allow(rule("Bash(env *)"));
    assert_eq!(judge(&unrelated, &past[0]), Verdict::Pass);
    check_denies(
        "Bash(touch *)",
        run,
        &[&("env ".repeat(16) + "touch a"), &("eval ".repeat(8) + "touch a")],
        &[],
    );
}

#[test]
fn a_path_that_is_longer_than_any_files_is_refused_briefly() {
    assert!(format!("Read({})", "a*".repeat(2048)).parse::<Rule>().is_ok());
    let error = format!("Read({})", "a*".repeat(200_000)).parse::<Rule>().unwrap_err().to_string();
    assert!(error.ends_with("has a path of over 4096 bytes") && error.len() < 200, "{error}");
}

#[test]
fn a_deny_rule_whose_own_path_goes_through_a_link_guards_what_that_leads_to() {
    let scratch = tempfile::tempdir().unwrap();
    let home = scratch.path().canonicalize().unwrap();
    fs::create_dir_all(home.join("project/docs")).unwrap();
    symlink("project", home.join("link")).unwrap();
    symlink("docs", home.join("project/manual")).unwrap();
    let mut place = Place::new(home.join("project"));
    place.home = Some(home.clone());
    let mut in_copy = Place::new("/nowhere/copy");
    in_copy.home = Some(home.clone());
    in_copy.copy = Some(moorline_policy::CopiedProject::new(&place.folder, &in_copy.folder));

    let absolute = format!("Read(/{}/link/docs/a)", home.display());
    for text in [&*absolute, "Read(~/link/docs/**)", "Read(~/link/*/a)", "Read(./manual/a)"] {
        for place in [&place, &in_copy] {
            let catches = |command| rule(text).catches(&call(run(command)), place);
            assert_eq!((catches("cat docs/a"), catches("cat b")), (true, false), "{text}");
        }
    }
}

#[test]
fn the_files_that_redirections_name_count_towards_the_limit() {
    let folder = tempfile::tempdir().unwrap();
    (0..1000).for_each(|name| std::fs::write(folder.path().join(name.to_string()), "").unwrap());
    let line = format!("cat {}", "< * ".repeat(51));
    let rules = Rules::new().deny(rule("Bash(touch *)"));
    let verdict = rules.judge(&call(run(&line)), &Place::new(folder.path()));
    assert!(matches!(&verdict, Verdict::Deny(why) if why.contains("Split it")), "{verdict:?}");
}
