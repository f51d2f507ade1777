package engine

import (
	"sync"

	"github.com/idempotency/idempotency/internal/limit"
	"github.com/idempotency/idempotency/internal/record"
	"github.com/idempotency/idempotency/store"
)

// A replay holds its memory until the client has read it. Replays over
// largeReplayBytes share maxReplayMemoryBytes, and smaller ones are never rejected.
const (
	maxReplayMemoryBytes = 256 << 20
	largeReplayBytes     = 256 << 10
)

// A replayCache holds one decrypted copy of each large response that is being replayed.
type replayCache struct {
	memory *limit.Limit

	mu        sync.Mutex
	responses map[responseID]*sharedResponse
}

type responseID struct {
	key     store.Key
	version record.Version
}

type sharedResponse struct {
	id       responseID
	scope    limit.Scope
	refCount int // guarded by replayCache.mu

	loadOnce      sync.Once
	content       []byte
	reservedBytes int64
	err           error
}

// acquireResponse returns the response of done, and calls decrypt unless another replay holds it.
// The caller must pass it to releaseResponse.
func (c *replayCache) acquireResponse(request *Request, done *record.Record, decrypt func() (record.Plaintext, error)) (*sharedResponse, error) {
	id := responseID{request.address.ID, done.Version}
	c.mu.Lock()
	shared := c.responses[id]
	if shared == nil {
		shared = &sharedResponse{id: id, scope: request.limitScope}
		c.responses[id] = shared
	}
	shared.refCount++
	c.mu.Unlock()

	shared.loadOnce.Do(func() { shared.content, shared.err = c.decryptResponse(shared, done.Response.Size(), decrypt) })
	if shared.err != nil {
		c.releaseResponse(shared)
		return nil, shared.err
	}
	return shared, nil
}

// decryptResponse reserves memory before it decrypts, and again before it decompresses.
func (c *replayCache) decryptResponse(shared *sharedResponse, storedBytes int, decrypt func() (record.Plaintext, error)) ([]byte, error) {
	reserve := func(size int) error {
		c.memory.Release(shared.scope, shared.reservedBytes)
		shared.reservedBytes = 0
		amount := min(int64(size), maxReplayMemoryBytes) // a larger response is replayed alone
		err := c.memory.TryAcquire(shared.scope, amount)
		if err == nil {
			shared.reservedBytes = amount
		}
		return err
	}
	if err := reserve(storedBytes); err != nil {
		return nil, err
	}
	plaintext, err := decrypt()
	if err == nil && plaintext.Len() > storedBytes {
		err = reserve(plaintext.Len())
	}
	if err != nil {
		return nil, err
	}
	return plaintext.Decompress()
}

func (c *replayCache) releaseResponse(shared *sharedResponse) {
	c.mu.Lock()
	defer c.mu.Unlock()
	shared.refCount--
	if shared.refCount == 0 {
		delete(c.responses, shared.id)
		c.memory.Release(shared.scope, shared.reservedBytes)
	}
}
