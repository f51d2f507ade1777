// Package httprequest buffers the body of an HTTP request so that hooks, the
// fingerprint and the handler can each read it. It has no rule about the state of a key.
package httprequest

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math"
	"net/http"
	"reflect"
	"strings"
	"sync/atomic"

	"github.com/idempotency/idempotency/internal/limit"
	"github.com/idempotency/idempotency/internal/spool"
)

// Options are shared by every [Request] of a middleware.
type Options struct {
	MaxBytes  int64        // the largest body that is buffered
	TempFiles *limit.Limit // the bytes of bodies in temporary files

	sawConsumedBody atomic.Bool // outer middleware has read a body without restoring it
}

// ErrBodyConsumed reports a body that outer middleware has read and not restored.
var ErrBodyConsumed = errors.New("outer middleware read the request body before it could be fingerprinted: " +
	"restore Request.Body after reading it")

// ErrBodyAmbiguous reports an empty body of undeclared length that outer middleware may
// have consumed. If that middleware replaces Request.Body, nothing shows what the client sent.
var ErrBodyAmbiguous = errors.New("a request without Content-Length had an empty body: if outer middleware reads " +
	"the body, restore Request.Body after reading it; otherwise the client must send Content-Length: 0")

// A Request is an HTTP request whose body can be read repeatedly. Hooks and the
// handler each receive a clone of it with a new body reader. It must be closed.
type Request struct {
	Original *http.Request
	Writer   http.ResponseWriter // only to abort a read
	Options  *Options
	Body     spool.Spool // the part of the body that has been read

	source     source
	isBuffered bool  // Body holds the entire body
	readErr    error // saved because net/http returns a read error only once
	clone      http.Request
	reader     bodyReader
}

// BufferBody reads the remainder of the body into r.Body. A body over
// Options.MaxBytes is an [*http.MaxBytesError].
func (r *Request) BufferBody() error {
	if r.isBuffered {
		return r.readErr
	}
	if r.Original.ContentLength > r.Options.MaxBytes {
		return &http.MaxBytesError{Limit: r.Options.MaxBytes} // before the first read, which sends 100 Continue
	}
	if hasBody(r.Original) {
		if err := r.fillBuffer(r.Options.MaxBytes); err != nil {
			return err
		}
	}
	r.isBuffered = true
	r.readErr = r.checkBodyIntact()
	return r.readErr
}

func hasBody(r *http.Request) bool { return r.Body != nil && r.Body != http.NoBody }

// fillBuffer reads the original body until EOF or until r.Body exceeds size bytes.
func (r *Request) fillBuffer(size int64) error {
	maxBytes := r.Options.MaxBytes
	if r.readErr == nil {
		r.Body.PreferFile = r.Original.ContentLength > spool.MaxMemoryBytes
		r.source.request = r
		r.readErr = r.Body.Fill(&r.source, min(size, maxBytes))
	}
	if errors.Is(r.readErr, http.ErrBodyReadAfterClose) {
		r.readErr = r.reportConsumedBody()
	}
	if r.readErr == nil && r.Body.Size() > maxBytes {
		return &http.MaxBytesError{Limit: maxBytes}
	}
	return r.readErr
}

// checkBodyIntact detects a body that outer middleware has consumed, which would give
// different requests the same fingerprint.
func (r *Request) checkBodyIntact() error {
	if !r.isBodyBlank() {
		return nil
	}
	switch original := r.Original; {
	case len(original.PostForm) > 0 && original.MultipartForm == nil:
		return r.Body.Fill(strings.NewReader(original.PostForm.Encode()), math.MaxInt64)
	case original.ContentLength > r.Body.Size() || original.MultipartForm != nil:
		return r.reportConsumedBody()
	case original.ContentLength < 0 && (original.Header.Get("Content-Type") != "" || r.Options.sawConsumedBody.Load()):
		return ErrBodyAmbiguous
	case original.ContentLength < 0 && hasReceivedContent(reflect.ValueOf(original.Body), 0):
		return r.reportConsumedBody()
	}
	return nil
}

// isBodyBlank reports whether the body is empty, or is only the white space that a
// json.Decoder in outer middleware can leave unread.
func (r *Request) isBodyBlank() bool {
	const maxTrailingBytes = 8
	if r.Body.Size() == 0 {
		return true
	}
	if r.Body.Size() > maxTrailingBytes || ParseBodyFormat(r.Original.Header.Get("Content-Type")) != FormatJSON {
		return false
	}
	content, _ := r.Body.Bytes() // in memory, so it cannot fail
	return len(bytes.TrimSpace(content)) == 0
}

func (r *Request) reportConsumedBody() error {
	r.Options.sawConsumedBody.Store(true)
	return ErrBodyConsumed
}

// Close releases the buffered body.
func (r *Request) Close() {
	r.Body.Close()
	r.source.releaseFileBytes()
}

// Clone returns a shallow copy of the request whose body starts from the beginning.
// It is valid until the next Clone, and the caller must call ReleaseClone.
func (r *Request) Clone(ctx context.Context) *http.Request {
	r.clone = *r.Original.WithContext(ctx)
	r.reader = bodyReader{request: r}
	if r.Body.Size() > 0 {
		r.clone.Body = &r.reader
	}
	return &r.clone
}

// ReleaseClone copies the clone's Pattern to the original, for outer metrics
// middleware, and removes its multipart files, which net/http does only for the original.
func (r *Request) ReleaseClone() {
	if r.clone.Pattern != r.Original.Pattern {
		r.Original.Pattern = r.clone.Pattern
	}
	if form := r.clone.MultipartForm; form != nil && form != r.Original.MultipartForm {
		_ = form.RemoveAll()
	}
}

// Pattern returns the pattern that a router has set on the latest clone.
func (r *Request) Pattern() string { return r.clone.Pattern }

// CallHook calls hook with a clone of the request, and buffers what it reads of the
// body. It returns hook's result, and any error from reading the body.
func (r *Request) CallHook[T any](hook func(*http.Request) T) (T, error) {
	clone := r.Clone(r.Original.Context())
	defer r.ReleaseClone()
	r.reader.buffersReads = true
	if hasBody(clone) {
		clone.Body = &r.reader
	}
	result := hook(clone)
	return result, r.readErr
}

// A bodyReader reads the buffered part of a body and then the remainder.
type bodyReader struct {
	request      *Request
	offset       int64
	buffersReads bool // the remainder is buffered as it is read
}

func (b *bodyReader) Read(p []byte) (int, error) {
	r := b.request
	switch {
	case r.isBuffered:
	case b.buffersReads:
		if err := r.fillBuffer(b.offset + int64(len(p))); err != nil {
			return 0, err
		}
	case b.offset == r.Body.Size():
		return r.Original.Body.Read(p)
	}
	n, err := r.Body.ReadAt(p, b.offset)
	b.offset += int64(n)
	if n > 0 && err == io.EOF { //nolint:errorlint // never wrapped
		err = nil
	}
	return n, err
}

// Close does nothing, so that the next clone can read the body. net/http closes the original.
func (*bodyReader) Close() error { return nil }
