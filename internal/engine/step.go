package engine

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync/atomic"

	"github.com/idempotency/idempotency/internal/failure"
	"github.com/idempotency/idempotency/internal/outbound"
	"github.com/idempotency/idempotency/internal/record"
	"github.com/idempotency/idempotency/store"
)

// A StepFunc is the typed part of a step, which holds its result.
type StepFunc interface {
	// Call runs the step's function.
	Call(ctx context.Context) error
	// EncodeResult returns the result of Call, or nil if that cannot be stored.
	EncodeResult() []byte
	// DecodeResult replaces the result. On error it leaves the result unchanged.
	DecodeResult(encoded []byte) error
}

// A step is one call of [Step].
type step struct {
	run    *Run
	parent *step // the step that it is nested in, or nil
	name   string
	tx     transaction

	isRecorded bool // the run has a record that the step can be added to
	isRetry    bool // an earlier call with its name failed in this run
	callCount  int  // the calls with its name in this run, including this one
	// replayedFailureCount is that of the branchGuard when the step began to execute.
	replayedFailureCount int

	effectStatus   atomic.Uint32 // an EffectStatus
	hasReturned    atomic.Bool
	resultWithheld atomic.Bool

	outboundRequests atomic.Pointer[outbound.Tracker] // allocated on first use

	failure *failure.Snapshot // nil unless later attempts may have to receive its error

	// These are guarded by stepTable.mu.
	state             stepState
	hasExecuted       bool
	isFailureRecorded bool
	lastNestedFailure string // the name of the nested step that failed last
	previousFailure   string // the sibling that failed last before it
	// These are values of stepTable.executionCount: when the step ended, and when the
	// latest step inside it began to execute.
	endIndex, lastNestedIndex int
}

var (
	errStepInTx = errors.New("it begins inside an open transaction, which could still roll back: " +
		"request the transaction inside the step, or after the last step")
	errStepPanicked = errors.New("it panicked on an earlier attempt")
)

// Step runs fn as a step of the run that ctx belongs to, which must exist. If an earlier
// attempt recorded the step's result or error, it restores that instead.
func Step(ctx context.Context, name string, fn StepFunc) error {
	current := findPosition(ctx)
	r := current.run
	s := &step{run: r, parent: current.step, name: maskKey(name, r.lease.address.Key)}
	if current.hasOpenTx() {
		return s.wrapError(errStepInTx)
	}
	if err := r.steps.beginStep(s); err != nil {
		return s.wrapError(err)
	}

	r.guard.markStepReached(s.name)

	state := stepPanicked
	defer func() {
		if state == stepPanicked {
			_ = s.handleFailure(s.wrapError(errStepPanicked), true) // the handler may recover, and start another step
		}
		r.steps.endStep(s, state)
	}()
	var err error
	switch entry, isLogged := r.log.findStep(s.name); {
	case entry.IsFinished():
		err = s.replayResult(entry, fn)
		state = stepFinished
	case entry.IsFailed() && !s.isRetry:
		state, err = s.replayFailure(ctx, entry, fn)
	default:
		state, err = s.executeStep(ctx, !isLogged && s.followsReplayedFailure(), fn)
	}
	return err
}

// isInside reports whether s is nested in outer. Every step is inside nil.
func (s *step) isInside(outer *step) bool {
	return s.parent == outer || s.parent != nil && s.parent.isInside(outer)
}

// followsReplayedFailure is false for a nested step if no failure has been replayed since
// its parent began, because the branchGuard has already admitted the parent.
func (s *step) followsReplayedFailure() bool {
	return s.parent == nil || s.parent.replayedFailureCount != s.run.guard.countReplayedFailures()
}

func (s *step) wrapError(err error) error { return fmt.Errorf("idempotency: step %q: %w", s.name, err) }

