//! No journal makes the store or the engine's folds panic, and an attach cuts nothing that a reader could read.
#![no_main]

use std::{fs, sync::Arc};

use moorline_backend_mock::MockBackend;
use moorline_engine::{Engine, Rig};
use moorline_store::{FileStore, Position, Record, Store, TaskId};

const TASK: &str = "0000000000000000/00000000000000000000000000000000";

/// Gives each line that could be a record a true checksum, which a fuzzer would never find.
fn sealed(bytes: &[u8]) -> Vec<u8> {
    let seal = |(seq, line): (u64, &[u8])| match Record::seal(
        seq,
        line.strip_suffix(b"\n").unwrap_or_default(),
    ) {
        Ok(record) => [record.json(), "\n"].concat().into_bytes(),
        Err(_) => line.to_vec(),
    };
    (1..).zip(bytes.split_inclusive(|&byte| byte == b'\n')).flat_map(seal).collect()
}

async fn exercise(bytes: &[u8]) -> Result<(), Box<dyn std::error::Error>> {
    let (root, id) = (tempfile::tempdir()?, TASK.parse::<TaskId>()?);
    let folder = root.path().join("workspaces").join(TASK.replace('/', "/agents/"));
    fs::create_dir_all(&folder)?;
    fs::write(
        folder.join("meta.json"),
        format!(r#"{{"format": 1, "id": "{TASK}", "workspace": "/", "prompt": "go"}}"#),
    )?;
    fs::write(folder.join("events.jsonl"), sealed(bytes))?;

    let store = Arc::new(FileStore::new(root.path()));
    let before = store.read_journal(id, Position::START).await.ok();
    let _ = store.try_attach(id).await;
    assert_eq!(store.read_journal(id, Position::START).await.ok(), before);
    let _ = Engine::new(store, Arc::new(Rig::new(Arc::new(MockBackend::new())))).inspect(id).await;
    Ok(())
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().build().expect("a runtime");
    runtime.block_on(exercise(bytes)).expect("the scratch folder is usable");
});
