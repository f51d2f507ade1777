package pgtx

import (
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"golang.org/x/sync/semaphore"
)

// fallbackTimeout limits a ROLLBACK, and a BEGIN sent by a method that has no context parameter.
const fallbackTimeout = 10 * time.Second

var (
	errRowsOpen        = errors.New("pgstore: the transaction is busy: close the rows of its last query first")
	errEndsTransaction = errors.New("pgstore: a statement tried to end the transaction, which has been rolled back: " +
		"only the middleware commits it, together with the record")
)

// A session is a connection with an open transaction. The handler, goroutines that
// outlive it, the heartbeat and the middleware all use the connection, so connLock
// serializes them, and none can use it after it has been released to the pool.
type session struct {
	conn      Conn
	connLock  *semaphore.Weighted // held while conn is in use
	heartbeat heartbeat
	watchdog  watchdog

	// isReading is true while the handler's code runs with connLock held: while
	// sql.Rows are open, and during a batch's callbacks.
	isReading atomic.Bool

	// beginStatements begin the transaction. If possible they are deferred, and sent
	// in the same round trip as the handler's first statement.
	beginStatements beginStatements
	beginSent       atomic.Bool
	hasGuard        atomic.Bool

	pgxTx    pgx.Tx // closedTx until BEGIN has succeeded
	closedTx pgx.Tx // fails every call

	// commitRequested and rollbackRequested record the handler's calls of Commit and Rollback.
	commitRequested   atomic.Bool
	rollbackRequested atomic.Bool

	rollbackOnce sync.Once
	rollbackDone chan struct{} // created in rollbackOnce

	// accessCtx is canceled by revokeHandlerAccess. All of the handler's later calls fail.
	accessCtx           context.Context
	revokeHandlerAccess context.CancelFunc

	mu       sync.Mutex // guards the fields below
	exposed  bool       // the handler has pgxTx, which bypasses connLock
	aborted  bool       // abortConn has been called
	released bool       // releaseConn has been called
}

func newSession(m *Manager, conn Conn, statements beginStatements) *session {
	s := &session{
		conn:            conn,
		connLock:        semaphore.NewWeighted(1),
		beginStatements: statements,
		pgxTx:           m.defaults.closedTx,
		closedTx:        m.defaults.closedTx,
	}
	s.heartbeat.session = s
	s.watchdog = watchdog{manager: m, session: s, lockID: rand.Int64(), backendPID: int32(conn.PgConn().PID())}
	s.accessCtx, s.revokeHandlerAccess = context.WithCancel(context.Background())
	return s
}

func (s *session) isAccessRevoked() bool { return s.accessCtx.Err() != nil }

func (s *session) isExposed() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.exposed
}

func (s *session) isReleased() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.released
}

func (s *session) tryLockConn() bool { return s.connLock.TryAcquire(1) }

// lockConn acquires connLock. If the lock is free, it succeeds even if ctx is done.
func (s *session) lockConn(ctx context.Context) error {
	if s.tryLockConn() {
		return nil
	}
	return s.connLock.Acquire(ctx, 1)
}

func (s *session) unlockConn() { s.connLock.Release(1) }

// lockForHandler acquires connLock, unless the handler's access has been revoked.
func (s *session) lockForHandler(ctx context.Context) error {
	switch {
	case s.isAccessRevoked():
		return pgx.ErrTxClosed
	case s.isReading.Load():
		return errRowsOpen
	}
	if err := s.lockConn(ctx); err != nil {
		return err
	}
	if s.isAccessRevoked() {
		s.unlockConn()
		return pgx.ErrTxClosed
	}
	s.heartbeat.resetIdleTime()
	return nil
}

// lockForStatement is like lockForHandler, but also checks sql, and ensures that the
// transaction is open and as guarded as the statement needs.
func (s *session) lockForStatement(ctx context.Context, sql string, args ...any) error {
	if err := s.checkStatement(ctx, sql); err != nil {
		return err
	}
	if err := s.lockForHandler(ctx); err != nil {
		return err
	}
	err := s.ensureOpen(ctx)
	if err == nil && !s.hasGuard.Load() && needsGuard(sql, args) {
		err = s.ensureGuard(ctx)
	}
	if err != nil {
		s.unlockConn()
	}
	return err
}

// withHandlerLock calls f, which reads results, between lockForHandler and unlockConn.
func (s *session) withHandlerLock(f func() error) error {
	if err := s.lockForHandler(context.Background()); err != nil {
		return err
	}
	defer s.unlockConn()
	defer s.guardExposedConn()
	return f()
}

// checkStatement rolls back and returns an error if sql would end the transaction.
// With the error alone, a handler that ignores errors could commit the writes that
// it intended to roll back.
func (s *session) checkStatement(ctx context.Context, sql string) error {
	if !endsTransaction(sql) {
		return nil
	}
	if s.isAccessRevoked() {
		return pgx.ErrTxClosed
	}
	s.rollBack(ctx)
	return errEndsTransaction
}

// exposePgxTx returns pgxTx. Calls on it bypass connLock and cannot be revoked, so
// the connection will be closed instead of reused.
func (s *session) exposePgxTx() pgx.Tx {
	if !s.hasGuard.Load() {
		ctx, cancel := context.WithTimeout(context.Background(), fallbackTimeout)
		defer cancel()
		if err := s.lockForStatement(ctx, ""); err != nil {
			return s.closedTx
		}
		s.unlockConn()
	}
	s.heartbeat.mu.Lock() // waits for a ping in progress
	defer s.heartbeat.mu.Unlock()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.isAccessRevoked() {
		return s.closedTx
	}
	s.exposed = true
	return s.pgxTx
}

// requestCommit implements the handler's Commit, which only sets commitRequested.
func (s *session) requestCommit() error {
	if s.isAccessRevoked() {
		return pgx.ErrTxClosed
	}
	s.commitRequested.Store(true)
	return nil
}

// requestRollback implements the handler's Rollback. It rolls back immediately,
// unless the handler has called Commit.
func (s *session) requestRollback(ctx context.Context) error {
	if s.commitRequested.Load() || s.isAccessRevoked() {
		return pgx.ErrTxClosed
	}
	s.rollbackRequested.Store(true)
	s.rollBack(ctx)
	return nil
}
