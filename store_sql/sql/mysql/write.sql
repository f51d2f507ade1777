-- Writes every row, or none if any conflicts with an unexpired record. A conflict
-- overflows a BIGINT, which is an error in every sql_mode. Assignments apply from left
-- to right, so the condition sees the existing row.
INSERT INTO {table} (id, version, old_version, expires_at, data)
VALUES [[(?, ?, ?, {now} + ?, ?)]]
ON DUPLICATE KEY UPDATE
    expires_at = IF(version IN (VALUES(old_version), VALUES(version)) OR {extended_expiry} <= {now},
                    VALUES(expires_at), expires_at + 9223372036854775807),
    version = VALUES(version),
    data = VALUES(data)
