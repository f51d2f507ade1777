package drivertest

import (
	"context"
	"crypto/rand"
	"database/sql"
	"fmt"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/go-sql-driver/mysql"
	_ "github.com/ncruces/go-sqlite3/driver"

	"github.com/idempotency/idempotency/internal/testing/testserver"
	sqlstore "github.com/idempotency/idempotency/store_sql"
)

const sqliteDriver = "sqlite3"

func init() { _ = mysql.SetLogger(&mysql.NopLogger{}) }

// A database is a SQLite file or a MySQL database.
type database struct{ driver, dsn string }

func newSQLiteDatabase(tb testing.TB) database {
	return database{sqliteDriver, "file:" + filepath.Join(tb.TempDir(), "test.db") + "?_pragma=busy_timeout(60000)"}
}

func newMySQLDatabase(addr string) database { return database{"mysql", testserver.MySQLDSN(addr)} }

// createDatabase returns an empty database on the server at addr.
func createDatabase(tb testing.TB, addr string) database {
	server := newMySQLDatabase(addr)
	suffix := "é" + rand.Text() // the store's connections use another character set
	execSQL(tb, server.openDB(tb), "CREATE DATABASE test"+suffix)
	return database{server.driver, server.dsn + suffix}
}

func (d database) isSQLite() bool { return d.driver == sqliteDriver }

func (d database) openDB(tb testing.TB) *sql.DB {
	tb.Helper()
	db, err := sql.Open(d.driver, d.dsn)
	requireNoError(tb, err)
	tb.Cleanup(func() { db.Close() })
	return db
}

func (d database) tryOpenStore(tb testing.TB, db *sql.DB, cfg sqlstore.Config) (*sqlstore.Store, error) {
	newStore := sqlstore.NewMySQL
	if d.isSQLite() {
		newStore = sqlstore.NewSQLite
	}
	st, err := newStore(tb.Context(), db, cfg)
	if err == nil {
		tb.Cleanup(func() { st.Close() })
	}
	return st, err
}

// openStore returns a store on a new *sql.DB, as another process would have.
func (d database) openStore(tb testing.TB, cfg sqlstore.Config) *sqlstore.Store {
	tb.Helper()
	st, err := d.tryOpenStore(tb, d.openDB(tb), cfg)
	requireNoError(tb, err)
	return st
}

// runConcurrently runs each test on a new database. The tests spend most of their time
// blocked, so they run concurrently regardless of -parallel.
func runConcurrently(t *testing.T, newDatabase func(testing.TB) database, tests map[string]func(*testing.T, database)) {
	var wg sync.WaitGroup
	for name, test := range tests {
		wg.Go(func() { t.Run(name, func(t *testing.T) { test(t, newDatabase(t)) }) })
	}
	wg.Wait()
}

func execSQL(tb testing.TB, db *sql.DB, query string, args ...any) {
	tb.Helper()
	_, err := db.ExecContext(context.WithoutCancel(tb.Context()), query, args...)
	requireNoError(tb, err)
}

func queryInt(tb testing.TB, db *sql.DB, query string, args ...any) (value int) {
	tb.Helper()
	requireNoError(tb, db.QueryRowContext(tb.Context(), query, args...).Scan(&value))
	return value
}

func requireNoError(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

func expectErrorContaining(tb testing.TB, err error, substrings ...string) {
	tb.Helper()
	for _, substring := range substrings {
		if !strings.Contains(fmt.Sprint(err), substring) {
			tb.Errorf("got error %v, expected it to contain %q", err, substring)
		}
	}
}
