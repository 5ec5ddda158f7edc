//! What a folder starts as, and how it comes and goes.

use super::*;

const GIT_STATE: &str =
    "git status --porcelain; git log --oneline --all --decorate; git diff --cached";

#[test]
fn a_folder_starts_as_the_project_is_and_outlives_its_objects() {
    let machine = Machine::new(&format!(
        "{REPO}; git tag v1; git gc -q; echo 2 >> b; git commit -qam two; echo staged >> a; git add a; echo loose >> a
        mkdir -p empty d; echo n > d/new; chmod 700 d; ln -s a link; rm b"
    ));
    let checkout = machine.task("t", "true");
    let state = machine.sh(&format!("{TREE}; {GIT_STATE}"));
    machine.sh(
        "git checkout -q --orphan other; git branch -qD main; git tag -d v1; git rm -qrf --cached .
        git reflog expire --expire=now --all; git gc -q --prune=now",
    );
    assert_eq!(machine.inside(&checkout, &format!("git fsck >&2; {TREE}; {GIT_STATE}")), state);
}

#[test]
fn only_ignored_files_that_are_listed_are_copied() {
    let machine = Machine::new(&format!(
        r"{REPO}; printf '.env*\ntarget/\nvenv/\n.claude/\n' > .gitignore; mkdir -p target/x venv .claude
        touch .env .env.prod target/x/keep target/drop venv/pyvenv.cfg .claude/settings.local.json
        printf '\357\273\277.env*\r\n!.env.prod\r\ntarget/x/\r\nvenv\r\n../outside\r\n' > .worktreeinclude"
    ));
    let checkout = machine.task("t", "true");
    let copied = machine.inside(&checkout, "git ls-files -oi --exclude-standard");
    assert_eq!(copied, ".claude/settings.local.json\n.env\ntarget/x/keep\n");
    assert!(checkout.notices()[0].ends_with("--setup: venv"), "{:?}", checkout.notices());
}

#[test]
fn a_list_of_ignored_files_that_is_too_large_is_refused_by_name() {
    let machine = Machine::new(&format!("{REPO}; yes .env | head -c 1048577 > .worktreeinclude"));
    let origin = moorline_checkout::Origin::new(machine.project());
    let refusal = machine.checkouts.create_for("t", origin, Some("t")).unwrap_err().to_string();
    assert!(refusal.contains(".worktreeinclude") && refusal.contains("1 MiB"), "{refusal}");
}

#[test]
fn a_folder_that_is_reused_has_nothing_of_the_earlier_task() {
    let machine =
        Machine::new(&format!("{REPO}; echo '*.o' > .gitignore; mkdir same; echo s > same/s"));
    let mess = "echo x >> a; chmod 600 b; mkdir -p ro/d out; echo 1 > ro/d/f; chmod 500 ro/d; echo o > k.o; mkfifo pipe
        echo 'out' >> .gitignore; echo o > out/o; git init -q nested; git add a; git commit -qm mine; git branch extra";
    let first = machine.task("first", mess);
    let inode = machine.inside(&first, "stat -c %i same/s");
    let left = machine.inside(&first, &format!("{TREE}; {GIT_STATE}"));
    assert_eq!(first.put_away().unwrap(), Some(Vec::new()));
    assert!(!first.top().exists());

    machine.sh("echo later > b; echo out > out");
    let second = machine.task("second", "true");
    assert_eq!(machine.inside(&second, "stat -c %i same/s"), inode, "it was not reused");
    let state = format!("{TREE}; {GIT_STATE}");
    assert_eq!(machine.inside(&second, &state), machine.sh(&state));

    machine.checkpoints.collect().unwrap();
    assert_eq!(machine.inside(&first, &state), left);
}

#[test]
fn a_folder_in_use_stays_and_only_large_ignored_outputs_go() {
    let machine = Machine::new(&format!("{REPO}; printf 'target\nnotes' > .gitignore"));
    let checkout = machine.task("t", "mkdir target; truncate -s 17M target/big; echo mine > notes");
    let stay = checkout.enter().unwrap();
    assert_eq!(checkout.put_away().unwrap(), None);
    drop(stay);
    assert_eq!(checkout.put_away().unwrap(), Some(vec!["target".into()]));
    assert_eq!(machine.inside(&checkout, "cat notes; ls"), "mine\na\nb\nnotes\n");
}

#[test]
fn a_file_too_large_for_a_checkpoint_is_copied_and_a_change_to_it_is_kept() {
    let machine = Machine::new(&format!("{REPO}; truncate -s 2M big same"));
    let checkout = machine.task("t", "echo x >> big; echo x >> b");
    refused(land(&checkout, LandOptions::new()), "cannot land: big.");
    land(&checkout, LandOptions::new().paths(["b"])).unwrap();
    assert!(checkout.has_unlanded("t").unwrap());
    checkout.put_away().unwrap();
    assert_eq!(machine.inside(&checkout, "stat -c %s big same"), "2097154\n2097152\n");
    assert!(checkout.has_unlanded("t").unwrap());
}

