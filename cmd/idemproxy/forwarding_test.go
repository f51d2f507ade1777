package main

import (
	"bufio"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"uuid"
)

func TestServiceReceivesForwardingHeadersOnlyFromTrustedProxy(t *testing.T) {
	t.Parallel()
	upstream := startService(t, nil)
	for _, test := range []struct {
		flags, expectedHost string
		expected            map[string]string
	}{
		{"-single-tenant", "api.example", map[string]string{
			"X-Forwarded-For": "192.0.2.1", "X-Forwarded-Proto": "https", "X-Real-Ip": "192.0.2.1", "Forwarded": "for=192.0.2.1",
		}},
		{"-single-tenant -trusted-proxies 10.0.0.0/8,192.0.2.7 -rewrite-host", upstream.Listener.Addr().String(), map[string]string{
			"X-Forwarded-For": "127.0.0.1", "X-Forwarded-Proto": "http", "X-Real-Ip": "", "Forwarded": "",
		}},
	} {
		proxy := startProxy(t, upstream, strings.Fields(test.flags)...)
		const target = "/a%2Fb//c?ids=1;2&discount=5%"
		request := proxy.newRequest(http.MethodPost, target, "Idempotency-Key", "first", "X_Forwarded_For", "192.0.2.2",
			"X-Forwarded-For", "192.0.2.1", "X-Forwarded-Proto", "https", "X-Real-IP", "192.0.2.1", "Forwarded", "for=192.0.2.1")
		request.Host = "api.example"
		sendRequest(request).expectResponse(t, 201, "order")

		received := upstream.lastRequest.Load()
		if received.Host != test.expectedHost || received.RequestURI != target {
			t.Errorf("%s: the service got %s%s, expected %s%s", test.flags, received.Host, received.RequestURI, test.expectedHost, target)
		}
		expectHeaders(t, received.Header, test.expected)
		expectHeaders(t, received.Header, map[string]string{"X-Forwarded-Host": "api.example", "X_Forwarded_For": "", "Accept-Encoding": ""})
	}
}

func TestServiceGetsDownstreamKeyAndReportsEffect(t *testing.T) {
	t.Parallel()
	upstream := startService(t, func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Idempotency-Effect", r.Header.Get("Effect"))
		http.Error(w, r.Header.Get("Request-Key"), http.StatusInternalServerError)
	})
	proxy := startProxy(t, upstream, "-single-tenant", "-key-header", "request-key")
	post := func(effect string) result {
		return sendRequest(proxy.newRequest(http.MethodPost, "/orders", "Request-Key", "first", "Effect", effect))
	}
	downstreamKey := post("none").expectResponse(t, 500, "").body
	_, err := uuid.Parse(strings.TrimSpace(downstreamKey))
	requireNoError(t, err)
	post("applied").expectResponse(t, 500, downstreamKey)
	replay := post("none").expectResponse(t, 500, downstreamKey)
	expectHeaders(t, replay.header, map[string]string{"Idempotent-Replayed": "true", "Idempotency-Effect": ""})
	upstream.expectRequestCount(t, 2)
}

func TestDialectDeterminesRetryAfterUncaughtException(t *testing.T) {
	t.Parallel()
	for dialect, expectedStatus := range map[string]int{"default": 503, "stripe": 500} {
		upstream := startService(t, func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusInternalServerError) })
		proxy := startProxy(t, upstream, "-single-tenant", "-dialect", dialect)
		proxy.postOrder().expectResponse(t, 500, "")
		proxy.postOrder().expectResponse(t, expectedStatus, "")
		upstream.expectRequestCount(t, 1)
	}
}

