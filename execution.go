package idempotency

import (
	"net/http"

	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/internal/failure"
	"github.com/idempotency/idempotency/internal/httprequest"
	"github.com/idempotency/idempotency/internal/httpresponse"
	"github.com/idempotency/idempotency/internal/record"
)

// An execution calls the handler of a claimed request, and reports its result to
// the engine. It implements [httpresponse.Execution].
type execution struct {
	*engine.Run
	exchange      *exchange
	recorder      httpresponse.Recorder
	isFinalized   bool
	flushedResult *engine.HandlerResult // set if the run was finalized by OnCompleteFlush
}

// executeHandler finalizes run however the handler ends. A panic propagates with
// its original stack.
func executeHandler(x *exchange, run *engine.Run) {
	e := &execution{Run: run, exchange: x}
	e.recorder.Init(x.responder.w, x.request.Original, &x.middleware.responseOptions, e)
	defer e.recorder.Close()
	defer run.Publication.Close()
	defer x.request.ReleaseClone()

	panicked := true
	defer func() { e.finishResponse(panicked) }()
	e.recorder.Serve(x.next, e.newHandlerRequest())
	panicked = false
}

func (e *execution) newHandlerRequest() *http.Request {
	ctx, request := e.Context(), &e.exchange.request
	if !e.CanBeRetried() {
		return request.Clone(ctx)
	}
	if e.IsKeyed() && request.Original.ContentLength == 0 {
		ctx = httprequest.WithResendGuard(ctx)
	}
	clone := request.Clone(ctx)
	clone.Header = httpresponse.RestrictAcceptEncoding(clone.Header)
	return clone
}

// finishResponse records the outcome, and only then sends the remainder of the
// handler's response, or a rejection in its place.
func (e *execution) finishResponse(panicked bool) {
	x := e.exchange
	if e.isFinalized {
		e.finishAfterEarlyFinalization()
		return
	}
	result, rejection := e.finalizeAndClose(panicked)
	switch {
	case panicked: // the middleware that recovers the panic may write a response
		if rejection == nil {
			e.recorder.Send(result.Kind == engine.Success || result.Final)
		}
	case rejection != nil && e.recorder.HasStartedSending():
		httpresponse.Abort(x.responder.w)
	case rejection != nil:
		x.responder.writeRejection(x.request.Original, x.middleware.newError(rejection))
	case result.Status == 0: // interrupted, or wrapped by Echo; net/http would send an empty 200
		x.responder.writeRejection(x.request.Original, x.middleware.newError(ErrOutcomeUnknown))
	case !e.recorder.Send(false):
		httpresponse.Abort(x.responder.w)
	}
}

// finishAfterEarlyFinalization handles what a handler did after it had completed its response.
func (e *execution) finishAfterEarlyFinalization() {
	defer e.Close()
	if e.flushedResult == nil { // hijacked
		return
	}
	hasTrailers := e.recorder.Finish()
	if hasTrailers || e.IsResponseWithheld() {
		e.flushedResult.Response = e.encodeCompleteResponse()
		e.AmendResponse(e.flushedResult)
	}
	e.recorder.Send(false)
}

func (e *execution) encodeCompleteResponse() []byte {
	encoded, complete := e.recorder.Encode()
	if !complete {
		return nil
	}
	return encoded
}

func (e *execution) finalizeAndClose(panicked bool) (result engine.HandlerResult, rejection *engine.Rejection) {
	defer e.Close()
	defer func() { rejection = e.finalizeRun(&result, false) }() // with NoResult, if a dialect hook panics
	switch x := e.exchange; {
	case panicked || e.recorder.Status() != 0:
	case isWrappedByEcho(x.responder.w):
		_ = x.middleware.engine.Reporter.RejectMisconfigured(errEchoWrapper) // only logged: that rejection claims that there was no effect
	default:
		e.recorder.WriteDefaultStatus()
	}
	e.recorder.Finish()
	result = e.classifyResponse(panicked)
	return result, nil
}

func (e *execution) finalizeRun(result *engine.HandlerResult, handlerContinues bool) *engine.Rejection {
	e.isFinalized = true
	return e.exchange.middleware.finalizeRun(e.exchange.request.Original.Context(), e.Run, result, handlerContinues)
}

// classifyResponse converts the recorded response to the engine's terms.
func (e *execution) classifyResponse(panicked bool) engine.HandlerResult {
	recorder := &e.recorder
	status := recorder.Status()
	result := engine.HandlerResult{Panicked: panicked, Truncated: recorder.IsTruncated(), Status: status}
	if status == 0 {
		return result
	}
	encoded, complete := recorder.Encode()
	if complete {
		result.Response = encoded
	}

	shouldStore := e.exchange.responder.dialect.shouldStore(status, encoded)
	if recorder.IsStatusImposed() {
		result.Kind = engine.NoResult
		return result
	}
	if shouldStore && status < http.StatusBadRequest {
		result.Kind = engine.Success
		return result
	}
	result.Kind = engine.Failure
	if failure.IsAmbiguousStatus(status) {
		result.Kind = engine.AmbiguousFailure
	}
	result.Final = shouldStore
	result.ServerError = status >= http.StatusInternalServerError
	result.RedirectFingerprint = e.fingerprintRedirect(status)
	return result
}

// fingerprintRedirect returns the fingerprint that the request will have when its
// client resends it, with its key, to the response's Location. It returns nil if the
// response is not a redirect.
func (e *execution) fingerprintRedirect(status int) *record.Fingerprint {
	location := e.recorder.Header().Get("Location")
	if status/100 != 3 || location == "" || !e.IsKeyed() {
		return nil
	}
	request := &e.exchange.request
	redirected, err := httprequest.FollowRedirect(request.Original, location)
	if err != nil {
		return nil
	}
	request.ReleaseClone() // Fingerprint.Func needs a new clone
	identity, err := e.exchange.middleware.fingerprinter.IdentifyRequest(request, redirected)
	if err != nil {
		return nil
	}
	return &identity.Fingerprint
}

// BeforeHeader implements [httpresponse.Execution].
func (e *execution) BeforeHeader(header http.Header, status int) {
	e.exchange.responder.annotateHeader(header, status)
}

// BeforeHijack implements [httpresponse.Execution]. It finalizes the run, because
// the handler can then complete its response without the recorder.
func (e *execution) BeforeHijack() {
	e.flushedResult = nil
	e.Publication.MarkDelivered()
	if !e.isFinalized {
		// A transactional route cannot be hijacked, so there is no commit that could fail.
		_ = e.finalizeRun(&engine.HandlerResult{Kind: engine.Success, Status: e.recorder.Status()}, true)
	}
}

// UpdateStream implements [httpresponse.Execution].
func (e *execution) UpdateStream(head, body []byte) {
	e.Run.UpdateStream(head, body)
	if e.Publication != nil && endsWithDoneEvent(body) {
		e.Publication.MarkDelivered()
	}
}

// OnCompleteFlush implements [httpresponse.Execution]. It stores a success immediately,
// so that the client need not wait for work that the handler does after responding.
func (e *execution) OnCompleteFlush() bool {
	result := e.classifyResponse(false)
	if !e.CanFinalizeEarly(&result) {
		return false
	}
	e.flushedResult = new(result)
	_ = e.finalizeRun(e.flushedResult, true) // CanFinalizeEarly excludes every cause of a rejection
	if len(result.Response) <= socketBufferBytes {
		e.Publication.MarkDelivered()
	}
	return true
}
