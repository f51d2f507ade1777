package bench

import (
	"crypto/sha256"
	"encoding/json/jsontext"
	"flag"
	"fmt"
	"math"
	"net/http"
	"slices"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/canon"
	"github.com/idempotency/idempotency/internal/testing/testserver"
	pgstore "github.com/idempotency/idempotency/store_postgres"
)

var roundCount = flag.Int("rounds", 5, "paired runs for each ratio")

type benchmarkCase struct {
	name                      string
	requestCount, clientCount int
	workload                  workload
	setUp                     func(testing.TB) systemPair
}

func setUpMemory(testing.TB) systemPair   { return newMemoryPair() }
func setUpFiber(testing.TB) systemPair    { return systemPair{newMemoryPair().candidate, startFiber} }
func setUpRedis(tb testing.TB) systemPair { return newRedisPair(testserver.StartRedis(tb).Addr) }
func setUpPostgres(tb testing.TB) systemPair {
	return newPostgresPair(testserver.StartPostgres(tb).Addr)
}

var (
	defaultWorkload     = newJSONWorkload([]byte(paymentJSON))
	objectWorkload      = modifyWorkload(defaultWorkload, func(load *workload) { load.usesAPIObjects = true })
	largeListWorkload   = modifyWorkload(objectWorkload, func(load *workload) { load.responseSize = 1 << 20 })
	largeRandomWorkload = modifyWorkload(defaultWorkload, func(load *workload) { load.responseSize = 1 << 20 })
)

var targetCases = []benchmarkCase{
	{"memory/json-256B", 200_000, 1, defaultWorkload, setUpMemory},
	{"memory/opaque-256B", 200_000, 1, newOpaqueWorkload(256), setUpMemory},
	{"memory/opaque-4KiB", 100_000, 1, newOpaqueWorkload(4 << 10), setUpMemory},
	{"memory/json-256B-64-callers", 200_000, 64, defaultWorkload, setUpMemory},
	{"memory/json-64KiB", 2000, 1, newJSONWorkload(jsonShapes[0].generate(64 << 10)), setUpMemory},
	{"memory/json-1MiB", 100, 1, newJSONWorkload(jsonShapes[0].generate(1 << 20)), setUpMemory},
	{"fiber/json-256B", 200_000, 1, defaultWorkload, setUpFiber},
	{"objects/memory", 200_000, 1, objectWorkload, setUpMemory},
	{"objects/redis-64-callers", 60_000, 64, objectWorkload, setUpRedis},
	{"objects/redis-1-caller", 10_000, 1, objectWorkload, setUpRedis},
	{"objects/postgres-64-callers", 20_000, 64, objectWorkload, setUpPostgres},
	{"objects/postgres-1-caller", 2000, 1, objectWorkload, setUpPostgres},
}

func modifyWorkload(load workload, modify func(*workload)) workload {
	modify(&load)
	return load
}

var wideCases = []benchmarkCase{
	{"http1", 30_000, 64, modifyWorkload(defaultWorkload, func(load *workload) { load.protocol = "HTTP/1.1" }), setUpMemory},
	{"http2", 20_000, 64, modifyWorkload(defaultWorkload, func(load *workload) { load.protocol = "HTTP/2" }), setUpMemory},
	{"http1-redis", 20_000, 64, modifyWorkload(defaultWorkload, func(load *workload) { load.protocol = "HTTP/1.1" }), setUpRedis},
	{"http1-postgres", 10_000, 64, modifyWorkload(defaultWorkload, func(load *workload) { load.protocol = "HTTP/1.1" }), setUpPostgres},
	{"http1-stream-100-flushes", 1000, 8, modifyWorkload(defaultWorkload, func(load *workload) {
		load.protocol = "HTTP/1.1"
		load.responseSize = 10 << 10
		load.flushCount = 100
	}), setUpMemory},
	{"form-256B", 100_000, 1, newFormWorkload(), setUpMemory},
	{"multipart-1KiB", 30_000, 1, newMultipartWorkload(1 << 10), setUpMemory},
	{"multipart-512KiB", 500, 1, newMultipartWorkload(512 << 10), setUpMemory},
	{"upload-10MiB", 20, 1, newOpaqueWorkload(10 << 20), setUpMemory},
	{"response-1MiB", 500, 1, largeListWorkload, setUpMemory},
	{"response-1MiB-redis", 300, 8, largeListWorkload, setUpRedis},
	{"response-1MiB-postgres", 100, 8, largeListWorkload, setUpPostgres},
	{"random-1MiB-redis", 100, 8, largeRandomWorkload, setUpRedis},
	{"random-1MiB-postgres", 100, 8, largeRandomWorkload, setUpPostgres},
	{"redis-cluster", 40_000, 64, defaultWorkload, func(tb testing.TB) systemPair {
		nodes := testserver.StartRedisCluster(tb, false)
		return newRedisPair(nodes[0].Addr, nodes[1].Addr)
	}},
}

