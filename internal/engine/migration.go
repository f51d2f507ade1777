package engine

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/idempotency/idempotency/internal/record"
)

// During a migration a key has two locations. Replicas from before it use only the previous
// one, and replicas from after it only the current one. A run then has a mirror: a second [Run]
// that holds the record in the previous location, and receives the same steps and outcome.

var errSameLocation = errors.New("Config.PreviousStore has the same records as Config.Store: give it the previous prefix, table or server")

// newPreviousEngine returns the engine of e's mirrors, which shares e's limits.
func newPreviousEngine(e *Engine) *Engine {
	config := e.Config
	config.Store = cmp.Or(config.PreviousStore, config.Store)
	previous := newEngine(config, e.workload, e.Reporter, e.replays.memory)
	previous.mirrorOf = e
	previous.transactor = nil // a handler has one transaction
	return previous
}

func (e *Engine) mirrorsTransactions() bool { return e.mirrorOf != nil && e.mirrorOf.IsTransactional() }

// resolvePreviousRequest sets r.previous if r has a second location.
func (r *Request) resolvePreviousRequest(e *Engine) {
	scope := cmp.Or(r.PreviousScope, r.Scope)
	if scope == r.Scope && e.Config.PreviousStore == nil {
		return
	}
	previous := *r
	previous.Scope = scope
	previous.resolveAddress()
	r.previous = &previous
}

func (c *claimer) newPreviousClaimer() claimer {
	return claimer{engine: c.engine.Previous, request: c.request.previous}
}

func (c *claimer) findMirrorOrigin() runOrigin {
	if c.mirrorClaim == nil {
		return originNew
	}
	return c.mirrorClaim.origin
}

// claimBothLocations claims the previous location and then the current one. The fixed order
// keeps two duplicates from each holding one of them.
func (c *claimer) claimBothLocations(ctx context.Context) Decision {
	// Without this read, the claim of one replay would make a concurrent one look like a duplicate.
	var existing record.Record
	if err := c.engine.Store.newCall(ctx).Read(c.request.address.ID, &existing); err != nil {
		return c.rejectStoreError(err)
	}
	previous := c.newPreviousClaimer()
	if existing.State == record.Lapsed {
		// This read starts the other grace period, which would otherwise follow this one.
		_ = previous.engine.Store.newCall(ctx).Read(previous.request.address.ID, new(record.Record))
	}
	if existing.State.IsFinished() || existing.State.IsOpen() {
		decision, _ := c.evaluateRecord(ctx, &existing)
		return decision
	}

	var mirrorClaim, written claim
	decision, claimed := previous.acquireKey(ctx, &mirrorClaim)
	if !claimed {
		if decision.isInProgress() {
			decision.Rejection.isInPreviousLocation = true
		}
		return decision
	}
	current := claimer{engine: c.engine, request: c.request, mirrorClaim: &mirrorClaim}
	decision, claimed = current.acquireKey(ctx, &written)
	if claimed {
		decision = current.startClaimedRun(ctx, &written)
	}
	if decision.Run != nil {
		decision.Run.startMirror(ctx, previous.request, &mirrorClaim, written.steps)
		return decision
	}
	previous.rollBackClaim(ctx, &mirrorClaim)
	if decision.isInProgress() && decision.Rejection.owner == mirrorClaim.newRecord.Version.Owner() {
		decision.Rejection = c.engine.Reporter.RejectMisconfigured(errSameLocation)
	}
	return decision
}

// inheritProgress adds to candidate what only the previous location has. That is part of
// the claim, so that a crash cannot leave a record that lacks it.
func (c *claimer) inheritProgress(candidate *claim) error {
	source, target := &c.mirrorClaim.newRecord, &candidate.newRecord
	from := stepCodec{&c.engine.Previous.Codec, &c.request.previous.address, &source.Header}
	to := stepCodec{&c.engine.Codec, &c.request.address, &target.Header}
	target.TookOver = target.TookOver || source.TookOver
	if candidate.origin == originNew {
		target.SetDownstreamKey(to.address.ID, source.DownstreamKey(from.address.ID))
	}

	inherited, err := copyNewerSteps(from, to, c.mirrorClaim.steps, candidate.steps)
	target.Steps = slices.Concat(target.Steps, inherited)
	candidate.steps = record.CompactSteps(slices.Concat(candidate.steps, inherited))
	return err
}

// copyNewerSteps returns the entries of source that have progressed further than those of target.
func copyNewerSteps(from, to stepCodec, source, target []record.Step) (copies []record.Step, err error) {
	ranks := map[string]int{}
	for _, step := range target {
		ranks[step.Name] = rankStep(step)
	}
	for _, step := range source {
		if rankStep(step) <= ranks[step.Name] {
			continue
		}
		copied, err := copyStep(from, to, step)
		if err != nil {
			return nil, err
		}
		copies = append(copies, copied)
	}
	return copies, nil
}

// rankStep orders the entries of one step by how far it has progressed. It is positive.
func rankStep(step record.Step) int {
	if step.IsFinished() {
		return 1 << 8
	}
	return 1 + int(step.Status)
}

// A stepCodec encrypts and decrypts the steps of one record.
type stepCodec struct {
	codec   *record.Codec
	address *record.Address
	header  *record.Header
}

func (r *Run) newStepCodec() stepCodec {
	return stepCodec{&r.engine.Codec, &r.lease.address, &r.lease.record.Header}
}

func copyStep(from, to stepCodec, step record.Step) (record.Step, error) {
	content, err := from.codec.DecryptStep(from.address, from.header, step)
	if err != nil || content == nil {
		return record.Step{Name: step.Name, Status: step.Status}, err
	}
	return to.codec.EncryptStep(to.address, to.header, step.Name, step.Status, content), nil
}

// startMirror must be called before the handler starts. steps are those that r has resumed with.
func (r *Run) startMirror(ctx context.Context, previous *Request, written *claim, steps []record.Step) {
	written.newRecord.SetDownstreamKey(previous.address.ID, r.lease.record.DownstreamKey(r.lease.address.ID))
	previous.handlerRun = r
	r.mirror = startRun(context.WithoutCancel(ctx), r.engine.Previous, previous, written)
	// The copies cannot fail, because this run has already decrypted or encrypted each step.
	from, to := r.newStepCodec(), r.mirror.newStepCodec()
	copies, _ := copyNewerSteps(from, to, steps, written.steps)
	for _, copied := range copies {
		r.mirror.log.appendStep(copied)
	}
	r.log.onAppend = func(step record.Step) {
		copied, _ := copyStep(from, to, step)
		r.mirror.log.appendStep(copied)
	}
	if written.origin == originTakeover && r.origin != originTakeover {
		r.engine.Reporter.reportIncident(TookOver, r.lease.logAttributes(), nil)
	}
	r.origin = max(r.origin, written.origin)
}
