package main

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/idempotency/idempotency/internal/testing/testserver"
)

// programVariable names the program that the test binary runs instead of its tests.
const programVariable = "IDEMPROXY_TEST_PROGRAM"

func TestMain(m *testing.M) {
	switch os.Getenv(programVariable) {
	case "idemproxy":
		main()
	case "bare":
		serveBareProxy(os.Args[1], os.Args[2], os.Args[3])
	default:
		m.Run()
	}
}

// A service is an upstream or an auth service that counts its requests.
type service struct {
	*httptest.Server
	requestCount atomic.Int64
	lastRequest  atomic.Pointer[http.Request]
}

// startService serves handler or, if that is nil, responds with 201 and the request's number.
func startService(tb testing.TB, handler http.HandlerFunc) *service {
	s := new(service)
	s.Server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		requestNumber := s.requestCount.Add(1)
		s.lastRequest.Store(r)
		_, _ = io.Copy(io.Discard, r.Body)
		if handler != nil {
			handler(w, r)
			return
		}
		w.WriteHeader(http.StatusCreated)
		fmt.Fprint(w, "order ", requestNumber)
	}))
	tb.Cleanup(s.Close)
	return s
}

func (s *service) expectRequestCount(tb testing.TB, expected int64) {
	tb.Helper()
	if got := s.requestCount.Load(); got != expected {
		tb.Errorf("the service got %d requests, expected %d", got, expected)
	}
}

// A proxyProcess is a running program.
type proxyProcess struct {
	*testserver.Process
	tb        testing.TB
	directory string
}

func findFreeAddress(tb testing.TB) string {
	return fmt.Sprint("127.0.0.1:", testserver.FindFreePort(tb))
}

// startProxy runs idemproxy in a new working directory.
func startProxy(tb testing.TB, upstream *service, flags ...string) *proxyProcess {
	address := findFreeAddress(tb)
	return startProgram(tb, "idemproxy", address, slices.Concat([]string{"-listen", address, "-upstream", upstream.URL}, flags)...)
}

func startProgram(tb testing.TB, program, address string, args ...string) *proxyProcess {
	directory := tb.TempDir()
	process := testserver.StartProcess(tb, address,
		func() *exec.Cmd { return newCommand(tb, program, directory, args...) },
		func() error { return checkServing(address) })
	return &proxyProcess{process, tb, directory}
}

func newCommand(tb testing.TB, program, directory string, args ...string) *exec.Cmd {
	executable, err := os.Executable()
	requireNoError(tb, err)
	cmd := exec.CommandContext(tb.Context(), executable, args...)
	cmd.Dir = directory
	cmd.Env = append(os.Environ(), programVariable+"="+program, "IDEMPOTENCY_STORE=", "IDEMPOTENCY_SECRETS="+encodedSecret, "GORACE=halt_on_error=1")
	return cmd
}

// encodedSecret is "sixteen bytes or more".
const encodedSecret = "c2l4dGVlbiBieXRlcyBvciBtb3Jl"

// checkServing sends a request that net/http answers without calling a handler.
func checkServing(address string) error {
	conn, err := net.Dial("tcp", address)
	if err != nil {
		return err
	}
	defer conn.Close()
	fmt.Fprint(conn, "OPTIONS * HTTP/1.0\r\n\r\n")
	_, err = conn.Read(make([]byte, 1))
	return err
}

var client = &http.Client{
	Transport:     &http.Transport{DisableKeepAlives: true, DisableCompression: true}, // a reused connection allows a resend
	CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
}

// newRequest takes header as names and values in turn, and keeps the spelling of each name.
func (p *proxyProcess) newRequest(method, target string, header ...string) *http.Request {
	request, err := http.NewRequestWithContext(p.tb.Context(), method, "http://"+p.Addr+target, strings.NewReader("{}"))
	requireNoError(p.tb, err)
	for field := range slices.Chunk(header, 2) {
		request.Header[field[0]] = append(request.Header[field[0]], field[1])
	}
	return request
}

// postOrder sends a request with the key "first".
func (p *proxyProcess) postOrder(header ...string) result {
	return sendRequest(p.newRequest(http.MethodPost, "/orders", append(header, "Idempotency-Key", `"first"`)...))
}

func (p *proxyProcess) waitForLog(text string) {
	p.tb.Helper()
	testserver.WaitUntil(p.tb, "the log has "+text, func() error { return checkContains(p.Log(), text) })
}

// A result is a response or, with status 0, an error.
type result struct {
	status int
	header http.Header
	body   string
}

func sendRequest(request *http.Request) result {
	response, err := client.Do(request)
	if err != nil {
		return result{body: err.Error()}
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err != nil {
		return result{body: err.Error()}
	}
	return result{response.StatusCode, response.Header, string(body)}
}

func (r result) checkResponse(status int, bodyPart string) error {
	if r.status != status || !strings.Contains(r.body, bodyPart) {
		return fmt.Errorf("got %d %q, expected %d with %q", r.status, r.body, status, bodyPart)
	}
	return nil
}

func (r result) expectResponse(tb testing.TB, status int, bodyPart string) result {
	tb.Helper()
	requireNoError(tb, r.checkResponse(status, bodyPart))
	return r
}

// expectHeaders compares the comma-joined values of each name, where "" means none.
func expectHeaders(tb testing.TB, header http.Header, expected map[string]string) {
	tb.Helper()
	for name, value := range expected {
		if got := strings.Join(header.Values(name), ","); got != value {
			tb.Errorf("got %s: %q, expected %q", name, got, value)
		}
	}
}

func checkContains(text, part string) error {
	if !strings.Contains(text, part) {
		return fmt.Errorf("got %q, expected it to contain %q", text, part)
	}
	return nil
}

func requireNoError(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}
