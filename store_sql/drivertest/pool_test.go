package drivertest

import (
	"bytes"
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-sql-driver/mysql"
	"golang.org/x/sync/errgroup"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/testing/ruletest"
	"github.com/idempotency/idempotency/internal/testing/testserver"
	"github.com/idempotency/idempotency/store"
	sqlstore "github.com/idempotency/idempotency/store_sql"
)

// openLimitedStore returns a store that does not sweep, on a *sql.DB with maxConns connections.
func (d database) openLimitedStore(t *testing.T, maxConns int) (*sql.DB, *sqlstore.Store) {
	db := d.openDB(t)
	db.SetMaxOpenConns(maxConns)
	st, err := d.tryOpenStore(t, db, sqlstore.Config{SweepInterval: time.Hour})
	requireNoError(t, err)
	return db, st
}

// routeThroughProxy returns d, a MySQL database, at the address that startProxy returns.
func (d database) routeThroughProxy(t *testing.T, startProxy func(serverAddr string) string) database {
	cfg, err := mysql.ParseDSN(d.dsn)
	requireNoError(t, err)
	cfg.Addr = startProxy(cfg.Addr)
	return database{d.driver, cfg.FormatDSN()}
}

// openBreakingDB returns a *sql.DB on which the first statement with queryPrefix fails with driver.ErrBadConn.
func (d database) openBreakingDB(t *testing.T, queryPrefix string) *sql.DB {
	connector, err := d.openDB(t).Driver().(driver.DriverContext).OpenConnector(d.dsn)
	requireNoError(t, err)
	db := sql.OpenDB(&breakingConnector{Connector: connector, queryPrefix: queryPrefix})
	t.Cleanup(func() { db.Close() })
	return db
}

type breakingConnector struct {
	driver.Connector
	queryPrefix string
	hasFailed   atomic.Bool
}

func (c *breakingConnector) Connect(ctx context.Context) (driver.Conn, error) {
	conn, err := c.Connector.Connect(ctx)
	return breakingConn{conn, c}, err
}

type breakingConn struct {
	driver.Conn
	connector *breakingConnector
}

func (c breakingConn) ExecContext(ctx context.Context, query string, args []driver.NamedValue) (driver.Result, error) {
	if strings.HasPrefix(query, c.connector.queryPrefix) && !c.connector.hasFailed.Swap(true) {
		return nil, driver.ErrBadConn
	}
	return c.Conn.(driver.ExecerContext).ExecContext(ctx, query, args)
}

// exhaustPool holds every free connection of db, and each that becomes free, until release is called.
func exhaustPool(t *testing.T, db *sql.DB) (release func()) {
	const waiterCount = 20
	ctx, cancel := context.WithCancel(t.Context())
	var handlers sync.WaitGroup
	before := db.Stats()
	for range before.MaxOpenConnections - before.InUse + waiterCount {
		handlers.Go(func() {
			if conn, err := db.Conn(ctx); err == nil {
				<-ctx.Done()
				conn.Close()
			}
		})
	}
	testserver.WaitUntil(t, "handlers to wait for connections", func() error {
		if stats := db.Stats(); stats.WaitCount < before.WaitCount+waiterCount {
			return fmt.Errorf("got %+v", stats)
		}
		return nil
	})
	release = func() { cancel(); handlers.Wait() }
	t.Cleanup(release)
	return release
}

func waitForConnsInUse(t *testing.T, db *sql.DB, expected int) {
	testserver.WaitUntil(t, "the reserved connections", func() error {
		if count := db.Stats().InUse; count != expected {
			return fmt.Errorf("got %d in use, expected %d", count, expected)
		}
		return nil
	})
}

// expectSwapError expects a swap with a short timeout to fail.
func expectSwapError(t *testing.T, st store.Store, w store.Write) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
	defer cancel()
	if _, _, err := st.Swap(ctx, w); err == nil {
		t.Error("Swap: got no error, expected one")
	}
}

