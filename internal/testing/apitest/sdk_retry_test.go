package apitest

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemproxy"
	. "github.com/idempotency/idempotency/internal/testing/ruletest" //nolint:revive // nearly every line uses these fixtures
	"github.com/idempotency/idempotency/store"
	memstore "github.com/idempotency/idempotency/store_memory"
)

var sdkConfig = config{DeduplicateSDKRetries: true}

// sendSDKAttempt sends a keyless attempt, and disconnects after timeout.
func sendSDKAttempt(s *Service, retryCount int, timeout time.Duration, header ...string) (_ Response, completed bool) {
	ctx, disconnect := context.WithTimeout(context.Background(), timeout)
	defer disconnect()
	select {
	case response := <-s.ServeAsync(NewRequest("", `"token"`, append(header, RetryCountHeader, strconv.Itoa(retryCount))...).WithContext(ctx)):
		return response, ctx.Err() == nil
	case <-ctx.Done():
		time.Sleep(375 * time.Millisecond) // the SDKs' shortest backoff
		return Response{}, false
	}
}

func sendSDKRetry(s *Service, header ...string) Response {
	response, _ := sendSDKAttempt(s, 1, time.Hour, header...)
	return response
}

func newSlowHandler(duration time.Duration, next http.HandlerFunc) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		select {
		case <-time.After(duration):
			next(w, r)
		case <-r.Context().Done():
			http.Error(w, context.Cause(r.Context()).Error(), http.StatusInternalServerError)
		}
	}
}

func (f *streamFixture) expectRunCount(expected int64) {
	f.Helper()
	if got := f.owner.RunCount.Load() + f.other.RunCount.Load(); got != expected {
		f.Errorf("got %d handler runs, expected %d", got, expected)
	}
}

func TestIdenticalSDKCallsWithRandomTimeoutsEachRunOnce(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		const callCount = 1000
		f := newStreamFixture(t, sdkConfig, newSlowHandler(8*time.Second, CreateOrder))
		var bodies sync.Map
		var calls sync.WaitGroup
		for i := range callCount {
			calls.Go(func() {
				rng := rand.New(rand.NewPCG(uint64(i), 0))
				time.Sleep(time.Duration(rng.Int64N(int64(20 * time.Second))))
				for retryCount := 0; ; retryCount++ {
					replica := []*Service{f.owner, f.other}[rng.IntN(2)]
					response, completed := sendSDKAttempt(replica, retryCount, time.Duration(rng.Int64N(int64(10*time.Second))))
					if !completed {
						continue
					}
					if _, isDuplicate := bodies.LoadOrStore(response.Body, true); isDuplicate || response.Status != http.StatusCreated {
						t.Errorf("got %v %s, expected a response that no other call has", response, response.Body)
					}
					return
				}
			})
		}
		calls.Wait()
		f.expectRunCount(callCount)
		f.countWrittenKeys() // checks the encryption
	})
}

func TestConnectedFirstAttemptMakesNoStoreCall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newStreamFixture(t, sdkConfig, newSlowHandler(time.Minute, func(w http.ResponseWriter, r *http.Request) {
			_, _ = idempotency.Step(r.Context(), "charge", returnValue(1))
			fmt.Fprint(w, idempotency.Keyed(r.Context()), " ")
			_, _ = io.Copy(w, r.Body)
		}))
		for range 2 {
			if got, _ := sendSDKAttempt(f.other, 0, time.Hour); got.Expect(t, "200").Body != `false "token"` {
				t.Errorf("got body %q, expected a keyless run with the request's body", got.Body)
			}
		}
		time.Sleep(time.Minute)
		if callCount := f.otherCallCount.Load(); callCount != 0 {
			t.Errorf("got %d store calls, expected none", callCount)
		}
		sendSDKRetry(f.other).Expect(t, "200") // no run is published
		f.expectRunCount(3)
	})
}

func TestOnlyRetryOfSameRequestAndCallerAdopts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newStreamFixture(t, sdkConfig, newSlowHandler(2*time.Second, CreateOrder))
		sendSDKAttempt(f.owner, 0, time.Second)
		f.other.Post("", `"token"`, RetryCountHeader, "0").Expect(t, "201")
		f.other.Post("", `"other"`, RetryCountHeader, "1").Expect(t, "201")
		f.other.Post("", `"token"`, RetryCountHeader, "x").Expect(t, "201")
		sendSDKRetry(f.other, "Caller", "bob").Expect(t, "201")
		f.other.Post("", ` "\u0074oken"`, RetryCountHeader, "2").Expect(t, "201 replay")
		sendSDKRetry(f.other).Expect(t, "201")
		f.expectRunCount(6)
	})
}

