package idempotency

import (
	"context"
	"errors"

	"github.com/idempotency/idempotency/internal/fingerprint"
	"github.com/idempotency/idempotency/internal/record"
	"github.com/idempotency/idempotency/internal/result"
)

// Do runs fn at most once for a scope and key. Later calls return its result, with
// replayed set. It is for queue consumers and jobs, and uses m's store and settings.
// It rejects a call with an [*Error].
//
// An error from fn releases the key, unless it is a timeout, a cancellation or a broken
// connection, or follows an HTTP request without a response (see [ReportError]). Those
// leave the outcome unknown. [Release], [Unknown] and [Keep] override
// this. After Keep, later calls return an error with the same text, and replayed set. Do
// returns fn's error unchanged, except that an *Error in it, such as that of a nested Do, is
// hidden from [errors.Is] and [errors.As], because it does not describe this call.
//
// fn's context ends when ctx does. A success after that is still stored. An error
// after that, or a panic, leaves the outcome unknown, because the work may be partly
// done. To let fn finish, pass a [context.WithoutCancel].
//
// The result is stored with encoding/json, and every call, including the first, returns
// the decoded copy. A stored member that T lacks is [ErrResponseUnavailable]. Before it
// calls fn, Do rejects a type that JSON cannot restore, such as a struct with unexported
// fields. A number in an interface is restored as a float64 or, if that would change a
// digit, as a json.Number.
func Do[T any](ctx context.Context, m *Middleware, c Call, fn func(context.Context) (T, error)) (value T, replayed bool, err error) {
	var zero T
	if err := ctx.Err(); err != nil {
		return zero, false, err
	}
	call := newInvocation(m, &c)
	if err := call.identifyFunctionCall(ctx, c.Payload, result.CheckType[T]()); err != nil {
		return zero, false, call.rejectCall(ctx, err)
	}
	joined, err := call.joinEnclosingRun(ctx)
	if err != nil {
		return zero, false, call.rejectCall(ctx, err)
	}
	if joined {
		value, err = fn(ctx)
		return value, false, hideRejections(err)
	}

	run := func(ctx context.Context) Result {
		value, err = fn(ctx)
		if err != nil {
			return Result{Data: []byte(err.Error()), Err: err}
		}
		encoded := result.Marshal(value)
		if encoded == nil || Omitted(ctx) {
			return Result{}
		}
		decoded, decodeErr := result.Unmarshal[T](encoded)
		if decodeErr != nil {
			return Result{}
		}
		value = decoded // the same value as on a replay
		return Result{Data: encoded}
	}
	replay := func(stored Result) (decodeErr error) {
		replayed = true
		if stored.Failed {
			err = errors.New(string(stored.Data))
		} else {
			value, decodeErr = result.Unmarshal[T](stored.Data)
		}
		return decodeErr
	}
	if rejection := call.runOrReplay(ctx, run, replay); rejection != nil {
		return zero, false, rejection
	}
	return value, replayed, hideRejections(err)
}

// identifyFunctionCall validates a call of Do and computes its fingerprint.
func (c *invocation) identifyFunctionCall(ctx context.Context, payload []byte, resultTypeErr error) (err error) {
	m := c.middleware
	if c.name == "" {
		return m.engine.Reporter.RejectMisconfigured(errNoName)
	}
	if resultTypeErr != nil {
		return m.engine.Reporter.RejectMisconfigured(resultTypeErr)
	}
	if err := validateKey(c.Key, checkKeyCharacters(c.Key), defaultMaxKeyLength); err != nil {
		return err
	}
	// A record in format 1 may belong to a call without a name.
	c.LegacyFingerprint = func() record.Fingerprint { return fingerprint.HashCall(fingerprint.FunctionCall, "", payload, nil) }
	c.Identity, err = m.fingerprinter.IdentifyCall(ctx, c.Scope, fingerprint.FunctionCall, c.name, payload, nil)
	return err
}

// hideRejections prevents a rejection that fn returned from matching as Do's own. A
// consumer that treated a nested call's ErrResponseUnavailable as Do's would drop its
// message. ErrMisconfigured stays visible, because it applies to the outer call too.
func hideRejections(err error) error {
	if _, hasRejection := errors.AsType[*Error](err); !hasRejection {
		return err
	}
	return nestedError{err}
}

type nestedError struct{ err error }

func (e nestedError) Error() string { return "from inside the function: " + e.err.Error() }

// Cause lets package failure classify the error, without exposing it to errors.Is.
func (e nestedError) Cause() error { return e.err }

func (e nestedError) Is(target error) bool {
	rejection, isRejection := target.(*Error)
	return (!isRejection || rejection.Is(ErrMisconfigured)) && errors.Is(e.err, target)
}

func (e nestedError) As(target any) bool {
	_, isRejection := target.(**Error)
	return !isRejection && errors.As(e.err, target)
}
