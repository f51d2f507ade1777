-- Creates one row, and fails if its key has any, even an expired one. It is faster than write.sql.
INSERT INTO {table} (id, version, old_version, expires_at, data) VALUES (?, ?, ?, {now} + ?, ?)
