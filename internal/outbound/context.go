package outbound

import (
	"context"
	"net/http/httptrace"

	"github.com/idempotency/idempotency/internal/callstack"
)

// placeholderTrace has a value only for httptrace's context key.
var placeholderTrace = httptrace.WithClientTrace(context.Background(), new(httptrace.ClientTrace))

// IsTraceKey reports whether key is httptrace's context key, which is not exported.
func IsTraceKey(key any) bool { return placeholderTrace.Value(key) != nil }

// IsTransportLookup reports whether a context's Value method should return [Tracker.ComposeTrace]
// for key. It excludes the lookup of httptrace.WithClientTrace, which would add the tracker's
// hooks to its argument. Some SDKs pass the same trace for every request, so that would be a
// data race and a memory leak. It also keeps a step's requests out of its run's tracker.
func IsTransportLookup(key any) bool {
	// ReverseProxy's trace is new for each request, so it can have the hooks.
	return IsTraceKey(key) && (!callstack.IsComposingClientTrace() || callstack.IsComposingProxyTrace())
}

// ComposeTrace returns a new trace that reports to t, and to the trace of parent, if it has one.
func (t *Tracker) ComposeTrace(parent context.Context) *httptrace.ClientTrace {
	trace := t.newTrace()
	httptrace.WithClientTrace(parent, trace)
	return trace
}

// WithoutTracking returns a context whose requests reach no [Tracker]. Other traces still apply.
func WithoutTracking(ctx context.Context) context.Context {
	return httptrace.WithClientTrace(ctx, new(httptrace.ClientTrace))
}
