package protorpc

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/cenkalti/backoff/v7"
	"google.golang.org/genproto/googleapis/rpc/code"
	"google.golang.org/genproto/googleapis/rpc/status"

	"github.com/idempotency/idempotency"
)

const (
	// These apply if Client.MaxTries is 0.
	defaultMaxFailures = 10 // since the last "in progress"
	inProgressTimeout  = 10 * time.Minute

	// maxBackoff bounds how long after a slow call's end its result is fetched, before jitter.
	maxBackoff = 5 * time.Second
	// maxRetryDelay is the longest delay in a server's RetryInfo that Retry accepts.
	maxRetryDelay = time.Minute
)

// errResponseLost is an ambiguous error for [idempotency.ReportError], which does not recognize
// a server's rejection: its code may be UNKNOWN or DATA_LOSS.
var errResponseLost = io.ErrUnexpectedEOF

// A Client retries calls. It has the same fields as each adapter's ClientConfig,
// where they are documented.
type Client struct {
	Protect    func(method string) bool
	TryTimeout time.Duration
	MaxTries   int
}

// Init sets the defaults of c, and returns an error that lists every invalid field.
func (c *Client) Init() error {
	var errs []error
	if c.TryTimeout < 0 {
		errs = append(errs, fmt.Errorf("ClientConfig.TryTimeout must not be negative, got %v", c.TryTimeout))
	}
	if c.MaxTries < 0 {
		errs = append(errs, fmt.Errorf("ClientConfig.MaxTries must not be negative, got %d", c.MaxTries))
	}
	if c.Protect == nil {
		c.Protect = isProtectedByDefault
	}
	return errors.Join(errs...)
}

// An AttemptResult is the result of sending a call once.
type AttemptResult struct {
	Err      error
	Status   *status.Status // of Err; nil for a success
	Replayed bool           // the server marked the response as a replay
}

// neverRan reports whether the attempt failed to connect, or found the server's store unavailable.
func (r *AttemptResult) neverRan() bool {
	if rejection := ParseRejection(r.Status); rejection != nil {
		return rejection.Is(idempotency.ErrStoreUnavailable)
	}
	networkErr, ok := errors.AsType[*net.OpError](r.Err)
	return ok && networkErr.Op == "dial"
}

func (r *AttemptResult) isInProgress() bool {
	rejection := ParseRejection(r.Status)
	return rejection != nil && rejection.Is(idempotency.ErrInProgress)
}

// An AttemptFunc sends a call once.
type AttemptFunc func(context.Context) AttemptResult

// Retry calls attempt until its response is final, a limit is reached, or ctx
// would expire before the next attempt. It returns the error of the last attempt that may
// have run: a later attempt's dial error would imply that the whole call had no effect.
//
// If the server reports an earlier run, a failure of the handler or step that ctx belongs to
// leaves the outcome unknown, because a rerun could send the call with a new key.
func (c *Client) Retry(ctx context.Context, attempt AttemptFunc) error {
	delays := backoff.NewExponentialBackOff()
	delays.MaxInterval = maxBackoff
	startTime, failureCount := time.Now(), 0
	var reported AttemptResult
	for attemptCount := 1; ; attemptCount++ {
		result := c.runAttempt(ctx, attempt)
		if result.Status == nil || result.Replayed {
			return result.Err
		}
		if attemptCount == 1 || reported.neverRan() || !result.neverRan() {
			reported = result
		}
		failureCount++
		isLast := attemptCount == c.MaxTries
		switch {
		case c.MaxTries > 0:
		case result.isInProgress():
			failureCount = 0
			isLast = time.Since(startTime) >= inProgressTimeout
		default:
			isLast = failureCount == defaultMaxFailures
		}
		if isLast || !waitForRetry(ctx, result.Status, delays.NextBackOff()) {
			if mayFollowEffect(ParseRejection(reported.Status)) {
				idempotency.ReportError(ctx, errResponseLost)
			}
			return reported.Err
		}
	}
}

// waitForRetry waits for at least minDelay, and reports whether to send another attempt after failure.
func waitForRetry(ctx context.Context, failure *status.Status, minDelay time.Duration) bool {
	rejection, serverDelay := parseDetails(failure)
	if !hasRetryableCode(failure) || rejection != nil && !rejection.Retryable || serverDelay > maxRetryDelay {
		return false
	}
	delay := max(serverDelay, minDelay)
	if deadline, ok := ctx.Deadline(); ok && time.Until(deadline) <= delay {
		return false
	}
	select {
	case <-time.After(delay):
		return true
	case <-ctx.Done():
		return false
	}
}

func hasRetryableCode(failure *status.Status) bool {
	statusCode := code.Code(failure.GetCode())
	return statusCode == code.Code_UNAVAILABLE || statusCode == code.Code_DEADLINE_EXCEEDED
}

func (c *Client) runAttempt(ctx context.Context, attempt AttemptFunc) AttemptResult {
	if c.TryTimeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, c.TryTimeout)
		defer cancel()
	}
	return attempt(ctx)
}
