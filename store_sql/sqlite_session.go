package sqlstore

import (
	"context"
	"database/sql"
	"math"
	"strings"

	"github.com/idempotency/idempotency/store"
)

// A sqliteSession is a transaction in which guard.sql stays in progress. While a write
// statement is in progress, SQLite rejects COMMIT, and does not autocommit the statements
// that follow a rollback. So a handler's writes cannot commit without the record.
type sqliteSession struct {
	dialect   *sqliteDialect
	conn      *conn
	tx        *sql.Tx
	guardRows *sql.Rows
}

func (d *sqliteDialect) getMaxTransactions() int { return 1 }

// beginSession ignores level, because SQLite's transactions are serializable. The write
// lock covers every record.
func (d *sqliteDialect) beginSession(ctx context.Context, _ sql.IsolationLevel, key *store.Key) (session, bool, error) {
	c, err := d.txPool.acquireConn(ctx) // before the write lock, so that waiting for it blocks no swap
	if err != nil {
		return nil, false, err
	}
	if err := d.writeLock.acquireForTx(ctx); err != nil {
		d.txPool.releaseConn(c)
		return nil, false, err
	}
	s := &sqliteSession{dialect: d, conn: c}
	if err := retryWhileLocked(ctx, func() error { return s.startTransaction(ctx) }); err != nil {
		s.releaseConn(isLockedError(err))
		return nil, false, err
	}
	return s, key != nil, nil
}

func (s *sqliteSession) startTransaction(ctx context.Context) (err error) {
	s.tx, err = beginDetachedTx(ctx, s.conn.Conn)
	if err != nil {
		return err
	}
	err = s.execContext(ctx, "SAVEPOINT idempotency_guard")
	if err == nil {
		s.guardRows, err = s.tx.QueryContext(context.WithoutCancel(ctx), s.dialect.guard.render(1))
	}
	if err == nil && !s.guardRows.Next() {
		err = s.guardRows.Err()
	}
	if err != nil {
		_ = s.tx.Rollback()
	}
	return err
}

func (s *sqliteSession) getHandlerTx() *sql.Tx { return s.tx }

// prepareCommit sends BEGIN, which succeeds only if SQLite has rolled the transaction
// back. The new transaction then includes the handler's later writes, so that ending the
// guard does not commit them.
func (s *sqliteSession) prepareCommit(ctx context.Context) error {
	switch err := s.execContext(context.WithoutCancel(ctx), "BEGIN"); {
	case err == nil:
		return errEndedEarly
	case strings.Contains(err.Error(), "within a transaction"):
		return nil
	default:
		return err
	}
}

func (s *sqliteSession) execContext(ctx context.Context, query string, args ...any) error {
	_, err := s.tx.ExecContext(ctx, query, args...)
	return err
}

// readLatest uses another connection, because the session's does not attach the lease file:
// a driver's BEGIN IMMEDIATE would lock that too.
func (s *sqliteSession) readLatest(ctx context.Context, key store.Key) (entries []store.Entry, err error) {
	err = s.dialect.pool.withConn(ctx, func(c *conn) error {
		entries, err = c.queryEntries(ctx, s.dialect.statements.read, 1, math.MaxInt32, key[:])
		return err
	})
	return entries, err
}

// endGuard runs the guard statement to its end. If the connection has been interrupted,
// that rolls back, whereas closing the statement could commit.
func (s *sqliteSession) endGuard() error {
	s.guardRows.Next()
	return s.guardRows.Err()
}

func (s *sqliteSession) commit(ctx context.Context) error {
	err := s.endGuard()
	if err == nil { // this fails if the handler has rolled back and begun another transaction
		err = s.execContext(ctx, "RELEASE idempotency_guard")
	}
	if err != nil {
		return markNotApplied(err)
	}
	return s.tx.Commit()
}

func (s *sqliteSession) release(ctx context.Context, committed bool) {
	if committed {
		s.releaseConn(true)
		return
	}
	_ = s.prepareCommit(ctx)
	guardErr := s.endGuard()
	rollbackErr := s.tx.Rollback()
	s.releaseConn(guardErr == nil && rollbackErr == nil)
}

func (s *sqliteSession) releaseConn(isReusable bool) {
	s.dialect.writeLock.releaseForTx()
	if isReusable {
		s.dialect.txPool.releaseConn(s.conn)
	} else {
		s.dialect.txPool.discardConn(s.conn)
	}
}
