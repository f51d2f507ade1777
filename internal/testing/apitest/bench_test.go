package apitest

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/idempotency/idempotency"
	. "github.com/idempotency/idempotency/internal/testing/ruletest" //nolint:revive // nearly every line uses these fixtures
	memstore "github.com/idempotency/idempotency/store_memory"
)

// makeJSONDocument returns size bytes of JSON, with 12 members per 256 bytes. size must be a
// multiple of 256.
func makeJSONDocument(size int) []byte {
	const item = `{"amount":12500,"currency":"usd","customer":"cus_Nff3kQ8sZ1xYtB","description":"Annual subscription to the team plan, 5.",` +
		`"capture":true,"metadata":{"order_id":"ord_84213","channel":"web"},"items":[{"sku":"team-annual","quantity":5,"unit_price":25.00}]}`
	return fmt.Appendf(nil, "%-*s", size, "["+strings.Repeat(","+item, size/256)[1:]+"]")
}

type discardWriter struct {
	header http.Header
	status int
}

func (s *discardWriter) Header() http.Header         { return s.header }
func (s *discardWriter) WriteHeader(status int)      { s.status = status }
func (s *discardWriter) Write(p []byte) (int, error) { return len(p), nil }

func newLargeMemoryStore(b *testing.B) *memstore.Store {
	testStore, _ := memstore.New(memstore.Config{MaxBytes: 16 << 30})
	b.Cleanup(func() { testStore.Close() })
	return testStore
}

// runRequestBenchmark sends requests of one kind: "keyless", "sdk", "first" or "replay". For
// "first", the benchmark itself makes one allocation per request, for the key. "sdk" is a keyless
// first attempt from an SDK, with a new cancelable context for each request, as net/http provides.
// If cfg.Store is nil, it uses a memory store.
func runRequestBenchmark(b *testing.B, kind string, cfg config, body []byte) {
	if cfg.Store == nil {
		cfg.Store = newLargeMemoryStore(b)
	}
	response := fmt.Appendf(nil, `{"text":"%501d"}`, 0)
	contentType := []string{jsonType}
	s := NewService(b, cfg, func(w http.ResponseWriter, _ *http.Request) {
		w.Header()["Content-Type"] = contentType
		w.WriteHeader(http.StatusCreated)
		_, _ = w.Write(response)
	})
	r := NewRequest(`"0"`, "").WithContext(b.Context())
	w := &discardWriter{header: http.Header{}}
	reader := bytes.NewReader(body)
	r.Body = io.NopCloser(reader)
	r.ContentLength = int64(len(body))
	key := r.Header["Idempotency-Key"]
	keyBuffer := []byte(`"`)
	if kind == "keyless" || kind == "sdk" {
		r.Header.Del("Idempotency-Key")
	}
	if kind == "sdk" {
		r.Header.Set(RetryCountHeader, "0")
	}
	requestCount := int64(0)
	b.ReportAllocs()
	for b.Loop() {
		requestCount++
		if kind == "first" {
			keyBuffer = append(strconv.AppendInt(keyBuffer[:1], requestCount, 10), '"')
			key[0] = string(keyBuffer)
		}
		reader.Reset(body)
		clear(w.header)
		if kind == "sdk" {
			ctx, cancel := context.WithCancel(context.Background())
			s.ServeHTTP(w, r.WithContext(ctx))
			cancel()
		} else {
			s.ServeHTTP(w, r)
		}
		if w.status != http.StatusCreated {
			b.Fatalf("got status %d, expected 201", w.status)
		}
	}
	if kind == "replay" {
		requestCount = 1
	}
	s.ExpectRunCount(b, requestCount)
}

func BenchmarkRequest(b *testing.B) {
	for _, kind := range []string{"keyless", "first", "replay"} {
		for _, size := range []int{256, 4 << 10, 64 << 10} {
			b.Run(fmt.Sprint(kind, "/", size), func(b *testing.B) { runRequestBenchmark(b, kind, config{}, makeJSONDocument(size)) })
		}
	}
}

// BenchmarkEncryptedRequest hides store.Local, so that records are compressed and encrypted as for a remote store.
func BenchmarkEncryptedRequest(b *testing.B) {
	for _, kind := range []string{"first", "replay"} {
		b.Run(kind, func(b *testing.B) {
			runRequestBenchmark(b, kind, config{Store: &FaultStore{Store: newLargeMemoryStore(b)}}, makeJSONDocument(256))
		})
	}
}

