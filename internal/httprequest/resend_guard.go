package httprequest

import (
	"context"
	"net/http/httptrace"
	"sync/atomic"

	"github.com/idempotency/idempotency/internal/callstack"
	"github.com/idempotency/idempotency/internal/outbound"
)

// WithResendGuard returns the context for a keyed request without a body. If an
// httputil.ReverseProxy forwards such a request over HTTP/1 and the upstream closes
// the connection, http.Transport resends it, and it runs twice. Under the returned
// context the second attempt fails instead.
//
// A non-rewindable empty body would also prevent the resend, but it needs a
// ContentLength of -1, for which Echo's Bind and chi's AllowContentType return 415.
func WithResendGuard(ctx context.Context) context.Context { return resendGuard{ctx} }

type resendGuard struct{ context.Context }

// Value returns a new trace to a ReverseProxy, which looks one up once per forwarded
// request. The handler's other HTTP clients are unaffected.
func (g resendGuard) Value(key any) any {
	if !outbound.IsTraceKey(key) || !callstack.IsInReverseProxy() {
		return g.Context.Value(key)
	}
	return httptrace.WithClientTrace(g.Context, newSingleAttemptTrace()).Value(key)
}

// newSingleAttemptTrace closes every connection that the transport obtains after
// it has sent the request without receiving a response.
func newSingleAttemptTrace() *httptrace.ClientTrace {
	var awaitingResponse atomic.Bool
	return &httptrace.ClientTrace{
		WroteHeaderField: func(name string, _ []string) {
			if name == "Host" { // HTTP/2 writes :authority, and resends only unprocessed requests
				awaitingResponse.Store(true)
			}
		},
		GotFirstResponseByte: func() { awaitingResponse.Store(false) },
		GotConn: func(info httptrace.GotConnInfo) {
			if awaitingResponse.Load() {
				_ = info.Conn.Close() // the transport stops retrying when a new connection fails
			}
		},
	}
}
