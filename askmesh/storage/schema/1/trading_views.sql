-- What lets the dashboard list jobs and sum money without reading a whole table.
CREATE INDEX purchases_roots ON purchases (part_of) WHERE part_of IS NULL;
CREATE INDEX purchases_failed ON purchases (part_of)
    WHERE part_of IS NULL AND status IN ('failed', 'unserved');
CREATE INDEX sales_failed ON sales (status) WHERE status = 'failed';

-- The ledger's settled trades, minute by minute, for 32 days.
CREATE TABLE turnover (
    minute INTEGER NOT NULL,
    side TEXT NOT NULL,
    msat INTEGER NOT NULL,
    trades INTEGER NOT NULL,
    PRIMARY KEY (minute, side)
) WITHOUT ROWID;

-- A trigger's END shares a line with its body, since a semicolon that ends a line ends a statement.
CREATE TRIGGER turnover_add AFTER INSERT ON ledger WHEN new.kind = 'settle' BEGIN
    INSERT INTO turnover VALUES (CAST(new.at / 60 AS INTEGER), new.side, new.msat, 1)
    ON CONFLICT DO UPDATE SET msat = msat + excluded.msat, trades = trades + 1; END;

CREATE TRIGGER turnover_trim AFTER INSERT ON turnover BEGIN
    DELETE FROM turnover WHERE minute < new.minute - 32 * 24 * 60; END;
