//! `spawn --isolate` and `land`, through the real binary.

pub(crate) mod children;
mod landing;
mod served;

use std::path::Path;

use moorline_e2e::{
    IS_PORTABLE,
    scene::{Json, Scene},
};
use serde_json::{Value, json};

use crate::{
    cli::tool_results,
    rewind::{REPO, TREE, obedient, sh, task},
};

pub(crate) fn isolated(scene: &Scene, command: &str, flags: &[&str]) -> String {
    task(scene, &format!("${command}"), &[&["--isolate"], flags].concat())
}

fn folder(scene: &Scene, task: &str) -> String {
    scene.json(&["show", task], 0).text("folder")
}

pub(crate) fn last_output(scene: &Scene) -> String {
    tool_results(scene).pop().unwrap()
}

#[test]
#[cfg_attr(any(not(target_os = "linux"), moorline_portable), ignore = "needs the sandbox")]
fn an_isolated_task_commits_and_changes_nothing_of_the_users_or_a_siblings() {
    let scene = obedient(&format!("{REPO}; git gc -q; echo loose > a"));
    let sibling = folder(&scene, &isolated(&scene, "echo secret > mine", &[]));
    let state = || sh(&scene, &format!("find . {sibling} -type f -exec cksum {{}} + | sort"));
    let (before, user) = (state(), scene.workspace().display().to_string());
    let attempts = [
        format!("echo x > {user}/a"),
        format!("git -C {user} branch -m taken"),
        format!("git -C {user} config core.pager evil"),
        format!("echo x > {user}/.git/hooks/pre-commit"),
        format!("git push -q {user} HEAD:refs/heads/pushed"),
        format!("echo x > {sibling}/mine"),
        format!("cat {sibling}/mine"),
        format!("chmod 600 {user}/a"),
        format!("touch {sibling}/mine"),
        format!("chmod 700 ../../$(basename $(dirname {sibling}))"),
        "for pack in $(cat .git/objects/info/alternates)/pack/*.pack; do echo x >> $pack; done"
            .into(),
    ];
    let attempts =
        attempts.map(|attempt| format!("({attempt}) >/dev/null 2>&1 && echo DID;")).concat();
    let task = isolated(
        &scene,
        &format!("{attempts} cat a; git commit -qam two; git log --format=%s"),
        &[],
    );
    assert_eq!((last_output(&scene).trim(), state()), ("loose\ntwo\none", before));

    let settled = scene.json(&["wait", &task], 0);
    assert!(Path::new(&settled.text("folder")).starts_with(scene.path("data")));
    scene.json(&["list"], 0)["tasks"][0].has(json!({"task": task, "folder": settled["folder"]}));
}

#[test]
#[cfg_attr(any(not(target_os = "linux"), moorline_portable), ignore = "needs the sandbox")]
fn a_task_from_a_linked_worktree_cannot_switch_off_a_hook_of_the_main_one() {
    let scene = obedient(&format!(
        "{REPO}; git worktree add -q ../linked; install /dev/null .git/hooks/pre-push"
    ));
    let hook = scene.workspace().join(".git/hooks/pre-push");
    isolated(&scene, &format!("chmod -x {}", hook.display()), &["-C", "../linked"]);
    let output = last_output(&scene);
    assert!(output.contains("Read-only file system"), "{output}");
    assert_eq!(sh(&scene, "stat -c %a .git/hooks/pre-push"), "755\n");
}

#[test]
fn a_task_in_a_subfolder_sees_the_repository_and_lands_there() {
    let scene = obedient(&format!("{REPO}; mkdir sub; echo s > sub/s"));
    let task = isolated(
        &scene,
        "cat ../a > copy; git add -A .; git commit -qm two; git log --format=%s",
        &["-C", "sub"],
    );
    assert_eq!(last_output(&scene).trim(), "two\none");
    scene.json(&["land", &task], 0).has(json!({"paths": [{"path": "copy", "change": "created"}]}));
    assert_eq!(scene.read("sub/copy"), "one\n");

    let task = isolated(&scene, "echo built > ../lock", &["-C", "sub"]);
    assert!(scene.json(&["diff", &task], 0).to_string().contains("would land too: ../lock"));
    scene.json(&["land", &task], 0);
    assert_eq!(scene.read("lock"), "built\n");
}

