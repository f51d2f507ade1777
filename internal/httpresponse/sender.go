package httpresponse

import (
	"bytes"
	"io"
	"maps"
	"math"
	"net/http"

	"github.com/idempotency/idempotency/internal/spool"
)

// A sender delivers a response to the client while it is recorded. Until
// sendRemainder, it withholds whatever would complete the response.
type sender struct {
	w http.ResponseWriter
	// header is w.Header() or, if copiesHeader is set, a copy, so that a rejection can
	// still replace this response.
	header       http.Header
	copiesHeader bool
	buffered     bool // nothing is sent before sendRemainder

	writer    *asyncWriter // nil until streaming starts
	sentBytes int          // of the recorded body
	overflow  *spool.Spool // withheld bytes beyond Options.MaxBytes
	truncated bool         // writing to overflow failed
}

func newSender(w http.ResponseWriter, buffered, copiesHeader bool) sender {
	s := sender{w: w, header: w.Header(), buffered: buffered, copiesHeader: copiesHeader}
	if copiesHeader {
		s.header = maps.Clone(s.header)
	}
	return s
}

// applyHeader must be called before the final status is written.
func (s *sender) applyHeader() {
	if s.copiesHeader {
		replaceHeader(s.w.Header(), s.header)
	}
}

// sendInformational sends a 1xx response with the handler's current header.
func (s *sender) sendInformational(status int, handlerHeader http.Header) {
	header := s.w.Header()
	saved := maps.Clone(header)
	replaceHeader(header, handlerHeader)
	// If the client resets the stream, HTTP/2's WriteHeader returns while another
	// goroutine still reads header, and restoring it would crash the process. This
	// Transfer-Encoding entry makes WriteHeader copy the map first, and is never sent in a 1xx.
	header["Transfer-Encoding"] = nil
	s.w.WriteHeader(status)
	replaceHeader(header, saved)
}

func (s *sender) canStream(f *framing) bool { return !s.buffered && !f.isHeaderOnly() }

func (s *sender) startWriter(status int) {
	if s.writer == nil {
		s.applyHeader()
		s.w.WriteHeader(status)
		s.writer = startAsyncWriter(s.w)
	}
}

// streamBody starts to send the unsent part of body, except a byte that would complete it.
func (s *sender) streamBody(f *framing, body []byte, flush bool) {
	if !s.canStream(f) {
		return
	}
	s.startWriter(f.status)
	end := len(body)
	if int64(end) == f.contentLength {
		end--
	}
	s.writer.enqueueShared(body[s.sentBytes:end], flush)
	s.sentBytes = end
}

// streamOverflow forwards data that follows recordedBody and is not recorded,
// queueing about maxQueuedBytes at most.
func (s *sender) streamOverflow(f *framing, recordedBody, data []byte, maxQueuedBytes int64) {
	if s.canStream(f) {
		sendLength := len(data)
		if f.isComplete() {
			sendLength--
		}
		s.streamBody(f, recordedBody, false)
		s.writer.enqueueCopy(data[:sendLength], maxQueuedBytes)
		data = data[sendLength:]
	}
	if len(data) == 0 || s.truncated {
		return
	}
	if s.overflow == nil {
		s.overflow = new(spool.Spool)
	}
	s.truncated = s.overflow.Fill(bytes.NewReader(data), math.MaxInt64) != nil
}

// startRemainder starts to send everything that was withheld, without waiting for the client.
func (s *sender) startRemainder(f *framing, body []byte) {
	s.startWriter(f.status)
	s.writer.enqueueShared(body[s.sentBytes:], s.overflow == nil)
	s.sentBytes = len(body)
	if s.overflow != nil {
		withheld, err := s.overflow.Bytes() // the last byte, or the body of a HEAD response
		s.truncated = s.truncated || err != nil
		s.writer.enqueueShared(bytes.Clone(withheld), true)
		s.overflow.Close()
		s.overflow = nil
	}
}

// sendRemainder sends everything that was withheld. It returns false if the
// streamed part was aborted, and then sends nothing.
func (s *sender) sendRemainder(status int, body []byte, flushOffset int) bool {
	writer := s.writer
	s.writer = nil
	switch {
	case writer == nil:
		s.applyHeader()
		writeResponse(s.w, status, body, flushOffset)
	case !writer.waitUntilDrained():
		return false
	case s.sentBytes < len(body):
		_, _ = clientWriter{s.w, len(body) > largeBodyBytes}.Write(body[s.sentBytes:])
	}
	if s.overflow != nil && !s.truncated {
		_, _ = io.Copy(clientWriter{s.w, true}, s.overflow.NewReader())
	}
	return true
}

func (s *sender) sendTrailers(trailers http.Header) {
	for name, values := range trailers {
		if len(values) == 0 {
			delete(s.w.Header(), name) // HTTP/2 never ends a response whose only trailer is empty
		} else {
			s.w.Header()[name] = values
		}
	}
}

func (s *sender) releaseResources() {
	if s.writer != nil { // a panic skipped sendRemainder, and the writer still reads the body
		s.writer.abortResponse()
		s.writer.waitUntilDrained()
		s.writer = nil
	}
	if s.overflow != nil {
		s.overflow.Close()
		s.overflow = nil
	}
}
