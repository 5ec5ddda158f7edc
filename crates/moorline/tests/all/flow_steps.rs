//! A flow's own steps, and their replay.

use std::{sync::OnceLock, time::Duration};

use futures_util::FutureExt;
use moorline::{
    Error,
    engine::{Bound, Ending, Outcome, PauseCode, Record, WaitOptions},
    flow::{Command, Flow, Result, RunError, StepError},
};
use moorline_backend::EventKind;
use moorline_backend_mock::MockBackend;
use parking_lot::Mutex;

use crate::world::{World, pause_of};

fn world() -> World {
    World::new(MockBackend::new())
}

#[tokio::test]
async fn results_and_errors_are_replayed_and_only_a_repeatable_step_runs_twice() {
    let (world, has_begun) = (world(), tokio::sync::Notify::new());
    let code = async |flow: Flow, dies: bool| {
        let done = flow.step("done", world.effect("done")).await;
        let failed =
            flow.step::<()>("failed", async { Err(world.effect("failed").await?.into()) }).await;
        let again = flow.repeatable_step("again", async {
            world.effect("again").await?;
            has_begun.notify_one();
            if dies { std::future::pending().await } else { Ok(2) }
        });
        let once = flow.step::<()>("once", async {
            world.effect("once").await?;
            has_begun.notified().await;
            world.die().await
        });
        let (again, once) = tokio::join!(again, once);
        Ok((
            done?,
            failed.unwrap_err().to_string(),
            again?,
            matches!(once, Err(StepError::CutOff { .. })),
        ))
    };
    world.run_until_killed(async |flow| code(flow, true).await.map(drop)).await;
    for _ in 0..2 {
        let result = world.run(async |flow| code(flow, false).await).await.unwrap();
        assert_eq!(result, ("done".into(), "failed".into(), 2, true));
        let mut effects = world.effects();
        effects.sort();
        assert_eq!(effects, ["again", "again", "done", "failed", "once"]);
    }
}

#[tokio::test]
async fn code_that_does_not_fit_the_record_pauses_and_the_right_code_goes_on() {
    let world = world();
    let right = async |flow: &Flow| -> Result<()> {
        flow.step("first", world.effect("first")).await?;
        assert!(flow.run("second", "true").await?.succeeded());
        Ok(())
    };
    world
        .run_until_killed(async |flow| {
            right(&flow).await?;
            world.die().await
        })
        .await;

    let renamed =
        async |flow: Flow| Ok(flow.step("renamed", world.effect("renamed")).await.is_ok());
    let twice = async |flow: Flow| {
        right(&flow).await?;
        Ok(flow.step("first", world.effect("twice")).await.is_ok())
    };
    let changed = async |flow: Flow| Ok(flow.run("second", "false").await.is_ok());
    let retyped = async |flow: Flow| Ok(flow.step("first", async { Ok(1) }).await.is_ok());
    let removed = async |flow: Flow| Ok(flow.run("second", "true").await.is_ok());
    let rescoped = async |flow: Flow| {
        Ok(flow.scope("new").step("first", world.effect("rescoped")).await.is_ok())
    };
    let fails_early = async |_: Flow| Err("a new bug".into());
    let pauses = [
        (world.run(rescoped).await, "it has `new` where the record has `first`"),
        (world.run(fails_early).await, "with the error: a new bug"),
        (world.run(renamed).await, "it has `renamed` where the record has `first`"),
        (world.run(twice).await, "`first` is used twice"),
        (world.run(changed).await, "recorded: run true\n  now:      run false"),
        (world.run(retyped).await, "`first` is of another type"),
        (world.run(removed).await, "without the recorded step `first`"),
    ];
    for (result, words) in pauses {
        let pause = pause_of(result);
        assert!(
            pause.code == PauseCode::Program && pause.error.contains(words),
            "{words}: {pause:?}"
        );
    }
    world.run(async |flow| right(&flow).await).await.unwrap();
    assert_eq!(world.effects(), ["first"]);
}

#[tokio::test]
async fn a_step_within_a_step_is_refused() {
    let world = world();
    let nested = async |flow: Flow| {
        Ok(flow
            .step("outer", async { Ok(flow.step("inner", world.effect("inner")).await?) })
            .await?)
    };
    assert!(pause_of(world.run(nested).await).error.contains("`inner` is inside the step `outer`"));
    assert!(world.effects().is_empty());
}

#[tokio::test]
async fn a_branch_that_try_join_dropped_is_no_change_of_code() {
    let world = world();
    let code = async |flow: Flow| -> Result<()> {
        let (begun, has_begun) = tokio::sync::oneshot::channel();
        let fails =
            flow.step::<()>("fails", async { Err(format!("{:?}", has_begun.await).into()) });
        let dropped = flow.step::<()>("dropped", async {
            begun.send(()).unwrap();
            std::future::pending().await
        });
        assert!(futures_util::future::try_join(fails, dropped).await.is_err());
        Ok(())
    };
    world
        .run_until_killed(async |flow| {
            code(flow).await?;
            world.die().await
        })
        .await;
    let resumed = world.run(async |flow| {
        code(flow.clone()).await?;
        Ok(flow.step("after", world.effect("after")).await?)
    });
    assert_eq!(resumed.await.unwrap(), "after");
}

