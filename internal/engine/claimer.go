package engine

import (
	"context"
	"errors"
	"fmt"

	"github.com/idempotency/idempotency/internal/record"
	"github.com/idempotency/idempotency/store"
)

// maxClaimAttempts bounds how often one request loses the race for a claimable key.
const maxClaimAttempts = 8

const otherServiceFormat = "a record was written by a service with another Config.ServiceName than %q: " +
	"give each service its own store prefix or table or, if they are one service, set the same ServiceName in both"

// A claimer obtains the [Decision] for one keyed request.
type claimer struct {
	engine      *Engine
	request     *Request
	steps       []record.Step // of the latest record that evaluateRecord found resumable
	mirrorClaim *claim        // already written in the request's previous location
}

func (c *claimer) claimKey(ctx context.Context) Decision {
	if c.request.previous != nil {
		return c.claimBothLocations(ctx)
	}
	var written claim
	if decision, claimed := c.acquireKey(ctx, &written); !claimed {
		return decision
	}
	return c.startClaimedRun(ctx, &written)
}

// acquireKey tries to write the request's record as candidate. A first request and a replay
// each need one swap, because a failed swap returns the conflicting record.
func (c *claimer) acquireKey(ctx context.Context, candidate *claim) (_ Decision, claimed bool) {
	e, id := c.engine, c.request.address.ID
	call := e.Store.newCall(ctx)
	var existing record.Record

	// Beyond a limit, reading first lets retries be served while new keys are
	// rejected. On a local store, a read is cheaper than a claim that fails.
	overloadErr := e.workload.checkCapacity(c.request.limitScope)
	isOverQuota := e.quota.IsExhausted(c.request.limitScope)
	if overloadErr != nil || isOverQuota || e.isStoreLocal {
		if err := call.Fetch(id, &existing); err != nil {
			return c.rejectStoreError(err), false
		}
		if c.isDuplicateOfOpenRun(&existing) {
			call.evaluateLease(id, &existing)
		}
		switch decision, claimable := c.evaluateRecord(ctx, &existing); {
		case !claimable:
			return decision, false
		case overloadErr != nil:
			return c.rejectStoreError(overloadErr), false
		case isOverQuota && existing.State.IsFree() && c.findMirrorOrigin() == originNew:
			return Decision{Rejection: e.Reporter.rejectOverQuota(c.request)}, false
		}
	}

	for range maxClaimAttempts {
		if len(existing.Segments) > 0 {
			call = e.Store.newCall(ctx) // loading the steps has used an unknown part of the timeout
		}
		*candidate = claim{steps: c.steps}
		candidate.buildRecord(e, c.request, &existing)
		claimed, err := c.writeClaim(call, candidate, &existing)
		if claimed {
			return Decision{}, true
		}
		if err == nil && c.isDuplicateOfOpenRun(&existing) {
			err = call.Read(id, &existing) // a failed swap does not return the remaining TTL
		}
		if err != nil {
			return c.rejectStoreError(err), false
		}
		if decision, claimable := c.evaluateRecord(ctx, &existing); !claimable {
			return decision, false
		}
	}
	return Decision{Rejection: &Rejection{Reason: InProgress}}, false
}

func (c *claimer) isDuplicateOfOpenRun(existing *record.Record) bool {
	return existing.State.IsOpen() && c.request.matchesRecord(existing)
}

func (c *claimer) rejectStoreError(err error) Decision {
	return Decision{Rejection: c.engine.Reporter.rejectStoreError(c.request.logAttributes(), err)}
}

// evaluateRecord returns the decision that existing implies, or reports that the
// request may replace existing with a claim.
func (c *claimer) evaluateRecord(ctx context.Context, existing *record.Record) (decision Decision, claimable bool) {
	e, request := c.engine, c.request
	c.steps = nil
	switch state := existing.State; {
	case state.IsFree():
		return decision, true
	case !e.IsOwnService(&existing.Header):
		decision.Rejection = e.Reporter.RejectMisconfigured(fmt.Errorf(otherServiceFormat, e.Config.ServiceName))
	case !request.matchesRecord(existing):
		decision.Rejection = &Rejection{Reason: Conflict, Differs: existing.FindDifference(&request.Identity, request.PartNames)}
	case state == record.Done:
		if err := decision.Replay.loadResponse(e, request, existing); err != nil {
			decision = c.rejectStoreError(err)
		}
	case state == record.NotKept:
		decision.Rejection = &Rejection{Reason: NotKept, Status: existing.Status}
	case state.IsOpen():
		decision.Rejection = &Rejection{Reason: InProgress, owner: existing.Version.Owner(), isLapsed: state == record.Lapsed}
		if state == record.Lapsed && c.canTakeOver(existing) {
			decision.Rejection.takeoverDelay = existing.RemainingLease()
		}
	case state == record.Paused || c.canTakeOver(existing):
		decision.Rejection = c.loadSteps(ctx, existing)
		return decision, decision.Rejection == nil
	default:
		decision.Rejection = &Rejection{Reason: OutcomeUnknown}
	}
	return decision, false
}

