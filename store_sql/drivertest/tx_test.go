package drivertest

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"net/http"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/testing/ruletest"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/storetest"
	sqlstore "github.com/idempotency/idempotency/store_sql"
)

const insertRowSQL = "INSERT INTO ledger VALUES (?)"

// A ledger is a table that handlers write to, and a store on its database.
type ledger struct {
	*testing.T
	db    *sql.DB
	store *sqlstore.Store
}

func newLedger(t *testing.T, d database) ledger {
	return d.newLedgerOn(t, d.openDB(t))
}

func (d database) newLedgerOn(t *testing.T, db *sql.DB) ledger {
	st, err := d.tryOpenStore(t, db, sqlstore.Config{})
	requireNoError(t, err)
	execSQL(t, db, "CREATE TABLE ledger (name VARCHAR(100) NOT NULL)")
	return ledger{t, db, st}
}

// newService returns a service whose handler responds with 500 if handle fails, and otherwise with 201.
func (l ledger) newService(cfg idempotency.Config, handle func(context.Context) error) *ruletest.Service {
	cfg.Store = l.store.OneTransaction(sql.LevelDefault)
	cfg.StoreTimeout = time.Minute // tolerates a loaded machine
	return ruletest.NewService(l.T, cfg, func(w http.ResponseWriter, r *http.Request) {
		if err := handle(r.Context()); err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
			return
		}
		ruletest.CreateOrder(w, r)
	})
}

func (l ledger) expectRowCount(name string, expected int) {
	l.Helper()
	if got := queryInt(l, l.db, "SELECT count(*) FROM ledger WHERE name = ?", name); got != expected {
		l.Errorf("got %d rows named %s, expected %d", got, name, expected)
	}
}

func execInTx(ctx context.Context, query string, args ...any) error {
	tx, err := sqlstore.Tx(ctx)
	if err == nil {
		_, err = tx.ExecContext(ctx, query, args...)
	}
	return err
}

func insertRow(ctx context.Context, name string) error { return execInTx(ctx, insertRowSQL, name) }

func testTransactorContract(t *testing.T, d database) {
	l := newLedger(t, d)
	storetest.RunTransactor(t, l.store.OneTransaction(sql.LevelDefault), d.openStore(t, sqlstore.Config{}), storetest.Handler{
		Write: insertRow,
		Count: func(ctx context.Context, name string) (count int, err error) {
			err = l.db.QueryRowContext(ctx, "SELECT count(*) FROM ledger WHERE name = ?", name).Scan(&count)
			return count, err
		},
	})
}

func testOneTransaction(t *testing.T, d database) {
	l := newLedger(t, d)
	var handlerErr error
	s := l.newService(idempotency.Config{}, func(ctx context.Context) error { return errors.Join(insertRow(ctx, "order"), handlerErr) })

	handlerErr = errors.New("declined")
	s.Post("key", "{}").Expect(t, "500")
	l.expectRowCount("order", 0)
	handlerErr = nil
	first := s.Post("key", "{}").Expect(t, "201")
	s.Post("key", "{}").ExpectReplayOf(t, first)
	l.expectRowCount("order", 1)
	s.Post("", "{}").Expect(t, "201")
	l.expectRowCount("order", 2)

	var wg sync.WaitGroup
	for i := range 60 {
		wg.Go(func() { s.PostWhile(strconv.Itoa(i/2), "{}", ruletest.InProgress) })
	}
	wg.Wait()
	l.expectRowCount("order", 32)
}

func expectCommit(t *testing.T, st *sqlstore.Store, w store.Write, expected bool) {
	t.Helper()
	tx, _, err := st.OneTransaction(sql.LevelDefault).Begin(t.Context(), nil)
	requireNoError(t, err)
	defer tx.Rollback(t.Context())
	if _, committed, err := tx.Commit(t.Context(), &w); committed != expected || err != nil {
		t.Errorf("Commit: got committed = %v and error %v, expected committed = %v", committed, err, expected)
	}
}

