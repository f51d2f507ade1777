// Package sqlstore stores idempotency records in SQLite, MySQL or MariaDB.
//
// [NewSQLite] and [NewMySQL] take the application's *sql.DB, and the package imports no
// driver. The store can also commit a record in the same transaction as a handler's
// writes, which applies those writes exactly once; see [Store.OneTransaction].
package sqlstore

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"sync"

	"golang.org/x/sync/semaphore"

	"github.com/idempotency/idempotency/internal/batch"
	"github.com/idempotency/idempotency/internal/limit"
	"github.com/idempotency/idempotency/internal/sweeper"
	"github.com/idempotency/idempotency/store"
)

// A Store is a [store.Store] on SQLite or MySQL. It is safe for concurrent use.
// Concurrent writes share a statement and a commit, and a replay writes nothing.
//
// So that handlers that exhaust the *sql.DB cannot block it, a Store reserves up to 11
// of its connections until [Store.Close], and at most half of its SetMaxOpenConns limit.
// On SQLite it reserves one more, for handlers' transactions.
type Store struct {
	dialect         dialect
	statements      *statements
	pool            *connPool
	queue           *batch.Queue
	txSlots         *limit.Limit // nil if there is no limit
	maintenanceLock *semaphore.Weighted
	sweeper         sweeper.Sweeper
	sweeperDone     sync.WaitGroup
}

// NewSQLite returns a store on db's file, which needs SQLite 3.42 or later. Several
// processes on one machine can share the file.
//
// It switches the file to write-ahead logging, creates the table if it does not exist,
// and creates a second file with the suffix "-leases", in which leases are renewed while
// a transaction holds the write lock. The store flushes each of its commits to disk. It
// rejects an in-memory database, synchronous=OFF, and a DSN that sets another journal_mode.
// Call [Store.Close] when done.
func NewSQLite(ctx context.Context, db *sql.DB, cfg Config) (*Store, error) {
	s, err := openStore(ctx, db, cfg, openSQLite)
	return s, wrapError(err)
}

// NewMySQL returns a store on db's current database, which needs MySQL 8.0 or MariaDB
// 10.11 or later, and the driver github.com/go-sql-driver/mysql.
//
// It creates the table if it does not exist. If it does, the store needs only SELECT,
// INSERT, UPDATE and DELETE on it. NewMySQL rejects a server that does not flush each
// commit to disk, or that has binlog_format=STATEMENT. Call [Store.Close] when done.
func NewMySQL(ctx context.Context, db *sql.DB, cfg Config) (*Store, error) {
	s, err := openStore(ctx, db, cfg, openMySQL)
	return s, wrapError(err)
}

// An openFunc checks db's settings and ensures that the table exists.
type openFunc func(ctx context.Context, db *sql.DB, cfg *Config) (*executor, error)

func openStore(ctx context.Context, db *sql.DB, cfg Config, open openFunc) (*Store, error) {
	cfg.applyDefaults()
	if err := errors.Join(validateDB(db), cfg.validate()); err != nil {
		return nil, err
	}
	e, err := open(ctx, db, &cfg)
	if err != nil {
		return nil, err
	}
	queueOptions := batch.Options{HonorsDeadline: true}
	if !e.isRemote {
		queueOptions.MaxConcurrency = sqliteConcurrency
	}
	s := &Store{
		dialect:         e.dialect,
		statements:      e.statements,
		pool:            e.pool,
		queue:           batch.New(e.pool.lifetimeCtx, e.executeBatch, queueOptions),
		maintenanceLock: semaphore.NewWeighted(1),
		sweeper:         sweeper.Sweeper{Interval: cfg.SweepInterval, Logger: cfg.Logger},
	}
	if count := e.dialect.getMaxTransactions(); count > 0 {
		s.txSlots = limit.New("concurrent transactions", int64(count))
	}
	s.sweeper.DeleteExpiredRows = s.deleteExpiredRows
	if _, _, err := s.queue.Get(ctx, store.Key{}); err != nil {
		_ = s.Close()
		return nil, fmt.Errorf("use table %s: %w", cfg.Table, err)
	}
	if !cfg.Unmanaged {
		s.sweeperDone.Go(func() { s.sweeper.Run(s.pool.lifetimeCtx) })
	}
	return s, nil
}

// Swap implements [store.Store].
func (s *Store) Swap(ctx context.Context, w store.Write) (store.Record, bool, error) {
	s.sweeper.RecordWrite()
	conflicting, swapped, err := s.dialect.swapRecord(ctx, s.queue, w)
	return conflicting, swapped, wrapError(err)
}

// Get implements [store.Store].
func (s *Store) Get(ctx context.Context, key store.Key) (store.Record, bool, error) {
	record, found, err := s.queue.Get(ctx, key)
	return record, found, wrapError(err)
}

// Close stops the sweeper and closes the reserved connections. It does not close the
// *sql.DB. It always returns nil.
func (s *Store) Close() error {
	s.pool.close()
	s.dialect.close()
	s.sweeperDone.Wait()
	return nil
}

func wrapError(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("sqlstore: %w", err)
}

func markNotApplied(err error) error { return fmt.Errorf("%w (%w)", err, store.ErrNotApplied) }
