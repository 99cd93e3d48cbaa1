-- A backup phrase that came from elsewhere. Without one, the identity's key gives the phrase.
CREATE TABLE wallet_phrase (phrase TEXT NOT NULL);

-- The mints that the user named in a command, besides those in the settings.
CREATE TABLE wallet_mints (url TEXT PRIMARY KEY) WITHOUT ROWID;

-- Keysets with the same branch would derive the same secrets, so only the first may have it.
CREATE TABLE wallet_keysets (
    branch TEXT PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    mint TEXT NOT NULL,
    expires_at INTEGER,
    counter INTEGER NOT NULL DEFAULT 0
) WITHOUT ROWID;

-- Written before the mint hears of it. `locked` and `done_at` are set once it has happened.
CREATE TABLE wallet_operations (
    name TEXT PRIMARY KEY,
    mint TEXT NOT NULL,
    request BLOB NOT NULL,
    locked BLOB,
    done_at INTEGER
);
CREATE INDEX wallet_operations_by_age ON wallet_operations (done_at);

-- A spent proof stays for a while, so that finding it again does not count it again.
CREATE TABLE wallet_proofs (
    secret TEXT PRIMARY KEY,
    mint TEXT NOT NULL,
    keyset TEXT NOT NULL,
    sat INTEGER NOT NULL,
    proof BLOB NOT NULL,
    is_sent INTEGER NOT NULL DEFAULT 0,
    operation TEXT REFERENCES wallet_operations ON DELETE SET NULL,
    spent_at INTEGER
);
CREATE INDEX wallet_proofs_by_age ON wallet_proofs (spent_at, mint);
CREATE INDEX wallet_proofs_in_use ON wallet_proofs (operation) WHERE operation IS NOT NULL;

-- Invoices that were shown to the user, and whose ecash is not collected yet.
CREATE TABLE wallet_deposits (
    quote TEXT PRIMARY KEY,
    mint TEXT NOT NULL,
    sat INTEGER NOT NULL,
    invoice TEXT NOT NULL,
    expires_at INTEGER NOT NULL
);

-- The buyer's holds. Once one has ended, `ending` says how.
CREATE TABLE wallet_holds (
    operation TEXT PRIMARY KEY
        REFERENCES wallet_operations ON DELETE CASCADE DEFERRABLE INITIALLY DEFERRED,
    mint TEXT NOT NULL,
    stake BLOB NOT NULL,
    sat INTEGER NOT NULL,
    locktime INTEGER NOT NULL,
    ending BLOB,
    is_reported INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX wallet_holds_open ON wallet_holds (locktime) WHERE ending IS NULL;
CREATE INDEX wallet_holds_unreported ON wallet_holds (locktime) WHERE NOT is_reported;

-- The holds that the seller was sent.
CREATE TABLE wallet_payments (
    trade TEXT PRIMARY KEY,
    payment BLOB NOT NULL,
    saved_at INTEGER NOT NULL
);
CREATE INDEX wallet_payments_by_age ON wallet_payments (saved_at);
