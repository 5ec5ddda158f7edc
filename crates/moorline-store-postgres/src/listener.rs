//! Wakes subscribers through one `LISTEN` connection for each store, which the first subscriber opens. They poll too.

use std::{
    collections::HashMap,
    sync::{Arc, OnceLock},
    time::Duration,
};

use async_trait::async_trait;
use futures_util::future::poll_fn;
use moorline_store::{Changes, Interest, TaskId};
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    task::AbortHandle,
    time::{Instant, sleep, timeout_at},
};
use tokio_postgres::AsyncMessage;

use crate::{connect::Endpoint, database::with_causes};

const FIRST_RECONNECT: Duration = Duration::from_millis(125);
const LONGEST_RECONNECT: Duration = Duration::from_secs(5);

type Topics = Mutex<HashMap<(TaskId, Interest), watch::Sender<()>>>;

pub(crate) struct Listener {
    endpoint: Endpoint,
    topics: Arc<Topics>,
    task: OnceLock<AbortHandle>,
}

impl Listener {
    pub(crate) fn new(endpoint: Endpoint) -> Arc<Self> {
        Arc::new(Self { endpoint, topics: Arc::default(), task: OnceLock::new() })
    }

    pub(crate) fn subscribe(
        self: &Arc<Self>,
        task: TaskId,
        interest: Interest,
    ) -> Box<dyn Changes> {
        let wakes = self.topics.lock().entry((task, interest)).or_default().subscribe();
        // Nothing announces that a lease ran out, so waiters look often. An inbox is polled only as a safeguard.
        let poll = Duration::from_millis(if interest == Interest::Progress { 500 } else { 5000 });
        let (listener, next_poll) = (Arc::clone(self), Instant::now() + poll);
        Box::new(Subscription { listener, topic: (task, interest), wakes, poll, next_poll })
    }

    fn start(&self) {
        self.task.get_or_init(|| {
            let (endpoint, topics) = (self.endpoint.clone(), Arc::clone(&self.topics));
            let keep_listening = async move {
                let mut delay = FIRST_RECONNECT;
                loop {
                    let began = Instant::now();
                    // Subscribers poll meanwhile, and their own statements report what is wrong.
                    if let Err(error) = listen(&endpoint, &topics).await {
                        tracing::debug!(
                            error = with_causes(&error),
                            "not listening; polling instead"
                        );
                    }
                    // Backs off, since asking a full server again and again would keep others out.
                    let has_worked = began.elapsed() > LONGEST_RECONNECT;
                    delay =
                        if has_worked { FIRST_RECONNECT } else { LONGEST_RECONNECT.min(delay * 2) };
                    sleep(delay).await;
                }
            };
            tokio::spawn(keep_listening).abort_handle()
        });
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Some(task) = self.task.get() {
            task.abort();
        }
    }
}

async fn listen(endpoint: &Endpoint, topics: &Topics) -> Result<(), tokio_postgres::Error> {
    let (client, mut connection) = endpoint.config.connect(endpoint.tls.clone()).await?;
    let subscribe = async {
        client.batch_execute("LISTEN moorline_progress; LISTEN moorline_inbox").await?;
        // Whatever was announced before now was missed.
        topics.lock().values().for_each(|subscribers| subscribers.send_replace(()));
        std::future::pending().await
    };
    let dispatch = async {
        while let Some(message) = poll_fn(|context| connection.poll_message(context)).await {
            let AsyncMessage::Notification(notification) = message? else { continue };
            let interest = if notification.channel() == "moorline_inbox" {
                Interest::Inbox
            } else {
                Interest::Progress
            };
            if let Ok(task) = notification.payload().parse()
                && let Some(subscribers) = topics.lock().get(&(task, interest))
            {
                subscribers.send_replace(());
            }
        }
        Ok(())
    };
    tokio::select! {
        failed = subscribe => failed,
        ended = dispatch => ended,
    }
}

struct Subscription {
    listener: Arc<Listener>,
    topic: (TaskId, Interest),
    wakes: watch::Receiver<()>,
    poll: Duration,
    next_poll: Instant,
}

#[async_trait]
impl Changes for Subscription {
    async fn changed(&mut self) {
        self.listener.start();
        let _ = timeout_at(self.next_poll, self.wakes.changed()).await;
        self.next_poll = Instant::now() + self.poll;
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let mut topics = self.listener.topics.lock();
        // Drops the receiver now, under the lock, so that the last subscriber sees the channel closed.
        self.wakes = watch::channel(()).1;
        if topics.get(&self.topic).is_some_and(watch::Sender::is_closed) {
            topics.remove(&self.topic);
        }
    }
}
