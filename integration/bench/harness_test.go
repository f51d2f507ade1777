package bench

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gofiber/fiber/v3"
	fiberidem "github.com/gofiber/fiber/v3/middleware/idempotency"
	"github.com/valyala/fasthttp"
)

func getScope(*http.Request) string { return "acct_1NvQ2e" }

// A workload describes the requests and responses of one benchmark case.
type workload struct {
	requestCount, clientCount int
	contentType               string
	body                      []byte
	responseSize              int    // bytes; 512 by default
	usesAPIObjects            bool   // API objects, or a list of them if responseSize is set; otherwise random text
	flushCount                int    // the number of chunks in which the response is streamed
	protocol                  string // "" calls the handler directly
	// reusesSystems runs five times as many rounds on one pair of systems. Short rounds that
	// follow each other closely cancel more of a shared machine's noise.
	reusesSystems bool
}

// An app is the handler behind each system under test. Its response begins with the
// request's key, so that a response for another key is detected.
type app struct {
	runCount  atomic.Int64
	workload  workload
	responses [][]byte
	buffers   sync.Pool
}

const keySize = 36

func newApp(load workload) *app {
	a := &app{workload: load, responses: load.newResponses()}
	a.buffers.New = func() any { return new(make([]byte, keySize)) }
	return a
}

// getResponseSuffix returns the bytes that follow key in its response.
func (a *app) getResponseSuffix(key string) []byte {
	return a.responses[(int(key[0])*961+int(key[1])*31+int(key[2]))%len(a.responses)]
}

func (a *app) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if size, _ := io.Copy(io.Discard, r.Body); size == int64(len(a.workload.body)) {
		a.runCount.Add(1)
	}
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(http.StatusCreated)
	key := a.buffers.Get().(*[]byte)
	sentKey := r.Header["Idempotency-Key"][0]
	suffix := a.getResponseSuffix(sentKey)
	copy(*key, sentKey)
	_, _ = w.Write(*key)
	a.buffers.Put(key)
	if a.workload.flushCount == 0 {
		_, _ = w.Write(suffix)
		return
	}
	for chunk := range slices.Chunk(suffix, len(suffix)/a.workload.flushCount) {
		_, _ = w.Write(chunk)
		_ = http.NewResponseController(w).Flush()
	}
}

// A sendFunc sends one request at a time. The body is valid until its next call.
type sendFunc func(key string) (status int, body []byte)

// A systemFactory starts a new system under test around an app, and returns a constructor for its clients.
type systemFactory func(tb testing.TB, a *app) func() sendFunc

// newMiddlewareFactory adapts net/http middleware to a systemFactory.
func newMiddlewareFactory(wrap func(testing.TB, http.Handler) http.Handler) systemFactory {
	return func(tb testing.TB, a *app) func() sendFunc {
		h := wrap(tb, a)
		if a.workload.protocol == "" {
			return func() sendFunc { return newDirectClient(h, a.workload) }
		}
		server := httptest.NewUnstartedServer(h)
		server.EnableHTTP2 = a.workload.protocol == "HTTP/2"
		if server.EnableHTTP2 {
			server.StartTLS()
		} else {
			server.Start()
		}
		tb.Cleanup(server.Close)
		server.Client().Transport.(*http.Transport).MaxIdleConnsPerHost = a.workload.clientCount
		return func() sendFunc { return newHTTPClient(server, a.workload) }
	}
}

type responseBuffer struct {
	header http.Header
	status int
	bytes.Buffer
}

func (w *responseBuffer) Header() http.Header    { return w.header }
func (w *responseBuffer) WriteHeader(status int) { w.status = status }
func (w *responseBuffer) Flush()                 {}

