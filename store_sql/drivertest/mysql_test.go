package drivertest

import (
	"context"
	"crypto/rand"
	"database/sql"
	"database/sql/driver"
	"errors"
	"flag"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/testing/ruletest"
	"github.com/idempotency/idempotency/internal/testing/testserver"
	"github.com/idempotency/idempotency/store"
	sqlstore "github.com/idempotency/idempotency/store_sql"
)

func TestMain(m *testing.M) {
	// MySQL has no statement that both writes and returns a row, so a replay that follows a claim takes two round trips.
	_ = flag.Set("test.skip", "TestMySQLFaults/take_one_round_trip_each")
	os.Exit(m.Run())
}

func TestMySQL(t *testing.T) {
	t.Parallel()
	// The store must not depend on the session's defaults.
	server := testserver.StartMySQL(t, "sql-mode=", "default-time-zone=+05:30")
	newDatabase := func(tb testing.TB) database { return createDatabase(tb, server.Addr) }
	t.Run("rules", func(t *testing.T) {
		d := newDatabase(t)
		d.dsn += "?clientFoundRows=true&autocommit=0"
		testRules(t, d)
	})
	runConcurrently(t, newDatabase, listTests(map[string]func(*testing.T, database){
		"a table without transactions is rejected": testStorageEngine,
		"a locked row blocks no other key":         testLockedRow,
		"a connection breaks inside Begin":         testBrokenBegin,
		"silent connections cost one timeout":      testSilentConnections,
		"spares replace lost connections":          testSpareConnections,
		"a deadlock commits nothing":               testDeadlock,
		"a transaction has its isolation level":    testIsolationLevel,
		"snapshot isolation locks the record":      testSnapshotIsolation,
	}))
	t.Run("settings that lose records are rejected", func(t *testing.T) { testMySQLSettings(t, newDatabase(t)) })
}

func TestMySQLFaults(t *testing.T) {
	t.Parallel()
	ruletest.RunFaultRules(t, testserver.StartMySQL(t), func(t *testing.T, addr string) store.Store {
		return newMySQLDatabase(addr).openStore(t, sqlstore.Config{SweepInterval: time.Hour})
	})
}

func TestBinaryLogSettings(t *testing.T) {
	t.Parallel()
	d := newMySQLDatabase(testserver.StartMySQL(t, "log-bin", "server-id=1", "sync-binlog=0").Addr)
	db := d.openDB(t)
	_, err := d.tryOpenStore(t, db, sqlstore.Config{})
	expectErrorContaining(t, err, "set sync_binlog=1")
	execSQL(t, db, "SET GLOBAL sync_binlog = 1")
	_, err = d.tryOpenStore(t, database{d.driver, d.dsn + "?binlog_format=STATEMENT"}.openDB(t), sqlstore.Config{})
	expectErrorContaining(t, err, "binlog_format", "set it to ROW or MIXED")
	testOneTransaction(t, d)
}

func testMySQLSettings(t *testing.T, d database) {
	_, err := d.tryOpenStore(t, database{d.driver, d.dsn[:strings.LastIndex(d.dsn, "/")+1]}.openDB(t), sqlstore.Config{})
	expectErrorContaining(t, err, "no current database")

	db := d.openDB(t)
	for _, value := range []string{"0", "2"} {
		execSQL(t, db, "SET GLOBAL innodb_flush_log_at_trx_commit = "+value)
		_, err := d.tryOpenStore(t, db, sqlstore.Config{})
		if !errors.Is(err, sqlstore.ErrNotDurable) {
			t.Errorf("got %v, expected ErrNotDurable", err)
		}
		expectErrorContaining(t, err, "set innodb_flush_log_at_trx_commit=1")
	}
	cfg := sqlstore.Config{DangerouslyAllowDataLoss: true}
	expectSwap(t, d.openStore(t, cfg), newWrite(time.Hour), true)

	execSQL(t, db, "SET GLOBAL max_allowed_packet = 4194304")
	_, err = d.tryOpenStore(t, d.openDB(t), cfg)
	expectErrorContaining(t, err, "max_allowed_packet", "16M")
}

func testStorageEngine(t *testing.T, d database) {
	d.openStore(t, sqlstore.Config{})
	db := d.openDB(t)
	execSQL(t, db, "ALTER TABLE idempotency_records ENGINE = MyISAM")
	_, err := d.tryOpenStore(t, db, sqlstore.Config{})
	expectErrorContaining(t, err, "ENGINE = InnoDB")
}

