//! A flow's agents: conversations, folders, types, races, budgets and pauses.

use std::sync::Arc;

use moorline::{
    Error,
    engine::{Bound, Ending, PauseCode, State},
    flow::{Flow, Landing, RunError, StepError},
};
use moorline_backend::{Capability, EventKind, Trouble};
use moorline_backend_mock::{MockBackend, Script, When, event};
use serde_json::json;

use crate::world::{World, pause_of};

fn writes(path: &str, content: &str) -> Script {
    Script::text("done").write(path, content)
}

/// What the session with this prompt was told of the user's earlier words.
fn heard_before(world: &World, prompt: &str) -> Vec<String> {
    let sessions = world.mock.sessions();
    let session = sessions
        .iter()
        .find(|it| it.spec.prompt.as_ref().is_some_and(|it| it.text.contains(prompt)));
    let said = session.unwrap().spec.history.events().iter().filter_map(|event| match event {
        EventKind::UserMessage { message, .. } => Some(message.text.clone()),
        _ => None,
    });
    said.collect()
}

#[tokio::test]
async fn conversations_share_or_copy_words_and_files_as_they_are_asked_to() {
    let mock = MockBackend::new()
        .rule("one", writes("a", "one"))
        .rule("review", writes("a", "spoiled"))
        .rule("two", writes("b", "two"))
        .rule("forked", writes("c", "forked"))
        .rule("shared", writes("d", "shared"));
    let world = World::new(mock);
    let seen = world.run(async |flow| {
        let mut coder = flow.agent("a").isolated();
        coder.ask("1", "one").await?;
        let mut reviewer = flow.agent("a").beside(&coder).read_only();
        reviewer.ask("2", "review").await?;
        let mut fork = coder.fork(&flow);
        coder.ask("3", "two").await?;
        fork.ask("4", "forked").await?;
        flow.agent("a").ask("5", "shared").await?;
        let before_landing = flow.run("ls", "ls").await?.text;
        let in_fork = fork.run("ls fork", "cat a; ls").await?.text;
        assert!(coder.run("build", "echo built > e").await?.succeeded());
        let landed = coder.land("land", Landing::new()).await?;
        Ok((before_landing, in_fork, landed.paths))
    });
    let (before_landing, in_fork, landed) = seen.await.unwrap();
    assert_eq!((before_landing.trim(), in_fork.trim()), ("d", "onea\nc"));
    assert_eq!(landed, ["a", "b", "e"].map(std::path::PathBuf::from));
    assert_eq!(["a", "b", "c", "e"].map(|name| world.read(name)), ["one", "two", "", "built\n"]);
    assert_eq!(
        ["review", "two", "forked"].map(|it| heard_before(&world, it)),
        [vec![], vec!["one"], vec!["one"]]
    );
    assert_eq!(world.mock.sessions()[1].spec.capability, Capability::ReadOnly);
}

#[tokio::test]
async fn a_conflict_is_an_error_or_goes_to_its_author_and_not_to_the_reviewer() {
    let mock = MockBackend::new()
        .rule("conflict", writes("line", "purple\n"))
        .rule("red", writes("line", "red\n"))
        .rule("blue", writes("line", "blue\n"))
        .rule(When::new(), Script::text("fine"));
    let world = World::new(mock);
    let result = world.run(async |flow| {
        let (mut red, mut blue) = (flow.agent("a").isolated(), flow.agent("a").isolated());
        red.ask("red", "red").await?;
        blue.ask("blue", "blue").await?;
        flow.agent("a").beside(&blue).read_only().ask("review", "look").await?;
        let failed = red.land("check", Landing::new().with_check("echo no; false")).await;
        assert!(matches!(failed, Err(StepError::Check { output, .. }) if output.contains("no")));
        red.land("land red", Landing::new()).await?;
        let conflict = blue.land("try", Landing::new()).await;
        assert!(matches!(conflict, Err(StepError::Conflict { paths, .. }) if paths == [std::path::Path::new("line")]));
        let landed = blue.land("resolve", Landing::new().resolving()).await?;
        Ok((flow.id(), landed.resolved_by == blue.task()))
    });
    let (flow, is_resolvers) = result.await.unwrap();
    assert!(is_resolvers);
    assert_eq!(
        (world.read("line"), heard_before(&world, "conflict")),
        ("purple\n".into(), vec!["blue".into()])
    );
    let total =
        world.open().await.engine().settlement(flow).await.unwrap().unwrap().total_usage.unwrap();
    assert_eq!(total.input_tokens, 4 * event::usage().input_tokens);
}

