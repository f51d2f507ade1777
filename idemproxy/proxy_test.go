package idemproxy_test

import (
	"crypto/rand"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"uuid"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemproxy"
	"github.com/idempotency/idempotency/internal/testing/ruletest"
	memstore "github.com/idempotency/idempotency/store_memory"
)

var discardLogger = log.New(io.Discard, "", 0)

// A proxyFixture is an upstream server behind the proxy and the middleware.
type proxyFixture struct {
	upstream                  *httptest.Server
	proxy                     http.Handler
	entryHandler              http.Handler
	runCount, connectionCount atomic.Int64
}

// newProxyFixture starts an upstream that responds to /warm with 200, and passes other
// requests to handler. If useTLS is true, it uses TLS and HTTP/2.
func newProxyFixture(tb testing.TB, useTLS bool, handler http.HandlerFunc) *proxyFixture {
	f := new(proxyFixture)
	f.upstream = httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if req.URL.Path != "/warm" {
			f.runCount.Add(1)
			handler(w, req)
		}
	}))
	f.upstream.Config.ErrorLog = discardLogger
	f.upstream.Config.ConnState = func(_ net.Conn, state http.ConnState) {
		if state == http.StateNew {
			f.connectionCount.Add(1)
		}
	}
	var base *http.Transport
	f.upstream.EnableHTTP2 = useTLS
	if useTLS {
		f.upstream.StartTLS()
		base = f.upstream.Client().Transport.(*http.Transport)
	} else {
		f.upstream.Start()
	}
	tb.Cleanup(f.upstream.Close)
	f.proxy = f.newProxy(tb, base)

	memoryStore, err := memstore.New(memstore.Config{})
	if err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(func() { memoryStore.Close() })
	// The closure hides the proxy's type from the middleware, as a router would.
	cfg := idempotency.Config{Store: memoryStore, Methods: []string{http.MethodPost, http.MethodGet}}
	cfg.Dialect.ShouldStore = func(r *idempotency.Response) bool { return r.Status < 300 || r.Status == http.StatusTeapot }
	f.entryHandler = ruletest.NewService(tb, cfg, func(w http.ResponseWriter, req *http.Request) { f.proxy.ServeHTTP(w, req) }).Handler
	return f
}

func (f *proxyFixture) newProxy(tb testing.TB, base *http.Transport) http.Handler {
	target, err := url.Parse(f.upstream.URL)
	if err != nil {
		tb.Fatal(err)
	}
	proxy := idemproxy.New(target, base)
	proxy.ErrorLog = discardLogger
	tb.Cleanup((&http.Client{Transport: proxy.Transport}).CloseIdleConnections)
	return proxy
}

func (f *proxyFixture) sendRequest(method, path, key, body string) ruletest.Response {
	req := ruletest.NewRequest(key, body)
	req.Method = method
	req.URL.Path = path
	req.RequestURI = path
	return ruletest.Serve(f.entryHandler, req)
}

func (f *proxyFixture) postOrder() ruletest.Response {
	return f.sendRequest(http.MethodPost, "/orders", "key", "{}")
}

func (f *proxyFixture) expectRunCount(t *testing.T, expected int64) {
	t.Helper()
	if got := f.runCount.Load(); got != expected {
		t.Errorf("got %d upstream runs, expected %d", got, expected)
	}
}

// newRawHandler returns a handler that writes response verbatim and closes the connection.
func newRawHandler(response string) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		if conn, _, err := http.NewResponseController(w).Hijack(); err == nil {
			_, _ = io.WriteString(conn, response)
			conn.Close()
		}
	}
}

