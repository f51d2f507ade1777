package apitest

import (
	"bufio"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/idempotency/idempotency"
	. "github.com/idempotency/idempotency/internal/testing/ruletest" //nolint:revive // nearly every line uses these fixtures
)

func TestFirstResponseAndReplayMatchUnprotectedResponse(t *testing.T) {
	t.Parallel()
	for _, http2 := range []bool{false, true} {
		s := newTestService(t, config{}, serveRandomResponse)
		server := startServer(t, http2, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Vary", "Origin")
			w.Header().Set("X-Outer", "outer")
			s.ServeHTTP(w, r)
		}))
		replayCount := 0
		for seed := range 600 {
			path := fmt.Sprint("/", seed)
			keyless := fetchResponse(t, server, path, "")
			first := fetchResponse(t, server, path, path)
			if diff := cmp.Diff(keyless, first, cmpopts.EquateEmpty()); diff != "" {
				t.Fatalf("HTTP/2 %v, seed %d (-keyless +first):\n%.2000s", http2, seed, diff)
			}
			retry := fetchResponse(t, server, path, path)
			if first.Status < 304 {
				first.Header.Set("Idempotent-Replayed", "true")
				first.Informational = nil
				replayCount++
			}
			if diff := cmp.Diff(first, retry, cmpopts.EquateEmpty()); diff != "" {
				t.Fatalf("HTTP/2 %v, seed %d (-first +retry):\n%.2000s", http2, seed, diff)
			}
		}
		s.ExpectRunCount(t, int64(3*600-replayCount))
	}
}

func TestFlushStreamsImmediatelyAndReplayIsComplete(t *testing.T) {
	runOnBothProtocols(t, func(t *testing.T, http2 bool) {
		lineReceived := make(chan struct{})
		server := startServer(t, http2, newTestService(t, config{}, func(w http.ResponseWriter, _ *http.Request) {
			for i := range 3 {
				fmt.Fprintln(w, i)
				w.(http.Flusher).Flush()
				<-lineReceived
			}
		}))
		resp, err := sendPost(t.Context(), server, "/", "k")
		if err != nil {
			t.Fatal(err)
		}
		defer resp.Body.Close()
		for lines := bufio.NewScanner(resp.Body); lines.Scan(); {
			lineReceived <- struct{}{}
		}
		if got := fetchResponse(t, server, "/", "k"); got.Body != "0\n1\n2\n" {
			t.Errorf("got replay %+v, expected all three lines", got)
		}
	})
}

func TestOutcomeIsStoredBeforeResponseCompletes(t *testing.T) {
	runOnBothProtocols(t, func(t *testing.T, http2 bool) {
		for actions, expected := range map[string]int{"204 flush": 204, "declare10 write5 flush write5 flush": 200} {
			for limit, expected := range map[int64]int{10: expected, 7: map[int]int{204: 204, 200: 410}[expected]} {
				server := startServer(t, http2, newTestService(t, config{MaxResponseBytes: limit}, func(w http.ResponseWriter, r *http.Request) {
					newScriptedHandler(actions)(w, r)
					time.Sleep(30 * time.Millisecond)
				}))
				first := fetchResponse(t, server, "/", "k")
				server.Client().CloseIdleConnections() // otherwise the retry would wait for the handler's connection
				if got := fetchResponse(t, server, "/", "k"); got.Status != expected || first.Truncated {
					t.Errorf("%s, limit %d: got %+v and then %+v, expected retry status %d", actions, limit, first, got, expected)
				}
			}
		}
	})
}

func TestOversizedResponseIsDeliveredButNotStored(t *testing.T) {
	t.Parallel()
	runOnBothProtocols(t, func(t *testing.T, http2 bool) {
		var body strings.Builder
		for i := range 500_000 {
			fmt.Fprintln(&body, i)
		}
		server := startServer(t, http2, newTestService(t, config{MaxResponseBytes: 400_000}, func(w http.ResponseWriter, _ *http.Request) {
			_, _ = io.Copy(w, struct{ io.Reader }{strings.NewReader(body.String())})
		}))
		first := fetchResponse(t, server, "/", "k")
		retry := fetchResponse(t, server, "/", "k")
		if first.Body != body.String() || retry.Status != http.StatusGone {
			t.Errorf("got %d of %d bytes and then status %d, expected the complete body and then 410", len(first.Body), body.Len(), retry.Status)
		}
	})
}

func TestHijackedResponseIsNotStored(t *testing.T) {
	runOnBothProtocols(t, func(t *testing.T, http2 bool) {
		blocker := NewBlockingHandler(t)
		server := startServer(t, http2, newTestService(t, config{}, func(w http.ResponseWriter, r *http.Request) {
			controller := http.NewResponseController(w)
			if err := controller.SetWriteDeadline(time.Time{}); err != nil {
				t.Error(err)
			}
			conn, _, err := controller.Hijack()
			if err != nil {
				_, _ = io.WriteString(w, "raw")
				return
			}
			_, _ = io.WriteString(conn, "HTTP/1.1 200 OK\r\nConnection: close\r\n\r\nraw")
			conn.Close()
			blocker.ServeHTTP(w, r)
		}))
		expected := http.StatusGone
		if http2 { // HTTP/2 does not support Hijack
			expected = http.StatusOK
		}
		first := fetchResponse(t, server, "/", "k")
		retry := fetchResponse(t, server, "/", "k")
		if first.Body != "raw" || retry.Status != expected {
			t.Errorf("got %+v and then %+v, expected retry status %d", first, retry, expected)
		}
	})
}

func TestReplayMergesHandlerHeadersWithOuterHeaders(t *testing.T) {
	const privateHeaders = "Date Set-Cookie set-cookie Keep-Alive X-Hop X-Request-Id Request-Id X-Amzn-Requestid X-Correlation-Id Traceparent X-B3-Traceid X-Omitted"
	s := newTestService(t, config{Dialect: idempotency.Dialect{KeepHeaders: []string{"x-trace-id", "X-Kept"}, OmitHeaders: []string{"x-omitted"}}},
		func(w http.ResponseWriter, _ *http.Request) {
			h := w.Header()
			for name := range strings.FieldsSeq(privateHeaders + " X-Trace-Id X-Order-Id Payment-Request-Id") {
				h[name] = []string{"first"}
			}
			h.Set("Connection", "x-hop")
			h.Set("X-Same", "1")
			h.Add("Vary", "Accept")
			h.Del("X-Removed")
		})
	sendRequest := func(n string) http.Header {
		return Serve(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			for name := range strings.FieldsSeq("X-Request-Id X-Outer X-Same Vary X-Removed X-Kept") {
				w.Header().Set(name, n)
			}
			s.ServeHTTP(w, r)
		}), NewRequest("k", "{}")).Header
	}
	first := sendRequest("1")
	for name := range strings.FieldsSeq(privateHeaders) {
		if fmt.Sprint(first[name]) != "[first]" {
			t.Errorf("first response: got %s: %v, expected [first]", name, first[name])
		}
	}
	expected := http.Header{
		"Idempotent-Replayed": {"true"}, "X-Request-Id": {"2"}, "X-Outer": {"2"}, "X-Same": {"1"}, "Vary": {"2", "Accept"},
		"X-Kept": {"1"}, "X-Trace-Id": {"first"}, "X-Order-Id": {"first"}, "Payment-Request-Id": {"first"},
	}
	if diff := cmp.Diff(expected, sendRequest("2")); diff != "" {
		t.Error(diff)
	}
}