func TestRunIsCanceledFifteenSecondsAfterItsLastClientLeaves(t *testing.T) {
	for name, retryDuration := range map[string]time.Duration{"without a retry": 0, "after a retry": time.Minute} {
		runWithFakeClock(t, name, func(t *testing.T) {
			canceledAt := make(chan time.Time, 1)
			f := newStreamFixture(t, sdkConfig, func(_ http.ResponseWriter, r *http.Request) {
				<-r.Context().Done()
				canceledAt <- time.Now()
			})
			sendSDKAttempt(f.owner, 0, time.Second)
			if retryDuration > 0 {
				sendSDKAttempt(f.other, 1, retryDuration)
			}
			leftAt := time.Now().Add(-375 * time.Millisecond)
			if delay := (<-canceledAt).Sub(leftAt); delay < 15*time.Second || delay > 16*time.Second {
				t.Errorf("the context ended after %v, expected 15s to 16s", delay)
			}
			f.expectRunCount(1)
		})
	}
}

func TestAdoptedRunEndsAsItWouldForFirstClient(t *testing.T) {
	for actions, expected := range map[string]string{
		"402": "402 replay", "500": "500 replay", "declare10 write5 write5 flush": "200 replay",
		"504": OutcomeUnknown, "panic": OutcomeUnknown, "omit 200": ResponseUnavailable,
		"declare10 write5 write5 flush omit": ResponseUnavailable,
	} {
		runWithFakeClock(t, actions, func(t *testing.T) {
			cfg := config{DeduplicateSDKRetries: true, RerunAbandoned: true}
			f := newStreamFixture(t, cfg, newSlowHandler(2*time.Second, newScriptedHandler(actions)))
			sendSDKAttempt(f.owner, 0, time.Second)
			time.Sleep(time.Second)
			sendSDKRetry(f.other).Expect(t, expected)
			f.expectRunCount(1)
		})
	}
}

func TestAdoptedRunOfDeadOwnerIsOutcomeUnknown(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newStreamFixture(t, config{DeduplicateSDKRetries: true, RerunAbandoned: true}, newSlowHandler(30*time.Second, CreateOrder))
		sendSDKAttempt(f.owner, 0, time.Second)
		f.ownerStore.Down.Store(true)
		sendSDKRetry(f.other).Expect(t, OutcomeUnknown)
		f.ownerStore.Down.Store(false)
		f.expectRunCount(1)
	})
}

func TestSDKRetryAttachesToStream(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newStreamFixture(t, sdkConfig, func(w http.ResponseWriter, _ *http.Request) { writeEvents(w, 1500) })
		sendSDKAttempt(f.owner, 0, time.Second)
		sendSDKAttempt(f.other, 1, 3*time.Second) // it returns the run when it disconnects
		start := time.Now()
		r, _ := http.NewRequest(http.MethodPost, "http://example.com/orders", strings.NewReader(`"token"`))
		r.Header = http.Header{RetryCountHeader: {"2"}, "Content-Type": {jsonType}}
		resp, err := f.server.Client().Do(r)
		if err != nil || time.Since(start) > 1500*time.Millisecond {
			t.Fatalf("got %v after %v, expected a response within 1.5s", err, time.Since(start))
		}
		defer resp.Body.Close()
		if body, err := io.ReadAll(resp.Body); err != nil || strings.Count(string(body), "id: ") != 1500 {
			t.Errorf("got %d events and %v, expected 1500", strings.Count(string(body), "id: "), err)
		}
		f.expectRunCount(1)
	})
}

// readUntilDone sends an SDK's attempt, disconnects at the event [DONE], and returns the first event's data.
func (f *streamFixture) readUntilDone(retryCount string) (firstData string) {
	r, _ := http.NewRequest(http.MethodPost, "http://example.com/orders", strings.NewReader(`"token"`))
	r.Header = http.Header{RetryCountHeader: {retryCount}, "Content-Type": {jsonType}}
	resp, err := f.server.Client().Do(r)
	if err != nil {
		f.Fatal(err)
	}
	defer resp.Body.Close()
	for lines := bufio.NewScanner(resp.Body); lines.Scan() && lines.Text() != "data: [DONE]"; {
		if firstData == "" && strings.HasPrefix(lines.Text(), "data") {
			firstData = lines.Text()
		}
	}
	return firstData
}

