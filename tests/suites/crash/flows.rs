//! Strikes at a flow: a step, a command, an isolated agent and its landing. The flow is in `flow_program.rs`.

use moorline_e2e::{
    binary,
    scene::{Json, Scene, steps},
};
use moorline_fake_provider::Reply;

use super::{
    Sample,
    faults::{self, Fault},
};
use crate::cli::{call, of_type, shell};

/// Runs the flow with a fault at its Nth point, and then to its end. False if it has fewer points.
fn strike_and_finish(fault: Fault, point: usize) -> bool {
    let mut scene = Scene::new(steps([call(shell("echo agent >> log")), Reply::text("done")]));
    scene.set_env("MOORLINE_BASE_URL", scene.fake.url());
    scene.write("log", "");
    let program = |scene: &Scene| scene.command(binary("examples/struck-flow"));

    let mut struck = program(&scene);
    fault.arm(&scene, &mut struck, point);
    scene.finish(&mut struck);
    let has_struck = faults::has_struck(&scene);
    if fault == Fault::PowerLoss {
        faults::drop_unsynced(&scene);
        scene.set_env("MOORLINE_FAIL", "boot=return(later)");
    }
    let finished = scene.finish(&mut program(&scene));
    let at = format!("{fault:?} at {point}: {finished:?}");
    assert_eq!(finished.code, Some(0), "{at}");

    let listed = scene.json(&["list"], 0);
    let [agent, flow] = &listed["tasks"].as_array().unwrap()[..] else { panic!("{listed}, {at}") };
    let mut cut_off = finished.stdout;
    if scene.journal(&agent.text("task")).iter().any(|record| record["interrupted"] == true) {
        cut_off.push_str(" agent");
    }
    let log = scene.read("log");
    for effect in ["step", "command", "agent"] {
        let runs = log.lines().filter(|line| *line == effect).count();
        assert!(runs == 1 || (runs == 0 && cut_off.contains(effect)), "{effect} in {log:?}, {at}");
    }
    assert_eq!(of_type(&scene.journal(&flow.text("task")), "step_ended").len(), 4, "{at}");
    has_struck
}

#[test]
fn a_flow_repeats_no_step_agent_or_landing() {
    for fault in [Fault::Kill, Fault::PowerLoss, Fault::DiskFull] {
        let mut sample = Sample::new();
        let strikes = sample.numbers(25).take_while(|&point| strike_and_finish(fault, point));
        let strikes = strikes.count();
        assert!(strikes >= 3, "was the flow built with `--features moorline/failpoints`?");
        println!("{fault:?}, a flow: {strikes} points");
    }
}
