//go:build unix

package redisstore_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/record"
	"github.com/idempotency/idempotency/internal/testing/ruletest"
	"github.com/idempotency/idempotency/internal/testing/testserver"
	"github.com/idempotency/idempotency/store"
	redisstore "github.com/idempotency/idempotency/store_redis"
)

func TestSentinelFailoverRunsNothingTwice(t *testing.T) {
	t.Parallel()
	for name, triggerFailover := range map[string]func(*testserver.SentinelGroup){
		"planned":        (*testserver.SentinelGroup).Failover,
		"killed primary": func(g *testserver.SentinelGroup) { g.KillPrimary() },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			if duplicateCount := countDuplicateRuns(t, redisstore.Config{}, triggerFailover); duplicateCount > 0 {
				t.Errorf("got %d keys that ran twice, expected 0", duplicateCount)
			}
		})
	}
	t.Run("unless data loss is allowed", func(t *testing.T) {
		t.Parallel()
		if countDuplicateRuns(t, redisstore.Config{DangerouslyAllowDataLoss: true}, (*testserver.SentinelGroup).Failover) == 0 {
			t.Error("got 0 keys that ran twice, expected some: otherwise the other cases cannot detect data loss")
		}
	})
}

// countDuplicateRuns sends new keys throughout a failover, retries each one, and returns
// the number that ran twice.
func countDuplicateRuns(t *testing.T, cfg redisstore.Config, triggerFailover func(*testserver.SentinelGroup)) int64 {
	requestsPerSecond, runsPerPhase := 50, int64(50)
	if ruletest.IsFullSize() {
		requestsPerSecond, runsPerPhase = 500, 4000
	}
	group := testserver.StartRedisSentinel(t, 2)
	client := redis.NewFailoverClient(group.Options())
	defer client.Close()
	var startedKeys sync.Map
	var duplicateCount, runCount atomic.Int64
	s := ruletest.NewService(t, idempotency.Config{Store: openStore(t, client, cfg)}, func(w http.ResponseWriter, r *http.Request) {
		if _, hasRun := startedKeys.LoadOrStore(r.Header.Get("Idempotency-Key"), true); hasRun {
			duplicateCount.Add(1)
		}
		runCount.Add(1)
		ruletest.CreateOrder(w, r)
	})

	var responses []<-chan ruletest.Response
	var loadGenerator sync.WaitGroup
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	loadGenerator.Go(func() {
		for tick := time.Tick(time.Second / time.Duration(requestsPerSecond)); ctx.Err() == nil; <-tick {
			responses = append(responses, s.ServeAsync(ruletest.NewRequest(strconv.Itoa(len(responses)), "{}")))
		}
	})
	waitForRuns := func() {
		expected := runCount.Load() + runsPerPhase
		testserver.WaitUntil(t, "new keys to run", func() error {
			if got := runCount.Load(); got < expected {
				return fmt.Errorf("got %d runs, expected %d", got, expected)
			}
			return nil
		})
	}
	waitForRuns()
	triggerFailover(group)
	waitForRuns()
	stop()
	loadGenerator.Wait()

	rejectedCount := 0
	for key, response := range responses {
		first := <-response
		retry := s.PostWhile(strconv.Itoa(key), "{}", ruletest.StoreUnavailable, ruletest.InProgress)
		if first.Status != http.StatusCreated {
			rejectedCount++
			first.Expect(t, ruletest.StoreUnavailable)
			retry.Expect(t, "201")
		} else if !cfg.DangerouslyAllowDataLoss {
			retry.ExpectReplayOf(t, first)
		}
	}
	t.Logf("of %d keys, %d were initially rejected and %d ran twice", len(responses), rejectedCount, duplicateCount.Load())
	return duplicateCount.Load()
}

