package sqlstore

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/idempotency/idempotency/store"
)

const (
	// mysqlNow is in Unix microseconds, whatever the session's time zone.
	mysqlNow = "TIMESTAMPDIFF(MICROSECOND, TIMESTAMP '1970-01-01 00:00:00', UTC_TIMESTAMP(6))"
	// minPacketBytes holds a record with the default MaxResponseBytes.
	minPacketBytes = 16 << 20
)

// mysqlDialect is the dialect of MySQL and MariaDB.
type mysqlDialect struct {
	db          *sql.DB
	quotedTable string // includes the database, because a handler may select another
	statements  *statements
	settings    map[string]string
}

func openMySQL(ctx context.Context, db *sql.DB, cfg *Config) (*executor, error) {
	var database sql.Null[string]
	if err := db.QueryRowContext(ctx, "SELECT DATABASE()").Scan(&database); err != nil {
		return nil, err
	}
	if !database.Valid {
		return nil, errors.New("db has no current database: name one in its DSN, as in user@tcp(host)/database")
	}
	d := &mysqlDialect{db: db, quotedTable: quoteIdentifier(database.V) + "." + quoteIdentifier(cfg.Table)}
	d.statements = loadStatements("mysql", "expires_at", "{table}", d.quotedTable, "{now}", mysqlNow)
	if err := d.readSettings(ctx); err != nil {
		return nil, err
	}
	if err := d.checkSettings(cfg); err != nil {
		return nil, err
	}
	if err := d.ensureTable(ctx, d.statements.schema, cfg); err != nil {
		return nil, err
	}
	// Unlike a ping, the probe fails on a primary that a failover has made read-only.
	pool, err := openConnPool(ctx, db, computePoolSize(db), d.initConn, "DELETE FROM "+d.quotedTable+" WHERE FALSE")
	if err != nil {
		return nil, err
	}
	return &executor{dialect: d, statements: d.statements, pool: pool, isRemote: true}, nil
}

func (d *mysqlDialect) readSettings(ctx context.Context) error {
	rows, err := d.db.QueryContext(ctx, readSQLFile("mysql/settings"))
	if err != nil {
		return err
	}
	defer rows.Close()
	d.settings = map[string]string{}
	for rows.Next() {
		var name, value string
		if err := rows.Scan(&name, &value); err != nil {
			return err
		}
		d.settings[name] = value
	}
	return rows.Err()
}

func (d *mysqlDialect) checkSettings(cfg *Config) error {
	flushMode := d.settings["innodb_flush_log_at_trx_commit"]
	var packetErr, formatErr error
	if packetBytes, _ := strconv.Atoi(d.settings["max_allowed_packet"]); packetBytes < minPacketBytes && !cfg.Unmanaged {
		packetErr = fmt.Errorf("max_allowed_packet is %d, so a large response could not be stored: set it to at least 16M", packetBytes)
	}
	if d.settings["log_bin"] == "ON" && d.settings["binlog_format"] == "STATEMENT" {
		formatErr = errors.New("binlog_format is STATEMENT, which rejects writes at READ COMMITTED: set it to ROW or MIXED")
	}
	return errors.Join(
		cfg.checkDurability(flushMode != "0" && flushMode != "2", "set innodb_flush_log_at_trx_commit=1 on the server"),
		// Crash recovery rolls back the transactions that the binary log lacks.
		cfg.checkDurability(d.settings["log_bin"] != "ON" || d.settings["sync_binlog"] == "1", "set sync_binlog=1 on the server"),
		packetErr,
		formatErr,
	)
}

// ensureTable creates the table only if it is missing, because CREATE TABLE IF NOT EXISTS
// needs the CREATE privilege even if it exists.
func (d *mysqlDialect) ensureTable(ctx context.Context, schema *statement, cfg *Config) error {
	const engineSQL = "SELECT engine FROM information_schema.tables WHERE table_schema = DATABASE() AND table_name = ?"
	var engine sql.Null[string]
	err := d.db.QueryRowContext(ctx, engineSQL, cfg.Table).Scan(&engine)
	switch {
	case errors.Is(err, sql.ErrNoRows) && cfg.Unmanaged:
		return cfg.newMissingTableError()
	case errors.Is(err, sql.ErrNoRows):
		if _, err := d.db.ExecContext(ctx, schema.render(1)); err != nil {
			return fmt.Errorf("%w; create the table with this statement:\n%s", err, schema.render(1))
		}
		return nil
	case err == nil && engine.V != "InnoDB": // write.sql relies on the rollback of a failed statement
		return fmt.Errorf("table %s has the engine %q: run ALTER TABLE %s ENGINE = InnoDB", cfg.Table, engine.V, d.quotedTable)
	}
	return err
}

func (d *mysqlDialect) initConn(ctx context.Context, c *conn) error {
	if _, err := c.ExecContext(ctx, readSQLFile("mysql/session")); err != nil {
		return err
	}
	_, err := c.ExecContext(ctx, "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED") // takes no gap locks
	return err
}

func (d *mysqlDialect) runWrite(_ context.Context, write func() error) error { return write() }

func (d *mysqlDialect) classifyError(err error) errorKind {
	_, message, _ := strings.Cut(err.Error(), "Error ")
	switch message[:min(len(message), 4)] {
	case "1062", "1690": // ER_DUP_ENTRY, ER_DATA_OUT_OF_RANGE
		return errorConflict
	case "1020", "1205", "1213": // ER_CHECKREAD, ER_LOCK_WAIT_TIMEOUT, ER_LOCK_DEADLOCK
		return errorLocked
	}
	return errorOther
}

func (d *mysqlDialect) swapRecord(ctx context.Context, queue store.Store, w store.Write) (store.Record, bool, error) {
	return queue.Swap(ctx, w)
}

func (d *mysqlDialect) finishSweep(context.Context) error { return nil }

func (d *mysqlDialect) close() {}

// usesSnapshotIsolation reports whether a transaction at level fails if it writes a row
// that has changed since its snapshot, as it does by default from MariaDB 11.6.2.
func (d *mysqlDialect) usesSnapshotIsolation(level sql.IsolationLevel) bool {
	levelName := strings.ToUpper(level.String())
	if level == sql.LevelDefault {
		levelName = cmp.Or(d.settings["transaction_isolation"], d.settings["tx_isolation"])
	}
	return d.settings["innodb_snapshot_isolation"] == "ON" && !strings.HasPrefix(levelName, "READ")
}