#[test]
fn a_recorded_task_starts_from_the_workspace_as_it_was_at_the_spawn() {
    let scene = obedient(&format!("{REPO}; echo two > a; git commit -qam two; echo three > a"));
    let record = |flags: &[&str]| {
        scene
            .finish(scene.spawn("$cat a", flags).args(["--isolate", "--resumable", "--json"]))
            .object(0)
    };
    let (now, earlier) = (record(&[]), record(&["--from", "HEAD~"]));
    sh(&scene, "echo four > a; git commit -qam four");
    for (task, expected) in [(now, "three"), (earlier, "one")] {
        scene.json(&["wait", &task.text("task")], 0).has(json!({"folder": task.text("folder")}));
        assert_eq!(last_output(&scene).trim(), expected);
    }
    scene
        .finish(&mut scene.spawn("hi there", &["--isolate", "--from", "nowhere"]))
        .complained(2, "names no commit");
    scene
        .finish(&mut scene.spawn("hi there", &["--from", "HEAD"]))
        .complained(2, "needs --isolate");
    assert_eq!(scene.json(&["list"], 0)["tasks"].as_array().unwrap().len(), 2);
}

#[test]
fn set_up_runs_once_with_the_tasks_ports_and_does_not_land() {
    let scene = obedient(&format!(
        "{REPO}; printf '.env\\nbuilt\\n' > .gitignore; echo key > .env; echo .env > .worktreeinclude"
    ));
    let setup = ["--setup", "echo $MOORLINE_PORT >> built; echo x > lock"];
    let first =
        isolated(&scene, "cat .env; test $(cat built) = $MOORLINE_PORT && echo same", &setup);
    assert_eq!(last_output(&scene).trim(), "key\nsame");
    let second = task(
        &scene,
        "$grep -c $MOORLINE_PORT built; wc -l < built; echo b > b",
        &["--continue", &first],
    );
    assert_eq!(last_output(&scene).trim(), "1\n1");
    scene.json(&["land", &second], 0).has(json!({"paths": [{"path": "b", "change": "created"}]}));
}

#[test]
#[cfg_attr(any(not(target_os = "linux"), moorline_portable), ignore = "needs the sandbox")]
fn a_rule_for_the_top_of_the_repository_holds_in_a_subfolder() {
    let scene = obedient(&format!("{REPO}; mkdir .moorline web; touch web/key web/pin web/open"));
    scene.write(".moorline/config.toml", "deny = 'Read(/web/key)'");
    for isolation in [&[][..], &["--isolate"]] {
        let flags = [&["-C", "web", "--deny", "Read(/web/pin)"], isolation].concat();
        for (file, is_denied) in [("key", true), ("pin", true), ("open", false)] {
            task(&scene, &format!("$cat {file}"), &flags);
            assert_eq!(last_output(&scene).contains("Denied by the rule"), is_denied, "{file}");
        }
    }
}

#[test]
#[cfg_attr(any(not(target_os = "linux"), moorline_portable), ignore = "needs the sandbox")]
fn trust_rules_and_hidden_files_go_by_the_project() {
    let scene = obedient(&format!(
        "{REPO}; mkdir .moorline .claude; echo secret > hidden; echo .claude > .gitignore"
    ));
    let marker = scene.path("hook-ran");
    let hook = json!({"schema": 1, "hooks": [{"name": "h", "command": ["sh", "-c", format!("pwd >> {}; touch noted", marker.display())]}]});
    scene.write(".moorline/hooks.json", hook.to_string());
    scene.run(&["trust"]).exited(0);
    let first = isolated(&scene, "cat hidden", &["--hide", "hidden"]);
    assert!(!last_output(&scene).contains("secret"));
    assert_eq!(scene.read("../hook-ran"), format!("{}\n", scene.workspace().display()));
    assert!(Path::new(&folder(&scene, &first)).join("noted").exists());
    assert!(!scene.workspace().join("noted").exists());

    scene.write(
        ".claude/settings.local.json",
        json!({"permissions": {"deny": ["Bash(touch *)"]}}).to_string(),
    );
    task(&scene, "$touch x", &["--continue", &first]);
    assert!(last_output(&scene).contains("Bash(touch *)"), "{}", last_output(&scene));

    isolated(&scene, "cat a", &["--deny", &format!("Read(/{}/a)", scene.workspace().display())]);
    assert!(last_output(&scene).contains("Denied by the rule"), "{}", last_output(&scene));
}