func TestLosingAReplicaRejectsOnlyNewKeys(t *testing.T) {
	t.Parallel()
	for name, disconnectReplica := range map[string]func(*testserver.Process){
		"killed":    (*testserver.Process).Crash,
		"suspended": func(p *testserver.Process) { p.Signal(syscall.SIGSTOP) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			primary := testserver.StartRedis(t)
			replica := testserver.StartRedisReplica(t, primary)
			s := newService(t, newClient(t, primary.Addr), redisstore.Config{})
			serviceWithMinimum := newService(t, newClient(t, primary.Addr), redisstore.Config{Replicas: 1})
			first := s.PostWhile("before", "{}", ruletest.StoreUnavailable, ruletest.InProgress).Expect(t, "201")

			disconnectReplica(replica)
			s.Post("during", "{}").Expect(t, ruletest.StoreUnavailable)
			s.PostWhile("before", "{}", ruletest.InProgress).ExpectReplayOf(t, first)
			s.ExpectRunCount(t, 1)
			s.PostWhile("during", "{}", ruletest.StoreUnavailable, ruletest.InProgress).Expect(t, "201")

			serviceWithMinimum.Post("strict", "{}").Expect(t, ruletest.StoreUnavailable)
			serviceWithMinimum.Post("before", "{}").ExpectReplayOf(t, first)
			replica.Crash()
			replica.Start()
			serviceWithMinimum.PostWhile("strict", "{}", ruletest.StoreUnavailable, ruletest.InProgress).Expect(t, "201")
		})
	}
}

func TestNewReplicaDoesNotMaskAPromotedReplica(t *testing.T) {
	t.Parallel()
	primary := testserver.StartRedis(t)
	replica := testserver.StartRedisReplica(t, primary)
	s := newService(t, newClient(t, primary.Addr), redisstore.Config{})
	s.PostWhile("before", "{}", ruletest.StoreUnavailable, ruletest.InProgress).Expect(t, "201")

	requireSuccess(t, newClient(t, replica.Addr).Do(t.Context(), "replicaof", "no", "one"))
	testserver.StartRedisReplica(t, primary)
	for range 20 {
		time.Sleep(50 * time.Millisecond)
		s.Post("during", "{}").Expect(t, ruletest.StoreUnavailable)
	}
	s.ExpectRunCount(t, 1)
	// After the timeout, the store treats the promoted replica as replaced.
	s.PostWhile("during", "{}", ruletest.StoreUnavailable, ruletest.InProgress).Expect(t, "201")
}

// newRedirectableClient returns a client, and a function that changes the address of its
// new connections. That simulates a managed service, which fails over by updating DNS.
func newRedirectableClient(t *testing.T, initialAddr string) (client *redis.Client, setAddr func(addr string)) {
	var addr atomic.Value
	addr.Store(initialAddr)
	client = redis.NewClient(&redis.Options{Addr: initialAddr, Dialer: func(ctx context.Context, network, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, network, addr.Load().(string))
	}})
	t.Cleanup(func() { client.Close() })
	return client, func(next string) { addr.Store(next) }
}

func TestConnectionsToADemotedPrimaryAreClosed(t *testing.T) {
	t.Parallel()
	oldPrimary, newPrimary := testserver.StartRedis(t), testserver.StartRedis(t)
	client, setAddr := newRedirectableClient(t, oldPrimary.Addr)
	s := newService(t, client, redisstore.Config{})
	s.Post("before", "{}").Expect(t, "201")

	host, port, _ := net.SplitHostPort(newPrimary.Addr)
	requireSuccess(t, newClient(t, oldPrimary.Addr).Do(t.Context(), "replicaof", host, port))
	setAddr(newPrimary.Addr)
	postKeys(t, s, "after", 5)()
	if got := len(scanRecords(t, openStore(t, newClient(t, newPrimary.Addr), redisstore.Config{}))); got != 5 {
		t.Errorf("got %d records on the new primary, expected 5", got)
	}
}

// The store does not retry for a wrapped client, so no claim is sent as a script.
func TestClaimsCloseConnectionsToADemotedPrimary(t *testing.T) {
	t.Parallel()
	oldPrimary, newPrimary := testserver.StartRedis(t), testserver.StartRedis(t)
	client, setAddr := newRedirectableClient(t, oldPrimary.Addr)
	st := openStore(t, clientWrapper{client}, redisstore.Config{})
	putRecord(t, st, store.Key{}, "before")

	host, port, _ := net.SplitHostPort(newPrimary.Addr)
	requireSuccess(t, newClient(t, oldPrimary.Addr).Do(t.Context(), "replicaof", host, port))
	setAddr(newPrimary.Addr)
	claim := store.Write{Purpose: store.Claim, New: store.Record{Version: store.Version{1}, Data: []byte("claim"), TTL: time.Hour}}
	testserver.WaitUntil(t, "a claim to succeed", func() error {
		claim.Key[0]++
		_, _, err := st.Swap(t.Context(), claim)
		return err
	})
	if len(scanRecords(t, openStore(t, newClient(t, newPrimary.Addr), redisstore.Config{}))) == 0 {
		t.Error("got 0 records on the new primary, expected the claim")
	}
}

