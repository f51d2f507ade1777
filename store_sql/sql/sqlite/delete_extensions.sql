DELETE FROM idempotency_leases.`{name}`
WHERE NOT EXISTS (SELECT 1 FROM {table} WHERE id = record_id AND expires_at = record_expiry)
