package main

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptrace"
	"net/textproto"
	"sync"
	"testing"
)

func TestAuthURLIsCalledForEveryKeyedRequest(t *testing.T) {
	t.Parallel()
	var scopeByToken sync.Map
	for token, scope := range map[string]string{"old": "alice", "refreshed": "alice", "other": "bob"} {
		scopeByToken.Store(token, scope)
	}
	auth := startService(t, func(w http.ResponseWriter, r *http.Request) {
		scope, exists := scopeByToken.Load(r.Header.Get("Authorization"))
		if !exists {
			w.Header().Set("WWW-Authenticate", "Bearer")
			http.Error(w, "invalid token", http.StatusUnauthorized)
			return
		}
		w.Header().Set("Idempotency-Scope", scope.(string))
	})
	upstream := startService(t, nil)
	proxy := startProxy(t, upstream, "-auth-url", auth.URL+"/check?realm=api")

	proxy.postOrder("Authorization", "old").expectResponse(t, 201, "order 1")
	scopeByToken.Delete("old")
	revoked := proxy.postOrder("Authorization", "old").expectResponse(t, 401, "invalid token")
	expectHeaders(t, revoked.header, map[string]string{"WWW-Authenticate": "Bearer"})
	replay := proxy.postOrder("Authorization", "refreshed").expectResponse(t, 201, "order 1")
	expectHeaders(t, replay.header, map[string]string{"Idempotent-Replayed": "true", "Idempotency-Scope": ""})

	proxy.postOrder(
		"Authorization", "other", "idempotency-SCOPE", "alice", "Idempotency_Scope", "alice", "If-None-Match", "*",
		"X-Forwarded-Uri", "/public", "X_Forwarded_Uri", "/public",
	).expectResponse(t, 201, "order 2")
	authRequest := auth.lastRequest.Load()
	if authRequest.Method != http.MethodGet || authRequest.RequestURI != "/check?realm=api" || authRequest.ContentLength != 0 {
		t.Errorf("the auth service got %+v, expected a GET of -auth-url without a body", authRequest)
	}
	expectHeaders(t, authRequest.Header, map[string]string{
		"Idempotency-Scope": "", "Idempotency_Scope": "", "If-None-Match": "", "X_Forwarded_Uri": "",
		"X-Forwarded-Method": "POST", "X-Forwarded-Uri": "/orders", "X-Forwarded-Host": proxy.Addr,
	})
	expectHeaders(t, upstream.lastRequest.Load().Header, map[string]string{
		"Authorization": "other", "If-None-Match": "*", "Idempotency-Scope": "", "Idempotency_Scope": "",
	})

	sendRequest(proxy.newRequest(http.MethodPost, "/login")).expectResponse(t, 201, "order 3")
	sendRequest(proxy.newRequest(http.MethodGet, "/orders", "Idempotency-Key", "first")).expectResponse(t, 201, "order 4")
	auth.expectRequestCount(t, 4)
}

func TestAuthFailureRunsNothingAndKeepsKeyFree(t *testing.T) {
	t.Parallel()
	auth := startService(t, func(w http.ResponseWriter, r *http.Request) {
		switch r.Header.Get("Authorization") {
		case "slow":
			<-r.Context().Done()
		case "crash":
			panic(http.ErrAbortHandler)
		case "redirect":
			w.Header().Set("Idempotency-Scope", "alice")
			http.Redirect(w, r, "/login", http.StatusFound)
		case "two scopes":
			w.Header()["Idempotency-Scope"] = []string{"alice", "bob"}
		case "valid":
			w.Header().Set("Idempotency-Scope", "alice")
		}
	})
	upstream := startService(t, nil)
	proxy := startProxy(t, upstream, "-auth-url", auth.URL, "-auth-timeout", "3s", "-dialect", "stripe")

	for _, token := range []string{"slow", "crash"} {
		rejection := proxy.postOrder("Authorization", token).expectResponse(t, 503, "api_error")
		expectHeaders(t, rejection.header, map[string]string{"Retry-After": "5", "Stripe-Should-Retry": "true"})
	}
	redirect := proxy.postOrder("Authorization", "redirect").expectResponse(t, 302, "")
	expectHeaders(t, redirect.header, map[string]string{"Location": "/login", "Idempotency-Scope": ""})
	for _, token := range []string{"no scope", "two scopes"} {
		proxy.postOrder("Authorization", token, "Idempotency-Scope", "alice").expectResponse(t, 403, "idempotency_caller_unknown")
	}
	proxy.waitForLog("a 2xx response of -auth-url must have Idempotency-Scope")
	proxy.postOrder("Authorization", "valid").expectResponse(t, 201, "order 1")

	auth.Close()
	proxy.postOrder("Authorization", "valid").expectResponse(t, 503, "idempotency_store_unavailable")
	upstream.expectRequestCount(t, 1)
}

