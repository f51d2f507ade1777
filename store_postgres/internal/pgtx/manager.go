package pgtx

import (
	"cmp"
	"context"
	"database/sql"
	_ "embed"
	"fmt"
	"log/slog"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/idempotency/idempotency/store"
)

const defaultLivenessTimeout = 10 * time.Second

var (
	//go:embed reset_role.sql
	resetRoleSQL string
	//go:embed lock_record.sql
	lockRecordTemplate string
	//go:embed write_record.sql
	writeRecordTemplate string
)

// A Table is the table of records that transactions write to.
type Table struct {
	// QuotedName includes the schema, because a handler may change search_path.
	QuotedName string
	// Get reads a record on a connection other than the transaction's.
	Get func(context.Context, store.Key) (store.Record, bool, error)
	// OnWrite is called before a transaction writes a record.
	OnWrite func()
}

// A Monitor observes transactions from outside their connections.
type Monitor struct {
	// QueryBool runs a query on a connection that is not from the application's pool.
	QueryBool func(ctx context.Context, sql string, args ...any) (bool, error)
	Logger    *slog.Logger
}

// A Manager begins transactions on the application's pool. It is safe for concurrent use.
type Manager struct {
	// LivenessTimeout is how long the server keeps a transaction open without a
	// message from this process. Without it, a process that froze or lost its
	// machine would hold its locks for hours, and block the retry.
	LivenessTimeout time.Duration

	pool           *Pool
	defaults       Defaults
	table          Table
	monitor        Monitor
	lockRecordSQL  string
	writeRecordSQL string
	adapterDB      *sql.DB // creates the *sql.Tx values of CurrentSQLTx

	// needsRoleReset becomes true when a handler returns with a role that may not
	// write the record. Every later commit then runs resetRoleSQL.
	needsRoleReset atomic.Bool
}

// NewManager returns a Manager for pool, whose connections start with defaults.
func NewManager(pool *Pool, defaults Defaults, table Table, monitor Monitor) *Manager {
	return &Manager{
		LivenessTimeout: defaultLivenessTimeout,
		pool:            pool,
		defaults:        defaults,
		table:           table,
		monitor:         monitor,
		lockRecordSQL:   strings.ReplaceAll(lockRecordTemplate, "{table}", table.QuotedName),
		writeRecordSQL:  strings.ReplaceAll(writeRecordTemplate, "{table}", table.QuotedName),
		adapterDB:       openAdapterDB(),
	}
}

// Close frees m's resources. It does not close the [Pool].
func (m *Manager) Close() { _ = m.adapterDB.Close() }

// Begin is [store.Transactor.Begin] for a transaction with opts, whose IsoLevel must be set.
func (m *Manager) Begin(ctx context.Context, opts pgx.TxOptions, key *store.Key) (_ store.Tx, locked bool, err error) {
	conn, err := m.acquireConn(ctx)
	if err != nil {
		return nil, false, err
	}
	s := newSession(m, conn, m.buildBeginStatements(opts))
	locked, err = m.initSession(ctx, s, opts, key)
	if err != nil {
		s.releaseConn()
		return nil, false, err
	}
	if m.needsHeartbeat() {
		s.heartbeat.start(m.LivenessTimeout, m.defaults.idleTimeout)
	}
	return newTransaction(m, s, cmp.Or(opts.CommitQuery, "COMMIT")), locked, nil
}

// acquireConn returns an initialized connection. Each attempt has a timeout, because a pool
// pings an idle connection and, if that has gone silent, waits for as long as ctx allows.
// The timeout grows, so that a slow connection attempt eventually succeeds.
func (m *Manager) acquireConn(ctx context.Context) (Conn, error) {
	increment := m.LivenessTimeout / 4
	for timeout := increment; ; timeout += increment {
		deadline := time.Now().Add(timeout)
		conn, err := m.tryAcquireConn(ctx, deadline)
		if err == nil || ctx.Err() != nil || time.Now().Before(deadline) {
			return conn, err
		}
	}
}

func (m *Manager) tryAcquireConn(ctx context.Context, deadline time.Time) (Conn, error) {
	ctx, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	conn, err := m.pool.Acquire(ctx)
	if err != nil {
		return Conn{}, err
	}
	if err := m.initConn(ctx, conn.Conn); err != nil {
		conn.Release()
		return Conn{}, err
	}
	return conn, nil
}

// needsHeartbeat reports whether the database's idle_in_transaction_session_timeout
// is disabled or longer than LivenessTimeout.
func (m *Manager) needsHeartbeat() bool {
	return m.defaults.idleTimeout == 0 || m.defaults.idleTimeout > m.LivenessTimeout
}

func (m *Manager) buildBeginStatements(opts pgx.TxOptions) beginStatements {
	beginSQL := cmp.Or(opts.BeginQuery, "BEGIN ISOLATION LEVEL "+string(opts.IsoLevel)+" "+string(opts.AccessMode)+" "+string(opts.DeferrableMode))
	livenessSQL := "SELECT pg_advisory_xact_lock($1::bigint)"
	if m.needsHeartbeat() {
		livenessSQL += ", set_config('idle_in_transaction_session_timeout', '" + strconv.FormatInt(m.LivenessTimeout.Milliseconds(), 10) + "', true)"
	}
	return beginStatements{beginSQL, livenessSQL}
}

// initSession prepares s for the handler. It sends BEGIN only if that cannot be
// deferred to the handler's first statement.
func (m *Manager) initSession(ctx context.Context, s *session, opts pgx.TxOptions, key *store.Key) (locked bool, err error) {
	switch {
	case key != nil && (opts.IsoLevel != pgx.ReadCommitted || opts.BeginQuery != ""):
		return s.beginAndLockRecord(ctx, m.lockRecordSQL, key)
	case opts.BeginQuery != "" || !m.defaults.canBatchBegin:
		return false, s.beginOnce(ctx)
	default:
		return false, nil
	}
}

// initConn initializes conn before its first transaction on m's table.
func (m *Manager) initConn(ctx context.Context, conn *pgx.Conn) error {
	initialized := conn.PgConn().CustomData()
	if initialized[m.writeRecordSQL] != nil {
		return nil
	}
	if err := SetKeepalive(ctx, conn); err != nil {
		return err
	}
	// At commit, pgx would prepare the statement under the handler's role, which
	// may lack USAGE on the table's schema.
	if conn.Config().DefaultQueryExecMode == pgx.QueryExecModeCacheStatement {
		if _, err := conn.Prepare(ctx, m.writeRecordSQL, m.writeRecordSQL); err != nil {
			return err
		}
	}
	initialized[m.writeRecordSQL] = true
	return nil
}

// CurrentPgxTx implements pgstore.Tx.
func CurrentPgxTx(ctx context.Context) (pgx.Tx, error) {
	tx, err := findTransaction(ctx)
	if err != nil {
		return nil, err
	}
	return &tx.handle, nil
}

// CurrentSQLTx implements pgstore.SQLTx.
func CurrentSQLTx(ctx context.Context) (*sql.Tx, error) {
	tx, err := findTransaction(context.WithValue(ctx, sqlRequiredKey{}, true))
	if err != nil {
		return nil, err
	}
	return tx.adapter.getSQLTx(tx.manager.adapterDB)
}

func findTransaction(ctx context.Context) (*transaction, error) {
	current, err := store.CurrentTx(ctx)
	if err != nil {
		return nil, err
	}
	tx, ok := current.(*transaction)
	if !ok {
		return nil, fmt.Errorf("this request's transaction is a %T, from another store", current)
	}
	return tx, nil
}
