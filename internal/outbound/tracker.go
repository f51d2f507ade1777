// Package outbound observes the HTTP requests that a handler sends with its context, so that
// a backend's timeout is evidence of a possible effect even if the handler discards the error.
package outbound

import (
	"net/http"
	"net/http/httptrace"
	"net/textproto"
	"strings"
	"sync"
)

// A Tracker counts the outbound requests of one run or step that have received no response.
// It is safe for concurrent use.
type Tracker struct {
	// DownstreamKey, if it is set, exempts a request that has it in a header: the backend
	// deduplicates that request when a later run sends it again.
	DownstreamKey string

	mu           sync.Mutex
	startedCount int
	pendingCount int // requests without a response
	// unsafeCount is an upper bound of the pending requests that are unsafe to repeat. It is
	// not exact, because httptrace does not identify the request that a response belongs to.
	unsafeCount int
	// interimCount counts the requests that may be unsafe, and whose first response was a 1xx.
	// httptrace reports their final response only when an HTTP/1 connection becomes idle.
	interimCount int
	latest       *observer // of the request that started last
}

// HasPendingEffect reports whether a request that is unsafe to repeat may have been sent
// without receiving a final response. t may be nil.
func (t *Tracker) HasPendingEffect() bool {
	if t == nil {
		return false
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.unsafeCount > 0 || t.interimCount > 0
}

// An observer has the hooks of one trace. http.Transport looks up one trace to write a request's
// header, and another, earlier, to report its response. Tracker.mu guards the fields.
type observer struct {
	tracker      *Tracker
	startedCount int // Tracker.startedCount when the trace was looked up
	isUnsafe     bool

	mayRespondToUnsafe bool // the response may belong to an unsafe request
	isInterim          bool // counted in Tracker.interimCount
}

func (t *Tracker) newTrace() *httptrace.ClientTrace {
	t.mu.Lock()
	defer t.mu.Unlock()
	o := &observer{tracker: t, startedCount: t.startedCount}
	return &httptrace.ClientTrace{
		WroteHeaderField: o.recordHeaderField, GotFirstResponseByte: o.recordResponse,
		Got1xxResponse: o.recordInterimResponse, PutIdleConn: o.recordFinalResponse,
	}
}

func (o *observer) recordHeaderField(name string, values []string) {
	t := o.tracker
	t.mu.Lock()
	defer t.mu.Unlock()
	switch value := strings.Join(values, ","); {
	case name == "Host" || name == ":authority": // the first field in HTTP/1 and HTTP/2
		t.startedCount++
		t.pendingCount++
		t.latest = o
		o.isUnsafe = false
	case isUnsafeRequestField(name, value):
		t.unsafeCount++
		o.isUnsafe = true
	case o.isUnsafe && t.DownstreamKey != "" && strings.Contains(value, t.DownstreamKey):
		t.unsafeCount--
		o.isUnsafe = false
	}
}

// isUnsafeRequestField matches one field of each POST, PUT or PATCH. HTTP/1 does not report
// the method, but frames a body for these methods, even an empty one.
func isUnsafeRequestField(name, value string) bool {
	if name == ":method" {
		return value == http.MethodPost || value == http.MethodPut || value == http.MethodPatch
	}
	return name == "Content-Length" || name == "Transfer-Encoding"
}

func (o *observer) recordResponse() {
	t := o.tracker
	t.mu.Lock()
	defer t.mu.Unlock()
	o.isInterim = false // if a transport has retried with this trace, the earlier attempt stays counted
	// If only one request has started since the lookup, the response belongs to it.
	isLatest := t.startedCount == o.startedCount+1
	o.mayRespondToUnsafe = t.unsafeCount > 0 && (!isLatest || t.latest.isUnsafe)
	if isLatest && t.latest.isUnsafe {
		t.unsafeCount--
	}
	t.pendingCount = max(t.pendingCount-1, 0)
	t.unsafeCount = min(t.unsafeCount, t.pendingCount)
}

func (o *observer) recordInterimResponse(int, textproto.MIMEHeader) error {
	t := o.tracker
	t.mu.Lock()
	defer t.mu.Unlock()
	if o.mayRespondToUnsafe && !o.isInterim {
		o.isInterim = true
		t.interimCount++
	}
	return nil
}

func (o *observer) recordFinalResponse(error) {
	t := o.tracker
	t.mu.Lock()
	defer t.mu.Unlock()
	if o.isInterim {
		o.isInterim = false
		t.interimCount--
	}
}
