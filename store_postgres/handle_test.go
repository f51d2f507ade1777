package pgstore_test

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/idempotency/idempotency/internal/testing/ruletest"
	"github.com/idempotency/idempotency/internal/testing/testserver"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/storetest"
	pgstore "github.com/idempotency/idempotency/store_postgres"
)

func (db database) testTransactorContract(t *testing.T) {
	countRows := func(ctx context.Context, id string) (rowCount int, err error) {
		err = db.pool.QueryRow(ctx, `SELECT count(*) FROM ledger WHERE key = $1`, id).Scan(&rowCount)
		return rowCount, err
	}
	pgxHandler := storetest.Handler{
		Count: countRows,
		Write: func(ctx context.Context, id string) error {
			_, err := must(pgstore.Tx(ctx)).Exec(ctx, insertRowSQL, id)
			return err
		},
		Commit:   func(ctx context.Context) error { return must(pgstore.Tx(ctx)).Commit(ctx) },
		Rollback: func(ctx context.Context) error { return must(pgstore.Tx(ctx)).Rollback(ctx) },
	}
	sqlHandler := storetest.Handler{
		Count: countRows,
		Write: func(ctx context.Context, id string) error {
			tx, err := pgstore.SQLTx(ctx)
			if err == nil {
				_, err = tx.ExecContext(ctx, insertRowSQL, id)
			}
			return err
		},
		Commit:   func(ctx context.Context) error { return must(pgstore.SQLTx(ctx)).Commit() },
		Rollback: func(ctx context.Context) error { return must(pgstore.SQLTx(ctx)).Rollback() },
	}
	tableConfig := newTableConfig()
	otherStore := openStore(t, db.pool, tableConfig)
	if _, ok := store.As[store.Scanner](otherStore.OneTransaction(pgx.TxOptions{})); !ok {
		t.Error("the OneTransaction view does not implement store.Scanner")
	}
	sqlStore, _ := openSQLStore(t, db.Addr, tableConfig)
	openWith := func(open storeOpener) *pgstore.Store {
		st, _ := open(t, buildURL(db.Addr), tableConfig)
		return st
	}
	for name, test := range map[string]struct {
		st      *pgstore.Store
		level   pgx.TxIsoLevel
		handler storetest.Handler
	}{
		"read committed":   {openStore(t, openPool(t, db.Addr), tableConfig), "", pgxHandler},
		"repeatable read":  {openStore(t, openPool(t, db.Addr), tableConfig), pgx.RepeatableRead, pgxHandler},
		"serializable":     {openStore(t, openPool(t, db.Addr, "default_query_exec_mode=simple_protocol"), tableConfig), pgx.Serializable, pgxHandler},
		"behind PgBouncer": {openStore(t, openPool(t, testserver.StartPgBouncer(t, db.Process).Addr, execModeParam), tableConfig), "", pgxHandler},
		"database/sql":     {sqlStore, "", sqlHandler},

		"pgxpool.New2":                  {openWith(openOnPool2), pgx.Serializable, pgxHandler},
		"stdlib.OpenDB2":                {openWith(openOnDB2), "", sqlHandler},
		"stdlib.OpenDB2 with Tx":        {openWith(openOnDB2), "", pgxHandler},
		"stdlib.OpenDBFromPool of New2": {openWith(openOnDBFromPool2), "", sqlHandler},
	} {
		t.Run(name, func(t *testing.T) {
			storetest.RunTransactor(t, test.st.OneTransaction(pgx.TxOptions{IsoLevel: test.level}), otherStore, test.handler)
		})
	}
}

// A constantRewriter replaces every statement with itself.
type constantRewriter string

func (r constantRewriter) RewriteQuery(context.Context, *pgx.Conn, string, []any) (string, []any, error) {
	return string(r), nil, nil
}

