use std::{sync::Arc, time::Duration};

use futures_util::FutureExt;
use moorline_e2e::cluster::Postgres;
use moorline_store::{
    Attachment, Interest, NewTask, Position, Store, StoreError, TaskId, WorkspaceKey, conformance,
};
use moorline_store_postgres::PostgresStore;
use tokio::task::JoinSet;

const NOTE: &[u8] = br#"{"type":"note"}"#;

async fn connect(url: String) -> Result<PostgresStore, StoreError> {
    PostgresStore::builder(url).lease(Duration::from_secs(120)).connect().await
}

async fn attached_task(store: &PostgresStore) -> (TaskId, Box<dyn Attachment>) {
    let id = TaskId::random(WorkspaceKey::of("/project".as_ref())).unwrap();
    store.create(NewTask::new(id, b"{}".to_vec())).await.unwrap();
    (id, store.try_attach(id).await.unwrap().unwrap())
}

#[tokio::test]
async fn processes_that_start_at_once_migrate_once_and_pass_the_suite() {
    let postgres = Postgres::start();
    let stores = (0..8).map(|_| connect(postgres.url())).collect::<JoinSet<_>>().join_all().await;
    let mut stores = stores.into_iter().map(|store| Arc::new(store.unwrap())).collect::<Vec<_>>();
    conformance::run_optional(&*stores[0]).await.unwrap();
    conformance::run(stores.pop().unwrap(), stores.pop().unwrap()).await.unwrap();

    postgres.sql("INSERT INTO moorline_migrations VALUES (99)");
    assert!(connect(postgres.url()).await.unwrap_err().to_string().contains("schema version 99"));
}

#[tokio::test]
async fn children_are_found_by_their_requests() {
    let postgres = Postgres::start();
    let store = connect(postgres.url()).await.unwrap();
    let (parent, _) = attached_task(&store).await;
    let mut tasks = Vec::new();
    for request in [r#"{"parent": "ID"}"#, r#"{"continues": "ID"}"#, r#"{"parent": "ID"#] {
        tasks.push(TaskId::random(parent.workspace()).unwrap());
        let request = request.replace("ID", &parent.to_string());
        store.create(NewTask::new(tasks[tasks.len() - 1], request.into())).await.unwrap();
    }
    assert_eq!(store.scan_for_children(parent).await.unwrap(), tasks[..1]);
}

#[tokio::test]
async fn a_workspace_with_only_contexts_left_can_be_found_and_tidied() {
    let postgres = Postgres::start();
    let store = connect(postgres.url()).await.unwrap();
    let id = TaskId::random(WorkspaceKey::of("/project".as_ref())).unwrap();
    store.create(NewTask::new(id, b"{}".to_vec()).in_context("c", None)).await.unwrap();
    store.delete(id).await.unwrap();
    assert_eq!(store.workspaces().await.unwrap(), [id.workspace()]);
    store.tidy(id.workspace()).await.unwrap();
    assert_eq!(store.workspaces().await.unwrap(), []);
}

