//! What must hold once a struck task has been finished. The provider checks for itself that it refused no request.

use std::{fs, path::PathBuf};

use moorline_e2e::scene::Json;
use serde_json::{Value, json};

use super::scenarios::{ORIGINAL, Play};
use crate::cli::of_type;

fn require(holds: bool, otherwise: impl FnOnce() -> String) -> Result<(), String> {
    if holds { Ok(()) } else { Err(otherwise()) }
}

/// The name of the effect of the call that a record is about, if it has one.
fn effect_of(journal: &[Value], record: &Value) -> Option<String> {
    let call = journal
        .iter()
        .rfind(|asked| asked["type"] == "tool_use" && asked["call"]["id"] == record["call_id"])?;
    Some(call["call"]["arguments"]["command"].as_str()?.split(' ').nth(1)?.to_owned())
}

pub(super) fn started_effects(journal: &[Value]) -> Vec<String> {
    of_type(journal, "tool_started")
        .iter()
        .filter_map(|started| effect_of(journal, started))
        .collect()
}

pub(super) fn check(play: &Play, durable: &[(PathBuf, Vec<u8>)]) -> Result<(), String> {
    let (scene, task) = (&play.scene, play.task());
    let log = scene.read("log");
    let runs = |effect: &str| log.lines().filter(|line| *line == effect).count();
    require(log.lines().all(|effect| runs(effect) == 1), || {
        format!("an effect ran twice: {log:?}")
    })?;

    for (path, bytes) in durable {
        require(fs::read(path).unwrap().starts_with(bytes), || {
            format!("synced records of {path:?} were lost")
        })?;
    }
    let shown = scene.json(&["show", task], 0);
    let children =
        shown["children"].as_array().unwrap().iter().map(|child| child.as_str().unwrap());
    let (mut interrupted, mut tokens_of_all, root) = (Vec::new(), 0, task);
    for task in children.chain([task]) {
        let journal = scene.journal(task);
        let completions = of_type(&journal, "completed");
        require(completions.len() == 1, || format!("{} completions", completions.len()))?;
        let mut terminal: Value = serde_json::from_slice(
            &fs::read(scene.task_folder(task).join("terminal.json")).unwrap(),
        )
        .unwrap();
        // The completion is recorded before the children have settled, so only the terminal record has the totals.
        let fields = terminal.as_object_mut().unwrap();
        fields.remove("total_cost_usd");
        let total = fields.remove("total_usage").unwrap()["input_tokens"].as_u64().unwrap();
        let own = terminal["usage"]["input_tokens"].as_u64().unwrap();
        tokens_of_all += own;
        let due = if task == root { tokens_of_all } else { own };
        require(total == due, || format!("a total of {total} tokens, where {due} were used"))?;
        completions[0].has(terminal).has(json!({"state": "succeeded", "result": "all done"}));
        let cut_off = journal.iter().filter(|record| record["interrupted"] == true);
        interrupted.extend(cut_off.filter_map(|result| effect_of(&journal, result)));
    }
    for effect in play
        .scenario
        .effects
        .iter()
        .copied()
        .chain(play.accepted_messages.iter().map(|(_, text)| &text[..]))
    {
        let is_accounted_for = runs(effect) == 1 || interrupted.iter().any(|name| name == effect);
        require(is_accounted_for, || {
            format!("{effect} neither ran nor was reported as interrupted")
        })?;
    }
    for (message, _) in &play.accepted_messages {
        scene.json(&["wait", task, "--message", message], 0).has(json!({"result": "all done"}));
    }
    let evidence = play.scenario.evidence;
    require(!of_type(&scene.journal(task), evidence).is_empty(), || {
        format!("there is no {evidence} record")
    })
}

/// The checkpoints came through too: a rewind gives the first folder, and its undo the last.
pub(super) fn check_rewind(play: &Play) -> Result<(), String> {
    let scene = &play.scene;
    let files = || -> Vec<_> {
        let names = fs::read_dir(scene.workspace()).unwrap();
        let mut names: Vec<_> =
            names.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names.into_iter().map(|name| (scene.read(&name), name)).collect()
    };
    let (first, last) = (vec![(ORIGINAL.to_owned(), "file".to_owned())], files());
    let mut rewound = scene.run(&["rewind", play.task()]);
    // No supervisor outlives a power loss, so nothing says when the last call ended.
    if play.has_lost_power && rewound.stderr.contains("because it is unsure") {
        rewound = scene.run(&["rewind", play.task(), "--force"]);
    }
    require(files() == first, || format!("a rewind left {:?}: {rewound:?}", files()))?;
    let undone = scene.run(&["rewind", play.task(), "--undo"]);
    require(files() == last, || format!("an undo left {:?}: {undone:?}", files()))
}
