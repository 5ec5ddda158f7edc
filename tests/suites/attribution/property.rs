//! An agent, a second task and a person make random changes in one folder, with kills, pauses and parked calls between.
//!
//! Every line that anyone writes is unique, so the folder alone shows whose work is there. `MOORLINE_SWEEP_SEED` chooses the
//! stories, and `MOORLINE_SWEEP_ALL` plays many more of them.

use std::{collections::BTreeSet, fs, sync::Arc};

use fastrand::Rng;
use moorline_e2e::{
    cluster::Postgres,
    scene::{Json, Running, Scene},
    tripwire::Tripwire,
};
use moorline_fake_provider::{FakeProvider, Reply, ToolCall};
use rustix::process::Signal;
use serde_json::json;

use super::{drive, files, kill, until_recorded};
use crate::{
    cli::{call, shell, write},
    rewind::sh,
};

const NAMES: [&str; 2] = ["agent", "other"];
const STEPS: usize = 6;

/// One call that a model makes.
struct Step {
    call: ToolCall,
    line: Option<String>,
    /// Set for a command that waits, once it has written, until it is let go.
    wire: Option<Tripwire>,
    is_command: bool,
}

struct Task {
    id: String,
    asks: bool,
    driver: Option<Running>,
    /// The step that the model is thinking about, from 1, and how often it has been asked for it.
    step: usize,
    requests: usize,
}

struct Story {
    scene: Scene,
    random: Rng,
    /// Whether they may touch the same files, and run commands at the same time.
    overlaps: bool,
    steps: Arc<[Vec<Step>; 2]>,
    tasks: Vec<Task>,
    /// What the person and the other task have written.
    theirs: BTreeSet<String>,
    /// What the agent's own commands have deleted of that.
    deleted: BTreeSet<String>,
    /// What commands wrote before they were stopped.
    cut_off: BTreeSet<String>,
    told: Vec<String>,
}

fn file(random: &mut Rng, who: &str, overlaps: bool) -> String {
    format!("{}{}", if overlaps && random.u8(..4) == 0 { "common" } else { who }, random.u8(..2))
}

fn step(random: &mut Rng, who: &str, number: usize, overlaps: bool) -> Step {
    let (line, path) = (format!("{who}-{number}"), file(random, who, overlaps));
    let (append, wire) = (format!("echo {line} >> {path}"), Tripwire::default());
    let edit =
        json!({"op": "replace", "path": path, "old": "start\n", "new": format!("start\n{line}\n")});
    let kind = random.u8(..7);
    let (call, line, wire) = match kind {
        0 => (write(&format!("{who}-new/{number}"), &format!("{line}\n")), Some(line), None),
        // It fails if the file has been deleted, so its line is not counted on.
        1 => (ToolCall::new("files", json!({"operations": [edit]})), None, None),
        2 if who == "agent" => (shell(format!("rm -f {path}")), None, None),
        2 | 3 => (shell(append), Some(line), None),
        _ => (shell(format!("{append}; {}", wire.hold())), Some(line), Some(wire)),
    };
    Step { is_command: kind > 1, call, line, wire }
}

impl Story {
    fn new(seed: u64, prepare: impl FnOnce(&mut Scene)) -> Self {
        let mut random = Rng::with_seed(seed);
        let overlaps = random.bool();
        let plan =
            |who| (1..=STEPS).map(|number| step(&mut random, who, number, overlaps)).collect();
        let steps: Arc<[Vec<Step>; 2]> = Arc::new(NAMES.map(plan));
        let planned = Arc::clone(&steps);
        let fake = FakeProvider::builder().handler(move |request| {
            let (who, number) =
                (request.conversation().user_text().to_string(), request.conversation().step());
            let step = planned[usize::from(who == NAMES[1])].get(number - 1);
            step.map_or(Reply::text("done"), |step| call(step.call.clone()))
                .gated(format!("{who}-{number}"))
        });
        let mut scene = Scene::with(fake.expect_no_refusals().start().unwrap());
        sh(&scene, "echo start | tee agent0 agent1 other0 other1 person0 person1 common0 common1");
        prepare(&mut scene);
        let task = |who| {
            let asks = random.u8(..3) == 0;
            let id = scene.record(who, &["--approve", if asks { "prompt" } else { "always" }]);
            Task { id, asks, driver: None, step: 1, requests: 0 }
        };
        let (tasks, (theirs, deleted, cut_off, told)) =
            (NAMES.map(task).into(), Default::default());
        Self { scene, random, overlaps, steps, tasks, theirs, deleted, cut_off, told }
    }

