package pgtx

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/idempotency/idempotency/store"
)

// SQLSTATE codes.
const (
	codeDivisionByZero        = "22012" // how write_record.sql reports a conflicting record
	codeSerializationFailure  = "40001"
	codeInsufficientPrivilege = "42501"
)

var (
	errUnreadResults     = errors.New("the handler returned without closing a query's results")
	errUnconfirmedCommit = errors.New("the commit returned a warning, and its record has another version")
)

// A transaction is the middleware's view of a session. It implements [store.Tx].
type transaction struct {
	manager   *Manager
	session   *session
	commitSQL string

	// The handler's views of session.
	handle  handle
	adapter adapterConn
}

func newTransaction(manager *Manager, s *session, commitSQL string) *transaction {
	return &transaction{
		manager:   manager,
		session:   s,
		commitSQL: commitSQL,
		handle:    handle{session: s},
		adapter:   adapterConn{session: s},
	}
}

func (t *transaction) Asked() (commit, rollback bool) {
	return t.session.commitRequested.Load(), t.session.rollbackRequested.Load()
}

func (t *transaction) Rollback(ctx context.Context) { t.session.rollBack(ctx) }

func (t *transaction) Commit(ctx context.Context, w *store.Write) (conflicting store.Record, committed bool, err error) {
	conflicting, committed, err = t.tryCommit(ctx, w)
	if err != nil {
		// The Swap that determines the outcome would block on this transaction's locks.
		t.session.rollBack(ctx)
		err = fmt.Errorf("pgstore: %w", err)
	}
	return conflicting, committed, err
}

func (t *transaction) tryCommit(ctx context.Context, w *store.Write) (conflicting store.Record, committed bool, err error) {
	s := t.session
	s.revokeHandlerAccess()
	if err := s.lockConn(ctx); err != nil {
		return store.Record{}, false, markNotApplied(err)
	}
	defer s.unlockConn()
	switch {
	case s.isReleased():
		return store.Record{}, false, markNotApplied(pgx.ErrTxClosed)
	case s.conn.PgConn().IsBusy():
		return store.Record{}, false, markNotApplied(errUnreadResults)
	}
	s.heartbeat.stop()
	if err := s.ensureOpen(ctx); err != nil {
		return store.Record{}, false, markNotApplied(err)
	}
	return t.sendCommit(ctx, w)
}

// sendCommit writes w and commits. It repeats the attempt if the handler's role
// may not write the record, or if a conflicting record has since expired. The
// caller holds the connection lock.
func (t *transaction) sendCommit(ctx context.Context, w *store.Write) (conflicting store.Record, committed bool, err error) {
	conn := t.session.conn
	for {
		resetRole := t.manager.needsRoleReset.Load()
		hasNotice, commitErr := sendAndDetectNotice(ctx, conn.Conn, t.buildCommitBatch(w, resetRole))
		if commitErr == nil {
			t.session.releaseConn()
			if hasNotice && w != nil {
				return t.confirmCommit(ctx, w)
			}
			return store.Record{}, true, nil
		}
		pgErr, ok := errors.AsType[*pgconn.PgError](commitErr)
		if !ok || pgErr.SeverityUnlocalized != "ERROR" {
			return store.Record{}, false, commitErr // the commit may have been applied
		}
		isConflict := pgErr.Code == codeDivisionByZero
		isWrongRole := pgErr.Code == codeInsufficientPrivilege && !resetRole
		if !isConflict && !isWrongRole {
			return store.Record{}, false, markNotApplied(commitErr)
		}
		// If a deferred trigger raised commitErr at COMMIT, the savepoint no longer exists.
		if _, err := conn.Exec(ctx, "ROLLBACK TO SAVEPOINT idempotency_record"); err != nil {
			return store.Record{}, false, markNotApplied(commitErr)
		}
		if isWrongRole {
			t.manager.needsRoleReset.Store(true)
			continue
		}
		existing, found, err := t.manager.table.Get(ctx, w.Key)
		if err != nil {
			return store.Record{}, false, markNotApplied(err)
		}
		if found {
			return existing, false, nil
		}
	}
}

// confirmCommit reads the record of a commit that has succeeded with a warning, as one does
// whose wait for a synchronous standby was canceled. That read waits for the standby.
func (t *transaction) confirmCommit(ctx context.Context, w *store.Write) (conflicting store.Record, committed bool, err error) {
	existing, _, err := t.manager.table.Get(ctx, w.Key)
	if err == nil && existing.Version != w.New.Version {
		err = errUnconfirmedCommit
	}
	return store.Record{}, err == nil, err
}

// buildCommitBatch returns a batch that writes w, unless it is nil, and commits in
// one round trip. After an error, such as a conflict, the server skips the rest of the batch.
func (t *transaction) buildCommitBatch(w *store.Write, resetRole bool) *pgx.Batch {
	b := &pgx.Batch{QueuedQueries: make([]*pgx.QueuedQuery, 0, 5)}
	b.Queue("SAVEPOINT idempotency_record") // fails in a failed transaction, whereas COMMIT would silently roll back
	if w != nil {
		t.manager.table.OnWrite()
		if resetRole {
			b.Queue(resetRoleSQL, t.manager.defaults.role)
		}
		ttlMilliseconds := (w.New.TTL + time.Millisecond - 1).Milliseconds()
		b.Queue(t.manager.writeRecordSQL, w.Key[:], w.Old[:], w.New.Version[:], w.New.Data, ttlMilliseconds)
		if resetRole { // deferred triggers must run under the handler's role
			b.Queue("SELECT set_config('role', current_setting('idempotency.role'), true)")
		}
	}
	if t.session.hasGuard.Load() {
		b.Queue("CLOSE idempotency_guard") // fails in any transaction but the one that declared the cursor
	}
	b.Queue(t.commitSQL)
	return b
}

func markNotApplied(err error) error { return fmt.Errorf("%w (%w)", err, store.ErrNotApplied) }