// After a failover, a pool can hold connections to both primaries. A run that accepted a
// conflict reported by the former primary would discard its outcome.
func TestConflictOnAFormerPrimaryIsAnError(t *testing.T) {
	t.Parallel()
	outcome := store.Write{
		Key: store.Key{1}, Old: store.Version{2}, Purpose: store.Settle,
		New: store.Record{Version: store.Version{3}, Data: []byte("outcome"), TTL: time.Hour},
	}
	expectSwapError := func(t *testing.T, st *redisstore.Store) {
		t.Helper()
		if existing, swapped, err := st.Swap(t.Context(), outcome); err == nil {
			t.Errorf("got Swap = %q, %v, expected an error", existing.Data, swapped)
		}
	}
	t.Run("replica promoted", func(t *testing.T) {
		t.Parallel()
		oldPrimary := testserver.StartRedis(t)
		newPrimary := testserver.StartRedisReplica(t, oldPrimary)
		st := openStore(t, newClient(t, oldPrimary.Addr), redisstore.Config{})
		putRecord(t, st, outcome.Key, "stale")
		requireSuccess(t, newClient(t, newPrimary.Addr).Do(t.Context(), "replicaof", "no", "one"))
		admin := newClient(t, oldPrimary.Addr)
		testserver.WaitUntil(t, "the replica to disconnect", func() error {
			if info := admin.Info(t.Context(), "replication").Val(); !strings.Contains(info, "connected_slaves:0") {
				return errors.New(info)
			}
			return nil
		})
		expectSwapError(t, st)
	})
	t.Run("primary demoted", func(t *testing.T) {
		t.Parallel()
		oldPrimary, newPrimary := testserver.StartRedis(t), testserver.StartRedis(t, "repl-diskless-sync-delay 600") // delays the sync, so that oldPrimary retains its stale record
		st := openStore(t, newClient(t, oldPrimary.Addr), redisstore.Config{})
		putRecord(t, st, outcome.Key, "stale")
		host, port, _ := net.SplitHostPort(newPrimary.Addr)
		requireSuccess(t, newClient(t, oldPrimary.Addr).Do(t.Context(), "replicaof", host, port))
		time.Sleep(time.Second) // until the next pipeline includes INFO
		expectSwapError(t, st)
	})
}

func TestFormerPrimaryCannotInterruptARun(t *testing.T) {
	t.Parallel()
	oldPrimary := testserver.StartRedis(t)
	newPrimary := testserver.StartRedisReplica(t, oldPrimary)
	client, setAddr := newRedirectableClient(t, oldPrimary.Addr)
	handler := ruletest.NewBlockingHandler(t)
	troubleKinds := make(chan string, 100)
	s := ruletest.NewService(t, idempotency.Config{
		Store: openStore(t, client, redisstore.Config{}), Observer: idempotency.Observer{Trouble: func(kind string) { troubleKinds <- kind }},
	}, handler.ServeHTTP)
	pendingResponse := s.ServeAsync(ruletest.NewRequest("k", "{}"))
	handlerCtx := <-handler.Entered

	requireSuccess(t, newClient(t, newPrimary.Addr).Do(t.Context(), "replicaof", "no", "one"))
	admin := newClient(t, oldPrimary.Addr)
	requireSuccess(t, admin.Do(t.Context(), "setrange", fmt.Sprintf("idempotency:%x", record.HashKey(ruletest.Caller, "k")), 0, "former owner"))
	if kind := <-troubleKinds; kind != idempotency.TroubleRenewalFailed || handlerCtx.Err() != nil {
		t.Fatalf("got trouble %s and handler context error %v, expected a failed renewal and no error", kind, handlerCtx.Err())
	}

	setAddr(newPrimary.Addr)
	oldPrimary.Crash()
	handler.Unblock()
	response := (<-pendingResponse).Expect(t, "201")
	s.PostWhile("k", "{}", ruletest.StoreUnavailable, ruletest.InProgress).ExpectReplayOf(t, response)
	s.ExpectRunCount(t, 1)
}