// COMMIT reports no error in a failed transaction, and a request without a key has no record whose write would.
func (db database) testFailedTransactionWithoutKey(t *testing.T) {
	l := db.newLedger(t)
	ruletest.NewService(t, newTxConfig(openStore(t, openPool(t, db.Addr), newTableConfig())), func(w http.ResponseWriter, r *http.Request) {
		_, _ = l.insertRow(r.Context()).Exec(r.Context(), "SELECT 1/0")
		w.WriteHeader(http.StatusCreated)
	}).Post("", "{}").Expect(t, ruletest.StoreUnavailable)
	l.expectRowCount(0)
}

func (db database) testHandlerCannotEndTransaction(t *testing.T) {
	cfg := newTxConfig(openStore(t, openPool(t, db.Addr), newTableConfig()))
	withPgxTx := func(f func(ctx context.Context, tx pgx.Tx, query string)) func(context.Context, ledger, string) {
		return func(ctx context.Context, l ledger, query string) {
			tx := l.insertRow(ctx)
			f(ctx, tx, query)
			_, _ = tx.Exec(ctx, insertRowSQL, l.key)
		}
	}
	senders := map[string]func(context.Context, ledger, string){
		"Exec":     withPgxTx(func(ctx context.Context, tx pgx.Tx, query string) { _, _ = tx.Exec(ctx, query) }),
		"QueryRow": withPgxTx(func(ctx context.Context, tx pgx.Tx, query string) { _ = tx.QueryRow(ctx, query).Scan() }),
		"savepoint": withPgxTx(func(ctx context.Context, tx pgx.Tx, query string) {
			_, _ = must(tx.Begin(ctx)).Exec(ctx, query)
		}),
		"Prepare": withPgxTx(func(ctx context.Context, tx pgx.Tx, query string) {
			_, _ = tx.Prepare(ctx, "finish", query)
			_, _ = tx.Exec(ctx, "finish")
		}),
		"SendBatch": withPgxTx(func(ctx context.Context, tx pgx.Tx, query string) {
			b := new(pgx.Batch)
			for statement := range strings.SplitSeq(query, ";") {
				b.Queue(statement)
			}
			_ = tx.SendBatch(ctx, b).Close()
		}),
		"after an error": withPgxTx(func(ctx context.Context, tx pgx.Tx, query string) {
			_, _ = tx.Exec(ctx, "SELECT 1/0")
			_, _ = tx.Exec(ctx, query)
		}),
		"Conn": withPgxTx(func(ctx context.Context, tx pgx.Tx, query string) { _, _ = tx.Conn().Exec(ctx, query) }),
		"Conn after a rollback to a savepoint": withPgxTx(func(ctx context.Context, tx pgx.Tx, query string) {
			savepoint := must(tx.Begin(ctx))
			conn := tx.Conn()
			_ = savepoint.Rollback(ctx)
			_, _ = conn.Exec(ctx, query)
		}),
		"Conn of open rows": withPgxTx(func(ctx context.Context, tx pgx.Tx, query string) {
			rows := must(tx.Query(ctx, "SELECT 1"))
			conn := rows.Conn()
			rows.Close()
			_, _ = conn.Exec(ctx, query)
		}),
		"Conn of a QueryRewriter": withPgxTx(func(ctx context.Context, tx pgx.Tx, query string) {
			_, _ = tx.Exec(ctx, "SELECT 1", constantRewriter(query))
		}),
		"SQLTx": func(ctx context.Context, l ledger, query string) {
			tx := must(pgstore.SQLTx(ctx))
			must(tx.ExecContext(ctx, insertRowSQL, l.key))
			_, _ = tx.ExecContext(ctx, query)
			_, _ = tx.ExecContext(ctx, insertRowSQL, l.key)
		},
	}
	for name, sendSQL := range senders {
		for _, query := range []string{
			"COMMIT", "end", "COMMIT AND CHAIN", "{row}; COMMIT; {row}", "ROLLBACK", "ROLLBACK AND CHAIN", "ABORT; {row}",
			"CREATE PROCEDURE pg_temp.p() BEGIN ATOMIC {row}; END; END",
		} {
			if strings.HasPrefix(name, "Conn") && query == "ABORT; {row}" {
				continue // cannot be prevented, as Tx's documentation states
			}
			t.Run(name+" "+query, func(t *testing.T) {
				l := db.newLedger(t)
				ruletest.NewService(t, cfg, func(_ http.ResponseWriter, r *http.Request) {
					sendSQL(r.Context(), l, strings.ReplaceAll(query, "{row}", l.buildInsertSQL()))
				}).Post(l.key, "{}").Expect(t, ruletest.StoreUnavailable)
				l.expectRowCount(0)
				ruletest.NewService(t, cfg, l.serveCharge).Post(l.key, "{}").Expect(t, "201")
				l.expectRowCount(1)
			})
		}
	}
}

