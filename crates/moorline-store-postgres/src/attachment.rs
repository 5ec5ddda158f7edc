//! The attach lock, as a lease.
//!
//! Each attach raises the task's epoch, and every write names the epoch that it was given. So a driver whose lease has
//! passed to another can write nothing.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    task::Poll,
    time::Duration,
};

use async_trait::async_trait;
use moorline_store::{Attachment, Position, Record, StoreError, TaskId};
use tokio::{
    runtime::Handle,
    sync::watch,
    task::AbortHandle,
    time::{Instant, sleep, sleep_until, timeout},
};
use tokio_postgres::Row;

use crate::{
    database::{Database, column, unavailable},
    parameter::{Parameter, Parameters},
};

const RELEASE_TIMEOUT: Duration = Duration::from_secs(2);

const ACQUIRE: &str = "
    WITH taken AS (
        UPDATE moorline_tasks SET epoch = epoch + 1, lease_until = clock_timestamp() + make_interval(secs => $2)
        WHERE id = $1 AND lease_until <= clock_timestamp() RETURNING epoch)
    SELECT number, (SELECT epoch FROM taken) FROM moorline_tasks WHERE id = $1";
const RENEW: &str = "
    UPDATE moorline_tasks SET lease_until = clock_timestamp() + make_interval(secs => $3)
    WHERE number = $1 AND epoch = $2 RETURNING true";
/// Raises the epoch too, so that a write or renewal still on its way does nothing.
const RELEASE: &str = "
    UPDATE moorline_tasks SET epoch = epoch + 1, lease_until = '-infinity'
    WHERE number = $1 AND epoch = $2 RETURNING pg_notify('moorline_progress', id)::text";
/// `FOR SHARE` makes a takeover wait for this write, or this write see the takeover.
const APPEND: &str = "
    WITH fence AS (SELECT number, id FROM moorline_tasks WHERE number = $1 AND epoch = $2 FOR SHARE),
    written AS (
        INSERT INTO moorline_journal SELECT number, seq, line FROM fence, unnest($3::bigint[], $4::bytea[]) AS r (seq, line)
        ON CONFLICT DO NOTHING)
    SELECT pg_notify('moorline_progress', id)::text FROM fence";
const CLOSE_INBOX: &str = "
    UPDATE moorline_tasks SET inbox_closed = inbox_closed OR coalesce(inbox_length <= $3, true)
    WHERE number = $1 AND epoch = $2 RETURNING coalesce(inbox_length <= $3, true)";
const SETTLE: &str = "
    UPDATE moorline_tasks SET terminal = coalesce(terminal, $3), inbox_closed = true
    WHERE number = $1 AND epoch = $2 RETURNING terminal = $3, pg_notify('moorline_progress', id)::text";

/// Takes, renews and releases leases. Renewals have connections in reserve, so that a crowd of ordinary statements
/// cannot starve them.
#[derive(Clone)]
pub(crate) struct Leases {
    pub(crate) work: Database,
    pub(crate) renewals: Database,
    pub(crate) length: Duration,
}

/// A task's row, and the epoch at which this driver attached.
#[derive(Clone, Copy)]
struct Fence {
    number: i64,
    epoch: i64,
}

impl Leases {
    /// When we stop trusting a lease that was asked for at `asked`: a little before the database would give it away.
    fn trusted_until(&self, asked: Instant) -> Instant {
        asked + self.length.mul_f64(0.9)
    }

    pub(crate) async fn try_attach(
        &self,
        task: TaskId,
    ) -> Result<Option<Box<dyn Attachment>>, StoreError> {
        let parameters: Parameters = &[&task.to_string(), &self.length.as_secs_f64()];
        let (rows, asked) = self.renewals.timed_rows(ACQUIRE, parameters).await?;
        let row = rows.first().ok_or(StoreError::NotFound(task))?;
        let Some(epoch) = column(row, 1)? else { return Ok(None) };
        let fence = Fence { number: column(row, 0)?, epoch };
        let (extend, trusted_until) = watch::channel(self.trusted_until(asked));
        let renewal = tokio::spawn(self.clone().keep_renewing(fence, extend)).abort_handle();
        let mut attachment = Lease {
            leases: self.clone(),
            task,
            fence,
            trusted_until,
            renewal,
            last_seq: 0,
            buffer: Vec::new(),
            held: true,
        };
        // A statement of its own, whose snapshot is sure to hold the last holder's final write.
        let last_seq = "SELECT coalesce(max(seq), 0) FROM moorline_journal WHERE task = $1";
        attachment.last_seq =
            self.work.value::<i64>(last_seq, &[&fence.number]).await?.unwrap_or_default() as u64;
        Ok(Some(Box::new(attachment)))
    }

