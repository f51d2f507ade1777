package engine

import (
	"bytes"
	"sync"

	"github.com/idempotency/idempotency/internal/record"
)

// maxChunkBytes keeps a chunk's record among those that a store batches as small.
const maxChunkBytes = 60 << 10

// A streamBuffer refers to the part of a response that a run has streamed, so that a
// [chunkWriter] can start at any time. During a migration, each location can have one.
type streamBuffer struct {
	mu         sync.Mutex
	changed    sync.Cond
	head, body []byte // head is nil until the response begins; both belong to the entry point
	bodyOffset int    // the length of the prefix that closeStream has dropped from body
	hasWriter  bool
	isBroken   bool // the response will not be stored
	isClosed   bool
}

// A streamCursor is the part of a streamBuffer that one chunkWriter has read.
type streamCursor struct {
	hasHead    bool
	bodyOffset int
}

// closedStream is the buffer of every run that was closed before it needed one.
var closedStream = &streamBuffer{isClosed: true}

func (r *Run) getStream() *streamBuffer {
	if r.stream.Load() == nil {
		stream := new(streamBuffer)
		stream.changed.L = &stream.mu
		r.stream.CompareAndSwap(nil, stream)
	}
	return r.stream.Load()
}

// UpdateStream makes a response that has begun available to duplicates that attach. body
// extends that of the previous call. Neither argument may change until [Run.Close].
func (r *Run) UpdateStream(head, body []byte) {
	r.getStream().updateState(func(b *streamBuffer) { b.head, b.body = head, body })
}

// BreakStream ends the response of attached duplicates, because it cannot be stored.
func (r *Run) BreakStream() {
	r.getStream().updateState(func(b *streamBuffer) { b.isBroken = true })
}

// closeStream drops the references to the entry point's memory. For a chunkWriter, it copies the
// last chunk, which can hold the error event of a stream whose response is not stored.
func (r *Run) closeStream() {
	if r.stream.CompareAndSwap(nil, closedStream) {
		return
	}
	r.stream.Load().updateState(func(b *streamBuffer) {
		b.bodyOffset = len(b.body)
		if b.hasWriter {
			b.bodyOffset = max(len(b.body)-maxChunkBytes, 0)
		}
		b.head, b.body, b.isClosed = nil, append([]byte(nil), b.body[b.bodyOffset:]...), true
	})
}

func (b *streamBuffer) updateState(update func(*streamBuffer)) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if !b.isClosed {
		update(b)
		b.changed.Broadcast()
	}
}

// readChunk waits for the content after cursor, returns a copy of one chunk, and advances
// cursor. It returns nil if there will be none.
func (b *streamBuffer) readChunk(cursor *streamCursor) []byte {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.hasWriter = true
	for !b.isBroken && cursor.bodyOffset >= b.bodyOffset {
		unread := b.body[cursor.bodyOffset-b.bodyOffset:]
		part := unread[:min(len(unread), maxChunkBytes)]
		switch {
		case !cursor.hasHead && b.head != nil:
			*cursor = streamCursor{hasHead: true, bodyOffset: len(part)}
			return record.PrependHead(b.head, part)
		case cursor.hasHead && len(part) > 0:
			cursor.bodyOffset += len(part)
			return bytes.Clone(part)
		case b.isClosed:
			return nil
		}
		b.changed.Wait()
	}
	return nil
}

func (b *streamBuffer) hasBegun() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.head != nil && !b.isBroken
}

func (b *streamBuffer) hasClosed() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.isClosed
}
