-- The expiry time of a row of the main table, including its extension.
coalesce((
    SELECT extended_expiry FROM idempotency_leases.`{name}`
    WHERE (record_id, record_version, record_expiry) = (id, version, expires_at)
), expires_at)
