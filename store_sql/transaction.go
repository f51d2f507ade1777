package sqlstore

import (
	"bytes"
	"context"
	"database/sql"
	"errors"
	"sync"

	"github.com/idempotency/idempotency/store"
)

var errEndedEarly = errors.New("the transaction was rolled back before the handler returned")

// A session is a handler's transaction in one dialect.
type session interface {
	getHandlerTx() *sql.Tx
	// prepareCommit is called when the handler has returned. After an error, nothing may commit.
	prepareCommit(ctx context.Context) error
	execContext(ctx context.Context, query string, args ...any) error
	// readLatest returns key's row, if there is one, regardless of the transaction's snapshot.
	readLatest(ctx context.Context, key store.Key) ([]store.Entry, error)
	commit(ctx context.Context) error
	// release rolls back unless committed is true, and frees the connection.
	release(ctx context.Context, committed bool)
}

// beginDetachedTx begins a transaction that does not roll back when ctx ends afterwards.
func beginDetachedTx(ctx context.Context, conn *sql.Conn) (*sql.Tx, error) {
	txCtx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	stop := context.AfterFunc(ctx, cancel)
	tx, err := conn.BeginTx(txCtx, nil)
	if !stop() && err == nil {
		return nil, ctx.Err()
	}
	return tx, err
}

// A transaction is the middleware's view of a session. It implements [store.Tx].
type transaction struct {
	store   *Store
	session session

	mu         sync.Mutex
	isReleased bool
}

func (t *transaction) Asked() (commit, rollback bool) { return false, false }

func (t *transaction) Rollback(ctx context.Context) {
	t.runWithDeadline(ctx, func() { t.releaseSession(ctx, false) })
}

func (t *transaction) Commit(ctx context.Context, w *store.Write) (store.Record, bool, error) {
	if w != nil { // the commit can outlast this call
		w = new(*w)
		w.New.Data = bytes.Clone(w.New.Data)
	}
	var conflicting store.Record
	var committed bool
	var err error
	isComplete := t.runWithDeadline(ctx, func() {
		conflicting, committed, err = t.tryCommit(ctx, w)
		if committed || err != nil { // after an error, the Swap that determines the outcome needs the locks
			t.releaseSession(ctx, committed)
		}
	})
	if !isComplete {
		return store.Record{}, false, wrapError(ctx.Err())
	}
	return conflicting, committed, wrapError(err)
}

// runWithDeadline calls f with t.mu held, and reports whether f returned before ctx
// ended. The methods that end a *sql.Tx have no context, and wait for running statements.
func (t *transaction) runWithDeadline(ctx context.Context, f func()) bool {
	done := make(chan struct{})
	go func() {
		defer close(done)
		t.mu.Lock()
		defer t.mu.Unlock()
		f()
	}()
	select {
	case <-done:
		return true
	case <-ctx.Done():
		return false
	}
}

func (t *transaction) tryCommit(ctx context.Context, w *store.Write) (conflicting store.Record, committed bool, err error) {
	if t.isReleased {
		return store.Record{}, false, markNotApplied(sql.ErrTxDone)
	}
	if err := t.session.prepareCommit(ctx); err != nil {
		return store.Record{}, false, markNotApplied(err)
	}
	if w != nil {
		conflicting, found, err := t.writeRecord(ctx, w)
		if err != nil {
			return store.Record{}, false, markNotApplied(err)
		}
		if found {
			return conflicting, false, nil
		}
	}
	err = t.session.commit(ctx)
	return store.Record{}, err == nil, err
}

// writeRecord writes w in the transaction, unless it finds a conflicting record.
func (t *transaction) writeRecord(ctx context.Context, w *store.Write) (conflicting store.Record, found bool, err error) {
	s := t.store
	s.sweeper.RecordWrite()
	err = t.session.execContext(ctx, s.statements.writeInTx.render(1), appendWriteArgs(nil, w)...)
	if err == nil || s.dialect.classifyError(err) != errorConflict {
		return store.Record{}, false, err
	}
	entries, err := t.session.readLatest(ctx, w.Key) // the failed statement has locked the row
	if err != nil {
		return store.Record{}, false, err
	}
	if len(entries) == 0 {
		return store.Record{}, false, errors.New("the conflicting row was deleted while it was locked")
	}
	if isExpired(entries[0]) {
		return t.writeRecord(ctx, &store.Write{Key: w.Key, Old: entries[0].Version, New: w.New})
	}
	return entries[0].Record, true, nil
}

func (t *transaction) releaseSession(ctx context.Context, committed bool) {
	if !t.isReleased {
		t.isReleased = true
		t.session.release(ctx, committed)
	}
}
