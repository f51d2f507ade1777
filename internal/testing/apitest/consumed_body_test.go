package apitest

import (
	"io"
	"net/http"
	"strings"
	"testing"
)

func TestBodyWithoutLengthOrTypeIsRejectedOnlyIfConsumed(t *testing.T) {
	consumeBody := func(_ http.ResponseWriter, r *http.Request) { _, _ = io.Copy(io.Discard, r.Body) }
	restoreBody := func(_ http.ResponseWriter, r *http.Request) {
		content, _ := io.ReadAll(r.Body)
		r.Body = io.NopCloser(io.MultiReader(strings.NewReader(string(content)), r.Body))
	}
	limitBody := func(w http.ResponseWriter, r *http.Request) { r.Body = http.MaxBytesReader(w, r.Body, 100) }
	runOnBothProtocols(t, func(t *testing.T, http2 bool) {
		for name, test := range map[string]struct {
			body, expect   string
			outer          []http.HandlerFunc
			expectedStatus int
		}{
			"consumed":                  {"1000", "", []http.HandlerFunc{consumeBody}, 500},
			"consumed through wrappers": {"1000", "100-continue", []http.HandlerFunc{limitBody, consumeBody, limitBody}, 500},
			"consumed before its EOF":   {"1000", "", []http.HandlerFunc{func(_ http.ResponseWriter, r *http.Request) { _, _ = io.ReadFull(r.Body, make([]byte, 4)) }}, 500},
			"restored":                  {"1000", "", []http.HandlerFunc{restoreBody}, 201},
			"empty":                     {"", "", nil, 201},
			"empty and wrapped":         {"", "100-continue", []http.HandlerFunc{limitBody}, 201},
			"empty and restored":        {"", "", []http.HandlerFunc{restoreBody}, 201},
		} {
			t.Run(name, func(t *testing.T) {
				s := newTestService(t, config{}, nil)
				server := startServer(t, http2, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
					if r.ContentLength >= 0 {
						t.Errorf("got ContentLength %d, expected an undeclared length", r.ContentLength)
					}
					for _, outer := range test.outer {
						outer(w, r)
					}
					s.ServeHTTP(w, r)
				}))
				r, _ := http.NewRequestWithContext(t.Context(), http.MethodPost, server.URL, io.MultiReader(strings.NewReader(test.body)))
				r.Header.Set("Idempotency-Key", "k")
				if test.expect != "" {
					r.Header.Set("Expect", test.expect)
				}
				resp, err := server.Client().Do(r)
				if err != nil {
					t.Fatal(err)
				}
				resp.Body.Close()
				if resp.StatusCode != test.expectedStatus || (s.RunCount.Load() == 1) != (test.expectedStatus == 201) {
					t.Errorf("got status %d and %d runs, expected status %d", resp.StatusCode, s.RunCount.Load(), test.expectedStatus)
				}
			})
		}
	})
}
