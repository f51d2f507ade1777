package apitest

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/idempotency/idempotency"
	. "github.com/idempotency/idempotency/internal/testing/ruletest" //nolint:revive // nearly every line uses these fixtures
	"github.com/idempotency/idempotency/store"
)

func TestRouteWithUnusedTransactionIsLoggedOnce(t *testing.T) {
	var log strings.Builder
	mux := http.NewServeMux()
	mux.HandleFunc("POST /no-tx/{id}", CreateOrder)
	mux.HandleFunc("POST /handler/{id}", func(_ http.ResponseWriter, r *http.Request) { _ = InsertRow(r.Context(), "row") })
	mux.HandleFunc("POST /step/{id}", func(_ http.ResponseWriter, r *http.Request) {
		_, _ = idempotency.Step(r.Context(), "a", func(ctx context.Context) (int, error) { return 1, InsertRow(ctx, "row") })
	})
	s := newTestService(t, config{Store: &TxStore{Store: newMemoryStore(t)}, Logger: newTextLogger(&log)}, mux.ServeHTTP)
	for i, path := range strings.Fields("/no-tx/1 /no-tx/2 /handler/1 /step/1 /missing") {
		Serve(s, requestSpec{target: path}.newRequest(fmt.Sprint(i)))
	}
	if strings.Count(log.String(), "\n") != 1 || !strings.Contains(log.String(), `route="POST /no-tx/{id}"`) {
		t.Errorf("got log %s, expected one line for POST /no-tx/{id}", &log)
	}
}

func TestLogOfUnusedTransactionMasksKeyInPath(t *testing.T) {
	const key = "8e03978e-40d5"
	var logs strings.Builder
	s := newTestService(t, config{Store: &TxStore{Store: newMemoryStore(t)}, Logger: newTextLogger(&logs)}, nil)
	Serve(s, requestSpec{target: "/orders/" + key}.newRequest(key)).Expect(t, "201")
	if got := logs.String(); !strings.Contains(got, "POST /orders/{key}") || strings.Contains(got, key) {
		t.Errorf("got log %q, expected the route with {key} in place of the key", got)
	}
}

func TestStepCannotUseHandlerTransaction(t *testing.T) {
	txStore := &TxStore{Store: newMemoryStore(t)}
	for _, useStepContext := range []bool{false, true} {
		err := runDo(t, config{Store: txStore}, func(outer context.Context) error {
			_, err := idempotency.Step(outer, "order", func(ctx context.Context) (bool, error) {
				if !useStepContext {
					ctx = outer
				}
				return true, InsertRow(ctx, "order")
			})
			return errors.Join(err, errDeclined) // the failure rolls back the handler's transaction
		})
		reportsWrongContext := strings.Contains(err.Error(), "context") && strings.Contains(err.Error(), "Step")
		if reportsWrongContext == useStepContext || (len(txStore.Rows()) == 1) != useStepContext {
			t.Errorf("useStepContext %v: got rows %q and error %v, expected a commit only with the step's context", useStepContext, txStore.Rows(), err)
		}
	}
}

// A lostLockStore reports that Begin locked the record but holds no lock, as if the database
// had then terminated the session.
type lostLockStore struct{ *TxStore }

func (s lostLockStore) Begin(ctx context.Context, key *store.Key) (store.Tx, bool, error) {
	tx, _, err := s.TxStore.Begin(ctx, key)
	return tx, true, err
}

func TestRunThatLostItsLockStartsNoStep(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var mailCount atomic.Int64
		cfg := config{Store: lostLockStore{&TxStore{Store: newMemoryStore(t)}}}
		handler := func(delay time.Duration) http.HandlerFunc {
			return func(_ http.ResponseWriter, r *http.Request) {
				var wg sync.WaitGroup
				wg.Go(func() {
					_, _ = idempotency.Step(r.Context(), "row", func(ctx context.Context) (bool, error) {
						defer time.Sleep(2 * delay)
						return true, InsertRow(ctx, "row")
					})
				})
				time.Sleep(delay)
				_, _ = idempotency.Step(r.Context(), "mail", newCountingStep(&mailCount))
				wg.Wait()
			}
		}
		staleResponse := newTestService(t, cfg, handler(30*time.Second)).ServeAsync(NewRequest("k", "{}"))
		synctest.Wait()
		newTestService(t, cfg, handler(0)).PostWhile("k", "{}", InProgress).Expect(t, "200")
		<-staleResponse
		if mailCount.Load() != 1 {
			t.Errorf("got %d runs of a finished step, expected 1", mailCount.Load())
		}
	})
}

// A singleConnectionStore is a TxStore that allows one open transaction at a time.
type singleConnectionStore struct{ TxStore }

func (s *singleConnectionStore) Begin(ctx context.Context, key *store.Key) (store.Tx, bool, error) {
	if s.OpenCount.Load() > 0 {
		<-ctx.Done()
		return nil, false, ctx.Err()
	}
	return s.TxStore.Begin(ctx, key)
}

func TestNestedTransactionTimesOutOnExhaustedPool(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newTestService(t, config{Store: &singleConnectionStore{Store: newMemoryStore(t)}}, nil)
		start := time.Now()
		_, _, err := idempotency.Do(t.Context(), s.Middleware, newCall("outer", ""), func(ctx context.Context) (int, error) {
			_ = InsertRow(ctx, "outer")
			_, _, err := idempotency.Do(ctx, s.Middleware, newCall("inner", ""), func(ctx context.Context) (int, error) { return 0, InsertRow(ctx, "inner") })
			return 0, err
		})
		if !errors.Is(err, context.DeadlineExceeded) || time.Since(start) > 2*time.Second {
			t.Errorf("Do = %v after %v, expected context.DeadlineExceeded within 2s", err, time.Since(start))
		}
	})
}
