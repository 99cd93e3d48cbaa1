-- `state` is a machine's whole state as JSON. The other columns repeat parts of it, for look-up.
CREATE TABLE purchases (
    id TEXT NOT NULL UNIQUE,
    created_at REAL NOT NULL,
    ended_at REAL,
    owner TEXT,  -- the process that drives it; null once it is closed
    part_of TEXT,
    executor TEXT NOT NULL,
    label TEXT NOT NULL,
    status TEXT NOT NULL,
    seller TEXT,
    fuel_used INTEGER NOT NULL,
    cost_msat INTEGER NOT NULL,
    state BLOB NOT NULL
);
CREATE INDEX purchases_open ON purchases (owner) WHERE owner IS NOT NULL;
CREATE INDEX purchases_parts ON purchases (part_of) WHERE part_of IS NOT NULL;

-- A cancel for a purchase that another process drives.
CREATE TABLE cancels (job TEXT PRIMARY KEY) WITHOUT ROWID;

CREATE TABLE events (
    job TEXT NOT NULL,
    number INTEGER NOT NULL,
    event BLOB NOT NULL,
    PRIMARY KEY (job, number)
) WITHOUT ROWID;

-- The parts of a result that were too large to be inline in its receipt.
CREATE TABLE bodies (
    job TEXT NOT NULL,
    sha256 TEXT NOT NULL,
    data BLOB NOT NULL,
    UNIQUE (job, sha256)
);

CREATE TABLE sales (
    trade TEXT NOT NULL,
    buyer TEXT NOT NULL,
    created_at REAL NOT NULL,
    ended_at REAL,
    is_open INTEGER NOT NULL,
    executor TEXT NOT NULL,
    status TEXT NOT NULL,
    fuel_used INTEGER NOT NULL,
    cost_msat INTEGER NOT NULL,
    state BLOB NOT NULL,
    UNIQUE (trade, buyer)
);
CREATE INDEX sales_open ON sales (is_open) WHERE is_open;

CREATE TABLE journal (
    sale TEXT NOT NULL,
    number INTEGER NOT NULL,
    fuel_used INTEGER NOT NULL,
    entry BLOB NOT NULL,
    UNIQUE (sale, number)
);

CREATE TABLE ledger (
    at REAL NOT NULL,
    side TEXT NOT NULL CHECK (side IN ('buy', 'sell')),
    kind TEXT NOT NULL CHECK (kind IN ('reserve', 'settle', 'void')),
    peer TEXT NOT NULL,
    trade TEXT NOT NULL,
    msat INTEGER NOT NULL,
    pay TEXT NOT NULL
);
CREATE UNIQUE INDEX ledger_once ON ledger (trade, peer, side, kind = 'reserve');

-- What the ledger's pruned lines came to.
CREATE TABLE carried (
    side TEXT NOT NULL,
    peer TEXT NOT NULL,
    pay TEXT NOT NULL,
    msat INTEGER NOT NULL,
    PRIMARY KEY (side, peer, pay)
) WITHOUT ROWID;

-- Work done under a daily allowance, whether or not its buyer has settled.
CREATE TABLE usage (
    day INTEGER NOT NULL,
    account TEXT NOT NULL,
    msat INTEGER NOT NULL,
    PRIMARY KEY (day, account)
) WITHOUT ROWID;

-- Small records by name: the roster, sellers' histories, conversations.
CREATE TABLE shelves (
    shelf TEXT NOT NULL,
    key TEXT NOT NULL,
    value BLOB NOT NULL,
    UNIQUE (shelf, key)
);

-- Where the result for each input of a keyed `map` is, or will be.
CREATE TABLE items (
    key BLOB PRIMARY KEY,
    job TEXT NOT NULL,
    position INTEGER  -- null if the input was a job of its own
) WITHOUT ROWID;
CREATE INDEX items_job ON items (job);