#[tokio::test]
async fn after_a_takeover_the_old_holder_can_write_nothing() {
    let postgres = Postgres::start();
    let store = connect(postgres.url()).await.unwrap();
    let (id, mut old) = attached_task(&store).await;
    // As if its holder had been frozen, with its own clock too.
    postgres.sql("UPDATE moorline_tasks SET lease_until = now()");
    let mut new = store.try_attach(id).await.unwrap().unwrap();

    old.append(NOTE).unwrap();
    let writes = [
        old.commit().await.err(),
        old.close_inbox(None).await.err(),
        old.settle(b"{}").await.err(),
    ];
    assert!(writes.iter().all(|error| matches!(error, Some(StoreError::Lost(_)))), "{writes:?}");
    old.detach().await;
    assert!(store.is_attached(id).await.unwrap());
    assert_eq!(new.append(NOTE).unwrap().seq(), 1);
    new.commit().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_restart_holds_writes_up_and_loses_none() {
    let mut postgres = Postgres::start();
    let store = connect(postgres.url()).await.unwrap();
    let (id, mut attachment) = attached_task(&store).await;
    attachment.append(NOTE).unwrap();
    attachment.flush().await.unwrap();
    let mut changes = store.subscribe(id, Interest::Progress);

    postgres.crash();
    attachment.append(NOTE).unwrap();
    let committing = tokio::spawn(async move { attachment.commit().await });
    postgres.resume();
    committing.await.unwrap().unwrap();
    changes.changed().await;
    assert_eq!(store.read_journal(id, Position::START).await.unwrap().records.len(), 2);

    postgres.sql("UPDATE moorline_journal SET line = 'x' WHERE seq = 1");
    assert!(
        matches!(store.read_journal(id, Position::START).await, Err(StoreError::Damaged(damage)) if damage.seq == 1)
    );
}

#[tokio::test]
async fn a_holder_that_cannot_renew_learns_that_its_lease_is_lost() {
    let mut postgres = Postgres::start();
    let store = PostgresStore::builder(postgres.url())
        .lease(Duration::from_secs(3))
        .connect()
        .await
        .unwrap();
    let (_, attachment) = attached_task(&store).await;
    postgres.crash();
    tokio::time::timeout(Duration::from_secs(120), attachment.lost()).await.unwrap();
}

#[tokio::test]
async fn tls_modes_mean_what_they_mean_to_psql() {
    let mut postgres = Postgres::start();
    assert!(connect(postgres.url() + "?sslmode=require").await.is_err());
    let [ours, other] =
        [(); 2].map(|()| rcgen::generate_simple_self_signed(["127.0.0.9".to_owned()]).unwrap());
    postgres.enable_tls(&ours.cert.pem(), &ours.signing_key.serialize_pem());

    let _store =
        connect(postgres.url() + "?sslmode=require&application_name=secure").await.unwrap();
    assert_eq!(postgres.sql("SELECT ssl FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE application_name = 'secure'"), "t");
    for (root, is_trusted) in [(ours, true), (other, false)] {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, root.cert.pem()).unwrap();
        let url =
            format!("{}?sslmode=verify-full&sslrootcert={}", postgres.url(), file.path().display());
        assert_eq!(connect(url).await.is_ok(), is_trusted);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn on_a_full_server_processes_wait_for_a_connection_and_make_do_with_one() {
    let postgres = Postgres::start();
    postgres.sql("CREATE ROLE agent LOGIN CONNECTION LIMIT 2; GRANT ALL ON SCHEMA public TO agent");
    let url = postgres.url().replace("moorline@", "agent@");
    let drive = async |url| {
        let store = connect(url).await.unwrap();
        let (id, mut attachment) = attached_task(&store).await;
        let mut readers = JoinSet::new();
        for store in std::iter::repeat_n(store.clone(), 8) {
            readers.spawn(async move { store.meta(id).await.unwrap() });
        }
        attachment.append(NOTE).unwrap();
        attachment.settle(b"{}").await.unwrap();
        readers.join_all().await;
        attachment.detach().await;
    };
    let drivers: JoinSet<_> = (0..6).map(|_| drive(url.clone())).collect();
    drivers.join_all().await;
    assert_eq!(postgres.sql("SELECT count(terminal) FROM moorline_tasks"), "6");
}

#[tokio::test]
async fn reads_that_their_caller_has_set_aside_hold_up_no_other() {
    let postgres = Postgres::start();
    let store = connect(postgres.url()).await.unwrap();
    let (id, _attachment) = attached_task(&store).await;
    // Many more than the pool has connections.
    let mut set_aside: Vec<_> = (0..100).map(|_| store.meta(id)).collect();
    for read in &mut set_aside {
        assert!(read.now_or_never().is_none());
    }
    assert_eq!(store.meta(id).await.unwrap(), b"{}");
}

#[tokio::test]
async fn a_full_server_is_reported_once_the_wait_for_room_is_over() {
    let postgres = Postgres::start();
    postgres.sql("CREATE ROLE agent LOGIN CONNECTION LIMIT 0");
    let builder = PostgresStore::builder(postgres.url().replace("moorline@", "agent@"));
    let refusal = builder.wait_for_room(Duration::ZERO).connect().await.unwrap_err();
    assert!(refusal.to_string().contains("too many connections"), "{refusal}");
}