// executeStep runs fn. isNew reports that a changed branch could lead to the step.
func (s *step) executeStep(ctx context.Context, isNew bool, fn StepFunc) (state stepState, err error) {
	r := s.run
	if err := errors.Join(context.Cause(&r.ctx), ctx.Err()); err != nil {
		r.guard.endStepReplay()
		return stepFailed, s.handleFailure(inheritRetryable(ctx, failure.MarkNoEffect(s.wrapError(err))), false)
	}
	if err := s.prepareExecution(ctx, isNew); err != nil {
		r.guard.rejectLaterSteps(err)
		return stepFailed, failure.MarkNoEffect(s.wrapError(err))
	}
	s.replayedFailureCount = r.guard.countReplayedFailures()
	ctx, endSpan := r.engine.Config.Instrumentation.StartStep(ctx, s.name)
	defer func() {
		if !failure.IsRetryable(err) { // otherwise the outcome is that of the earlier attempt
			r.guard.endStepReplay()
		}
		s.tx.endTx(r)
		if endSpan != nil {
			endSpan(err)
		}
	}()

	err = s.callFunc(ctx, fn)
	if err != nil {
		return stepFailed, s.handleFuncError(ctx, err)
	}
	finished := s.newFinishedEntry(fn)
	if s.tx.takeTx() != nil {
		return s.commitResult(ctx, &finished)
	}
	if !s.isRecorded {
		return stepFinished, nil
	}
	// The effect has happened even if ctx ends before the entry is stored. The run's
	// next write then includes it.
	r.log.appendStep(finished)
	if err := r.getStepWriter().saveLog(ctx, false); errors.Is(err, errLeaseLost) {
		return stepFinished, s.wrapError(err)
	}
	return stepFinished, nil
}

func (s *step) callFunc(ctx context.Context, fn StepFunc) error {
	defer s.hasReturned.Store(true)
	return fn.Call(&stepContext{ctx, s})
}

// prepareExecution returns nil if the step's function may run.
func (s *step) prepareExecution(ctx context.Context, isNew bool) error {
	r := s.run
	if !s.isRecorded {
		return nil
	}
	if err := r.guard.checkExecution(ctx, isNew); err != nil {
		return err
	}
	r.steps.beginExecution(s)
	return r.getStepWriter().confirmOwnership(ctx)
}

// newFinishedEntry encodes the result of fn, and replaces it with its decoded copy, so
// that the handler receives the same value on every attempt.
func (s *step) newFinishedEntry(fn StepFunc) record.Step {
	r := s.run
	withoutResult := record.Step{Name: s.name, Status: record.StepFinished}
	if !s.isRecorded || s.resultWithheld.Load() {
		return withoutResult
	}
	encoded := fn.EncodeResult()
	if encoded == nil || !r.log.reserveContent(len(encoded), r.engine.Config.MaxResponseBytes) || fn.DecodeResult(encoded) != nil {
		r.writeLog(slog.LevelError, "a step's result does not survive a JSON round trip or exceeds Config.MaxResponseBytes, so a retry cannot receive it",
			fmt.Errorf("step %q", s.name))
		return withoutResult
	}
	return r.engine.Codec.EncryptStep(&r.lease.address, &r.lease.record.Header, s.name, record.StepFinished, encoded)
}

// commitResult commits the step's transaction together with its entry.
func (s *step) commitResult(ctx context.Context, finished *record.Step) (stepState, error) {
	r := s.run
	var err error
	if s.isRecorded {
		err = r.getStepWriter().commitStep(ctx, &s.tx, finished)
	} else {
		err = s.tx.commitTx(r, recordUpdate{})
	}
	switch {
	case err == nil:
		return stepFinished, nil
	case errors.Is(err, errLeaseLost):
		r.handleLostLease()
	case errors.Is(err, store.ErrNotApplied):
	// This write outlives ctx, or the handler could compensate for a step that has committed.
	case !s.isRecorded || r.getStepWriter().saveLog(context.WithoutCancel(ctx), true) != nil:
		err = s.wrapError(fmt.Errorf("its transaction may or may not have committed: %w", err))
		r.log.appendStep(record.Step{Name: s.name, Status: record.StepUnknown})
		r.guard.rejectLaterSteps(err) // a retry may find the step finished
		return stepFailed, err
	default: // that write has either found the commit, or prevented it from being applied
		if entry, _ := r.log.findStep(s.name); entry.IsFinished() {
			return stepFinished, nil
		}
	}
	return stepFailed, s.handleFailure(failure.MarkNoEffect(s.wrapError(err)), false)
}
