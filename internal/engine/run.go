package engine

import (
	"cmp"
	"context"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/idempotency/idempotency/internal/limit"
	"github.com/idempotency/idempotency/internal/outbound"
	"github.com/idempotency/idempotency/internal/record"
	"github.com/idempotency/idempotency/internal/runctx"
	"github.com/idempotency/idempotency/store"
)

// A Run is one execution of a handler.
type Run struct {
	// Descriptor is Request.Descriptor, by which a nested middleware recognizes the request.
	Descriptor RequestDescriptor
	// Publication is set for an adoptable request.
	Publication *Publication

	engine     *Engine
	limitScope limit.Scope
	// enclosing is the run or step around this run. It is looked up once, because a
	// framework can reuse its context.
	enclosing  position
	origin     runOrigin
	ctx        runContext
	lease      lease // unused in a keyless run
	effect     effectTracker
	steps      stepTable
	log        stepLog
	guard      branchGuard
	stepWriter atomic.Pointer[stepWriter] // allocated on first use
	tx         transaction
	usedTx     atomic.Bool // the handler or a step has begun a transaction

	outboundRequests atomic.Pointer[outbound.Tracker] // those outside steps; allocated on first use

	mirror     *Run                         // holds the record in the previous location, during a migration
	handlerRun *Run                         // this run or, if it only holds a record for another run, that one
	stream     atomic.Pointer[streamBuffer] // allocated on first use
	signals    signalPoller

	registryIndex int          // guarded by runRegistry.mu
	refCount      atomic.Int32 // the handler, and a background write
}

// A RunID includes the owner, because the key's next run may serve a different request.
type RunID struct {
	Key   store.Key
	Owner record.Owner
}

// A position is a run, and the step of it that a context belongs to. Either may be nil.
type position struct {
	run  *Run
	step *step
}

func findPosition(ctx context.Context) position {
	switch value := runctx.Find(ctx).(type) {
	case *Run:
		return position{run: value}
	case *step:
		return position{value.run, value}
	}
	return position{}
}

// RunFromContext returns the innermost run that ctx belongs to, or nil.
func RunFromContext(ctx context.Context) *Run { return findPosition(ctx).run }

// eagerWatchThreshold is the number of active runs above which a new run watches its
// parent context immediately, not from the next tick. A burst of disconnects is then
// counted in time to enforce MaxDetached.
const eagerWatchThreshold = 128

// startRun starts the run of a written claim, or of a keyless request if that is nil.
func startRun(ctx context.Context, e *Engine, request *Request, written *claim) *Run {
	r := &Run{engine: e, limitScope: request.limitScope, Descriptor: request.Descriptor, enclosing: findPosition(ctx)}
	r.ctx.run = r
	r.ctx.parent = ctx
	r.ctx.detached = request.Detached && (written != nil || request.Adoptable)
	r.handlerRun = cmp.Or(request.handlerRun, r)
	if written != nil {
		r.signals.nextPoll = written.sentAt.Add(signalPollInterval / 2)
		r.origin = written.origin
		r.lease.initFromClaim(r, request.address, written)
		r.log.restoreSteps(&written.newRecord.Progress, written.steps)
		r.steps.restoreNames(written.steps)
		r.guard.restoreSteps(written.steps)
		if len(written.newRecord.Segments) > 0 {
			r.getStepWriter().scheduleExtension()
		}
	}
	r.refCount.Store(1)
	e.workload.beginTask()
	if e.runs.addRun(r) > min(eagerWatchThreshold, e.Config.MaxDetached/8) {
		r.ctx.watchParent()
	}
	return r
}

func (r *Run) getStepWriter() *stepWriter {
	if r.stepWriter.Load() == nil {
		r.stepWriter.CompareAndSwap(nil, newStepWriter(r))
	}
	return r.stepWriter.Load()
}

func (r *Run) getOutboundTracker() *outbound.Tracker {
	if r.outboundRequests.Load() == nil {
		tracker := new(outbound.Tracker)
		if r.IsKeyed() {
			tracker.DownstreamKey = r.lease.record.DownstreamKey(r.lease.address.ID).String()
		}
		r.outboundRequests.CompareAndSwap(nil, tracker)
	}
	return r.outboundRequests.Load()
}

// Context returns the handler's context.
func (r *Run) Context() context.Context { return &r.ctx }

// IsKeyed reports whether r has a record. r may be nil.
func (r *Run) IsKeyed() bool { return r != nil && r.lease.run != nil }

// CanBeRetried reports whether a retry may receive the response of r. r may be nil.
func (r *Run) CanBeRetried() bool { return r.IsKeyed() || r != nil && r.Publication != nil }

// Scope returns the scope of a keyed run.
func (r *Run) Scope() string { return r.lease.address.Scope }

// TookOver reports whether an earlier run of the request was abandoned. r may be nil.
func (r *Run) TookOver() bool { return r != nil && r.lease.record.TookOver }

// IsInterrupted reports whether the context ended while the handler was running. A
// failure after that may be caused by it, and so does not imply that there was no effect.
func (r *Run) IsInterrupted() bool {
	return r.ctx.interrupted.Load() || !r.ctx.detached && hasEnded(r.ctx.parent)
}

// Close cancels the run's context. It must be called after the handler has returned.
func (r *Run) Close() {
	r.steps.markFinalized(false)
	r.ctx.cancelAfterReturn()
	r.closeStream()
	if r.mirror != nil {
		r.mirror.Close()
	}
	r.releaseReference()
}

func (r *Run) releaseReference() {
	if r.refCount.Add(-1) == 0 {
		r.engine.runs.removeRun(r)
		r.engine.workload.endTask()
	}
}

// handleTick is called several times per lease, and must not block.
func (r *Run) handleTick(now time.Time) {
	r.ctx.watchParent() // DetachTimeout applies even if the handler never calls Done
	if writer := r.stepWriter.Load(); writer != nil {
		writer.extendSegmentsIfDue(now)
	}
	if !r.IsKeyed() {
		return
	}
	r.pollSignalsIfDue(now)
	if r.lease.tryBeginRenewal(now) {
		go func() {
			if r.lease.renewLease() == stateLost {
				r.handleLostLease()
			}
		}()
	}
}

// endLease is called when the run's final write has left the record in state.
func (r *Run) endLease(state record.State) {
	r.lease.stopRenewals()
	if writer := r.stepWriter.Load(); writer != nil && (state.IsFinished() || state == record.Released) {
		writer.deleteSegments()
	}
	if (state == record.Abandoned || state == record.Paused) && r.handlerRun == r {
		r.engine.Watcher.WatchStoppedRun(RunID{r.lease.address.ID, r.lease.owner})
	}
}

// handleLostLease interrupts a run whose record has another owner.
func (r *Run) handleLostLease() {
	if r.lease.stopRenewals() {
		r.handlerRun.ctx.interruptHandler(errLeaseLost)
		r.engine.Reporter.reportIncident(LeaseLost, r.lease.logAttributes(), nil)
	}
}

func (r *Run) writeLog(level slog.Level, message string, err error) {
	r.engine.Reporter.writeLog(level, message, r.lease.logAttributes(), err)
}

// DownstreamKey returns the downstream key of the step or run that ctx belongs to.
// It returns false if there is no keyed run.
func DownstreamKey(ctx context.Context) (key record.DownstreamKey, keyed bool) {
	current := findPosition(ctx)
	if !current.run.IsKeyed() {
		return key, false
	}
	lease := &current.run.lease
	key = lease.record.DownstreamKey(lease.address.ID)
	if current.step != nil {
		key = key.ForStep(current.step.name)
	}
	return key, true
}
