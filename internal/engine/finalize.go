package engine

import (
	"errors"
	"log/slog"
	"net/http"

	"github.com/idempotency/idempotency/internal/record"
	"github.com/idempotency/idempotency/store"
)

// Finalize records how the run ended, and returns its final state. If the handler's
// response is inaccurate, as after a failed commit, it also returns the rejection to
// send instead. If handlerContinues is set, later steps run without being recorded.
func (r *Run) Finalize(result *HandlerResult, handlerContinues bool) (record.State, *Rejection) {
	hasRunningStep, hasSucceededStep := r.steps.markFinalized(handlerContinues)
	f := finalizer{run: r}
	f.collectInput(result, hasRunningStep)
	hasDeclaredEffect := f.input.effectStatus != effectUnset || f.input.omitted

	state, rejection := f.applyOutcome()
	if rejection != nil {
		rejection.PartialEffect = hasSucceededStep || hasDeclaredEffect || f.input.hasFinishedStep || f.input.hasUnknownStep
	}
	f.logWarnings(state)
	if r.mirror != nil {
		newFinalWrite(r.mirror, finalUpdate, state, result).executeWrite()
	}
	if r.Publication != nil {
		r.Publication.setOutcome(state, rejection, result)
	}
	return state, rejection
}

// CanBeRejected reports whether [Run.Finalize] may return a rejection: for a failed commit, or
// for another branch after a recorded failure.
func (r *Run) CanBeRejected() bool {
	return r.engine.IsTransactional() || r.guard.stepReplayDone != nil
}

// CanFinalizeEarly reports whether result finishes the key, so that the run can be
// finalized while its handler continues. A key must not be released before the handler returns.
func (r *Run) CanFinalizeEarly(result *HandlerResult) bool {
	if !r.CanBeRetried() || r.engine.IsTransactional() || result.Kind != Success || r.steps.hasRunningStepInside(nil) || r.guard.mayHaveChangedBranch() {
		return false
	}
	f := finalizer{run: r}
	f.collectInput(result, false)
	return decideState(&f.input).IsFinished()
}

// AmendResponse rewrites the Done record of a run that was finalized early, after its
// handler has withheld the response or added trailers to it.
func (r *Run) AmendResponse(result *HandlerResult) {
	state := record.Done
	if r.IsResponseWithheld() || result.Response == nil {
		state = record.NotKept
	}
	if r.Publication != nil {
		r.Publication.setOutcome(state, nil, result)
		return
	}
	newFinalWrite(r, amendmentUpdate, state, result).executeWrite()
	if r.mirror != nil {
		newFinalWrite(r.mirror, amendmentUpdate, state, result).executeWrite()
	}
}

// A finalizer applies decideOutcome to a run's record and transaction.
type finalizer struct {
	run   *Run
	input outcomeInput
}

func (f *finalizer) collectInput(result *HandlerResult, hasRunningStep bool) {
	r := f.run
	f.input = outcomeInput{
		HandlerResult: *result, effectFlags: r.effect.loadFlags(),
		origin: r.origin, transactional: r.engine.IsTransactional(), interrupted: r.IsInterrupted(),
	}
	// A 4xx is the handler's verdict on the request, so it does not result from a lost response.
	if result.Status >= http.StatusInternalServerError && r.outboundRequests.Load().HasPendingEffect() {
		f.input.ambiguousFailure = true
	}
	hasFinishedStep, hasUnknownEntry := r.log.summarizeSteps()
	f.input.hasFinishedStep = hasFinishedStep
	f.input.hasUnknownStep = hasUnknownEntry || hasRunningStep || f.input.unknownDuringStep
}

func (f *finalizer) applyOutcome() (state record.State, rejection *Rejection) {
	r, in := f.run, &f.input
	if tx := r.tx.takeTx(); tx != nil {
		in.hasTx = true
		in.requestedCommit, in.requestedRollback = tx.Asked()
	}
	if (in.Kind == Failure || in.Kind == Success) && r.guard.mayHaveChangedBranch() {
		rejection = f.rejectChangedBranch()
	}

	outcome := decideOutcome(in)
	if outcome.commit {
		return f.commitState(outcome.state)
	}
	r.tx.endTx(r)
	f.writeState(outcome.state)
	if in.hasTx && in.Kind == Success && in.effectStatus != EffectNone { // the response reports writes that were rolled back
		rejection = &Rejection{Reason: Unavailable}
	}
	return outcome.state, rejection
}

// rejectChangedBranch handles a retry that ended before the earlier attempt's last step. Its
// response could report a decline although a later step has had its effect, so it is not sent or stored.
func (f *finalizer) rejectChangedBranch() *Rejection {
	in := &f.input
	f.run.writeLog(slog.LevelError, "a retry ended before the last step of its earlier attempt", errBranchChanged)
	if in.ServerError || !in.hasFinishedStep || in.effectStatus == EffectUnknown {
		return nil
	}
	in.effectStatus = EffectNone
	return &Rejection{Reason: Unavailable, Cause: errBranchChanged}
}

// commitState commits the handler's transaction together with its finished record.
func (f *finalizer) commitState(state record.State) (record.State, *Rejection) {
	r, in := f.run, &f.input
	var update recordUpdate
	if r.IsKeyed() {
		write := newFinalWrite(r, finalUpdate, state, &in.HandlerResult)
		defer record.PutBuffer(write.buffer)
		update = write.update
	}
	err := r.tx.commitTx(r, update)
	if err == nil {
		if r.IsKeyed() {
			r.endLease(state)
		}
		return state, nil
	}

	if in.effectStatus == EffectApplied && in.Kind != Success {
		// The effect happened outside the transaction, so the request must not run again.
		r.writeLog(slog.LevelError, "a failure is stored after Keep, but its transaction failed to commit", err)
		f.writeState(state)
		return state, nil
	}

	// This write waits for the transaction's lock on the record, so the state that
	// it finds shows whether the commit was applied.
	storedState := f.writeState(record.Abandoned)
	if storedState == state {
		return state, nil
	}
	r.writeLog(slog.LevelError, "a handler's transaction failed to commit", err)
	if storedState != record.Missing || errors.Is(err, store.ErrNotApplied) {
		return record.Abandoned, &Rejection{Reason: Unavailable, Cause: err}
	}
	return record.Abandoned, &Rejection{Reason: OutcomeUnknown, Cause: err}
}

// writeState writes state, and continues in the background if that takes longer than
// StoreTimeout. It returns the record's state, or Missing if that is not known.
func (f *finalizer) writeState(state record.State) record.State {
	if !f.run.IsKeyed() {
		return record.Missing
	}
	return newFinalWrite(f.run, finalUpdate, state, &f.input.HandlerResult).executeWrite()
}

func (f *finalizer) logWarnings(state record.State) {
	r, in := f.run, &f.input
	if in.transactional && in.Kind == Success && state.IsFinished() && in.origin == originNew && !r.usedTx.Load() {
		r.engine.Reporter.logUnprotectedRoute(sanitizeLabel(r.Descriptor.Pattern(), r.lease.address.Key))
	}
	if state == record.Abandoned && r.IsKeyed() && !r.engine.RerunsAbandoned() {
		r.writeLog(slog.LevelWarn, "a run ended with its outcome unknown", nil)
	}
}
