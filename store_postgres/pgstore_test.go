package pgstore_test

import (
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/idempotency/idempotency/internal/testing/ruletest"
	"github.com/idempotency/idempotency/internal/testing/testserver"
	"github.com/idempotency/idempotency/store"
	pgstore "github.com/idempotency/idempotency/store_postgres"
)

func TestPostgres(t *testing.T) {
	t.Parallel()
	server := testserver.StartPostgres(t, "autovacuum=off", "fsync=off", "max_connections=300")
	db := database{server, openPool(t, server.Addr)}
	execSQL(t, db.pool, createLedgerSQL)
	t.Run("a replay writes no WAL", db.testReplayWritesNoWAL) // runs first, because the other subtests write WAL

	// These subtests spend most of their time blocked, so they run concurrently regardless of -parallel.
	var wg sync.WaitGroup
	defer wg.Wait()
	for name, test := range map[string]func(*testing.T){
		"rules":                  func(t *testing.T) { runRules(t, db.Addr) },
		"rules if serializable":  func(t *testing.T) { runRules(t, db.Addr, "default_transaction_isolation=serializable") },
		"rules behind PgBouncer": func(t *testing.T) { runRules(t, testserver.StartPgBouncer(t, server).Addr, execModeParam) },

		"stored format":                            db.testStoredFormat,
		"replicas create the table concurrently":   db.testConcurrentTableCreation,
		"a current schema needs no DDL privileges": db.testWithoutDDLPrivileges,
		"an unrelated table is rejected":           db.testUnrelatedTable,
		"an unmanaged store needs only SELECT":     db.testUnmanagedStore,
		"web API roles get no privileges":          db.testWebAPIRoles,
		"replicas sweep only what has expired":     db.testSweep,
		"an idle store sends no queries":           db.testIdleSweeper,
		"an exhausted pool stalls nothing":         db.testExhaustedPool,
		"a connection attempt times out":           db.testConnectTimeout,
		"the server's keepalive is shortened":      db.testKeepalive,
		"no setting leaks through PgBouncer":       db.testNoLeakThroughPgBouncer,
		"a locked or failing key fails no other":   db.testKeyIsolation,
		"a hook cannot reset the settings":         db.testResettingHook,
		"only a rare replay takes two round trips": db.testReplayRoundTrips,
		"a plan chosen for a small table scales":   db.testQueryPlan,
		"equal ctids in partitions are distinct":   db.testPartitionedTable,
		"a scan reads only data prefixes":          db.testScanReadsPrefixes,
		"the store works on database/sql":          db.testNewSQL,

		"one transaction":                          db.testOneTransaction,
		"transactions satisfy the contract":        db.testTransactorContract,
		"a transaction takes three round trips":    db.testRoundTripCount,
		"a handle behaves like pgx.Tx":             db.testHandleMethods,
		"a handler cannot end its transaction":     db.testHandlerCannotEndTransaction,
		"a transaction that never began is closed": db.testFailedBegin,
		"a failed transaction is not a success":    db.testFailedTransactionWithoutKey,
		"a leaked goroutine loses access":          db.testLeakedGoroutine,
		"a handler may change its role":            db.testHandlerRole,
		"an idle handler keeps its transaction":    db.testIdleHandler,
		"a frozen handler's locks are released":    func(t *testing.T) { db.testFrozenProcess(t, db.Addr, pgx.ReadCommitted) },
		"PgBouncer holds no frozen handler's lock": func(t *testing.T) {
			db.testFrozenProcess(t, testserver.StartPgBouncer(t, server).Addr, pgx.RepeatableRead, execModeParam)
		},
		"a frozen handler's record is unlocked": func(t *testing.T) { db.testFrozenProcess(t, db.Addr, pgx.RepeatableRead) },

		"a silent connection is closed":             db.testSilentConnections,
		"a slow statement is not aborted":           db.testSlowStatementIsNotAborted,
		"a repeated BEGIN is not aborted":           db.testRepeatedBeginIsNotAborted,
		"a connected client precedes a spike":       db.testSpike,
		"a scope gets a share of a pool":            func(t *testing.T) { db.testScopeShare(t, openOnPool) },
		"a scope gets a share of a sql.DB":          func(t *testing.T) { db.testScopeShare(t, openOnDB2) },
		"a nested transaction may exceed the share": db.testNestedTransactionExceedsShare,

		"steps at read committed":  func(t *testing.T) { db.testSteps(t, openOnPool, pgx.ReadCommitted) },
		"steps at repeatable read": func(t *testing.T) { db.testSteps(t, openOnPool, pgx.RepeatableRead) },
		"steps at serializable":    func(t *testing.T) { db.testSteps(t, openOnPool, pgx.Serializable) },
	} {
		wg.Go(func() { t.Run(name, test) })
	}
}

func TestFaults(t *testing.T) {
	t.Parallel()
	ruletest.RunFaultRules(t, testserver.StartPostgres(t), func(t *testing.T, addr string) store.Store {
		return openStore(t, openPool(t, addr), pgstore.Config{SweepInterval: time.Hour})
	})
}

func runRules(t *testing.T, addr string, params ...string) {
	cfg := newTableConfig()
	cfg.SweepInterval = 50 * time.Millisecond
	ruletest.RunStoreRules(t, openStore(t, openPool(t, addr, params...), cfg), openStore(t, openPool(t, addr, params...), cfg))
}

func TestNewReportsEveryInvalidField(t *testing.T) {
	_, err := pgstore.New(t.Context(), nil, pgstore.Config{Schema: "a\x00", Table: strings.Repeat("t", 60), SweepInterval: -1})
	for _, field := range []string{"pool", "Config.Schema", "Config.Table", "Config.SweepInterval"} {
		if !strings.Contains(fmt.Sprint(err), field) {
			t.Errorf("New: got %v, expected an error that names %s", err, field)
		}
	}
}
