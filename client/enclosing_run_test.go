package client_test

import (
	"context"
	"errors"
	"net"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/client"
	"github.com/idempotency/idempotency/idemtest"
)

var (
	failToDial            = failWith(&net.OpError{Op: "dial", Err: syscall.ECONNREFUSED})
	respondOutcomeUnknown = respondWithCode(http.StatusServiceUnavailable, "idempotency_outcome_unknown")
	respondRateLimited    = respondWith(http.StatusTooManyRequests, "")
)

func respondWithCode(status int, code string) roundTripFunc {
	return respondWith(status, `{"code":"`+code+`"}`)
}

// expectKeyReleased calls idempotency.Do twice with fn, and checks whether the second call runs it.
func expectKeyReleased(t *testing.T, expected bool, fn func(context.Context) error) {
	t.Helper()
	mw := idemtest.New(t, idempotency.Config{}).Middleware
	runCount := 0
	var err error
	for range 2 {
		_, _, err = idempotency.Do(t.Context(), mw, idempotency.Call{Scope: "shop", Key: "order", Name: "charge"}, func(ctx context.Context) (bool, error) {
			runCount++
			return true, fn(ctx)
		})
	}
	if (runCount == 2) != expected || errors.Is(err, idempotency.ErrOutcomeUnknown) == expected {
		t.Errorf("got %d runs and then error %v, expected released = %t", runCount, err, expected)
	}
}

func TestDialErrorDoesNotHideAnAttemptThatMayHaveRun(t *testing.T) {
	for name, test := range map[string]struct {
		firstAttempt roundTripFunc
		released     bool
	}{
		"a broken connection": {failWithReset, false},
		"a timeout":           {blockUntilCanceled, false},
		"in progress":         {respondInProgress, false},
		"a gateway timeout":   {respondWith(http.StatusGatewayTimeout, ""), false},
		"a rate limit":        {respondRateLimited, true},
		"a dial error":        {failToDial, true},
	} {
		runWithFakeClock(t, name, func(t *testing.T) {
			expectKeyReleased(t, test.released, func(context.Context) error {
				// The request lacks the run's context, so only the error determines the outcome.
				return sendRequest(newClient(t, client.Config{Base: newScriptedTransport(test.firstAttempt, failToDial)}), newPost(t)).err
			})
		})
	}
}

func TestGeneratedKeyOfAnInconclusiveCallIsNotReplacedByARerun(t *testing.T) {
	for name, test := range map[string]struct {
		attempts []roundTripFunc
		key      string
		released bool
	}{
		"broken connections":                     {attempts: []roundTripFunc{failWithReset}},
		"outcome unknown":                        {attempts: []roundTripFunc{respondOutcomeUnknown}},
		"response unavailable":                   {attempts: []roundTripFunc{respondWithCode(http.StatusGone, "idempotency_response_unavailable")}},
		"in progress":                            {attempts: []roundTripFunc{respondInProgress}},
		"rate limits after a broken connection":  {attempts: []roundTripFunc{failWithReset, respondRateLimited}},
		"a decline after a broken connection":    {attempts: []roundTripFunc{failWithReset, respondWith(http.StatusPaymentRequired, "")}, released: true},
		"rate limits":                            {attempts: []roundTripFunc{respondRateLimited}, released: true},
		"dial errors":                            {attempts: []roundTripFunc{failToDial}, released: true},
		"outcome unknown, with the caller's key": {attempts: []roundTripFunc{respondOutcomeUnknown}, key: "order-7", released: true},
	} {
		runWithFakeClock(t, name, func(t *testing.T) {
			expectKeyReleased(t, test.released, func(ctx context.Context) error {
				req := newPost(t).WithContext(ctx)
				if test.key != "" {
					req.Header.Set(keyHeader, test.key)
				}
				sendRequest(newClient(t, client.Config{Base: newScriptedTransport(test.attempts...), MaxTries: 3}), req)
				return errors.New("the charge failed")
			})
		})
	}
}

func TestDeclineAfterLostResponseReleasesKey(t *testing.T) {
	var attemptCount atomic.Int64
	bank := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		if attemptCount.Add(1) == 1 {
			panic(http.ErrAbortHandler)
		}
		w.WriteHeader(http.StatusPaymentRequired)
	}))
	defer bank.Close()
	expectKeyReleased(t, true, func(ctx context.Context) error {
		req, _ := http.NewRequestWithContext(ctx, http.MethodPost, bank.URL, nil)
		if err := sendRequest(newClient(t, client.Config{Base: bank.Client().Transport}), req).err; err != nil {
			t.Error(err)
		}
		return errors.New("the card was declined")
	})
}