// loadCases vary the number of callers, and the distance to the store.
var loadCases = slices.Concat(
	newLoadCases("redis-1ms-away", 40, setUpRemoteRedis, 4, 16, 64, 512),
	newLoadCases("postgres-1ms-away", 100, setUpRemotePostgres, 4, 16, 64, 512),
	newLoadCases("redis", 400, setUpRedis, 1, 4, 16, 64),
	newLoadCases("postgres", 300, setUpPostgres, 1, 4, 16, 64),
	newLoadCases("one-transaction", 200, setUpOneTransaction, 1, 64),
)

// newLoadCases scales requestCount with the square root of each client count, so that the cases take similar times.
func newLoadCases(name string, requestCount int, setUp func(testing.TB) systemPair, clientCounts ...int) (cases []benchmarkCase) {
	load := modifyWorkload(defaultWorkload, func(load *workload) { load.reusesSystems = true })
	for _, clientCount := range clientCounts {
		scaledCount := requestCount * int(math.Sqrt(float64(clientCount)))
		cases = append(cases, benchmarkCase{fmt.Sprintf("%s/%d-callers", name, clientCount), max(scaledCount, 10*clientCount), clientCount, load, setUp})
	}
	return cases
}

func setUpRemoteRedis(tb testing.TB) systemPair {
	return newRedisPair(addLatency(tb, testserver.StartRedis(tb)))
}

func setUpRemotePostgres(tb testing.TB) systemPair {
	return newPostgresPair(addLatency(tb, testserver.StartPostgres(tb)))
}

// addLatency returns the address of a proxy that delays each write to server by 1 ms.
func addLatency(tb testing.TB, server *testserver.Process) string {
	proxy := testserver.NewFaultProxy(tb, server.Addr)
	proxy.Set(func(toServer bool, _ []byte) bool {
		if toServer {
			time.Sleep(time.Millisecond)
		}
		return true
	})
	return proxy.Addr
}

// setUpOneTransaction makes each handler insert a row. The library's handler uses the
// record's transaction, and the baseline's handler commits separately.
func setUpOneTransaction(tb testing.TB) systemPair {
	addr := testserver.StartPostgres(tb, "max_connections=200").Addr
	const createQuery = `CREATE TABLE IF NOT EXISTS ledger (key text)`
	const insertQuery = `INSERT INTO ledger VALUES ($1)`
	return systemPair{
		newMiddlewareFactory(func(tb testing.TB, next http.Handler) http.Handler {
			pool := dialPostgres(tb, addr, "&pool_max_conns=64")
			must(pool.Exec(tb.Context(), createQuery))
			cfg := idempotency.Config{Store: openPostgres(tb, pool).OneTransaction(pgx.TxOptions{})}
			return newProtectedHandler(cfg, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				must(must(pgstore.Tx(r.Context())).Exec(r.Context(), insertQuery, r.Header.Get("Idempotency-Key")))
				next.ServeHTTP(w, r)
			}))
		}),
		newMiddlewareFactory(func(tb testing.TB, next http.Handler) http.Handler {
			st := openBaseline(tb, addr)
			must(st.Exec(tb.Context(), createQuery))
			return newBaselineHandler(st, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				must(st.Exec(r.Context(), insertQuery, r.Header.Get("Idempotency-Key")))
				next.ServeHTTP(w, r)
			}))
		}),
	}
}