// If the first statement cannot be prepared, the BEGIN in the same batch is not executed either.
func (db database) testFailedBegin(t *testing.T) {
	l := db.newLedger(t)
	ruletest.NewService(t, newTxConfig(openStore(t, openPool(t, db.Addr), newTableConfig())), func(_ http.ResponseWriter, r *http.Request) {
		tx := must(pgstore.Tx(r.Context()))
		_, _ = tx.Exec(r.Context(), `INSERT INTO missing VALUES ($1)`, 1)
		_, _ = tx.Conn().Exec(r.Context(), insertRowSQL, l.key)
	}).Post(l.key, "{}").Expect(t, ruletest.StoreUnavailable)
	l.expectRowCount(0)
}

// Each method is tested as the transaction's first call, which also sends BEGIN, and as a later call.
func (db database) testHandleMethods(t *testing.T) {
	pool := openPool(t, db.Addr, "pool_max_conns=1")
	cfg := newTxConfig(openStore(t, pool, newTableConfig()))
	const insertReturningSQL = insertRowSQL + ` RETURNING key`
	for name, callMethod := range map[string]func(ctx context.Context, tx pgx.Tx, key string) (ok bool){
		"Exec": func(ctx context.Context, tx pgx.Tx, key string) bool {
			return must(tx.Exec(ctx, insertRowSQL, key)).RowsAffected() == 1
		},
		"Exec of several statements": func(ctx context.Context, tx pgx.Tx, key string) bool {
			return must(tx.Exec(ctx, `SELECT '; COMMIT'; `+ledger{key: key}.buildInsertSQL())).Insert()
		},
		"Exec of a BEGIN ATOMIC body": func(ctx context.Context, tx pgx.Tx, key string) bool {
			procedure := pgx.Identifier{key}.Sanitize()
			must(tx.Exec(ctx, `CREATE PROCEDURE `+procedure+`() BEGIN ATOMIC `+ledger{key: key}.buildInsertSQL()+`; END`))
			_, err := tx.Exec(ctx, `CALL `+procedure+`()`)
			return err == nil
		},
		"Exec with options": func(ctx context.Context, tx pgx.Tx, key string) bool {
			return must(tx.Exec(ctx, `INSERT INTO ledger (key) VALUES (@key)`, pgx.QueryExecModeExec, pgx.NamedArgs{"key": key})).Insert()
		},
		"Query": func(ctx context.Context, tx pgx.Tx, key string) bool {
			return must(pgx.CollectExactlyOneRow(must(tx.Query(ctx, insertReturningSQL, key)), pgx.RowToStructByName[struct{ Key string }])).Key == key
		},
		"Query with a failed Scan": func(ctx context.Context, tx pgx.Tx, key string) bool {
			rows := must(tx.Query(ctx, insertReturningSQL, key))
			return rows.Next() && rows.Scan(new(int)) != nil && rows.Err() != nil
		},
		"QueryRow": func(ctx context.Context, tx pgx.Tx, key string) bool {
			var got string
			return errors.Is(tx.QueryRow(ctx, `SELECT WHERE false`).Scan(), pgx.ErrNoRows) && tx.QueryRow(ctx, insertReturningSQL, key).Scan(&got) == nil && got == key
		},
		"SendBatch": func(ctx context.Context, tx pgx.Tx, key string) bool {
			b := new(pgx.Batch)
			b.Queue(insertReturningSQL, key)
			results := tx.SendBatch(ctx, b)
			return must(pgx.CollectOneRow(must(results.Query()), pgx.RowTo[string])) == key && results.Close() == nil
		},
		"CopyFrom": func(ctx context.Context, tx pgx.Tx, key string) bool {
			return must(tx.CopyFrom(ctx, pgx.Identifier{"ledger"}, []string{"key"}, pgx.CopyFromRows([][]any{{key}}))) == 1
		},
		"Begin": func(ctx context.Context, tx pgx.Tx, key string) bool {
			rolledBack := must(tx.Begin(ctx))
			must(rolledBack.Exec(ctx, insertRowSQL, key))
			_, err := rolledBack.Exec(ctx, `SELECT 1/0`)
			return err != nil && rolledBack.Rollback(ctx) == nil && errors.Is(rolledBack.Commit(ctx), pgx.ErrTxClosed) &&
				pgx.BeginFunc(ctx, tx, func(savepoint pgx.Tx) error { _, err := savepoint.Exec(ctx, insertRowSQL, key); return err }) == nil
		},
		"Conn": func(ctx context.Context, tx pgx.Tx, key string) bool {
			return must(tx.Conn().Exec(ctx, insertRowSQL, key)).Insert()
		},
		"LargeObjects": func(ctx context.Context, tx pgx.Tx, key string) bool {
			objects := tx.LargeObjects()
			return must(objects.Create(ctx, 0)) != 0 && must(tx.Exec(ctx, insertRowSQL, key)).Insert()
		},
	} {
		t.Run(name, func(t *testing.T) {
			for _, isFirstCall := range []bool{true, false} {
				l := db.newLedger(t)
				for expectedRowCount, status := range []int{http.StatusBadRequest, http.StatusCreated} {
					ruletest.NewService(t, cfg, func(w http.ResponseWriter, r *http.Request) {
						tx := must(pgstore.Tx(r.Context()))
						if !isFirstCall {
							must(tx.Exec(r.Context(), `SELECT 1`))
						}
						if callMethod(r.Context(), tx, l.key) {
							w.WriteHeader(status)
						}
					}).Post(l.key, "{}").Expect(t, fmt.Sprint(status))
					l.expectRowCount(expectedRowCount)
				}
			}
		})
	}

	t.Run("the first statement's error is the server's", func(t *testing.T) {
		for _, query := range []string{`SELECT 1/$1::int`, `SELECT nothing, $1::int`} {
			ruletest.NewService(t, cfg, func(_ http.ResponseWriter, r *http.Request) {
				_, err := must(pgstore.Tx(r.Context())).Exec(r.Context(), query, 0)
				if _, ok := errors.AsType[*pgconn.PgError](err); !ok {
					t.Errorf("Exec: got %v, expected a *pgconn.PgError", err)
				}
			}).Post(rand.Text(), "{}").Expect(t, ruletest.StoreUnavailable)
		}
	})
	t.Run("a connection is reused", func(t *testing.T) {
		l := db.newLedger(t)
		service := ruletest.NewService(t, cfg, l.serveCharge)
		service.Post(rand.Text(), "{}").Expect(t, "201")
		openedCount := pool.Stat().NewConnsCount()
		service.Post(l.key, "{}").Expect(t, "201")
		if got := pool.Stat().NewConnsCount() - openedCount; got != 0 {
			t.Errorf("got %d new connections for the second request, expected 0", got)
		}
	})
}

