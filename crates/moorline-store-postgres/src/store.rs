//! The store, its builder, and the statements behind each of its methods.

use std::{fmt, str::FromStr, sync::Arc, time::Duration};

use async_trait::async_trait;
use moorline_store::{
    Attachment, Changes, Created, Damage, Interest, ListQuery, Listing, MalformedHandle,
    MemoryKeys, NewTask, Page, Position, Record, Store, StoreError, TaskId, WorkspaceKey,
};
use tokio_postgres::types::FromSql;

use crate::{
    attachment::Leases,
    connect::Endpoint,
    database::{Database, column, unavailable},
    listener::Listener,
    migrate,
    options::Variables,
    parameter::{Parameter, Parameters},
};

const RENEWAL_CONNECTIONS: usize = 2;
const LEASE_RANGE: std::ops::RangeInclusive<Duration> =
    Duration::from_secs(1)..=Duration::from_secs(24 * 3600);

/// A statement cannot see the row that it has just made, so the blobs take the task's number from its sequence.
const CREATE_WITH_BLOBS: &str = "
    WITH made AS MATERIALIZED (SELECT moorline_create($1, $2, $3, $4, $5) AS outcome),
    stored AS (
        INSERT INTO moorline_blobs
        SELECT currval(pg_get_serial_sequence('moorline_tasks', 'number')), sha256(name), bytes
        FROM made, unnest($6::bytea[], $7::bytea[]) AS blob (name, bytes) WHERE outcome = 'new'
        ON CONFLICT DO NOTHING)
    SELECT outcome FROM made";

/// A page is up to 512 records, and stops after the one that takes it past 4 MiB. A task with none gives one null row.
macro_rules! page_of {
    ($table:literal, $column:literal) => {
        concat!(
            "SELECT seq, bytes FROM moorline_tasks LEFT JOIN LATERAL (",
            "SELECT seq, bytes, sum(length(bytes)) OVER (ORDER BY seq) - length(bytes) AS before FROM (SELECT seq, ",
            $column,
            " AS bytes FROM ",
            $table,
            " WHERE task = number AND seq > $2 ORDER BY seq LIMIT 512) AS next",
            ") AS page ON before < 4194304 WHERE id = $1 ORDER BY seq"
        )
    };
}

/// Settings for a [`PostgresStore`].
pub struct PostgresStoreBuilder {
    url: String,
    variables: Variables,
    lease: Duration,
    connections: usize,
    patience: Duration,
    wait_for_room: Duration,
}

impl PostgresStoreBuilder {
    /// How long after its driver dies or freezes a task can be taken over: 1 s to 24 h, by default 15 s.
    #[must_use]
    pub fn lease(self, lease: Duration) -> Self {
        Self { lease, ..self }
    }

    /// The most pooled connections, by default 8. While those are all busy two more serve leases, and one
    /// listens. On a full server the store makes do with the one that it has.
    #[must_use]
    pub fn connections(self, connections: usize) -> Self {
        Self { connections: connections.max(1), ..self }
    }

    /// How long a statement is retried while the database is away: by default 60 s, at most 24 h.
    #[must_use]
    pub fn patience(self, patience: Duration) -> Self {
        Self { patience: patience.min(*LEASE_RANGE.end()), ..self }
    }

    /// How long [`connect`](Self::connect) waits while the server has no connection left: by default 30 minutes, at
    /// most 24 h.
    #[must_use]
    pub fn wait_for_room(self, wait: Duration) -> Self {
        Self { wait_for_room: wait.min(*LEASE_RANGE.end()), ..self }
    }

    /// Fills in what the URL leaves out as `psql` would: from `PGPASSWORD`, `PGHOST` and the like, and from
    /// `.pgpass` and `.postgresql/` under `HOME`. `lookup` gives a variable's value. Without it only the URL counts.
    #[must_use]
    pub fn environment(self, lookup: impl Fn(&str) -> Option<String>) -> Self {
        Self { variables: Variables::read(lookup), ..self }
    }

    /// Connects and brings the tables up to date.
    ///
    /// # Errors
    /// [`StoreError::Unavailable`] if the lease's length is out of range, the URL has an option that cannot be used,
    /// the server cannot be reached or refuses, or its tables are from a newer release.
    pub async fn connect(self) -> Result<PostgresStore, StoreError> {
        if !LEASE_RANGE.contains(&self.lease) {
            return Err(StoreError::Unavailable(format!(
                "a lease must be from 1s to 24h, not {:?}",
                self.lease
            )));
        }
        let endpoint = Endpoint::parse(&self.url, &self.variables)?;
        let work = Database::new(&endpoint, self.connections, self.patience)?;
        migrate::run(&**work.first_connection(self.wait_for_room).await?).await?;
        let renewals = work.with_reserve(&endpoint, RENEWAL_CONNECTIONS)?;
        Ok(PostgresStore {
            leases: Leases { work, renewals, length: self.lease },
            listener: Listener::new(endpoint),
        })
    }
}