func (c *claimer) canTakeOver(existing *record.Record) bool {
	e := c.engine
	if e.Config.RerunAbandoned && !c.request.isPublished {
		return true
	}
	if e.mirrorsTransactions() { // the claim in the current location then shows whether the run has committed
		return existing.Transactional || existing.MirrorsTransaction
	}
	return existing.Transactional && e.IsTransactional()
}

// loadSteps sets c.steps, or rejects the request if it could not resume with them.
func (c *claimer) loadSteps(ctx context.Context, existing *record.Record) *Rejection {
	e, address := c.engine, &c.request.address
	progress := existing.Progress // the segments must outlive the claim's record too
	progress.Lease = max(progress.Lease, e.Config.Lease)
	progress.TTL = max(progress.TTL, e.Config.TTL)
	steps, err := e.Segments.LoadAndExtend(context.WithoutCancel(ctx), address.ID, &progress)
	if errors.Is(err, ErrSegmentMissing) && e.Store.HasChanged(ctx, address.ID, existing.Version) {
		return &Rejection{Reason: InProgress} // another retry has finished the run, and deleted its segments
	}
	for i := 0; i < len(steps) && err == nil; i++ {
		_, err = e.Codec.DecryptStep(address, &existing.Header, steps[i])
	}
	if err != nil {
		return c.rejectStoreError(err).Rejection
	}
	c.steps = steps
	return nil
}

// writeClaim writes candidate. If another record conflicts, it decodes that into existing.
func (c *claimer) writeClaim(call StoreCall, candidate *claim, existing *record.Record) (claimed bool, err error) {
	if c.mirrorClaim != nil {
		if err := c.inheritProgress(candidate); err != nil {
			return false, err
		}
	}
	buffer := record.GetBuffer()
	defer record.PutBuffer(buffer)
	newRecord := &candidate.newRecord
	*buffer = newRecord.Append(*buffer, record.Running)
	purpose := c.engine.selectClaimPurpose(max(candidate.origin, c.findMirrorOrigin()) != originNew || c.request.isPublished)
	conflicting, swapped, err := call.Swap(&store.Write{
		Key: c.request.address.ID, Old: store.Version(candidate.replacedVersion), Purpose: purpose, Scope: uint64(c.request.limitScope),
		New: store.Record{Version: store.Version(newRecord.Version), Data: *buffer, TTL: newRecord.StoreTTL(record.Running)},
	})
	switch {
	case err != nil:
		if !errors.Is(err, store.ErrNotApplied) {
			c.engine.rollbacks.enqueueRollback(call.requestCtx, newClaimRollback(c.request, candidate))
		}
		return false, err
	case swapped || record.Version(conflicting.Version).Owner() == newRecord.Version.Owner():
		return true, nil
	}
	return false, existing.Decode(conflicting)
}

// selectClaimPurpose lets a full store reject only a request whose handler has never started.
// A mirror's claim must also be durable, although no commit follows it.
func (e *Engine) selectClaimPurpose(hasStarted bool) store.Purpose {
	if hasStarted || e.mirrorOf != nil {
		return store.Settle
	}
	return store.Claim
}

// startClaimedRun starts the run of a claim that has been written. If the run's
// context has already ended, it rolls the claim back instead.
func (c *claimer) startClaimedRun(ctx context.Context, written *claim) Decision {
	e, request := c.engine, c.request
	if !request.Detached && hasEnded(ctx) {
		c.rollBackClaim(ctx, written)
		<-ctx.Done()
		return Decision{Rejection: &Rejection{Reason: Canceled, Cause: ctx.Err()}}
	}
	if trace := e.Config.Instrumentation.TraceID(ctx); trace != "" {
		written.newRecord.Trace = sanitizeLabel(trace, request.Key)
	}
	if written.origin == originTakeover {
		e.Reporter.reportIncident(TookOver, request.logAttributes(), nil)
	}
	return Decision{Run: startRun(ctx, e, request, written)}
}