#[tokio::test]
async fn an_answer_that_misses_the_schema_or_the_type_is_repaired_twice_at_most() {
    let scripts = [
        Script::text("prose"),
        Script::json(json!({"value": ["no address"]})),
        Script::json(json!({"value": ["127.0.0.1"]})),
    ];
    let world =
        World::new(MockBackend::with_scripts(
            scripts.into_iter().chain(vec![Script::text("prose"); 3]),
        ));
    let result = world.run(async |flow| {
        let addresses: Vec<std::net::Ipv4Addr> =
            flow.agent("a").ask_for("good", "list them").await?;
        let hopeless = flow.agent("a").ask_for::<bool>("bad", "yes or no").await;
        Ok((addresses, matches!(hopeless, Err(StepError::BadAnswer { .. }))))
    });
    assert_eq!(result.await.unwrap(), (vec![std::net::Ipv4Addr::LOCALHOST], true));
    let prompts = world.prompts();
    assert!(prompts[1].contains("not JSON") && prompts[2].contains("invalid IPv4"), "{prompts:?}");
    assert_eq!(prompts.len(), 6);
}

#[tokio::test]
async fn a_race_cancels_its_losers_and_a_replay_runs_only_the_winner() {
    let stalls = Script::turn([event::text("hm")]).stall();
    let world = World::new(
        MockBackend::new().rule("slow", stalls).rule("quick", Script::text("won").rendezvous(2)),
    );
    let race = async |flow: &Flow| {
        let entrant = async |flow: Flow, prompt| Ok(flow.agent("a").ask("ask", prompt).await?.text);
        flow.race("race", ["slow", "quick"], entrant).await
    };
    world
        .run_until_killed(async |flow| {
            race(&flow).await?;
            world.die().await
        })
        .await;
    let moorline = world.open().await;
    let flow = moorline.flow(world.project(), "test").spawn().await.unwrap();
    let mut states = Vec::new();
    for child in moorline.engine().inspect(flow).await.unwrap().children {
        states.push(moorline.engine().state(child).await.unwrap());
    }
    assert!(
        states.contains(&State::Settled(Ending::Cancelled))
            && states.contains(&State::Settled(Ending::Succeeded))
    );
    assert_eq!(world.run(async |flow| race(&flow).await).await.unwrap(), "won");
    assert_eq!(world.mock.sessions().len(), 2);
}

#[tokio::test]
async fn all_of_a_flows_agents_share_its_budget() {
    let world = World::new(MockBackend::new().rule(When::new(), Script::text("done")));
    let moorline = world.builder().cost_budget(3.0 * event::COST_USD).open().await.unwrap();
    let result = moorline.flow(world.project(), "test").run(async |flow| {
        for round in 0..10 {
            flow.scope(round).agent("a").ask("ask", "go").await?;
        }
        Ok(())
    });
    let Err(Error::Flow(RunError::Ended { settlement, .. })) = result.await else { panic!() };
    assert_eq!((settlement.stopped_by, world.mock.sessions().len()), (Some(Bound::CostBudget), 3));
    assert!((settlement.total_cost_usd.unwrap() - 3.0 * event::COST_USD).abs() < 1e-9);
}

