package idempotency

import (
	"context"
	"uuid"

	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/internal/failure"
	"github.com/idempotency/idempotency/internal/runctx"
)

// The functions in this file take the context of a running handler, or one derived
// from it. They are safe for concurrent use, and may be called for a keyless request.

// ContextKey is for adapters of frameworks whose context does not forward lookups to
// the request's context. If ctx.Value(ContextKey) is a handler's context, this
// package uses that context in place of ctx.
const ContextKey = runctx.Name

// Keep declares that the effect has happened, so the handler's response is stored
// and replayed even if it is a failure.
//
// If a handler calls more than one of Keep, [Unknown] and [Release], the last call applies.
// With the context of a [Step], Unknown and Release describe only that step.
func Keep(ctx context.Context) { engine.SetEffectStatus(ctx, engine.EffectApplied) }

// Unknown declares that the effect may or may not have happened, for example because
// a call to another service timed out. The handler's response is sent, and retries
// are rejected with [ErrOutcomeUnknown].
func Unknown(ctx context.Context) { engine.SetEffectStatus(ctx, engine.EffectUnknown) }

// Release declares that there was no effect, whatever the response: for example, a
// 502 for a service that was never reached, or a failure reported with status 200.
// The response is sent, and a retry runs the handler again. Finished steps stay finished.
func Release(ctx context.Context) { engine.SetEffectStatus(ctx, engine.EffectNone) }

// ReportError classifies err as [Do] classifies the error of its function. If err is a
// timeout, a cancellation or a broken connection, and the request or step then fails, its
// outcome is unknown. [Release] and [Keep] take precedence. Call it where a handler converts
// the error of a database or a gRPC backend to a 5xx.
//
// A POST, PUT or PATCH that net/http sends with ctx and that receives no response is detected
// without this call, unless the request adds its own httptrace.ClientTrace.
func ReportError(ctx context.Context, err error) {
	if failure.IsAmbiguous(err) {
		engine.MarkFailureAmbiguous(ctx)
	}
}

// Omit declares that the effect has happened and that the response must not be
// stored, for example because it contains a secret. Retries are rejected with
// [ErrResponseUnavailable]. The result of an enclosing [Step] or [Do] is not stored either.
//
// Omit does not finish a request that fails in a transaction or after a step. That
// request still rolls back or resumes.
func Omit(ctx context.Context) { engine.OmitResponse(ctx) }

// Omitted reports whether [Omit] prevents the response from being stored. An adapter
// uses it to inform another server that would store a copy.
func Omitted(ctx context.Context) bool { return engine.RunFromContext(ctx).IsResponseWithheld() }

// Keyed reports whether the request is protected: it has a key, or is merged.
func Keyed(ctx context.Context) bool { return engine.RunFromContext(ctx).IsKeyed() }

// DownstreamKey returns an idempotency key for a call to another API. It is a UUID
// derived from the scope, key and fingerprint, so it is the same on every attempt of
// a request and reveals none of them. Each [Step] has a separate one. Outside steps,
// append a suffix for each further call to the same API.
//
// If the request is not [Keyed], each call returns a new random UUID.
func DownstreamKey(ctx context.Context) string {
	key, keyed := engine.DownstreamKey(ctx)
	if !keyed {
		return uuid.NewV4().String()
	}
	return key.String()
}

// TookOver reports whether an earlier run of this request was abandoned, and so
// may have had some or all of its effect. See [Config.RerunAbandoned].
func TookOver(ctx context.Context) bool { return engine.RunFromContext(ctx).TookOver() }
