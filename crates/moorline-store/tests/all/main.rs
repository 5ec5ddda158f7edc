//! The file store: the shared suite, then what only files can suffer.
#![allow(clippy::unwrap_used)]

use std::{fs, os::unix::fs::PermissionsExt, path::PathBuf, process::Stdio, sync::Arc};

use moorline_store::{
    FileStore, ListQuery, NewTask, Position, Store, StoreError, TaskId, WorkspaceKey, conformance,
};
use tempfile::TempDir;

struct Fixture {
    root: TempDir,
    store: FileStore,
    id: TaskId,
}

impl Fixture {
    /// A task whose journal has three records.
    async fn new() -> Self {
        let root = tempfile::tempdir().unwrap();
        let store = FileStore::new(root.path());
        let id = TaskId::random(WorkspaceKey::of("/project".as_ref())).unwrap();
        store.create(NewTask::new(id, b"{}".to_vec())).await.unwrap();
        let mut attachment = store.try_attach(id).await.unwrap().unwrap();
        for text in ["one", "twö", "語語"] {
            attachment.append(format!(r#"{{"text":"{text}"}}"#).as_bytes()).unwrap();
        }
        attachment.commit().await.unwrap();
        Self { root, store, id }
    }

    fn folder(&self, id: TaskId) -> PathBuf {
        self.root.path().join("workspaces").join(id.to_string().replace('/', "/agents/"))
    }

    fn journal(&self) -> PathBuf {
        self.folder(self.id).join("events.jsonl")
    }

    /// The `seq` that the next record gets when the journal holds `bytes`.
    async fn next_seq_with(&self, bytes: &[u8]) -> Result<u64, StoreError> {
        fs::write(self.journal(), bytes).unwrap();
        let mut attachment = self.store.try_attach(self.id).await?.unwrap();
        let seq = attachment.append(br#"{"text":"next"}"#)?.seq();
        attachment.flush().await?;
        let page = self.store.read_journal(self.id, Position::START).await?;
        assert_eq!(
            (page.next.seq(), page.next.offset()),
            (seq, fs::metadata(self.journal()).unwrap().len())
        );
        Ok(seq)
    }
}

fn lines(bytes: &[u8]) -> u64 {
    bytes.iter().filter(|&&byte| byte == b'\n').count() as u64
}

#[tokio::test]
async fn passes_the_suite_with_file_events_and_with_polling() {
    let root = tempfile::tempdir().unwrap();
    let open = || FileStore::new(root.path());
    conformance::run(Arc::new(open()), Arc::new(open())).await.unwrap();
    conformance::run_optional(&open()).await.unwrap();
    conformance::run(
        Arc::new(open().without_file_events()),
        Arc::new(open().without_file_events()),
    )
    .await
    .unwrap();
}

#[tokio::test]
async fn passes_the_suite_with_inline_reads() {
    let root = tempfile::tempdir().unwrap();
    let open = || FileStore::new(root.path()).with_inline_reads();
    conformance::run(Arc::new(open()), Arc::new(open())).await.unwrap();
    conformance::run_optional(&open()).await.unwrap();
}

#[tokio::test]
async fn a_tail_torn_at_any_byte_is_cut_off_with_or_without_zero_fill() {
    let fixture = Fixture::new().await;
    let whole = fs::read(fixture.journal()).unwrap();
    for cut in 0..=whole.len() {
        for fill in [&b""[..], &[0; 4096], b"\0\0\0st of a later line\"}\n"] {
            let seq = fixture.next_seq_with(&[&whole[..cut], fill].concat()).await;
            assert_eq!(seq.unwrap(), lines(&whole[..cut]) + 1, "cut at {cut}");
        }
    }
}

#[tokio::test]
async fn damage_to_any_byte_names_the_record_and_changes_nothing() {
    let fixture = Fixture::new().await;
    let whole = fs::read(fixture.journal()).unwrap();
    let last_line = whole[..whole.len() - 1].iter().rposition(|&byte| byte == b'\n').unwrap() + 1;
    let flips = (0..whole.len() - 1).map(|at| (at, whole[at] ^ 1));
    for (at, byte) in flips.chain((0..last_line).map(|at| (at, 0))) {
        let mut damaged = whole.clone();
        damaged[at] = byte;
        let Err(StoreError::Damaged(damage)) = fixture.next_seq_with(&damaged).await else {
            panic!("byte {at}")
        };
        assert_eq!(damage.seq, lines(&whole[..at]) + 1);
        assert_eq!(fs::read(fixture.journal()).unwrap(), damaged);
    }
}

#[tokio::test]
async fn a_reader_gets_the_records_before_a_missing_one_and_then_the_damage() {
    let fixture = Fixture::new().await;
    let text = fs::read_to_string(fixture.journal()).unwrap();
    fs::write(fixture.journal(), text.split_inclusive('\n').step_by(2).collect::<String>())
        .unwrap();
    let page = fixture.store.read_journal(fixture.id, Position::START).await.unwrap();
    assert_eq!(page.records.len(), 1);
    let error = fixture.store.read_journal(fixture.id, page.next).await.unwrap_err().to_string();
    assert!(error.starts_with("record 2 of task") && error.contains("events.jsonl"), "{error}");
}

#[tokio::test]
async fn a_post_after_a_torn_one_is_whole() {
    let fixture = Fixture::new().await;
    fs::write(fixture.folder(fixture.id).join("inbox.jsonl"), b"{\"seq\":1,\"te").unwrap();
    fixture.store.post(fixture.id, br#"{"text":"whole"}"#).await.unwrap();
    let page = fixture.store.read_inbox(fixture.id, Position::START).await.unwrap();
    assert!(matches!(&page.records[..], [record] if record.json().contains("whole")));
}

#[tokio::test]
async fn a_child_does_not_inherit_the_lock() {
    let fixture = Fixture::new().await;
    let attachment = fixture.store.try_attach(fixture.id).await.unwrap();
    let mut child = std::process::Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
    #[cfg(all(target_os = "linux", not(moorline_portable)))]
    for descriptor in fs::read_dir(format!("/proc/{}/fd", child.id())).unwrap().flatten() {
        assert!(
            !fs::read_link(descriptor.path()).unwrap_or_default().starts_with(fixture.root.path())
        );
    }
    drop(attachment);
    assert!(fixture.store.try_attach(fixture.id).await.unwrap().is_some());
    child.wait().unwrap();
}

#[tokio::test]
async fn tasks_written_by_other_tools_are_listed_found_and_attached() {
    let fixture = Fixture::new().await;
    let key = fixture.id.workspace();
    let by_hand = TaskId::random(key).unwrap();
    fs::create_dir(fixture.folder(by_hand)).unwrap();
    fs::write(
        fixture.folder(by_hand).join("meta.json"),
        format!(r#"{{"parent": "{}"}}"#, fixture.id),
    )
    .unwrap();
    // Stands in for the tick of a coarse file-system clock.
    let agents = fs::File::open(fixture.folder(by_hand).parent().unwrap()).unwrap();
    agents.set_modified(std::time::SystemTime::UNIX_EPOCH).unwrap();
    let later = TaskId::random(key).unwrap();
    fixture.store.create(NewTask::new(later, b"{}".to_vec())).await.unwrap();

    assert_eq!(
        fixture.store.list(key, ListQuery::newest(9)).await.unwrap().tasks,
        [later, by_hand, fixture.id]
    );
    assert_eq!(fixture.store.scan_for_children(fixture.id).await.unwrap(), [by_hand]);
    assert!(fixture.store.try_attach(by_hand).await.unwrap().is_some());
    assert_eq!(fs::metadata(fixture.folder(later)).unwrap().permissions().mode() & 0o777, 0o700);
}

#[test]
fn only_two_hex_numbers_are_a_handle() {
    let (key, id) = ("0123456789abcdef", "00112233445566778899aabbccddeeff");
    assert_eq!(format!("{key}/{id}").parse::<TaskId>().unwrap().to_string(), format!("{key}/{id}"));
    for bad in
        ["", key, &format!("../{id}"), &format!("{key}/{id}/x"), &format!("{key}/+{}", &id[1..])]
    {
        assert!(bad.parse::<TaskId>().is_err(), "{bad}");
    }
}

#[tokio::test]
async fn a_damaged_task_can_be_held_and_its_journal_is_left_alone() {
    let fixture = Fixture::new().await;
    fs::write(fixture.journal(), "damage\ntorn").unwrap();
    let mut held = fixture.store.try_hold(fixture.id).await.unwrap().unwrap();
    assert!(held.append(br#"{"text":"next"}"#).is_err());
    held.settle(b"{}").await.unwrap();
    assert_eq!(fs::read_to_string(fixture.journal()).unwrap(), "damage\ntorn");
}

#[tokio::test]
async fn records_stay_in_order_when_a_flush_is_dropped() {
    let fixture = Fixture::new().await;
    let mut attachment = fixture.store.try_attach(fixture.id).await.unwrap().unwrap();
    for _ in 0..200 {
        attachment.append(br#"{"text":"more"}"#).unwrap();
        tokio::select! { biased; _ = attachment.flush() => {}, () = async {} => {} }
    }
    attachment.commit().await.unwrap();
    let page = fixture.store.read_journal(fixture.id, Position::START).await.unwrap();
    assert_eq!(page.records.len(), 203);
}

#[tokio::test]
async fn tidying_removes_only_the_contexts_that_have_no_task() {
    let fixture = Fixture::new().await;
    let (store, key) = (&fixture.store, fixture.id.workspace());
    let [gone, kept] = [(); 2].map(|()| TaskId::random(key).unwrap());
    for (id, context) in [(gone, "gone"), (kept, "kept")] {
        store.create(NewTask::new(id, b"{}".to_vec()).in_context(context, None)).await.unwrap();
    }
    store.delete(gone).await.unwrap();
    store.tidy(key).await.unwrap();
    let contexts = fixture.root.path().join(format!("workspaces/{key}/contexts"));
    assert_eq!(fs::read_dir(contexts).unwrap().count(), 1);
    assert_eq!(store.context_head(key, "kept").await.unwrap(), Some(kept));
}

/// Has the first of two tasks, or else the last, vanish and be created again. The folder of tasks keeps its time and
/// its link count when the task vanishes, as it can on some file systems.
async fn assert_listed_once_after(is_first: bool, vanish: impl AsyncFnOnce(&Fixture, TaskId)) {
    let fixture = Fixture::new().await;
    let (first, last) = (fixture.id, TaskId::random(fixture.id.workspace()).unwrap());
    let create = |id| fixture.store.create(NewTask::new(id, b"{}".to_vec()));
    let list = async || fixture.store.list(first.workspace(), ListQuery::newest(9)).await.unwrap();
    create(last).await.unwrap();
    assert_eq!(list().await.tasks, [last, first]);

    let (gone, kept) = if is_first { (first, last) } else { (last, first) };
    let agents = fs::File::open(fixture.folder(gone).parent().unwrap()).unwrap();
    let time = agents.metadata().unwrap().modified().unwrap();
    vanish(&fixture, gone).await;
    fs::create_dir(fixture.folder(gone).with_file_name("spare")).unwrap();
    agents.set_modified(time).unwrap();

    // The index is checked too, since a build with fail points rebuilds it after each creation.
    let index = fixture.folder(gone).ancestors().nth(2).unwrap().join("tasks.index");
    assert_eq!(list().await.tasks, [kept]);
    let folder_name = fixture.folder(gone).file_name().unwrap().display().to_string();
    let entries = fs::read_to_string(index).unwrap();
    assert!(!entries.contains(&folder_name));
    // Only a task before the last leaves a gap.
    assert_eq!(lines(entries.as_bytes()), if is_first { 2 } else { 1 });
    create(gone).await.unwrap();
    assert_eq!(list().await.tasks, [gone, kept]);
}

#[tokio::test]
async fn a_task_that_is_deleted_and_made_again_is_listed_once() {
    for is_first in [true, false] {
        assert_listed_once_after(is_first, async |fixture, id| {
            fixture.store.delete(id).await.unwrap();
        })
        .await;
    }
}

#[tokio::test]
async fn a_deletion_between_two_pages_repeats_no_task() {
    let fixture = Fixture::new().await;
    let (store, workspace) = (&fixture.store, fixture.id.workspace());
    let ids = [(); 4].map(|()| TaskId::random(workspace).unwrap());
    for id in ids {
        store.create(NewTask::new(id, b"{}".to_vec())).await.unwrap();
    }
    let first = store.list(workspace, ListQuery::newest(2)).await.unwrap();
    store.delete(fixture.id).await.unwrap();
    store.delete(ids[1]).await.unwrap();
    let second = store.list(workspace, ListQuery::newest(2).after(first.next)).await.unwrap();
    assert_eq!((first.tasks, second.tasks), (vec![ids[3], ids[2]], vec![ids[0]]));
}

#[tokio::test]
async fn a_task_that_a_power_loss_took_and_is_made_again_is_listed_once() {
    assert_listed_once_after(false, async |fixture, id| {
        fs::remove_dir_all(fixture.folder(id)).unwrap();
    })
    .await;
}
