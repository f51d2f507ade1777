-- Restarts the TTL of the unexpired rows that have the given versions. The first list
-- makes both databases use the primary key.
UPDATE {table} SET expires_at = {now} + ?
WHERE id IN ([[?]]) AND (id, version) IN ([[(?, ?)]]) AND {extended_expiry} > {now}
