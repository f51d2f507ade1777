package protorpc

import (
	"context"
	"errors"
	"io"
	"net"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/genproto/googleapis/rpc/code"
	"google.golang.org/genproto/googleapis/rpc/status"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/contrib/internal/testing/adaptertest"
)

func TestRejectionsRoundTripThroughStatus(t *testing.T) {
	for rejection, expected := range map[*idempotency.Error]code.Code{
		idempotency.ErrInProgress:          code.Code_UNAVAILABLE,
		idempotency.ErrStoreUnavailable:    code.Code_UNAVAILABLE,
		idempotency.ErrConflict:            code.Code_INVALID_ARGUMENT,
		idempotency.ErrInvalidKey:          code.Code_INVALID_ARGUMENT,
		idempotency.ErrKeyRequired:         code.Code_INVALID_ARGUMENT,
		idempotency.ErrCallerUnknown:       code.Code_PERMISSION_DENIED,
		idempotency.ErrOutcomeUnknown:      code.Code_UNKNOWN,
		idempotency.ErrResponseUnavailable: code.Code_DATA_LOSS,
		idempotency.ErrMisconfigured:       code.Code_INTERNAL,
	} {
		sent := *rejection
		sent.Differs = "payload"
		sent.RetryAfter = time.Second
		failure := rejectionToStatus(&sent)
		got := ParseRejection(failure)
		adaptertest.ExpectEqual(t, rejection.Code, []any{code.Code(failure.Code), got.Code, got.Retryable, got.Differs, got.RetryAfter},
			[]any{expected, rejection.Code, rejection.Retryable, sent.Differs, sent.RetryAfter})
	}
}

func TestRetryAttemptCount(t *testing.T) {
	newInProgressStatus := func(retryDelay time.Duration) *status.Status {
		rejection := *idempotency.ErrInProgress
		rejection.RetryAfter = retryDelay
		return rejectionToStatus(&rejection)
	}
	unavailable := &status.Status{Code: int32(code.Code_UNAVAILABLE)}
	for name, test := range map[string]struct {
		failure              *status.Status
		replayed             bool
		expectedAttemptCount int
	}{
		"a success":                      {nil, false, 1},
		"an unavailable server":          {unavailable, false, 4},
		"an attempt that timed out":      {&status.Status{Code: int32(code.Code_DEADLINE_EXCEEDED)}, false, 4},
		"a replayed failure":             {unavailable, true, 1},
		"an internal error":              {&status.Status{Code: int32(code.Code_INTERNAL)}, false, 1},
		"an unknown outcome":             {rejectionToStatus(idempotency.ErrOutcomeUnknown), false, 1},
		"delays that reach the deadline": {newInProgressStatus(50 * time.Second), false, 3},
		"a delay above maxRetryDelay":    {newInProgressStatus(61 * time.Second), false, 1},
	} {
		synctest.Test(t, func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
			defer cancel()
			attemptCount := 0
			_ = (&Client{MaxTries: 4}).Retry(ctx, func(context.Context) AttemptResult {
				attemptCount++
				return AttemptResult{Status: test.failure, Replayed: test.replayed}
			})
			adaptertest.ExpectEqual(t, name, attemptCount, test.expectedAttemptCount)
			adaptertest.RequireNoError(t, ctx.Err())
		})
	}
}

