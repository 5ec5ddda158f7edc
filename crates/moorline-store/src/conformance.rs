//! A test suite of the behaviour that every store must show. Like any test, a case panics when the store is wrong.

use std::{sync::Arc, time::Duration};

use tokio::task::JoinSet;

use crate::{
    Attachment, Created, Interest, ListQuery, MAX_RECORD_BYTES, NewTask, Position, Record, Store,
    StoreError, TaskId, WorkspaceKey,
};

/// Ends a case that hangs. A store that works never waits for it.
const TIMEOUT: Duration = Duration::from_secs(120);

type Checked<T = ()> = Result<T, StoreError>;

/// Runs every case. `store` and `other` must reach the same data as two processes would; it need not be empty.
///
/// # Errors
/// The first error that the store gives where it should succeed, or [`StoreError::Unavailable`] if the cases take over
/// two minutes.
pub async fn run(store: Arc<dyn Store>, other: Arc<dyn Store>) -> Result<(), StoreError> {
    let cases = async {
        creation_is_once(&*store, &*other).await?;
        unknown_tasks_are_not_found(&*store).await?;
        one_attachment_at_a_time(&*store, &*other).await?;
        the_journal_outlives_attachments(&*store, &*other).await?;
        the_tail_leads_to_the_last_record(&*store, &*other).await?;
        readers_tail_a_live_journal(&*store, &other).await?;
        a_post_is_read_or_refused(&*store, &other).await?;
        settling_is_final(&*store, &*other).await?;
        listing_pages_newest_first(&*store, &*other).await?;
        a_context_has_one_head(&store, &other).await?;
        blobs_come_with_their_task(&*store, &*other).await?;
        a_held_task_can_be_settled(&*store, &*other).await?;
        memory_and_blobs_keep_any_name(&*store, &*other).await
    };
    tokio::time::timeout(TIMEOUT, cases)
        .await
        .map_err(|_| StoreError::Unavailable("a case hung".into()))?
}

/// Runs the cases for the methods whose defaults do less than a store can: [`Store::release_context`] and
/// [`Store::memory_keys`].
///
/// # Errors
/// The first error that the store gives where it should succeed.
pub async fn run_optional(store: &dyn Store) -> Result<(), StoreError> {
    a_context_is_released_only_by_its_head(store).await?;
    memory_keys_are_listed(store).await
}

fn new_workspace() -> Checked<WorkspaceKey> {
    Ok(WorkspaceKey::of(crate::id::random()?.to_string().as_ref()))
}

async fn create_in(store: &dyn Store, workspace: WorkspaceKey) -> Checked<TaskId> {
    let id = TaskId::random(workspace)?;
    assert_eq!(store.create(NewTask::new(id, b"{}".to_vec())).await?, Created::New);
    Ok(id)
}

async fn create(store: &dyn Store) -> Checked<TaskId> {
    create_in(store, new_workspace()?).await
}

async fn attach(store: &dyn Store, id: TaskId) -> Checked<Box<dyn Attachment>> {
    let mut changes = store.subscribe(id, Interest::Progress);
    loop {
        if let Some(attachment) = store.try_attach(id).await? {
            return Ok(attachment);
        }
        changes.changed().await;
    }
}

