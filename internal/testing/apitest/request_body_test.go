package apitest

import (
	"bufio"
	"bytes"
	"crypto/sha256"
	"fmt"
	"io"
	"log/slog"
	"math/rand/v2"
	"mime/multipart"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/idempotency/idempotency"
	. "github.com/idempotency/idempotency/internal/testing/ruletest" //nolint:revive // nearly every line uses these fixtures
)

func serveBodyDigest(w http.ResponseWriter, r *http.Request) {
	h := sha256.New()
	n, err := io.Copy(h, r.Body)
	fmt.Fprintf(w, "%d %x %v", n, h.Sum(nil), err)
}

func newRandomReader(size int64, suffix string) io.Reader {
	return io.MultiReader(io.LimitReader(rand.NewChaCha8([32]byte{}), size-int64(len(suffix))), strings.NewReader(suffix))
}

func newUploadRequest(key string, body io.Reader) *http.Request {
	r := NewRequest(key, "")
	r.Body = io.NopCloser(body)
	r.ContentLength = -1
	return r
}

// checkTempFileLeaks fails the test if a temporary file still exists or is still open when the
// test ends.
func checkTempFileLeaks(t *testing.T) {
	dir := t.TempDir()
	t.Setenv("TMPDIR", dir)
	t.Cleanup(func() {
		if files, _ := os.ReadDir(dir); len(files) > 0 {
			t.Errorf("temporary files were not removed: %v", files)
		}
		descriptors, _ := filepath.Glob("/proc/self/fd/*")
		for _, fd := range descriptors {
			if file, _ := os.Readlink(fd); strings.HasPrefix(file, dir) {
				t.Errorf("temporary file is still open: %s", file)
			}
		}
	})
}

func TestEntireBodyIsFingerprintedAndPassedToHandler(t *testing.T) {
	checkTempFileLeaks(t)
	s := newTestService(t, config{}, serveBodyDigest)
	for _, size := range []int64{1, 4096, 1 << 20, 1<<20 + 1, 3 << 20, 17 << 20} {
		key := fmt.Sprint(size)
		first := Serve(s, newUploadRequest(key, newRandomReader(size, "a"))).Expect(t, "200")
		if expected := Serve(s, newUploadRequest("", newRandomReader(size, "a"))); first.Body != expected.Body {
			t.Errorf("the handler read %s, expected %s", first.Body, expected.Body)
		}
		Serve(s, newUploadRequest(key, newRandomReader(size, "a"))).ExpectReplayOf(t, first)
		Serve(s, newUploadRequest(key, newRandomReader(size, "b"))).Expect(t, Conflict)
	}
}

// A repeatingReader returns the byte 'a' indefinitely.
type repeatingReader struct{}

var repeatedBlock = strings.Repeat("a", 64<<10)

func (repeatingReader) Read(p []byte) (int, error) { return copy(p, repeatedBlock), nil }

func newPaddedReader(prefix string, size int64, suffix string) io.Reader {
	return io.MultiReader(strings.NewReader(prefix), io.LimitReader(repeatingReader{}, size-int64(len(prefix+suffix))), strings.NewReader(suffix))
}

func TestLargeUploadIsNotBufferedInMemory(t *testing.T) {
	checkTempFileLeaks(t)
	for name, test := range map[string]struct {
		dialect     idempotency.Dialect
		contentType string
		size        int64
	}{
		"JSON":            {contentType: jsonType, size: 100 << 20},
		"key in the body": {dialect: idempotency.Dialect{KeyField: "key"}, contentType: jsonType, size: 100 << 20},
		"no Content-Type": {size: 16 << 20},
	} {
		prefix := `{"key":"k","file":"`
		if test.contentType == "" {
			prefix = "text"
		}
		s := newTestService(t, config{Dialect: test.dialect}, serveBodyDigest)
		r := newUploadRequest("k", newPaddedReader(prefix, test.size, `"}`))
		r.Header.Set("Content-Type", test.contentType)
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		got := Serve(s, r)
		runtime.ReadMemStats(&after)
		rec, _ := s.Lookup(t.Context(), Caller, "k")
		allocated := after.TotalAlloc - before.TotalAlloc
		if allocated > 10<<20 || !strings.HasPrefix(got.Body, fmt.Sprint(test.size, " ")) || rec.State != idempotency.StateDone {
			t.Errorf("%s: got %d bytes allocated, handler digest %s and state %s; expected at most 10 MiB, the complete body and done", name, allocated, got.Body, rec.State)
		}
	}
}

