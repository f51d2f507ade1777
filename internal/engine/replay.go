package engine

import (
	"log/slog"

	"github.com/idempotency/idempotency/internal/record"
)

// A Replay is a decrypted stored response.
type Replay struct {
	Status   int
	Response []byte // read-only
	Trace    string // of the first request

	engine    *Engine
	request   *Request
	shared    *sharedResponse // holds Response if that is large
	copyBytes int64           // reserved by ReserveCopy
}

func (r *Replay) loadResponse(e *Engine, request *Request, done *record.Record) error {
	*r = Replay{Status: done.Status, Trace: done.Trace, engine: e, request: request}
	decrypt := func() (record.Plaintext, error) { return e.Codec.DecryptResponse(&request.address, done) }
	if done.Response.Size() <= largeReplayBytes {
		plaintext, err := decrypt()
		if err != nil {
			return err
		}
		if plaintext.Len() <= largeReplayBytes {
			r.Response, err = plaintext.Decompress()
			return err
		}
		decrypt = func() (record.Plaintext, error) { return plaintext, nil }
	}
	shared, err := e.replays.acquireResponse(request, done, decrypt)
	if err == nil {
		r.shared = shared
		r.Response = shared.content
	}
	return err
}

// ReserveCopy reserves memory, until Close, for a copy of the response that the entry
// point must decode or edit. Its error is a [*Rejection].
func (r *Replay) ReserveCopy(size int64) error {
	if size <= largeReplayBytes {
		return nil
	}
	if err := r.engine.replays.memory.TryAcquire(r.request.limitScope, size); err != nil {
		return r.engine.Reporter.RejectOverLimit(err)
	}
	r.copyBytes += size
	return nil
}

// LogFailure logs why the response cannot be delivered.
func (r *Replay) LogFailure(err error) {
	r.engine.Reporter.writeLog(slog.LevelError, "cannot replay a response", r.request.logAttributes(), err)
}

// Close releases the replay's memory.
func (r *Replay) Close() {
	if r.shared != nil {
		r.engine.replays.releaseResponse(r.shared)
	}
	if r.copyBytes > 0 {
		r.engine.replays.memory.Release(r.request.limitScope, r.copyBytes)
	}
}