func TestUpstreamResponseDeterminesRetryResult(t *testing.T) {
	for name, test := range map[string]struct {
		response, first, retry string
		runCount               int64
	}{
		"with Content-Length":         {"HTTP/1.0 201 X\r\nContent-Length: 2\r\n\r\nok", "201", "201 replay", 1},
		"chunked":                     {"HTTP/1.1 201 X\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n0\r\n\r\n", "201", "201 replay", 1},
		"with no content":             {"HTTP/1.0 204 X\r\n\r\n", "204", "204 replay", 1},
		"shorter than Content-Length": {"HTTP/1.1 201 X\r\nContent-Length: 9\r\n\r\nok", "201", ruletest.ResponseUnavailable, 1},
		"without its last chunk":      {"HTTP/1.1 201 X\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n", "201", ruletest.ResponseUnavailable, 1},
		"without framing":             {"HTTP/1.0 201 X\r\n\r\nok", "201", ruletest.ResponseUnavailable, 1},
		"a failure, unframed":         {"HTTP/1.0 402 X\r\n\r\nno", "402", "402", 2},
		"a stored failure, unframed":  {"HTTP/1.0 418 X\r\n\r\nno", "418", ruletest.ResponseUnavailable, 1},
		"an upstream 504":             {"HTTP/1.0 504 X\r\n\r\n", "504", ruletest.OutcomeUnknown, 1},
		"no response":                 {"", "502", ruletest.OutcomeUnknown, 1},
	} {
		t.Run(name, func(t *testing.T) {
			f := newProxyFixture(t, false, newRawHandler(test.response))
			f.postOrder().Expect(t, test.first)
			f.postOrder().Expect(t, test.retry)
			f.expectRunCount(t, test.runCount)
		})
	}
}

func TestKeyedRequestIsNotResentWhenReusedConnectionBreaks(t *testing.T) {
	for _, test := range []struct{ method, body string }{{http.MethodPost, "{}"}, {http.MethodPost, ""}, {http.MethodGet, ""}} {
		t.Run(test.method+test.body, func(t *testing.T) {
			f := newProxyFixture(t, false, newRawHandler(""))
			f.sendRequest(http.MethodPost, "/warm", "earlier", "").Expect(t, "200")
			f.sendRequest(test.method, "/orders", "key", test.body).Expect(t, "502")
			f.sendRequest(test.method, "/orders", "key", test.body).Expect(t, ruletest.OutcomeUnknown)
			f.expectRunCount(t, 1)
		})
	}
}

func TestUpstreamReceivesOriginalRequest(t *testing.T) {
	f := newProxyFixture(t, true, func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintln(w, r.Proto, r.Host, len(r.Header["Idempotency-Key"]), r.Header["Content-Length"], r.TransferEncoding, r.Header["X-Forwarded-For"])
	})
	for _, test := range []struct{ method, key, body, expected string }{
		{http.MethodPost, "a", "{}", "HTTP/2.0 example.com 1 [2] [] [192.0.2.1]\n"},
		{http.MethodPost, "b", "", "HTTP/2.0 example.com 1 [0] [] [192.0.2.1]\n"},
		{http.MethodGet, "c", "", "HTTP/2.0 example.com 1 [] [] [192.0.2.1]\n"},
		{http.MethodPost, "", "{}", "HTTP/2.0 example.com 0 [2] [] [192.0.2.1]\n"},
	} {
		if got := f.sendRequest(test.method, "/orders", test.key, test.body).Body; got != test.expected {
			t.Errorf("the upstream got %q, expected %q", got, test.expected)
		}
	}
}

// After an upgrade to h2c, the connection's later requests would bypass the middleware.
func TestUpstreamIsNotOfferedH2CUpgrade(t *testing.T) {
	f := newProxyFixture(t, false, func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, r.Header["Connection"], r.Header["Upgrade"])
	})
	for protocol, expected := range map[string]string{
		"h2c": "[] []", "H2C": "[] []", "websocket, h2c": "[] []", "websocket": "[Upgrade] [websocket]",
	} {
		req := ruletest.NewRequest("", "{}")
		req.Header.Set("Connection", "Upgrade, HTTP2-Settings")
		req.Header.Set("Upgrade", protocol)
		if got := ruletest.Serve(f.entryHandler, req).Body; got != expected {
			t.Errorf("Upgrade: %s: the upstream got %q, expected %q", protocol, got, expected)
		}
	}
}

func TestHTTP2ResponseIsStoredOnlyIfItsStreamEnds(t *testing.T) {
	for name, test := range map[string]struct {
		handler      http.HandlerFunc
		first, retry string
	}{
		"ended without a length": {func(w http.ResponseWriter, _ *http.Request) { w.(http.Flusher).Flush() }, "200", "200 replay"},
		"reset in the body": {func(w http.ResponseWriter, _ *http.Request) {
			w.(http.Flusher).Flush()
			panic(http.ErrAbortHandler)
		}, "200", ruletest.ResponseUnavailable},
		"reset before the header": {func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) }, "502", ruletest.OutcomeUnknown},
	} {
		for _, method := range []string{http.MethodPost, http.MethodGet} {
			t.Run(name+" "+method, func(t *testing.T) {
				f := newProxyFixture(t, true, test.handler)
				f.sendRequest(method, "/warm", "earlier", "").Expect(t, "200")
				f.sendRequest(method, "/orders", "key", "").Expect(t, test.first)
				f.sendRequest(method, "/orders", "key", "").Expect(t, test.retry)
				f.expectRunCount(t, 1)
			})
		}
	}
}