func TestStreamThatWasReadToDoneEventIsNotAdopted(t *testing.T) {
	for _, retryCount := range []string{"0", "1"} {
		runWithFakeClock(t, retryCount, func(t *testing.T) {
			f := newStreamFixture(t, sdkConfig, func(w http.ResponseWriter, _ *http.Request) {
				writeEvents(w, 200)
				_, _ = io.WriteString(w, "data: [DONE]\n\n")
				w.(http.Flusher).Flush()
				time.Sleep(5 * time.Second)
			})
			if retryCount == "1" {
				sendSDKAttempt(f.owner, 0, time.Second)
			}
			first := f.readUntilDone(retryCount)
			time.Sleep(time.Second)
			if second := f.readUntilDone("1"); second == first { // another call, whose first attempt got a 429
				t.Errorf("two calls got %q, expected separate runs", first)
			}
		})
	}
}

func TestRetryKeepsRunAliveBeyondDetachTimeout(t *testing.T) {
	runWithFakeClock(t, "an adopted run", func(t *testing.T) {
		f := newStreamFixture(t, sdkConfig, newSlowHandler(20*time.Minute, CreateOrder))
		sendSDKAttempt(f.owner, 0, 10*time.Second)
		sendSDKRetry(f.other).Expect(t, "201 replay")
	})
	for name, retryDuration := range map[string]time.Duration{"an attached stream": time.Hour, "a stream whose retry has left": time.Minute} {
		runWithFakeClock(t, name, func(t *testing.T) {
			f := newStreamFixture(t, waitingConfig, func(w http.ResponseWriter, r *http.Request) {
				writeEvents(w, 1)
				newSlowHandler(7*time.Minute, func(http.ResponseWriter, *http.Request) {})(w, r)
			})
			for replica, duration := range []time.Duration{time.Second, retryDuration} {
				ctx, disconnect := context.WithTimeout(t.Context(), duration)
				defer disconnect()
				[]*Service{f.owner, f.other}[replica].ServeAsync(NewRequest("k", "{}").WithContext(ctx))
				synctest.Wait()
			}
			time.Sleep(8 * time.Minute)
			f.other.Post("k", "{}").Expect(t, map[bool]string{true: "200 replay", false: ResponseUnavailable}[retryDuration == time.Hour])
		})
	}
}

// A disconnectingWriter blocks each write until its client disconnects.
type disconnectingWriter struct {
	*httptest.ResponseRecorder
	disconnected <-chan struct{}
}

func (w disconnectingWriter) Write([]byte) (int, error) {
	<-w.disconnected
	return 0, io.ErrClosedPipe
}

func TestDisconnectDuringDownloadPublishesRun(t *testing.T) {
	for _, flushes := range []bool{false, true} {
		runWithFakeClock(t, fmt.Sprint("flushed: ", flushes), func(t *testing.T) {
			s := newTestService(t, sdkConfig, func(w http.ResponseWriter, _ *http.Request) {
				w.Header().Set("Content-Length", strconv.Itoa(1<<20))
				_, _ = w.Write(make([]byte, 1<<20))
				if flushes {
					w.(http.Flusher).Flush()
				}
			})
			ctx, disconnect := context.WithTimeout(t.Context(), 2*time.Second)
			defer disconnect()
			s.ServeHTTP(disconnectingWriter{httptest.NewRecorder(), ctx.Done()}, NewRequest("", `"token"`, RetryCountHeader, "0").WithContext(ctx))
			sendSDKRetry(s).Expect(t, "200 replay")
		})
	}
}

func TestSDKCallRunsOnceOnFullStore(t *testing.T) {
	for expected, wrap := range map[string]func(store.Store) store.Store{
		"200 replay":        func(s store.Store) store.Store { return &FaultStore{Store: s} },
		ResponseUnavailable: func(s store.Store) store.Store { return s }, // the response would use the process's memory
	} {
		runWithFakeClock(t, expected, func(t *testing.T) {
			smallStore, _ := memstore.New(memstore.Config{MaxBytes: 1 << 20})
			defer smallStore.Close()
			s := newTestService(t, config{DeduplicateSDKRetries: true, Store: wrap(smallStore)}, newSlowHandler(2*time.Second, func(w http.ResponseWriter, _ *http.Request) {
				_, _ = w.Write(newRandomBytes(100_000))
			}))
			for i := 0; s.Post(strconv.Itoa(i), "{}").Status == http.StatusOK; i++ {
				s.RunCount.Store(0)
			}
			sendSDKAttempt(s, 0, time.Second)
			sendSDKRetry(s).Expect(t, expected)
			s.ExpectRunCount(t, 1)
		})
	}
}

