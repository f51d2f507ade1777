package idemproxy_test

import (
	"crypto/rand"
	"io"
	"net/http"
	"net/http/httptest"
	"strconv"
	"testing"

	"github.com/idempotency/idempotency/internal/testing/ruletest"
)

func BenchmarkLargeResponse(b *testing.B) {
	body := make([]byte, 8<<20)
	for _, framing := range []string{"declared", "chunked"} {
		b.Run(framing, func(b *testing.B) {
			f := newProxyFixture(b, false, func(w http.ResponseWriter, r *http.Request) {
				_, _ = io.Copy(io.Discard, r.Body)
				if framing == "declared" {
					w.Header().Set("Content-Length", strconv.Itoa(len(body)))
				}
				_, _ = w.Write(body)
			})
			for b.Loop() {
				w := &httptest.ResponseRecorder{} // discards the body
				f.entryHandler.ServeHTTP(w, ruletest.NewRequest(rand.Text(), "{}"))
				if w.Code != http.StatusOK {
					b.Fatalf("got status %d, expected 200", w.Code)
				}
			}
		})
	}
}
