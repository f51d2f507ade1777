package client

import (
	"mime"
	"net/http"
	"strings"
)

// The error codes that imply an earlier execution.
const (
	codeInProgress          = "idempotency_in_progress"
	codeKeyInUse            = "idempotency_key_in_use" // Stripe's "in progress"
	codeOutcomeUnknown      = "idempotency_outcome_unknown"
	codeResponseUnavailable = "idempotency_response_unavailable"
)

// isRetryableResponse is the built-in retry decision for an error response. Explicit
// advice from the server takes precedence over the error code, and that over the status.
func isRetryableResponse(resp *http.Response, hints retryHints, keySent bool) bool {
	if hasReplayHeader(resp) {
		return false // A retry would get the same stored error, even if that advises a retry.
	}
	if retryable, ok := findRetryAdvice(resp.Header, hints); ok {
		return retryable
	}
	switch hints.Code {
	case codeInProgress, codeKeyInUse:
		return true
	case "idempotency_conflict", "idempotency_key_already_used", codeOutcomeUnknown:
		return false
	}
	switch resp.StatusCode {
	case http.StatusRequestTimeout, http.StatusLocked, http.StatusTooManyRequests,
		http.StatusBadGateway, http.StatusServiceUnavailable, http.StatusGatewayTimeout:
		return true
	case 520, 521, 522, 523, 524, 529: // a CDN got no valid response from its origin, or the service is overloaded
		return true
	case http.StatusConflict:
		return resp.Header.Get("Retry-After") != "" || keySent && hints.Code == "" && isIETFError(resp.Header)
	}
	return false
}

// isInProgressResponse reports whether resp shows that an earlier attempt with the same
// key is still running. A 409 without a code or retry advice does not, because it can
// be an application error that every attempt gets.
func isInProgressResponse(resp *http.Response, hints retryHints) bool {
	if resp.StatusCode == http.StatusConflict && hints.Code == "" {
		isRetryAdvised, _ := findRetryAdvice(resp.Header, hints)
		return isRetryAdvised || resp.Header.Get("Retry-After") != ""
	}
	return hints.Code == codeInProgress || hints.Code == codeKeyInUse || resp.StatusCode == http.StatusLocked
}

// findRetryAdvice returns the server's explicit advice, if there is any.
func findRetryAdvice(header http.Header, hints retryHints) (retryable, ok bool) {
	for _, retryHint := range []string{
		header.Get("X-Should-Retry"),
		header.Get("Stripe-Should-Retry"),
		header.Get("Transient-Error"),
		string(hints.Retryable),
		string(hints.Retry),
	} {
		if retryable, ok := parseBoolHint(retryHint); ok {
			return retryable, true
		}
	}
	return false, false
}

// isIETFError reports whether header belongs to either error format of the IETF
// draft. The draft's 409 "in progress" has no other distinguishing feature.
func isIETFError(header http.Header) bool {
	links := strings.Join(header.Values("Link"), ",")
	return getMediaType(header) == "application/problem+json" || strings.Contains(normalizeValue(links), "describedby")
}

func getMediaType(header http.Header) string {
	mediaType, _, _ := mime.ParseMediaType(header.Get("Content-Type"))
	return mediaType
}