#[test]
fn a_revision_is_checked_out_as_git_would() {
    let machine = Machine::new(&format!(
        r"{REPO}; echo '*.bat eol=crlf' > .gitattributes; mkdir d; printf 'x\r\n' > d/r.bat; ln -s a l; chmod +x b
        git add . 2>&1; git commit -qm two; git rm -qr d l; chmod -x b; echo f > d; git add .; git commit -qm three
        echo dirty >> a; echo u > untracked; git worktree add -q ../expected HEAD~"
    ));
    let checkout = machine.task_from(Origin::new(machine.project()).at("HEAD~"), "t", "true");
    let state = format!("{TREE}; git status --porcelain; git rev-parse HEAD");
    assert_eq!(machine.inside(&checkout, &state), machine.sh(&format!("cd ../expected; {state}")));
    refused(machine.checkouts.resolve(&machine.project(), "nowhere"), "`nowhere` names no commit");
}

#[test]
fn a_subfolder_a_linked_worktree_and_no_repository_all_commit_and_land() {
    let machine = Machine::new(&format!(
        "mkdir plain main; echo p > plain/p; cd main; {REPO}; mkdir -p x/y; echo s > x/y/s; git add .; git commit -qm two
        git worktree add -q ../linked"
    ));
    for folder in ["plain", "main/x/y", "linked"] {
        let origin = Origin::new(machine.project().join(folder));
        let checkout =
            machine.task_from(origin, folder, "echo new > new; git add -A; git commit -qm mine");
        let landed = land(&checkout, LandOptions::new()).unwrap();
        assert_eq!(landed.paths[0].path, Path::new("new"));
        assert_eq!(machine.sh(&format!("cat {folder}/new")), "new\n");
    }
    assert_eq!(machine.sh("ls -A plain; git -C main log --all --format=%s"), "new\np\ntwo\none\n");
}

#[test]
fn submodules_and_filtered_files_are_copied_and_land_as_files_but_not_on_a_branch() {
    let machine = Machine::new(&format!(
        "mkdir ../module; cd ../module; {REPO}; cd ../project; {REPO}
        git -c protocol.file.allow=always submodule -q add ../module m
        git config filter.lfs.clean 'tr a-z A-Z'; git config filter.lfs.smudge 'tr A-Z a-z'
        echo '*.bin filter=lfs' > .gitattributes; echo real > x.bin; git add .; git commit -qm two"
    ));
    let origin = Origin::new(machine.project());
    for (name, origin) in [("now", origin.clone()), ("head", origin.at("HEAD"))] {
        let checkout = machine.task_from(origin, name, "true");
        assert_eq!(machine.inside(&checkout, "git status --porcelain; cat x.bin m/b"), "real\nb\n");
        assert!(checkout.notices()[0].ends_with("plain folders: m"), "{:?}", checkout.notices());
    }
    let checkout = machine.task("t", "echo more | tee -a x.bin m/b b; git commit -qam mine");
    let on_branch = |path| land(&checkout, LandOptions::new().branch("x").paths([path]));
    refused(on_branch("m"), "m/b is in the submodule m");
    refused(on_branch("x.bin"), "`filter=lfs`");
    on_branch("b").unwrap();
    land(&checkout, LandOptions::new()).unwrap();
    assert_eq!(machine.sh("cat x.bin m/b"), "real\nmore\nb\nmore\n");
}

#[test]
fn the_last_task_takes_its_checkout_with_it() {
    let machine = Machine::new(REPO);
    let checkout = machine.task("t", "echo x > x");
    checkout.join("later").unwrap();
    checkout.leave("later").unwrap();
    assert!(checkout.has_unlanded("t").unwrap());
    checkout.leave("t").unwrap();
    assert!(machine.checkouts.open("t").unwrap().is_none());
    machine.checkouts.tidy().unwrap();
    assert_eq!(machine.sh("cd ../folders; find . -type f"), "./lock\n");
}

#[test]
fn no_two_holders_have_the_same_ports() {
    let machine = Machine::new("true");
    let held: Vec<_> = (0..3).map(|_| machine.checkouts.ports("same").unwrap()).collect();
    assert!(
        held.windows(2).all(|pair| pair[0].first().abs_diff(pair[1].first()) >= 10),
        "{held:?}"
    );
}

#[test]
fn a_project_that_holds_the_checkouts_is_refused() {
    let machine = Machine::new("true");
    refused(machine.checkouts.create("t", Origin::new(machine.root.path())), "inside the project");
}