    /// Renews the lease until it is lost. It then ends, which closes the channel and so tells the holder.
    async fn keep_renewing(self, fence: Fence, trusted_until: watch::Sender<Instant>) {
        loop {
            sleep(self.length / 4).await;
            let parameters: Parameters = &[&fence.number, &fence.epoch, &self.length.as_secs_f64()];
            let (rows, asked) = match self.renewals.timed_rows(RENEW, parameters).await {
                Ok(renewed) => renewed,
                Err(error) => return tracing::warn!(%error, "a lease cannot be renewed"),
            };
            // Once lost it stays lost, even if nobody has taken it yet.
            if rows.is_empty() || Instant::now() >= *trusted_until.borrow() {
                return tracing::warn!("a lease ran out before it was renewed");
            }
            trusted_until.send_replace(self.trusted_until(asked));
        }
    }

    /// Gives the lease up. If this fails, it runs out by itself.
    async fn release(self, fence: Fence) {
        let parameters: Parameters = &[&fence.number, &fence.epoch];
        let released = timeout(RELEASE_TIMEOUT, self.renewals.rows(RELEASE, parameters)).await;
        if let Err(error) = released.map_err(unavailable).flatten() {
            tracing::warn!(%error, "a lease was not released, and will run out instead");
        }
    }
}

struct Lease {
    leases: Leases,
    task: TaskId,
    fence: Fence,
    trusted_until: watch::Receiver<Instant>,
    renewal: AbortHandle,
    last_seq: u64,
    buffer: Vec<Record>,
    held: bool,
}

impl Lease {
    /// Runs a statement whose `$1` and `$2` are the fence, and that gives no row if the epoch has moved on.
    async fn fenced(&self, sql: &str, more: Parameters<'_>) -> Result<Row, StoreError> {
        let parameters =
            [&[&self.fence.number as &dyn Parameter, &self.fence.epoch], more].concat();
        let rows = tokio::select! {
            biased;
            () = self.lost() => Vec::new(),
            rows = self.leases.work.rows(sql, &parameters) => rows?,
        };
        rows.into_iter().next().ok_or(StoreError::Lost(self.task))
    }
}

#[async_trait]
impl Attachment for Lease {
    fn append(&mut self, body: &[u8]) -> Result<Record, StoreError> {
        let record = Record::seal(self.last_seq + 1, body)?;
        self.last_seq += 1;
        self.buffer.push(record.clone());
        Ok(record)
    }

    /// Commits, since records that a restart of the database dropped would leave a gap before the next ones.
    async fn flush(&mut self) -> Result<(), StoreError> {
        self.commit().await
    }

    async fn commit(&mut self) -> Result<(), StoreError> {
        if self.buffer.is_empty() {
            return Ok(());
        }
        let (seqs, lines): (Vec<_>, Vec<_>) = self
            .buffer
            .iter()
            .map(|record| (record.seq() as i64, record.json().as_bytes()))
            .unzip();
        self.fenced(APPEND, &[&seqs, &lines]).await?;
        self.buffer.clear();
        Ok(())
    }

    async fn close_inbox(&mut self, if_read_to: Option<Position>) -> Result<bool, StoreError> {
        column(
            &self.fenced(CLOSE_INBOX, &[&if_read_to.map(|position| position.seq() as i64)]).await?,
            0,
        )
    }

    async fn settle(&mut self, terminal: &[u8]) -> Result<(), StoreError> {
        self.commit().await?;
        let ours = column(&self.fenced(SETTLE, &[&terminal]).await?, 0)?;
        if ours { Ok(()) } else { Err(StoreError::Closed(self.task)) }
    }

    fn lost(&self) -> Pin<Box<dyn Future<Output = ()> + Send>> {
        let (mut changes, latest) = (self.trusted_until.clone(), self.trusted_until.clone());
        Box::pin(async move {
            let mut expiry = pin!(async move {
                loop {
                    let until = *changes.borrow_and_update();
                    tokio::select! {
                        biased;
                        changed = changes.changed() => if changed.is_err() { return },
                        () = sleep_until(until) => return,
                    }
                }
            });
            // Reads the clock at each poll: a process that wakes from a freeze runs before its timers fire.
            let is_over = || Instant::now() >= *latest.borrow();
            poll_fn(
                |context| if is_over() { Poll::Ready(()) } else { expiry.as_mut().poll(context) },
            )
            .await;
        })
    }

    async fn detach(mut self: Box<Self>) {
        self.leases.clone().release(self.fence).await;
        self.held = false;
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.renewal.abort();
        if self.held
            && let Ok(runtime) = Handle::try_current()
        {
            runtime.spawn(self.leases.clone().release(self.fence));
        }
    }
}