#[tokio::test]
async fn a_quota_pauses_the_flow_once_its_other_steps_are_done_and_the_agent_can_be_moved() {
    let limited = Script::turn([event::troubled_result(Trouble::Quota, "no credit")]);
    let world = World::new(MockBackend::new().rule(When::new(), limited));
    let spare = Arc::new(MockBackend::new().rule(When::new(), Script::text("from the spare")));
    let moorline = world.builder().agent("spare", spare).open().await.unwrap();
    let has_paused = tokio::sync::Notify::new();
    let code = async |flow: Flow| {
        let mut agent = flow.agent("a");
        let deploy = flow.step("deploy", async {
            has_paused.notified().await;
            world.effect("deployed").await
        });
        let (answer, deployed) = tokio::join!(agent.ask("ask", "go"), deploy);
        answer?;
        Ok((agent.ask("again", "go").await?.text, deployed?))
    };
    let request = moorline.flow(world.project(), "test").on_progress(|update| {
        if let moorline::engine::Record::Paused(_) = update.entry.record {
            has_paused.notify_one();
        }
    });
    let pause = pause_of(request.run(&code).await);
    let flow = moorline.flow(world.project(), "test").spawn().await.unwrap();
    assert!(
        pause.code == PauseCode::Quota
            && pause.error.contains(&format!("moorline wait {flow} --agent spare")),
        "{pause}"
    );

    // From an engine that does not know that agent, as the command does not.
    world.open().await.move_to_agent(flow, "spare").await.unwrap();
    let result = moorline.flow(world.project(), "test").run(&code).await.unwrap();
    assert_eq!(result, ("from the spare".into(), "deployed".into()));
    assert_eq!(world.effects(), ["deployed"]);
}

#[tokio::test]
async fn a_wrong_agents_name_can_be_corrected_and_a_removed_child_is_not_made_again() {
    let limited = Script::turn([event::troubled_result(Trouble::Quota, "no credit")]);
    let world = World::new(MockBackend::new().rule(When::new(), limited));
    let asking =
        |name| async move |flow: Flow| Ok(flow.agent(name).ask("ask", "go").await.map(drop));
    assert!(
        pause_of(world.run(asking("b")).await)
            .error
            .contains("there is no agent `b`; there are: a")
    );
    let child = pause_of(world.run(asking("a")).await).origin.unwrap();
    world.open().await.remove(child).await.unwrap();
    assert!(matches!(world.run(asking("a")).await.unwrap(), Err(StepError::CutOff { .. })));
    assert_eq!(world.mock.sessions().len(), 1);
}

#[tokio::test]
async fn a_race_is_won_although_a_rival_is_at_its_quota() {
    let limited = Script::turn([event::troubled_result(Trouble::Quota, "no credit")]);
    let world = World::new(
        MockBackend::new().rule("limited", limited).rule(When::new(), Script::text("won")),
    );
    let won = world.run(async |flow| {
        let entrant = async |flow: Flow, prompt| {
            let mut agent = flow.agent("a");
            agent.ask("first", prompt).await?;
            flow.sleep("rest", std::time::Duration::from_millis(1)).await;
            agent.ask("second", prompt).await?;
            Ok(agent.ask("third", prompt).await?.text)
        };
        let race = async |flow: Flow, _| flow.race("race", ["limited", "healthy"], entrant).await;
        flow.each(["x", "y"], 2, race).await.into_iter().collect::<Result<Vec<_>, _>>()
    });
    assert_eq!(won.await.unwrap(), ["won", "won"]);
}

#[tokio::test]
async fn a_race_pauses_once_no_branch_can_win() {
    let limited = Script::turn([event::troubled_result(Trouble::Quota, "no credit")]);
    let world = World::new(MockBackend::new().rule(When::new(), limited));
    let entrant = async |flow: Flow, name| match name {
        "fails" => Err("no".into()),
        _ => Ok(flow.agent("a").ask("ask", name).await?.text),
    };
    let raced = world.run(async |flow| flow.race("race", ["a", "fails", "b"], entrant).await);
    assert_eq!(pause_of(raced.await).code, PauseCode::Quota);
}

#[tokio::test]
async fn gc_keeps_a_finished_flow_and_one_that_was_removed_starts_afresh() {
    let world =
        World::new(MockBackend::with_scripts([Script::text("first"), Script::text("second")]));
    let code = async |flow: Flow| Ok((flow.id(), flow.agent("a").ask("ask", "go").await?.text));
    let ((flow, _), moorline) = (world.run(code).await.unwrap(), world.open().await);
    moorline.remove(flow).await.unwrap();
    assert_eq!(world.run(code).await.unwrap().1, "second");
    assert_eq!(moorline.collect_garbage(std::time::Duration::ZERO).await.unwrap().tasks.len(), 2);
    assert_eq!(world.run(code).await.unwrap().1, "second");
}
