package engine

import (
	"context"

	"github.com/idempotency/idempotency/internal/failure"
	"github.com/idempotency/idempotency/internal/record"
)

// handleFuncError classifies the error of the step's function, and returns the error for the handler.
func (s *step) handleFuncError(ctx context.Context, err error) error {
	if failure.IsAmbiguous(err) {
		err = inheritRetryable(ctx, err)
	}
	switch EffectStatus(s.effectStatus.Load()) {
	case EffectUnknown:
		return s.handleFailure(err, true)
	case EffectNone, EffectApplied:
		return s.handleFailure(failure.MarkNoEffect(err), false) // without MarkNoEffect, returning err would make the whole run unknown
	}
	// After ctx has ended, any error may be a cancellation in another form.
	return s.handleFailure(err, failure.IsAmbiguous(err) || hasEnded(ctx) || s.outboundRequests.Load().HasPendingEffect())
}

// inheritRetryable marks the cancellation err as retryable if an errgroup has canceled ctx
// with a sibling's retryable error.
func inheritRetryable(ctx context.Context, err error) error {
	if failure.IsRetryable(context.Cause(ctx)) {
		return failure.MarkRetryable(err)
	}
	return err
}

// handleFailure prepares the step's error to be recorded if another step follows it. It
// returns the error for the handler.
func (s *step) handleFailure(err error, isUnknown bool) error {
	r := s.run
	if isUnknown {
		r.log.appendStep(record.Step{Name: s.name, Status: record.StepUnknown})
	}
	if !s.isRecorded || failure.IsRetryable(err) {
		return err
	}
	s.failure, err = failure.Capture(err, func() { r.steps.updateFailure(s) })
	return err
}

// appendFailure appends the step's error to the log. The caller holds stepTable.mu.
func (s *step) appendFailure() {
	r := s.run
	s.isFailureRecorded = true
	position := failure.Position{PreviousStep: s.previousFailure, CallCount: s.callCount}
	content := s.failure.Encode(position, !s.resultWithheld.Load())
	if !r.log.reserveContent(len(content), r.engine.Config.MaxResponseBytes) {
		content = s.failure.Encode(position, false)
	}
	previous, _ := r.log.findStep(s.name)
	status := record.StepFailed | previous.Status&record.StepUnknown
	r.log.appendStep(r.engine.Codec.EncryptStep(&r.lease.address, &r.lease.record.Header, s.name, status, content))
}