/// Keeps tasks in PostgreSQL. It is cheap to clone.
#[derive(Clone)]
pub struct PostgresStore {
    leases: Leases,
    listener: Arc<Listener>,
}

impl PostgresStore {
    /// Starts from a `postgres://` URL.
    pub fn builder(url: impl Into<String>) -> PostgresStoreBuilder {
        let (lease, patience) = (Duration::from_secs(15), Duration::from_secs(60));
        let wait_for_room = Duration::from_mins(30);
        let (url, variables) = (url.into(), Variables::default());
        PostgresStoreBuilder { url, variables, lease, connections: 8, patience, wait_for_room }
    }

    fn database(&self) -> &Database {
        &self.leases.work
    }

    /// Runs a statement whose `$1` is the task, and that gives no row if there is no such task.
    async fn of_task<T>(&self, id: TaskId, sql: &str, more: Parameters<'_>) -> Result<T, StoreError>
    where
        T: for<'a> FromSql<'a>,
    {
        let handle = id.to_string();
        let parameters = [&[&handle as &dyn Parameter], more].concat();
        self.database().value(sql, &parameters).await?.ok_or(StoreError::NotFound(id))
    }

    async fn page(
        &self,
        id: TaskId,
        from: Position,
        sql: &str,
        open: fn(u64, &[u8]) -> Option<Record>,
    ) -> Result<Page, StoreError> {
        let rows = self.database().rows(sql, &[&id.to_string(), &(from.seq() as i64)]).await?;
        if rows.is_empty() {
            return Err(StoreError::NotFound(id));
        }
        let mut page = Page::new(Vec::new(), from);
        for (expected, row) in (from.seq() + 1..).zip(&rows) {
            let Some(seq) = column::<Option<i64>>(row, 0)? else { break };
            match open(seq as u64, column(row, 1)?).filter(|record| record.seq() == expected) {
                Some(record) => page.records.push(record),
                None if page.records.is_empty() => {
                    return Err(Damage::new(id, expected, "in PostgreSQL").into());
                }
                None => break,
            }
            page.next = Position::new(expected, 0);
        }
        Ok(page)
    }
}

/// The name under which a workspace's memory keys are kept, as values in the memory's own table. A new column would
/// need a migration, after which earlier releases refuse the whole database.
fn key_list_name(workspace: WorkspaceKey) -> String {
    format!("{workspace}/keys")
}

fn parse<T: FromStr<Err = MalformedHandle>>(text: &str) -> Result<T, StoreError> {
    text.parse().map_err(unavailable)
}

#[async_trait]
impl Store for PostgresStore {
    async fn create(&self, task: NewTask) -> Result<Created, StoreError> {
        self.create_with_blobs(task, Vec::new()).await
    }

    async fn create_with_blobs(
        &self,
        task: NewTask,
        blobs: Vec<(String, Vec<u8>)>,
    ) -> Result<Created, StoreError> {
        let context = task.context.as_ref().map(|(name, _)| name.as_bytes());
        let previous = task.context.as_ref().and_then(|(_, previous)| previous.map(String::from));
        let (names, contents): (Vec<_>, Vec<_>) =
            blobs.iter().map(|(name, bytes)| (name.as_bytes(), bytes)).unzip();
        let more: [&dyn Parameter; 6] =
            [&task.id.workspace().to_string(), &task.meta, &context, &previous, &names, &contents];
        // `currval` needs a right to the sequence, so it is asked only when there are blobs.
        let (sql, more) = match blobs.is_empty() {
            true => ("SELECT moorline_create($1, $2, $3, $4, $5)", &more[..4]),
            false => (CREATE_WITH_BLOBS, &more[..]),
        };
        match &*self.of_task::<String>(task.id, sql, more).await? {
            "new" => Ok(Created::New),
            "existing" => Ok(Created::Existing),
            _ => Err(StoreError::ContextMoved),
        }
    }

    async fn meta(&self, id: TaskId) -> Result<Vec<u8>, StoreError> {
        self.of_task(id, "SELECT meta FROM moorline_tasks WHERE id = $1", &[]).await
    }