// countSends counts the writes that proxy forwards to the server from now on.
func countSends(proxy *testserver.FaultProxy) *atomic.Int64 {
	var sendCount atomic.Int64
	proxy.Set(func(toServer bool, _ []byte) bool {
		if toServer {
			sendCount.Add(1)
		}
		return true
	})
	return &sendCount
}

func (db database) testRoundTripCount(t *testing.T) {
	proxy := testserver.NewFaultProxy(t, db.Addr)
	l := db.newLedger(t)
	service := ruletest.NewService(t, newTxConfig(openStore(t, openPool(t, proxy.Addr), newTableConfig())), l.serveCharge)
	service.Post("warm-up", "{}").Expect(t, "201")
	sendCount := countSends(proxy)
	testserver.WaitUntil(t, "a request of three round trips", func() error { // retried, because a pool pings a connection that has been idle
		sendCount.Store(0)
		service.Post(rand.Text(), "{}").Expect(t, "201")
		if got := sendCount.Load(); got != 3 {
			return fmt.Errorf("got %d round trips, expected 3", got)
		}
		return nil
	})
}

// A goroutine that outlives its handler, as under http.TimeoutHandler, keeps using
// the transaction while it rolls back and while the next request has the pool's
// only connection.
func (db database) testLeakedGoroutine(t *testing.T) {
	pool := openPool(t, db.Addr, "pool_max_conns=1")
	cfg := newTxConfig(openStore(t, pool, newTableConfig()))
	backgroundCtx := context.Background()
	// A callFactory runs in the handler, and returns a call for the goroutine to repeat.
	type callFactory func(ctx context.Context, key string) func() error
	withPgxTx := func(f func(tx pgx.Tx, key string) error) callFactory {
		return func(ctx context.Context, key string) func() error {
			tx := must(pgstore.Tx(ctx))
			return func() error { return f(tx, key) }
		}
	}
	for name, newCall := range map[string]callFactory{
		"Exec": withPgxTx(func(tx pgx.Tx, key string) error { _, err := tx.Exec(backgroundCtx, insertRowSQL, key); return err }),
		"a slow statement": withPgxTx(func(tx pgx.Tx, key string) error {
			_, err := tx.Exec(backgroundCtx, `INSERT INTO ledger (key) SELECT $1 FROM pg_sleep(600)`, key)
			return err
		}),
		"rows": withPgxTx(func(tx pgx.Tx, _ string) error {
			rows, _ := tx.Query(backgroundCtx, `SELECT generate_series(1, 100000)`)
			_, err := pgx.CollectRows(rows, pgx.RowTo[int])
			return err
		}),
		"Conn": withPgxTx(func(tx pgx.Tx, key string) error {
			_, err := tx.Conn().Exec(backgroundCtx, insertRowSQL, key)
			return err
		}),
		"a retained Conn": func(ctx context.Context, key string) func() error {
			conn := must(pgstore.Tx(ctx)).Conn()
			return func() error { _, err := conn.Exec(backgroundCtx, insertRowSQL, key); return err }
		},
		"a sql.Stmt": func(ctx context.Context, key string) func() error {
			stmt := must(must(pgstore.SQLTx(ctx)).PrepareContext(ctx, insertRowSQL))
			return func() error { _, err := stmt.ExecContext(backgroundCtx, key); return err }
		},
		"slow sql.Rows": func(ctx context.Context, _ string) func() error {
			tx := must(pgstore.SQLTx(ctx))
			return func() error {
				rows, err := tx.QueryContext(backgroundCtx, `SELECT repeat('x', 20000), pg_sleep(n * 600) FROM generate_series(0, 1) n`)
				if err != nil {
					return err
				}
				for rows.Next() {
				}
				return rows.Err()
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			l := db.newLedger(t)
			nextLedger := db.newLedger(t)
			failed := make(chan struct{})
			leakedCalls := make(chan func() error, 1)
			ruletest.NewService(t, cfg, func(w http.ResponseWriter, r *http.Request) {
				call := newCall(r.Context(), l.key)
				leakedCalls <- call
				go func() {
					for call() == nil { //nolint:revive // until it fails
					}
					close(failed)
				}()
				time.Sleep(20 * time.Millisecond)
				w.WriteHeader(http.StatusInternalServerError)
			}).Post(l.key, "{}").Expect(t, "500")
			<-failed

			ruletest.NewService(t, cfg, func(w http.ResponseWriter, r *http.Request) {
				nextLedger.serveCharge(w, r)
				leakedCall := <-leakedCalls
				if err := leakedCall(); err == nil {
					t.Error("call on the previous request's handle: got nil, expected an error")
				}
			}).Post(nextLedger.key, "{}").Expect(t, "201")
			l.expectRowCount(0)
			nextLedger.expectRowCount(1)
			testserver.WaitUntil(t, "the slow statement to end", func() error {
				if queryValue[bool](t, db.pool, `SELECT EXISTS (SELECT FROM pg_stat_activity WHERE wait_event = 'PgSleep')`) {
					return errors.New("pg_sleep is still running")
				}
				return nil
			})
		})
	}

	for _, status := range []int{http.StatusCreated, http.StatusBadRequest} {
		t.Run(fmt.Sprint("a Conn that is idle at a ", status), func(t *testing.T) {
			var conn *pgx.Conn
			ruletest.NewService(t, cfg, func(w http.ResponseWriter, r *http.Request) {
				conn = must(pgstore.Tx(r.Context())).Conn()
				w.WriteHeader(status)
			}).Post(rand.Text(), "{}").Expect(t, fmt.Sprint(status))
			if _, err := conn.Exec(backgroundCtx, `SELECT 1`); err == nil {
				t.Error("Exec after the handler returned: got nil, expected an error")
			}
		})
	}

	t.Run("rows left open", func(t *testing.T) {
		l := db.newLedger(t)
		ruletest.NewService(t, cfg, func(_ http.ResponseWriter, r *http.Request) {
			must(l.insertRow(r.Context()).Query(backgroundCtx, `SELECT 1`))
		}).Post(l.key, "{}").Expect(t, ruletest.StoreUnavailable)
		ruletest.NewService(t, cfg, func(_ http.ResponseWriter, r *http.Request) {
			tx := must(pgstore.SQLTx(r.Context()))
			must(tx.QueryContext(backgroundCtx, insertRowSQL+` RETURNING key`, l.key)) // database/sql closes the rows when the transaction ends
			if _, err := tx.ExecContext(backgroundCtx, insertRowSQL, l.key); err == nil {
				t.Error("ExecContext with open rows: got nil, expected an error")
			}
		}).Post(l.key, "{}").Expect(t, "200")
		l.expectRowCount(1)
	})
}