// newDirectClient calls h in process. It reuses its request and writer to minimize the overhead in both measurements.
func newDirectClient(h http.Handler, load workload) sendFunc {
	body := bytes.NewReader(load.body)
	keys := make([]string, 1)
	ctx, cancel := context.WithCancel(context.Background()) // as a server's requests have
	_ = cancel                                              // it has no parent to release
	r := httptest.NewRequestWithContext(ctx, http.MethodPost, "/v1/payments", body)
	r.Header = http.Header{ // the headers that curl sends
		"Idempotency-Key": keys, "Content-Type": {load.contentType}, "Content-Length": {fmt.Sprint(len(load.body))},
		"Authorization": {"Bearer token"}, "User-Agent": {"curl/8.5.0"}, "Accept": {"*/*"},
	}
	w := &responseBuffer{header: http.Header{}}
	originalBody := r.Body
	return func(key string) (int, []byte) {
		keys[0] = key
		r.Body = originalBody
		body.Reset(load.body)
		clear(w.header)
		w.Reset()
		h.ServeHTTP(w, r)
		return w.status, w.Bytes()
	}
}

func newHTTPClient(server *httptest.Server, load workload) sendFunc {
	var body bytes.Buffer
	return func(key string) (int, []byte) {
		r, _ := http.NewRequest(http.MethodPost, server.URL+"/v1/payments", bytes.NewReader(load.body))
		r.Header = http.Header{"Idempotency-Key": {key}, "Content-Type": {load.contentType}}
		resp, err := server.Client().Do(r)
		if err != nil {
			return 0, []byte(err.Error())
		}
		defer resp.Body.Close()
		body.Reset()
		_, _ = body.ReadFrom(resp.Body)
		return resp.StatusCode, body.Bytes()
	}
}

// startFiber uses Fiber's middleware with its defaults. That middleware does not compare requests.
func startFiber(_ testing.TB, a *app) func() sendFunc {
	f := fiber.New()
	f.Use(fiberidem.New())
	f.Post("/v1/payments", func(c fiber.Ctx) error {
		a.runCount.Add(1)
		c.Status(http.StatusCreated).Set("Content-Type", "application/json")
		_, _ = c.WriteString(c.Get("X-Idempotency-Key"))
		_, err := c.Write(a.getResponseSuffix(c.Get("X-Idempotency-Key")))
		return err
	})
	handle := f.Handler()
	return func() sendFunc {
		var c fasthttp.RequestCtx
		c.Request.Header.SetMethod(http.MethodPost)
		c.Request.SetRequestURI("/v1/payments")
		c.Request.SetBody(a.workload.body)
		return func(key string) (int, []byte) {
			c.Request.Header.Set("X-Idempotency-Key", key)
			c.ResetUserValues()
			c.Response.Reset()
			handle(&c)
			return c.Response.StatusCode(), c.Response.Body()
		}
	}
}

// newKeys returns keyCount random keys, concatenated.
func newKeys(keyCount int) string {
	var raw [keySize / 2]byte
	keys := make([]byte, 0, keyCount*keySize)
	for range keyCount {
		binary.LittleEndian.PutUint64(raw[:], rand.Uint64())
		binary.LittleEndian.PutUint64(raw[8:], rand.Uint64())
		keys = hex.AppendEncode(keys, raw[:])
	}
	return string(keys)
}

// A timing is the result of one call to sendAll.
type timing struct{ perRequest, p99 time.Duration }

// sendAll sends each key once, and verifies every response.
func sendAll(tb testing.TB, a *app, newClient func() sendFunc, keys string) timing {
	keyCount := len(keys) / keySize
	var latencies []time.Duration
	if a.workload.clientCount > 1 {
		latencies = make([]time.Duration, keyCount)
	}
	var nextIndex atomic.Int64
	var wg sync.WaitGroup
	start := time.Now()
	for range max(a.workload.clientCount, 1) {
		wg.Go(func() {
			send := newClient()
			for i := int(nextIndex.Add(1)) - 1; i < keyCount; i = int(nextIndex.Add(1)) - 1 {
				var sentAt time.Duration
				if latencies != nil {
					sentAt = time.Since(start)
				}
				key := keys[i*keySize:][:keySize]
				status, body := send(key)
				if latencies != nil {
					latencies[i] = time.Since(start) - sentAt
				}
				if status != http.StatusCreated || len(body) < keySize || string(body[:keySize]) != key || !bytes.Equal(body[keySize:], a.getResponseSuffix(key)) {
					tb.Errorf("key %s: got status %d and body %.200s, expected 201 and the response for that key", key, status, body)
					return
				}
			}
		})
	}
	wg.Wait()
	t := timing{perRequest: time.Since(start) / time.Duration(keyCount)}
	if latencies != nil {
		slices.Sort(latencies)
		t.p99 = latencies[keyCount*99/100]
	}
	return t
}

