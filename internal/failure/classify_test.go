package failure

import (
	"context"
	"database/sql/driver"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"strconv"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
)

// postAndRead returns the error of a POST to target, including one from reading the body.
func postAndRead(ctx context.Context, client *http.Client, target string) error {
	r, err := http.NewRequestWithContext(ctx, http.MethodPost, target, nil)
	if err != nil {
		return err
	}
	response, err := client.Do(r)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	_, err = io.ReadAll(response.Body)
	return err
}

func TestHTTPClientErrorsAreAmbiguousOnceConnected(t *testing.T) {
	for _, http2 := range []bool{false, true} {
		server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			switch r.URL.Path {
			case "/hang":
				<-r.Context().Done()
			case "/abort-body":
				w.(http.Flusher).Flush()
			}
			panic(http.ErrAbortHandler)
		}))
		server.Config.ErrorLog = log.New(io.Discard, "", 0)
		server.EnableHTTP2 = http2
		server.StartTLS()
		client := server.Client()
		expectAmbiguous := func(name string, err error, expected bool) {
			if err == nil || IsAmbiguous(fmt.Errorf("charge: %w", err)) != expected {
				t.Errorf("HTTP/2 %v, %s: got error %v, expected one for which IsAmbiguous is %v", http2, name, err, expected)
			}
		}

		expectAmbiguous("abort", postAndRead(t.Context(), client, server.URL+"/abort"), true)
		expectAmbiguous("abort in the body", postAndRead(t.Context(), client, server.URL+"/abort-body"), true)
		expectAmbiguous("client timeout", postAndRead(t.Context(), &http.Client{Transport: client.Transport, Timeout: 20 * time.Millisecond}, server.URL+"/hang"), true)
		ctx, cancel := context.WithTimeoutCause(t.Context(), 20*time.Millisecond, errors.New("custom cause"))
		expectAmbiguous("context with a cause", postAndRead(ctx, client, server.URL+"/hang"), true)
		cancel()
		expectAmbiguous("untrusted certificate", postAndRead(t.Context(), &http.Client{Transport: &http.Transport{}}, server.URL), false)
		expectAmbiguous("invalid URL", postAndRead(t.Context(), client, "%zz"), false)
		expectAmbiguous("relative URL", postAndRead(t.Context(), client, "/charge"), false)
		server.Close()
		expectAmbiguous("connection refused", postAndRead(t.Context(), client, server.URL), false)
	}
}

func TestIsAmbiguous(t *testing.T) {
	dialTimeout := &url.Error{Op: "Post", Err: &net.OpError{Op: "dial", Err: os.ErrDeadlineExceeded}}
	_, syntaxErr := strconv.Atoi("x")
	for expected, errs := range map[bool][]error{
		true: {
			context.Canceled, context.DeadlineExceeded, os.ErrDeadlineExceeded, io.EOF, io.ErrUnexpectedEOF, net.ErrClosed,
			&net.OpError{Op: "write", Err: errors.New("any")}, errors.Join(dialTimeout, context.Canceled), MarkRetryable(io.EOF),
			&pgconn.PgError{Code: "08P01"}, &pgconn.PgError{Code: "57P01"},
			fmt.Errorf("commit: %w", driver.ErrBadConn), fmt.Errorf("commit: %w", errors.New("invalid connection")),
			errors.New("Error 1053 (08S01): Server shutdown in progress"), errors.New("Error 2013: Lost connection to MySQL server during query"),
		},
		false: {
			nil, errors.New("declined"), syntaxErr, os.ErrNotExist, dialTimeout, &net.DNSError{IsTimeout: true},
			errors.Join(dialTimeout, syntaxErr), MarkNoEffect(context.DeadlineExceeded),
			&pgconn.PgError{Code: "08001"}, &pgconn.PgError{Code: "23505"},
			errors.New("invalid connection string"), errors.New("Error 1062 (23000): Duplicate entry '2013' for key 'PRIMARY'"),
		},
	} {
		for _, err := range errs {
			if got := IsAmbiguous(err); got != expected {
				t.Errorf("IsAmbiguous(%#v) = %v, expected %v", err, got, expected)
			}
		}
	}
}

// FuzzReplay checks that no stored data makes a replayed error panic.
func FuzzReplay(f *testing.F) {
	snapshot, _ := Capture(&net.AddrError{Err: "invalid", Addr: "a"}, func() {})
	f.Add(snapshot.Encode(Position{"previous", 1}, true))
	f.Add(snapshot.Encode(Position{"previous", 1}, false))
	f.Add([]byte{})
	f.Fuzz(func(t *testing.T, data []byte) {
		_, err := Replay(data)
		if restored, ok := errors.AsType[*net.AddrError](err); ok && restored == nil {
			t.Errorf("errors.As restored a nil pointer from %q", data)
		}
		if IsAmbiguous(err) || IsRetryable(err) {
			t.Errorf("%q is ambiguous or retryable, expected neither", err)
		}
	})
}
