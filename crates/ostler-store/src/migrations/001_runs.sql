CREATE TABLE runs (
    number  INTEGER PRIMARY KEY,
    id      TEXT NOT NULL UNIQUE,
    repo    TEXT NOT NULL,
    at_rest INTEGER NOT NULL,
    reason  TEXT,
    state   TEXT NOT NULL
) STRICT;
CREATE INDEX runs_by_repo ON runs (repo, number);
CREATE INDEX runs_by_reason ON runs (reason) WHERE reason IS NOT NULL;
CREATE INDEX runs_under_way ON runs (number) WHERE NOT at_rest;

-- Apart from `runs`, which is rewritten at every step, because a task can be megabytes long.
CREATE TABLE intents (
    run    TEXT PRIMARY KEY REFERENCES runs (id),
    request TEXT UNIQUE,
    launch TEXT NOT NULL,
    task   TEXT NOT NULL
) STRICT;

CREATE TABLE operations (
    seq   INTEGER PRIMARY KEY,
    at    INTEGER NOT NULL,
    actor TEXT NOT NULL,
    run   TEXT NOT NULL REFERENCES runs (id),
    body  TEXT NOT NULL,
    hash  BLOB NOT NULL
) STRICT;
CREATE INDEX operations_by_run ON operations (run, seq);

CREATE TABLE charges (
    at              INTEGER NOT NULL,
    run             TEXT NOT NULL REFERENCES runs (id),
    agent           TEXT NOT NULL,
    model           TEXT NOT NULL,
    cost            INTEGER NOT NULL,
    tokens_in       INTEGER NOT NULL,
    tokens_out      INTEGER NOT NULL,
    unpriced_tokens INTEGER NOT NULL,
    estimated       INTEGER NOT NULL
) STRICT;
CREATE INDEX charges_by_time ON charges (at, cost);

CREATE TABLE sessions (
    number     INTEGER PRIMARY KEY,
    id         TEXT NOT NULL UNIQUE,
    run        TEXT REFERENCES runs (id),
    open       INTEGER NOT NULL,
    events     INTEGER NOT NULL,
    head       BLOB NOT NULL,
    tail_bytes INTEGER NOT NULL
) STRICT;
CREATE INDEX sessions_by_run ON sessions (run, number);

-- Events `first` to `next - 1` of a session. `head` is the chain's link after the last of them.
CREATE TABLE segments (
    session  INTEGER NOT NULL REFERENCES sessions (number),
    first    INTEGER NOT NULL,
    next     INTEGER NOT NULL,
    head     BLOB NOT NULL,
    headers  BLOB NOT NULL,
    payloads BLOB NOT NULL,
    PRIMARY KEY (session, next)
) STRICT;

-- The newest events of an open session, until there are enough to compress.
CREATE TABLE tails (
    session INTEGER NOT NULL REFERENCES sessions (number),
    seq     INTEGER NOT NULL,
    event   BLOB NOT NULL,
    PRIMARY KEY (session, seq)
) STRICT;

-- Failures that a person has accepted for a whole repository.
CREATE TABLE known_failures (
    repo    TEXT NOT NULL,
    subject TEXT NOT NULL,
    PRIMARY KEY (repo, subject)
) STRICT;