#[tokio::test]
async fn a_replay_comes_to_the_steps_of_a_branch_before_its_rival_fails() {
    let world = world();
    let code = async |flow: &Flow| {
        let has_ended = tokio::sync::Notify::new();
        let fails = async {
            flow.step("slow", async {
                has_ended.notified().await;
                Ok(())
            })
            .await?;
            Err::<(), moorline::flow::BoxError>("not a step's error".into())
        };
        let dropped = async {
            flow.step("b1", world.effect("b1")).await?;
            flow.scope("inner").step("b2", world.effect("b2")).await?;
            let last = async {
                has_ended.notify_one();
                world.effect("b3").await?;
                std::future::pending().await
            };
            Ok(flow.repeatable_step::<()>("b3", last).await?)
        };
        assert!(futures_util::future::try_join(fails, dropped).await.is_err());
        flow.step("after", world.effect("after")).await.unwrap()
    };
    world
        .run_until_killed(async |flow| {
            code(&flow).await;
            world.die().await
        })
        .await;
    assert_eq!(world.run(async |flow| Ok(code(&flow).await)).await.unwrap(), "after");
    assert_eq!(world.effects(), ["b1", "b2", "b3", "after"]);
}

#[tokio::test]
async fn an_item_may_be_added_but_not_renamed() {
    let world = world();
    let pay = async |flow: Flow, items: &[&str]| {
        flow.each(items, 1, async |flow, item| Ok(flow.step("pay", world.effect(item)).await?))
            .await
            .len()
    };
    world
        .run_until_killed(async |flow| {
            pay(flow, &["tpyo"]).await;
            world.die().await
        })
        .await;
    let renamed = world.run(async |flow| Ok(pay(flow, &["typo"]).await)).await;
    assert!(pause_of(renamed).error.contains("it has `typo` where the record has `tpyo`"));
    assert_eq!(world.run(async |flow| Ok(pay(flow, &["new", "tpyo"]).await)).await.unwrap(), 2);
    assert_eq!(world.effects(), ["tpyo", "new"]);
}

#[tokio::test]
async fn each_keeps_to_its_limit_and_to_the_order_of_its_items() {
    let (world, places, third_has_run) =
        (world(), tokio::sync::Semaphore::new(2), tokio::sync::Notify::new());
    let results = world.run(async |flow| {
        let all = flow.each(1..=4, 2, async |flow, item| {
            let _place = places.try_acquire().expect("more than two at once");
            let work = flow.step("work", async {
                match item {
                    1 => third_has_run.notified().await,
                    2 => return Err("no".into()),
                    _ => third_has_run.notify_one(),
                }
                Ok(item)
            });
            Ok(work.await?)
        });
        Ok(Vec::from_iter(all.await.into_iter().map(Result::ok)))
    });
    assert_eq!(results.await.unwrap(), [Some(1), None, Some(3), Some(4)]);
}

#[tokio::test]
#[cfg_attr(any(not(target_os = "linux"), moorline_portable), ignore = "needs the sandbox")]
async fn a_command_is_sandboxed_and_its_argument_stays_text() {
    let world = world();
    let outside = world.project().with_file_name("outside");
    let outputs = world.run(async |flow| {
        let echo = flow.run("echo", Command::new("printf %s").arg("$(touch made); 'x'")).await?;
        let escape =
            flow.run("escape", Command::new("touch").arg(outside.to_str().unwrap())).await?;
        let slow =
            flow.run("slow", Command::new("sleep 600").timeout(Duration::from_millis(1))).await?;
        let quiet = flow.run("quiet", "true").await?;
        Ok((echo.text, escape.exit_code, slow.succeeded(), quiet.text))
    });
    assert_eq!(
        outputs.await.unwrap(),
        ("$(touch made); 'x'".into(), Some(1), false, String::new())
    );
    assert!(!outside.exists() && !world.project().join("made").exists());
}

#[tokio::test]
async fn a_question_waits_through_a_restart_and_is_answered_while_nothing_runs() {
    let world = world();
    let moorline = world.open().await;
    let code = async |flow: Flow| Ok(flow.ask_person("colour", "Which colour?").await?);
    let (asked, is_asked) = tokio::sync::oneshot::channel();
    let mut asked = Some(asked);
    let request = moorline.flow(world.project(), "test").until(async { is_asked.await.unwrap() });
    let request = request.on_progress(move |update| {
        if let Record::Agent(EventKind::ApprovalRequest { .. }) = update.entry.record {
            asked.take().unwrap().send(()).unwrap();
        }
    });
    let Err(Error::Flow(RunError::Stopped(task))) = request.run(code).await else { panic!() };

    let question = moorline.engine().inspect(task).await.unwrap().pending_questions.remove(0);
    assert!(
        moorline.engine().send(task, "hello", moorline::engine::Delivery::Queued).await.is_err()
    );
    moorline.engine().answer(task, &question.id, "red").await.unwrap();
    assert_eq!(world.run(code).await.unwrap(), "red");
}

