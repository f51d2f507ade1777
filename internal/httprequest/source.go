package httprequest

import (
	"github.com/idempotency/idempotency/internal/idle"
	"github.com/idempotency/idempotency/internal/limit"
)

// largeBodyBytes is the buffered size from which a read has an idle timeout. A smaller
// body holds too little memory to be worth a timer.
const largeBodyBytes = 32 << 10

// A source reads a request's original body for its buffer, within the limits on uploads.
type source struct {
	request   *Request
	scope     string // empty until SetScope
	fileBytes int64  // held of Options.TempFiles
}

// Scope returns the scope that the request's memory and temporary file count against.
func (r *Request) Scope() string { return r.source.scope }

// SetScope makes the request count against scope. It returns a [*limit.Error] if the part of
// the body that hooks have read exceeds that scope's share.
func (r *Request) SetScope(scope string) error {
	s := &r.source
	fileBytes := s.fileBytes
	s.releaseFileBytes()
	s.scope = scope
	return s.reserveFileBytes(fileBytes)
}

func (s *source) Read(p []byte) (n int, err error) {
	r := s.request
	if r.Body.Size() < largeBodyBytes {
		n, err = r.Original.Body.Read(p)
	} else {
		n, err = idle.Read(r.Writer, r.Original.Body, p)
	}
	if size := r.Body.Size() + int64(n); r.Body.NeedsFile(size) {
		if err := s.reserveFileBytes(size - s.fileBytes); err != nil {
			return 0, err
		}
	}
	return n, err
}

func (s *source) hashScope() limit.Scope {
	if s.scope == "" {
		return limit.Unidentified
	}
	return limit.NewScope(s.scope)
}

func (s *source) reserveFileBytes(count int64) error {
	if count == 0 {
		return nil
	}
	err := s.request.Options.TempFiles.TryAcquire(s.hashScope(), count)
	if err == nil {
		s.fileBytes += count
	}
	return err
}

func (s *source) releaseFileBytes() {
	if s.fileBytes > 0 {
		s.request.Options.TempFiles.Release(s.hashScope(), s.fileBytes)
		s.fileBytes = 0
	}
}
