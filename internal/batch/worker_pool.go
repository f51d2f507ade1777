package batch

import (
	"container/heap"
	"context"
	"errors"
	"math"
	"sync"
	"time"

	"github.com/idempotency/idempotency/store"
)

const (
	// busyBatches lets the client process one batch while the server processes another.
	busyBatches = 2

	// overloadWorkers is the worker limit during a burst, and after a timeout. It bounds what is
	// sent before the server's capacity is known, and the connections that timeouts close.
	overloadWorkers = 4

	// stallCheckDelay is how long ops can be queued with no batch dispatched before
	// the pool raises its workerLimit.
	stallCheckDelay = 100 * time.Millisecond

	// defaultOpTimeout is the timeout assumed for a context without a deadline.
	defaultOpTimeout = 24 * time.Hour
)

var errOverloaded = errors.New("the store is overloaded or too slow to respond before the deadline")

// A workerPool is a priority queue of ops and the workers that execute them in
// batches. This file has the callers' side, and worker.go has the workers' side.
type workerPool struct {
	lifetimeContext  context.Context
	exec             ExecFunc
	maxWorkers       int
	canExecuteInline bool // a caller that need not queue calls exec itself

	mu                 sync.Mutex
	queue              opHeap
	latencyEstimator   latencyEstimator
	timeoutExtension   timeoutExtension
	activeWorkers      int
	lastSequenceNumber uint64
	pendingOpCount     int // ops that are queued or in flight
	// pendingBytes counts only optional ops. A large required write has a long
	// deadline, so it does not delay them.
	pendingBytes         int
	dispatchedBatchCount int
	stallCheckScheduled  bool
	batchOpsByKey        map[store.Key]*Op // used only by dequeueBatch
}

// executeOnce makes one attempt at op. If canceled is true, ctx ended first and a
// worker may still be using op.
func (p *workerPool) executeOnce(ctx context.Context, op *Op) (result Result, canceled bool) {
	err := ctx.Err()
	if err == nil && p.lifetimeContext.Err() != nil {
		err = ErrClosed
	}
	if err == nil {
		err = p.submitOp(ctx, op)
	}
	if err != nil {
		return Result{Err: err, NotApplied: true}, false
	}

	if len(op.done) > 0 { // an available result takes precedence over an expired ctx
		<-op.done
		return op.Result, false
	}
	select {
	case <-op.done:
		return op.Result, false
	case <-ctx.Done():
		return Result{Err: ctx.Err(), NotApplied: p.cancelOp(op)}, true
	}
}

// submitOp executes op inline or queues it, unless it returns errOverloaded. op.done
// receives a value when op.Result is set.
func (p *workerPool) submitOp(ctx context.Context, op *Op) error {
	now := time.Now()
	deadline, hasDeadline := ctx.Deadline()
	if op.RetryCount == 0 {
		op.deadline = deadline
		if !hasDeadline {
			op.deadline = now.Add(defaultOpTimeout)
		}
		op.timeout = op.deadline.Sub(now)
	}

	// Unlock is not deferred: if a driver's hook panics in executeBatch, mu is
	// already unlocked.
	p.mu.Lock()
	if !p.canAdmit(op) {
		p.mu.Unlock()
		return errOverloaded
	}
	p.adjustPendingCounts(op, +1)
	hasOwnConnection := p.queue.Len() == 0 && max(p.pendingOpCount, p.activeWorkers+1) <= p.workerLimit()
	if hasOwnConnection && p.canExecuteInline && hasDeadline && !p.timeoutExtension.isActive() {
		// Waking another goroutine would take as long as the round trip itself.
		p.activeWorkers++
		p.executeBatch(ctx, []*Op{op}, now, deadline)
		p.activeWorkers--
	} else {
		p.lastSequenceNumber++
		op.sequenceNumber = p.lastSequenceNumber
		heap.Push(&p.queue, op)
	}
	p.startWorkers()
	p.mu.Unlock()
	return nil
}

// canAdmit reports whether op is required, has an idle worker available, or is
// expected to complete within half of its timeout. p.mu must be held.
func (p *workerPool) canAdmit(op *Op) bool {
	return !op.IsOptional() || p.activeWorkers < p.workerLimit() ||
		p.latencyEstimator.estimateDrainTime(p.pendingOpCount+1, p.pendingBytes+op.transferBytes, min(p.workerLimit(), overloadWorkers)) <= op.timeout/2
}

// adjustPendingCounts adds op to the pending counts if delta is +1, and subtracts it
// if delta is -1. p.mu must be held.
func (p *workerPool) adjustPendingCounts(op *Op, delta int) {
	p.pendingOpCount += delta
	if op.IsOptional() {
		p.pendingBytes += delta * op.transferBytes
	}
}

// cancelOp removes op from the queue if it is still there, and reports whether op
// will never be sent.
func (p *workerPool) cancelOp(op *Op) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if op.heapIndex >= 0 {
		heap.Remove(&p.queue, op.heapIndex)
		p.adjustPendingCounts(op, -1)
	}
	return op.heapIndex != indexInBatch
}

// workerLimit allows busyBatches batches to be using or waiting for a processor, and any
// number to be in transit. So an op is sent at once if its time is due to distance, and
// is batched if that saves the processor's time.
func (p *workerPool) workerLimit() int {
	limit := p.maxWorkers
	if p.pendingOpCount > 2*p.latencyEstimator.batchSizeLimit() || p.timeoutExtension.isActive() {
		limit = min(limit, overloadWorkers)
	}
	return int(min(math.Round(busyBatches/p.latencyEstimator.busyFraction), float64(limit)))
}

// startWorkers starts a worker if ops are queued or, at workerLimit, schedules
// raiseLimitIfStalled. Each worker calls it again when it dispatches a batch. p.mu
// must be held.
func (p *workerPool) startWorkers() {
	switch {
	case p.queue.Len() == 0:
	case p.activeWorkers < p.workerLimit():
		p.activeWorkers++
		go p.runWorker()
	case !p.stallCheckScheduled && p.activeWorkers < p.maxWorkers:
		p.stallCheckScheduled = true
		batchCount := p.dispatchedBatchCount
		time.AfterFunc(stallCheckDelay, func() { p.raiseLimitIfStalled(batchCount) })
	}
}

// raiseLimitIfStalled allows more workers if dispatchedBatchCount still equals
// previousBatchCount, because the active ones may be waiting on dead connections.
func (p *workerPool) raiseLimitIfStalled(previousBatchCount int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.stallCheckScheduled = false
	if p.dispatchedBatchCount == previousBatchCount && p.queue.Len() > 0 {
		p.latencyEstimator.busyFraction = min(p.latencyEstimator.busyFraction, busyBatches/float64(p.activeWorkers+1))
	}
	p.startWorkers()
}