#[tokio::test]
async fn a_flow_has_a_deadline_a_fixed_input_and_needs_its_code() {
    let world = world();
    let moorline = world.open().await;
    let request = || moorline.flow(world.project(), "test");
    let sleeps = async |flow: Flow| {
        flow.sleep("long", Duration::from_secs(600)).await;
        Ok(())
    };
    let late = request().key("late").deadline(Duration::from_millis(1)).run(sleeps).await;
    assert!(
        matches!(late, Err(Error::Flow(RunError::Ended { settlement, .. })) if settlement.stopped_by == Some(Bound::Deadline))
    );

    let task = request().input(20).spawn().await.unwrap();
    assert!(request().input(21).spawn().await.unwrap_err().to_string().contains("another input"));
    let without_code = moorline.engine().wait(task, WaitOptions::new()).await.unwrap();
    assert!(matches!(without_code, Outcome::Paused(pause) if pause.code == PauseCode::Program));

    let with_code = world
        .builder()
        .flow("test", async |flow| {
            // It borrows, so the compiler could not tell that it is `Send`.
            let input = flow.input::<u32>()?;
            let sums = flow.each(["one"], 1, async |flow, name| {
                Ok(flow.step(name, async { Ok(input + 1) }).await?)
            });
            sums.await.remove(0)
        })
        .open()
        .await
        .unwrap();
    let Outcome::Settled(end) = with_code.engine().wait(task, WaitOptions::new()).await.unwrap()
    else {
        panic!()
    };
    assert_eq!((end.state, end.structured), (Ending::Succeeded, Some(21.into())));
}

#[tokio::test]
async fn branches_that_share_a_queue_and_a_lock_meet_in_a_replay_as_they_first_did() {
    let world = world();
    let code = async |flow: Flow, first: &OnceLock<Vec<u32>>| {
        let (jobs, done) = (Mutex::new(0..40), tokio::sync::Mutex::new(Vec::new()));
        let work = async |flow: Flow, _| {
            while let Some(job) = { jobs.lock().next() } {
                flow.step(&format!("job {job}"), world.effect("job")).await?;
                let mut done = done.lock().await;
                flow.step(&format!("note {job}"), world.effect("note")).await?;
                done.push(job);
            }
            Ok(())
        };
        flow.each(0..5, 5, work).await.into_iter().collect::<Result<()>>()?;
        let done = done.into_inner();
        if first.set(done.clone()).is_ok() {
            world.die::<()>().await;
        }
        Ok(done)
    };
    let first = OnceLock::new();
    world.run_until_killed(async |flow| code(flow, &first).await.map(drop)).await;
    assert_eq!(world.run(async |flow| code(flow, &first).await).await.ok().as_ref(), first.get());
    assert_eq!(world.effects().len(), 80);
}

#[tokio::test]
async fn a_race_that_dropped_a_step_of_the_outer_scope_is_replayed() {
    let (world, has_begun) = (world(), tokio::sync::Notify::new());
    let code = async |outer: Flow, dies: bool| {
        let entrant = async |flow: Flow, name| {
            if name == "limit" {
                return Ok(flow.step("wait", has_begun.notified().map(Ok)).await?);
            }
            outer.step("quick", world.effect("quick")).await?;
            let endless = async {
                world.effect("endless").await?;
                has_begun.notify_one();
                std::future::pending().await
            };
            Ok(outer.repeatable_step("endless", endless).await?)
        };
        outer.race("race", ["work", "limit"], entrant).await?;
        outer.step("after", world.effect("after")).await?;
        if dies { world.die().await } else { Ok(()) }
    };
    world.run_until_killed(async |flow| code(flow, true).await).await;
    world.run(async |flow| code(flow, false).await).await.unwrap();
    assert_eq!(world.effects(), ["quick", "endless", "after"]);
}

#[tokio::test]
async fn a_step_that_has_moved_out_of_its_scope_does_not_run_again() {
    let world = world();
    let paid = async |flow: Flow| {
        flow.scope("a").step("pay", world.effect("pay")).await?;
        world.die().await
    };
    world.run_until_killed(paid).await;
    let moved = async |flow: Flow| {
        let _still_there = flow.scope("a");
        Ok(flow.step("pay", world.effect("pay")).await?)
    };
    assert!(pause_of(world.run(moved).await).error.contains("`pay` where the record has `a/pay`"));
    assert_eq!(world.effects(), ["pay"]);
}
