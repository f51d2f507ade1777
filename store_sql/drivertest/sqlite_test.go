package drivertest

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/record"
	"github.com/idempotency/idempotency/internal/testing/ruletest"
	"github.com/idempotency/idempotency/internal/testing/testserver"
	"github.com/idempotency/idempotency/store"
	sqlstore "github.com/idempotency/idempotency/store_sql"
)

func TestSQLite(t *testing.T) {
	t.Parallel()
	t.Run("rules", func(t *testing.T) { testRules(t, newSQLiteDatabase(t)) })
	runConcurrently(t, newSQLiteDatabase, listTests(map[string]func(*testing.T, database){
		"settings that lose records are rejected": testSQLiteSettings,
		"a DSN that leaves WAL mode is rejected":  testJournalModeInDSN,
		"an extension outlasts the record's TTL":  testExtensionOfExpiredRecords,
		"Begin blocks no swap while it waits":     testTransactionWithExhaustedPool,
		"the store flushes its commits":           testSynchronous,
		"a replay does not wait for the lock":     testReplayDuringTransaction,
	}))
	t.Run("long transactions abandon no run", func(t *testing.T) { testLongTransactions(t, newSQLiteDatabase(t)) })
}

func testSQLiteSettings(t *testing.T, d database) {
	for dsn, expected := range map[string]string{
		":memory:":                                 "open a file",
		"file:name?mode=memory":                    "open a file",
		d.dsn + "&_pragma=synchronous(OFF)":        "set it to NORMAL or FULL",
		d.dsn + "&_pragma=journal_mode(OFF)":       "set it to WAL",
		d.dsn + "&_pragma=journal_mode(MEMORY)":    "set it to WAL",
		d.dsn + "&_pragma=locking_mode(EXCLUSIVE)": "remove that setting",
	} {
		db := database{d.driver, dsn}.openDB(t)
		_, err := d.tryOpenStore(t, db, sqlstore.Config{})
		expectErrorContaining(t, err, expected)
		if isNotDurable := strings.HasPrefix(expected, "set it"); errors.Is(err, sqlstore.ErrNotDurable) != isNotDurable {
			t.Errorf("%s: got %v, expected errors.Is(err, ErrNotDurable) = %v", dsn, err, isNotDurable)
		}
		requireNoError(t, db.Close())
	}
	d.dsn += "&_pragma=synchronous(OFF)"
	expectSwap(t, d.openStore(t, sqlstore.Config{DangerouslyAllowDataLoss: true}), newWrite(time.Hour), true)
}

func testJournalModeInDSN(t *testing.T, d database) {
	expectRejection := func(journalMode string) {
		db := database{d.driver, d.dsn + "&_pragma=journal_mode(" + journalMode + ")"}.openDB(t)
		_, err := d.tryOpenStore(t, db, sqlstore.Config{})
		expectErrorContaining(t, err, "remove journal_mode from the DSN")
		requireNoError(t, db.Close())
	}
	expectRejection("DELETE")
	expectRejection("TRUNCATE")
	expectSwap(t, database{d.driver, d.dsn + "&_pragma=journal_mode(WAL)"}.openStore(t, sqlstore.Config{}), newWrite(time.Hour), true)
	expectRejection("DELETE") // while that store has the file open
}

// testExtensionOfExpiredRecords checks records that only their extensions keep unexpired.
func testExtensionOfExpiredRecords(t *testing.T, d database) {
	const recordCount = 20 // enough for batches
	db, st := d.openLimitedStore(t, 0)
	renewals := make([]store.Write, recordCount)
	for i := range renewals {
		w := newWrite(time.Millisecond)
		expectSwap(t, st, w, true)
		w.Old = w.New.Version
		w.New.TTL = time.Hour
		w.Purpose = store.Renew
		renewals[i] = w
	}
	forEachRenewal := func(f func(store.Write)) {
		var wg sync.WaitGroup
		for _, renewal := range renewals {
			wg.Go(func() { f(renewal) })
		}
		wg.Wait()
	}
	expectSwap(t, st, newWrite(time.Millisecond), true) // for the sweep to delete

	tx, _, err := st.OneTransaction(sql.LevelDefault).Begin(t.Context(), nil)
	requireNoError(t, err)
	forEachRenewal(func(renewal store.Write) { expectSwapError(t, st, renewal) })
	for _, renewal := range renewals {
		testserver.WaitUntil(t, "the extension", func() error {
			if _, found, err := st.Get(t.Context(), renewal.Key); !found {
				return fmt.Errorf("got no record and error %w", err)
			}
			return nil
		})
	}
	tx.Rollback(t.Context())

	d.openStore(t, sqlstore.Config{SweepInterval: 10 * time.Millisecond})
	waitForRowCount(t, db, recordCount)
	expectCommit(t, st, newWriteAt(renewals[0].Key), false)
	forEachRenewal(func(renewal store.Write) {
		duplicate := newWriteAt(renewal.Key)
		expectSwap(t, st, duplicate, false)
		duplicate.Old = newWrite(0).New.Version
		expectSwap(t, st, duplicate, false)
		renewal.New.TTL = 3 * time.Hour
		expectSwap(t, st, renewal, true)
		if got, _, err := st.Get(t.Context(), renewal.Key); got.Version != renewal.Old || got.TTL < 2*time.Hour {
			t.Errorf("Get: got %+v and error %v, expected %+v", got, err, renewal.New)
		}
	})
}

