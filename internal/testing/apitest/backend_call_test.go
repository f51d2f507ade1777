package apitest

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/http/httptrace"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/idempotency/idempotency"
	. "github.com/idempotency/idempotency/internal/testing/ruletest" //nolint:revive // nearly every line uses these fixtures
)

// A backendFixture is a server that handlers call. It counts the requests that it receives.
type backendFixture struct {
	*httptest.Server
	requestCount atomic.Int64
	stalled      chan struct{} // receives a value for each request to /stall
}

func startBackendFixture(t *testing.T, http2 bool) *backendFixture {
	b := &backendFixture{stalled: make(chan struct{}, 1)}
	b.Server = startServer(t, http2, http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		b.requestCount.Add(1)
		switch r.URL.Path {
		case "/stall":
			b.stalled <- struct{}{}
			<-r.Context().Done()
		case "/abort":
			panic(http.ErrAbortHandler)
		}
	}))
	return b
}

// sendRequest sends the request that spec describes as "METHOD /path", optionally followed by
// "chunked", "empty" or "keyed". It cancels a request to /stall once the backend has it.
// The error that it returns wraps nothing.
func (b *backendFixture) sendRequest(ctx context.Context, spec string) error {
	fields := append(strings.Fields(spec), "")
	method, path, variant := fields[0], fields[1], fields[2]
	var body io.Reader
	switch {
	case variant == "chunked":
		body = io.MultiReader(strings.NewReader("{}"))
	case method != http.MethodGet && variant != "empty":
		body = strings.NewReader("{}")
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	if path == "/stall" {
		go func() {
			<-b.stalled
			cancel()
		}()
	}
	r, _ := http.NewRequestWithContext(ctx, method, b.URL+path, body)
	if variant == "keyed" {
		r.Header.Set("Paypal-Request-Id", idempotency.DownstreamKey(ctx)+"-capture")
	}
	resp, err := b.Client().Do(r)
	if err != nil {
		return errors.New(err.Error())
	}
	return resp.Body.Close()
}

func TestBackendRequestWithoutResponseDeterminesRetry(t *testing.T) {
	runOnBothProtocols(t, func(t *testing.T, http2 bool) {
		for _, test := range []struct{ requests, actions, expectedRetry string }{
			{"POST /stall", "500", OutcomeUnknown},
			{"POST /abort", "503", OutcomeUnknown},
			{"PUT /stall chunked", "500", OutcomeUnknown},
			{"PATCH /stall empty", "500", OutcomeUnknown},
			{"POST /stall, POST /ok", "500", OutcomeUnknown},
			{"POST /stall, GET /ok", "500", OutcomeUnknown},
			{"POST /stall, GET /ok keyed", "500", OutcomeUnknown},
			{"POST /stall, POST /ok keyed", "500", OutcomeUnknown},
			{"POST /stall, POST /ok", "201", "201 replay"},
			{"POST /stall", "keep 500", "500 replay"},
			{"POST /stall", "release 500", "500"},
			{"POST /stall", "402", "402"},
			{"POST /stall keyed", "500", "500"},
			{"POST /ok", "500", "500"},
			{"GET /stall", "500", "500"},
			{"GET /stall, POST /ok", "500", "500"},
			{"POST /ok, GET /abort", "500", "500"},
		} {
			t.Run(test.requests+" then "+test.actions, func(t *testing.T) {
				backend := startBackendFixture(t, http2)
				s := newTestService(t, config{}, func(w http.ResponseWriter, r *http.Request) {
					for spec := range strings.SplitSeq(test.requests, ",") {
						if err := backend.sendRequest(r.Context(), spec); (err == nil) != strings.Contains(spec, "/ok") {
							t.Errorf("%s: got error %v", spec, err)
						}
					}
					newScriptedHandler(test.actions)(w, r)
				})
				s.Post("k", "{}")
				firstCount := backend.requestCount.Load()
				s.Post("k", "{}").Expect(t, test.expectedRetry)
				isReleased := !strings.Contains(test.expectedRetry, " ")
				if got := backend.requestCount.Load(); firstCount == 0 || (got > firstCount) != isReleased {
					t.Errorf("got %d backend requests after the first attempt and %d after the retry", firstCount, got)
				}
			})
		}
	})
}

func TestBackendThatRefusesConnectionsReleasesKey(t *testing.T) {
	backend := startBackendFixture(t, false)
	backend.Close()
	s := newTestService(t, config{}, func(w http.ResponseWriter, r *http.Request) {
		if backend.sendRequest(r.Context(), "POST /ok") != nil {
			w.WriteHeader(http.StatusInternalServerError)
		}
	})
	s.Post("k", "{}").Expect(t, "500")
	s.Post("k", "{}").Expect(t, "500")
}

func TestResponseToConcurrentGetDoesNotResolvePost(t *testing.T) {
	isPostSent, isGetSent := make(chan struct{}), make(chan struct{})
	backend := startServer(t, false, http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodPost {
			close(isPostSent)
			panic(http.ErrAbortHandler)
		}
		close(isGetSent)
		<-isPostSent
	}))
	fixture := &backendFixture{Server: backend}
	s := newTestService(t, config{}, func(w http.ResponseWriter, r *http.Request) {
		getErr := make(chan error)
		go func() { getErr <- fixture.sendRequest(r.Context(), "GET /") }()
		<-isGetSent
		if postErr, getErr := fixture.sendRequest(r.Context(), "POST /"), <-getErr; postErr != nil && getErr == nil {
			w.WriteHeader(http.StatusInternalServerError)
		}
	})
	s.Post("k", "{}").Expect(t, "500")
	if record, _ := s.Lookup(t.Context(), Caller, "k"); record.State != idempotency.StateAbandoned {
		t.Errorf("got state %s, expected abandoned", record.State)
	}
}