func TestKeyFieldAfterOversizedStringIsRejectedWithLimit(t *testing.T) {
	t.Parallel()
	dialect := idempotency.Dialect{KeyField: "key"}
	expectKey(t, dialect, newUploadRequest("", newPaddedReader(`{"file":"`, 17<<20, `","key":"k"}`)), "!16 MiB")
	body, _ := io.ReadAll(newPaddedReader(`{"file":"`, 15<<20, `","key":"k"}`))
	expectKey(t, dialect, NewRequest("", string(body)), "k")
}

func TestReadingStopsAtMaxRequestBytes(t *testing.T) {
	checkTempFileLeaks(t)
	const limit, tooLarge = 2 << 20, "413 request_too_large"
	s := newTestService(t, config{MaxRequestBytes: limit}, serveBodyDigest)
	body := &io.LimitedReader{R: newRandomReader(1<<30, ""), N: 1 << 30}
	Serve(s, newUploadRequest("k", body)).Expect(t, tooLarge)
	if 1<<30-body.N != limit+1 {
		t.Errorf("read %d bytes, expected MaxRequestBytes+1", 1<<30-body.N)
	}
	Serve(http.MaxBytesHandler(s, 1), NewRequest("k", "{}")).Expect(t, tooLarge)
	Serve(s, newUploadRequest("k", io.MultiReader(newRandomReader(limit, ""), failingReader{}))).Expect(t, "400 request_unreadable")
	Serve(s, newUploadRequest("k", newRandomReader(limit, ""))).Expect(t, "200")
	Serve(newTestService(t, config{}, newScriptedHandler("panic")), newUploadRequest("k", newRandomReader(limit, ""))).Expect(t, "panic")
}

func TestUnwritableTemporaryDirectoryIsMisconfigured(t *testing.T) {
	var log strings.Builder
	dir := filepath.Join(t.TempDir(), "missing")
	s := newTestService(t, config{Logger: slog.New(slog.NewTextHandler(&log, nil))}, nil)
	t.Setenv("TMPDIR", dir)
	got := Serve(s, newUploadRequest("k", newRandomReader(2<<20, ""))).Expect(t, Misconfigured)
	if got.Header.Get("X-Should-Retry") != "false" || !strings.Contains(log.String(), "TMPDIR") {
		t.Errorf("got header %v and log %s, expected X-Should-Retry: false and a log that names TMPDIR", got.Header, &log)
	}
	if err := os.Mkdir(dir, 0o700); err != nil {
		t.Fatal(err)
	}
	Serve(s, newUploadRequest("k", newRandomReader(2<<20, ""))).Expect(t, "201")
}

func TestRejectionPrecedes100Continue(t *testing.T) {
	server := startServer(t, false, newTestService(t, config{}, nil))
	for header, expected := range map[string]string{
		"Idempotency-Key: a b\r\nContent-Length: 5":          "422",
		"Idempotency-Key: k\r\nContent-Length: 999999999999": "413",
		"Idempotency-Key: k\r\nContent-Length: 5":            "100",
	} {
		conn, err := net.Dial("tcp", server.Listener.Addr().String())
		if err != nil {
			t.Fatal(err)
		}
		fmt.Fprintf(conn, "POST / HTTP/1.1\r\nHost: x\r\nExpect: 100-continue\r\n%s\r\n\r\n", header)
		if line, _ := bufio.NewReader(conn).ReadString('\n'); !strings.HasPrefix(line, "HTTP/1.1 "+expected) {
			t.Errorf("%q: got %q, expected status %s", header, line, expected)
		}
		conn.Close()
	}
}

func TestMultipartTemporaryFilesAreRemoved(t *testing.T) {
	checkTempFileLeaks(t)
	var body bytes.Buffer
	form := multipart.NewWriter(&body)
	file, _ := form.CreateFormFile("file", "a.bin")
	_, _ = io.Copy(file, newRandomReader(1000, ""))
	form.Close()
	newTestService(t, config{}, func(_ http.ResponseWriter, r *http.Request) {
		err := r.ParseMultipartForm(1)
		if files, _ := os.ReadDir(os.TempDir()); err != nil || len(files) != 1 {
			t.Errorf("got files %v and error %v, expected one temporary file", files, err)
		}
	}).Post("k", body.String(), "Content-Type", form.FormDataContentType()).Expect(t, "200")
}

