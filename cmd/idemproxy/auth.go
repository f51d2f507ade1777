package main

import (
	"context"
	"io"
	"log/slog"
	"net/http"
	"net/http/httputil"
	"strconv"
	"time"

	"github.com/idempotency/idempotency"
)

const (
	authRetryAfterSeconds = 5
	// maxDrainedBytes limits how much of a 2xx body is read in order to reuse its connection.
	maxDrainedBytes = 64 << 10
)

// operationHeaders describe the client's body, or are conditions on the service's resource.
// The auth service could wait for that body, or respond with 304 or 412.
var operationHeaders = []string{
	"Content-Type", "Content-Encoding", "Expect",
	"If-Match", "If-None-Match", "If-Modified-Since", "If-Unmodified-Since", "If-Range", "Range",
}

// An authenticator gets the scope of each request that may be replayed from -auth-url. It
// caches nothing, so a revoked token gets no replay.
type authenticator struct {
	options   *options
	transport *http.Transport
	logger    *slog.Logger
}

// fetchScope writes a response to w unless isAuthenticated is true. The scope may be empty,
// which the middleware rejects.
func (a *authenticator) fetchScope(w http.ResponseWriter, r *http.Request) (scope string, isAuthenticated bool) {
	ctx, cancel := context.WithTimeout(r.Context(), a.options.authTimeout)
	defer cancel()
	response, err := a.transport.RoundTrip(a.newAuthRequest(ctx, r))
	if err != nil {
		a.writeUnavailable(w, r, err)
		return "", false
	}
	defer response.Body.Close()
	if response.StatusCode/100 != 2 {
		forwardRejection(w, response)
		return "", false
	}
	_, _ = io.CopyN(io.Discard, response.Body, maxDrainedBytes)
	return getSingleValue(response.Header, authScopeHeader), true
}

func (a *authenticator) newAuthRequest(ctx context.Context, r *http.Request) *http.Request {
	header := http.Header{"User-Agent": {""}} // suppresses Go's default
	copyEndToEndHeaders(header, r.Header)
	for _, name := range operationHeaders {
		delete(header, name)
	}
	authRequest := (&http.Request{Method: http.MethodGet, URL: a.options.authURL, Header: header}).WithContext(ctx)
	(&httputil.ProxyRequest{In: r, Out: authRequest}).SetXForwarded()
	a.options.copyGatewayHeaders(header, r.Header)
	header.Set("X-Forwarded-Method", r.Method)
	header.Set("X-Forwarded-Uri", r.URL.RequestURI())
	return authRequest
}

func forwardRejection(w http.ResponseWriter, response *http.Response) {
	response.Header.Del(authScopeHeader)
	response.Header.Del("Idempotency-Effect")
	copyEndToEndHeaders(w.Header(), response.Header)
	w.WriteHeader(response.StatusCode)
	if _, err := io.Copy(w, response.Body); err != nil {
		panic(http.ErrAbortHandler) // a truncated body must not look complete
	}
}

// writeUnavailable writes a retryable rejection in the dialect, because the request had no effect.
func (a *authenticator) writeUnavailable(w http.ResponseWriter, r *http.Request, cause error) {
	if r.Context().Err() == nil {
		a.logger.Error("no response from -auth-url within -auth-timeout; rejecting a keyed request", "error", cause)
	}
	rejection := *idempotency.ErrStoreUnavailable
	rejection.RetryAfter = authRetryAfterSeconds * time.Second
	header := w.Header()
	header.Set("Content-Type", "application/json")
	header.Set("Cache-Control", "no-store")
	header.Set("X-Should-Retry", "true")
	header.Set("Retry-After", strconv.Itoa(authRetryAfterSeconds))
	a.options.config.Dialect.WriteError(w, r, &rejection)
}
