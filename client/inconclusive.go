package client

import (
	"errors"
	"fmt"
	"net"

	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/internal/failure"
)

// This file handles a call that fails although it may have had its effect. If the caller is
// itself a handler behind the middleware, such a failure must not release that handler's key.

// findInconclusiveError describes result if it is a failure that may have followed the effect.
// Otherwise it returns nil.
func (c *call) findInconclusiveError(result *attemptResult) error {
	switch {
	case result.err != nil:
		if isConnectError(result.err) || isPermanentError(c.req, result.err) {
			return nil
		}
		return result.err
	case result.inProgress, failure.IsAmbiguousStatus(result.resp.StatusCode),
		result.errorCode == codeOutcomeUnknown, result.errorCode == codeResponseUnavailable:
		return fmt.Errorf("status %d", result.resp.StatusCode)
	}
	return nil
}

// reportInconclusiveResult takes the last result of a keyed call, and returns the call's error.
func (c *call) reportInconclusiveResult(result *attemptResult) error {
	isLastInconclusive := c.findInconclusiveError(result) != nil
	// A final response, such as a 402, also determines the outcome of the earlier attempts.
	isEarlierInconclusive := c.inconclusiveErr != nil && (result.err != nil || result.retryable)
	if c.isKeyGenerated && (isLastInconclusive || isEarlierInconclusive) {
		engine.MarkFailureAmbiguous(c.req.Context()) // a rerun of the handler would generate another key
	}
	if result.err != nil && isEarlierInconclusive && !isLastInconclusive {
		return fmt.Errorf("%v; an earlier attempt may have taken effect: %w", result.err, c.inconclusiveErr) //nolint:errorlint // a wrapped dial error would imply that nothing was sent
	}
	return result.err
}

// isConnectError reports whether err occurred before a connection was established.
func isConnectError(err error) bool {
	_, isDNSError := errors.AsType[*net.DNSError](err)
	networkErr, isNetworkError := errors.AsType[*net.OpError](err)
	return isDNSError || isNetworkError && (networkErr.Op == "dial" || networkErr.Op == "proxyconnect")
}