func runCases(b *testing.B, cases []benchmarkCase) {
	for _, benchCase := range cases {
		b.Run(benchCase.name, func(b *testing.B) {
			benchCase.workload.requestCount = benchCase.requestCount
			benchCase.workload.clientCount = benchCase.clientCount
			systems := benchCase.setUp(b)
			for b.Loop() {
				compareSystems(b, *roundCount, benchCase.workload, systems.candidate, systems.baseline)
			}
			b.ReportMetric(0, "ns/op")
		})
	}
}

func BenchmarkLoads(b *testing.B) { runCases(b, loadCases) }

func BenchmarkWide(b *testing.B) { runCases(b, wideCases) }

func BenchmarkTargets(b *testing.B) {
	runCases(b, targetCases)
	for _, shape := range jsonShapes {
		b.Run("fingerprint/"+shape.name, func(b *testing.B) {
			for b.Loop() {
				fmt.Printf("%-50s", b.Name())
				for _, size := range []int{256, 4 << 10, 64 << 10, 1 << 20} {
					fmt.Printf(" %d B: %s;", size, compareFingerprints(b, shape.generate(size)))
				}
				fmt.Println()
			}
			b.ReportMetric(0, "ns/op")
		})
	}
}

// compareFingerprints compares the library's canonical JSON with jsontext's RFC 8785 form, both hashed with SHA-256.
func compareFingerprints(b *testing.B, body []byte) string {
	var w canon.Writer
	var buf []byte
	candidate := func() {
		var ok bool
		buf, ok = w.AppendJSON(buf[:0], body, nil)
		if !ok {
			b.Fatalf("AppendJSON rejected %.100s, expected it to be accepted", body)
		}
		sha256.Sum256(buf)
	}
	var value jsontext.Value
	baseline := func() {
		value = append(value[:0], body...)
		must(0, value.Canonicalize())
		sha256.Sum256(value)
	}
	measureDuration := func(f func()) time.Duration {
		f()
		callCount := 0
		start := time.Now()
		for ; time.Since(start) < 30*time.Millisecond; callCount += 4 {
			f()
			f()
			f()
			f()
		}
		return time.Since(start) / time.Duration(callCount)
	}
	var ratios []float64
	var times []time.Duration
	for range *roundCount {
		candidateTime := measureDuration(candidate)
		ratios = append(ratios, float64(measureDuration(baseline))/float64(candidateTime))
		times = append(times, candidateTime)
	}
	return fmt.Sprintf("%.2fx, %v, %v allocs", computeMedian(ratios), computeMedian(times), testing.AllocsPerRun(5, candidate))
}

// TestEverySystemRespondsCorrectly runs each benchmark case with a small workload, and ignores the timings.
func TestEverySystemRespondsCorrectly(t *testing.T) {
	// One number of callers covers each system of loadCases.
	largestLoads := slices.DeleteFunc(slices.Clone(loadCases), func(benchCase benchmarkCase) bool { return benchCase.clientCount != 64 })
	for _, benchCase := range slices.Concat(targetCases, wideCases, largestLoads) {
		t.Run(benchCase.name, func(t *testing.T) {
			benchCase.workload.requestCount = min(max(benchCase.requestCount/100, 4), benchCase.requestCount/10, 20) // fewer for large bodies
			benchCase.workload.clientCount = min(benchCase.clientCount, 4)
			systems := benchCase.setUp(t)
			measureSystem(t, benchCase.workload, systems.candidate)
			measureSystem(t, benchCase.workload, systems.baseline)
		})
	}
}