func TestUpstreamStatusAndEffectHeaderDetermineRetry(t *testing.T) {
	for _, test := range []struct {
		status        int
		header, retry string
	}{
		{500, "", ruletest.OutcomeUnknown},
		{500, "Retry-After: 1", ruletest.OutcomeUnknown},
		{503, "", ruletest.OutcomeUnknown},
		{507, "", ruletest.OutcomeUnknown},
		{524, "", ruletest.OutcomeUnknown},
		{501, "", "501"},
		{503, "Retry-After: 1", "503"},
		{429, "", "429"},
		{500, "Idempotency-Effect: none", "500"},
		{504, "idempotency-effect:  None ", "504"},
		{200, "Idempotency-Effect: none", "200"},
		{500, "Idempotency-Effect: applied", "500 replay"},
		{400, "Idempotency-Effect: unknown", ruletest.OutcomeUnknown},
		{400, "Idempotency-Effect: invalid", ruletest.OutcomeUnknown},
		{400, "Idempotency-Effect: none\r\nIdempotency-Effect: applied", ruletest.OutcomeUnknown},
		{200, "Idempotency-Effect: invalid", "200 replay"},
	} {
		t.Run(fmt.Sprint(test.status, " ", test.header), func(t *testing.T) {
			head := strings.TrimSuffix(fmt.Sprintf("HTTP/1.1 %d X\r\nConnection: close\r\nContent-Length: 0\r\n%s", test.status, test.header), "\r\n")
			f := newProxyFixture(t, false, newRawHandler(head+"\r\n\r\n"))
			first := f.postOrder().Expect(t, strconv.Itoa(test.status))
			retry := f.postOrder().Expect(t, test.retry)
			if test.retry == strconv.Itoa(test.status) {
				f.expectRunCount(t, 2)
			} else {
				f.expectRunCount(t, 1)
			}
			for _, response := range []ruletest.Response{first, retry, f.sendRequest(http.MethodPost, "/orders", "", "{}")} {
				if got := response.Header["Idempotency-Effect"]; got != nil {
					t.Errorf("the client got Idempotency-Effect: %q, expected none", got)
				}
			}
		})
	}
}

func TestTenantsWithOneKeyDoNotCollideInUpstream(t *testing.T) {
	for _, test := range []struct{ keyHeader, key string }{
		{"Idempotency-Key", "shared"}, {"Idempotency-Key", `"shared"`}, {"X-Idempotency-Key", "shared"}, {"Paypal-Request-Id", "shared"},
	} {
		var tenantByKey sync.Map
		f := newProxyFixture(t, false, func(w http.ResponseWriter, r *http.Request) {
			key := r.Header.Get(test.keyHeader)
			if _, err := uuid.Parse(strings.Trim(key, `"`)); err != nil || key[0] == '"' != (test.key[0] == '"') {
				t.Errorf("%+v: the upstream got the key %s, expected a UUID with the client's quoting", test, key)
			}
			tenant, _ := tenantByKey.LoadOrStore(key, r.Header.Get("Caller"))
			w.Header().Set(test.keyHeader, key)
			fmt.Fprint(w, tenant)
		})
		memoryStore, _ := memstore.New(memstore.Config{})
		t.Cleanup(func() { memoryStore.Close() })
		cfg := idempotency.Config{Store: memoryStore, Dialect: idempotency.Dialect{KeyHeader: test.keyHeader}}
		service := ruletest.NewService(t, cfg, f.proxy.ServeHTTP)
		for _, tenant := range []string{"alice", "bob"} {
			got := service.Post("", "{}", test.keyHeader, test.key, "Caller", tenant).Expect(t, "200")
			if got.Body != tenant || got.Header.Get(test.keyHeader) != test.key {
				t.Errorf("%+v: %s got the response of %s with the key %s", test, tenant, got.Body, got.Header.Get(test.keyHeader))
			}
		}
	}
}

func TestKeyedRequestsShareConnections(t *testing.T) {
	const requestCount = 20
	f := newProxyFixture(t, false, ruletest.CreateOrder)
	for i := range requestCount {
		f.sendRequest(http.MethodPost, "/orders", strconv.Itoa(i), "{}").Expect(t, "201")
	}
	if got := f.connectionCount.Load(); got > requestCount/2 { // a scheduling delay on a loaded machine can open an extra connection
		t.Errorf("%d requests opened %d connections, expected at most half as many", requestCount, got)
	}
}

