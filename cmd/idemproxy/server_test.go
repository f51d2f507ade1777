package main

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"testing"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/internal/storeurl"
	"github.com/idempotency/idempotency/internal/testing/testserver"
)

// A blockingService responds with "finished" once unblock has been called.
type blockingService struct {
	*service
	started chan struct{}
	unblock func()
}

func startBlockingService(t *testing.T) *blockingService {
	started, unblocked := make(chan struct{}, 16), make(chan struct{})
	s := startService(t, func(w http.ResponseWriter, _ *http.Request) {
		started <- struct{}{}
		<-unblocked
		fmt.Fprint(w, "finished")
	})
	unblock := sync.OnceFunc(func() { close(unblocked) })
	t.Cleanup(unblock)
	return &blockingService{s, started, unblock}
}

func sendInBackground(request *http.Request) <-chan result {
	results := make(chan result, 1)
	go func() { results <- sendRequest(request) }()
	return results
}

func (p *proxyProcess) startOrder() <-chan result {
	return sendInBackground(p.newRequest(http.MethodPost, "/orders", "Idempotency-Key", "first"))
}

// openOperator opens the default store of proxy as idemctl does.
func openOperator(t *testing.T, proxy *proxyProcess) idempotency.Operator {
	location := storeurl.Config{URL: "sqlite:" + filepath.Join(proxy.directory, "idempotency.db"), Unmanaged: true}
	st, closeStore, err := storeurl.Open(t.Context(), location, os.Getenv)
	requireNoError(t, err)
	t.Cleanup(closeStore)
	secrets, err := idempotency.ParseSecrets(encodedSecret)
	requireNoError(t, err)
	mw, err := idempotency.New(idempotency.Config{Store: st, Secrets: secrets})
	requireNoError(t, err)
	return mw.Operator()
}

func waitForRecords(t *testing.T, operator idempotency.Operator) (records []idempotency.Record) {
	testserver.WaitUntil(t, "the store has a record", func() error {
		for record, err := range operator.List(t.Context(), "") {
			requireNoError(t, err)
			records = append(records, record)
		}
		if len(records) == 0 {
			return idempotency.ErrNoRecord
		}
		return nil
	})
	return records
}

func TestOnlyReplicasOfOneServiceShareResponses(t *testing.T) {
	t.Parallel()
	for name, startStore := range map[string]func(*testing.T) string{
		"SQLite":   func(t *testing.T) string { return "sqlite:" + filepath.Join(t.TempDir(), "shared.db") },
		"Redis":    func(t *testing.T) string { return "redis://" + testserver.StartRedis(t).Addr },
		"Postgres": func(t *testing.T) string { return testserver.PostgresURL(testserver.StartPostgres(t).Addr) },
		"MySQL":    func(t *testing.T) string { return "mysql://root@" + testserver.StartMySQL(t).Addr + "/test" },
	} {
		t.Run(name, func(t *testing.T) {
			storeURL := startStore(t)
			orders, other := startService(t, nil), startService(t, nil)
			startProxy(t, orders, "-single-tenant", "-store", storeURL).postOrder().expectResponse(t, 201, "order 1")

			replica := startProxy(t, other, "-single-tenant", "-store", storeURL, "-service", orders.URL)
			replica.postOrder().expectResponse(t, 201, "order 1")
			otherProxy := startProxy(t, other, "-single-tenant", "-store", storeURL)
			otherProxy.postOrder().expectResponse(t, 500, "idempotency_misconfigured")
			otherProxy.waitForLog("its own -prefix or -table or, if they are one service, set the same -service in both")
			orders.expectRequestCount(t, 1)
			other.expectRequestCount(t, 0)
		})
	}
}

func TestKilledProxyRunsNothingTwice(t *testing.T) {
	t.Parallel()
	upstream := startBlockingService(t)
	proxy := startProxy(t, upstream.service, "-single-tenant")
	first := proxy.startOrder()
	<-upstream.started
	proxy.Crash()
	(<-first).expectResponse(t, 0, "")
	upstream.unblock()
	proxy.Start()
	testserver.WaitUntil(t, "the run is abandoned", func() error { return proxy.postOrder().checkResponse(503, "idempotency_outcome_unknown") })

	operator := openOperator(t, proxy)
	id := waitForRecords(t, operator)[0].ID
	requireNoError(t, operator.Resolve(t.Context(), id, idempotency.Response{Status: 201, Body: []byte("resolved")}))
	proxy.Crash()
	proxy.Start()
	proxy.postOrder().expectResponse(t, 201, "resolved")
	upstream.expectRequestCount(t, 1)
}

func TestSIGTERMFinishesRunningRequest(t *testing.T) {
	t.Parallel()
	upstream := startBlockingService(t)
	adminAddress := findFreeAddress(t)
	proxy := startProxy(t, upstream.service, "-single-tenant", "-admin-listen", adminAddress)
	first := proxy.startOrder()
	<-upstream.started
	proxy.Signal(syscall.SIGTERM)
	proxy.waitForLog("shutting down")
	getAdminPage(t, adminAddress, "/healthz").expectResponse(t, 503, "shutting down")
	upstream.unblock()
	(<-first).expectResponse(t, 200, "finished")
	testserver.WaitUntil(t, "the process exits", func() error { return getAdminPage(t, adminAddress, "/healthz").checkResponse(0, "") })

	proxy.Crash()
	proxy.Start()
	proxy.postOrder().expectResponse(t, 200, "finished")
	upstream.expectRequestCount(t, 1)
}

