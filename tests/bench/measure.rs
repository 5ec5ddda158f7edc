//! Timing, sizing and printing.

use std::{
    fs,
    path::Path,
    process::{Command, Stdio},
    time::{Duration, Instant},
};

pub(crate) fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The median of each contender, measured in turns so that all meet the same noise.
pub(crate) fn in_turns<const N: usize>(
    rounds: usize,
    mut contenders: [&mut dyn FnMut() -> f64; N],
) -> [f64; N] {
    let rounds: Vec<_> =
        (0..rounds).map(|_| contenders.each_mut().map(|measure| measure())).collect();
    std::array::from_fn(|contender| median(rounds.iter().map(|round| round[contender])))
}

pub(crate) fn ms(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1000.0
}

/// How long a command that must succeed takes, from start to exit.
pub(crate) fn time(command: &mut Command) -> f64 {
    let started = Instant::now();
    moorline_e2e::peers::run(command);
    ms(started.elapsed())
}

/// A process's peak resident memory so far, in MiB.
pub(crate) fn peak_memory(pid: u32) -> Option<f64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    Some(
        status
            .lines()
            .find_map(|line| line.strip_prefix("VmHWM:"))?
            .trim_end_matches("kB")
            .trim()
            .parse::<f64>()
            .ok()?
            / 1024.0,
    )
}

/// The last peak that can be read before the command exits.
pub(crate) fn memory_of(command: &mut Command) -> f64 {
    let mut child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    let peak = std::iter::from_fn(|| peak_memory(child.id())).last();
    assert!(child.wait().unwrap().success());
    peak.unwrap()
}

/// The length of all files under a folder, in MB.
pub(crate) fn size_of(path: &Path) -> f64 {
    match fs::read_dir(path) {
        Ok(entries) => entries.map(|entry| size_of(&entry.unwrap().path())).sum(),
        Err(_) => fs::symlink_metadata(path).unwrap().len() as f64 / 1e6,
    }
}

fn figure(value: f64, unit: &str) -> String {
    let decimals = [100.0, 10.0].iter().filter(|limit| value < **limit).count();
    format!("{value:.decimals$} {unit}")
}

/// The ratio says how many times better ours is: more for a rate, less for anything else.
pub(crate) fn row(work: &str, unit: &str, ours: f64, peer: &str, theirs: f64) {
    let ratio = if unit.ends_with("/s") { ours / theirs } else { theirs / ours };
    println!("| {work} | {} | {peer}: {} | {ratio:.2} |", figure(ours, unit), figure(theirs, unit));
}

pub(crate) fn alone(work: &str, unit: &str, ours: f64) {
    println!("| {work} | {} | | |", figure(ours, unit));
}
