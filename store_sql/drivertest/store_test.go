package drivertest

import (
	"context"
	"crypto/rand"
	"database/sql"
	"fmt"
	"maps"
	"sync"
	"testing"
	"time"

	"github.com/idempotency/idempotency/internal/testing/ruletest"
	"github.com/idempotency/idempotency/internal/testing/testserver"
	"github.com/idempotency/idempotency/store"
	sqlstore "github.com/idempotency/idempotency/store_sql"
)

// listTests returns the tests of both dialects, and dialectTests.
func listTests(dialectTests map[string]func(*testing.T, database)) map[string]func(*testing.T, database) {
	tests := map[string]func(*testing.T, database){
		"replicas create the table concurrently": testConcurrentTableCreation,
		"an unrelated table is rejected":         testUnrelatedTable,
		"an unmanaged store creates no table":    testUnmanagedStore,
		"replicas sweep only what has expired":   testSweep,
		"an exhausted pool stalls nothing":       testExhaustedPool,
		"a conflict fails no other write":        testConflictInBatch,

		"transactions satisfy the contract":            testTransactorContract,
		"writes commit with their record":              testOneTransaction,
		"a commit replaces an expired record":          testCommitOverExpiredRecord,
		"each step commits once":                       testSteps,
		"a handler cannot end its transaction":         testHandlerCannotEndTransaction,
		"an interrupted statement commits nothing":     testInterruptedStatement,
		"a leaked handle loses access":                 testLeakedHandle,
		"transactions leave the store its connections": testTransactionLimit,
		"a renewal does not fail a transaction":        testRenewalDuringTransaction,
	}
	maps.Copy(tests, dialectTests)
	return tests
}

func testRules(t *testing.T, d database) {
	cfg := sqlstore.Config{Table: "select", SweepInterval: 50 * time.Millisecond}
	ruletest.RunStoreRules(t, d.openStore(t, cfg), d.openStore(t, cfg))
}

func TestNewReportsEveryInvalidField(t *testing.T) {
	_, err := sqlstore.NewSQLite(t.Context(), nil, sqlstore.Config{Table: "a`b", SweepInterval: -1})
	expectErrorContaining(t, err, "db is nil", "Config.Table", "Config.SweepInterval")
}

func newWrite(ttl time.Duration) store.Write {
	w := store.Write{New: store.Record{Data: []byte(rand.Text()), TTL: ttl}}
	rand.Read(w.Key[:])
	rand.Read(w.New.Version[:])
	return w
}

// newWriteAt returns a create of key, with a TTL of an hour.
func newWriteAt(key store.Key) store.Write {
	return store.Write{Key: key, New: newWrite(time.Hour).New}
}

func expectSwap(t *testing.T, st store.Store, w store.Write, expected bool) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	if _, swapped, err := st.Swap(ctx, w); swapped != expected || err != nil {
		t.Errorf("Swap: got swapped = %v and error %v, expected swapped = %v", swapped, err, expected)
	}
}

func testConcurrentTableCreation(t *testing.T, d database) {
	var wg sync.WaitGroup
	for range 6 {
		db := d.openDB(t)
		wg.Go(func() {
			st, err := d.tryOpenStore(t, db, sqlstore.Config{})
			if err != nil {
				t.Error(err)
				return
			}
			expectSwap(t, st, newWrite(time.Hour), true)
		})
	}
	wg.Wait()
}

func testUnrelatedTable(t *testing.T, d database) {
	db := d.openDB(t)
	execSQL(t, db, "CREATE TABLE orders (id INTEGER, expires_at INTEGER)")
	_, err := d.tryOpenStore(t, db, sqlstore.Config{Table: "orders"})
	expectErrorContaining(t, err, "use table orders")
}

func testUnmanagedStore(t *testing.T, d database) {
	cfg := sqlstore.Config{Unmanaged: true}
	for range 2 { // the second call shows that the first did not create the table
		_, err := d.tryOpenStore(t, d.openDB(t), cfg)
		expectErrorContaining(t, err, "there is no table idempotency_records")
	}
	w := newWrite(time.Hour)
	expectSwap(t, d.openStore(t, sqlstore.Config{}), w, true)
	if record, _, err := d.openStore(t, cfg).Get(t.Context(), w.Key); record.Version != w.New.Version {
		t.Errorf("Get: got version %x and error %v, expected %x", record.Version, err, w.New.Version)
	}
}

func testSweep(t *testing.T, d database) {
	const unexpiredCount = 60
	st := d.openStore(t, sqlstore.Config{SweepInterval: time.Hour})
	var wg sync.WaitGroup
	for range unexpiredCount {
		wg.Go(func() {
			expectSwap(t, st, newWrite(time.Hour), true)
			for range 10 { // more rows in total than one statement deletes
				expectSwap(t, st, newWrite(time.Millisecond), true)
			}
		})
	}
	wg.Wait()
	for range 2 {
		d.openStore(t, sqlstore.Config{SweepInterval: 10 * time.Millisecond})
	}
	waitForRowCount(t, d.openDB(t), unexpiredCount)
}

func waitForRowCount(t *testing.T, db *sql.DB, expected int) {
	testserver.WaitUntil(t, "the sweep", func() error {
		if rowCount := queryInt(t, db, "SELECT count(*) FROM idempotency_records"); rowCount != expected {
			return fmt.Errorf("got %d rows, expected %d", rowCount, expected)
		}
		return nil
	})
}

// testConflictInBatch mixes writes and renewals that match their records with some that do not.
func testConflictInBatch(t *testing.T, d database) {
	st := d.openStore(t, sqlstore.Config{})
	var wg sync.WaitGroup
	for i := range 60 {
		wg.Go(func() {
			first := newWrite(time.Hour)
			expectSwap(t, st, first, true)
			second := newWrite(time.Duration(2+i%4) * time.Hour)
			second.Key = first.Key
			second.Old = newWrite(0).New.Version
			matches := i%3 > 0
			if matches {
				second.Old = first.New.Version
			}
			if i%2 == 0 {
				second.Purpose = store.Renew
				second.New.Version = second.Old
				second.New.Data = first.New.Data
			}
			expectSwap(t, st, second, matches)

			expected := first.New
			if matches {
				expected = second.New
			}
			got, _, err := st.Get(t.Context(), first.Key)
			if got.Version != expected.Version || string(got.Data) != string(expected.Data) || (got.TTL-expected.TTL).Abs() > 10*time.Minute {
				t.Errorf("Get: got %+v and error %v, expected %+v", got, err, expected)
			}
		})
	}
	wg.Wait()
}
