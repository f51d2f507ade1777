package batch

import "time"

// A timeoutExtension lets batches run past their callers' deadlines, for a period
// after a batch has missed its deadline. The callers still return by their deadlines.
//
// A timeout closes the batch's connection, and opening another costs the server far
// more than a batch does. On a slow server the next batch would therefore time out
// too, and the reconnections alone would keep the server overloaded. The timeout
// grows gradually, so that dead connections are still discarded quickly.
type timeoutExtension struct {
	isDisabled  bool
	minTimeout  time.Duration
	activeUntil time.Time
}

// getMinTimeout returns how long a batch that starts at now may run, regardless of
// its deadline. It is zero unless a batch has recently been late.
func (e *timeoutExtension) getMinTimeout(now time.Time) time.Duration {
	if e.isDisabled || !now.Before(e.activeUntil) {
		return 0
	}
	return e.minTimeout
}

// isActive reads the clock only if a batch has ever been late.
func (e *timeoutExtension) isActive() bool {
	return e.minTimeout > 0 && e.getMinTimeout(time.Now()) > 0
}

// recordLateBatch raises the minimum timeout to twice the duration of a batch that
// ended after its deadline, and at most to stallTimeout.
func (e *timeoutExtension) recordLateBatch(endTime time.Time, duration time.Duration) {
	e.minTimeout = max(e.getMinTimeout(endTime), min(2*duration, stallTimeout))
	e.activeUntil = endTime.Add(2 * stallTimeout) // outlasts the longest batch that can be in flight
}
