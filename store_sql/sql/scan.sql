-- Returns a page of rows in the format of read.sql, each with a prefix of its data.
-- Expired rows count toward the limit, so that a backlog cannot make one page slow.
SELECT id, version, substr(data, 1, ?), length(data), {extended_expiry} - {now}
FROM {table}
WHERE id > ?
ORDER BY id
LIMIT ?
