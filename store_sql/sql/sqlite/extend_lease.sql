-- Each row of the list is a key, its expected version and a TTL. The statement only reads
-- the main database, so it takes the write lock of the lease file alone.
REPLACE INTO idempotency_leases.`{name}` (record_id, record_version, record_expiry, extended_expiry)
SELECT id, version, expires_at, {now} + column3
FROM (VALUES [[(?, ?, ?)]]) CROSS JOIN {table} ON id = column1 AND version = column2