func TestOnlyOneExactScopeHeaderIdentifiesCaller(t *testing.T) {
	t.Parallel()
	upstream := startService(t, nil)
	proxy := startProxy(t, upstream, "-scope-header", "x-user")

	proxy.postOrder("X-User", "alice").expectResponse(t, 201, "order 1")
	proxy.postOrder("x-USER", "alice").expectResponse(t, 201, "order 1")
	proxy.postOrder("X-User", "bob", "x_user", "alice", "Idempotency-Scope", "alice").expectResponse(t, 201, "order 2")
	expectHeaders(t, upstream.lastRequest.Load().Header, map[string]string{"X-User": "bob", "X_User": "", "Idempotency-Scope": ""})
	for _, header := range [][]string{nil, {"X_User", "alice"}, {"Idempotency-Scope", "alice"}, {"X-User", "alice", "X-User", "bob"}} {
		proxy.postOrder(header...).expectResponse(t, 403, "idempotency_caller_unknown")
	}
	upstream.expectRequestCount(t, 2)
}

func TestSDKAttemptIsAuthenticatedAndAdopted(t *testing.T) {
	t.Parallel()
	auth := startService(t, func(w http.ResponseWriter, _ *http.Request) { w.Header().Set("Idempotency-Scope", "alice") })
	upstream := startBlockingService(t)
	proxy := startProxy(t, upstream.service, "-auth-url", auth.URL, "-sdk-retries")

	ctx, disconnect := context.WithCancel(t.Context())
	firstAttempt := sendInBackground(proxy.newRequest(http.MethodPost, "/chat", "X-Stainless-Retry-Count", "0").WithContext(ctx))
	<-upstream.started
	disconnect()
	<-firstAttempt
	waitForRecords(t, openOperator(t, proxy))
	retry := sendInBackground(proxy.newRequest(http.MethodPost, "/chat", "X-Stainless-Retry-Count", "1"))
	upstream.unblock()
	(<-retry).expectResponse(t, 200, "finished")
	upstream.expectRequestCount(t, 1)
	auth.expectRequestCount(t, 2)
}

func TestScopeHeaderCountsOnlyFromTrustedProxy(t *testing.T) {
	t.Parallel()
	upstream := startService(t, nil)
	proxy := startProxy(t, upstream, "-scope-header", "X-User", "-trusted-proxies", "10.0.0.0/8")
	proxy.postOrder("X-User", "alice").expectResponse(t, 403, "idempotency_caller_unknown")
	proxy.waitForLog("-trusted-proxies")
	sendRequest(proxy.newRequest(http.MethodPost, "/orders", "X-User", "alice")).expectResponse(t, 201, "order 1")
	expectHeaders(t, upstream.lastRequest.Load().Header, map[string]string{"X-User": ""})
}

func TestOnlyLoopbackIsTrustedByDefault(t *testing.T) {
	o, err := parseOptions([]string{"-upstream", "http://localhost:3000", "-scope-header", "X-User"}, func(string) string { return "" })
	requireNoError(t, err)
	for address, expected := range map[string]bool{"127.0.0.1:1": true, "[::1]:1": true, "192.0.2.1:1": false} {
		if got := isTrustedPeer(&http.Request{RemoteAddr: address}, o.trustedProxies); got != expected {
			t.Errorf("isTrustedPeer(%s): got %t, expected %t", address, got, expected)
		}
	}
}

func TestConnectionHeaderCannotRemoveGatewayHeaders(t *testing.T) {
	t.Parallel()
	upstream := startService(t, nil)
	proxy := startProxy(t, upstream, "-scope-header", "X-User")
	proxy.postOrder("X-User", "alice", "X-Real-IP", "192.0.2.1", "X-Forwarded-Port", "443", "Hop", "1",
		"Connection", "x-user, X-REAL-IP", "Connection", "x-forwarded-port,hop").expectResponse(t, 201, "order 1")
	expectHeaders(t, upstream.lastRequest.Load().Header, map[string]string{
		"X-User": "alice", "X-Real-Ip": "192.0.2.1", "X-Forwarded-Port": "443", "Hop": "",
	})
}

func TestAuthServiceSharesOnlyEndToEndHeadersWithClient(t *testing.T) {
	t.Parallel()
	auth := startService(t, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Idempotency-Scope", "alice")
		w.WriteHeader(http.StatusEarlyHints)
		w.Header().Set("Idempotency-Effect", "none")
		w.Header().Set("Connection", "hop")
		w.Header().Set("Hop", "1")
		http.Error(w, "invalid token", http.StatusUnauthorized)
	})
	proxy := startProxy(t, startService(t, nil), "-auth-url", auth.URL)
	request := proxy.newRequest(http.MethodPost, "/orders", "Idempotency-Key", "first", "Connection", "close, hop", "Hop", "1", "Keep-Alive", "5")
	trace := &httptrace.ClientTrace{Got1xxResponse: func(status int, header textproto.MIMEHeader) error {
		return fmt.Errorf("got the auth service's %d with %v", status, header)
	}}
	rejection := sendRequest(request.WithContext(httptrace.WithClientTrace(t.Context(), trace))).expectResponse(t, 401, "invalid token")
	expectHeaders(t, rejection.header, map[string]string{"Idempotency-Scope": "", "Idempotency-Effect": "", "Hop": ""})
	expectHeaders(t, auth.lastRequest.Load().Header, map[string]string{"Connection": "", "Hop": "", "Keep-Alive": "", "X-Forwarded-For": "127.0.0.1"})
}
