package sqlstore

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/idempotency/idempotency/internal/batch"
)

const (
	// sqliteNow is in Unix microseconds, with a resolution of a millisecond.
	sqliteNow = "CAST(round(unixepoch('subsec') * 1000) AS INTEGER) * 1000"

	sqliteProbe = "SELECT 1"

	// sqliteConcurrency is low because writers wait for each other, so larger batches always gain.
	sqliteConcurrency = 2

	// lockPollInterval is the delay between attempts at a lock that another process holds.
	// The delay of SQLite's busy handler grows to 100 ms, so it would rarely find the lock free.
	lockPollInterval = time.Millisecond
)

// sqliteDialect is the dialect of SQLite.
type sqliteDialect struct {
	leasePath      string
	allowsDataLoss bool
	statements     *statements
	writeLock      *writeLock
	pool           *connPool
	extensions     *batch.Queue // writes to the lease file
	txPool         *connPool    // the connection of handlers' transactions

	leaseSchema, extendLease, deleteExtensions, guard *statement
}

func openSQLite(ctx context.Context, db *sql.DB, cfg *Config) (*executor, error) {
	replacements := []string{"{table}", "main." + quoteIdentifier(cfg.Table), "{name}", cfg.Table, "{now}", sqliteNow}
	placeholders := strings.NewReplacer(replacements...)
	statements := loadStatements("sqlite", placeholders.Replace(readSQLFile("sqlite/extended_expiry")), replacements...)

	for _, s := range []*statement{statements.read, statements.readConflicts, statements.touch} {
		s.maxPreparedRows = maxPreparedBatchRows // unlike MySQL, SQLite does not limit prepared statements
	}

	path, err := initSQLiteFile(ctx, db, statements.schema, cfg)
	if err != nil {
		return nil, err
	}
	d := &sqliteDialect{
		leasePath:        path + "-leases",
		statements:       statements,
		writeLock:        newWriteLock(),
		allowsDataLoss:   cfg.DangerouslyAllowDataLoss,
		leaseSchema:      loadStatement("sqlite/lease_schema", placeholders),
		extendLease:      loadStatement("sqlite/extend_lease", placeholders),
		deleteExtensions: loadStatement("sqlite/delete_extensions", placeholders),
		guard:            loadStatement("sqlite/guard", placeholders),
	}
	d.pool, err = openConnPool(ctx, db, computePoolSize(db), d.initConn, sqliteProbe)
	if err != nil {
		return nil, err
	}
	d.txPool, err = openConnPool(ctx, db, 1, d.applyPragmas, sqliteProbe)
	if err != nil {
		d.pool.close()
		return nil, err
	}
	d.extensions = batch.New(d.pool.lifetimeCtx, d.writeExtensions, batch.Options{MaxConcurrency: sqliteConcurrency})
	return &executor{dialect: d, statements: statements, pool: d.pool}, nil
}

// applyPragmas disables the busy handler, and makes c flush each commit, which several
// drivers do not by default.
func (d *sqliteDialect) applyPragmas(ctx context.Context, c *conn) error {
	err := execWhenUnlocked(ctx, c, "PRAGMA busy_timeout = 0")
	if err != nil || d.allowsDataLoss {
		return err
	}
	return execWhenUnlocked(ctx, c, "PRAGMA main.synchronous = FULL")
}

func (d *sqliteDialect) initConn(ctx context.Context, c *conn) error {
	if err := d.applyPragmas(ctx, c); err != nil {
		return err
	}
	return d.attachLeaseFile(ctx, c)
}

func (d *sqliteDialect) classifyError(err error) errorKind {
	switch {
	case isLockedError(err):
		return errorLocked
	case strings.Contains(err.Error(), "NOT NULL constraint failed"), strings.Contains(err.Error(), "UNIQUE constraint failed"):
		return errorConflict
	}
	return errorOther
}

func (d *sqliteDialect) close() { d.txPool.close() }

// errLocked has the message of SQLITE_BUSY.
var errLocked = errors.New("database is locked")

func isLockedError(err error) bool {
	return err != nil && strings.Contains(err.Error(), errLocked.Error())
}

func execWhenUnlocked(ctx context.Context, c *conn, query string, args ...any) error {
	return retryWhileLocked(ctx, func() error {
		_, err := c.ExecContext(ctx, query, args...)
		return err
	})
}

// retryWhileLocked calls attempt until its result is not SQLITE_BUSY, or ctx ends.
func retryWhileLocked(ctx context.Context, attempt func() error) error {
	for {
		err := attempt()
		if !isLockedError(err) {
			return err
		}
		select {
		case <-time.After(lockPollInterval):
		case <-ctx.Done():
			return fmt.Errorf("%w: %w", err, ctx.Err())
		}
	}
}