func TestKeyIsReleasedIfConnectionFails(t *testing.T) {
	f := newProxyFixture(t, true, ruletest.CreateOrder)
	trustingProxy := f.proxy
	f.proxy = f.newProxy(t, nil) // the default transport does not trust the upstream's certificate
	f.postOrder().Expect(t, "502")
	f.proxy = trustingProxy
	f.postOrder().Expect(t, "201")
	f.expectRunCount(t, 1)
}

func BenchmarkProxy(b *testing.B) {
	for _, size := range []int{256, 64 << 10} {
		body := `"` + strings.Repeat("x", size-2) + `"`
		for _, mode := range []string{"bare", "keyless", "first", "replay"} {
			b.Run(fmt.Sprint(size, "/", mode), func(b *testing.B) {
				f := newProxyFixture(b, false, func(w http.ResponseWriter, r *http.Request) {
					_, _ = io.Copy(io.Discard, r.Body)
					_, _ = io.WriteString(w, body)
				})
				var key string
				if mode == "replay" {
					key = "key"
				}
				if mode == "bare" {
					f.entryHandler = f.proxy
				}
				for b.Loop() {
					if mode == "first" {
						key = rand.Text()
					}
					if response := f.sendRequest(http.MethodPost, "/orders", key, body); response.Body != body {
						b.Fatalf("got %v, expected the upstream's body", response)
					}
				}
			})
		}
	}
}

func TestKeylessPostWithKeyHeaderIsNotResent(t *testing.T) {
	f := newProxyFixture(t, false, newRawHandler(""))
	f.sendRequest(http.MethodGet, "/warm", "", "").Expect(t, "200")
	ruletest.Serve(f.entryHandler, ruletest.NewRequest("", "", "X-Idempotency-Key", "key")).Expect(t, "502")
	f.expectRunCount(t, 1)
}

// sendRawRequest returns every byte that a client receives in response to a POST with header.
func (f *proxyFixture) sendRawRequest(t *testing.T, header string) string {
	t.Helper()
	server := httptest.NewServer(f.entryHandler)
	defer server.Close()
	conn, err := net.Dial("tcp", server.Listener.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	fmt.Fprintf(conn, "POST /orders HTTP/1.1\r\nHost: shop\r\nConnection: close\r\nContent-Length: 2\r\n%s\r\n{}", header)
	received, err := io.ReadAll(conn)
	if err != nil {
		t.Fatal(err)
	}
	return string(received)
}

func TestClientReceivesNoPrivateHeader(t *testing.T) {
	const fields = "idempotency-effect: applied\r\nIdempotency-Scope: alice\r\n"
	for _, declaration := range []string{"", "Trailer: Idempotency-Effect, Idempotency-Scope, Checksum\r\n"} {
		f := newProxyFixture(t, false, newRawHandler("HTTP/1.1 103 X\r\n"+fields+"Link: public\r\n\r\n"+
			"HTTP/1.1 201 X\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n"+declaration+fields+"Etag: public\r\n\r\n"+
			"2\r\nok\r\n0\r\n"+fields+"Checksum: public\r\n\r\n"))
		for _, test := range []struct {
			header      string
			publicCount int
		}{{"", 3}, {"Idempotency-Key: key\r\n", 3}, {"Idempotency-Key: key\r\n", 2}} { // a replay has no 103
			received := f.sendRawRequest(t, test.header)
			if strings.Contains(received, "Idempotency-") || strings.Count(received, ": public") != test.publicCount {
				t.Errorf("with %q: got %q, expected no private field and %d public ones", test.header, received, test.publicCount)
			}
		}
		f.expectRunCount(t, 2)
	}
}

func TestClientReceivesOneContinue(t *testing.T) {
	f := newProxyFixture(t, false, func(w http.ResponseWriter, r *http.Request) { _, _ = io.Copy(w, r.Body) })
	for _, header := range []string{"", "Idempotency-Key: key\r\n"} {
		received := f.sendRawRequest(t, header+"Expect: 100-Continue\r\n")
		if strings.Count(received, "HTTP/1.1 100") != 1 || !strings.HasSuffix(received, "{}") {
			t.Errorf("with %q: got %q, expected one 100 Continue, and the echoed body", header, received)
		}
	}
}
