package main

import (
	"crypto/rand"
	"fmt"
	"io"
	"log"
	"log/slog"
	"net/http"
	"net/http/httputil"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/idempotency/idempotency/internal/testing/testserver"
)

// serveBareProxy is the baseline. It has idemproxy's connection pool, without which it would
// open a connection for most requests. If authURL is not empty, it first calls that as idemproxy does.
func serveBareProxy(address, upstream, authURL string) {
	target, err := url.Parse(upstream)
	if err != nil {
		log.Fatal(err)
	}
	proxy := httputil.NewSingleHostReverseProxy(target)
	proxy.Transport = newTransport()
	auth := authenticator{&options{authTimeout: time.Minute}, newTransport(), slog.Default()}
	auth.options.authURL, _ = url.Parse(authURL)
	log.Fatal(http.ListenAndServe(address, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if authURL != "" {
			if _, isAuthenticated := auth.fetchScope(w, r); !isAuthenticated {
				return
			}
		}
		_ = http.NewResponseController(w).EnableFullDuplex() // otherwise it truncates some large responses
		proxy.ServeHTTP(w, r)
	})))
}

// A workload is one round of requests, each with a new key.
type workload struct {
	connectionCount, requestCount int
	request, response             string
}

// newJSONBody returns an object of size bytes, with a random base32 string.
func newJSONBody(size int) string {
	var text strings.Builder
	for text.Len() < size {
		text.WriteString(rand.Text())
	}
	return `{"item":"` + text.String()[:size-len(`{"item":""}`)] + `"}`
}

func BenchmarkThroughput(b *testing.B) {
	load := workload{64, 2000, newJSONBody(256), newJSONBody(256)}
	auth := startService(b, func(w http.ResponseWriter, _ *http.Request) { w.Header().Set("Idempotency-Scope", "alice") })
	b.Run("scope-header", func(b *testing.B) { compareProxies(b, load, "", "-scope-header", "X-User") })
	b.Run("auth-url", func(b *testing.B) {
		auth.requestCount.Store(0)
		compareProxies(b, load, "", "-auth-url", auth.URL)
		auth.expectRequestCount(b, int64((b.N+1)*load.requestCount))
	})
	b.Run("auth-url-in-both", func(b *testing.B) { compareProxies(b, load, auth.URL, "-auth-url", auth.URL) })
}

func BenchmarkLatency(b *testing.B) {
	small := newJSONBody(256)
	run := func(name string, load workload) {
		b.Run(name, func(b *testing.B) { compareProxies(b, load, "", "-scope-header", "X-User") })
	}
	run("small", workload{1, 200, small, small})
	for _, mebibytes := range []int{1, 8} {
		large := newJSONBody(mebibytes << 20)
		run(fmt.Sprintf("request-%dMiB", mebibytes), workload{1, 16 / mebibytes, large, small})
		run(fmt.Sprintf("response-%dMiB", mebibytes), workload{1, 16 / mebibytes, small, large})
	}
}

// compareProxies measures idemproxy on Redis and a bare ReverseProxy, each in its own process.
// An iteration is a pair of rounds, one for each.
func compareProxies(b *testing.B, load workload, bareAuthURL string, flags ...string) {
	upstream := startService(b, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		w.Header().Set("Content-Length", strconv.Itoa(len(load.response)))
		_, _ = io.WriteString(w, load.response)
	})
	proxy := startProxy(b, upstream, append(flags, "-store", "redis://"+testserver.StartRedis(b).Addr)...)
	bareAddress := findFreeAddress(b)
	startProgram(b, "bare", bareAddress, bareAddress, upstream.URL, bareAuthURL)
	transport := newTransport()
	defer transport.CloseIdleConnections()
	measurePair := func() (bareSeconds, proxySeconds float64) {
		return load.measureRound(b, transport, bareAddress).Seconds(), load.measureRound(b, transport, proxy.Addr).Seconds()
	}

	measurePair() // opens the connections
	var bareTotal, proxyTotal float64
	var percentages []float64
	for b.Loop() {
		bareSeconds, proxySeconds := measurePair()
		bareTotal += bareSeconds
		proxyTotal += proxySeconds
		percentages = append(percentages, 100*bareSeconds/proxySeconds)
	}
	upstream.expectRequestCount(b, int64(2*(b.N+1)*load.requestCount))
	slices.Sort(percentages)
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(float64(b.N*load.requestCount)/bareTotal, "bare-requests/s")
	b.ReportMetric(float64(b.N*load.requestCount)/proxyTotal, "requests/s")
	b.ReportMetric(100*bareTotal/proxyTotal, "%-of-bare")
	b.ReportMetric(percentages[b.N/10], "%-p10")
	b.ReportMetric(percentages[b.N*9/10], "%-p90")
}

func (w workload) measureRound(b *testing.B, transport *http.Transport, address string) time.Duration {
	var sentCount atomic.Int64
	var workers sync.WaitGroup
	start := time.Now()
	for range w.connectionCount {
		workers.Go(func() {
			for sentCount.Add(1) <= int64(w.requestCount) {
				if err := w.postNewKey(transport, address); err != nil {
					b.Error(err)
					return
				}
			}
		})
	}
	workers.Wait()
	return time.Since(start)
}

func (w workload) postNewKey(transport *http.Transport, address string) error {
	request, err := http.NewRequest(http.MethodPost, "http://"+address+"/orders", strings.NewReader(w.request))
	if err != nil {
		return err
	}
	request.Header = http.Header{"Content-Type": {"application/json"}, "Idempotency-Key": {rand.Text()}, "X-User": {"alice"}}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	size, err := io.Copy(io.Discard, response.Body)
	if err != nil || response.StatusCode != http.StatusOK || size != int64(len(w.response)) {
		return fmt.Errorf("%s: got status %d, %d bytes and error %w, expected 200 and %d bytes", address, response.StatusCode, size, err, len(w.response))
	}
	return nil
}
