package outbound_test

import (
	"context"
	"io"
	"net/http"
	"net/http/httptest"
	"net/http/httptrace"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/testing/ruletest"
	memstore "github.com/idempotency/idempotency/store_memory"
)

// startBackend returns a server that reads each request's body, and then closes the
// connection if losesResponse is true, or responds with status 500.
func startBackend(t *testing.T, http2, losesResponse bool) (*httptest.Server, *atomic.Int64) {
	var requestCount atomic.Int64
	backend := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		requestCount.Add(1)
		if losesResponse {
			panic(http.ErrAbortHandler)
		}
		w.WriteHeader(http.StatusInternalServerError)
	}))
	backend.EnableHTTP2 = http2
	backend.StartTLS()
	t.Cleanup(backend.Close)
	return backend, &requestCount
}

func newService(t *testing.T, handler http.HandlerFunc) *ruletest.Service {
	st, err := memstore.New(memstore.Config{})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { st.Close() })
	return ruletest.NewService(t, idempotency.Config{Store: st}, handler)
}

// expectRetry sends a request twice, and checks that the retry reaches the backend only if losesResponse is false.
func expectRetry(t *testing.T, handler http.HandlerFunc, body string, requestCount *atomic.Int64, losesResponse bool) {
	t.Helper()
	expectedRetry, expectedCount := "500", int64(2)
	if losesResponse {
		expectedRetry, expectedCount = ruletest.OutcomeUnknown, 1
	}
	service := newService(t, handler)
	service.Post("k", body).Expect(t, "500")
	service.Post("k", body).Expect(t, expectedRetry)
	if got := requestCount.Load(); got != expectedCount {
		t.Errorf("got %d backend requests, expected %d", got, expectedCount)
	}
}

func newReverseProxy(backend *httptest.Server) *httputil.ReverseProxy {
	target, _ := url.Parse(backend.URL)
	return &httputil.ReverseProxy{
		Rewrite:      func(r *httputil.ProxyRequest) { r.SetURL(target) },
		Transport:    backend.Client().Transport,
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, _ error) { w.WriteHeader(http.StatusInternalServerError) },
	}
}

func TestInterimResponseDoesNotResolveRequest(t *testing.T) {
	for name, test := range map[string]struct{ http2, losesResponse bool }{
		"HTTP1 lost": {false, true}, "HTTP2 lost": {true, true}, "HTTP1 received": {false, false},
	} {
		t.Run(name, func(t *testing.T) {
			backend, requestCount := startBackend(t, test.http2, test.losesResponse)
			expectRetry(t, func(w http.ResponseWriter, r *http.Request) {
				upload, _ := http.NewRequestWithContext(r.Context(), http.MethodPost, backend.URL, strings.NewReader("{}"))
				upload.Header.Set("Expect", "100-continue")
				if response, err := backend.Client().Do(upload); err == nil {
					response.Body.Close()
				}
				w.WriteHeader(http.StatusInternalServerError)
			}, "{}", requestCount, test.losesResponse)
		})
	}
}

func TestReverseProxyRequestIsTracked(t *testing.T) {
	for name, test := range map[string]struct {
		body                 string
		http2, losesResponse bool
	}{
		"HTTP1 lost": {"{}", false, true}, "HTTP2 lost": {"{}", true, true}, "lost without a body": {"", false, true},
		"HTTP1 received": {"{}", false, false}, "HTTP2 received": {"{}", true, false},
	} {
		t.Run(name, func(t *testing.T) {
			backend, requestCount := startBackend(t, test.http2, test.losesResponse)
			expectRetry(t, newReverseProxy(backend).ServeHTTP, test.body, requestCount, test.losesResponse)
		})
	}
}

func TestReverseProxyRequestCountsOnlyForItsStep(t *testing.T) {
	backend, _ := startBackend(t, false, true)
	service := newService(t, func(w http.ResponseWriter, r *http.Request) {
		_, _ = idempotency.Step(r.Context(), "forward", func(ctx context.Context) (int, error) {
			newReverseProxy(backend).ServeHTTP(httptest.NewRecorder(), r.WithContext(ctx))
			return 0, nil
		})
		w.WriteHeader(http.StatusInternalServerError)
	})
	service.Post("k", "").Expect(t, "500")
	service.Post("k", "").Expect(t, "500")
}

func TestTraceOfReverseProxyCallbackIsNotModified(t *testing.T) {
	backend, _ := startBackend(t, false, false)
	sharedTrace, proxy := new(httptrace.ClientTrace), newReverseProxy(backend)
	setURL := proxy.Rewrite
	proxy.Rewrite = func(r *httputil.ProxyRequest) {
		httptrace.WithClientTrace(r.In.Context(), sharedTrace)
		setURL(r)
	}
	newService(t, proxy.ServeHTTP).Post("k", "{}").Expect(t, "500")
	if sharedTrace.WroteHeaderField != nil {
		t.Error("httptrace.WithClientTrace added hooks to the callback's trace")
	}
}
