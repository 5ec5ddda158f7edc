CREATE TABLE moorline_tasks (
    number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    id text NOT NULL UNIQUE,
    workspace text NOT NULL,
    meta bytea NOT NULL,
    terminal bytea,
    inbox_length bigint NOT NULL DEFAULT 0,
    inbox_closed boolean NOT NULL DEFAULT false,
    epoch bigint NOT NULL DEFAULT 0,
    lease_until timestamptz NOT NULL DEFAULT '-infinity'
) WITH (fillfactor = 70); -- Room for lease renewals to stay on their page.
CREATE INDEX ON moorline_tasks (workspace, number);
CREATE INDEX ON moorline_tasks (workspace, number) WHERE terminal IS NULL;

-- Records are bytea, because jsonb refuses \u0000 and would not keep the checksummed bytes.
CREATE TABLE moorline_journal (
    task bigint REFERENCES moorline_tasks ON DELETE CASCADE,
    seq bigint,
    line bytea NOT NULL,
    PRIMARY KEY (task, seq)
);

CREATE TABLE moorline_inbox (
    task bigint REFERENCES moorline_tasks ON DELETE CASCADE,
    seq bigint,
    nonce bigint NOT NULL, -- Lets a post whose reply was lost be sent again.
    body bytea NOT NULL,
    PRIMARY KEY (task, seq),
    UNIQUE (task, nonce)
);

-- Names are any bytes of any length, so they are kept as hashes.
CREATE TABLE moorline_blobs (
    task bigint REFERENCES moorline_tasks ON DELETE CASCADE,
    name_hash bytea,
    bytes bytea NOT NULL,
    PRIMARY KEY (task, name_hash)
);

CREATE TABLE moorline_memory (
    workspace text,
    key_hash bytea,
    value bytea NOT NULL,
    PRIMARY KEY (workspace, key_hash)
);

CREATE TABLE moorline_contexts (
    workspace text,
    name_hash bytea,
    head text REFERENCES moorline_tasks (id) ON DELETE SET NULL,
    PRIMARY KEY (workspace, name_hash)
);
CREATE INDEX ON moorline_contexts (head);

CREATE FUNCTION moorline_create(new_id text, in_workspace text, new_meta bytea, context bytea, previous text)
RETURNS text LANGUAGE plpgsql AS $function$
DECLARE
    current_head text;
BEGIN
    IF context IS NOT NULL THEN
        -- The idle update locks the context's row.
        INSERT INTO moorline_contexts AS c VALUES (in_workspace, sha256(context), NULL)
        ON CONFLICT (workspace, name_hash) DO UPDATE SET head = c.head RETURNING c.head INTO current_head;
        IF current_head IS DISTINCT FROM previous AND NOT EXISTS (SELECT FROM moorline_tasks WHERE id = new_id) THEN
            RETURN 'moved';
        END IF;
    END IF;
    INSERT INTO moorline_tasks (id, workspace, meta) VALUES (new_id, in_workspace, new_meta) ON CONFLICT DO NOTHING;
    IF NOT FOUND THEN
        RETURN 'existing';
    END IF;
    UPDATE moorline_contexts SET head = new_id WHERE workspace = in_workspace AND name_hash = sha256(context);
    RETURN 'new';
END $function$;

CREATE FUNCTION moorline_post(task_id text, new_nonce bigint, new_body bytea)
RETURNS text LANGUAGE plpgsql AS $function$
DECLARE
    target record;
BEGIN
    SELECT number, inbox_length, inbox_closed INTO target FROM moorline_tasks WHERE id = task_id FOR NO KEY UPDATE;
    IF NOT FOUND THEN
        RETURN 'missing';
    ELSIF EXISTS (SELECT FROM moorline_inbox WHERE task = target.number AND nonce = new_nonce) THEN
        RETURN 'posted';
    ELSIF target.inbox_closed THEN
        RETURN 'closed';
    END IF;
    UPDATE moorline_tasks SET inbox_length = inbox_length + 1 WHERE number = target.number;
    INSERT INTO moorline_inbox VALUES (target.number, target.inbox_length + 1, new_nonce, new_body);
    PERFORM pg_notify('moorline_inbox', task_id);
    RETURN 'posted';
END $function$;
