package engine

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/idempotency/idempotency/internal/record"
)

const maxPollInterval = 250 * time.Millisecond

// A waiter blocks duplicates until the run that owns their key ends, or its response begins.
// All duplicates of one run share a poller.
type waiter struct {
	engine *Engine

	mu      sync.Mutex
	pollers map[RunID]*poller
}

type poller struct {
	id       RunID
	refCount int                      // the polling goroutine and each waiter; guarded by waiter.mu
	follower atomic.Pointer[follower] // set once a waiter can attach
	pollNow  chan struct{}
	stopped  chan struct{}
}

// waitForChange blocks until the run of owner ends, ctx ends or shutdown starts. If attacher
// is not nil and accepts the run's response before that, it returns the stream.
func (w *waiter) waitForChange(ctx context.Context, request *Request, owner record.Owner, attacher Attacher) *Stream {
	p := w.joinPoller(ctx, RunID{request.address.ID, owner})
	var attachment Attachment
	if attacher != nil {
		attachment = attacher.NewAttachment()
		p.follower.CompareAndSwap(nil, newFollower(w.engine, request, owner))
	}
	for {
		var state streamState
		if attachment != nil {
			state = p.follower.Load().loadState()
			if state.head != nil && !state.hasEnded && attachment.CanAttach(state.head, state.body) {
				return &Stream{w.engine, request, p, p.follower.Load()}
			}
		}
		select {
		case <-state.changed:
			continue
		case <-p.stopped:
		case <-ctx.Done():
		case <-w.engine.workload.shutdownStarted:
		}
		w.leavePoller(p)
		return nil
	}
}

func (w *waiter) joinPoller(ctx context.Context, id RunID) *poller {
	w.mu.Lock()
	defer w.mu.Unlock()
	p := w.pollers[id]
	if p == nil {
		p = &poller{id: id, refCount: 1, pollNow: make(chan struct{}, 1), stopped: make(chan struct{})}
		w.pollers[id] = p
		go w.pollRecord(ctx, p)
	}
	p.refCount++
	return p
}

func (w *waiter) leavePoller(p *poller) {
	w.mu.Lock()
	defer w.mu.Unlock()
	p.refCount--
	if p.refCount == 1 {
		p.requestPoll() // so that it stops
	}
	if f := p.follower.Load(); f != nil && p.refCount == 0 {
		f.releaseMemory()
	}
}

// pollRecord reads the record until its run ends, or no request waits for it.
func (w *waiter) pollRecord(ctx context.Context, p *poller) {
	defer w.leavePoller(p)
	defer close(p.stopped)
	delays := newBackOff(maxPollInterval)
	for {
		delay := delays.NextBackOff()
		if f := p.follower.Load(); f != nil && f.isStreaming() {
			delay = chunkPollInterval
		}
		select {
		case <-time.After(delay):
		case <-p.pollNow:
		}
		if w.tryRemovePoller(p, false) {
			return
		}
		if f := p.follower.Load(); f != nil && f.pollStream(ctx) {
			continue // the owner is alive
		}
		var current record.Record
		err := w.engine.Store.newCall(ctx).Read(p.id.Key, &current)
		if err != nil || current.State.IsOpen() && current.Version.Owner() == p.id.Owner {
			continue
		}
		w.tryRemovePoller(p, true)
		if f := p.follower.Load(); f != nil {
			f.endStream(ctx, &current)
		}
		return
	}
}

// tryRemovePoller removes p if its run has ended or it has no waiters.
func (w *waiter) tryRemovePoller(p *poller, runEnded bool) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	if !runEnded && p.refCount > 1 {
		return false
	}
	delete(w.pollers, p.id)
	return true
}

// notifyRunEnded wakes the waiters for a run before their next poll.
func (w *waiter) notifyRunEnded(id RunID) {
	if w.engine.workload.waiters.Total() == 0 {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if p := w.pollers[id]; p != nil {
		p.requestPoll()
	}
}

func (p *poller) requestPoll() {
	select {
	case p.pollNow <- struct{}{}:
	default:
	}
}
