// Package pgstore stores idempotency records in PostgreSQL 15 or later.
//
// [New] takes a pgx pool and [NewSQL] a *sql.DB. The store can also commit a record
// in the same transaction as a handler's writes, which applies those writes
// exactly once; see [Store.OneTransaction].
//
// An operator's tool opens the store with [Config.Unmanaged].
package pgstore

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log/slog"
	"sync"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/idempotency/idempotency/internal/batch"
	"github.com/idempotency/idempotency/internal/sweeper"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store_postgres/internal/pgtx"
)

var errNilPool = errors.New("the pool is nil")

// A Store is a [store.Store] on PostgreSQL. It is safe for concurrent use. A claim
// and a completion each take one round trip, and concurrent operations share a round
// trip and a commit. A replay takes one too, or two while replays are rare. It writes
// nothing, unless the server has a synchronous standby: then it waits for the standby
// in a further round trip.
//
// It works behind PgBouncer in transaction mode. Unless PgBouncer tracks prepared
// statements, as it does by default from 1.24, the pool needs
// default_query_exec_mode=exec.
type Store struct {
	// Handlers' transactions use the application's pool.
	appPool         *pgtx.Pool
	transactions    *pgtx.Manager
	defaultIsoLevel pgx.TxIsoLevel

	// All other operations use a dedicated pool.
	pool    *dedicatedPool
	queue   *batch.Queue
	scanner *scanner
	sweeper *sweeper.Sweeper

	stopWorkers context.CancelFunc // stops queue and sweeper
	sweeperDone sync.WaitGroup
}

// New returns a store on pool's database. pool can come from any pgxpool constructor.
// New creates the table if it does not exist, which is safe when replicas start
// concurrently. If the table exists, the store needs only SELECT, INSERT, UPDATE
// and DELETE on it.
//
// So that handlers that exhaust pool cannot block it, the store opens up to 11
// dedicated connections with pool's configuration and hooks. Their connect_timeout
// is 5 seconds unless pool has one. Call [Store.Close] when done; it does not close pool.
func New(ctx context.Context, pool *pgxpool.Pool, cfg Config) (*Store, error) {
	if pool == nil {
		return nil, wrapError(errors.Join(errNilPool, cfg.validate()))
	}
	return openStore(ctx, pgtx.WrapPgxPool(pool), cfg)
}

// NewSQL is like [New], for a db that uses the driver github.com/jackc/pgx/v5/stdlib.
//
// The dedicated connections copy the settings of one of db's connections. If db is
// from stdlib.OpenDB2, that includes the callbacks in Options2.Connection, such as
// PasswordProvider. Hooks that were passed to stdlib.OpenDB cannot be copied, so if
// one of them fetches the password, use OpenDB2 or New. [SQLTx] works with New too.
func NewSQL(ctx context.Context, db *sql.DB, cfg Config) (*Store, error) {
	if db == nil {
		return nil, wrapError(errors.Join(errNilPool, cfg.validate()))
	}
	return openStore(ctx, pgtx.WrapDB(db), cfg)
}

