package sqlstore

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
)

const journalModeRemedy = "remove journal_mode from the DSN or set it to WAL, as in _pragma=journal_mode(WAL)"

// initSQLiteFile checks db's settings, enables write-ahead logging and ensures that the
// table exists. It returns the path of the file.
func initSQLiteFile(ctx context.Context, db *sql.DB, schema *statement, cfg *Config) (path string, err error) {
	err = withSQLiteConn(ctx, db, func(c *sql.Conn) error {
		path, err = checkSQLiteSettings(ctx, c, cfg)
		if err != nil || cfg.Unmanaged {
			return err
		}
		err = checkJournalMode(ctx, c, "PRAGMA main.journal_mode = WAL", "open the file on a local disk with the default VFS")
		if err == nil {
			_, err = c.ExecContext(ctx, schema.render(1))
		}
		return err
	})
	if err != nil || cfg.Unmanaged {
		return path, err
	}
	// Only a new connection shows whether the DSN sets another journal_mode.
	for range db.Stats().Idle {
		if err := withSQLiteConn(ctx, db, func(c *sql.Conn) error { closeDriverConn(c); return nil }); err != nil {
			return "", err
		}
	}
	return path, withSQLiteConn(ctx, db, func(c *sql.Conn) error {
		return checkJournalMode(ctx, c, "PRAGMA main.journal_mode", journalModeRemedy)
	})
}

// withSQLiteConn calls use with a connection of db, until its result is not SQLITE_BUSY.
func withSQLiteConn(ctx context.Context, db *sql.DB, use func(*sql.Conn) error) error {
	connectCtx, cancel := context.WithTimeout(ctx, connectTimeout)
	defer cancel()
	var c *sql.Conn
	var lockErr error
	err := retryWhileLocked(connectCtx, func() (err error) {
		c, err = db.Conn(connectCtx)
		if isLockedError(err) {
			lockErr = err
		}
		return err
	})
	if err != nil && lockErr != nil { // no connection can leave WAL mode while another has the file open
		return fmt.Errorf("open a connection: %w: %s", lockErr, journalModeRemedy)
	}
	if err != nil {
		return err
	}
	defer c.Close()
	return retryWhileLocked(ctx, func() error { return use(c) })
}

func checkSQLiteSettings(ctx context.Context, c *sql.Conn, cfg *Config) (path string, err error) {
	var journalMode, lockingMode string
	var synchronous int
	var tableExists bool
	err = c.QueryRowContext(ctx, readSQLFile("sqlite/settings"), cfg.Table).Scan(&path, &journalMode, &lockingMode, &synchronous, &tableExists)
	switch {
	case err != nil:
		return "", err
	case path == "":
		return "", errors.New("the database is in memory or temporary, so its records would not survive a restart: open a file, or use memstore")
	case lockingMode != "normal":
		return "", errors.New("locking_mode is EXCLUSIVE, but the store needs several connections: remove that setting from the DSN")
	case journalMode == "off" || journalMode == "memory":
		return "", fmt.Errorf("%w: journal_mode is %s: %s", ErrNotDurable, journalMode, journalModeRemedy)
	case cfg.Unmanaged && !tableExists:
		return "", cfg.newMissingTableError()
	}
	// The store flushes its own commits, but any connection's checkpoint can move them out of the log.
	return path, cfg.checkDurability(synchronous > 0, "synchronous is OFF: set it to NORMAL or FULL in the DSN")
}

// checkJournalMode returns an error that names remedy, unless query returns "wal".
func checkJournalMode(ctx context.Context, c *sql.Conn, query, remedy string) error {
	var journalMode string
	if err := c.QueryRowContext(ctx, query).Scan(&journalMode); err != nil {
		return err
	}
	if journalMode != "wal" {
		return fmt.Errorf("journal_mode is %s, but the store needs WAL: %s", journalMode, remedy)
	}
	return nil
}
