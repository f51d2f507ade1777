-- Deleting by key locks rows in the same order as write.sql, so the two cannot deadlock.
-- Adding 0 prevents the planner from choosing the expiry index.
DELETE FROM {table} WHERE id IN ([[?]]) AND {extended_expiry} + 0 <= {now}
