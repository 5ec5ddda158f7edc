//! Random changes on both sides, landed and also merged by git. The two must agree on the files, or on refusing.
//!
//! With `MOORLINE_SWEEP_ALL` there are many cases, chosen by `MOORLINE_SWEEP_SEED`. Otherwise they are always the same few,
//! since a new case may only show an oddity of git's.

use fastrand::Rng;

use super::*;

/// Each file's lines are its own, so that a rename is found by any measure of similarity or by none.
const FILES: &str = r#"git init -qb main; git config user.name T; git config user.email t@example.com
    git config maintenance.auto false; mkdir d e
    for f in t0 t1 d/t2 d/t3 e/t4; do seq 24 | sed "s,^,$f line ," > $f; done
    seq 24 | sed 's/^/dos /; s/$/\r/' > dos; cp dos auto; sed -i s/dos/auto/ auto; echo 'auto* text eol=crlf' > .gitattributes
    { printf '\0'; seq 900 | sed s/^/bin/; } > bin; ln -s t0 link; git add . 2>&1; git commit -qm base"#;
const NAMES: [&str; 9] = ["t0", "t1", "d/t2", "d/t3", "e/t4", "dos", "auto", "bin", "link"];
/// It is never renamed. If another file takes the same new name, git drops the renamed one, where we see a conflict.
const BECOMES_A_LINK: &str = "t1";
const NEW_NAMES: [&str; 6] = ["n0", "n1", "d/n2", "e/n3", "n0/below", "f/n4"];

/// One change that one side makes, unless that side's earlier changes are in the way.
fn change(random: &mut Rng, side: &str) -> String {
    let (file, new) =
        (NAMES[random.usize(..NAMES.len())], NEW_NAMES[random.usize(..NEW_NAMES.len())]);
    let (line, is_plain) = (random.usize(1..=24), format!("test -f {file} -a ! -L {file}"));
    let is_free = format!("test ! -e {new} -a ! -L {new} && mkdir -p $(dirname {new})");
    let script = match random.usize(..16) {
        0..=5 => format!("{is_plain} && sed -i '{line}s/^/{side} /' {file}"),
        6 => format!("{is_plain} && sed -i {line}d {file}"),
        7 => format!("{is_plain} && chmod +x {file}"),
        8 => format!("rm {file}"),
        // A new name has other attributes, which would make the move a change of every line.
        9 | 10 if file != "auto" && file != BECOMES_A_LINK => {
            format!("{is_free} && mv {file} {new}")
        }
        11 => format!("{is_free} && echo {} > {new}", if random.bool() { side } else { "same" }),
        12 => format!("test -L link && ln -sfn {side} link"),
        13 => format!("rm {BECOMES_A_LINK} && ln -s to-{side} {BECOMES_A_LINK}"),
        14 => format!("test ! -e moved && mv {} moved", if random.bool() { "d" } else { "e" }),
        _ => format!("{is_plain} && echo '{side} {file} ends' >> {file}"),
    };
    format!("({script}) 2>/dev/null || true\n")
}

/// Whether it merged cleanly.
fn case(seed: u64) -> bool {
    let mut random = Rng::with_seed(seed);
    let mut changes =
        |side| (0..random.usize(1..=4)).map(|_| change(&mut random, side)).collect::<String>();
    let (theirs, ours) = (changes("task"), changes("user"));
    let story = format!("seed {seed}\ntask:\n{theirs}user:\n{ours}");
    let commit = "git add -A; git commit -qm change --allow-empty";
    let machine = Machine::new(&format!(
        "{FILES}; git clone -q -c user.name=T -c user.email=t@example.com . ../judge"
    ));
    let checkout = machine.task("t", &theirs);
    machine.sh(&format!("{ours}{commit}; git branch target"));
    // Cleaned, since a checkout leaves behind an empty folder that the task made.
    let by_git = format!(
        "git checkout -qb task; {theirs}{commit}; git checkout -q main; git clean -qfd; {ours}{commit}
        git merge -q task >&2 && git rev-parse HEAD^{{tree}}"
    );
    let by_git = machine.try_in(&machine.root.path().join("judge"), &by_git);

    let before = machine.sh(TREE);
    let [on_branch, in_files] =
        [LandOptions::new().branch("target"), LandOptions::new()].map(|it| land(&checkout, it));
    let Ok(tree) = by_git else {
        for outcome in [on_branch, in_files] {
            assert!(
                matches!(outcome, Err(CheckoutError::Conflicts(_))),
                "{story}{outcome:?}\n{by_git:?}"
            );
        }
        assert_eq!(machine.sh(&format!("git diff main target; {TREE}")), before, "{story}");
        return false;
    };
    assert!(on_branch.is_ok() && in_files.is_ok(), "{story}{on_branch:?}\n{in_files:?}");
    let trees = machine.sh("git rev-parse target^{tree}; git add -A 2>/dev/null; git write-tree");
    assert_eq!(trees, tree.repeat(2), "{story}");
    if !in_files.unwrap().paths.is_empty() {
        checkout.undo("t", false).unwrap();
        assert_eq!(machine.sh(TREE), before, "{story}");
    }
    true
}

#[test]
fn landing_agrees_with_git_merge() {
    let chosen = std::env::var("MOORLINE_SWEEP_SEED").map_or(1, |seed| seed.parse().unwrap());
    let (seed, cases) =
        if std::env::var_os("MOORLINE_SWEEP_ALL").is_some() { (chosen, 2000) } else { (1, 80) };
    let mut random = Rng::with_seed(seed);
    let clean = (0..cases).filter(|_| case(random.u64(..))).count();
    println!("MOORLINE_SWEEP_SEED={seed}: {clean} of {cases} cases merged cleanly");
    assert!(clean > cases / 4 && clean < cases);
}
