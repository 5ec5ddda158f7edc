//! Wakes a task's subscribers.
//!
//! This process's writes wake them directly, and other processes' by file events. They also poll, since on some network
//! file systems those events never come.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    sync::{Arc, Weak},
    time::Duration,
};

use async_trait::async_trait;
use notify::{EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{Instant, timeout_at},
};

use super::log::{Log, LogKind};
use crate::{Changes, Interest, TaskId};

/// Closing an inotify instance takes the kernel over 10 ms, longer than a whole short task. So a subscriber turns to
/// file events only once it has lasted this long.
const WATCH_AFTER: Duration = Duration::from_millis(20);
/// Each task that runs subscribes to its inbox, and few get a post from another process. On a busy server, a watch for
/// each costs more than the few polls that a short task needs.
const WATCH_INBOX_AFTER: Duration = Duration::from_millis(100);
const POLL_WITH_EVENTS: Duration = Duration::from_millis(500);
const POLL_WITHOUT_EVENTS: Duration = Duration::from_millis(25);

type Topic = (TaskId, Interest);

/// How other processes' writes are noticed.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Detection {
    FileEvents,
    Polling,
}

pub(super) struct Notifier {
    detection: Detection,
    topics: Mutex<HashMap<Topic, watch::Sender<()>>>,
    /// Apart from `topics`, which the watcher's thread locks while `watch` and `unwatch` wait for that thread.
    watches: Mutex<Watches>,
}

#[derive(Default)]
struct Watches {
    watcher: Option<RecommendedWatcher>,
    users: HashMap<PathBuf, usize>,
}

impl Notifier {
    pub(super) fn new(detection: Detection) -> Arc<Self> {
        Arc::new(Self { detection, topics: Mutex::default(), watches: Mutex::default() })
    }

    pub(super) fn notify(&self, task: TaskId, interest: Interest) {
        if let Some(subscribers) = self.topics.lock().get(&(task, interest)) {
            subscribers.send_replace(());
        }
    }

    pub(super) fn subscribe(
        self: &Arc<Self>,
        task: TaskId,
        folder: PathBuf,
        interest: Interest,
    ) -> Box<dyn Changes> {
        let topic = (task, interest);
        let wakes = self.topics.lock().entry(topic).or_default().subscribe();
        let (path, watch_after) = match interest {
            Interest::Inbox => (Log::new(task, &folder, LogKind::Inbox).path, WATCH_INBOX_AFTER),
            Interest::Progress => (folder, WATCH_AFTER),
        };
        let now = Instant::now();
        Box::new(Subscription {
            notifier: Arc::clone(self),
            topic,
            path,
            wakes,
            watching: false,
            watch_from: now + watch_after,
            next_poll: now + watch_after.min(POLL_WITHOUT_EVENTS),
        })
    }

    fn watch(self: &Arc<Self>, path: &Path) -> notify::Result<()> {
        let Watches { watcher, users } = &mut *self.watches.lock();
        if !users.contains_key(path) {
            let watcher = match watcher {
                Some(watcher) => watcher,
                None => watcher.insert(new_watcher(Arc::downgrade(self))?),
            };
            watcher.watch(path, RecursiveMode::NonRecursive)?;
        }
        *users.entry(path.to_owned()).or_default() += 1;
        Ok(())
    }

    fn unwatch(&self, path: &Path) {
        let Watches { watcher, users } = &mut *self.watches.lock();
        if let Some(count) = users.get_mut(path).filter(|count| **count > 1) {
            *count -= 1;
        } else if let (Some(_), Some(watcher)) = (users.remove(path), watcher) {
            // It fails only when the path is gone, and its watch with it.
            if let Err(error) = watcher.unwatch(path) {
                tracing::trace!(%error, "a watch was already gone");
            }
        }
    }
}

fn new_watcher(notifier: Weak<Notifier>) -> notify::Result<RecommendedWatcher> {
    let on_event = move |event: notify::Result<notify::Event>| {
        let event = event.inspect_err(|error| tracing::debug!(%error, "a file event was lost"));
        let (Some(notifier), Ok(event)) = (notifier.upgrade(), event) else { return };
        for (task, interest) in event.paths.iter().filter_map(|path| topic_of(path)) {
            notifier.notify(task, interest);
        }
    };
    // A holder that dies closes its journal; opening and reading must wake nobody.
    let kinds = EventKindMask::CORE | EventKindMask::ACCESS_CLOSE;
    RecommendedWatcher::new(on_event, notify::Config::default().with_event_kinds(kinds))
}

/// The task and the interest that a change to `…/KEY/agents/ID/FILE` concerns.
fn topic_of(path: &Path) -> Option<Topic> {
    let mut names = path.iter().rev();
    let file = names.next()?.to_str()?;
    let id = names.next()?.to_str()?;
    let key = names.nth(1)?.to_str()?;
    let interest = if file.starts_with("inbox") { Interest::Inbox } else { Interest::Progress };
    Some((TaskId::from_folder_name(key.parse().ok()?, id)?, interest))
}

struct Subscription {
    notifier: Arc<Notifier>,
    topic: Topic,
    path: PathBuf,
    wakes: watch::Receiver<()>,
    watching: bool,
    watch_from: Instant,
    /// Kept between calls, so that a wait that is dropped and made again still polls on time.
    next_poll: Instant,
}

#[async_trait]
impl Changes for Subscription {
    async fn changed(&mut self) {
        if timeout_at(self.next_poll, self.wakes.changed()).await.is_ok() {
            return;
        }
        let is_due = !self.watching && Instant::now() >= self.watch_from;
        if is_due && self.notifier.detection == Detection::FileEvents {
            self.watching = self
                .notifier
                .watch(&self.path)
                .inspect_err(|error| tracing::trace!(%error, "no file events; polling instead"))
                .is_ok();
        }
        self.next_poll =
            Instant::now() + if self.watching { POLL_WITH_EVENTS } else { POLL_WITHOUT_EVENTS };
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        if self.watching {
            self.notifier.unwatch(&self.path);
        }
        let mut topics = self.notifier.topics.lock();
        // Drops the receiver now, under the lock, so that the last subscriber sees the channel closed.
        self.wakes = watch::channel(()).1;
        if topics.get(&self.topic).is_some_and(watch::Sender::is_closed) {
            topics.remove(&self.topic);
        }
    }
}
