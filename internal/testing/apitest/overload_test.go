package apitest

import (
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/idempotency/idempotency"
	. "github.com/idempotency/idempotency/internal/testing/ruletest" //nolint:revive // nearly every line uses these fixtures
	"github.com/idempotency/idempotency/store"
)

func TestDetachedHandlersAreBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		unblock := make(chan struct{})
		s := newTestService(t, config{Scope: idempotency.SingleTenant}, func(w http.ResponseWriter, r *http.Request) {
			if r.Header.Get("Idempotency-Key") != "earlier" {
				<-unblock
			}
			CreateOrder(w, r)
		})
		earlier := s.Post("earlier", "{}")
		for i := range 1500 {
			ctx, disconnect := context.WithCancel(t.Context())
			s.ServeAsync(NewRequest(fmt.Sprint(i), "{}").WithContext(ctx))
			synctest.Wait()
			disconnect()
			synctest.Wait()
		}
		if runningCount := s.RunCount.Load() - 1; runningCount < 1024 || runningCount > 1024+128 {
			t.Errorf("got %d running handlers, expected 1024 to 1152", runningCount)
		}
		if got := s.Post("new", "{}").Expect(t, StoreUnavailable); got.Header.Get("X-Should-Retry") != "true" {
			t.Errorf("got header %v, expected X-Should-Retry: true", got.Header)
		}
		s.Post("earlier", "{}").ExpectReplayOf(t, earlier)
		s.Post("0", "{}").Expect(t, InProgress)

		close(unblock)
		synctest.Wait()
		s.Post("0", "{}").Expect(t, "201 replay")
		s.Post("1499", "{}").Expect(t, "201")
	})
}

// An idleClientWriter simulates a client that does not read. A write of a 200 response blocks
// until SetWriteDeadline is called, and then fails.
type idleClientWriter struct {
	*httptest.ResponseRecorder
	deadlineSet chan struct{}
	setDeadline func()
}

func (w idleClientWriter) Write(p []byte) (int, error) {
	if w.Code != http.StatusOK {
		return w.ResponseRecorder.Write(p)
	}
	<-w.deadlineSet
	return 0, os.ErrDeadlineExceeded
}

func (w idleClientWriter) SetWriteDeadline(time.Time) error {
	w.setDeadline()
	return nil
}

func serveIdleClient(s *Service, key string) (status int) {
	deadlineSet := make(chan struct{})
	w := idleClientWriter{httptest.NewRecorder(), deadlineSet, sync.OnceFunc(func() { close(deadlineSet) })}
	Serve(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { s.ServeHTTP(w, r) }), NewRequest(key, "{}"))
	return w.Code
}

func TestIdleClientOfFirstResponseTimesOut(t *testing.T) {
	const size = 4 << 20
	for name, handler := range map[string]http.HandlerFunc{
		"Write":   func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(make([]byte, size)) },
		"io.Copy": func(w http.ResponseWriter, _ *http.Request) { _, _ = io.CopyN(w, rand.Reader, size) },
		"Flush": func(w http.ResponseWriter, _ *http.Request) {
			_, _ = w.Write(make([]byte, 10))
			w.(http.Flusher).Flush()
			_, _ = w.Write(make([]byte, size-10))
		},
	} {
		runWithFakeClock(t, name, func(t *testing.T) {
			s := newTestService(t, config{}, handler)
			start := time.Now()
			serveIdleClient(s, "k")
			if time.Since(start) != 30*time.Second {
				t.Errorf("the response was aborted after %v, expected 30s", time.Since(start))
			}
			if got := s.Post("k", "{}").Expect(t, "200 replay"); len(got.Body) != size {
				t.Errorf("got a replay of %d bytes, expected %d", len(got.Body), size)
			}
		})
	}
}