func testExhaustedPool(t *testing.T, d database) {
	db := d.openDB(t)
	db.SetMaxOpenConns(1)
	_, err := d.tryOpenStore(t, db, sqlstore.Config{})
	expectErrorContaining(t, err, "at least 4 to SetMaxOpenConns")

	db, st := d.openLimitedStore(t, 4)
	releasePool := exhaustPool(t, db)
	s := ruletest.NewService(t, idempotency.Config{Store: st, StoreTimeout: time.Minute}, nil)
	var wg sync.WaitGroup
	for i := range 50 {
		wg.Go(func() { s.Post(fmt.Sprint(i), "{}").Expect(t, "201") })
	}
	wg.Wait()

	requireNoError(t, st.Close())
	releasePool()
	waitForConnsInUse(t, db, 0)
}

func testSilentConnections(t *testing.T, d database) {
	var proxy *testserver.SilentProxy
	_, st := d.routeThroughProxy(t, func(addr string) string {
		proxy = testserver.NewSilentProxy(t, addr)
		return proxy.Addr
	}).openLimitedStore(t, 8)
	proxy.SilenceConnections()
	expectSwapError(t, st, newWrite(time.Hour))

	// The queue would retry a swap on a silent connection after 10 seconds.
	ctx, cancel := context.WithTimeout(t.Context(), 9*time.Second)
	defer cancel()
	var swaps errgroup.Group
	for range 20 {
		swaps.Go(func() error {
			_, _, err := st.Swap(ctx, newWrite(time.Hour))
			return err
		})
	}
	requireNoError(t, swaps.Wait())
}

// testSpareConnections loses one connection to a reset and one to a slow server, while
// waiting handlers take every slot that becomes free. It then loses them all.
func testSpareConnections(t *testing.T, d database) {
	var proxy *testserver.FaultProxy
	db, st := d.routeThroughProxy(t, func(addr string) string {
		proxy = testserver.NewFaultProxy(t, addr)
		return proxy.Addr
	}).openLimitedStore(t, 8)
	releasePool := exhaustPool(t, db)

	var isDropped atomic.Bool
	proxy.Set(func(_ bool, chunk []byte) bool {
		return !bytes.Contains(chunk, []byte("INSERT")) || isDropped.Swap(true)
	})
	expectSwap(t, st, newWrite(time.Hour), true)
	if !isDropped.Load() {
		t.Error("the proxy closed no connection")
	}

	resumed := make(chan struct{})
	proxy.Set(func(bool, []byte) bool { <-resumed; return true })
	expectSwapError(t, st, newWrite(time.Hour))
	close(resumed)
	expectSwap(t, st, newWrite(time.Hour), true)

	releasePool()
	waitForConnsInUse(t, db, 4)
	proxy.Set(func(bool, []byte) bool { return false })
	testserver.WaitUntil(t, "every connection to close", func() error {
		expectSwapError(t, st, newWrite(time.Hour))
		if count := db.Stats().InUse; count > 0 {
			return fmt.Errorf("%d are in use", count)
		}
		return nil
	})
	proxy.Set(nil)
	waitForConnsInUse(t, db, 4)
}

// testTransactionWithExhaustedPool begins a transaction on its reserved connection. That
// breaks, so the next transaction must wait for another.
func testTransactionWithExhaustedPool(t *testing.T, d database) {
	db := d.openBreakingDB(t, "SAVEPOINT")
	db.SetMaxOpenConns(8)
	l := d.newLedgerOn(t, db)
	releasePool := exhaustPool(t, db)
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	if _, _, err := l.store.OneTransaction(sql.LevelDefault).Begin(ctx, nil); !errors.Is(err, driver.ErrBadConn) {
		t.Fatalf("Begin: got %v, expected driver.ErrBadConn", err)
	}

	entered := make(chan struct{})
	responses := l.newService(idempotency.Config{}, func(ctx context.Context) error {
		close(entered)
		return insertRow(ctx, "order")
	}).ServeAsync(ruletest.NewRequest("waiting", "{}"))
	<-entered
	time.Sleep(100 * time.Millisecond) // lets the handler reach its wait
	expectSwap(t, l.store, newWrite(time.Hour), true)
	releasePool()
	(<-responses).Expect(t, "201")
	l.expectRowCount("order", 1)
}
