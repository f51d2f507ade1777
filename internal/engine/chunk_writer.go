package engine

import (
	"time"

	"github.com/idempotency/idempotency/internal/record"
)

const (
	// minChunkInterval bounds the writes of a stream that flushes often.
	minChunkInterval = 50 * time.Millisecond
	// chunkRetention is how long followers can read the last chunks of a stream.
	chunkRetention = time.Second
)

// A chunkWriter copies a run's streamed response to the store, for followers on any replica.
// An empty chunk tells them that the response is broken.
type chunkWriter struct {
	run  *Run
	refs []record.SegmentRef // of every chunk that may have been written
}

// startChunkWriter must be called at most once.
func (r *Run) startChunkWriter() {
	r.engine.workload.beginTask()
	go func() {
		defer r.engine.workload.endTask()
		w := chunkWriter{run: r}
		w.writeChunks(r.handlerRun.getStream())
		w.deleteChunks()
	}()
}

func (w *chunkWriter) writeChunks(stream *streamBuffer) {
	var cursor streamCursor
	for {
		content := stream.readChunk(&cursor)
		if content == nil || w.run.handlerRun.IsResponseWithheld() {
			break
		}
		start := time.Now()
		if w.writeChunk(content) != nil {
			return
		}
		if len(content) < maxChunkBytes {
			time.Sleep(minChunkInterval - time.Since(start))
		}
	}
	if len(w.refs) > 0 && !stream.hasClosed() { // otherwise followers find the outcome in the record
		_ = w.writeChunk(nil)
	}
}

// writeChunk retries until the run is closed.
func (w *chunkWriter) writeChunk(content []byte) error {
	r, e := w.run, w.run.engine
	ref := record.NewChunkRef(r.lease.address.ID, r.lease.owner, len(w.refs))
	w.refs = append(w.refs, ref)
	data := e.Codec.EncryptChunk(&r.lease.address, ref, content)
	attempt := func() error { return r.createSegment(r.ctx.parent, ref, data) }
	if attempt() == nil {
		return nil
	}
	return e.background.retryWrite(&r.ctx, attempt)
}

// deleteChunks leaves the chunks to expire by their TTL if it fails.
func (w *chunkWriter) deleteChunks() {
	if len(w.refs) == 0 {
		return
	}
	e := w.run.engine
	select {
	case <-time.After(chunkRetention):
	case <-e.workload.shutdownStarted:
	}
	_ = e.Segments.Delete(e.workload.lifetimeCtx, w.refs)
}