func (db database) testHandlerRole(t *testing.T) {
	l := db.newLedger(t)
	execSQL(t, db.pool, `CREATE ROLE tenant; CREATE TABLE tenants (key text); GRANT INSERT ON tenants, ledger TO tenant;
		CREATE FUNCTION record_role() RETURNS trigger LANGUAGE plpgsql AS
			'BEGIN INSERT INTO ledger (key) SELECT NEW.key WHERE current_user = ''tenant''; RETURN NULL; END';
		CREATE CONSTRAINT TRIGGER record_role AFTER INSERT ON tenants INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION record_role()`)
	for _, params := range [][]string{nil, {execModeParam}} {
		pool := openPool(t, db.Addr, append(params, "pool_max_conns=1")...)
		service := ruletest.NewService(t, newTxConfig(openStore(t, pool, pgstore.Config{Schema: "hidden"})), func(_ http.ResponseWriter, r *http.Request) {
			tx := must(pgstore.Tx(r.Context()))
			must(tx.Exec(r.Context(), `SET LOCAL ROLE tenant`))
			must(tx.Exec(r.Context(), `INSERT INTO tenants VALUES ($1)`, l.key))
		})
		for range 2 {
			key := rand.Text()
			service.Post(key, "{}").Expect(t, "200")
			service.Post(key, "{}").Expect(t, "200 replay")
		}
		if user := queryValue[string](t, pool, `SELECT current_user`); user != "postgres" {
			t.Errorf("got current_user %s on the pooled connection, expected postgres", user)
		}
	}
	l.expectRowCount(4)
}
