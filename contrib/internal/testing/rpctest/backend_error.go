package rpctest

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/contrib/internal/testing/adaptertest"
	"github.com/idempotency/idempotency/internal/testing/ruletest"
	"github.com/idempotency/idempotency/store"
)

// A Framework is the fixture for the tests of errors that a handler gets from its backend.
type Framework struct {
	// StartService starts a server that calls handler behind the adapter for mw. The returned
	// function calls it with a constant key, through the adapter's client interceptor.
	StartService func(t *testing.T, mw *idempotency.Middleware, maxAttempts int, handler func(context.Context) error) (call func() error)
	// ParseRejection is the adapter's Refusal.
	ParseRejection func(error) *idempotency.Error
	// IsNotFound tests the code of an error, as a handler would.
	IsNotFound func(error) bool
	// These are errors with the framework's codes.
	Unavailable, DeadlineExceeded, NotFound error
}

// RunBackendErrorTests checks which errors release a key, in an RPC handler and in a step.
func (f Framework) RunBackendErrorTests(t *testing.T) {
	t.Run("handler", f.testHandlerErrors)
	t.Run("step", f.testStepErrors)
	t.Run("recorded step failure", f.testRecordedStepFailure)
}

// callBackend returns the error that a client receives from a server whose handler returns err.
func (f Framework) callBackend(t *testing.T, err error) error {
	return f.StartService(t, adaptertest.NewMiddleware(t, idempotency.Config{}), 1, func(context.Context) error { return err })()
}

// An unwritableStore fails every write.
type unwritableStore struct{ store.Store }

func (unwritableStore) Swap(context.Context, store.Write) (store.Record, bool, error) {
	return store.Record{}, false, store.ErrNotApplied
}

// newRejections returns the errors that a client receives from a server that rejects its call.
func (f Framework) newRejections(t *testing.T) (storeUnavailable, inProgress, outcomeUnknown error) {
	mw := adaptertest.NewMiddleware(t, idempotency.Config{Store: unwritableStore{adaptertest.NewStore(t)}})
	storeUnavailable = f.StartService(t, mw, 1, nil)()

	var call func() error
	duplicateErr := make(chan error, 1)
	call = f.StartService(t, adaptertest.NewMiddleware(t, idempotency.Config{}), 1, func(context.Context) error {
		duplicateErr <- call()
		return f.DeadlineExceeded
	})
	_ = call()
	inProgress = <-duplicateErr
	outcomeUnknown = call()

	adaptertest.ExpectEqual(t, "rejection codes",
		[]string{f.ParseRejection(storeUnavailable).Code, f.ParseRejection(inProgress).Code, f.ParseRejection(outcomeUnknown).Code},
		[]string{idempotency.ErrStoreUnavailable.Code, idempotency.ErrInProgress.Code, idempotency.ErrOutcomeUnknown.Code})
	return storeUnavailable, inProgress, outcomeUnknown
}

