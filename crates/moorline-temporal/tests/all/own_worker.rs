//! Set-up for tests of a user's own worker: the servers, a `Moorline` on each side, and a workflow of the user's.
#![allow(
    unreachable_pub,
    missing_debug_implementations,
    reason = "the SDK's macros need public items"
)]

use std::time::Duration;

use moorline::{Environment, Moorline, Settings};
use moorline_e2e::{
    cluster::{Postgres, Temporal},
    scene::Scene,
};
use moorline_fake_provider::Wire;
use moorline_store::TaskId;
use moorline_temporal::TaskHost;
use temporalio_client::{Client, ClientOptions, Connection, ConnectionOptions, Url};
use temporalio_macros::{workflow, workflow_methods};
use temporalio_sdk::{Runtime, Worker, WorkerOptions, WorkflowContext, WorkflowResult};

pub(crate) const QUEUE: &str = "the-users-own";

#[workflow]
#[derive(Default)]
pub struct Greeting;

#[workflow_methods]
impl Greeting {
    #[run]
    pub async fn run(_context: &mut WorkflowContext<Self>, name: String) -> WorkflowResult<String> {
        Ok(format!("hello, {name}"))
    }
}

pub(crate) struct Servers {
    pub(crate) scene: Scene,
    pub(crate) client: Client,
    _postgres: Postgres,
    _temporal: Temporal,
}

impl Servers {
    pub(crate) async fn start(mut scene: Scene) -> Self {
        let (postgres, temporal) = (Postgres::start(), Temporal::start());
        postgres.hold_tasks_of(&mut scene, "15s");
        let address: Url = format!("http://{}", temporal.address).parse().unwrap();
        let connection =
            Connection::connect(ConnectionOptions::new(address).build()).await.unwrap();
        let client = Client::new(connection, ClientOptions::new("default").build()).unwrap();
        Self { scene, client, _postgres: postgres, _temporal: temporal }
    }

    /// The scene's variables, with a data folder under `MACHINE/`.
    pub(crate) fn environment(&self, machine: &str) -> Environment {
        let command = self.scene.command("true");
        let variables = command.get_envs().filter_map(|(name, value)| Some((name, value?)));
        Environment::from_iter(variables)
            .with("MOORLINE_DATA_DIR", self.scene.path(machine).join("data"))
    }

    pub(crate) async fn moorline(&self, machine: &str) -> Moorline {
        Moorline::open(self.environment(machine)).await.unwrap()
    }

    /// Settings that point a task at the fake provider.
    pub(crate) fn settings(&self) -> Settings {
        let mut settings = Settings::default();
        settings.base_url = Some(self.scene.fake.base_url(Wire::Chat));
        settings.model = Some("test-model".into());
        settings
    }

    /// Records a task in the scene's workspace.
    pub(crate) async fn spawn(&self, moorline: &Moorline, prompt: &str) -> TaskId {
        let agent = moorline.agent(&self.scene.workspace(), self.settings()).unwrap();
        moorline.spawn(agent.request(prompt)).await.unwrap()
    }

    /// Runs a worker with [`Greeting`] and `host` for as long as `test` takes.
    pub(crate) async fn with_worker(&self, host: TaskHost, test: impl Future<Output = ()>) {
        let mut options = WorkerOptions::new(QUEUE)
            .register_workflow::<Greeting>()
            .unwrap()
            .max_heartbeat_throttle_interval(Duration::from_secs(1))
            .graceful_shutdown_period(Duration::from_millis(1))
            .build();
        host.register(&mut options).unwrap();
        let runtime = Runtime::from_current_tokio(Default::default()).unwrap();
        let mut worker = Worker::new(&runtime, self.client.clone(), options).unwrap();
        let shut_down = worker.shutdown_handle();
        let test = async {
            test.await;
            shut_down();
            Ok(())
        };
        tokio::try_join!(worker.run(), test).unwrap();
    }
}
