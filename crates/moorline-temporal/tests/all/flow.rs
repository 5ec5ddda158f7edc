//! A flow that begins on one worker and ends on another.

use moorline::{
    Moorline,
    engine::Record,
    flow::{Flow, Landing, Result},
};
use moorline_e2e::scene::Scene;
use moorline_fake_provider::{Reply, Script, When};
use moorline_temporal::{TaskHost, submit};

use crate::own_worker::{QUEUE, Servers};

async fn two_changes(flow: Flow) -> Result<String> {
    let (mut first, mut second) = (flow.agent("a").isolated(), flow.agent("a").isolated());
    first.ask("first", "write first").await?;
    first.land("land first", Landing::new()).await?;
    second.ask("second", "write second").await?;
    assert!(second.run("build", "echo built > built").await?.succeeded());
    flow.agent("a").ask("shared", "write shared").await?;
    assert!(flow.run("log", "echo once >> log").await?.succeeded());
    let answer = flow.ask_person("go on", "Go on?").await?;

    second.ask("third", "write third").await?;
    second.land("land second", Landing::new().with_check("test -e shared")).await?;
    Ok(format!("{} {answer}", flow.input::<String>()?))
}

#[tokio::test(flavor = "multi_thread")]
#[cfg_attr(any(not(target_os = "linux"), moorline_portable), ignore = "needs the sandbox")]
async fn a_flow_goes_on_at_another_worker_with_all_its_files() {
    let writes = |script: Script, name| {
        let when = When::new().user_contains(format!("write {name}")).step(1);
        script.rule(when, Reply::run(format!("echo {name} >> {name}")))
    };
    let names = ["first", "second", "shared", "third"];
    let scene = Scene::new(
        names.into_iter().fold(Script::new(), writes).default_reply(Reply::text("done")),
    );
    scene.write("own", "own\n");
    let servers = Servers::start(scene).await;
    let host = async |machine: &str| {
        let builder =
            Moorline::builder(servers.environment(machine)).agent("a", servers.settings());
        let moorline = builder.flow("changes", two_changes).open().await.unwrap();
        TaskHost::new(moorline, servers.scene.path(machine).join("work"))
    };
    let client = servers.moorline("client").await;
    let task =
        client.flow(servers.scene.workspace(), "changes").input("said").spawn().await.unwrap();
    let submission = submit(&client, &servers.client, QUEUE, task).await.unwrap();

    let until_it_asks = async {
        let mut progress = client.engine().progress([task]);
        while let Some(update) = progress.next().await.unwrap() {
            assert!(
                !matches!(update.entry.record, Record::Paused(_) | Record::Completed(_))
                    || update.task != task,
                "{update:?}"
            );
            if update.call.is_some_and(|call| call.action.is_question()) {
                return;
            }
        }
    };
    servers.with_worker(host("one").await, until_it_asks).await;
    client.engine().answer(task, &"go on".into(), "yes").await.unwrap();
    let until_it_ends = async {
        let end =
            tokio::time::timeout(std::time::Duration::from_secs(120), submission.settled()).await;
        let view = client.engine().inspect(task).await.unwrap();
        assert_eq!(
            end.ok().and_then(|end| end.unwrap().result).as_deref(),
            Some("said yes"),
            "{view:?}"
        );
    };
    servers.with_worker(host("two").await, until_it_ends).await;

    let result = client.destination(&servers.scene.path("result")).unwrap();
    client.fetch_files(task, &result).await.unwrap();
    for name in names.into_iter().chain(["own", "built"]) {
        assert_eq!(servers.scene.read(&format!("../result/{name}")), format!("{name}\n"));
    }
    assert_eq!(
        (servers.scene.read("../result/log"), servers.scene.fake.model_requests().len()),
        ("once\n".into(), 8)
    );
}
