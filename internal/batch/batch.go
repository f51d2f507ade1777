// Package batch implements a store on top of a function that executes many
// operations in one round trip.
//
// An operation is sent immediately if a connection is free, and otherwise with all that
// are queued. Fewer connections are used while a processor is the bottleneck. An
// operation that cannot meet its deadline is rejected before it is sent, so that there
// is nothing to roll back.
//
// Lease renewals and large records have separate worker pools, so that a renewal waits
// at most for a connection, and no small op is queued behind a large record.
package batch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/idempotency/idempotency/store"
)

const (
	// MaxSmallRecordBytes is the largest record data that is batched with claims.
	MaxSmallRecordBytes = 64 << 10

	// MaxConnections is the number of connections that a Queue needs with the default
	// MaxConcurrency: those, and two for renewals. While large records use up to four of
	// them, an ExecFunc may have to wait for one until a short round trip has ended.
	MaxConnections = defaultMaxConcurrency + 2

	defaultMaxConcurrency = 8
)

// ErrClosed is returned by calls on a store that has been closed.
var ErrClosed = errors.New("store is closed")

// A Queue is a [store.Store] on one server.
type Queue struct {
	smallOps  workerPool // data up to MaxSmallRecordBytes, except renewals
	renewals  workerPool
	mediumOps workerPool // reads and writes of up to maxBatchBytes
	uploads   workerPool // writes over maxBatchBytes
	downloads workerPool // reads over maxBatchBytes

	sharedDownloads singleflight.Group
	freeOps         sync.Pool // of *Op
}

// Options describe an [ExecFunc].
type Options struct {
	// HonorsDeadline promises that it returns by its context's deadline, so that a caller can
	// run it on its own goroutine.
	HonorsDeadline bool
	// MaxConcurrency limits the concurrent calls for small ops. The default is 8.
	MaxConcurrency int
}

// New returns a Queue that accepts operations until lifetimeContext is canceled. It
// runs goroutines only while operations are pending.
func New(lifetimeContext context.Context, exec ExecFunc, options Options) *Queue {
	return &Queue{
		smallOps: workerPool{
			lifetimeContext: lifetimeContext, exec: exec, maxWorkers: cmp.Or(options.MaxConcurrency, defaultMaxConcurrency), canExecuteInline: options.HonorsDeadline,
			queue: opHeap{prioritizeRequired: true},
		},
		renewals:  workerPool{lifetimeContext: lifetimeContext, exec: exec, maxWorkers: 2, canExecuteInline: options.HonorsDeadline},
		mediumOps: workerPool{lifetimeContext: lifetimeContext, exec: exec, maxWorkers: 2},
		// One large transfer uses all the bandwidth. Concurrent transfers would share
		// it, and all miss their deadlines. Finishing a late one would cost more than reconnecting.
		uploads:   workerPool{lifetimeContext: lifetimeContext, exec: exec, maxWorkers: 1, timeoutExtension: timeoutExtension{isDisabled: true}},
		downloads: workerPool{lifetimeContext: lifetimeContext, exec: exec, maxWorkers: 1, timeoutExtension: timeoutExtension{isDisabled: true}},
	}
}

// Swap implements [store.Store].
func (q *Queue) Swap(ctx context.Context, w store.Write) (store.Record, bool, error) {
	return q.swapRecord(ctx, w, false)
}

// SwapUnflushed is like Swap, but sets [Op.Unflushed].
func (q *Queue) SwapUnflushed(ctx context.Context, w store.Write) (store.Record, bool, error) {
	return q.swapRecord(ctx, w, true)
}

func (q *Queue) swapRecord(ctx context.Context, w store.Write, unflushed bool) (store.Record, bool, error) {
	// The server already has the data of the version that a renewal extends, so the
	// first attempt omits the data.
	isTouch := w.Purpose == store.Renew && w.Old == w.New.Version
	notApplied := true
	for ; ; isTouch = false {
		result := q.executeWithRetries(ctx, q.newWriteOp(&w, isTouch, unflushed))
		notApplied = notApplied && result.NotApplied
		if !w.VersionOnly && !q.loadOmittedData(ctx, w.Key, &result) {
			continue
		}
		switch {
		case result.Err != nil && notApplied:
			return store.Record{}, false, fmt.Errorf("%w (%w)", result.Err, store.ErrNotApplied)
		case result.Err != nil || result.OK:
			return store.Record{}, result.Err == nil, result.Err
		case !isTouch || result.Existing.Version != store.Version{}:
			return result.Existing, false, nil
		}
		// The touch found no record, so the next attempt includes the data.
	}
}

// Get implements [store.Store].
func (q *Queue) Get(ctx context.Context, key store.Key) (store.Record, bool, error) {
	for {
		result := q.executeWithRetries(ctx, q.newReadOp(key, MaxSmallRecordBytes))
		if q.loadOmittedData(ctx, key, &result) {
			return result.Existing, result.OK, result.Err
		}
	}
}

func (q *Queue) newOp() *Op {
	if op, ok := q.freeOps.Get().(*Op); ok {
		return op
	}
	return &Op{done: make(chan struct{}, 1)}
}

func (q *Queue) newReadOp(key store.Key, maxDataBytes int) *Op {
	op := q.newOp()
	op.Key = key
	op.MaxDataBytes = maxDataBytes
	return op
}

// newWriteOp copies w.New.Data, because a batch can still be using the op after
// Swap has returned.
func (q *Queue) newWriteOp(w *store.Write, isTouch, unflushed bool) *Op {
	op := q.newOp()
	op.Write = *w
	op.Unflushed = unflushed
	op.New.Data = nil
	op.Value = append(op.Value, w.New.Version[:]...)
	if !isTouch {
		op.Value = append(op.Value, w.New.Data...)
		op.New.Data = op.Value[len(w.New.Version):]
	}
	op.transferBytes = len(op.New.Data)
	if !w.VersionOnly {
		op.MaxDataBytes = MaxSmallRecordBytes
	}
	return op
}

// recycleOp makes op and its Value buffer available to newOp, unless the buffer is
// too large to retain.
func (q *Queue) recycleOp(op *Op) {
	if cap(op.Value) <= 2*maxBatchBytes {
		*op = Op{Value: op.Value[:0], done: op.done}
		q.freeOps.Put(op)
	}
}

func (q *Queue) selectPool(op *Op) *workerPool {
	switch {
	case op.transferBytes > maxBatchBytes && op.IsRead():
		return &q.downloads
	case op.transferBytes > maxBatchBytes:
		return &q.uploads
	case op.transferBytes > MaxSmallRecordBytes || op.IsDownload():
		return &q.mediumOps
	case op.Purpose == store.Renew:
		return &q.renewals
	}
	return &q.smallOps
}

// executeWithRetries executes op until its error is not ErrRetry. The result's
// NotApplied covers every attempt. The caller must not use op afterwards.
func (q *Queue) executeWithRetries(ctx context.Context, op *Op) Result {
	pool := q.selectPool(op)
	notApplied := true
	for ; ; op.RetryCount++ {
		result, canceled := pool.executeOnce(ctx, op)
		notApplied = notApplied && (result.NotApplied || result.Err == nil && !result.OK)
		if result.Err != ErrRetry { //nolint:errorlint // ErrRetry is never wrapped
			if !canceled {
				q.recycleOp(op)
			}
			result.NotApplied = notApplied
			return result
		}
		op.Result = Result{}
		if op.RetryCount >= 2 { // exponential backoff from 1 ms to 64 ms
			select {
			case <-time.After(time.Millisecond << min(op.RetryCount-2, 6)):
			case <-ctx.Done():
			}
		}
	}
}
