package sqlstore

import (
	"context"
	"database/sql"
	"fmt"
	"time"

	"github.com/idempotency/idempotency/store"
)

// A conn is a reserved connection and its prepared statements.
type conn struct {
	*sql.Conn
	prepared map[preparedKey]*sql.Stmt
}

type preparedKey struct {
	statement *statement
	rowCount  int
}

func (c *conn) prepareStatement(ctx context.Context, s *statement, rowCount int) (*sql.Stmt, error) {
	key := preparedKey{s, rowCount}
	if stmt, ok := c.prepared[key]; ok {
		return stmt, nil
	}
	stmt, err := c.PrepareContext(ctx, s.render(rowCount))
	if err == nil {
		c.prepared[key] = stmt
	}
	return stmt, err
}

func (c *conn) closeStatements() {
	for _, stmt := range c.prepared {
		_ = stmt.Close()
	}
	clear(c.prepared)
}

func (c *conn) execStatement(ctx context.Context, s *statement, rowCount int, args ...any) (sql.Result, error) {
	if rowCount > s.maxPreparedRows {
		return c.ExecContext(ctx, s.render(rowCount, args...))
	}
	stmt, err := c.prepareStatement(ctx, s, rowCount)
	if err != nil {
		return nil, err
	}
	return stmt.ExecContext(ctx, args...)
}

func (c *conn) queryStatement(ctx context.Context, s *statement, rowCount int, args ...any) (*sql.Rows, error) {
	if rowCount > s.maxPreparedRows {
		return c.QueryContext(ctx, s.render(rowCount, args...))
	}
	stmt, err := c.prepareStatement(ctx, s, rowCount)
	if err != nil {
		return nil, err
	}
	return stmt.QueryContext(ctx, args...)
}

// queryEntries returns the rows of read.sql or scan.sql.
func (c *conn) queryEntries(ctx context.Context, s *statement, rowCount int, args ...any) ([]store.Entry, error) {
	rows, err := c.queryStatement(ctx, s, rowCount, args...)
	if err != nil {
		return nil, err
	}
	return collectEntries(rows)
}

// collectEntries reads and closes rows. An expired row has no positive TTL.
func collectEntries(rows *sql.Rows) ([]store.Entry, error) {
	defer rows.Close()
	var entries []store.Entry
	var entry store.Entry
	var key, version sql.RawBytes
	var ttlMicroseconds int64
	for rows.Next() {
		entry.Data = nil // otherwise a driver may reuse the previous row's buffer
		if err := rows.Scan(&key, &version, &entry.Data, &entry.Size, &ttlMicroseconds); err != nil {
			return nil, err
		}
		if len(key) != len(entry.Key) || len(version) != len(entry.Version) {
			return nil, fmt.Errorf("a row is not a record: its id has %d bytes and its version %d, expected %d and %d",
				len(key), len(version), len(entry.Key), len(entry.Version))
		}
		entry.Key = store.Key(key)
		entry.Version = store.Version(version)
		entry.TTL = time.Duration(ttlMicroseconds) * time.Microsecond
		entries = append(entries, entry)
	}
	return entries, rows.Err()
}

// appendWriteArgs appends the arguments of insert.sql, or of one row of write.sql.
func appendWriteArgs(args []any, w *store.Write) []any {
	return append(args, w.Key[:], w.New.Version[:], w.Old[:], w.New.TTL.Microseconds(), w.New.Data)
}
