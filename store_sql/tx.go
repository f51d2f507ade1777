package sqlstore

import (
	"context"
	"database/sql"
	"fmt"

	"github.com/idempotency/idempotency/internal/limit"
	"github.com/idempotency/idempotency/store"
)

// OneTransaction returns a view of the store for routes whose handlers write to the
// same database through [Tx]. Use it as the Store of their middleware.
//
// A handler's writes and its record then commit together, before any of the response is
// sent, or both roll back. A retry runs an abandoned request again, because that has
// committed nothing. Effects outside the transaction can be repeated, so pass
// idempotency.DownstreamKey to other services. Each step has a separate transaction.
//
// level is the isolation level on MySQL, where [sql.LevelDefault] selects the server's.
// On SQLite, transactions run one at a time, and new keys wait while one is open.
func (s *Store) OneTransaction(level sql.IsolationLevel) store.Transactor {
	return transactor{s, level}
}

// A transactor is the [store.Transactor] that OneTransaction returns. It must be comparable.
type transactor struct {
	*Store
	level sql.IsolationLevel
}

// TransactionSlots lets the middleware divide the transactions among scopes, and serve connected clients first.
func (t transactor) TransactionSlots() *limit.Limit { return t.txSlots }

func (t transactor) Begin(ctx context.Context, key *store.Key) (store.Tx, bool, error) {
	session, locked, err := t.dialect.beginSession(ctx, t.level, key)
	if err != nil {
		return nil, false, wrapError(err)
	}
	return &transaction{store: t.Store, session: session}, locked, nil
}

// Tx returns the transaction of the step or, outside a step, of the handler that ctx
// belongs to. The first call begins it, so work before that call holds no connection or
// lock. It fails outside a route that uses [Store.OneTransaction].
func Tx(ctx context.Context) (*Handle, error) {
	current, err := store.CurrentTx(ctx)
	if err != nil {
		return nil, err
	}
	tx, ok := current.(*transaction)
	if !ok {
		return nil, wrapError(fmt.Errorf("this request's transaction is a %T, from another store", current))
	}
	return &Handle{tx.session.getHandlerTx()}, nil
}

// A Handle runs a handler's statements in its transaction. It has the methods that sqlc
// and GORM require, and no Commit or Rollback: the middleware commits if the handler
// succeeds, and otherwise rolls back. After that, every call fails with [sql.ErrTxDone].
//
// No statement can commit the writes early. MySQL rejects COMMIT and the statements that
// commit implicitly, such as CREATE TABLE. SQLite rejects COMMIT and SAVEPOINT. If the
// database rolls back, as it does after a deadlock, no later statement commits either.
type Handle struct{ tx *sql.Tx }

// ExecContext is [sql.Tx.ExecContext].
func (h *Handle) ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error) {
	return h.tx.ExecContext(ctx, query, args...)
}

// QueryContext is [sql.Tx.QueryContext].
func (h *Handle) QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error) {
	return h.tx.QueryContext(ctx, query, args...)
}

// QueryRowContext is [sql.Tx.QueryRowContext].
func (h *Handle) QueryRowContext(ctx context.Context, query string, args ...any) *sql.Row {
	return h.tx.QueryRowContext(ctx, query, args...)
}

// PrepareContext is [sql.Tx.PrepareContext].
func (h *Handle) PrepareContext(ctx context.Context, query string) (*sql.Stmt, error) {
	return h.tx.PrepareContext(ctx, query)
}