func TestBodyConsumedByOuterMiddlewareIsNotTreatedAsEmpty(t *testing.T) {
	s := newTestService(t, config{}, nil)
	postParsedForm := func(body string) Response {
		r := NewRequest("k", body, "Content-Type", "application/x-www-form-urlencoded")
		_ = r.ParseForm()
		return Serve(s, r)
	}
	first := postParsedForm("amount=1&to=a").Expect(t, "201")
	postParsedForm("amount=2&to=a").Expect(t, Conflict)
	postParsedForm("to=a&amount=1").ExpectReplayOf(t, first)

	withoutType := newUploadRequest("empty", http.NoBody)
	withoutType.Header.Del("Content-Type")
	Serve(s, withoutType).Expect(t, "201")
	for _, r := range []*http.Request{NewRequest("j", "{}"), newUploadRequest("j", strings.NewReader("{}"))} {
		_, _ = io.Copy(io.Discard, r.Body)
		if got := Serve(s, r).Expect(t, Misconfigured); got.Header.Get("X-Should-Retry") != "false" {
			t.Errorf("got header %v, expected X-Should-Retry: false", got.Header)
		}
	}
	s.ExpectRunCount(t, 2)
}

func TestConsumedChunkedBodyIsRejectedWithItsCause(t *testing.T) {
	for name, test := range map[string]struct {
		contentType, body string
		consumedLength    int64
	}{
		"JSON":                      {jsonType, `{"amount":1}`, 12},
		"JSON, except its line end": {jsonType, "{\"amount\":1}\r\n", 12},
		"form":                      {formType, "amount=1", 8},
		"bytes":                     {"application/pdf", "%PDF", 4},
	} {
		var log strings.Builder
		s := newTestService(t, config{Logger: newTextLogger(&log)}, nil)
		server := startServer(t, false, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			_, _ = io.CopyN(io.Discard, r.Body, test.consumedLength)
			s.ServeHTTP(w, r)
		}))
		r, _ := http.NewRequestWithContext(t.Context(), http.MethodPost, server.URL, io.MultiReader(strings.NewReader(test.body)))
		r.Header = http.Header{"Idempotency-Key": {"k"}, "Content-Type": {test.contentType}}
		resp, err := server.Client().Do(r)
		if err != nil {
			t.Fatal(err)
		}
		body, _ := io.ReadAll(resp.Body)
		resp.Body.Close()
		if !strings.Contains(string(body), "idempotency_misconfigured") || !strings.Contains(string(body), "middleware may have consumed it") ||
			!strings.Contains(log.String(), "restore Request.Body") {
			t.Errorf("%s: got body %s and log %q, expected both to name the cause", name, body, &log)
		}
		s.ExpectRunCount(t, 0)
	}
}

func TestScopeMayReadTheBody(t *testing.T) {
	checkTempFileLeaks(t)
	scope := func(r *http.Request) string { return r.FormValue("account") }
	for name, test := range map[string]struct {
		cfg config
		key string
	}{
		"header":   {config{Scope: scope}, "k"},
		"KeyParam": {config{Scope: scope, Dialect: idempotency.Dialect{KeyParam: "key"}}, ""},
		"Merge":    {config{Scope: scope, Merge: func(r *http.Request) bool { return r.FormValue("key") != "" }}, ""},
	} {
		for contentType, body := range map[string]func(account, amount string) string{
			formType: func(account, amount string) string { return "key=k&account=" + account + "&amount=" + amount },
			multipartType: func(account, amount string) string {
				return buildMultipartBody("b", "key", "k", "account", account, "amount", amount)
			},
		} {
			s := newTestService(t, test.cfg, func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, r.FormValue("amount")) })
			first := s.Post(test.key, body("a", "5"), "Content-Type", contentType).Expect(t, "200")
			other := s.Post(test.key, body("b", "6"), "Content-Type", contentType).Expect(t, "200")
			s.Post(test.key, body("a", "5"), "Content-Type", contentType).ExpectReplayOf(t, first)
			if first.Body != "5" || other.Body != "6" {
				t.Errorf("%s, %s: the handler read %q and %q, expected 5 and 6", name, contentType, first.Body, other.Body)
			}
		}
	}
}

func TestBodyIsUnreadableAfterHandlerReturns(t *testing.T) {
	var retainedBody io.Reader
	newTestService(t, config{}, func(_ http.ResponseWriter, r *http.Request) { retainedBody = r.Body }).Post("k", "body")
	newTestService(t, config{}, nil).Post("k", "next")
	if got, err := io.ReadAll(retainedBody); err == nil {
		t.Errorf("read %q after the handler returned, expected an error", got)
	}
}
