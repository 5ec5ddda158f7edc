//! Tasks on a worker of the user's own.

use std::{fs, sync::mpsc};

use moorline_e2e::scene::Scene;
use moorline_engine::{Ending, PauseCode};
use moorline_fake_provider::{ApiError, Reply};
use moorline_temporal::{TaskHost, cancel, submit};
use serde_json::json;
use temporalio_client::{WorkflowGetResultOptions, WorkflowStartOptions};

use crate::own_worker::{Greeting, QUEUE, Servers};

#[tokio::test(flavor = "multi_thread")]
async fn a_worker_hosts_tasks_beside_its_own_workflow() {
    let scene = Scene::new([
        Reply::error(ApiError::status(401)),
        Reply::tool_call("shell", json!({"command": "cp given made"})),
        Reply::text("done"),
        Reply::stall(),
    ]);
    scene.write("given", "travels");
    let servers = Servers::start(scene).await;
    let Servers { scene, client, .. } = &servers;
    let (root, (paused, pauses)) = (scene.path("worker/tasks"), mpsc::channel());
    let host = TaskHost::new(servers.moorline("worker").await, &root)
        .keep_folders(true)
        .on_pause(move |task, pause| paused.send((task, pause.code)).unwrap());
    let moorline = servers.moorline("submitter").await;

    let test = async {
        let task = servers.spawn(&moorline, "copy it").await;
        let end = submit(&moorline, client, QUEUE, task).await.unwrap().settled().await.unwrap();
        assert_eq!(end.result.as_deref(), Some("done"), "{end:?}");
        assert_eq!(Vec::from_iter(pauses.try_iter()), [(task, PauseCode::Auth)]);
        let folder = root.join(task.to_string().replace('/', "-"));
        assert_eq!(fs::read_to_string(folder.join("made")).unwrap(), "travels");
        assert!(!scene.workspace().join("made").exists());

        let task = servers.spawn(&moorline, "stall").await;
        let stalled = submit(&moorline, client, QUEUE, task).await.unwrap();
        scene.fake.received(4).await;
        let options = WorkflowStartOptions::new(QUEUE, "greeting").build();
        let own = client.start_workflow(Greeting::run, "you".to_owned(), options).await.unwrap();
        assert_eq!(
            own.get_result(WorkflowGetResultOptions::default()).await.unwrap(),
            "hello, you"
        );

        cancel(client, task).await.unwrap();
        assert_eq!(stalled.settled().await.unwrap().state, Ending::Cancelled);
    };
    servers.with_worker(host, test).await;
}