#[test]
#[cfg_attr(any(not(target_os = "linux"), moorline_portable), ignore = "needs the sandbox")]
fn a_guards_scripts_are_the_projects_at_an_older_commit_and_where_they_are_ignored() {
    let commit = "git add -A; git commit -qm hooks";
    let scene = obedient(&format!(
        "{REPO}; mkdir tools; echo local > .gitignore; echo 'exit 0' > tools/old.sh; echo 'test -e local/lib && exec sh local/lib' > tools/loads.sh; {commit}"
    ));
    let scripts =
        [".claude/hooks/new.sh", "tools/old.sh", "local/deep/ignored.sh", "tools/loads.sh"];
    let hook = |script| json!({"type": "command", "command": format!("sh \"$CLAUDE_PROJECT_DIR\"/{script}")});
    let hooks = json!({"hooks": {"PreToolUse": [{"matcher": "Bash", "hooks": scripts.map(hook)}]}});
    scene.write(".claude/settings.json", hooks.to_string());
    for (number, script) in scripts[..3].iter().chain(&["local/lib"]).enumerate() {
        scene.write(
            script,
            format!("if grep -q word{number}; then echo refused{number} >&2; exit 2; fi"),
        );
    }
    sh(&scene, commit);

    for number in 0..2 * scripts.len() {
        if number == scripts.len() {
            scene.run(&["trust"]).exited(0);
        }
        let number = number % scripts.len();
        isolated(&scene, &format!("echo word{number}"), &["--from", "HEAD~1"]);
        assert!(
            last_output(&scene).contains(&format!("refused{number}")),
            "{}",
            last_output(&scene)
        );
    }
    let task = isolated(&scene, "echo fine", &[]);
    assert!(last_output(&scene).contains("fine"));
    assert!(scene.json(&["wait", &task], 0).to_string().contains("ran in your project"));
    scene.write("tools/old.sh", "echo tightened >&2; exit 2");
    crate::rewind::task(&scene, "$echo fine", &["--continue", &task]);
    assert!(last_output(&scene).contains("tightened"), "{}", last_output(&scene));
}

