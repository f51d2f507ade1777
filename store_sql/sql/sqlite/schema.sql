CREATE TABLE IF NOT EXISTS {table} (
    id          BLOB    NOT NULL PRIMARY KEY,
    version     BLOB    NOT NULL,
    old_version BLOB    NOT NULL, -- passes each row's expected version to write.sql
    expires_at  INTEGER NOT NULL, -- Unix microseconds
    data        BLOB    NOT NULL
);

-- The index has periods of 67 seconds, so that a completion rarely changes its entry,
-- and commits one page fewer.
CREATE INDEX IF NOT EXISTS main.`{name}_expiry` ON `{name}` (expires_at >> 26)
