package apitest

import (
	"bytes"
	"context"
	"fmt"
	"net/http"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/idempotency/idempotency"
	. "github.com/idempotency/idempotency/internal/testing/ruletest" //nolint:revive // nearly every line uses these fixtures
	"github.com/idempotency/idempotency/store"
)

// A delayedStore delays each call, and hides store.Local.
type delayedStore struct {
	store.Store
	delay time.Duration
}

func (s delayedStore) Swap(ctx context.Context, w store.Write) (store.Record, bool, error) {
	time.Sleep(s.delay)
	return s.Store.Swap(ctx, w)
}

func (s delayedStore) Get(ctx context.Context, key store.Key) (store.Record, bool, error) {
	time.Sleep(s.delay)
	return s.Store.Get(ctx, key)
}

// A countingWriter calls onComplete when it has received remainingBytes.
type countingWriter struct {
	discardWriter
	remainingBytes int
	onComplete     func()
}

func (w *countingWriter) Write(p []byte) (int, error) {
	w.remainingBytes -= len(p)
	if len(p) > 0 && w.remainingBytes == 0 {
		w.onComplete()
	}
	return len(p), nil
}

func (*countingWriter) Flush() {}

// BenchmarkAttach times retries on another replica until they have all that a running handler has
// streamed, in events of 100 bytes. That includes 0.5 s until the owner first reads its signals.
func BenchmarkAttach(b *testing.B) {
	for _, size := range []struct{ eventCount, clientCount int }{{8_000, 1}, {80_000, 1}, {8_000, 100}, {8_000, 1000}} {
		b.Run(fmt.Sprintf("events=%d/clients=%d", size.eventCount, size.clientCount), func(b *testing.B) {
			body := newRandomBytes(100 * size.eventCount)
			var streamed, caughtUp sync.WaitGroup
			cfg := config{Store: delayedStore{newLargeMemoryStore(b), time.Millisecond}, Wait: time.Minute}
			other := NewService(b, cfg, nil)
			owner := NewService(b, cfg, func(w http.ResponseWriter, _ *http.Request) {
				for offset := 0; offset < len(body); offset += 100 {
					_, _ = w.Write(body[offset : offset+100])
					w.(http.Flusher).Flush()
				}
				streamed.Done()
				caughtUp.Wait()
			})
			b.ReportAllocs()
			for i := 0; b.Loop(); i++ {
				var clients sync.WaitGroup
				startClient := func(s *Service, onComplete func()) {
					w := &countingWriter{discardWriter{header: http.Header{}}, len(body), onComplete}
					clients.Go(func() { s.ServeHTTP(w, NewRequest(strconv.Itoa(i), "{}")) })
				}
				streamed.Add(1)
				caughtUp.Add(size.clientCount)
				startClient(owner, func() {})
				streamed.Wait()
				for range size.clientCount {
					startClient(other, caughtUp.Done)
				}
				clients.Wait()
			}
			other.ExpectRunCount(b, 0)
		})
	}
}

// BenchmarkMigration sends first requests whose records are encrypted.
func BenchmarkMigration(b *testing.B) {
	for _, size := range []struct{ responseBytes, stepCount int }{{10 << 10, 0}, {100 << 10, 0}, {512, 20}, {512, 200}} {
		for _, field := range []string{"none", "PreviousStore", "PreviousScope"} {
			b.Run(fmt.Sprintf("bytes=%d/steps=%d/%s", size.responseBytes, size.stepCount, field), func(b *testing.B) {
				var callCount atomic.Int64
				cfg := config{Store: &FaultStore{Store: newLargeMemoryStore(b)}, TTL: time.Second}
				cfg.Observer.StoreCall = func(string, time.Duration, error) { callCount.Add(1) }
				switch field {
				case "PreviousStore":
					cfg.PreviousStore = &FaultStore{Store: newLargeMemoryStore(b)}
				case "PreviousScope":
					cfg.PreviousScope = func(*http.Request) string { return "previous" }
				}
				response, result := makeJSONDocument(size.responseBytes), returnValue(bytes.Repeat([]byte("x"), 100))
				s := NewService(b, cfg, func(w http.ResponseWriter, r *http.Request) {
					for index := range size.stepCount {
						if _, err := idempotency.Step(r.Context(), strconv.Itoa(index), result); err != nil {
							b.Error(err)
						}
					}
					_, _ = w.Write(response)
				})
				r := requestSpec{}.newRequest("")
				b.ReportAllocs()
				for i := 0; b.Loop(); i++ {
					r.Header["Idempotency-Key"][0] = strconv.Itoa(i)
					s.ServeHTTP(&discardWriter{header: http.Header{}}, r)
				}
				s.ExpectRunCount(b, int64(b.N))
				b.ReportMetric(float64(callCount.Load())/float64(b.N), "calls/op")
			})
		}
	}
}
