package pgtx

import (
	"context"
	"errors"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/idempotency/idempotency/store"
)

// beginStatements begin a transaction.
type beginStatements struct {
	beginSQL    string
	livenessSQL string // its $1 is watchdog.lockID
}

// beginOnce sends beginStatements and the guard, unless the transaction has begun. The caller has
// exclusive use of the connection.
func (s *session) beginOnce(ctx context.Context) error {
	if s.beginSent.Load() {
		return nil
	}
	defer s.beginSent.Store(true)
	s.watchdog.start()
	livenessSQL := strings.Replace(s.beginStatements.livenessSQL, "$1", strconv.FormatInt(s.watchdog.lockID, 10), 1)
	tx, err := s.conn.BeginTx(ctx, pgx.TxOptions{BeginQuery: s.beginStatements.beginSQL + "\n;" + livenessSQL + ";" + guardSQL})
	if err != nil {
		return err
	}
	s.pgxTx = tx
	s.hasGuard.Store(true)
	return nil
}

// ensureOpen is like beginOnce, but fails if the transaction has ended, because
// the next statement would run in autocommit mode.
func (s *session) ensureOpen(ctx context.Context) error {
	if s.beginSent.Load() && s.conn.isIdle() {
		return pgx.ErrTxClosed
	}
	return s.beginOnce(ctx)
}

// beginAndLockRecord begins the transaction and runs lockRecordSQL, which locks
// key's record if the isolation level requires it.
func (s *session) beginAndLockRecord(ctx context.Context, lockRecordSQL string, key *store.Key) (locked bool, err error) {
	for {
		if err := s.beginOnce(ctx); err != nil {
			return false, err
		}
		tag, err := s.pgxTx.Exec(ctx, lockRecordSQL, key[:])
		if err == nil {
			return tag.RowsAffected() > 0, nil
		}
		_ = s.pgxTx.Rollback(ctx)
		if pgErr, ok := errors.AsType[*pgconn.PgError](err); !ok || pgErr.Code != codeSerializationFailure {
			return false, err
		}
		// A renewal or a step updated the record between the snapshot and the lock.
		s.beginSent.Store(false)
	}
}

// beginWithStatement sends beginStatements and the handler's first statement in one
// batch, and returns it with only the result of sql unread. It returns nil, having
// sent nothing, if sql must be sent separately.
func (s *session) beginWithStatement(ctx context.Context, sql string, args []any) *batchResults {
	if s.beginSent.Load() || sql == "" || hasQueryOption(args) || endsTransaction(sql) {
		return nil
	}
	if err := s.lockForHandler(ctx); err != nil {
		return nil
	}
	defer s.unlockConn()
	if s.beginSent.Load() {
		return nil
	}
	defer s.beginSent.Store(true)

	s.watchdog.start()
	b := &pgx.Batch{QueuedQueries: make([]*pgx.QueuedQuery, 0, 4)}
	b.BeginTx(pgx.TxOptions{BeginQuery: s.beginStatements.beginSQL})
	b.Queue(s.beginStatements.livenessSQL, s.watchdog.lockID)
	if needsGuard(sql, args) {
		b.Queue(guardSQL)
		s.hasGuard.Store(true)
	}
	beginCount := b.Len()
	b.Queue(sql, args...)
	results := s.conn.SendBatch(ctx, b)
	var err error
	for range beginCount {
		_, err = results.Exec() // after an error, every later result returns it too
	}
	// After a failed BEGIN, exposePgxTx must not return a connection in autocommit mode.
	if err == nil {
		s.pgxTx = results.Tx()
	}
	return &batchResults{results, s}
}

// hasQueryOption reports whether args contains an option that pgx.Batch does not support.
func hasQueryOption(args []any) bool {
	for _, arg := range args {
		switch arg.(type) {
		case pgx.QueryExecMode, pgx.QueryResultFormats, pgx.QueryResultFormatsByOID:
			return true
		}
	}
	return false
}
