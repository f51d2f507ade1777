package pgstore_test

import (
	"context"
	"fmt"
	"net/http"
	"strconv"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/testing/ruletest"
	"github.com/idempotency/idempotency/internal/testing/testserver"
	pgstore "github.com/idempotency/idempotency/store_postgres"
)

func TestCrashLosesNoRecordIfSynchronousCommitIsOff(t *testing.T) {
	t.Parallel()
	server := testserver.StartPostgres(t, "synchronous_commit=off", "wal_writer_delay=10s", "fsync=off")
	for _, usesTransaction := range []bool{false, true} {
		tableConfig := newTableConfig()
		newService := func() *ruletest.Service {
			st := openStore(t, openPool(t, server.Addr), tableConfig)
			if !usesTransaction {
				return ruletest.NewService(t, idempotency.Config{Store: st}, nil)
			}
			return ruletest.NewService(t, newTxConfig(st), func(w http.ResponseWriter, r *http.Request) {
				must(must(pgstore.Tx(r.Context())).Exec(r.Context(), "SELECT $1::integer", 1))
				w.WriteHeader(http.StatusCreated)
			})
		}
		first := newService().Post("k", "{}").Expect(t, "201")
		server.Crash()
		server.Start()
		newService().Post("k", "{}").ExpectReplayOf(t, first)
	}
}

func (db database) testResettingHook(t *testing.T) {
	poolConfig := must(pgxpool.ParseConfig(buildURL(db.Addr, "default_transaction_isolation=serializable")))
	poolConfig.PrepareConn = func(ctx context.Context, conn *pgx.Conn) (bool, error) {
		_, err := conn.Exec(ctx, "RESET ALL")
		return true, err
	}
	pool := must(pgxpool.NewWithConfig(t.Context(), poolConfig))
	t.Cleanup(pool.Close)
	cfg := newTableConfig()
	st := openStore(t, pool, cfg)
	execSQL(t, db.pool, `ALTER TABLE `+cfg.Table+` ADD CHECK (
		current_setting('lock_timeout') = '100ms' AND current_setting('transaction_isolation') = 'read committed')`)
	ruletest.NewService(t, idempotency.Config{Store: st}, nil).Post("k", "{}").Expect(t, "201")
}

func (db database) testReplayRoundTrips(t *testing.T) {
	proxy := testserver.NewFaultProxy(t, db.Addr)
	service := ruletest.NewService(t, idempotency.Config{Store: openStore(t, openPool(t, proxy.Addr), newTableConfig())}, nil)
	first := service.Post("k", "{}").Expect(t, "201")
	sendCount := countSends(proxy)
	countRoundTrips := func() int64 {
		sendCount.Store(0)
		service.Post("k", "{}").ExpectReplayOf(t, first)
		return sendCount.Load()
	}
	keyCount := 0
	testserver.WaitUntil(t, "the expected round trips", func() error { // retried, because statements are prepared and connections pinged
		for range 40 {
			keyCount++
			service.Post(strconv.Itoa(keyCount), "{}").Expect(t, "201")
		}
		if rare, repeated := countRoundTrips(), countRoundTrips(); rare != 2 || repeated != 1 {
			return fmt.Errorf("got %d and then %d round trips, expected 2 and 1", rare, repeated)
		}
		return nil
	})
}
