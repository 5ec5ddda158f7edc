//! Creates and upgrades the tables. A released migration is never edited; add the next.

use moorline_store::StoreError;
use tokio_postgres::{Client, error::SqlState};

use crate::database::{column, unavailable};

const MIGRATIONS: [&str; 1] = [include_str!("../migrations/1.sql")];
/// "moorline" in ASCII.
const LOCK: i64 = 0x6d6f_6f72_6c69_6e65;

pub(crate) async fn run(client: &Client) -> Result<(), StoreError> {
    let found = match client
        .query_one("SELECT coalesce(max(version), 0) FROM moorline_migrations", &[])
        .await
    {
        Err(error) if error.code() == Some(&SqlState::UNDEFINED_TABLE) => 0,
        row => column::<i32>(&row.map_err(unavailable)?, 0)?,
    };
    let known = MIGRATIONS.len() as i32;
    if found > known {
        return Err(StoreError::Unavailable(format!(
            "the database has schema version {found}, and this version knows only up to {known}; upgrade Moorline"
        )));
    }
    for (version, sql) in (1..).zip(MIGRATIONS).filter(|(version, _)| *version > found) {
        // Sent as one message, and so one transaction, so that a client which freezes cannot keep the lock.
        let script = format!(
            "SELECT pg_advisory_xact_lock({LOCK});
             CREATE TABLE IF NOT EXISTS moorline_migrations (version integer PRIMARY KEY);
             DO $migration$ BEGIN
                 INSERT INTO moorline_migrations VALUES ({version}) ON CONFLICT DO NOTHING;
                 IF FOUND THEN {sql} END IF;
             END $migration$;"
        );
        client.batch_execute(&script).await.map_err(unavailable)?;
    }
    Ok(())
}