func TestProxyClassifiesAdoptedRun(t *testing.T) {
	for expected, respond := range map[string]http.HandlerFunc{
		OutcomeUnknown: newScriptedHandler("500"),
		ResponseUnavailable: func(w http.ResponseWriter, _ *http.Request) {
			conn, _, _ := http.NewResponseController(w).Hijack()
			defer conn.Close()
			_, _ = io.WriteString(conn, "HTTP/1.0 200 OK\r\n\r\ntruncated")
		},
	} {
		runWithFakeClock(t, expected, func(t *testing.T) {
			upstream := httptest.NewTestServer(t, newSlowHandler(2*time.Second, respond))
			proxy := idemproxy.New(&url.URL{Scheme: "http", Host: "example.com"}, upstream.Client().Transport.(*http.Transport))
			f := newStreamFixture(t, sdkConfig, proxy.ServeHTTP)
			sendSDKAttempt(f.owner, 0, time.Second)
			time.Sleep(time.Second)
			sendSDKRetry(f.other).Expect(t, expected)
		})
	}
}

func TestAdoptionRecoversFromStoreFaults(t *testing.T) {
	runWithFakeClock(t, "an outage at the disconnect", func(t *testing.T) {
		f := newStreamFixture(t, sdkConfig, newSlowHandler(2*time.Second, CreateOrder))
		f.ownerStore.Down.Store(true)
		sendSDKAttempt(f.owner, 0, time.Second)
		sendSDKRetry(f.owner).Expect(t, StoreUnavailable)
		time.Sleep(3 * time.Second)
		f.ownerStore.Down.Store(false)
		time.Sleep(2 * time.Second) // the rest of Retry-After
		sendSDKRetry(f.other).Expect(t, "201 replay")
		f.expectRunCount(1)
	})

	runWithFakeClock(t, "a lost acknowledgement of the adoption", func(t *testing.T) {
		testStore := newMemoryStore(t)
		var losesReply atomic.Bool
		s := newTestService(t, config{DeduplicateSDKRetries: true, Store: hookStore{testStore, func(w store.Write) error {
			if !losesReply.Swap(false) {
				return nil
			}
			_, _, _ = testStore.Swap(t.Context(), w)
			return context.DeadlineExceeded
		}}}, newSlowHandler(2*time.Second, CreateOrder))
		sendSDKAttempt(s, 0, time.Second)
		time.Sleep(time.Second)
		losesReply.Store(true)
		sendSDKRetry(s).Expect(t, StoreUnavailable)
		sendSDKRetry(s).Expect(t, "201 replay")
		s.ExpectRunCount(t, 1)
	})
}

func TestSDKRetryOnOneTransactionRouteCommitsOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		txStore := &TxStore{Store: newMemoryStore(t)}
		s := newTestService(t, config{DeduplicateSDKRetries: true, Store: txStore}, newSlowHandler(2*time.Second, func(w http.ResponseWriter, r *http.Request) {
			if err := InsertRow(r.Context(), "charge"); err != nil {
				t.Error(err)
			}
			CreateOrder(w, r)
		}))
		sendSDKAttempt(s, 0, time.Second)
		sendSDKRetry(s).Expect(t, "201 replay")
		if rows := txStore.Rows(); len(rows) != 1 {
			t.Errorf("got rows %q, expected one", rows)
		}
	})
}

func TestNestedMiddlewaresPublishRunOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cfg := config{DeduplicateSDKRetries: true, Store: newMemoryStore(t)}
		inner := newTestService(t, cfg, newSlowHandler(time.Hour, CreateOrder))
		outer := newTestService(t, cfg, inner.ServeHTTP)
		sendSDKAttempt(outer, 0, time.Second)
		time.Sleep(16 * time.Second)
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		if err := errors.Join(outer.Shutdown(ctx), inner.Shutdown(ctx)); err != nil {
			t.Errorf("got %v, expected the handler to have been canceled", err)
		}
	})
}

func TestSDKAttemptThatCannotBeIdentifiedPassesThrough(t *testing.T) {
	echo := func(w http.ResponseWriter, r *http.Request) { _, _ = io.Copy(w, r.Body) }
	body := strings.Repeat("x", 100)
	for name, cfg := range map[string]config{
		"an empty scope": {DeduplicateSDKRetries: true, Scope: func(*http.Request) string { return "" }},
		"a large body":   {DeduplicateSDKRetries: true, MaxRequestBytes: 10},
	} {
		for _, contentLength := range []int64{100, -1} {
			r := NewRequest("", body, RetryCountHeader, "1")
			r.ContentLength = contentLength
			if got := Serve(newTestService(t, cfg, echo), r); got.Body != body {
				t.Errorf("%s, ContentLength %d: got %v %q, expected the handler's response", name, contentLength, got, got.Body)
			}
		}
	}
}