// A cleanupScope is a testing.TB whose cleanups can be run early.
type cleanupScope struct {
	testing.TB
	cleanups []func()
}

func (s *cleanupScope) Cleanup(f func()) { s.cleanups = append(s.cleanups, f) }

func (s *cleanupScope) runCleanups() {
	for _, f := range slices.Backward(s.cleanups) {
		f()
	}
}

// A measureFunc times first requests for new keys, and then their replays.
type measureFunc func() [2]timing

// warmUpSystem starts a system, which stops with tb, and opens its connections.
func warmUpSystem(tb testing.TB, load workload, startSystem systemFactory) measureFunc {
	a := newApp(load)
	newClient := startSystem(tb, a)
	sendTwice := func(keyCount int) [2]timing {
		keys := newKeys(keyCount)
		a.runCount.Store(0)
		runtime.GC()
		times := [2]timing{sendAll(tb, a, newClient, keys), sendAll(tb, a, newClient, keys)}
		if a.runCount.Load() != int64(keyCount) {
			tb.Errorf("got %d runs, expected %d", a.runCount.Load(), keyCount)
		}
		return times
	}
	sendTwice(max(load.requestCount/10+1, min(4*load.clientCount, load.requestCount)))
	return func() [2]timing { return sendTwice(load.requestCount) }
}

// measureSystem makes one measurement on a new system.
func measureSystem(tb testing.TB, load workload, startSystem systemFactory) [2]timing {
	round := &cleanupScope{TB: tb}
	defer round.runCleanups()
	return warmUpSystem(round, load, startSystem)()
}

func computeMedian[T cmp.Ordered](values []T) T {
	return slices.Sorted(slices.Values(values))[len(values)/2]
}

// compareSystems prints the speedup of candidate over baseline. The rounds alternate which one runs first.
func compareSystems(tb testing.TB, roundCount int, load workload, candidate, baseline systemFactory) {
	measureCandidate := func() [2]timing { return measureSystem(tb, load, candidate) }
	measureBaseline := func() [2]timing { return measureSystem(tb, load, baseline) }
	if load.reusesSystems {
		measureCandidate, measureBaseline = warmUpSystem(tb, load, candidate), warmUpSystem(tb, load, baseline)
		roundCount *= 5
	}
	candidateTimings := make([][2]timing, roundCount)
	baselineTimings := make([][2]timing, roundCount)
	for round := range roundCount {
		if round%2 == 0 {
			candidateTimings[round] = measureCandidate()
			baselineTimings[round] = measureBaseline()
		} else {
			baselineTimings[round] = measureBaseline()
			candidateTimings[round] = measureCandidate()
		}
	}
	for phase, phaseName := range []string{"first", "replay"} {
		var ratios []float64
		for round := range roundCount {
			ratios = append(ratios, float64(baselineTimings[round][phase].perRequest)/float64(candidateTimings[round][phase].perRequest))
		}
		slices.Sort(ratios)
		lowerQuartile, upperQuartile := ratios[roundCount/4], ratios[roundCount*3/4]
		candidateMedian := computeMedianTiming(candidateTimings, phase)
		baselineMedian := computeMedianTiming(baselineTimings, phase)
		fmt.Printf("%-50s %-6s %5.2fx (%.2f-%.2f) %10v vs %-10v", tb.Name(), phaseName,
			computeMedian(ratios), lowerQuartile, upperQuartile, candidateMedian.perRequest, baselineMedian.perRequest)
		if load.clientCount > 1 {
			fmt.Printf(" p99 %v vs %v", candidateMedian.p99.Round(time.Microsecond), baselineMedian.p99.Round(time.Microsecond))
		}
		fmt.Println()
	}
}

// computeMedianTiming returns the median of each field over all rounds of one phase.
func computeMedianTiming(rounds [][2]timing, phase int) timing {
	var perRequestTimes, p99Times []time.Duration
	for _, round := range rounds {
		perRequestTimes = append(perRequestTimes, round[phase].perRequest)
		p99Times = append(p99Times, round[phase].p99)
	}
	return timing{perRequest: computeMedian(perRequestTimes), p99: computeMedian(p99Times)}
}