func openStore(ctx context.Context, appPool *pgtx.Pool, cfg Config) (_ *Store, err error) {
	defer func() {
		if err != nil {
			appPool.Close()
			err = wrapError(err)
		}
	}()
	if err := cfg.validate(); err != nil {
		return nil, err
	}
	cfg.Logger = cmp.Or(cfg.Logger, slog.Default())

	database, err := initDatabase(ctx, appPool, &cfg)
	if err != nil {
		return nil, err
	}
	cfg.Schema = database.schema // a handler may change search_path in its transaction
	statements := renderStatements(&cfg)

	pool, err := openDedicatedPool(ctx, appPool.Config(), database.connConfig)
	if err != nil {
		return nil, err
	}
	if err := verifyTable(ctx, pool, statements, &cfg); err != nil {
		pool.Close()
		return nil, err
	}

	lifetimeCtx, stopWorkers := context.WithCancel(context.Background())
	executor := &executor{pool: pool, statements: statements, isReadOnly: database.isReadOnly}
	s := &Store{
		appPool:         appPool,
		defaultIsoLevel: database.defaults.IsoLevel,
		pool:            pool,
		queue:           batch.New(lifetimeCtx, executor.executeBatch, batch.Options{HonorsDeadline: true}),
		scanner:         &scanner{pool: pool, scanSQL: statements.scan},
		sweeper:         &sweeper.Sweeper{DeleteExpiredRows: (&rowDeleter{pool, statements.sweep}).deleteExpiredRows, Interval: cfg.SweepInterval, Logger: cfg.Logger},
		stopWorkers:     stopWorkers,
	}
	table := pgtx.Table{QuotedName: cfg.quotedTableName(), Get: s.queue.Get, OnWrite: s.sweeper.RecordWrite}
	s.transactions = pgtx.NewManager(appPool, database.defaults, table, pgtx.Monitor{QueryBool: pool.queryBool, Logger: cfg.Logger})
	if !cfg.Unmanaged {
		s.sweeperDone.Go(func() { s.sweeper.Run(lifetimeCtx) })
	}
	return s, nil
}

// databaseInfo is what initDatabase reads from one of the application's connections.
type databaseInfo struct {
	schema     string // contains the table
	connConfig *pgx.ConnConfig
	defaults   pgtx.Defaults
	isReadOnly bool // the store is Unmanaged, and cannot insert into the table
}

// initDatabase ensures that the table exists, and reads the connection's settings.
func initDatabase(ctx context.Context, appPool *pgtx.Pool, cfg *Config) (databaseInfo, error) {
	conn, err := appPool.Acquire(ctx)
	if err != nil {
		return databaseInfo{}, err
	}
	defer conn.Release()
	schema, err := ensureTable(ctx, conn.Conn, cfg)
	if err != nil {
		return databaseInfo{}, err
	}
	const isReadOnlySQL = `SELECT NOT has_table_privilege($1::text, 'INSERT') OR current_setting('transaction_read_only')::boolean`
	var isReadOnly bool
	if cfg.Unmanaged {
		if err := conn.QueryRow(ctx, isReadOnlySQL, cfg.quotedTableName()).Scan(&isReadOnly); err != nil {
			return databaseInfo{}, err
		}
	} else if err := warnIfFsyncIsOff(ctx, conn.Conn, cfg.Logger); err != nil {
		return databaseInfo{}, err
	}
	defaults, err := pgtx.ReadDefaults(ctx, conn.Conn)
	if err != nil {
		return databaseInfo{}, err
	}
	return databaseInfo{schema: schema, connConfig: conn.Config(), defaults: defaults, isReadOnly: isReadOnly}, nil
}

func warnIfFsyncIsOff(ctx context.Context, conn *pgx.Conn, logger *slog.Logger) error {
	var hasFsync bool
	err := conn.QueryRow(ctx, `SELECT current_setting('fsync')::boolean`).Scan(&hasFsync)
	if err == nil && !hasFsync {
		logger.Warn("idempotency: the server has fsync=off, so a crash of its machine can lose records and run their requests again")
	}
	return err
}

// Swap implements [store.Store].
func (s *Store) Swap(ctx context.Context, w store.Write) (store.Record, bool, error) {
	s.sweeper.RecordWrite()
	existing, swapped, err := s.queue.Swap(ctx, w)
	return existing, swapped, wrapError(err)
}

// Get implements [store.Store].
func (s *Store) Get(ctx context.Context, key store.Key) (store.Record, bool, error) {
	record, found, err := s.queue.Get(ctx, key)
	return record, found, wrapError(err)
}

// Close stops the sweeper and closes the dedicated connections. It does not close
// the pool that was passed to [New] or [NewSQL]. It always returns nil.
func (s *Store) Close() error {
	s.stopWorkers()
	s.sweeperDone.Wait()
	s.pool.Close()
	s.transactions.Close()
	s.appPool.Close()
	return nil
}

func wrapError(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("pgstore: %w", err)
}
