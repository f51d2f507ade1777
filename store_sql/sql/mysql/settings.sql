-- SHOW omits the variables that a server lacks, whereas SELECT would fail.
SHOW VARIABLES WHERE Variable_name IN (
    'innodb_flush_log_at_trx_commit', 'log_bin', 'sync_binlog', 'binlog_format', 'max_allowed_packet',
    'innodb_snapshot_isolation', 'tx_isolation', 'transaction_isolation'
)
