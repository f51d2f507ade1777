-- A row extends the record that has its id, version and expires_at, so any later write
-- of that record cancels it.
CREATE TABLE IF NOT EXISTS idempotency_leases.`{name}` (
    record_id       BLOB    NOT NULL PRIMARY KEY,
    record_version  BLOB    NOT NULL,
    record_expiry   INTEGER NOT NULL,
    extended_expiry INTEGER NOT NULL
) WITHOUT ROWID
