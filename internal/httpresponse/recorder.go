package httpresponse

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/http"

	"github.com/idempotency/idempotency/internal/callstack"
)

// Options configure every [Recorder] of a middleware.
type Options struct {
	HeaderPolicy
	MaxBytes          int64 // the largest body that is recorded
	BufferUntilCommit bool  // send nothing before Recorder.Send
}

// An Execution is the handler call that a [Recorder] serves.
type Execution interface {
	// Context returns the handler's context.
	Context() context.Context
	// IsInterrupted reports whether that context ended while the handler was running.
	IsInterrupted() bool
	// CanBeRejected reports whether a rejection may be sent in place of the handler's response.
	CanBeRejected() bool
	// BeforeHeader is called before the final header is recorded, and may modify it.
	BeforeHeader(header http.Header, status int)
	// UpdateStream is called whenever the client is sent more of a successful response. head is
	// for [Attachment.CanAttach]. Neither argument changes until [Recorder.Close].
	UpdateStream(head, body []byte)
	// BreakStream is called for each write beyond Options.MaxBytes.
	BreakStream()
	// OnCompleteFlush is called when the handler flushes a complete response. If it
	// returns true, the response is sent immediately.
	OnCompleteFlush() bool
	// BeforeHijack is called before the handler can write to the connection.
	BeforeHijack()
}

// A Recorder is the [http.ResponseWriter] that a handler receives. It behaves like
// net/http's, except that a write never fails or blocks because of the client, and
// that the client cannot receive the complete response before [Recorder.Send].
type Recorder struct {
	options       *Options
	execution     Execution
	requestHeader http.Header

	// header is separate from the client's, which another goroutine may be writing.
	header           http.Header
	declaredTrailers []string
	trailers         http.Header // set by Finish
	streamHead       []byte

	framing framing
	encoder encoder
	sender  sender

	startedBeforeInterrupt bool // the status was written before the context ended
	writeInterrupted       bool // a write failed because the context had ended
	statusImposed          bool
	hijacked               bool
	finished               bool
	released               bool // nothing is withheld from the client any longer
}

// Init prepares r to record the response to request.
func (r *Recorder) Init(w http.ResponseWriter, request *http.Request, options *Options, execution Execution) {
	r.options = options
	r.execution = execution
	r.requestHeader = request.Header
	r.framing.isHead = request.Method == http.MethodHead
	r.sender = newSender(w, options.BufferUntilCommit, execution.CanBeRejected())
	r.header = http.Header{}
	if len(r.sender.header) > 0 {
		r.header = maps.Clone(r.sender.header)
	}
}

// Serve calls handler with r as its writer.
func (r *Recorder) Serve(handler http.Handler, request *http.Request) {
	callstack.ServeHTTP(handler, r, request)
}

// Header implements [http.ResponseWriter].
func (r *Recorder) Header() http.Header { return r.header }

// Status returns the final status, or 0 if none has been written.
func (r *Recorder) Status() int { return r.framing.status }

// WriteHeader implements [http.ResponseWriter].
func (r *Recorder) WriteHeader(status int) {
	switch {
	case r.hijacked || r.finished:
	case r.Status() != 0:
		// This status cannot be sent, but it may show that the response is incomplete.
		r.statusImposed = r.statusImposed || isImposedStatus(status)
	case status < 100 || status > 999:
		panic(fmt.Sprintf("invalid WriteHeader code %v", status))
	case status < 200 && status != http.StatusSwitchingProtocols:
		r.sender.sendInformational(status, r.header)
	default:
		r.recordHeader(status)
	}
}

// WriteDefaultStatus sets status 200 if none is set, as net/http does. It sets
// none for an interrupted handler, where writing nothing does not imply success.
func (r *Recorder) WriteDefaultStatus() {
	if r.Status() == 0 && !r.execution.IsInterrupted() {
		r.WriteHeader(http.StatusOK)
	}
}

func (r *Recorder) recordHeader(status int) {
	r.startedBeforeInterrupt = !r.execution.IsInterrupted()
	r.statusImposed = isImposedStatus(status)
	r.execution.BeforeHeader(r.header, status)
	r.declaredTrailers = r.header["Trailer"]
	r.framing.setStatus(status, r.header)
	r.encoder.encodeHeader(&r.options.HeaderPolicy, r.sender.header, r.header, r.requestHeader)
}

// Write implements [http.ResponseWriter].
func (r *Recorder) Write(data []byte) (int, error) {
	if len(data) == 0 {
		r.WriteDefaultStatus()
	} else {
		r.WriteHeader(http.StatusOK)
	}
	switch {
	case r.hijacked:
		return 0, http.ErrHijacked
	case r.finished:
		return 0, net.ErrClosed
	case len(data) == 0:
		return 0, nil
	case !r.framing.allowsBody():
		return 0, http.ErrBodyNotAllowed
	case r.shouldFailWrite():
		r.writeInterrupted = true
		return 0, r.newInterruptError()
	}
	if err := r.framing.addBytes(len(data)); err != nil {
		return 0, err
	}
	body := r.encoder.recordedBody()
	if r.exceedsMaxBytes() {
		r.execution.BreakStream()
		r.sender.streamOverflow(&r.framing, body, data, max(r.options.MaxBytes, largeBodyBytes))
		return len(data), nil
	}
	if len(body)-r.sender.sentBytes >= largeBodyBytes {
		r.sender.streamBody(&r.framing, body, false)
		r.reportStream()
	}
	r.encoder.appendBody(data, r.framing.contentLength, r.options.MaxBytes)
	return len(data), nil
}

