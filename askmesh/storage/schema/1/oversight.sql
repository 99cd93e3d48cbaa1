CREATE TABLE audit (
    seq INTEGER PRIMARY KEY,
    at REAL NOT NULL,
    job TEXT NOT NULL,
    kind TEXT NOT NULL,
    detail TEXT NOT NULL,
    hash BLOB NOT NULL
);

-- One row: where the chain ends, so that a lost tail shows, and how large the log is.
CREATE TABLE audit_head (
    seq INTEGER NOT NULL,
    hash BLOB NOT NULL,
    bytes INTEGER NOT NULL
);

INSERT INTO audit_head VALUES (0, zeroblob(32), 0);

-- The steps of this node's jobs that were put to a person.
CREATE TABLE questions (
    call TEXT PRIMARY KEY,
    approvers TEXT NOT NULL,
    deadline REAL NOT NULL,
    noticed_at INTEGER NOT NULL DEFAULT 0,
    approved INTEGER,
    decided_by TEXT,
    reason TEXT NOT NULL DEFAULT '',
    settled INTEGER NOT NULL DEFAULT 0
);

CREATE INDEX questions_by_deadline ON questions (deadline);
