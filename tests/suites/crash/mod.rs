//! The crash sweep. It needs a `moorline` built with the `failpoints` feature, which `cargo xtask` provides.
//!
//! By default a seeded part of each sweep runs. `cargo xtask crash` runs all of it.

mod checks;
mod faults;
mod flows;
mod isolation;
mod rewinds;
mod scenarios;
mod stops;

use std::{fs, time::Instant};

use moorline_e2e::scene::Scene;

use self::{
    checks::{check, check_rewind},
    faults::Fault,
    scenarios::{Act, Play, Scenario},
};

struct Sample {
    is_full: bool,
    random: fastrand::Rng,
}

impl Sample {
    fn new() -> Self {
        let seed = std::env::var("MOORLINE_SWEEP_SEED").map_or(1, |seed| seed.parse().unwrap());
        // Shown if the test fails.
        println!("MOORLINE_SWEEP_SEED={seed}");
        Self {
            is_full: std::env::var_os("MOORLINE_SWEEP_ALL").is_some(),
            random: fastrand::Rng::with_seed(seed),
        }
    }

    /// 1, 2, 3 and so on, or about every `stride`th of them.
    fn numbers(&mut self, stride: usize) -> impl Iterator<Item = usize> {
        let stride = if self.is_full { 1 } else { stride };
        std::iter::repeat_with(move || self.random.usize(1..=stride)).scan(0, |sum, step| {
            *sum += step;
            Some(*sum)
        })
    }
}

/// Strikes each act at each of its points in turn, in a fresh scene each time. Gives how many strikes landed.
fn sweep(scenario: &Scenario, fault: Fault, stride: usize) -> Result<usize, String> {
    let (mut sample, mut strikes) = (Sample::new(), 0);
    for struck in 0..scenario.acts.len() {
        for point in sample.numbers(stride) {
            let mut play = Play::new(scenario);
            let (before, after) = scenario.acts.split_at(struck);
            before.iter().for_each(|&act| play.perform(act));
            if !play.strike(after[0], fault, point) {
                break;
            }
            strikes += 1;
            let durable = faults::durable_journals(&play.scene);
            after.iter().for_each(|&act| play.perform(act));
            check(&play, &durable).and_then(|()| check_rewind(&play)).map_err(|why| {
                format!("{}: {fault:?} at point {point} of {:?}: {why}", scenario.name, after[0])
            })?;
        }
    }
    Ok(strikes)
}

fn sweep_all(fault: Fault) {
    for scenario in scenarios::ALL {
        let strikes = sweep(scenario, fault, 9).unwrap();
        assert!(
            strikes >= 3,
            "only {strikes} strikes landed; was moorline built with `--features failpoints`?"
        );
        println!("{fault:?}, {}: {strikes} points", scenario.name);
    }
}

#[test]
fn a_kill_at_every_point() {
    sweep_all(Fault::Kill);
}

#[test]
fn a_power_loss_at_every_point() {
    sweep_all(Fault::PowerLoss);
}

#[test]
fn a_full_disk_at_every_write() {
    sweep_all(Fault::DiskFull);
}

#[test]
fn with_one_sync_removed_the_sweep_fails() {
    let broken = Scenario { sabotage: Some("skip_start_sync=return"), ..scenarios::TOOLS };
    let failure = sweep(&broken, Fault::PowerLoss, 1).unwrap_err();
    assert!(failure.contains("ran twice"), "{failure}");
    println!("without the sync before a call: {failure}");
}

