package sqlstore

import (
	"context"
	"crypto/rand"
	"database/sql"
	"errors"
	"math"
	"strings"

	"github.com/idempotency/idempotency/store"
)

// A mysqlSession is an XA transaction that commits in one phase. Inside one, the server
// rejects COMMIT, ROLLBACK and every statement that would commit implicitly, so a
// handler's writes cannot commit without the record.
type mysqlSession struct {
	dialect *mysqlDialect
	// conn must not be used until handlerTx has ended: after driver.ErrBadConn, its
	// methods would wait for handlerTx forever.
	conn *sql.Conn
	// handlerTx only controls the handler's access to conn. Its Rollback closes the
	// handler's rows and statements, and the server then rejects its ROLLBACK.
	handlerTx *sql.Tx
	quotedXID string
}

// getMaxTransactions excludes the store's connections, so that it can replace those that fail.
func (d *mysqlDialect) getMaxTransactions() int {
	return max(d.db.Stats().MaxOpenConnections-computePoolSize(d.db), 0)
}

func (d *mysqlDialect) beginSession(ctx context.Context, level sql.IsolationLevel, key *store.Key) (session, bool, error) {
	// Under snapshot isolation, a lease renewal would make the transaction fail.
	locksRecord := key != nil && d.usesSnapshotIsolation(level)
	for {
		conn, err := d.db.Conn(ctx)
		if err != nil {
			return nil, false, err
		}
		s := &mysqlSession{dialect: d, conn: conn, quotedXID: "'" + rand.Text() + "'"}
		err = s.startTransaction(ctx, level)
		if err == nil && locksRecord {
			_, err = s.handlerTx.ExecContext(ctx, "SELECT 1 FROM "+d.quotedTable+" WHERE id = ? FOR UPDATE", key[:])
		}
		if err == nil {
			return s, locksRecord, nil
		}
		s.release(ctx, false)
		if d.classifyError(err) != errorLocked {
			return nil, false, err
		}
	}
}

func (s *mysqlSession) startTransaction(ctx context.Context, level sql.IsolationLevel) (err error) {
	s.handlerTx, err = beginDetachedTx(ctx, s.conn)
	if err != nil {
		return err
	}
	queries := []string{"ROLLBACK AND NO CHAIN"} // XA START fails inside the transaction that the driver has started
	if level != sql.LevelDefault {
		queries = append(queries, "SET TRANSACTION ISOLATION LEVEL "+strings.ToUpper(level.String()))
	}
	for _, query := range append(queries, "XA START "+s.quotedXID) {
		if _, err := s.handlerTx.ExecContext(ctx, query); err != nil {
			return err
		}
	}
	return nil
}

// endTransaction sends XA END, and then the statement that commits or rolls back.
func (s *mysqlSession) endTransaction(ctx context.Context, query string) error {
	if err := s.execContext(ctx, "XA END "+s.quotedXID); err != nil {
		return markNotApplied(err)
	}
	return s.execContext(ctx, query)
}

func (s *mysqlSession) getHandlerTx() *sql.Tx { return s.handlerTx }

func (s *mysqlSession) prepareCommit(context.Context) error {
	if s.handlerTx != nil && s.handlerTx.Rollback() == nil {
		return errEndedEarly
	}
	return nil
}

func (s *mysqlSession) execContext(ctx context.Context, query string, args ...any) error {
	_, err := s.conn.ExecContext(ctx, query, args...)
	return err
}

// readLatest uses the session's connection, because the store's others may be waiting for its row lock.
func (s *mysqlSession) readLatest(ctx context.Context, key store.Key) ([]store.Entry, error) {
	rows, err := s.conn.QueryContext(ctx, s.dialect.statements.read.render(1, math.MaxInt32, key[:])+" FOR UPDATE")
	if err != nil {
		return nil, err
	}
	return collectEntries(rows)
}

func (s *mysqlSession) commit(ctx context.Context) error {
	return s.endTransaction(ctx, "XA COMMIT "+s.quotedXID+" ONE PHASE")
}

func (s *mysqlSession) release(ctx context.Context, committed bool) {
	if !committed && errors.Join(s.prepareCommit(ctx), s.endTransaction(ctx, "XA ROLLBACK "+s.quotedXID)) != nil {
		closeDriverConn(s.conn) // the server rolls back when the connection closes
	}
	_ = s.conn.Close()
}
