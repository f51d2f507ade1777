package engine

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/idempotency/idempotency/internal/outbound"
	"github.com/idempotency/idempotency/internal/runctx"
)

var errDetachTimeout = errors.New("idempotency: the handler outlived its request by Config.DetachTimeout")

// A runContext is a handler's context. If detached is set, it has the values of
// parent, and ends DetachTimeout after parent ends.
//
// Most handlers never call Done or Err, so the cancelable context is allocated lazily.
type runContext struct {
	run      *Run
	parent   context.Context
	detached bool

	cancelable  atomic.Pointer[cancelableContext]
	interrupted atomic.Bool // canceled while the handler was running

	mu          sync.Mutex
	cause       error
	detachTimer *time.Timer // set while the run counts in workload.detachedRuns
}

type cancelableContext struct {
	context.Context
	cancel context.CancelCauseFunc
	stop   func() bool // stops watching the parent or, after that has ended, the detach timer
}

func (c *runContext) Deadline() (time.Time, bool) {
	if c.detached {
		return time.Time{}, false
	}
	return c.parent.Deadline()
}

// Done never returns nil, or httputil.ReverseProxy would cancel on the client's disconnect.
func (c *runContext) Done() <-chan struct{} { return c.watchParent().Done() }

func (c *runContext) Err() error { return c.watchParent().Err() }

func (c *runContext) Value(key any) any {
	if key == (runctx.Key{}) {
		return c.run
	}
	if outbound.IsTransportLookup(key) && c.run.CanBeRetried() {
		return c.run.getOutboundTracker().ComposeTrace(c.parent)
	}
	if cancelable := c.cancelable.Load(); cancelable != nil {
		return cancelable.Value(key) // lets derived contexts attach without a goroutine
	}
	return c.parent.Value(key)
}

// watchParent returns the cancelable context, and creates it on the first call.
func (c *runContext) watchParent() *cancelableContext {
	if cancelable := c.cancelable.Load(); cancelable != nil {
		return cancelable
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if cancelable := c.cancelable.Load(); cancelable != nil {
		return cancelable
	}
	parent := c.parent
	if c.detached {
		parent = context.WithoutCancel(parent)
	}
	cancelable := new(cancelableContext)
	cancelable.Context, cancelable.cancel = context.WithCancelCause(parent)
	if c.cause != nil {
		cancelable.cancel(c.cause)
	} else if c.detached {
		cancelable.stop = context.AfterFunc(c.parent, c.startDetachTimer)
	}
	c.cancelable.Store(cancelable)
	return cancelable
}

func (c *runContext) startDetachTimer() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.cause != nil {
		return
	}
	e := c.run.engine
	e.workload.detachedRuns.Add(c.run.limitScope, 1)
	c.detachTimer = time.AfterFunc(e.Config.DetachTimeout, func() { c.interruptHandler(errDetachTimeout) })
	c.cancelable.Load().stop = c.detachTimer.Stop
}

func (c *runContext) restartDetachTimer() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.cause == nil && c.detachTimer != nil {
		c.detachTimer.Reset(c.run.engine.Config.DetachTimeout)
	}
}

// interruptHandler cancels the context while the handler is running.
func (c *runContext) interruptHandler(cause error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.cause == nil {
		c.interrupted.Store(true)
		c.cancelLocked(cause)
	}
}

// cancelAfterReturn cancels the context after the handler has returned.
func (c *runContext) cancelAfterReturn() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.cause == nil {
		c.cancelLocked(context.Canceled)
	}
	if c.detachTimer != nil {
		c.run.engine.workload.detachedRuns.Release(c.run.limitScope, 1)
	}
}

func (c *runContext) cancelLocked(cause error) {
	c.cause = cause
	if cancelable := c.cancelable.Load(); cancelable != nil {
		if cancelable.stop != nil {
			cancelable.stop()
		}
		cancelable.cancel(cause)
	}
}

// hasEnded reports whether ctx has ended or its deadline has passed. I/O can time
// out on that deadline just before ctx.Err reports it.
func hasEnded(ctx context.Context) bool {
	deadline, hasDeadline := ctx.Deadline()
	return ctx.Err() != nil || hasDeadline && time.Until(deadline) <= 0
}