#[test]
fn a_journal_cut_at_every_byte() {
    let mut play = Play::new(&scenarios::TOOLS);
    scenarios::TOOLS.acts.iter().for_each(|&act| play.perform(act));
    let folder = play.scene.task_folder(play.task());
    let (journal, log) = (fs::read(folder.join("events.jsonl")).unwrap(), play.scene.read("log"));
    let mut cuts = 0;
    for cut in Sample::new().numbers(150).take_while(|&cut| cut <= journal.len()) {
        let kept = &journal[..cut - 1];
        let whole_lines =
            &kept[..kept.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1)];
        // The worst case: every call that is on record as started has had its effect.
        let ran = checks::started_effects(&moorline_e2e::scene::json_lines(
            str::from_utf8(whole_lines).unwrap(),
        ));
        play.scene.write(
            "log",
            log.split_inclusive('\n')
                .filter(|line| ran.contains(&line.trim().to_owned()))
                .collect::<String>(),
        );
        fs::write(folder.join("events.jsonl"), kept).unwrap();
        for file in ["terminal.json", "inbox.closed"] {
            fs::remove_file(folder.join(file)).unwrap();
        }
        play.perform(Act::Wait);
        check(&play, &[(folder.join("events.jsonl"), whole_lines.to_vec())])
            .unwrap_or_else(|why| panic!("cut at {cut}: {why}"));
        cuts += 1;
    }
    println!("journal of {} bytes: {cuts} cuts", journal.len());
}

#[test]
fn several_kills_in_one_task() {
    let mut sample = Sample::new();
    let rounds = if sample.is_full { 500 } else { 10 };
    let is_plain = |scenario: &&Scenario| scenario.acts == [Act::Spawn, Act::Wait];
    for scenario in scenarios::ALL.iter().filter(is_plain).cycle().take(rounds) {
        let mut play = Play::new(scenario);
        play.perform(Act::Spawn);
        let points = [(); 6].map(|()| sample.random.usize(1..=25));
        for point in points {
            play.strike(Act::Wait, Fault::Kill, point);
        }
        play.perform(Act::Wait);
        check(&play, &[])
            .and_then(|()| check_rewind(&play))
            .unwrap_or_else(|why| panic!("{}, kills at {points:?}: {why}", scenario.name));
    }
}

#[test]
fn real_kills_at_random_moments() {
    let mut sample = Sample::new();
    let (wanted, mut kills, mut tasks) = (if sample.is_full { 1000 } else { 40 }, 0, 0);
    for scenario in
        scenarios::ALL.iter().filter(|scenario| scenario.acts.last() == Some(&Act::Wait)).cycle()
    {
        let (preparation, _) = scenario.acts.split_at(scenario.acts.len() - 1);
        let [mut timed, mut play] = [(); 2].map(|()| Play::new(scenario));
        for &act in preparation {
            timed.perform(act);
            play.perform(act);
        }
        let started = Instant::now();
        timed.perform(Act::Wait);
        let span = started.elapsed();
        while kills < wanted
            && kill_after(&play.scene, play.task(), span.mul_f64(sample.random.f64() * 0.6))
        {
            kills += 1;
        }
        let durable = faults::durable_journals(&play.scene);
        play.perform(Act::Wait);
        check(&play, &durable)
            .and_then(|()| check_rewind(&play))
            .unwrap_or_else(|why| panic!("{}: {why}", scenario.name));
        tasks += 1;
        if kills == wanted {
            return println!("{kills} real kills over {tasks} tasks");
        }
    }
}

/// Whether the kill found the wait still running. The delay is the test's random input, and orders nothing.
fn kill_after(scene: &Scene, task: &str, delay: std::time::Duration) -> bool {
    let running = scene.start(&mut scene.moorline(&["wait", task, "--json"]));
    std::thread::sleep(delay);
    running.signal(rustix::process::Signal::KILL);
    running.finish().code.is_none() && !scene.task_folder(task).join("terminal.json").exists()
}

#[test]
fn a_timeout_ends_a_wait_whose_disk_never_answers() {
    let mut play = Play::new(&scenarios::TOOLS);
    play.perform(Act::Spawn);
    let mut stuck = play.scene.moorline(&["wait", play.task(), "--timeout", "2s"]);
    play.scene.finish(stuck.env("MOORLINE_FAIL", "journal_write=pause")).complained(3, "resumable");
    play.perform(Act::Wait);
    check(&play, &[]).unwrap();
}
