package httpresponse

import (
	"encoding/binary"
	"net/http"
	"sync"
)

const maxPooledBufferBytes = 2 << 20

var bufferPool = sync.Pool{New: func() any { return new(make([]byte, 0, 4<<10)) }}

// An encoder builds the stored form of a response while the handler writes it.
type encoder struct {
	buffer              *[]byte // nil until encodeHeader
	bodyOffset, bodyEnd int
	flushOffset         int // body length at the first flush, or -1
}

// encodeHeader encodes the handler's changes to outerHeader, and applies them to it.
func (e *encoder) encodeHeader(policy *HeaderPolicy, outerHeader, handlerHeader, requestHeader http.Header) {
	e.buffer = bufferPool.Get().(*[]byte)
	prefix := (*e.buffer)[:prefixLength]
	clear(prefix)
	*e.buffer = policy.applyChanges(prefix, outerHeader, handlerHeader)
	if coding := handlerHeader["Content-Encoding"]; len(coding) == 1 && !acceptsCoding(requestHeader, coding[0]) {
		*e.buffer = appendField(*e.buffer, opFixedCoding, "", nil)
	}
	e.bodyOffset = len(*e.buffer)
	e.bodyEnd = e.bodyOffset
	e.flushOffset = -1
	e.putLength(headerLengthOffset, e.bodyOffset-prefixLength)
}

// appendBody appends data to a body of declaredLength bytes, or -1, that cannot exceed maxLength.
func (e *encoder) appendBody(data []byte, declaredLength, maxLength int64) {
	if buffer := *e.buffer; len(data) > cap(buffer)-len(buffer) {
		// A slow client keeps each outgrown buffer alive, and doubling minimizes their total.
		capacity := int64(len(buffer) + max(len(data), len(buffer)))
		if declaredLength >= 0 && capacity > largeBodyBytes { // only after a part has arrived
			capacity = int64(e.bodyOffset) + min(declaredLength, maxLength)
		}
		*e.buffer = append(make([]byte, 0, min(capacity, int64(e.bodyOffset)+maxLength)), buffer...)
	}
	*e.buffer = append(*e.buffer, data...)
	e.bodyEnd = len(*e.buffer)
}

// recordedBody returns the body so far. Later writes do not modify those bytes.
func (e *encoder) recordedBody() []byte { return (*e.buffer)[e.bodyOffset:e.bodyEnd] }

func (e *encoder) markFlush() {
	if e.flushOffset < 0 {
		e.flushOffset = e.bodyEnd - e.bodyOffset
		e.putLength(flushMarkOffset, e.flushOffset+1)
	}
}

// encodeTrailers completes the encoding and returns it.
func (e *encoder) encodeTrailers(policy *HeaderPolicy, trailers http.Header) []byte {
	e.putLength(bodyLengthOffset, e.bodyEnd-e.bodyOffset)
	for name, values := range trailers {
		if len(values) == 0 {
			*e.buffer = appendField(*e.buffer, opRemove, name, nil)
		} else if policy.ShouldStore(name, nil) {
			*e.buffer = appendField(*e.buffer, opSet, name, values)
		}
	}
	return *e.buffer
}

func (e *encoder) putLength(offset, length int) {
	binary.BigEndian.PutUint32((*e.buffer)[offset:], uint32(length))
}

func (e *encoder) releaseBuffer() {
	if e.buffer != nil && cap(*e.buffer) <= maxPooledBufferBytes {
		bufferPool.Put(e.buffer)
	}
	e.buffer = nil
}
