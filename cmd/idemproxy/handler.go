package main

import (
	"context"
	"log/slog"
	"net"
	"net/http"
	"net/http/httputil"
	"slices"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemproxy"
)

// A proxyHandler is the path of a request: header filter, authentication, middleware, service.
type proxyHandler struct {
	options       *options
	authenticator *authenticator // nil without -auth-url
	next          http.Handler
}

func newProxyHandler(o *options, mw *idempotency.Middleware, logger *slog.Logger) *proxyHandler {
	h := &proxyHandler{options: o, next: mw.Handler(newUpstreamProxy(o, logger))}
	if o.authURL != nil {
		h.authenticator = &authenticator{o, newTransport(), logger}
	}
	return h
}

// ServeHTTP implements [http.Handler].
func (h *proxyHandler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	h.options.removeUntrustedHeaders(r)
	r = limitIdleBody(w, r)
	if !h.mayBeReplayed(r) {
		// Otherwise net/http closes the request's body when the response begins, which truncates both.
		_ = http.NewResponseController(w).EnableFullDuplex()
		h.next.ServeHTTP(w, r)
		return
	}
	if h.authenticator != nil {
		scope, isAuthenticated := h.authenticator.fetchScope(w, r)
		if !isAuthenticated {
			return
		}
		r = r.WithContext(context.WithValue(r.Context(), scopeContextKey{}, scope))
	}
	h.next.ServeHTTP(w, declareShortBodyLength(r))
}

// mayBeReplayed reports whether the middleware needs r's scope and its entire body.
func (h *proxyHandler) mayBeReplayed(r *http.Request) bool {
	config := &h.options.config
	isSDKAttempt := config.DeduplicateSDKRetries && len(r.Header["X-Stainless-Retry-Count"]) > 0
	return slices.Contains(config.Methods, r.Method) && (len(r.Header[config.Dialect.KeyHeader]) > 0 || isSDKAttempt)
}

type scopeContextKey struct{}

func getAuthenticatedScope(r *http.Request) string {
	scope, _ := r.Context().Value(scopeContextKey{}).(string)
	return scope
}

// selectScope returns the [idempotency.Config.Scope] that o's flags describe.
func selectScope(o *options) func(*http.Request) string {
	switch {
	case o.authURL != nil:
		return getAuthenticatedScope
	case o.scopeHeader != "":
		return func(r *http.Request) string { return getSingleValue(r.Header, o.scopeHeader) }
	}
	return idempotency.SingleTenant
}

func newUpstreamProxy(o *options, logger *slog.Logger) http.Handler {
	proxy := idemproxy.New(o.upstream, newTransport())
	proxy.ErrorLog = slog.NewLogLogger(logger.Handler(), slog.LevelError)
	rewrite := proxy.Rewrite
	proxy.Rewrite = func(r *httputil.ProxyRequest) {
		rewrite(r)
		o.copyGatewayHeaders(r.Out.Header, r.In.Header)
		r.Out.URL.RawQuery = r.In.URL.RawQuery // ReverseProxy drops what net/url cannot parse, such as a=1;2
		if o.rewritesHost {
			r.Out.Host = ""
		}
	}
	return proxy
}

// newTransport returns a transport for one host. It ignores HTTP_PROXY, because an
// intermediary could resend a request.
func newTransport() *http.Transport {
	return &http.Transport{
		DialContext:         (&net.Dialer{Timeout: 10 * time.Second}).DialContext,
		TLSHandshakeTimeout: 10 * time.Second,
		ForceAttemptHTTP2:   true,
		DisableCompression:  true, // the client's Accept-Encoding applies
		MaxIdleConnsPerHost: 1024,
		IdleConnTimeout:     90 * time.Second,
	}
}
