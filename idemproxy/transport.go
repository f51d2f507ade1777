package idemproxy

import (
	"errors"
	"fmt"
	"net/http"
	"net/http/httptrace"
	"sync/atomic"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/engine"
)

// maxIdleTimeout limits how long a keyed request's connection stays in the pool. If the
// service closed it just as a request was sent, that outcome would be unknown, and common
// servers close an idle connection after as little as 2 seconds.
const maxIdleTimeout = time.Second

var errNotSent = errors.New("the request was not sent")

// A transport sends a keyed request at most once, and reports its effect to the middleware.
type transport struct{ keyless, keyed *http.Transport }

func newTransport(base *http.Transport) *transport {
	if base == nil {
		base = &http.Transport{Proxy: http.ProxyFromEnvironment}
		if defaultTransport, ok := http.DefaultTransport.(*http.Transport); ok {
			base = defaultTransport.Clone()
		}
		base.MaxIdleConnsPerHost = base.MaxIdleConns // there is only one host
	}
	keyed := base.Clone()
	keyed.DisableCompression = true // decompression hides how a response was framed
	if keyed.IdleConnTimeout <= 0 || keyed.IdleConnTimeout > maxIdleTimeout {
		keyed.IdleConnTimeout = maxIdleTimeout
	}
	return &transport{keyless: base, keyed: keyed}
}

// RoundTrip implements [http.RoundTripper].
func (t *transport) RoundTrip(r *http.Request) (*http.Response, error) {
	send := t.sendKeyless
	if engine.RunFromContext(r.Context()).CanBeRetried() {
		send = t.sendKeyed
	}
	response, err := send(r)
	if err == nil {
		filterResponse(response)
	}
	return response, err
}

func (t *transport) sendKeyless(r *http.Request) (*http.Response, error) {
	outbound := copyRequest(r, new(httptrace.ClientTrace))
	hideKeyHeaders(outbound.Header) // the dialect may take its key from another header
	return t.keyless.RoundTrip(outbound)
}

func (t *transport) sendKeyed(r *http.Request) (*http.Response, error) {
	ctx := r.Context()
	var connected atomic.Bool
	outbound := copyRequest(r, &httptrace.ClientTrace{GotConn: func(httptrace.GotConnInfo) { connected.Store(true) }})
	if err := inlineSmallBody(outbound); err != nil {
		return nil, fmt.Errorf("%w: %w", errNotSent, err)
	}
	var downstreamKey string
	var keyHeaders []string
	if idempotency.Keyed(ctx) { // otherwise it is an SDK's attempt, whose retry can adopt the run
		downstreamKey = idempotency.DownstreamKey(ctx)
		keyHeaders = replaceKeyHeaders(outbound, downstreamKey)
	}
	preventResend(outbound)
	response, err := t.keyed.RoundTrip(outbound)
	if err != nil && !connected.Load() {
		return nil, fmt.Errorf("%w: %w", errNotSent, err)
	}
	if err != nil {
		idempotency.Unknown(ctx) // applies whatever status an ErrorHandler writes
		return nil, err
	}
	restoreEchoedKeys(response.Header, r.Header, keyHeaders, downstreamKey)
	reportEffect(ctx, response)
	guardBody(ctx, response)
	return response, nil
}

// CloseIdleConnections is the method that [http.Client.CloseIdleConnections] calls.
func (t *transport) CloseIdleConnections() {
	t.keyless.CloseIdleConnections()
	t.keyed.CloseIdleConnections()
}
