-- Examines one page of the expiry index. Its current period also has unexpired rows, but in
-- insertion order, so they rarely precede an expired row, and never once the period ends.
SELECT id FROM (
    SELECT id, {extended_expiry} AS expiry FROM {table}
    WHERE expires_at >> 26 <= ({now}) >> 26 AND expiry >> 26 <= ({now}) >> 26
    ORDER BY expires_at >> 26
    LIMIT ?
)
WHERE expiry <= {now}
