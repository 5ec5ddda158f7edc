//! Pooled statements that ride out a restart. Every statement must be safe to send twice.

use std::{error::Error, time::Duration};

use deadpool_postgres::{Manager, Object, Pool, PoolError};
use moorline_store::StoreError;
use tokio::time::{Instant, sleep, timeout_at};
use tokio_postgres::{
    Row,
    error::SqlState,
    types::{FromSql, ToSql},
};

use crate::connect::Endpoint;

const FIRST_RETRY: Duration = Duration::from_millis(20);
const LONGEST_RETRY: Duration = Duration::from_millis(500);

pub(crate) type Parameters<'a> = &'a [&'a (dyn ToSql + Sync)];

#[derive(Clone)]
pub(crate) struct Database {
    pool: Pool,
    patience: Duration,
}

impl Database {
    pub(crate) fn new(
        endpoint: &Endpoint,
        connections: usize,
        patience: Duration,
    ) -> Result<Self, StoreError> {
        let manager = Manager::new(endpoint.config.clone(), endpoint.tls.clone());
        Ok(Self {
            pool: Pool::builder(manager).max_size(connections).build().map_err(unavailable)?,
            patience,
        })
    }

    /// One try, so that a wrong URL is reported at once.
    pub(crate) async fn connection(&self) -> Result<Object, StoreError> {
        self.pool.get().await.map_err(|error| match error {
            PoolError::Backend(error) => unavailable(error),
            error => unavailable(error),
        })
    }

    pub(crate) async fn rows(
        &self,
        sql: &str,
        parameters: Parameters<'_>,
    ) -> Result<Vec<Row>, StoreError> {
        let (give_up, mut delay) = (Instant::now() + self.patience, FIRST_RETRY);
        let attempt = async || {
            let connection = self.pool.get().await?;
            Ok(connection.query(&connection.prepare_cached(sql).await?, parameters).await?)
        };
        loop {
            let Ok(attempt) = timeout_at(give_up, attempt()).await else {
                return Err(StoreError::Unavailable(format!(
                    "PostgreSQL did not answer in {:?}",
                    self.patience
                )));
            };
            match attempt {
                Ok(rows) => return Ok(rows),
                Err(PoolError::Backend(error))
                    if is_passing(&error) && Instant::now() + delay < give_up => {}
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

pub(crate) fn column<'a, T: FromSql<'a>>(row: &'a Row, index: usize) -> Result<T, StoreError> {
    row.try_get(index).map_err(unavailable)
}

/// A broken connection (class 08), a rolled-back deadlock (40), a server going down or up (57), or a full or demoted one.
fn is_passing(error: &tokio_postgres::Error) -> bool {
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
    causes.fold(error.to_string(), |text, cause| format!("{text}: {cause}"))
}

pub(crate) fn unavailable(error: impl Error) -> StoreError {
    StoreError::Unavailable(format!("PostgreSQL: {}", with_causes(&error)))
}