func TestIdleClientOfOversizedResponseTimesOut(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newTestService(t, config{MaxResponseBytes: 1 << 10, Lease: time.Second}, func(w http.ResponseWriter, _ *http.Request) {
			if _, err := w.Write(make([]byte, 1<<20)); err != nil {
				t.Error(err)
			}
		})
		start := time.Now()
		serveIdleClient(s, "k")
		if time.Since(start) != 30*time.Second {
			t.Errorf("the write timed out after %v, expected 30s", time.Since(start))
		}
		s.Post("k", "{}").Expect(t, ResponseUnavailable)
	})
}

// A throttledStore serializes writes over 64 KiB, at 1 MiB per second.
type throttledStore struct {
	store.Store
	semaphore       chan struct{}
	largeWriteCount atomic.Int64
}

func (s *throttledStore) Swap(ctx context.Context, w store.Write) (store.Record, bool, error) {
	if size := len(w.New.Data); size > 64<<10 {
		s.semaphore <- struct{}{}
		s.largeWriteCount.Add(1)
		time.Sleep(time.Duration(size) * time.Second >> 20)
		<-s.semaphore
	}
	if ctx.Err() != nil {
		return store.Record{}, false, ctx.Err()
	}
	return s.Store.Swap(ctx, w)
}

func TestSlowLargeWritesAreSentOnceAndLeasesAreRenewed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		slowStore := &throttledStore{Store: newMemoryStore(t), semaphore: make(chan struct{}, 1)}
		s := newTestService(t, config{Store: slowStore}, func(w http.ResponseWriter, _ *http.Request) { _, _ = io.CopyN(w, rand.Reader, 1<<20) })
		otherReplica := newTestService(t, config{Store: slowStore, RerunAbandoned: true}, nil)
		var wg sync.WaitGroup
		for i := range 20 {
			time.Sleep(time.Millisecond) // a write's timeout covers only those that started before it, so fix their order
			wg.Go(func() {
				start := time.Now()
				key := fmt.Sprint(i)
				first := s.Post(key, "{}").Expect(t, "200")
				if time.Since(start) > 2*time.Second {
					t.Errorf("the first response took %v, expected at most 2s", time.Since(start))
				}
				for otherReplica.Post(key, "{}").String() == InProgress {
					time.Sleep(time.Second)
				}
				otherReplica.Post(key, "{}").ExpectReplayOf(t, first)
			})
		}
		wg.Wait()
		if slowStore.largeWriteCount.Load() != 20 {
			t.Errorf("got %d large writes, expected 20", slowStore.largeWriteCount.Load())
		}
	})
}

// A localStore marks a store as in-process, so its records are neither compressed nor
// encrypted.
type localStore struct{ store.Store }

func (localStore) Local() {}

func TestPendingOutcomesAreBoundedAndNeverDropped(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var down atomic.Bool
		body := make([]byte, 4<<20)
		s := newTestService(t, config{Store: localStore{hookStore{newMemoryStore(t), func(w store.Write) error {
			if w.Purpose == store.Settle && down.Load() {
				return ErrStoreDown
			}
			return nil
		}}}}, func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(body) })
		post := func(key string) Response { // omits the body, which is slow to copy under the race detector
			w := &discardWriter{header: http.Header{}, status: http.StatusOK}
			s.ServeHTTP(w, NewRequest(key, "{}"))
			return Response{Status: w.status, Header: w.header}
		}
		s.Post("earlier", "{}").Expect(t, "200")
		down.Store(true)
		admittedCount := 0
		for post(strconv.Itoa(admittedCount)).String() == "200" {
			admittedCount++
			if admittedCount > 55 {
				t.Fatal("got 220 MiB of pending outcomes, expected rejections at 80% of 256 MiB")
			}
		}
		s.Post("earlier", "{}").Expect(t, "200 replay")
		s.Post("other", "{}", "Caller", "bob").Expect(t, "200")
		time.Sleep(time.Minute)
		down.Store(false)
		time.Sleep(2 * time.Second)
		for i := range admittedCount {
			post(strconv.Itoa(i)).Expect(t, "200 replay")
		}
		s.Post("new", "{}").Expect(t, "200")
		if admittedCount < 50 {
			t.Errorf("got %d admitted requests, expected at least 50", admittedCount)
		}
	})
}