func testLockedRow(t *testing.T, d database) {
	st := d.openStore(t, sqlstore.Config{})
	lockedWrite := newWrite(time.Hour)
	expectSwap(t, st, lockedWrite, true)
	tx, err := d.openDB(t).BeginTx(t.Context(), nil)
	requireNoError(t, err)
	_, err = tx.ExecContext(t.Context(), "SELECT 1 FROM idempotency_records WHERE id = ? FOR UPDATE", lockedWrite.Key[:])
	requireNoError(t, err)

	var blockedWrites, otherWrites sync.WaitGroup
	for i := range 40 {
		if i == 20 {
			blockedWrites.Go(func() { expectSwap(t, st, lockedWrite, true) })
		}
		otherWrites.Go(func() { expectSwap(t, st, newWrite(time.Hour), true) })
	}
	otherWrites.Wait()
	requireNoError(t, tx.Rollback())
	blockedWrites.Wait()
}

// testDeadlock runs two handlers that deadlock, ignore the error, and write again.
func testDeadlock(t *testing.T, d database) {
	l := newLedger(t, d)
	execSQL(t, l.db, "CREATE TABLE accounts (id INTEGER PRIMARY KEY)")
	execSQL(t, l.db, "INSERT INTO accounts VALUES (0), (1)")
	var firstLocks sync.WaitGroup
	firstLocks.Add(2)
	var responses []<-chan ruletest.Response
	for id, key := range []string{"a", "b"} {
		responses = append(responses, l.newService(idempotency.Config{}, func(ctx context.Context) error {
			const lockSQL = "SELECT 1 FROM accounts WHERE id = ? FOR UPDATE"
			err := errors.Join(insertRow(ctx, "order"), execInTx(ctx, lockSQL, id))
			firstLocks.Done()
			firstLocks.Wait()
			_ = execInTx(ctx, lockSQL, 1-id)
			_ = insertRow(ctx, "order")
			return err
		}).ServeAsync(ruletest.NewRequest(key, "{}")))
	}
	a, b := (<-responses[0]).String(), (<-responses[1]).String()
	if min(a, b) != "201" || max(a, b) != ruletest.StoreUnavailable {
		t.Errorf("got %s and %s, expected 201 and %s", a, b, ruletest.StoreUnavailable)
	}
	l.expectRowCount("order", 2)
}

func testIsolationLevel(t *testing.T, d database) {
	l := newLedger(t, d)
	for level, expected := range map[sql.IsolationLevel]int{sql.LevelReadCommitted: 1, sql.LevelRepeatableRead: 0} {
		var before, after int
		mw, err := idempotency.New(idempotency.Config{Store: l.store.OneTransaction(level), StoreTimeout: time.Minute})
		requireNoError(t, err)
		_, _, err = idempotency.Do(t.Context(), mw, idempotency.Call{Name: "count", Scope: "scope", Key: rand.Text()}, func(ctx context.Context) (bool, error) {
			tx, err := sqlstore.Tx(ctx)
			requireNoError(t, err)
			requireNoError(t, tx.QueryRowContext(ctx, "SELECT count(*) FROM ledger").Scan(&before))
			execSQL(t, l.db, insertRowSQL, "concurrent")
			return true, tx.QueryRowContext(ctx, "SELECT count(*) FROM ledger").Scan(&after)
		})
		if after-before != expected || err != nil {
			t.Errorf("%v: got %d concurrent rows and error %v, expected %d", level, after-before, err, expected)
		}
	}
}

func testSnapshotIsolation(t *testing.T, d database) {
	if os.Getenv(testserver.MySQLProgram) != "" {
		t.Skip("only MariaDB has innodb_snapshot_isolation")
	}
	d.dsn += "?innodb_snapshot_isolation=ON"
	testRenewalDuringTransaction(t, d)
	for _, test := range []func(*testing.T, database){testTransactorContract, testSteps} {
		execSQL(t, d.openDB(t), "DROP TABLE ledger, idempotency_records")
		test(t, d)
	}
}

func testBrokenBegin(t *testing.T, d database) {
	db := d.openBreakingDB(t, "XA START")
	st, err := d.tryOpenStore(t, db, sqlstore.Config{})
	requireNoError(t, err)
	if _, _, err := st.OneTransaction(sql.LevelDefault).Begin(t.Context(), nil); !errors.Is(err, driver.ErrBadConn) {
		t.Errorf("Begin: got %v, expected driver.ErrBadConn", err)
	}
}
