CREATE SCHEMA IF NOT EXISTS multitrans;

-- lineage names the server, the database and the timeline, to notice a restore or a failover.
CREATE TABLE store (format bigint NOT NULL, ids text[] NOT NULL, next_request bigint NOT NULL, lineage text NOT NULL);

-- Has no rows. A host's turn is its lock on this table.
CREATE TABLE turn ();

CREATE TABLE runs (
    id text PRIMARY KEY,
    host text NOT NULL DEFAULT '',
    alive boolean NOT NULL,
    complete boolean NOT NULL DEFAULT true,
    seen timestamptz NOT NULL DEFAULT clock_timestamp(),
    -- The last news that it has read or written.
    position bigint NOT NULL DEFAULT 0
);
CREATE INDEX alive ON runs (id) WHERE alive;
CREATE TABLE news (position bigint PRIMARY KEY, items bytea NOT NULL);
CREATE TABLE holds (request bigint PRIMARY KEY, run text NOT NULL, hold bytea NOT NULL);
CREATE TABLE notes (name bytea PRIMARY KEY, value bytea NOT NULL);

-- What users and TPs write is bytea, since text can't hold a NUL.
CREATE TABLE requests (
    id bigint PRIMARY KEY,
    tp text NOT NULL,
    uid bigint NOT NULL,
    owner bytea NOT NULL,
    key bytea,
    state text NOT NULL,
    failures bigint NOT NULL,
    submitted bigint NOT NULL,
    due bigint NOT NULL,
    error bytea,
    digest bigint NOT NULL,
    footprint bigint NOT NULL,
    reply bytea,
    data bytea
);
CREATE INDEX waiting ON requests (tp, uid, due, id) WHERE state = 'waiting';
CREATE INDEX dead ON requests (tp) WHERE state = 'dead';
CREATE INDEX ended ON requests (due) WHERE data IS NULL;
CREATE UNIQUE INDEX keys ON requests (tp, uid, key) WHERE key IS NOT NULL;
