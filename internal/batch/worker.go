package batch

import (
	"bytes"
	"container/heap"
	"context"
	"runtime"
	"slices"
	"time"

	"github.com/idempotency/idempotency/store"
)

// Regardless of its ops' deadlines, a batch is canceled after stallTimeout plus
// stallTimeoutPerFullBatch for each maxBatchBytes, so that a dead connection
// releases its worker.
const (
	stallTimeout             = 10 * time.Second
	stallTimeoutPerFullBatch = 4 * time.Second
)

// runWorker executes batches until the queue is empty, or there are too many workers.
func (p *workerPool) runWorker() {
	var batch []*Op
	p.mu.Lock()
	for p.queue.Len() > 0 && p.activeWorkers <= p.workerLimit() {
		now := time.Now()
		batch = p.dequeueBatch(batch[:0], now)
		if len(batch) == 0 {
			continue
		}
		p.dispatchedBatchCount++
		p.startWorkers()
		p.executeQueuedBatch(batch, now)
		if len(batch) > 1 {
			// Yield to the callers that just received results: they often submit
			// another op immediately, which can then join the next batch.
			p.mu.Unlock()
			runtime.Gosched()
			p.mu.Lock()
		}
	}
	p.activeWorkers--
	p.startWorkers()
	p.mu.Unlock()
}

// dequeueBatch appends to batch the highest-priority ops that can be sent together,
// and rejects those that would miss their deadlines. p.mu must be held.
func (p *workerPool) dequeueBatch(batch []*Op, now time.Time) []*Op {
	if p.batchOpsByKey == nil {
		p.batchOpsByKey = map[store.Key]*Op{}
	}
	var deferredOps []*Op
	// The search ends after a batch's worth of ops. Those that wait for another op of their key
	// are not counted, or one key could fill every batch.
	batchBytes, skippedCount := 0, 0
	for p.queue.Len() > 0 && len(batch)+skippedCount < p.latencyEstimator.batchSizeLimit() {
		op := heap.Pop(&p.queue).(*Op)
		op.heapIndex = indexNotSent
		sameKeyOp := p.batchOpsByKey[op.Key]
		switch {
		case p.latencyEstimator.predictsTimeout(op, now):
			p.adjustPendingCounts(op, -1)
			op.Reject(errOverloaded)
			op.deliverResult()
		case sameKeyOp != nil && sameKeyOp.tryCoalesce(op):
			p.adjustPendingCounts(op, -1)
		case sameKeyOp != nil:
			deferredOps = append(deferredOps, op)
		case len(batch) > 0 && (op.Unbatched || batch[0].Unbatched || batchBytes+op.transferBytes > maxBatchBytes):
			deferredOps = append(deferredOps, op)
			skippedCount++
		default:
			op.heapIndex = indexInBatch
			p.batchOpsByKey[op.Key] = op
			batch = append(batch, op)
			batchBytes += op.transferBytes
		}
	}
	for _, op := range deferredOps {
		heap.Push(&p.queue, op)
	}
	for _, op := range batch {
		delete(p.batchOpsByKey, op.Key)
	}
	return batch
}

// executeQueuedBatch calls executeBatch with a context that ends at the batch's
// deadline, or later if the timeout extension is active. p.mu must be held.
func (p *workerPool) executeQueuedBatch(batch []*Op, now time.Time) {
	batchDeadline := computeBatchDeadline(batch, now)
	timeout := max(batchDeadline.Sub(now), p.timeoutExtension.getMinTimeout(now))
	ctx, cancel := context.WithDeadline(p.lifetimeContext, now.Add(timeout))
	defer cancel()
	p.executeBatch(ctx, batch, now, batchDeadline)
}

// computeBatchDeadline returns the latest deadline among the ops in batch and their
// duplicates, limited by the stall timeout.
func computeBatchDeadline(batch []*Op, now time.Time) time.Time {
	var longestTimeout time.Duration
	for _, op := range batch {
		longestTimeout = max(longestTimeout, op.deadline.Sub(now))
		for _, duplicate := range op.duplicates {
			longestTimeout = max(longestTimeout, duplicate.deadline.Sub(now))
		}
	}
	transferTimeout := time.Duration(countFullBatches(batch[0].transferBytes) * float64(stallTimeoutPerFullBatch))
	return now.Add(min(longestTimeout, stallTimeout+transferTimeout))
}

// executeBatch calls exec, records its latency, and delivers the results. p.mu must
// be held, and is released during exec and during delivery.
func (p *workerPool) executeBatch(ctx context.Context, batch []*Op, startTime, batchDeadline time.Time) {
	p.mu.Unlock()
	// Sorting gives every batch the same lock order on the server, which prevents deadlocks.
	slices.SortFunc(batch, func(a, b *Op) int { return bytes.Compare(a.Key[:], b.Key[:]) })
	p.exec(ctx, batch)
	sample := latencySample{opCount: len(batch), startTime: startTime, endTime: time.Now()}
	execDeadline, _ := ctx.Deadline()
	sample.timedOut = !sample.endTime.Before(execDeadline)

	p.mu.Lock()
	for _, op := range batch {
		sample.transferBytes += op.transferBytes
		sample.hasResult = sample.hasResult || op.Err == nil
		sample.hasWritten = sample.hasWritten || op.OK && !op.IsRead()
		sample.longestTimeout = max(sample.longestTimeout, op.timeout)
		p.adjustPendingCounts(op, -1)
	}
	p.latencyEstimator.recordSample(&sample)
	if !sample.endTime.Before(batchDeadline) {
		p.timeoutExtension.recordLateBatch(sample.endTime, sample.endTime.Sub(startTime))
	}
	p.mu.Unlock()

	for _, op := range batch {
		op.deliverResult()
	}
	p.mu.Lock()
}