    fn lines(&self) -> BTreeSet<String> {
        files(&self.scene).split([' ', '=', ',']).map(str::to_owned).collect()
    }

    fn require(&self, holds: bool, what: &str) -> Result<(), String> {
        if holds {
            Ok(())
        } else {
            Err(format!("{what}; the folder has {}, after {:#?}", files(&self.scene), self.told))
        }
    }

    /// `may_lack` is what the agent itself has deleted, unless that has been rewound.
    fn require_their_work(&self, may_lack: &BTreeSet<String>) -> Result<(), String> {
        let lost = &(&self.theirs - may_lack) - &self.lines();
        self.require(lost.is_empty(), &format!("work was lost: {lost:?}"))
    }

    fn person_writes(&mut self) {
        let line = format!("person-{}", self.told.len());
        let path = if self.random.u8(..3) == 0 {
            line.clone()
        } else {
            file(&mut self.random, "person", self.overlaps)
        };
        fs::write(self.scene.workspace().join(&path), self.scene.read(&path) + &line + "\n")
            .unwrap();
        self.told.push(format!("the person writes {line} in {path}"));
        self.theirs.insert(line);
    }

    fn stop(&mut self, who: usize) {
        let Some(driver) = self.tasks[who].driver.take() else { return };
        if self.random.bool() {
            self.told.push(format!("{} is killed", NAMES[who]));
            kill(&self.scene, driver);
        } else {
            self.told.push(format!("{} is paused", NAMES[who]));
            driver.signal(Signal::TERM);
            driver.finish().exited(143);
        }
    }

    fn gate(&self, who: usize) -> moorline_fake_provider::Gate {
        self.scene.fake.gate(&format!("{}-{}", NAMES[who], self.tasks[who].step))
    }

    /// Returns once the task's model is thinking about its step.
    fn resume(&mut self, who: usize) -> Result<(), String> {
        let task = &mut self.tasks[who];
        if task.driver.is_none() {
            (task.driver, task.requests) = (Some(drive(&self.scene, &task.id)), task.requests + 1);
        }
        self.gate(who).reached(self.tasks[who].requests).blocking();
        self.require_their_work(&self.deleted)
    }

    fn park(&mut self, who: usize) {
        let (id, mut calls) = (self.tasks[who].id.clone(), BTreeSet::new());
        let request = until_recorded(&self.scene, &id, |record| {
            calls.extend((record["type"] == "approval_request").then(|| record["call"].text("id")));
            calls.len() == self.tasks[who].step
        });
        self.told.push("the call is parked".into());
        let is_stopped = self.random.u8(..3) == 0;
        if is_stopped {
            self.stop(who);
        }
        self.person_writes();
        self.scene.run(&["approve", &id, &request["call"].text("id")]).exited(0);
        if is_stopped {
            self.tasks[who].driver = Some(drive(&self.scene, &id));
        }
    }

    /// Lets a task make its next call. `is_nested` says that the other's command is running.
    fn advance(&mut self, who: usize, is_nested: bool) -> Result<(), String> {
        let steps = Arc::clone(&self.steps);
        let Some(step) = steps[who].get(self.tasks[who].step - 1) else { return Ok(()) };
        // A person's edit during a command cannot be told from the command's.
        if is_nested && (self.tasks[who].asks || (step.is_command && !self.overlaps)) {
            return Ok(());
        }
        self.resume(who)?;
        self.told.push(format!("{} calls {:?}", NAMES[who], step.call));
        self.gate(who).open();
        if self.tasks[who].asks {
            self.park(who);
        }
        let mut is_running = true;
        if let Some(command) = step.wire.as_ref().map(Tripwire::caught) {
            // It has written by now, so the agent's nested command may delete its line.
            self.theirs.extend(step.line.clone().filter(|_| who == 1));
            if !is_nested && self.random.bool() {
                self.advance(1 - who, true)?;
            }
            is_running = self.random.u8(..3) > 0;
            if is_running { command.release() } else { self.stop(who) }
        }
        self.cut_off.extend(step.line.clone().filter(|_| !is_running));
        let task = &mut self.tasks[who];
        (task.step, task.requests) = (task.step + 1, usize::from(is_running));
        if is_running {
            self.gate(who).reached(1).blocking();
        }
        if who == 1 {
            self.theirs.extend(step.line.clone());
        } else if step.is_command && step.line.is_none() {
            self.deleted = &self.theirs - &self.lines();
        }
        Ok(())
    }