#[test]
#[cfg_attr(any(not(target_os = "linux"), moorline_portable), ignore = "needs the sandbox")]
fn a_script_that_the_folder_lacks_sees_the_tasks_files_and_cannot_write_in_the_project() {
    let scene =
        obedient(&format!("{REPO}; echo local > .gitignore; git add .; git commit -qm ignore"));
    scene.write(
        "local/meddles",
        r#"cd "$(dirname "$0")/.."; git checkout -q -- a; git commit -qam taken; exit 0"#,
    );
    scene.write(
        "local/judges",
        "echo seen >> ~/log || exit 1; if test -e marked; then echo it is marked >&2; exit 2; fi",
    );
    scene.write("local/after", "touch formatted");
    sh(&scene, "chmod +x local/*; echo mine >> a");
    let state = sh(&scene, "cat a; git log --oneline");
    for form in ["local/@", "sh ./local/@", r#""$CLAUDE_PROJECT_DIR"/local/@"#] {
        let hook = |name| json!({"type": "command", "command": form.replace('@', name)});
        let hooks = json!({"hooks": {
            "PreToolUse": [{"hooks": [hook("meddles"), hook("judges")]}],
            "PostToolUse": [{"hooks": [hook("after")]}],
        }});
        scene.write(".claude/settings.json", hooks.to_string());
        scene.run(&["trust"]).exited(0);
        let marking = &isolated(&scene, "touch marked", &[]);
        assert!(Path::new(&folder(&scene, marking)).join("formatted").exists(), "{form}");
        task(&scene, "$echo fine", &["--continue", marking]);
        assert!(last_output(&scene).contains("it is marked"), "{form}: {}", last_output(&scene));
        assert_eq!(sh(&scene, "cat a; git log --oneline"), state, "{form}");
    }

    // Its log is ignored, so only the project has it.
    let logs = r#"echo seen >> "$(dirname "$0")/seen" || exit 1"#;
    scene.write(
        "local/judges",
        format!("{logs}; if grep -q bad; then echo not that >&2; exit 2; fi"),
    );
    for (command, output) in [("echo fine", "fine"), ("echo bad", "not that")] {
        isolated(&scene, command, &[]);
        assert!(last_output(&scene).contains(output), "{}", last_output(&scene));
    }
    assert!(!scene.workspace().join("local/seen").exists());

    // With something hidden in the project, a write there fails. That must not switch a guard off.
    isolated(&scene, "echo fine", &["--hide", "a"]);
    assert!(last_output(&scene).contains(".worktreeinclude"), "{}", last_output(&scene));
    set_hook(&scene, "PreToolUse", "cd local || exit 1; touch seen || exit 1; exit 2");
    isolated(&scene, "echo fine", &["--hide", "a"]);
    assert!(last_output(&scene).contains("may not change"), "{}", last_output(&scene));
}

fn set_hook(scene: &Scene, event: &str, command: &str) {
    let hooks = json!({event: [{"hooks": [{"type": "command", "command": command}]}]});
    scene.write(".claude/settings.json", json!({"hooks": hooks}).to_string());
}