func TestUnwrappedBackendErrorInDoLeavesOutcomeUnknown(t *testing.T) {
	backend, cfg := startBackendFixture(t, false), config{Store: newMemoryStore(t)}
	charge := func(ctx context.Context) error { return backend.sendRequest(ctx, "POST /stall") }
	_ = runDo(t, cfg, charge)
	if err := runDo(t, cfg, charge); !errors.Is(err, idempotency.ErrOutcomeUnknown) || backend.requestCount.Load() != 1 {
		t.Errorf("got %v and %d backend requests, expected ErrOutcomeUnknown and 1", err, backend.requestCount.Load())
	}
}

func TestBackendRequestWithoutResponseAppliesOnlyToItsStep(t *testing.T) {
	for name, test := range map[string]struct {
		request       string
		afterRequest  func(ctx context.Context, err error) error
		expectedState idempotency.State
	}{
		"fails":            {"POST /stall", func(_ context.Context, err error) error { return err }, idempotency.StateAbandoned},
		"fails with a key": {"POST /stall keyed", func(_ context.Context, err error) error { return err }, idempotency.StateAbandoned},
		"only reads":       {"GET /stall", func(_ context.Context, err error) error { return err }, idempotency.StatePaused},
		"succeeds":         {"POST /stall", func(context.Context, error) error { return nil }, idempotency.StatePaused},
		"calls Release":    {"POST /stall", func(ctx context.Context, err error) error { idempotency.Release(ctx); return err }, idempotency.StatePaused},
	} {
		t.Run(name, func(t *testing.T) {
			backend, reserveCount := startBackendFixture(t, false), 0
			request, status := test.request, http.StatusInternalServerError
			s := newTestService(t, config{RerunAbandoned: true}, func(w http.ResponseWriter, r *http.Request) {
				_, _ = idempotency.Step(r.Context(), "reserve", func(context.Context) (int, error) {
					reserveCount++
					return 0, nil
				})
				_, _ = idempotency.Step(r.Context(), "charge", func(ctx context.Context) (int, error) {
					return 0, test.afterRequest(ctx, backend.sendRequest(ctx, request))
				})
				w.WriteHeader(status)
			})
			s.Post("k", "{}").Expect(t, "500")
			if record, _ := s.Lookup(t.Context(), Caller, "k"); record.State != test.expectedState {
				t.Errorf("got state %s, expected %s", record.State, test.expectedState)
			}
			request, status = "POST /ok", http.StatusCreated
			s.Post("k", "{}").Expect(t, "201")
			if reserveCount != 1 {
				t.Errorf("got %d runs of the finished step, expected 1", reserveCount)
			}
		})
	}
}

func TestOuterClientTraceStillReceivesEvents(t *testing.T) {
	backend := startBackendFixture(t, false)
	s := newTestService(t, config{}, func(w http.ResponseWriter, r *http.Request) {
		http.Error(w, fmt.Sprint(backend.sendRequest(r.Context(), "POST /stall")), http.StatusInternalServerError)
	})
	var fieldCount atomic.Int64
	ctx := httptrace.WithClientTrace(t.Context(), &httptrace.ClientTrace{WroteHeaderField: func(string, []string) { fieldCount.Add(1) }})
	Serve(s, NewRequest("k", "{}").WithContext(ctx)).Expect(t, "500")
	s.Post("k", "{}").Expect(t, OutcomeUnknown)
	if fieldCount.Load() == 0 {
		t.Error("the outer trace received no header field")
	}
}

// Some SDKs pass one ClientTrace to httptrace.WithClientTrace for every request. If that call
// added hooks to it, concurrent requests would race, and the hooks would accumulate.
func TestHandlersClientTraceIsNotModified(t *testing.T) {
	sharedTrace := new(httptrace.ClientTrace)
	s := newTestService(t, config{}, func(_ http.ResponseWriter, r *http.Request) {
		httptrace.WithClientTrace(r.Context(), sharedTrace)
		_, _ = idempotency.Step(r.Context(), "upload", func(ctx context.Context) (int, error) {
			httptrace.WithClientTrace(ctx, sharedTrace)
			return 0, nil
		})
	})
	s.Post("k", "{}").Expect(t, "200")
	if sharedTrace.WroteHeaderField != nil || sharedTrace.GotFirstResponseByte != nil {
		t.Error("httptrace.WithClientTrace added hooks to the handler's trace")
	}
}