fn body(number: usize) -> Vec<u8> {
    format!(r#"{{"type":"note","text":"\u0000 é {number}"}}"#).into_bytes()
}

async fn follow(store: &dyn Store, id: TaskId, count: usize) -> Checked<Vec<Record>> {
    let mut changes = store.subscribe(id, Interest::Progress);
    let (mut records, mut position) = (Vec::new(), Position::START);
    while records.len() < count {
        let page = store.read_journal(id, position).await?;
        if page.records.is_empty() {
            changes.changed().await;
        }
        position = page.next;
        records.extend(page.records);
    }
    Ok(records)
}

async fn creation_is_once(store: &dyn Store, other: &dyn Store) -> Checked {
    let id = create(store).await?;
    assert_eq!(other.create(NewTask::new(id, b"{\"other\":1}".to_vec())).await?, Created::Existing);
    assert_eq!(other.meta(id).await?, b"{}");
    assert_eq!(other.terminal(id).await?, None);
    assert!(other.workspaces().await?.contains(&id.workspace()));
    Ok(())
}

async fn unknown_tasks_are_not_found(store: &dyn Store) -> Checked {
    let id = create(store).await?;
    store.put_blob(id, "name", vec![1]).await?;
    store.delete(id).await?;
    let errors = [
        store.meta(id).await.err(),
        store.terminal(id).await.err(),
        store.try_attach(id).await.err(),
        store.is_attached(id).await.err(),
        store.read_journal(id, Position::START).await.err(),
        store.read_inbox(id, Position::START).await.err(),
        store.post(id, &body(0)).await.err(),
        store.put_blob(id, "name", vec![]).await.err(),
        store.blob(id, "name").await.err(),
        store.delete(id).await.err(),
    ];
    assert!(
        errors.iter().all(|error| matches!(error, Some(StoreError::NotFound(_)))),
        "{errors:?}"
    );
    Ok(())
}

async fn one_attachment_at_a_time(store: &dyn Store, other: &dyn Store) -> Checked {
    let id = create(store).await?;
    assert!(!other.is_attached(id).await?);
    let first = attach(store, id).await?;
    assert!(other.is_attached(id).await?);
    assert!(other.try_attach(id).await?.is_none() && store.try_attach(id).await?.is_none());
    first.detach().await;
    let second = other.try_attach(id).await?;
    assert!(second.is_some());
    drop(second);
    attach(store, id).await.map(drop)
}

async fn the_journal_outlives_attachments(store: &dyn Store, other: &dyn Store) -> Checked {
    let id = create(store).await?;
    let mut first = attach(store, id).await?;
    let one = first.append(&body(1))?;
    first.commit().await?;
    assert!(matches!(first.append(b"[1]"), Err(StoreError::NotARecord)));
    assert!(matches!(first.append(b"{\"a\":\n1}"), Err(StoreError::NotARecord)));
    assert!(matches!(
        first.append(&vec![b' '; MAX_RECORD_BYTES + 1]),
        Err(StoreError::TooLarge(_))
    ));
    first.append(&body(99))?;
    first.detach().await;

    let mut second = attach(other, id).await?;
    let large = second.append(format!(r#"{{"text":"{}"}}"#, "x".repeat(3 << 20)).as_bytes())?;
    let three = second.append(&body(3))?;
    second.commit().await?;
    assert_eq!([one.seq(), large.seq(), three.seq()], [1, 2, 3]);
    assert!(follow(store, id, 3).await? == [one, large, three]);
    Ok(())
}

async fn the_tail_leads_to_the_last_record(store: &dyn Store, other: &dyn Store) -> Checked {
    let id = create(store).await?;
    assert_eq!(other.journal_tail(id).await?, Position::START);
    let mut attachment = attach(store, id).await?;
    for size in [1, 100 << 10, 100 << 10, 100 << 10, 1, 1 << 20, 1] {
        let written =
            attachment.append(format!(r#"{{"text":"{}"}}"#, "x".repeat(size)).as_bytes())?;
        attachment.commit().await?;
        let (mut position, mut last) = (other.journal_tail(id).await?, None);
        loop {
            let mut page = other.read_journal(id, position).await?;
            let Some(record) = page.records.pop() else { break };
            (position, last) = (page.next, Some(record));
        }
        assert!(last == Some(written), "the tail missed a record of {size} bytes");
    }
    Ok(())
}

async fn readers_tail_a_live_journal(store: &dyn Store, other: &Arc<dyn Store>) -> Checked {
    let id = create(store).await?;
    let mut readers = JoinSet::new();
    for _ in 0..4 {
        let other = Arc::clone(other);
        readers.spawn(async move { follow(&*other, id, 50).await });
    }
    let mut attachment = attach(store, id).await?;
    let mut written = Vec::new();
    for number in 0..50 {
        written.push(attachment.append(&body(number))?);
        attachment.flush().await?;
        tokio::task::yield_now().await;
    }
    for read in readers.join_all().await {
        assert_eq!(read?, written);
    }
    Ok(())
}

async fn a_post_is_read_or_refused(store: &dyn Store, other: &Arc<dyn Store>) -> Checked {
    let id = create(store).await?;
    let mut attachment = attach(store, id).await?;
    store.post(id, &body(0)).await?;
    assert!(!attachment.close_inbox(Some(Position::START)).await?);
    let mut posters = JoinSet::new();
    for number in 1..=20 {
        let other = Arc::clone(other);
        posters.spawn(async move { other.post(id, &body(number)).await });
    }
    let mut changes = store.subscribe(id, Interest::Inbox);
    let (mut read, mut position) = (Vec::new(), Position::START);
    while read.len() < 5 || !attachment.close_inbox(Some(position)).await? {
        let page = store.read_inbox(id, position).await?;
        if page.records.is_empty() {
            changes.changed().await;
        }
        position = page.next;
        read.extend(page.records.iter().map(Record::seq));
    }
    let posts = posters.join_all().await;
    assert!(
        posts.iter().all(|post| matches!(post, Ok(()) | Err(StoreError::Closed(_)))),
        "{posts:?}"
    );
    assert_eq!(read.len(), 1 + posts.iter().flatten().count());
    assert!(read.is_sorted_by(|earlier, later| earlier < later));
    assert!(matches!(other.post(id, &body(0)).await, Err(StoreError::Closed(_))));
    Ok(())
}

async fn settling_is_final(store: &dyn Store, other: &dyn Store) -> Checked {
    let id = create(store).await?;
    let mut attachment = attach(store, id).await?;
    let last = attachment.append(&body(1))?;
    attachment.settle(b"{\"state\":\"first\"}").await?;
    assert!(matches!(
        attachment.settle(b"{\"state\":\"second\"}").await,
        Err(StoreError::Closed(_))
    ));
    assert_eq!(other.terminal(id).await?.as_deref(), Some(&b"{\"state\":\"first\"}"[..]));
    assert_eq!(other.read_journal(id, Position::START).await?.records, [last]);
    assert!(matches!(other.post(id, &body(0)).await, Err(StoreError::Closed(_))));
    Ok(())
}

async fn listing_pages_newest_first(store: &dyn Store, other: &dyn Store) -> Checked {
    let workspace = new_workspace()?;
    assert_eq!(other.list(workspace, ListQuery::newest(2)).await?.tasks, []);
    let mut ids = Vec::new();
    for _ in 0..4 {
        ids.insert(0, create_in(store, workspace).await?);
    }
    let first = other.list(workspace, ListQuery::newest(2)).await?;
    let newest = create_in(store, workspace).await?;
    let second = other.list(workspace, ListQuery::newest(2).after(first.next)).await?;
    assert_eq!(([first.tasks, second.tasks].concat(), second.next), (ids.clone(), None));

    attach(store, ids[1]).await?.settle(b"{}").await?;
    store.delete(ids[2]).await?;
    assert_eq!(
        other.list(workspace, ListQuery::newest(9).unsettled()).await?.tasks,
        [newest, ids[0], ids[3]]
    );
    Ok(())
}

async fn a_context_has_one_head(store: &Arc<dyn Store>, other: &Arc<dyn Store>) -> Checked {
    let (workspace, context) = (new_workspace()?, "../any\0name");
    let mut previous = None;
    for _ in 0..2 {
        let mut racers = JoinSet::new();
        for store in [store, other].repeat(4).into_iter().map(Arc::clone) {
            let id = TaskId::random(workspace)?;
            let task = NewTask::new(id, b"{}".to_vec()).in_context(context, previous);
            racers.spawn(async move { store.create(task).await.map(|_| id) });
        }
        let (won, lost): (Vec<_>, Vec<_>) =
            racers.join_all().await.into_iter().partition(Result::is_ok);
        assert!(lost.iter().all(|loss| matches!(loss, Err(StoreError::ContextMoved))), "{lost:?}");
        previous = other.context_head(workspace, context).await?;
        assert_eq!(won.into_iter().map(Result::ok).collect::<Vec<_>>(), [previous]);
    }
    let resent = previous.map(|id| NewTask::new(id, b"{}".to_vec()).in_context(context, None));
    assert_eq!(store.create(resent.ok_or(StoreError::ContextMoved)?).await?, Created::Existing);
    assert_eq!(store.list(workspace, ListQuery::newest(99)).await?.tasks.len(), 2);
    assert_eq!(store.context_head(workspace, "another").await?, None);
    Ok(())
}

async fn memory_and_blobs_keep_any_name(store: &dyn Store, other: &dyn Store) -> Checked {
    let id = create(store).await?;
    for name in ["", "../../up", "nul\0", &"long".repeat(2000)] {
        assert_eq!(
            (other.recall(id.workspace(), name).await?, other.blob(id, name).await?),
            (None, None)
        );
        for value in ["first", "sec\0nd"] {
            store.remember(id.workspace(), name, value).await?;
            store.put_blob(id, name, value.into()).await?;
            assert_eq!(other.recall(id.workspace(), name).await?.as_deref(), Some(value));
            assert_eq!(other.blob(id, name).await?, Some(value.into()));
        }
        assert_eq!(other.recall(new_workspace()?, name).await?, None);
    }
    Ok(())
}

async fn blobs_come_with_their_task(store: &dyn Store, other: &dyn Store) -> Checked {
    let id = TaskId::random(new_workspace()?)?;
    let blobs = ["a", "b", "a"].map(|name| (name.to_owned(), name.as_bytes().to_vec()));
    for expected in [Created::New, Created::Existing] {
        let task = NewTask::new(id, b"{}".to_vec()).in_context("c", None);
        assert_eq!(store.create_with_blobs(task, blobs.to_vec()).await?, expected);
        assert_eq!(other.blob(id, "a").await?, Some(b"a".to_vec()));
        assert_eq!(other.blob(id, "b").await?, Some(b"b".to_vec()));
    }
    Ok(())
}

async fn a_held_task_can_be_settled(store: &dyn Store, other: &dyn Store) -> Checked {
    let id = create(store).await?;
    let mut held = store.try_hold(id).await?.ok_or(StoreError::Lost(id))?;
    assert!(other.try_attach(id).await?.is_none() && other.try_hold(id).await?.is_none());
    held.settle(b"{}").await?;
    assert_eq!(other.terminal(id).await?.as_deref(), Some(&b"{}"[..]));
    Ok(())
}

async fn a_context_is_released_only_by_its_head(store: &dyn Store) -> Checked {
    let workspace = new_workspace()?;
    let (first, second) = (TaskId::random(workspace)?, TaskId::random(workspace)?);
    store.create(NewTask::new(first, b"{}".to_vec()).in_context("c", None)).await?;
    store.create(NewTask::new(second, b"{}".to_vec()).in_context("c", Some(first))).await?;

    assert!(!store.release_context("c", first, None).await?);
    assert!(store.release_context("c", second, Some(first)).await?);
    store.tidy(workspace).await?;
    assert_eq!(store.context_head(workspace, "c").await?, Some(first));
    assert!(store.release_context("c", first, None).await?);
    let late =
        NewTask::new(TaskId::random(workspace)?, b"{}".to_vec()).in_context("c", Some(first));
    assert!(matches!(store.create(late).await, Err(StoreError::ContextMoved)));
    Ok(())
}

async fn memory_keys_are_listed(store: &dyn Store) -> Checked {
    let workspace = new_workspace()?;
    for key in ["b", "a\0.key", "b", &"long".repeat(2000)] {
        store.remember(workspace, key, "value").await?;
    }
    let listed = store.memory_keys(workspace).await?;
    assert_eq!((listed.keys, listed.unlisted), (vec!["a\0.key".to_owned(), "b".to_owned()], 1));
    Ok(())
}