func testSynchronous(t *testing.T, d database) {
	const normal, full = 1, 2
	d.dsn += "&_pragma=synchronous(NORMAL)"
	l := newLedger(t, d)
	var got int
	l.newService(idempotency.Config{}, func(ctx context.Context) error {
		tx, err := sqlstore.Tx(ctx)
		requireNoError(t, err)
		return tx.QueryRowContext(ctx, "PRAGMA synchronous").Scan(&got)
	}).Post("key", "{}").Expect(t, "201")
	requireNoError(t, l.store.Close())
	if applicationValue := queryInt(t, l.db, "PRAGMA synchronous"); got != full || applicationValue != normal {
		t.Errorf("got synchronous = %d in the store and %d in the application, expected %d and %d", got, applicationValue, full, normal)
	}
}

// startBlockedRun returns when a request with key has reached a handler that calls
// beforeBlocking and then blocks. finishRun unblocks it, and checks its response.
func startBlockedRun(t *testing.T, cfg idempotency.Config, key string, beforeBlocking func(context.Context) error) (finishRun func()) {
	blocker := ruletest.NewBlockingHandler(t)
	responses := ruletest.NewService(t, cfg, func(w http.ResponseWriter, r *http.Request) {
		if err := beforeBlocking(r.Context()); err != nil {
			t.Error(err)
		}
		blocker.ServeHTTP(w, r)
	}).ServeAsync(ruletest.NewRequest(key, "{}"))
	t.Cleanup(blocker.Unblock) // before the service's shutdown
	select {
	case <-blocker.Entered:
	case response := <-responses:
		t.Fatalf("got %v, expected the request to reach the handler", response)
	}
	return func() {
		blocker.Unblock()
		(<-responses).Expect(t, "201")
	}
}

func testReplayDuringTransaction(t *testing.T, d database) {
	l := newLedger(t, d)
	replicas := []*ruletest.Service{
		ruletest.NewService(t, idempotency.Config{Store: l.store, StoreTimeout: time.Minute}, nil),
		ruletest.NewService(t, idempotency.Config{Store: d.openStore(t, sqlstore.Config{}), StoreTimeout: time.Minute}, nil),
	}
	first := replicas[0].Post("done", "{}").Expect(t, "201")
	cfg := idempotency.Config{Store: l.store.OneTransaction(sql.LevelDefault), StoreTimeout: time.Minute}
	finishRun := startBlockedRun(t, cfg, "blocked", func(ctx context.Context) error { return insertRow(ctx, "order") })

	var newKeyResponses []<-chan ruletest.Response
	for i := range 40 {
		replica := replicas[i%2]
		newKeyResponses = append(newKeyResponses, replica.ServeAsync(ruletest.NewRequest(fmt.Sprint("new", i), "{}")))
		if i%10 > 7 {
			replica.Post("done", "{}").ExpectReplayOf(t, first)
		}
	}
	finishRun()
	for _, responses := range newKeyResponses {
		(<-responses).Expect(t, "201")
	}
}

// testLongTransactions holds the write lock twice, each time for longer than a lease, while
// another process looks at the runs. Between the two, a lease is marked as lapsed.
func testLongTransactions(t *testing.T, d database) {
	const lease = time.Second
	l := newLedger(t, d)
	cfg := idempotency.Config{Store: l.store, Lease: lease, StoreTimeout: lease}
	finishPlainRun := startBlockedRun(t, cfg, "plain", func(context.Context) error { return nil })
	observer := ruletest.NewService(t, idempotency.Config{Store: d.openStore(t, sqlstore.Config{SweepInterval: lease / 10}), StoreTimeout: lease}, nil)
	expectRunning := func(keys ...string) {
		for start := time.Now(); time.Since(start) < 2*lease; time.Sleep(lease / 10) {
			for _, key := range keys {
				got, err := observer.Lookup(t.Context(), ruletest.Caller, key)
				if err != nil || got.State == idempotency.StateAbandoned {
					t.Errorf("Lookup(%s): got state %s and error %v, expected a run in progress", key, got.State, err)
					return
				}
			}
		}
	}

	cfg.Store = l.store.OneTransaction(sql.LevelDefault)
	finishTxRun := startBlockedRun(t, cfg, "transaction", func(ctx context.Context) error { return insertRow(ctx, "order") })
	expectRunning("plain", "transaction")
	finishTxRun()
	l.expectRowCount("order", 1)

	markLapsed(t, l.store, "plain")
	applicationTx, err := l.db.BeginTx(t.Context(), nil)
	requireNoError(t, err)
	_, err = applicationTx.ExecContext(t.Context(), insertRowSQL, "migration")
	requireNoError(t, err)
	expectRunning("plain")
	requireNoError(t, applicationTx.Commit())
	finishPlainRun()

	waitForRowCount(t, database{d.driver, strings.Replace(d.dsn, "?", "-leases?", 1)}.openDB(t), 0)
}

// markLapsed starts the grace period of key's run, as a reader does that finds its lease expired.
func markLapsed(t *testing.T, st store.Store, key string) {
	id := record.HashKey(ruletest.Caller, key)
	stored, _, err := st.Get(t.Context(), id)
	requireNoError(t, err)
	var decoded record.Record
	requireNoError(t, decoded.Decode(stored))
	lapsed := store.Record{Version: store.Version(decoded.Version.Next(record.Lapsed)), Data: stored.Data, TTL: decoded.StoreTTL(record.Lapsed)}
	expectSwap(t, st, store.Write{Key: id, Old: stored.Version, New: lapsed}, true)
}
