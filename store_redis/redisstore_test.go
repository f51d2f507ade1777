package redisstore_test

import (
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/testing/ruletest"
	"github.com/idempotency/idempotency/internal/testing/testserver"
	"github.com/idempotency/idempotency/store"
	redisstore "github.com/idempotency/idempotency/store_redis"
)

// Applications are likely to test with miniredis. Its scripts are slow, so the complete
// rule suite runs only at full size.
func TestMiniredis(t *testing.T) {
	t.Parallel()
	server := miniredis.RunT(t)
	server.ClockTTL(true)
	checkConcurrentKeys(t, newClient(t, server.Addr()))
	checkReplayAtEverySize(t, newClient(t, server.Addr()))
	if ruletest.IsFullSize() {
		type withoutScan struct{ store.Store }
		st := withoutScan{openStore(t, newClient(t, server.Addr()), redisstore.Config{})}
		ruletest.RunStoreRules(t, st, st)
	}
}

func TestRules(t *testing.T) {
	t.Parallel()
	addr := testserver.StartRedis(t).Addr
	ruletest.RunStoreRules(t, openStore(t, newClient(t, addr), redisstore.Config{}), openStore(t, clientWrapper{newClient(t, addr)}, redisstore.Config{}))
}

func TestFaults(t *testing.T) {
	for name, timeout := range map[string]time.Duration{"no client timeout": -1, "no connection deadlines": -2} {
		t.Run(name, func(t *testing.T) {
			t.Parallel() // only with each other, because TestFaults is not parallel
			runFaultRules(t, timeout)
		})
	}
}

func runFaultRules(t *testing.T, timeout time.Duration) {
	ruletest.RunFaultRules(t, testserver.StartRedis(t), func(t *testing.T, addr string) store.Store {
		client := redis.NewClient(&redis.Options{Addr: addr, ReadTimeout: timeout})
		t.Cleanup(func() {
			client.Close()
			if client.Options().ContextTimeoutEnabled {
				t.Error("got ContextTimeoutEnabled on the caller's client, expected its options to be unchanged")
			}
		})
		return openStore(t, client, redisstore.Config{})
	})
}

func TestStoredFormat(t *testing.T) {
	server := miniredis.RunT(t)
	w := store.Write{Key: store.Key{0xab}, New: store.Record{Version: store.Version([]byte("0123456789abcdef")), Data: []byte("data"), TTL: time.Hour}}
	for prefix, expectedPrefix := range map[string]string{"": "idempotency:", "billing'\n": "billing'\n"} {
		if _, swapped, err := openStore(t, newClient(t, server.Addr()), redisstore.Config{Prefix: prefix}).Swap(t.Context(), w); !swapped {
			t.Fatalf("prefix %q: got swapped = false and error %v, expected a swap", prefix, err)
		}
		redisKey := expectedPrefix + hex.EncodeToString(w.Key[:])
		if got, _ := server.Get(redisKey); got != "0123456789abcdefdata" || server.TTL(redisKey) != time.Hour {
			t.Errorf("key %q: got value %q with TTL %v, expected the version and data with TTL 1h", redisKey, got, server.TTL(redisKey))
		}
	}
}

func TestStoreWorksAfterScriptFlushAndRestart(t *testing.T) {
	server := testserver.StartRedis(t, "appendonly yes", "appendfsync always")
	client := newClient(t, server.Addr)
	s := newService(t, client, redisstore.Config{})
	s.Post("before", "{}").Expect(t, "201")
	requireSuccess(t, client.ScriptFlush(t.Context()))
	first := s.Post("after", "{}").Expect(t, "201")
	s.Post("after", "{}").ExpectReplayOf(t, first)
	server.Crash()
	server.Start()
	s.PostWhile("after", "{}", ruletest.StoreUnavailable).ExpectReplayOf(t, first)
	first = s.Post("restarted", "{}").Expect(t, "201")
	s.Post("restarted", "{}").ExpectReplayOf(t, first)
}

func TestFullServerRejectsOnlyNewKeys(t *testing.T) {
	client := newClient(t, testserver.StartRedis(t).Addr)
	handler := ruletest.NewBlockingHandler(t)
	s := ruletest.NewService(t, idempotency.Config{Store: openStore(t, client, redisstore.Config{})}, handler.ServeHTTP)
	admitted := s.ServeAsync(ruletest.NewRequest("admitted", "{}"))
	<-handler.Entered
	requireSuccess(t, client.ConfigSet(t.Context(), "maxmemory", "1"))
	handler.Unblock()
	first := <-admitted
	s.Post("admitted", "{}").ExpectReplayOf(t, first)
	s.Post("new", "{}").Expect(t, ruletest.StoreUnavailable)
	if err := s.Shutdown(t.Context()); err != nil {
		t.Error(err)
	}
	if got := client.DBSize(t.Context()).Val(); got != 2 {
		t.Errorf("got %d keys, expected the record and the replica registry: a rejected key must not be stored", got)
	}
}

func TestNonRecordValueFailsOnlyItsKey(t *testing.T) {
	client := newClient(t, testserver.StartRedis(t).Addr)
	st := openStore(t, client, redisstore.Config{})
	formatKey := func(i byte) string { return fmt.Sprintf("idempotency:%x", store.Key{i}) }
	requireSuccess(t, client.LPush(t.Context(), formatKey(1), "a list"))
	requireSuccess(t, client.Set(t.Context(), formatKey(2), "short", 0))
	errs := make([]error, 64)
	var wg sync.WaitGroup
	for i := range byte(len(errs)) {
		wg.Go(func() {
			w := store.Write{Key: store.Key{i}, Old: store.Version{1}, New: store.Record{Version: store.Version{2}, Data: []byte{1}, TTL: time.Hour}}
			_, _, errs[i] = st.Swap(t.Context(), w)
		})
	}
	wg.Wait()
	for i, err := range errs {
		if (err != nil) != (i == 1 || i == 2) {
			t.Errorf("key %d: got error %v, expected errors only for keys 1 and 2", i, err)
		}
	}
}

// A circuitBreaker is a hook that aborts pipelines while it is open.
type circuitBreaker struct{ isOpen atomic.Bool }

var errCircuitOpen = errors.New("the circuit breaker is open")

func (*circuitBreaker) DialHook(next redis.DialHook) redis.DialHook          { return next }
func (*circuitBreaker) ProcessHook(next redis.ProcessHook) redis.ProcessHook { return next }

func (b *circuitBreaker) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(ctx context.Context, cmds []redis.Cmder) error {
		if b.isOpen.Load() {
			return errCircuitOpen
		}
		return next(ctx, cmds)
	}
}

func TestHookCanAbortAPipeline(t *testing.T) {
	client := newClient(t, testserver.StartRedis(t).Addr)
	hook := new(circuitBreaker)
	client.AddHook(hook)
	st := openStore(t, client, redisstore.Config{})
	putRecord(t, st, store.Key{1}, "data")
	for _, expectedErr := range []error{errCircuitOpen, nil} {
		hook.isOpen.Store(expectedErr != nil)
		if _, found, err := st.Get(t.Context(), store.Key{1}); !errors.Is(err, expectedErr) || found != (expectedErr == nil) {
			t.Errorf("got found = %v and error %v, expected error %v", found, err, expectedErr)
		}
	}
}