func TestRetryDefaultLimits(t *testing.T) {
	var (
		inProgress  = AttemptResult{Err: idempotency.ErrInProgress, Status: rejectionToStatus(idempotency.ErrInProgress)}
		unavailable = AttemptResult{Err: io.ErrUnexpectedEOF, Status: &status.Status{Code: int32(code.Code_UNAVAILABLE)}}
	)
	for name, test := range map[string]struct {
		repeatedAttempts       []AttemptResult // until the call has run for callDuration
		callDuration           time.Duration
		expectedErr            error
		minElapsed, maxElapsed time.Duration
	}{
		"a slow call":                  {[]AttemptResult{inProgress}, 9 * time.Minute, nil, 9 * time.Minute, 9*time.Minute + 8*time.Second},
		"a call that exceeds the wait": {[]AttemptResult{inProgress}, time.Hour, inProgress.Err, 10 * time.Minute, 10*time.Minute + 8*time.Second},
		"failures during a slow call":  {[]AttemptResult{unavailable, inProgress}, 9 * time.Minute, nil, 9 * time.Minute, 9*time.Minute + 8*time.Second},
		"only failures":                {[]AttemptResult{unavailable}, time.Hour, unavailable.Err, 10 * time.Second, time.Minute},
	} {
		synctest.Test(t, func(t *testing.T) {
			startTime, attemptCount := time.Now(), 0
			c := new(Client)
			adaptertest.RequireNoError(t, c.Init())
			err := c.Retry(t.Context(), func(context.Context) AttemptResult {
				if time.Since(startTime) >= test.callDuration {
					return AttemptResult{}
				}
				attemptCount++
				return test.repeatedAttempts[attemptCount%len(test.repeatedAttempts)]
			})
			if elapsed := time.Since(startTime); !errors.Is(err, test.expectedErr) || elapsed < test.minElapsed || elapsed > test.maxElapsed {
				t.Errorf("%s: got %v after %v, expected %v after %v to %v", name, err, elapsed, test.expectedErr, test.minElapsed, test.maxElapsed)
			}
		})
	}
}

func TestRetryReturnsErrorOfLastAttemptThatMayHaveRun(t *testing.T) {
	unavailable := &status.Status{Code: int32(code.Code_UNAVAILABLE)}
	var (
		brokenConnection = AttemptResult{Err: io.ErrUnexpectedEOF, Status: unavailable}
		dialFailure      = AttemptResult{Err: &net.OpError{Op: "dial", Err: errors.New("refused")}, Status: unavailable}
		storeUnavailable = AttemptResult{Err: idempotency.ErrStoreUnavailable, Status: rejectionToStatus(idempotency.ErrStoreUnavailable)}
		notFound         = AttemptResult{Err: errors.New("not found"), Status: &status.Status{Code: int32(code.Code_NOT_FOUND)}}
	)
	for name, test := range map[string]struct {
		attempts      []AttemptResult
		expectedIndex int
	}{
		"dial errors after a broken connection": {[]AttemptResult{brokenConnection, dialFailure, dialFailure}, 0},
		"a store outage around one":             {[]AttemptResult{storeUnavailable, brokenConnection, storeUnavailable}, 1},
		"no attempt ran":                        {[]AttemptResult{dialFailure, storeUnavailable}, 1},
		"a final error":                         {[]AttemptResult{brokenConnection, notFound}, 1},
		"a success":                             {[]AttemptResult{brokenConnection, {}}, 1},
	} {
		synctest.Test(t, func(t *testing.T) {
			attemptCount := 0
			err := (&Client{MaxTries: len(test.attempts)}).Retry(t.Context(), func(context.Context) AttemptResult {
				attemptCount++
				return test.attempts[attemptCount-1]
			})
			adaptertest.ExpectEqual(t, name, err, test.attempts[test.expectedIndex].Err)
		})
	}
}
func TestBackendRejectionAfterAPossibleEffectDoesNotReleaseTheCallersKey(t *testing.T) {
	for rejection, expectedRunCount := range map[*idempotency.Error]int{
		idempotency.ErrOutcomeUnknown: 1, idempotency.ErrResponseUnavailable: 1, idempotency.ErrInProgress: 1,
		idempotency.ErrStoreUnavailable: 2, idempotency.ErrConflict: 2,
	} {
		mw := adaptertest.NewMiddleware(t, idempotency.Config{})
		runCount := 0
		for range 2 {
			_, _, _ = idempotency.Do(t.Context(), mw, idempotency.Call{Scope: "shop", Key: "order", Name: "charge"}, func(ctx context.Context) (bool, error) {
				runCount++
				return true, (&Client{MaxTries: 1}).Retry(ctx, func(context.Context) AttemptResult {
					return AttemptResult{Err: errors.New("rejected"), Status: rejectionToStatus(rejection)}
				})
			})
		}
		adaptertest.ExpectEqual(t, "run count after "+rejection.Code, runCount, expectedRunCount)
	}
}
