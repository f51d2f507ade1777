// Package fingerprint computes the identity of an HTTP request or a call. The bytes
// that it hashes are part of the stored format, which docs/format.md describes.
package fingerprint

import (
	"context"
	"crypto/sha256"
	"hash"
	"io"
	"net/http"
	"slices"
	"sync"

	"github.com/idempotency/idempotency/internal/canon"
	"github.com/idempotency/idempotency/internal/limit"
	"github.com/idempotency/idempotency/internal/record"
	"github.com/idempotency/idempotency/internal/spool"
)

// Options has the fields of idempotency.Fingerprint, which documents them.
// Headers must be canonical and sorted.
type Options struct {
	Headers    []string
	OmitFields []string
	OmitParams []string
	ExactBytes bool
	Func       func(w io.Writer, r *http.Request) error
	None       bool
}

// A Fingerprinter is safe for concurrent use.
type Fingerprinter struct {
	options    Options
	omitFields canon.Fields
	// canonicalizing limits the total size of the large inputs being canonicalized, each of
	// which needs several times its size in memory. One scope's share holds the largest input.
	canonicalizing *limit.Limit
}

// New returns a Fingerprinter that keeps no reference to options.OmitFields or options.OmitParams.
func New(options Options) *Fingerprinter {
	options.OmitParams = slices.Clone(options.OmitParams)
	return &Fingerprinter{options, canon.NewFields(options.OmitFields), limit.New("bytes being canonicalized", canon.MaxBytes/4*5)}
}

// Covers reports whether f compares the route and every header that inner compares.
func (f *Fingerprinter) Covers(inner *Fingerprinter) bool {
	isMissing := func(header string) bool { return !slices.Contains(f.options.Headers, header) }
	return inner.options.None || !f.options.None && !slices.ContainsFunc(inner.options.Headers, isMissing)
}

// A CanceledError reports a context that ended while its input waited for memory.
type CanceledError struct{ Cause error }

func (e *CanceledError) Error() string {
	return "waiting to fingerprint a large body: " + e.Cause.Error()
}

// Unwrap returns e.Cause.
func (e *CanceledError) Unwrap() error { return e.Cause }

// reserveMemory waits until an input of the given size may be canonicalized.
func (f *Fingerprinter) reserveMemory(ctx context.Context, scope string, size int64) (release func(), err error) {
	const largeInputBytes = 64 << 10
	if size <= largeInputBytes || size > canon.MaxBytes {
		return func() {}, nil
	}
	limitScope := limit.NewScope(scope)
	if err := f.canonicalizing.Acquire(ctx, ctx, limitScope, size); err != nil {
		return nil, &CanceledError{err}
	}
	return func() { f.canonicalizing.Release(limitScope, size) }, nil
}

// Each hashed part starts with a tag for its encoding, so that raw bytes cannot
// collide with a canonical form.
const (
	tagRequest   = 'h'
	tagBytes     = 'b'
	tagJSON      = 'j'
	tagPairs     = 'p'
	tagMultipart = 'm'
	tagFunc      = 'u'
)

// A hasher is the reusable state of one computation.
type hasher struct {
	canon  canon.Writer
	hash   hash.Hash
	buffer []byte
}

var hasherPool = sync.Pool{New: func() any { return &hasher{hash: sha256.New()} }}

func getHasher() *hasher { return hasherPool.Get().(*hasher) }

// putHasher returns h to the pool, unless its input was so large that the pool would pin large buffers.
func putHasher(h *hasher, inputSize int64) {
	if inputSize <= spool.MaxMemoryBytes {
		hasherPool.Put(h)
	}
}

// startHash resets the hash and writes prefix, whose memory becomes h.buffer.
func (h *hasher) startHash(prefix []byte) {
	h.buffer = prefix
	h.hash.Reset()
	h.hash.Write(prefix)
}

func (h *hasher) finishHash() record.Fingerprint {
	h.buffer = h.hash.Sum(h.buffer[:0])
	return record.Fingerprint(h.buffer)
}
