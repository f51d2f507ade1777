-- Writes key $1, unless it has an unexpired row with neither the old version $5 nor
-- the new version $2.
INSERT INTO {table} AS record (key, version, data, expires_at)
VALUES ($1::bytea, $2::bytea, $3::bytea, statement_timestamp() + $4::bigint * interval '1 millisecond')
ON CONFLICT (key) DO UPDATE SET version = excluded.version, data = excluded.data, expires_at = excluded.expires_at
WHERE record.version IN ($5::bytea, excluded.version) OR record.expires_at <= statement_timestamp()