    fn play(&mut self) -> Result<(), String> {
        while self.tasks.iter().any(|task| task.step <= STEPS) {
            let who = self.random.usize(..2);
            match self.random.u8(..8) {
                0 => self.stop(who),
                1..4 => self.person_writes(),
                _ => self.advance(who, false)?,
            }
        }
        for who in 0..2 {
            self.resume(who)?;
            self.gate(who).open();
            self.tasks[who].driver.take().unwrap().finish().exited(0);
        }
        self.require_their_work(&self.deleted)
    }

    /// Returns whether it went through. If not, it must have touched nothing.
    fn try_verb(&mut self, flags: &[&str]) -> Result<bool, String> {
        let before = files(&self.scene);
        let run =
            self.scene.finish(self.scene.moorline(&["rewind", &self.tasks[0].id]).args(flags));
        self.told.push(format!("rewind {flags:?}: {run:?}"));
        let is_refused = run.code == Some(1)
            && run.stderr.contains("nothing was touched")
            && files(&self.scene) == before;
        self.require(run.code == Some(0) || is_refused, "the verb neither worked nor refused")?;
        self.require(self.overlaps || !is_refused, "a verb refused, though nothing overlapped")?;
        Ok(!is_refused)
    }

    /// Returns whether the first rewind went through.
    fn check(&mut self) -> Result<bool, String> {
        self.play()?;
        let before = files(&self.scene);
        if !self.try_verb(&[])? {
            let is_back = self.try_verb(&["--force"])? && self.try_verb(&["--undo"])?;
            return self
                .require(is_back && files(&self.scene) == before, "--force was not taken back")
                .map(|()| false);
        }
        self.require_their_work(&BTreeSet::new())?;
        // Once someone else has written to a file, its time no longer shows what a killed command did to it.
        let may_stay = if self.overlaps { self.cut_off.clone() } else { BTreeSet::new() };
        let is_gone = !(&self.lines() - &may_stay).iter().any(|line| line.starts_with("agent-"));
        self.require(
            is_gone && files(&self.scene).starts_with("agent0=start agent1=start "),
            "the agent's work stayed",
        )?;
        self.person_writes();
        if self.try_verb(&["--undo"])? {
            self.require_their_work(&self.deleted)?;
        }
        Ok(true)
    }
}

fn seeds(few: u64, many: u64) -> std::ops::Range<u64> {
    let first: u64 = std::env::var("MOORLINE_SWEEP_SEED").map_or(1, |seed| seed.parse().unwrap());
    // Shown if the test fails.
    println!("MOORLINE_SWEEP_SEED={first}");
    let first = first % (1 << 32);
    first..first + if std::env::var_os("MOORLINE_SWEEP_ALL").is_some() { many } else { few }
}

fn check_all(seeds: std::ops::Range<u64>, prepare: impl Fn(&mut Scene)) {
    let check = |seed| {
        Story::new(seed, &prepare).check().unwrap_or_else(|why| panic!("seed {seed}: {why}"))
    };
    let (stories, rewound) = (seeds.clone().count(), seeds.filter(|&seed| check(seed)).count());
    println!("{stories} stories: {rewound} rewinds went through, and the rest were refused");
}

#[test]
fn nobodys_work_is_lost() {
    check_all(seeds(16, 400), |_| ());
}

/// In this story the other task edits a file during the agent's command, and adds to it once the agent is killed.
#[test]
fn a_file_that_another_task_changed_on_both_sides_of_a_kill_is_that_tasks() {
    assert_eq!(Story::new(1_117_836_244, |_| ()).check(), Ok(true));
}

#[test]
fn nor_is_it_with_a_shared_store() {
    let postgres = Postgres::start();
    check_all(seeds(2, 20), |scene| postgres.hold_tasks_of(scene, "3s"));
}

#[test]
fn with_attribution_by_turn_it_is() {
    let by_turn = |scene: &mut Scene| scene.set_env("MOORLINE_FAIL", "by_turn=return");
    let failure = (1..=16)
        .filter_map(|seed| Story::new(seed, by_turn).check().err())
        .find(|why| why.starts_with("work was lost"));
    println!("{}", failure.expect("was moorline built with `--features failpoints`?"));
}