    async fn terminal(&self, id: TaskId) -> Result<Option<Vec<u8>>, StoreError> {
        self.of_task(id, "SELECT terminal FROM moorline_tasks WHERE id = $1", &[]).await
    }

    async fn try_attach(&self, id: TaskId) -> Result<Option<Box<dyn Attachment>>, StoreError> {
        self.leases.try_attach(id).await
    }

    async fn is_attached(&self, id: TaskId) -> Result<bool, StoreError> {
        self.of_task(
            id,
            "SELECT lease_until > clock_timestamp() FROM moorline_tasks WHERE id = $1",
            &[],
        )
        .await
    }

    async fn read_journal(&self, id: TaskId, from: Position) -> Result<Page, StoreError> {
        self.page(id, from, page_of!("moorline_journal", "line"), |_, line| Record::verify(line))
            .await
    }

    async fn journal_tail(&self, id: TaskId) -> Result<Position, StoreError> {
        let sql = "SELECT greatest((SELECT max(seq) - 48 FROM moorline_journal WHERE task = number), 0) \
            FROM moorline_tasks WHERE id = $1";
        Ok(Position::new(self.of_task::<i64>(id, sql, &[]).await? as u64, 0))
    }

    async fn post(&self, id: TaskId, body: &[u8]) -> Result<(), StoreError> {
        Record::seal(0, body)?;
        let nonce = getrandom::u64().map_err(unavailable)?.cast_signed();
        match &*self
            .of_task::<String>(id, "SELECT moorline_post($1, $2, $3)", &[&nonce, &body])
            .await?
        {
            "posted" => Ok(()),
            "closed" => Err(StoreError::Closed(id)),
            _ => Err(StoreError::NotFound(id)),
        }
    }

    async fn read_inbox(&self, id: TaskId, from: Position) -> Result<Page, StoreError> {
        self.page(id, from, page_of!("moorline_inbox", "body"), |seq, body| {
            Record::seal(seq, body).ok()
        })
        .await
    }

    fn subscribe(&self, id: TaskId, interest: Interest) -> Box<dyn Changes> {
        self.listener.subscribe(id, interest)
    }

    async fn list(&self, workspace: WorkspaceKey, query: ListQuery) -> Result<Listing, StoreError> {
        // Two statements, so that the planner can use the partial index.
        let filter = if query.unsettled_only { "AND terminal IS NULL" } else { "" };
        let sql = format!(
            "SELECT id, number FROM moorline_tasks WHERE workspace = $1 AND number <= $2 {filter} ORDER BY number DESC LIMIT $3"
        );
        let newest = query.cursor.and_then(|cursor| i64::try_from(cursor).ok()).unwrap_or(i64::MAX);
        let with_next = i64::try_from(query.limit).unwrap_or(i64::MAX).saturating_add(1);
        let rows =
            self.database().rows(&sql, &[&workspace.to_string(), &newest, &with_next]).await?;
        let tasks = rows
            .iter()
            .take(query.limit)
            .map(|row| parse(column(row, 0)?))
            .collect::<Result<_, _>>()?;
        let next = rows.get(query.limit).map(|row| column::<i64>(row, 1)).transpose()?;
        Ok(Listing::new(tasks, next.map(i64::cast_unsigned)))
    }

    async fn workspaces(&self) -> Result<Vec<WorkspaceKey>, StoreError> {
        let sql =
            "SELECT workspace FROM moorline_tasks UNION SELECT workspace FROM moorline_contexts";
        let rows = self.database().rows(sql, &[]).await?;
        rows.iter().map(|row| parse(column(row, 0)?)).collect()
    }

    async fn scan_for_children(&self, parent: TaskId) -> Result<Vec<TaskId>, StoreError> {
        // A request may be damaged, so the server only looks for the handle in it.
        let sql =
            "SELECT id, meta FROM moorline_tasks WHERE position($1 IN meta) > 0 ORDER BY number";
        let (parent, mut children) = (parent.to_string(), Vec::new());
        for row in self.database().rows(sql, &[&parent.as_bytes()]).await? {
            let request = serde_json::from_slice::<serde_json::Value>(column(&row, 1)?);
            if request.is_ok_and(|request| request["parent"] == parent) {
                children.push(parse(column(&row, 0)?)?);
            }
        }
        Ok(children)
    }

    async fn context_head(
        &self,
        workspace: WorkspaceKey,
        context: &str,
    ) -> Result<Option<TaskId>, StoreError> {
        let sql = "SELECT head FROM moorline_contexts WHERE workspace = $1 AND name_hash = sha256($2) AND head IS NOT NULL";
        let head: Option<String> =
            self.database().value(sql, &[&workspace.to_string(), &context.as_bytes()]).await?;
        head.as_deref().map(parse).transpose()
    }

