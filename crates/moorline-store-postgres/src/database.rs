//! Runs statements on pooled connections, and sends them again while the database restarts.
//!
//! So every statement must be safe to send twice.

use std::{error::Error, time::Duration};

use deadpool_postgres::{Manager, Object, Pool, PoolError};
use moorline_store::StoreError;
use tokio::time::{Instant, sleep, timeout_at};
use tokio_postgres::{
    Row,
    error::SqlState,
    types::{FromSql, ToSql},
};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use crate::{
    connect::Endpoint,
    parameter::{OwnedParameter, Parameters},
};

const FIRST_RETRY: Duration = Duration::from_millis(20);
const LONGEST_RETRY: Duration = Duration::from_millis(500);
const SHARING_POLL: Duration = Duration::from_millis(2);

#[derive(Clone)]
pub(crate) struct Database {
    pool: Pool,
    /// Connections of its own for statements that must not queue behind the others. It opens one only when needed.
    reserve: Option<Pool>,
    retry_for: Duration,
}

impl Database {
    pub(crate) fn new(
        endpoint: &Endpoint,
        connections: usize,
        retry_for: Duration,
    ) -> Result<Self, StoreError> {
        Ok(Self { pool: pool(endpoint, connections)?, reserve: None, retry_for })
    }

    /// The same pool, and more connections for when it has none idle.
    pub(crate) fn with_reserve(
        &self,
        endpoint: &Endpoint,
        connections: usize,
    ) -> Result<Self, StoreError> {
        Ok(Self { reserve: Some(pool(endpoint, connections)?), ..self.clone() })
    }

    /// Connects once. It waits only if the server has no connection left, so that a wrong URL is reported at once.
    pub(crate) async fn first_connection(&self, wait: Duration) -> Result<Object, StoreError> {
        let (give_up, mut is_first_try) = (Instant::now() + wait, true);
        loop {
            match self.pool.get().await {
                Ok(connection) => return Ok(connection),
                Err(error) if is_full(&error) && Instant::now() < give_up => {
                    if std::mem::take(&mut is_first_try) {
                        tracing::warn!(
                            error = with_causes(&error),
                            "waiting for a connection to PostgreSQL"
                        );
                    }
                    sleep(LONGEST_RETRY).await;
                }
                Err(PoolError::Backend(error)) => return Err(unavailable(error)),
                Err(error) => return Err(unavailable(error)),
            }
        }
    }

    async fn connection(&self) -> Result<Object, PoolError> {
        let pool = match &self.reserve {
            Some(reserve) if self.pool.status().available == 0 => reserve,
            _ => &self.pool,
        };
        match pool.get().await {
            // The server is full. One of this process's own connections will be free sooner, so wait for that.
            Err(error) if is_full(&error) && self.pool.status().size > 0 => {
                tracing::debug!(
                    error = with_causes(&error),
                    "sharing the connections that are open"
                );
                // After this long the server is asked again, since it may have room by then.
                let ask_again = Instant::now() + LONGEST_RETRY;
                while self.pool.status().available == 0
                    && self.pool.status().size > 0
                    && Instant::now() < ask_again
                {
                    sleep(SHARING_POLL).await;
                }
                self.pool.get().await
            }
            connection => connection,
        }
    }

    pub(crate) async fn rows(
        &self,
        sql: &str,
        parameters: Parameters<'_>,
    ) -> Result<Vec<Row>, StoreError> {
        self.timed_rows(sql, parameters).await.map(|(rows, _)| rows)
    }

    /// Also gives when the statement that worked was sent, after any wait for a connection.
    ///
    /// The statement runs in a task of its own. A caller may leave this future unpolled while it awaits another
    /// statement, as the arms of a `select!` do, and if it held a connection meanwhile the pool could deadlock.
    pub(crate) async fn timed_rows(
        &self,
        sql: &str,
        parameters: Parameters<'_>,
    ) -> Result<(Vec<Row>, Instant), StoreError> {
        let (database, sql) = (self.clone(), sql.to_owned());
        let parameters: Vec<_> = parameters.iter().map(|parameter| parameter.boxed()).collect();
        let statement = async move { database.run(&sql, &parameters).await };
        AbortOnDropHandle::new(tokio::spawn(statement.in_current_span()))
            .await
            .map_err(unavailable)?
    }

    async fn run(
        &self,
        sql: &str,
        parameters: &[OwnedParameter],
    ) -> Result<(Vec<Row>, Instant), StoreError> {
        let parameters: &Vec<_> =
            &parameters.iter().map(|parameter| &**parameter as &(dyn ToSql + Sync)).collect();
        let (give_up, mut delay) = (Instant::now() + self.retry_for, FIRST_RETRY);
        let attempt = async || {
            let connection = self.connection().await?;
            let statement = connection.prepare_cached(sql).await?;
            let sent = Instant::now();
            Ok((connection.query(&statement, parameters).await?, sent))
        };
        loop {
            let Ok(attempt) = timeout_at(give_up, attempt()).await else {
                return Err(StoreError::Unavailable(format!(
                    "PostgreSQL did not answer in {:?}",
                    self.retry_for
                )));
            };
            match attempt {
                Ok(rows) => return Ok(rows),
                Err(PoolError::Backend(error))
                    if is_transient(&error) && Instant::now() + delay < give_up =>
                {
                    tracing::debug!(error = with_causes(&error), "sending a statement again");
                }
                Err(PoolError::Backend(error)) => return Err(unavailable(error)),
                Err(error) => return Err(unavailable(error)),
            }
            sleep(delay).await;
            delay = LONGEST_RETRY.min(delay * 2);
        }
    }

    /// The first column of the first row.
    pub(crate) async fn value<T>(
        &self,
        sql: &str,
        parameters: Parameters<'_>,
    ) -> Result<Option<T>, StoreError>
    where
        T: for<'a> FromSql<'a>,
    {
        self.rows(sql, parameters).await?.first().map(|row| column(row, 0)).transpose()
    }
}

fn pool(endpoint: &Endpoint, connections: usize) -> Result<Pool, StoreError> {
    let manager = Manager::new(endpoint.config.clone(), endpoint.tls.clone());
    Pool::builder(manager).max_size(connections).build().map_err(unavailable)
}

fn is_full(error: &PoolError) -> bool {
    matches!(error, PoolError::Backend(error) if error.code() == Some(&SqlState::TOO_MANY_CONNECTIONS))
}

pub(crate) fn column<'a, T: FromSql<'a>>(row: &'a Row, index: usize) -> Result<T, StoreError> {
    row.try_get(index).map_err(unavailable)
}

/// Whether trying again may help: a broken connection (class 08), a rolled-back deadlock (40), a server going down or
/// up (57), or a full or demoted one.
fn is_transient(error: &tokio_postgres::Error) -> bool {
    match error.code() {
        Some(state) => {
            ["08", "40", "57"].iter().any(|class| state.code().starts_with(class))
                || [SqlState::TOO_MANY_CONNECTIONS, SqlState::READ_ONLY_SQL_TRANSACTION]
                    .contains(state)
        }
        None => error.is_closed() || error.source().is_some_and(<dyn Error>::is::<std::io::Error>),
    }
}

pub(crate) fn with_causes(error: &dyn Error) -> String {
    let causes = std::iter::successors(error.source(), |&error| error.source());
    let mut text = error.to_string();
    for cause in causes {
        text += &format!(": {cause}");
    }
    text
}

pub(crate) fn unavailable(error: impl Error) -> StoreError {
    StoreError::Unavailable(format!("PostgreSQL: {}", with_causes(&error)))
}