func BenchmarkOption(b *testing.B) {
	type dialect = idempotency.Dialect
	type fingerprint = idempotency.Fingerprint
	for _, option := range []struct {
		name, kind string
		cfg        config
	}{
		{"none", "first", config{}},
		{"none", "replay", config{}},
		{"none", "sdk", config{}},
		{"DeduplicateSDKRetries", "sdk", config{DeduplicateSDKRetries: true}},
		{"IETF", "first", config{Dialect: idempotency.IETF("")}},
		{"Stripe", "first", config{Dialect: idempotency.Stripe()}},
		{"Wait", "first", config{Wait: time.Second}},
		{"Observer", "first", config{Observer: idempotency.Observer{Outcome: func(context.Context, string) {}, StoreCall: func(string, time.Duration, error) {}}}},
		{"Headers", "first", config{Fingerprint: fingerprint{Headers: []string{"Content-Type"}}}},
		{"OmitFields", "first", config{Fingerprint: fingerprint{OmitFields: []string{"metadata.channel"}}}},
		{"ExactBytes", "first", config{Fingerprint: fingerprint{ExactBytes: true}}},
		{"Func", "first", config{Fingerprint: fingerprint{Func: func(w io.Writer, r *http.Request) error { _, err := io.WriteString(w, r.URL.RawQuery); return err }}}},
		{"None", "first", config{Fingerprint: fingerprint{None: true}}},
		{"KeepHeaders", "first", config{Dialect: dialect{KeepHeaders: []string{"X-Request-Id"}}}},
		{"SetJSONFields", "replay", config{Dialect: dialect{EditReplay: idempotency.SetJSONFields(map[string]any{"replayed": true})}}},
		{"KeyField", "keyless", config{Dialect: dialect{KeyField: "idempotency_key"}}},
		{"KeyParam", "keyless", config{Dialect: dialect{KeyParam: "ClientToken"}}},
		{"Merge", "keyless", config{Merge: func(r *http.Request) bool { return r.URL.Path == "/jobs" }}},
	} {
		b.Run(option.name+"/"+option.kind, func(b *testing.B) { runRequestBenchmark(b, option.kind, option.cfg, makeJSONDocument(256)) })
	}
}

func BenchmarkDo(b *testing.B) {
	for _, kind := range []string{"first", "replay"} {
		for _, size := range []int{256, 64 << 10} {
			b.Run(fmt.Sprint(kind, "/", size), func(b *testing.B) {
				mw := NewService(b, config{Store: newLargeMemoryStore(b)}, nil).Middleware
				c := idempotency.Call{Scope: Caller, Key: "0", Name: "f", Payload: makeJSONDocument(size)}
				fn := returnValue(receipt{ID: 7})
				b.ReportAllocs()
				for i := 0; b.Loop(); i++ {
					if kind == "first" {
						c.Key = strconv.Itoa(i)
					}
					if got, replayed, err := idempotency.Do(context.Background(), mw, c, fn); got.ID != 7 || replayed != (kind == "replay" && i > 0) {
						b.Fatalf("Do = %+v, %v, %v; expected ID 7", got, replayed, err)
					}
				}
			})
		}
	}
}

func BenchmarkSteps(b *testing.B) {
	for _, stepCount := range []int{3, 10, 100} {
		for _, size := range []int{100, 2000} {
			b.Run(fmt.Sprint(stepCount, "/", size), func(b *testing.B) {
				mw := NewService(b, config{Store: newLargeMemoryStore(b), TTL: time.Second}, nil).Middleware
				result := returnValue(strings.Repeat("x", size))
				for i := 0; b.Loop(); i++ {
					_, replayed, err := idempotency.Do(context.Background(), mw, newCall(strconv.Itoa(i), ""), func(ctx context.Context) (done bool, err error) {
						for stepIndex := 0; stepIndex < stepCount && err == nil; stepIndex++ {
							_, err = idempotency.Step(ctx, strconv.Itoa(stepIndex), result)
						}
						return true, err
					})
					if replayed || err != nil {
						b.Fatalf("got replayed %v and error %v, expected a successful first run", replayed, err)
					}
				}
			})
		}
	}
}
