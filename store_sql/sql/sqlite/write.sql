-- Writes every row, or none if any conflicts with an unexpired record. A conflict
-- violates the NOT NULL constraint of version.
INSERT INTO {table} AS record (id, version, old_version, expires_at, data)
VALUES [[(?, ?, ?, {now} + ?, ?)]]
ON CONFLICT (id) DO UPDATE SET
    version = CASE WHEN version IN (excluded.old_version, excluded.version) OR {extended_expiry} <= {now}
                   THEN excluded.version END,
    expires_at = excluded.expires_at,
    data = excluded.data
