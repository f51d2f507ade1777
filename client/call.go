package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"time"

	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/internal/outbound"
)

// A call is the state that all attempts of one request share.
type call struct {
	cfg          *Config
	req          *http.Request // a copy of the caller's request
	key          string        // as Key returns it, before QuoteKey applies; empty if there is none
	keySent      bool          // whether the header of req contains key
	attemptCount int
	checkpoint   *checkpoint // non-nil once the caller has a resumableBody

	isKeyGenerated  bool  // the caller's request has no key header
	inconclusiveErr error // of the latest retried attempt that may have had the effect
}

// prepareRequest selects the key, and sets c.req to a copy of req that has it.
func (c *call) prepareRequest(req *http.Request) error {
	header, keyValues := splitHeader(req.Header, c.cfg.Header)
	key, err := selectKey(c.cfg, req, keyValues)
	if err != nil {
		return err
	}
	c.key = key
	c.isKeyGenerated = len(keyValues) == 0

	// The GET that follows a 303 to a POST is a different request, so the key would conflict.
	c.keySent = key != "" && getMethod(req) == getMethod(getOriginalRequest(req))
	if c.keySent {
		headerValue := key
		if c.cfg.QuoteKey {
			headerValue, err = quoteKey(key)
			if err != nil {
				return err
			}
		}
		header[c.cfg.Header] = []string{headerValue}
	}
	ctx := context.WithValue(req.Context(), contextKey{}, key)
	if c.keySent && engine.RunFromContext(ctx) != nil {
		ctx = outbound.WithoutTracking(ctx) // reportInconclusiveResult knows whether a retry has resolved a lost response
	}
	c.req = req.WithContext(ctx)
	c.req.Header = header
	return nil
}

// sendWithRetries returns the response or the error of the last attempt.
func (c *call) sendWithRetries() (*http.Response, error) {
	schedule := newRetrySchedule(c.cfg)
	result := c.retryUntilFinal(sendAttempt(c, c.req.Body), &schedule)
	if c.keySent {
		result.err = c.reportInconclusiveResult(&result)
	}
	if result.err != nil {
		return nil, result.err
	}
	// Most error responses are not stored, so their retry would run the request again.
	isSuccess := result.resp.StatusCode < http.StatusMultipleChoices
	if body, isStreamed := result.resp.Body.(*streamedBody); isStreamed && isSuccess && c.keySent {
		result.resp.Body = newResumableBody(c, result.resp, body)
	}
	return result.resp, nil
}

// retryUntilFinal sends further attempts while result is retryable and schedule allows
// them, and returns the last result.
func (c *call) retryUntilFinal(result attemptResult, schedule *retrySchedule) attemptResult {
	for result.retryable && c.isIdempotent() {
		delay, ok := schedule.planRetry(result, c.attemptCount)
		if !ok || c.exceedsDeadline(delay) {
			break
		}
		body, err := c.rewindBody()
		if err != nil {
			if result.err != nil {
				result.err = fmt.Errorf("%w; not retried: %w", result.err, err)
			}
			break
		}
		c.inconclusiveErr = cmp.Or(c.findInconclusiveError(&result), c.inconclusiveErr)
		if result.resp != nil {
			closeBody(result.resp.Body)
		}
		if err := c.waitForDelay(delay); err != nil {
			closeBody(body)
			return attemptResult{err: err}
		}
		result = sendAttempt(c, body)
	}
	return result
}

// rewindBody returns the request body for another attempt.
func (c *call) rewindBody() (io.ReadCloser, error) {
	if !hasBody(c.req) {
		return c.req.Body, nil
	}
	return c.req.GetBody()
}

func (c *call) exceedsDeadline(delay time.Duration) bool {
	deadline, ok := c.req.Context().Deadline()
	return ok && delay >= time.Until(deadline)
}

// isIdempotent reports whether a retry cannot have a second effect.
func (c *call) isIdempotent() bool {
	switch getMethod(c.req) {
	case http.MethodGet, http.MethodHead, http.MethodOptions:
		return true
	}
	return c.keySent
}

// waitForDelay returns an error if the request is canceled before delay has elapsed.
func (c *call) waitForDelay(delay time.Duration) error {
	ctx := c.req.Context()
	select {
	case <-time.After(delay):
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-c.req.Cancel: //nolint:staticcheck // Deprecated, but net/http still supports it.
		return errors.New("request canceled")
	}
}

func (c *call) wrapError(err error) error {
	return &Error{Key: c.key, Tries: c.attemptCount, Err: err}
}
