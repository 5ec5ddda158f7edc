//! Lists the functions that a turn and a rewind run, for the command's `build.rs`. It needs valgrind, and a release
//! build with its symbols.

use std::{collections::BTreeSet, fs, path::Path, process::Command};

use moorline_e2e::{
    binary,
    scene::{Json, Scene},
};
use regex::Regex;
use serde_json::json;

use crate::{
    agents::{spawn, stage},
    endpoint::Endpoint,
    measure::time,
};

pub(crate) fn write() {
    let (scene, moorline) = (stage(), binary("moorline"));
    let turn = functions_run_by(&scene, &spawn(&scene, &moorline, &Endpoint::start(|_| None)));

    let repository = "git init -q; echo 1 > a; git add a; git -c user.name=b -c user.email=b@example.com commit -qm a";
    time(scene.command("sh").args(["-ec", repository]));
    let editor = Endpoint::start(|request| {
        (request == 0).then(|| ("shell", json!({"command": "echo 2 >> a"})))
    });
    time(&mut spawn(&scene, &moorline, &editor));
    let task = scene.json(&["list"], 0)["tasks"][0].text("task");
    let rewind = functions_run_by(&scene, &scene.moorline(&["rewind", &task]));

    // What both need lies in the middle, so that each needs one stretch of the file.
    let ordered =
        turn.difference(&rewind).chain(turn.intersection(&rewind)).chain(rewind.difference(&turn));
    let list = Path::new(env!("CARGO_MANIFEST_DIR")).join("../crates/moorline/hot-functions.txt");
    fs::write(list, ordered.map(|name| format!("{name}\n")).collect::<String>()).unwrap();
}

/// Their symbols, with `*` for the hashes in them, which differ from build to build.
fn functions_run_by(scene: &Scene, command: &Command) -> BTreeSet<String> {
    let trace = scene.path("callgrind.out");
    time(
        scene
            .command("valgrind")
            .args([
                "--tool=callgrind",
                "--demangle=no",
                "--compress-strings=no",
                "--log-file=/dev/null",
            ])
            .arg(format!("--callgrind-out-file={}", trace.display()))
            .arg(command.get_program())
            .args(command.get_args()),
    );
    let function = Regex::new(r"(?m)^fn=((?:_ZN|_R)[\w$.]+)").unwrap();
    let [own_hash, crate_hash] =
        [r"17h[0-9a-f]{16}E.*", r"Cs[0-9a-zA-Z]+_"].map(|hash| Regex::new(hash).unwrap());
    let without_hashes = |symbol: &str| match symbol.starts_with("_ZN") {
        true => own_hash.replace(symbol, "17h*").into_owned(),
        false => crate_hash.replace_all(symbol, "Cs*_").into_owned(),
    };
    let trace = fs::read_to_string(trace).unwrap();
    let symbols =
        BTreeSet::from_iter(function.captures_iter(&trace).map(|found| without_hashes(&found[1])));
    assert!(!symbols.is_empty(), "the command has no symbols; use `cargo xtask layout`");
    symbols
}
