package idempotency

import (
	"context"
	"errors"
	"fmt"

	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/internal/failure"
	"github.com/idempotency/idempotency/internal/result"
)

// Step runs fn as one step of the request that ctx belongs to, in a handler, in [Do] or
// in an RPC. A retry of the request takes the same branches with the same values, and a
// step that has finished never runs again for its key. Without a key, Step only calls fn.
//
// # Results
//
// The result is stored as Do's is, and every attempt, including the first, receives the
// decoded copy. Step returns once the store has it, or ctx has ended. On a transactional
// store, a transaction that fn requests with its own context commits together with the
// result, so its writes happen exactly once.
//
// # Errors
//
// An error from fn means that the step had no effect, unless it is a timeout, a
// cancellation or a broken connection, follows an HTTP request without a response (see
// [ReportError]), or ctx has ended. Then the step is unknown, and so
// is the request's outcome until that step or the request succeeds. [Release] and
// [Unknown], called with fn's context, override this for the step.
//
// If another step starts after a failure, as a fallback or a refund does, the failure is
// recorded first, and later attempts receive it without running fn. It keeps its message,
// and [errors.Is] matches the same sentinels; do not compare it with ==. A retry that takes
// another branch regardless cannot start a new step. A failure that no
// step followed runs again, as does one wrapped by [MarkRetryable].
//
// Once a step has finished, a failure no longer releases the key: the same request
// resumes, and a different one conflicts. After a crash, the request resumes if its route
// has [Config.RerunAbandoned] or a transactional store. The interrupted step then runs
// again, with the same [DownstreamKey].
//
// # Limits
//
// Steps may run concurrently. Step fails without calling fn if a step that did not fail has
// used the name, a transaction is open around it, or the run has lost its key. A request
// can have 1,000 steps, with names of up to 100 bytes and [Config.MaxResponseBytes] of
// results in total. A result beyond that is returned but not stored. Later attempts receive
// [ErrResponseUnavailable] for it, and can run further steps only after errors.Is has matched that.
func Step[T any](ctx context.Context, name string, fn func(context.Context) (T, error)) (value T, err error) {
	var zero T
	if err := result.CheckType[T](); err != nil {
		return zero, fmt.Errorf("idempotency: step %q: %w", name, err)
	}
	if engine.RunFromContext(ctx) == nil {
		return fn(ctx)
	}

	typed := &typedStep[T]{fn: fn}
	err = engine.Step(ctx, name, typed)
	if unavailable, ok := err.(*engine.ResultUnavailableError); ok { //nolint:errorlint // a wrapped one belongs to another step
		e := *ErrResponseUnavailable
		e.cause = errors.New(unavailable.Error())
		e.onMatch = unavailable.Acknowledge
		return zero, &e
	}
	if err != nil {
		return zero, err
	}
	return typed.value, nil
}

// MarkRetryable wraps the error of a [Step] so that the step runs again on a retry even if
// other steps have followed it. Use it in a loop over independent items, and never where
// the failure selects a fallback or a compensation. It returns nil if err is nil.
func MarkRetryable(err error) error { return failure.MarkRetryable(err) }

// A typedStep implements [engine.StepFunc].
type typedStep[T any] struct {
	fn    func(context.Context) (T, error)
	value T
}

func (s *typedStep[T]) Call(ctx context.Context) (err error) {
	s.value, err = s.fn(ctx)
	return err
}

func (s *typedStep[T]) EncodeResult() []byte { return result.Marshal(s.value) }

func (s *typedStep[T]) DecodeResult(encoded []byte) error {
	decoded, err := result.Unmarshal[T](encoded)
	if err == nil {
		s.value = decoded
	}
	return err
}
