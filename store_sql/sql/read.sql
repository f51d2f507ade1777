-- Returns the rows of the given keys, with their remaining TTL in microseconds. Data
-- longer than the first argument is omitted.
SELECT id, version, CASE WHEN length(data) <= ? THEN data END, length(data), {extended_expiry} - {now}
FROM {table}
WHERE id IN ([[?]])