func TestWaitingDuplicateFollowsStream(t *testing.T) {
	t.Parallel()
	finish := make(chan struct{})
	upstream := startService(t, func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "text/event-stream")
		fmt.Fprint(w, "data: first\n\n")
		w.(http.Flusher).Flush()
		select {
		case <-finish:
			fmt.Fprint(w, "data: last\n\n")
		case <-r.Context().Done():
		}
	})
	proxy := startProxy(t, upstream, "-single-tenant", "-wait", "1m")
	var streams []io.Reader
	for range 2 {
		response, err := client.Do(proxy.newRequest(http.MethodPost, "/chat", "Idempotency-Key", "first"))
		requireNoError(t, err)
		defer response.Body.Close()
		expectRead(t, response.Body, "data: first\n\n")
		streams = append(streams, response.Body)
	}
	close(finish)
	for _, stream := range streams {
		expectRead(t, stream, "data: last\n\n")
	}
	upstream.expectRequestCount(t, 1)
}

func TestWebSocketUpgradePassesThrough(t *testing.T) {
	t.Parallel()
	upstream := startService(t, func(w http.ResponseWriter, r *http.Request) {
		conn, _, err := http.NewResponseController(w).Hijack()
		if err != nil {
			t.Error(err)
			return
		}
		defer conn.Close()
		fmt.Fprintf(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: %s\r\n\r\n", r.Header.Get("Upgrade"))
		line, _ := bufio.NewReader(conn).ReadString('\n')
		fmt.Fprint(conn, "echo ", line)
	})
	proxy := startProxy(t, upstream, "-scope-header", "X-User")
	request := proxy.newRequest(http.MethodGet, "/socket", "Connection", "Upgrade", "Upgrade", "websocket")
	request.Body, request.ContentLength = nil, 0
	response, err := client.Do(request)
	requireNoError(t, err)
	defer response.Body.Close()
	if response.StatusCode != http.StatusSwitchingProtocols {
		t.Fatalf("got status %d, expected 101", response.StatusCode)
	}
	fmt.Fprintln(response.Body.(io.Writer), "ping")
	expectRead(t, response.Body, "echo ping\n")
}

func expectRead(t *testing.T, reader io.Reader, expected string) {
	t.Helper()
	buffer := make([]byte, len(expected))
	if _, err := io.ReadFull(reader, buffer); err != nil || string(buffer) != expected {
		t.Fatalf("read %q with error %v, expected %q", buffer, err, expected)
	}
}

func TestChunkedBodyEqualsOneWithContentLength(t *testing.T) {
	t.Parallel()
	upstream := startService(t, nil)
	proxy := startProxy(t, upstream, "-single-tenant")
	for i, body := range []string{"", "\n", `{"item":"a body that is longer than the lookahead"}`} {
		for _, contentLength := range []int{-1, len(body)} {
			request := proxy.newRequest(http.MethodPost, "/orders", "Idempotency-Key", fmt.Sprint(i), "Content-Type", "application/json")
			request.Body, request.ContentLength = io.NopCloser(strings.NewReader(body)), int64(contentLength)
			sendRequest(request).expectResponse(t, 201, fmt.Sprint("order ", i+1))
		}
	}
}

func TestKeylessUploadContinuesAfterResponseBegins(t *testing.T) {
	t.Parallel()
	upstream := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_ = http.NewResponseController(w).EnableFullDuplex()
		for lines := bufio.NewScanner(r.Body); lines.Scan(); w.(http.Flusher).Flush() {
			fmt.Fprintln(w, "echo", lines.Text())
		}
	}))
	t.Cleanup(upstream.Close)
	proxy := startProxy(t, &service{Server: upstream}, "-single-tenant")

	body, writer := io.Pipe()
	defer writer.Close()
	request := proxy.newRequest(http.MethodPost, "/echo")
	request.Body, request.ContentLength = body, -1
	go fmt.Fprintln(writer, "first")
	transport := newTransport() // net/http discards the body only on a persistent connection
	defer transport.CloseIdleConnections()
	response, err := transport.RoundTrip(request)
	requireNoError(t, err)
	defer response.Body.Close()
	expectRead(t, response.Body, "echo first\n")
	fmt.Fprintln(writer, "second")
	expectRead(t, response.Body, "echo second\n")
}
