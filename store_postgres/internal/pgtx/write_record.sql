-- Writes a record inside a handler's transaction. If a conflicting record exists, it
-- divides by zero, which aborts the batch before COMMIT. An UPDATE would take
-- predicate locks on adjacent keys, and SERIALIZABLE would then fail unrelated
-- requests. A canceled wait for a synchronous standby is reported only by a warning.
-- The commit must be flushed, even if the database's default is otherwise.
INSERT INTO {table} AS record (key, version, data, expires_at)
SELECT $1::bytea, $3::bytea, $4::bytea, statement_timestamp() + $5::bigint * interval '1 millisecond'
WHERE set_config('client_min_messages', 'warning', true) IS NOT NULL
  AND CASE current_setting('synchronous_commit') WHEN 'off' THEN set_config('synchronous_commit', 'on', true) = 'on' ELSE true END
ON CONFLICT (key) DO UPDATE SET version = excluded.version, data = excluded.data, expires_at = excluded.expires_at
WHERE 1 / (record.version IN ($2, excluded.version) OR record.expires_at <= statement_timestamp())::integer = 1