func testCommitOverExpiredRecord(t *testing.T, d database) {
	st := d.openStore(t, sqlstore.Config{SweepInterval: time.Hour})
	expired := newWrite(time.Millisecond)
	expectSwap(t, st, expired, true)
	time.Sleep(5 * time.Millisecond)
	expectCommit(t, st, newWriteAt(expired.Key), true)
	expectCommit(t, st, newWriteAt(expired.Key), false)
}

func testSteps(t *testing.T, d database) {
	l := newLedger(t, d)
	names := []string{"reserve", "charge", "pack", "ship"}
	var shipErr error
	runStep := func(ctx context.Context, name string) error {
		_, err := idempotency.Step(ctx, name, func(ctx context.Context) (bool, error) {
			err := insertRow(ctx, name)
			if name == "ship" {
				err = errors.Join(err, shipErr)
			}
			return true, err
		})
		return err
	}
	s := l.newService(idempotency.Config{}, func(ctx context.Context) error {
		var group errgroup.Group
		for _, name := range names[:3] {
			group.Go(func() error { return runStep(ctx, name) })
		}
		if err := group.Wait(); err != nil {
			return err
		}
		return runStep(ctx, "ship")
	})

	shipErr = errors.New("no courier")
	s.Post("key", "{}").Expect(t, "500")
	l.expectRowCount("charge", 1)
	l.expectRowCount("ship", 0)
	shipErr = nil
	s.Post("key", "{}").Expect(t, "201")
	for _, name := range names {
		l.expectRowCount(name, 1)
	}
}

// testHandlerCannotEndTransaction runs handlers that ignore the result of a statement
// that would end their transaction. Both of their rows must commit with the record, or neither.
func testHandlerCannotEndTransaction(t *testing.T, d database) {
	l := newLedger(t, d)
	queries := []string{"COMMIT", "ROLLBACK", "BEGIN", "CREATE TABLE other (id INTEGER)", "LOCK TABLES ledger WRITE", "SET autocommit = 1"}
	if d.isSQLite() {
		queries = []string{"COMMIT", "END", "ROLLBACK", "ROLLBACK; BEGIN", "INSERT OR ROLLBACK INTO ledger VALUES (NULL)", "ROLLBACK; INSERT INTO ledger VALUES ('stray')"}
	}
	for i, query := range queries {
		for _, handlerErr := range []error{errors.New("declined"), nil} {
			key := fmt.Sprintf("%d-%t", i, handlerErr == nil)
			response := l.newService(idempotency.Config{}, func(ctx context.Context) error {
				requireNoError(t, insertRow(ctx, key))
				_ = execInTx(ctx, query)
				_ = insertRow(ctx, key)
				return handlerErr
			}).Post(key, "{}")
			expected := 0
			if response.Status == http.StatusCreated {
				expected = 2
			}
			if got := queryInt(t, l.db, "SELECT count(*) FROM ledger WHERE name = ?", key); got != expected {
				t.Errorf("%s: got %d rows after the response %v, expected %d", query, got, response, expected)
			}
		}
	}
	l.expectRowCount("stray", 0)
	l.newService(idempotency.Config{}, func(ctx context.Context) error { return insertRow(ctx, "next") }).Post("next", "{}").Expect(t, "201")
	l.expectRowCount("next", 1)
}

