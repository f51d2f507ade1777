package main

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"testing"
	"testing/synctest"
	"time"

	"github.com/idempotency/idempotency/internal/idle"
)

func TestBodyTimesOutOnlyWhileClientIsIdle(t *testing.T) {
	for delay, expected := range map[time.Duration]string{
		idle.Timeout - time.Second: "read 3 bytes, timeout false",
		idle.Timeout + time.Second: "read 1 bytes, timeout true",
	} {
		synctest.Test(t, func(t *testing.T) {
			results := make(chan string, 1)
			server := httptest.NewTestServer(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				r = limitIdleBody(w, r)
				received, _ := io.ReadAll(r.Body)
				_, _ = r.Body.Read(make([]byte, 1)) // http.Transport reads again after EOF
				time.Sleep(2 * idle.Timeout)
				results <- fmt.Sprintf("read %d bytes, timeout %t", len(received), r.Context().Err() != nil)
			}))
			body, writer := io.Pipe()
			go func() {
				defer writer.Close()
				for range 3 {
					fmt.Fprint(writer, "x")
					time.Sleep(delay)
				}
			}()
			if response, err := server.Client().Post("http://example.com", "text/plain", body); err == nil {
				response.Body.Close()
			}
			if got := <-results; got != expected {
				t.Errorf("with a delay of %v: got %q, expected %q", delay, got, expected)
			}
			time.Sleep(3 * delay) // the writer finishes
		})
	}
}