func (f Framework) testHandlerErrors(t *testing.T) {
	storeUnavailable, inProgress, outcomeUnknown := f.newRejections(t)
	callOmitting := f.StartService(t, adaptertest.NewMiddleware(t, idempotency.Config{}), 1, func(ctx context.Context) error {
		idempotency.Omit(ctx)
		return f.NotFound
	})
	_ = callOmitting()
	for name, test := range map[string]struct {
		err                    error
		callsRelease, released bool
	}{
		"a local Unavailable":                {err: f.Unavailable},
		"the backend's Unavailable":          {err: f.callBackend(t, f.Unavailable)},
		"the backend's DeadlineExceeded":     {err: f.callBackend(t, f.DeadlineExceeded)},
		"the backend's in progress":          {err: inProgress},
		"the backend's outcome unknown":      {err: outcomeUnknown},
		"the backend's response unavailable": {err: callOmitting()},
		"a timeout":                          {err: context.DeadlineExceeded},
		"a connection reset":                 {err: &net.OpError{Op: "read", Err: syscall.ECONNRESET}},
		"a truncated response":               {err: io.ErrUnexpectedEOF},
		"a dial error":                       {err: &net.OpError{Op: "dial", Err: context.DeadlineExceeded}, released: true},
		"the backend's NotFound":             {err: f.callBackend(t, f.NotFound), released: true},
		"the backend's store unavailable":    {err: storeUnavailable, released: true},
		"Unavailable, with Release":          {err: f.Unavailable, callsRelease: true, released: true},
	} {
		for form, err := range map[string]error{"bare": test.err, "wrapped": fmt.Errorf("calling the bank: %w", test.err)} {
			t.Run(name+"/"+form, func(t *testing.T) {
				t.Parallel()
				maxAttempts := 2
				if f.ParseRejection(err) != nil {
					maxAttempts = 1 // a retry would wait for the rejection's RetryInfo
				}
				var debitCount atomic.Int32
				call := f.StartService(t, adaptertest.NewMiddleware(t, idempotency.Config{}), maxAttempts, func(ctx context.Context) error {
					debitCount.Add(1)
					if test.callsRelease {
						idempotency.Release(ctx)
					}
					return err
				})
				_ = call()
				rejection := f.ParseRejection(call())
				adaptertest.ExpectEqual(t, "retry gets outcome unknown", rejection != nil && rejection.Is(idempotency.ErrOutcomeUnknown), !test.released)
				adaptertest.ExpectEqual(t, "ran again", debitCount.Load() > 1, test.released)
			})
		}
	}
}

// runStep runs a step that increments runCount and returns err.
func runStep(r *http.Request, name string, runCount *int, err error) error {
	_, err = idempotency.Step(r.Context(), name, func(context.Context) (bool, error) {
		*runCount++
		return true, err
	})
	return err
}

func (f Framework) testStepErrors(t *testing.T) {
	for backendErr, expectedRetry := range map[error]string{f.Unavailable: ruletest.OutcomeUnknown, f.DeadlineExceeded: ruletest.OutcomeUnknown, f.NotFound: "500"} {
		received := f.callBackend(t, backendErr)
		for _, err := range []error{backendErr, received, fmt.Errorf("calling the bank: %w", received)} {
			runCount := 0
			app := adaptertest.NewMiddleware(t, idempotency.Config{}).Handler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				http.Error(w, runStep(r, "debit", &runCount, err).Error(), http.StatusInternalServerError)
			}))
			adaptertest.PostOrder(app, "key").Expect(t, "500")
			adaptertest.PostOrder(app, "key").Expect(t, expectedRetry)
			adaptertest.ExpectEqual(t, "ran again after "+err.Error(), runCount > 1, expectedRetry == "500")
		}
	}
}

// The handler selects a fallback by the first step's error, and a retry must not take the other branch.
func (f Framework) testRecordedStepFailure(t *testing.T) {
	received := f.callBackend(t, f.NotFound)
	for name, test := range map[string]struct {
		selectsFallback func(error) bool
		expectedRetry   string
	}{
		"errors.Is": {func(err error) bool { return errors.Is(err, received) }, "200"},
		// A recorded error has lost its code, so Step rejects the other branch.
		"the error's code": {f.IsNotFound, "500"},
	} {
		t.Run(name, func(t *testing.T) {
			var primaryCount, fallbackCount, otherBranchCount, attemptCount int
			app := adaptertest.NewMiddleware(t, idempotency.Config{}).Handler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				attemptCount++
				err := runStep(r, "primary", &primaryCount, received)
				adaptertest.ExpectEqual(t, "message", err, received)
				if test.selectsFallback(err) {
					err = runStep(r, "fallback", &fallbackCount, nil)
				} else {
					err = runStep(r, "other branch", &otherBranchCount, nil)
				}
				if err != nil || attemptCount == 1 {
					w.WriteHeader(http.StatusInternalServerError)
				}
			}))
			adaptertest.PostOrder(app, "key").Expect(t, "500")
			adaptertest.PostOrder(app, "key").Expect(t, test.expectedRetry)
			adaptertest.ExpectEqual(t, "run counts", []int{primaryCount, fallbackCount, otherBranchCount}, []int{1, 1, 0})
		})
	}
}
