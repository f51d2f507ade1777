// Package idemproxy makes a service in any language safe to retry, with a reverse
// proxy to put inside the middleware. The service needs no changes.
//
//	handler := authorize(mw.Handler(idemproxy.New(serviceURL, nil)))
package idemproxy

import (
	"cmp"
	"context"
	"errors"
	"log"
	"net/http"
	"net/http/httputil"
	"net/url"

	"github.com/idempotency/idempotency"
)

// New returns a reverse proxy to service. It preserves the client's Host, and sets
// X-Forwarded-For, -Host and -Proto. base has the connection settings, such as TLS. If it
// is nil, those of [http.DefaultTransport] apply.
//
// A keyed request is sent at most once, with [idempotency.DownstreamKey] in place of the
// client's key header, so that two callers' keys cannot collide in the service.
//
// The key is released if no connection could be made, and after a 4xx, a 501, or a 503 with
// Retry-After. A broken connection or any other 5xx leaves the outcome unknown, because
// the service may have crashed after its effect. The service can override this with the
// response header Idempotency-Effect, which the client never receives: none, applied and
// unknown correspond to [idempotency.Release], [idempotency.Keep] and [idempotency.Unknown].
// The client never receives Idempotency-Scope either.
//
// A response that may be truncated is not stored, and its retries are rejected with
// [idempotency.ErrResponseUnavailable]. Over HTTP/1, the service must therefore frame its
// responses with Content-Length or chunked encoding.
//
// The proxy's fields may be changed, except Transport. With another ErrorHandler, a failure
// to connect no longer releases the key.
func New(service *url.URL, base *http.Transport) *httputil.ReverseProxy {
	proxy := &httputil.ReverseProxy{
		Rewrite: func(r *httputil.ProxyRequest) {
			r.SetURL(service)
			r.SetXForwarded()
			r.Out.Host = r.In.Host
			r.Out.Header.Del("Expect") // the client would get the service's 100 Continue after the proxy's
			removeH2CUpgrade(r.Out.Header)
		},
		Transport:  newTransport(base),
		BufferPool: bufferPool{},
	}
	proxy.ErrorHandler = func(w http.ResponseWriter, r *http.Request, err error) {
		if idempotency.Keyed(r.Context()) || !errors.Is(err, context.Canceled) { // a client's disconnect is no fault of the service
			cmp.Or(proxy.ErrorLog, log.Default()).Printf("idemproxy: no response from the service: %v", err)
		}
		if errors.Is(err, errNotSent) {
			idempotency.Release(r.Context())
		}
		w.WriteHeader(http.StatusBadGateway)
	}
	return proxy
}