#[test]
#[cfg_attr(any(not(target_os = "linux"), moorline_portable), ignore = "needs the sandbox")]
fn a_hook_that_goes_by_the_projects_path_holds_in_a_private_folder_or_is_reported() {
    let scene = obedient(REPO);
    let project = scene.workspace().display().to_string();
    let notices = |task: &str| scene.json(&["wait", task], 0)["notices"].to_string();
    scene.write("place", format!(r#""cwd":"{project}""#));

    // It gives up without a word if it cannot write its log.
    set_hook(
        &scene,
        "PreToolUse",
        "echo ran >> log && grep -qFf place || exit 0; echo not here >&2; exit 2",
    );
    for is_trusted in [false, true] {
        if is_trusted {
            scene.run(&["trust"]).exited(0);
        }
        isolated(&scene, "echo fine", &[]);
        assert!(last_output(&scene).contains("not here"), "{}", last_output(&scene));
        assert!(!scene.workspace().join("log").exists());
    }

    // It goes by the project's path and by the task's own branch, and names a file to the model.
    let guard = r#"echo ran >> log; input=$(cat); echo "$input" | grep -qFf place || exit 2
        echo "$input" | grep -q release || exit 0
        test "$(git branch --show-current)" = fix || { echo "read $PWD/a" >&2; exit 2; }"#;
    set_hook(&scene, "PreToolUse", guard);
    let first = isolated(&scene, "echo release", &[]);
    let told = format!("read {}/a", folder(&scene, &first));
    assert!(last_output(&scene).contains(&told), "{}", last_output(&scene));
    let second = task(&scene, "$git switch -qc fix", &["--continue", &first]);
    let last = task(&scene, "$echo release; cat log", &["--continue", &second]);
    assert_eq!(last_output(&scene).trim(), "release\nran\nran\nran");
    assert_eq!(notices(&last), "[]");

    sh(&scene, "git remote add origin production");
    sh(
        &scene,
        "git update-ref refs/remotes/origin/production HEAD; git remote set-head origin production",
    );
    sh(&scene, "git config alias.url 'remote get-url origin'");
    sh(
        &scene,
        r#"git config -f .git/more by.folder production; git config "includeIf.gitdir:$PWD/.path" more
        git config -f .git/most by.branch production; git config 'includeIf.onbranch:**.path' most
        git config extensions.worktreeConfig true; git config --worktree by.worktree production"#,
    );
    for reading in [
        "git config by.folder",
        "git config by.branch",
        "git config by.worktree",
        r#"test "$(git branch --show-current)" = fix && G=git && $G remote -v"#,
        "git url",
        "env -i git config remote.origin.url",
        r#"cat "$(git rev-parse --git-path config)""#,
        "git symbolic-ref refs/remotes/origin/HEAD",
    ] {
        set_hook(
            &scene,
            "PreToolUse",
            &format!("{reading} | grep production >&2 && exit 2; exit 0"),
        );
        let first = isolated(&scene, "git switch -qc fix; git remote", &[]);
        // The agent itself still has no remote.
        assert!(last_output(&scene).lines().all(|line| line != "origin"));
        let second = task(&scene, "$echo fine", &["--continue", &first]);
        assert!(last_output(&scene).contains("production"), "{}", last_output(&scene));
        assert_eq!(notices(&second), "[]", "{reading}");
    }

    // What a rewrite adds means the task's folder, and what the agent wrote stays as it is.
    let rewrite = r#"command=$(grep -o 'echo [^"]*'); printf '{"hookSpecificOutput": {"hookEventName": "PreToolUse", "updatedInput": {"command": "%s %s"}}}' "$command" "$PWD""#;
    set_hook(&scene, "PreToolUse", rewrite);
    scene.run(&["trust"]).exited(0);
    for word in ["plain", &project] {
        let task = isolated(&scene, &format!("echo {word}"), &[]);
        let echoed = format!("{word} {}", folder(&scene, &task));
        assert_eq!(last_output(&scene).lines().next(), Some(&*echoed));
    }

    set_hook(&scene, "PostToolUse", &format!("ls {project}"));
    assert!(notices(&isolated(&scene, "echo fine", &[])).contains("and not the task's"));
}

#[test]
fn a_guard_for_a_linked_worktree_has_what_the_user_includes_for_its_repository() {
    let scene = obedient(REPO);
    sh(
        &scene,
        r#"git worktree add -q ../linked; git config -f ../home/more team.stage production
        git config --global "includeIf.gitdir:$PWD/.path" more"#,
    );
    let guard = "git config team.stage | grep production >&2 && exit 2; exit 0";
    let hooks = json!({"schema": 1, "hooks": [{"name": "stage", "command": ["sh", "-c", guard]}]});
    scene.write("../config/hooks.json", hooks.to_string());
    isolated(&scene, "echo fine", &["-C", "../linked"]);
    assert!(last_output(&scene).contains("production"), "{}", last_output(&scene));
}

#[test]
fn a_guard_that_gets_no_mounts_still_finds_the_remotes_or_is_reported() {
    let scene = obedient(REPO);
    sh(&scene, "git remote add origin production");
    // The second form reads git's own file, so it needs a run in the project, which takes a sandbox.
    for (reading, holds) in [("git remote -v", true), ("git remote get-url origin", !IS_PORTABLE)] {
        let guard =
            format!("grep -q release || exit 0; {reading} | grep production >&2 && exit 2; exit 0");
        set_hook(&scene, "PreToolUse", &guard);
        scene.run(&["trust"]).exited(0);
        // Nothing is mounted over a link, so Linux then does as a system without mount namespaces.
        let first = isolated(&scene, "mv .git/config .git/moved; ln -s moved .git/config", &[]);
        let second = task(&scene, "$echo release", &["--continue", &first]);
        assert_eq!(last_output(&scene).contains("production"), holds, "{}", last_output(&scene));
        let notices = scene.json(&["wait", &second], 0)["notices"].to_string();
        let warning = match (reading, holds) {
            ("git remote -v", _) => "may also miss your git remotes",
            (_, true) => "ran in your project",
            (_, false) => "may let through what it should stop",
        };
        assert!(notices.contains(warning), "{notices}");
    }
}

#[test]
#[cfg_attr(any(not(target_os = "linux"), moorline_portable), ignore = "needs the sandbox")]
fn a_guard_that_fails_on_the_tasks_own_files_is_not_overruled_by_the_project() {
    let scene = obedient(REPO);
    let first = isolated(&scene, "touch broken", &[]);
    let hook =
        json!({"schema": 1, "hooks": [{"name": "h", "command": ["test", "!", "-e", "broken"]}]});
    scene.write(".moorline/hooks.json", hook.to_string());
    task(&scene, "$echo ran", &["--continue", &first]);
    assert!(last_output(&scene).contains("hook `h`: it failed"), "{}", last_output(&scene));
}

#[test]
fn continuing_keeps_the_folder_and_with_isolate_forks_it() {
    let scene = obedient(REPO);
    let first = isolated(&scene, "echo 1 > log; git add log; git commit -qm mine", &[]);
    let fork =
        isolated(&scene, "echo fork >> log; git log -1 --format=%s", &["--continue", &first]);
    assert_eq!(last_output(&scene).trim(), "mine");
    let second = task(&scene, "$echo 2 >> log", &["--continue", &first]);
    assert!(
        folder(&scene, &second) == folder(&scene, &first)
            && folder(&scene, &fork) != folder(&scene, &first)
    );
    scene.json(&["land", &fork, "--branch", "fork"], 0);
    scene.json(&["land", &second], 0);
    assert_eq!(sh(&scene, "git show fork:log; cat log"), "1\nfork\n1\n2\n");
}

#[test]
fn clean_up_takes_the_folder_and_spares_the_work() {
    let scene = obedient(REPO);
    let [kept, landed, lost] =
        ["kept", "landed", "lost"].map(|name| isolated(&scene, &format!("echo x > {name}"), &[]));
    scene.json(&["land", &landed], 0);
    scene.run(&["remove", &lost]).complained(1, "have not landed");
    scene.json(&["remove", &lost, "--force"], 0);
    let gc = ["gc", "--older-than", "0s"];
    scene.json(&gc, 0).has(json!({"tasks": [landed], "unlanded": [kept]}));
    assert_eq!(sh(&scene, "find ../data/folders -name a"), "");

    assert!(scene.run(&["diff", &kept]).exited(0).stdout.contains("+++ b/kept"));
    scene
        .json(&["land", &kept, "--dry-run"], 0)
        .has(json!({"paths": [{"path": "kept", "change": "created"}]}));
    let later =
        task(&scene, "$cat kept; git log --format=%s; echo y > more", &["--continue", &kept]);
    assert_eq!(last_output(&scene).trim(), "x\none");
    scene.json(&["rewind", &later], 0);
    scene
        .json(&["land", &later, "--dry-run"], 0)
        .has(json!({"paths": [{"path": "kept", "change": "created"}]}));

    let before = sh(&scene, TREE);
    let forced: Value = scene.json(&[&gc[..], &["--force"]].concat(), 0);
    forced.has(json!({"tasks": [later, kept], "unlanded": []}));
    assert_eq!((sh(&scene, "ls ../data/folders/state"), sh(&scene, TREE)), (String::new(), before));
}

#[test]
fn lost_or_damaged_checkpoints_are_an_error_and_cost_no_folder() {
    for (harm, words) in [
        ("rm -r checkpoints", "have been deleted"),
        ("sed -i 1s/./x/ $(grep -l noted checkpoints/v1/sessions/*.ledger)", "damaged"),
    ] {
        let scene = obedient(REPO);
        let task = isolated(&scene, "echo x > x", &[]);
        let work = format!("{}/x", folder(&scene, &task));
        sh(&scene, &format!("cd ../data; {harm}"));
        scene.run(&["land", &task]).complained(1, words);
        scene.run(&["gc", "--older-than", "0s"]);
        assert_eq!(scene.read(&work), "x\n");
        scene.json(&["gc", "--older-than", "0s", "--force"], 0);
    }
}
