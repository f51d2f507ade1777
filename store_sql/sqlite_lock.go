package sqlstore

import (
	"context"
	"fmt"
	"math"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/idempotency/idempotency/store"
)

const (
	// batchLockTimeout limits how long a batch occupies a worker, and so delays reads,
	// while it waits for the write lock. The queue then retries its writes.
	batchLockTimeout = 50 * time.Millisecond

	// A process whose writers are queued leaves the write lock free for yieldDuration in
	// every yieldInterval, because other processes can only poll for it.
	yieldInterval = 50 * time.Millisecond
	yieldDuration = 2 * lockPollInterval

	exclusiveWeight = math.MaxInt64
)

// A writeLock queues a store's writers for SQLite's single write lock, which has no
// queue. After each handler's transaction, all waiting swaps precede the next one.
type writeLock struct {
	txGate *semaphore.Weighted // shared by swaps, and exclusive to a transaction
	writer *semaphore.Weighted // held by the transaction or statement that is writing

	lastTxEndTime time.Time // guarded by the only connection of sqliteDialect.txPool
	lastYieldTime time.Time // guarded by writer
}

func newWriteLock() *writeLock {
	return &writeLock{txGate: semaphore.NewWeighted(exclusiveWeight), writer: semaphore.NewWeighted(1)}
}

// acquireWriter acquires l.writer. isQueued is true if the caller directly follows another writer.
func (l *writeLock) acquireWriter(ctx context.Context, isQueued bool) error {
	if !l.writer.TryAcquire(1) {
		isQueued = true
		if err := l.writer.Acquire(ctx, 1); err != nil {
			return err
		}
	}
	if isQueued && time.Since(l.lastYieldTime) > yieldInterval {
		time.Sleep(yieldDuration)
		l.lastYieldTime = time.Now()
	}
	return nil
}

// acquireForTx waits until a transaction may write. The caller must hold the connection of
// sqliteDialect.txPool until it has called releaseForTx.
func (l *writeLock) acquireForTx(ctx context.Context) error {
	isQueued := time.Since(l.lastTxEndTime) < yieldDuration
	if err := l.txGate.Acquire(ctx, exclusiveWeight); err != nil {
		return err
	}
	err := l.acquireWriter(ctx, isQueued)
	if err != nil {
		l.txGate.Release(exclusiveWeight)
	}
	return err
}

func (l *writeLock) releaseForTx() {
	l.lastTxEndTime = time.Now()
	l.writer.Release(1)
	l.txGate.Release(exclusiveWeight)
}

func (d *sqliteDialect) runWrite(ctx context.Context, write func() error) error {
	if d.writeLock.writer.TryAcquire(1) { // an uncontended write needs no timer
		err := write()
		d.writeLock.writer.Release(1)
		if !isLockedError(err) {
			return err
		}
	}
	ctx, cancel := context.WithTimeout(ctx, batchLockTimeout)
	defer cancel()
	if d.writeLock.acquireWriter(ctx, false) != nil {
		return errLocked
	}
	defer d.writeLock.writer.Release(1)
	return retryWhileLocked(ctx, write)
}

// swapRecord waits for a handler's transaction outside the queue, so that reads and replays continue.
func (d *sqliteDialect) swapRecord(ctx context.Context, queue store.Store, w store.Write) (store.Record, bool, error) {
	if w.Purpose == store.Renew {
		stop := d.scheduleExtension(ctx, &w)
		defer stop()
	}
	gate := d.writeLock.txGate
	if !gate.TryAcquire(1) {
		existing, found, err := queue.Get(ctx, w.Key)
		if found && existing.Version != w.Old && existing.Version != w.New.Version {
			return existing, false, nil
		}
		if err == nil {
			err = gate.Acquire(ctx, 1)
		}
		if err != nil {
			return store.Record{}, false, newGateError(err, w.Purpose)
		}
	}
	defer gate.Release(1)
	return queue.Swap(ctx, w)
}

func newGateError(cause error, purpose store.Purpose) error {
	err := fmt.Errorf("a handler's transaction holds the write lock: %w", cause)
	if purpose == store.Renew {
		return err // the lease may have been extended
	}
	return markNotApplied(err)
}
