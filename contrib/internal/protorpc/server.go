// Package protorpc implements the logic that the gRPC and Connect interceptors
// share: request comparison, the stored response format, rejections and retries.
package protorpc

import (
	"context"
	"errors"

	"google.golang.org/genproto/googleapis/rpc/code"
	"google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/idempotency/idempotency"
)

// A Server passes calls through the middleware. It has the same fields as each
// adapter's Config, where they are documented.
type Server struct {
	Middleware       *idempotency.Middleware
	Scope            func(context.Context) string
	PreviousScope    func(context.Context) string
	Protect          func(method string) bool
	NoRecoveryInside bool
}

// Init sets the defaults of s, and returns an error that lists every invalid field.
func (s *Server) Init() error {
	var errs []error
	if s.Middleware == nil {
		errs = append(errs, errors.New("Config.Middleware is required"))
	}
	if s.Scope == nil {
		errs = append(errs, errors.New("Config.Scope is required: it must return the caller's identity"))
	}
	if s.Protect == nil {
		s.Protect = isProtectedByDefault
	}
	return errors.Join(errs...)
}

// A Call is an adapter's description of one unary call.
type Call struct {
	Method       string                        // such as "/shop.Shop/Order"
	Schema       protoreflect.MethodDescriptor // optional
	Session      any                           // optional; see [idempotency.RPC.Session]
	Request      any                           // read only if the call has a key
	HeaderValues func(name string) []string

	// RunHandler calls the next handler. If keyed is false, only the result's
	// Status and Err are read.
	RunHandler func(ctx context.Context, keyed bool) HandlerResult
	// ErrorToStatus returns the code and details of HandlerResult.Err. They differ
	// from HandlerResult.Status if the framework hides an error's code from clients.
	ErrorToStatus func(error) *status.Status
	// HasInnerInterceptor reports, after RunHandler, whether another interceptor may
	// have run between the adapter and the handler, and converted a panic to an error.
	HasInnerInterceptor func() bool
}

// A HandlerResult is the result of calling the next handler.
type HandlerResult struct {
	Response
	// Err is the error that the handler returned.
	Err error
	// FailedAfterSend is true if the handler sent its response message before it
	// returned Err, which is possible only in Connect v2.
	FailedAfterSend bool
}

// The values of [idempotency.RPC.KeyError].
var (
	errMultipleKeys = errors.New("it was sent more than once")
	errEmptyKey     = errors.New("it is empty")
	errNotProtobuf  = errors.New("this method cannot be protected, because its request is not a Protocol Buffers message of a known type")
	errStreaming    = errors.New("streaming calls cannot be protected, so they must be sent without a key")
)

// Serve either runs the call, or returns a replay or a rejection. It can also return
// a rejection after a run, and the adapter must then discard the handler's response.
func (s *Server) Serve(ctx context.Context, call *Call) (replay *Response, rejection *status.Status) {
	run := func(ctx context.Context) idempotency.Result { return s.runHandler(ctx, call) }
	decode := func(stored idempotency.Result) (err error) {
		replay, err = decodeResponse(stored.Data, call)
		return err
	}
	err := s.Middleware.Intercept(ctx, s.newRPC(ctx, call), run, decode)
	return replay, rejectionToStatus(err)
}

// CheckStream returns the rejection for a protected streaming call that has a key,
// and nil for any other streaming call.
func (s *Server) CheckStream(ctx context.Context, method string, keys []string) *status.Status {
	if len(keys) == 0 || !s.Protect(method) {
		return nil
	}
	rpc := idempotency.RPC{Name: method, KeyError: errStreaming}
	return rejectionToStatus(s.Middleware.Intercept(ctx, rpc, nil, nil))
}

func (s *Server) newRPC(ctx context.Context, call *Call) idempotency.RPC {
	rpc := idempotency.RPC{Name: call.Method, Session: call.Session}
	switch keys := call.HeaderValues(KeyHeader); {
	case len(keys) == 0:
	case len(keys) > 1:
		rpc.KeyError = errMultipleKeys
	case keys[0] == "":
		rpc.KeyError = errEmptyKey
	default:
		rpc.Key = keys[0]
		rpc.Scope = s.Scope(ctx)
		if s.PreviousScope != nil {
			rpc.PreviousScope = s.PreviousScope(ctx)
		}
		rpc.RequestID = findRequestID(call)
		rpc.Payload, rpc.KeyError = encodePayload(call.Request)
	}
	return rpc
}

func findRequestID(call *Call) string {
	for _, name := range [...]string{"x-request-id", "traceparent"} {
		if values := call.HeaderValues(name); len(values) > 0 {
			return values[0]
		}
	}
	return ""
}

// runHandler calls the next handler, and builds the [idempotency.Result] for every adapter.
func (s *Server) runHandler(ctx context.Context, call *Call) idempotency.Result {
	keyed := idempotency.Keyed(ctx)
	handlerResult := call.RunHandler(ctx, keyed)
	var result idempotency.Result
	if keyed {
		result.Data = handlerResult.encode()
	}
	if handlerResult.Status == nil {
		return result
	}

	result.Failed = true
	result.Inconclusive = handlerResult.FailedAfterSend
	failure := call.ErrorToStatus(handlerResult.Err)
	rejection := ParseRejection(failure) // from an inner interceptor or another server
	switch {
	case rejection == nil:
		result.Err = handlerResult.Err
		result.Inconclusive = result.Inconclusive || keyed && s.mayBeRecoveredPanic(call, failure)
	case mayFollowEffect(rejection):
		result.Inconclusive = true
	}
	// Any other rejection had no effect. It is not passed as Err, because the code
	// UNAVAILABLE of ErrStoreUnavailable would leave the outcome unknown.
	return result
}

// mayBeRecoveredPanic reports whether an inner interceptor may have converted a panic to failure.
func (s *Server) mayBeRecoveredPanic(call *Call, failure *status.Status) bool {
	statusCode := code.Code(failure.GetCode())
	hasRecoveryCode := statusCode == code.Code_INTERNAL || statusCode == code.Code_UNKNOWN
	return hasRecoveryCode && !s.NoRecoveryInside && call.HasInnerInterceptor()
}