func (r *Recorder) reportStream() {
	if !r.HasStartedSending() || r.Status()/100 != 2 {
		return
	}
	if r.streamHead == nil {
		r.streamHead = r.encoder.encodeHead(r.Status())
	}
	r.execution.UpdateStream(r.streamHead, r.encoder.recordedBody()[:r.sender.sentBytes])
}

func (r *Recorder) exceedsMaxBytes() bool { return r.framing.writtenBytes > r.options.MaxBytes }

// shouldFailWrite reports whether the handler is streaming after its context has
// ended. A client's disconnect fails no write, so a handler that streams until a
// write fails would never stop. A response that starts after the context ended, and
// is not streamed, can still be stored.
func (r *Recorder) shouldFailWrite() bool {
	isStreaming := r.startedBeforeInterrupt || r.encoder.flushOffset >= 0 || r.exceedsMaxBytes()
	return r.framing.contentLength < 0 && isStreaming && r.execution.IsInterrupted()
}

func (r *Recorder) newInterruptError() error {
	return fmt.Errorf("idempotency: write after the handler's context ended: %w", context.Cause(r.execution.Context()))
}

// errFlushBeforeCommit does not wrap [http.ErrNotSupported], on which Echo panics.
var errFlushBeforeCommit = errors.New("idempotency: Flush sent nothing: a one-transaction route sends its response after the commit")

// FlushError is the method that [http.ResponseController.Flush] calls.
func (r *Recorder) FlushError() error {
	shouldFail := r.execution.IsInterrupted() && (r.Status() == 0 || r.shouldFailWrite())
	r.Flush()
	if shouldFail {
		return r.newInterruptError()
	}
	if r.options.BufferUntilCommit {
		return errFlushBeforeCommit
	}
	return nil
}

// Flush implements [http.Flusher].
func (r *Recorder) Flush() {
	r.WriteDefaultStatus()
	if r.Status() == 0 || r.hijacked || r.finished || r.released {
		return
	}
	// A first flush without the last byte could change the sniffed content type.
	if r.sender.writer != nil || !r.framing.isComplete() {
		r.sender.streamBody(&r.framing, r.encoder.recordedBody(), true)
	}
	r.encoder.markFlush()
	r.reportStream()
	if r.framing.isComplete() && len(r.declaredTrailers) == 0 && r.execution.OnCompleteFlush() {
		r.released = true
		r.sender.startRemainder(&r.framing, r.encoder.recordedBody())
	}
}

// Finish ends the recording, after the handler has returned. It reports whether the
// response has trailers.
func (r *Recorder) Finish() (hasTrailers bool) {
	r.finished = true
	r.trailers = findTrailers(r.header, r.declaredTrailers)
	return len(r.trailers) > 0
}

// Encode returns the encoding of a response that has a status, and whether that holds
// the complete body. The encoding is valid until the next Write, Encode or Close.
func (r *Recorder) Encode() (encoded []byte, complete bool) {
	encoded = r.encoder.encodeTrailers(&r.options.HeaderPolicy, r.trailers)
	return encoded, !r.exceedsMaxBytes() && (r.framing.isComplete() || r.framing.contentLength < 0)
}

// IsTruncated reports whether the handler was still writing when its context ended.
func (r *Recorder) IsTruncated() bool {
	return r.writeInterrupted || r.startedBeforeInterrupt && r.execution.IsInterrupted() && !r.framing.isComplete()
}

// IsStatusImposed reports whether the status was written on behalf of a handler that
// had not finished: by [http.TimeoutHandler], or by middleware that recovered a panic.
func (r *Recorder) IsStatusImposed() bool {
	// Buffering middleware writes TimeoutHandler's 503 later, when only the body identifies it.
	const defaultTimeoutBody = "<body><h1>Timeout</h1></body>"
	return r.statusImposed ||
		r.Status() == http.StatusServiceUnavailable && bytes.Contains(r.encoder.recordedBody(), []byte(defaultTimeoutBody))
}

// isImposedStatus must be called from WriteHeader. A 503 that TimeoutHandler only
// forwards also counts, because it may come from a nested TimeoutHandler.
func isImposedStatus(status int) bool {
	return status >= http.StatusInternalServerError && callstack.IsPanicking() ||
		status == http.StatusServiceUnavailable && callstack.IsInTimeoutHandler()
}

// HasStartedSending reports whether the client may have received the status.
func (r *Recorder) HasStartedSending() bool { return r.sender.writer != nil }

// Send sends the part of the response that was withheld. It returns false if the
// client cannot receive everything that the handler wrote.
func (r *Recorder) Send(flush bool) bool {
	if r.Status() == 0 {
		replaceHeader(r.sender.w.Header(), r.header) // for the response that is written instead
		return true
	}
	if !r.sender.sendRemainder(r.Status(), r.encoder.recordedBody(), r.encoder.flushOffset) {
		return false
	}
	if flush {
		_ = http.NewResponseController(r.sender.w).Flush()
	}
	r.sender.sendTrailers(r.trailers)
	return !r.sender.truncated && !r.writeInterrupted
}

// Close releases the recorder's buffers.
func (r *Recorder) Close() {
	r.sender.releaseResources()
	r.encoder.releaseBuffer()
	r.finished = true
}