// testInterruptedStatement runs a handler that continues after one of its statements has timed out.
func testInterruptedStatement(t *testing.T, d database) {
	l := newLedger(t, d)
	slowQuery := "INSERT INTO ledger SELECT SLEEP(1)"
	if d.isSQLite() {
		slowQuery = "WITH RECURSIVE endless (n) AS (VALUES (1) UNION ALL SELECT n + 1 FROM endless) INSERT INTO ledger SELECT n FROM endless WHERE n < 0"
	}
	isFirstRun := true
	s := l.newService(idempotency.Config{}, func(ctx context.Context) error {
		tx, err := sqlstore.Tx(ctx)
		requireNoError(t, err)
		stmt, err := tx.PrepareContext(ctx, insertRowSQL)
		requireNoError(t, err)
		_, _ = stmt.ExecContext(ctx, "order")
		if isFirstRun {
			timeoutCtx, cancel := context.WithTimeout(ctx, 200*time.Millisecond)
			defer cancel()
			_, err := tx.ExecContext(timeoutCtx, slowQuery)
			if err == nil {
				t.Error("the slow statement: got no error, expected a timeout")
			}
		}
		_, _ = stmt.ExecContext(ctx, "order")
		return nil
	})
	s.Post("key", "{}").Expect(t, ruletest.StoreUnavailable)
	l.expectRowCount("order", 0)
	isFirstRun = false
	s.Post("key", "{}").Expect(t, "201")
	l.expectRowCount("order", 2)
}

func testLeakedHandle(t *testing.T, d database) {
	l := newLedger(t, d)
	var tx *sqlstore.Handle
	var stmt *sql.Stmt
	s := l.newService(idempotency.Config{}, func(ctx context.Context) (err error) {
		requireNoError(t, errors.Join(insertRow(ctx, "order"), insertRow(ctx, "order")))
		tx, err = sqlstore.Tx(ctx)
		requireNoError(t, err)
		stmt, err = tx.PrepareContext(ctx, insertRowSQL)
		requireNoError(t, err)
		_, err = tx.QueryContext(context.WithoutCancel(ctx), "SELECT name FROM ledger") // the rows are never closed
		return err
	})
	for i := range 3 {
		s.Post(strconv.Itoa(i), "{}").Expect(t, "201")
		if _, err := tx.ExecContext(t.Context(), insertRowSQL, "order"); !errors.Is(err, sql.ErrTxDone) {
			t.Errorf("ExecContext after the handler returned: got %v, expected sql.ErrTxDone", err)
		}
		if _, err := stmt.ExecContext(t.Context(), "order"); err == nil {
			t.Error("Stmt.ExecContext after the handler returned: got nil, expected an error")
		}
	}
	l.expectRowCount("order", 6)
}

// testRenewalDuringTransaction keeps a transaction with a snapshot open for several renewal intervals.
func testRenewalDuringTransaction(t *testing.T, d database) {
	l := newLedger(t, d)
	const lease = 400 * time.Millisecond
	l.newService(idempotency.Config{Lease: lease}, func(ctx context.Context) error {
		err := execInTx(ctx, "SELECT count(*) FROM ledger")
		time.Sleep(lease)
		return errors.Join(err, insertRow(ctx, "order"))
	}).Post("key", "{}").Expect(t, "201")
	l.expectRowCount("order", 1)
}

// testTransactionLimit blocks more transactional handlers than the pool has connections.
func testTransactionLimit(t *testing.T, d database) {
	const maxConns, maxTransactions = 6, 3
	db := d.openDB(t)
	db.SetMaxOpenConns(maxConns)
	l := d.newLedgerOn(t, db)
	var openCount atomic.Int64
	s := l.newService(idempotency.Config{}, func(ctx context.Context) error {
		err := insertRow(ctx, "order")
		if count := openCount.Add(1); count > maxTransactions {
			t.Errorf("got %d open transactions, expected at most %d", count, maxTransactions)
		}
		defer openCount.Add(-1)
		time.Sleep(50 * time.Millisecond)
		return err
	})
	var wg sync.WaitGroup
	for i := range 2 * maxConns {
		wg.Go(func() { s.Post(strconv.Itoa(i), "{}", "Caller", strconv.Itoa(i)).Expect(t, "201") })
	}
	wg.Wait()
	l.expectRowCount("order", 2*maxConns)
}

func TestTxFailsOutsideATransactionalRoute(t *testing.T) {
	_, err := sqlstore.Tx(t.Context())
	expectErrorContaining(t, err, "OneTransaction")
}
