-- Inserts key $1. If the key has a row, it locks and writes nothing.
INSERT INTO {table} (key, version, data, expires_at)
VALUES ($1::bytea, $2::bytea, $3::bytea, statement_timestamp() + $4::bigint * interval '1 millisecond')
ON CONFLICT (key) DO NOTHING