    async fn release_context(
        &self,
        context: &str,
        head: TaskId,
        to: Option<TaskId>,
    ) -> Result<bool, StoreError> {
        let sql =
            "UPDATE moorline_contexts SET head = (SELECT id FROM moorline_tasks WHERE id = $4)
                   WHERE workspace = $1 AND name_hash = sha256($2) AND head = $3 RETURNING true";
        let (workspace, to) = (head.workspace().to_string(), to.map(String::from));
        let parameters: Parameters = &[&workspace, &context.as_bytes(), &head.to_string(), &to];
        Ok(!self.database().rows(sql, parameters).await?.is_empty())
    }

    async fn tidy(&self, workspace: WorkspaceKey) -> Result<(), StoreError> {
        let sql = "DELETE FROM moorline_contexts WHERE workspace = $1 AND head IS NULL";
        self.database().rows(sql, &[&workspace.to_string()]).await.map(drop)
    }

    async fn remember(
        &self,
        workspace: WorkspaceKey,
        key: &str,
        value: &str,
    ) -> Result<(), StoreError> {
        let sql = "INSERT INTO moorline_memory SELECT $1, sha256($2), $3::bytea
                   UNION ALL SELECT $4, sha256($2), $2 WHERE $5
                   ON CONFLICT (workspace, key_hash) DO UPDATE SET value = excluded.value";
        let is_listed = key.len() <= MemoryKeys::MAX_KEY_BYTES;
        let parameters: Parameters = &[
            &workspace.to_string(),
            &key.as_bytes(),
            &value.as_bytes(),
            &key_list_name(workspace),
            &is_listed,
        ];
        self.database().rows(sql, parameters).await.map(drop)
    }

    async fn memory_keys(&self, workspace: WorkspaceKey) -> Result<MemoryKeys, StoreError> {
        let sql = "SELECT (SELECT count(*) FROM moorline_memory WHERE workspace = $1),
                   ARRAY (SELECT value FROM moorline_memory WHERE workspace = $2 ORDER BY value LIMIT $3)";
        let limit = MemoryKeys::MAX_LISTED as i64;
        let parameters: Parameters = &[&workspace.to_string(), &key_list_name(workspace), &limit];
        let rows = self.database().rows(sql, parameters).await?;
        let Some(row) = rows.first() else { return Ok(MemoryKeys::default()) };
        let keys = column::<Vec<&[u8]>>(row, 1)?.into_iter().map(String::from_utf8_lossy);
        Ok(MemoryKeys::new(keys.map(Into::into).collect(), column::<i64>(row, 0)? as usize))
    }

    async fn recall(
        &self,
        workspace: WorkspaceKey,
        key: &str,
    ) -> Result<Option<String>, StoreError> {
        let sql =
            "SELECT value FROM moorline_memory WHERE workspace = $1 AND key_hash = sha256($2)";
        let value: Option<Vec<u8>> =
            self.database().value(sql, &[&workspace.to_string(), &key.as_bytes()]).await?;
        Ok(value.map(|value| String::from_utf8_lossy(&value).into_owned()))
    }

    async fn put_blob(&self, id: TaskId, name: &str, bytes: Vec<u8>) -> Result<(), StoreError> {
        let sql = "INSERT INTO moorline_blobs SELECT number, sha256($2), $3 FROM moorline_tasks WHERE id = $1
                   ON CONFLICT (task, name_hash) DO UPDATE SET bytes = excluded.bytes RETURNING true";
        self.of_task::<bool>(id, sql, &[&name.as_bytes(), &bytes]).await.map(drop)
    }

    async fn blob(&self, id: TaskId, name: &str) -> Result<Option<Vec<u8>>, StoreError> {
        let sql = "SELECT (SELECT bytes FROM moorline_blobs WHERE task = number AND name_hash = sha256($2))
                   FROM moorline_tasks WHERE id = $1";
        self.of_task(id, sql, &[&name.as_bytes()]).await
    }

    async fn delete(&self, id: TaskId) -> Result<(), StoreError> {
        self.of_task::<bool>(id, "DELETE FROM moorline_tasks WHERE id = $1 RETURNING true", &[])
            .await
            .map(drop)
    }
}

// The URL may hold a password, so neither shows it.
impl fmt::Debug for PostgresStoreBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PostgresStoreBuilder").field("lease", &self.lease).finish_non_exhaustive()
    }
}

impl fmt::Debug for PostgresStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PostgresStore").field("lease", &self.leases.length).finish_non_exhaustive()
    }
}