// In idemproxy 2>&1 | tee, Ctrl-C ends the reader of the log before the proxy logs its shutdown.
func TestClosedLogPipeDoesNotInterruptShutdown(t *testing.T) {
	t.Parallel()
	upstream := startBlockingService(t)
	proxy := &proxyProcess{Process: &testserver.Process{Addr: findFreeAddress(t)}, tb: t}
	cmd := newCommand(t, "idemproxy", t.TempDir(), "-listen", proxy.Addr, "-upstream", upstream.URL, "-single-tenant")
	logPipe, err := cmd.StderrPipe()
	requireNoError(t, err)
	requireNoError(t, cmd.Start())
	testserver.WaitUntil(t, "the proxy serves", func() error { return checkServing(proxy.Addr) })
	first := proxy.startOrder()
	<-upstream.started
	requireNoError(t, logPipe.Close())
	requireNoError(t, cmd.Process.Signal(os.Interrupt))
	testserver.WaitUntil(t, "the listener closes", func() error {
		return sendRequest(proxy.newRequest(http.MethodPost, "/orders", "Idempotency-Key", "first")).checkResponse(0, "")
	})
	upstream.unblock()
	(<-first).expectResponse(t, 200, "finished")
	requireNoError(t, cmd.Wait())
}

func TestShutdownTimeoutReportsUnfinishedRequest(t *testing.T) {
	t.Parallel()
	upstream := startBlockingService(t)
	proxy := startProxy(t, upstream.service, "-single-tenant", "-shutdown-timeout", "10ms")
	first := proxy.startOrder()
	<-upstream.started
	proxy.Signal(syscall.SIGTERM)
	proxy.waitForLog("raise -shutdown-timeout")
	if got := <-first; got.status == http.StatusOK {
		t.Errorf("got %+v, expected a failure", got)
	}
}

func TestKeylessRequestAtShutdownTimeoutIsNoFailure(t *testing.T) {
	t.Parallel()
	upstream := startBlockingService(t)
	proxy := &proxyProcess{Process: &testserver.Process{Addr: findFreeAddress(t)}, tb: t}
	args := []string{
		"-listen", proxy.Addr, "-upstream", upstream.URL, "-single-tenant", "-shutdown-timeout", "10ms",
		"-store", "sqlite:" + filepath.Join(t.TempDir(), "records.db"),
	}
	ctx, stop := context.WithCancel(t.Context())
	exitStatus := make(chan int, 1)
	go func() {
		exitStatus <- runProgram(ctx, args, environment{stderr: io.Discard, getenv: func(string) string { return "" }})
	}()
	testserver.WaitUntil(t, "the proxy serves", func() error { return checkServing(proxy.Addr) })
	keyless := sendInBackground(proxy.newRequest(http.MethodGet, "/events"))
	<-upstream.started
	stop()
	if status := <-exitStatus; status != 0 {
		t.Errorf("got exit status %d, expected 0", status)
	}
	(<-keyless).expectResponse(t, 0, "")
}

func TestAdminAddressServesHealthAndMetrics(t *testing.T) {
	t.Parallel()
	redis := testserver.StartRedis(t)
	upstream := startService(t, nil)
	adminAddress := findFreeAddress(t)
	proxy := startProxy(t, upstream, "-single-tenant", "-store", "redis://"+redis.Addr, "-admin-listen", adminAddress)
	proxy.postOrder().expectResponse(t, 201, "order 1")
	proxy.postOrder().expectResponse(t, 201, "order 1")
	getAdminPage(t, adminAddress, "/metrics").expectResponse(t, 200, `idempotency_requests_total{idempotency_outcome="replayed"} 1`)
	getAdminPage(t, adminAddress, "/healthz").expectResponse(t, 200, "ok")

	redis.Crash()
	getAdminPage(t, adminAddress, "/healthz").expectResponse(t, 503, "check health")
	proxy.postOrder().expectResponse(t, 503, "idempotency_store_unavailable")
	sendRequest(proxy.newRequest(http.MethodGet, "/metrics")).expectResponse(t, 201, "order 2")
	redis.Start()
	testserver.WaitUntil(t, "the proxy is healthy", func() error { return getAdminPage(t, adminAddress, "/healthz").checkResponse(200, "ok") })
}

func getAdminPage(t *testing.T, address, path string) result {
	request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, "http://"+address+path, nil)
	requireNoError(t, err)
	return sendRequest(request)
}

func TestFlagsConfigureMiddleware(t *testing.T) {
	t.Parallel()
	upstream := startService(t, nil)
	proxy := startProxy(t, upstream, "-single-tenant", "-dialect", "ietf", "-ttl", "1s")
	sendRequest(proxy.newRequest(http.MethodPost, "/orders", "Idempotency-Key", "unquoted")).expectResponse(t, 400, "structured field")
	testserver.WaitUntil(t, "the key expires", func() error { return proxy.postOrder().checkResponse(201, "order 2") })

	startProxy(t, upstream, "-single-tenant", "-max-request-bytes", "1").postOrder().expectResponse(t, 413, "request_too_large")
	proxy = startProxy(t, upstream, "-single-tenant", "-max-response-bytes", "1")
	proxy.postOrder().expectResponse(t, 201, "order 3")
	proxy.postOrder().expectResponse(t, 410, "idempotency_response_unavailable")
}
