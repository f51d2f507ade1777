package pgtx

import (
	"cmp"
	"context"
	"fmt"
	"sync/atomic"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

// A handle is the handler's view of a session, or of a savepoint in it. It implements [pgx.Tx].
type handle struct {
	session *session

	parent    *handle // nil for the transaction
	savepoint string
	ended     atomic.Bool
}

// savepointCount makes savepoint names unique.
var savepointCount atomic.Uint64

// isClosed reports whether h or an enclosing savepoint has been released or rolled back.
func (h *handle) isClosed() bool { return h != nil && (h.ended.Load() || h.parent.isClosed()) }

func (h *handle) lockForStatement(ctx context.Context, sql string, args ...any) error {
	if h.isClosed() {
		return pgx.ErrTxClosed
	}
	return h.session.lockForStatement(ctx, sql, args...)
}

func (h *handle) Begin(ctx context.Context) (pgx.Tx, error) {
	name := fmt.Sprint("idempotency_", savepointCount.Add(1))
	if _, err := h.Exec(ctx, "SAVEPOINT "+name); err != nil {
		return nil, err
	}
	return &handle{session: h.session, parent: h, savepoint: name}, nil
}

func (h *handle) Commit(ctx context.Context) error {
	if h.parent == nil {
		return h.session.requestCommit()
	}
	return h.endSavepoint(ctx, "RELEASE SAVEPOINT ")
}

func (h *handle) Rollback(ctx context.Context) error {
	if h.parent == nil {
		return h.session.requestRollback(ctx)
	}
	return h.endSavepoint(ctx, "ROLLBACK TO SAVEPOINT ")
}

func (h *handle) endSavepoint(ctx context.Context, command string) error {
	defer h.ended.Store(true)
	_, err := h.Exec(ctx, command+h.savepoint)
	return err
}

func (h *handle) Exec(ctx context.Context, sql string, args ...any) (pgconn.CommandTag, error) {
	// Without args, sql may contain several statements, which a batch does not allow.
	if len(args) > 0 {
		if results := h.session.beginWithStatement(ctx, sql, args); results != nil {
			tag, err := results.Exec()
			return tag, cmp.Or(err, results.Close())
		}
	}
	if err := h.lockForStatement(ctx, sql, args...); err != nil {
		return pgconn.CommandTag{}, err
	}
	defer h.session.unlockConn()
	return h.session.conn.Exec(ctx, sql, args...)
}

func (h *handle) Prepare(ctx context.Context, name, sql string) (*pgconn.StatementDescription, error) {
	if err := h.lockForStatement(ctx, sql); err != nil {
		return nil, err
	}
	defer h.session.unlockConn()
	return h.session.conn.Prepare(ctx, name, sql)
}

func (h *handle) CopyFrom(ctx context.Context, table pgx.Identifier, columns []string, source pgx.CopyFromSource) (int64, error) {
	if err := h.lockForStatement(ctx, ""); err != nil {
		return 0, err
	}
	defer h.session.unlockConn()
	return h.session.conn.CopyFrom(ctx, table, columns, source)
}

func (h *handle) Query(ctx context.Context, sql string, args ...any) (pgx.Rows, error) {
	if results := h.session.beginWithStatement(ctx, sql, args); results != nil {
		return results.queryLastResult()
	}
	if err := h.lockForStatement(ctx, sql, args...); err != nil {
		return newFailedResults(err).Query()
	}
	defer h.session.unlockConn()
	pgxRows, err := h.session.conn.Query(ctx, sql, args...)
	return &rows{Rows: pgxRows, session: h.session}, err
}

func (h *handle) QueryRow(ctx context.Context, sql string, args ...any) pgx.Row {
	if results := h.session.beginWithStatement(ctx, sql, args); results != nil {
		return lastRow{results.QueryRow(), results}
	}
	if err := h.lockForStatement(ctx, sql, args...); err != nil {
		return newFailedResults(err).QueryRow()
	}
	defer h.session.unlockConn()
	return row{h.session.conn.QueryRow(ctx, sql, args...), h.session}
}

func (h *handle) SendBatch(ctx context.Context, b *pgx.Batch) pgx.BatchResults {
	for _, query := range b.QueuedQueries {
		if err := h.session.checkStatement(ctx, query.SQL); err != nil {
			return pgx.FailedBatchResults(b, err)
		}
	}
	if err := h.lockForStatement(ctx, ""); err != nil {
		return pgx.FailedBatchResults(b, err)
	}
	defer h.session.unlockConn()
	// Unlike conn, pgxTx rejects a batch that begins a transaction.
	return &batchResults{h.session.pgxTx.SendBatch(ctx, b), h.session}
}

func (h *handle) LargeObjects() pgx.LargeObjects { return h.session.exposePgxTx().LargeObjects() }

func (h *handle) Conn() *pgx.Conn { return h.session.exposePgxTx().Conn() }
