package client

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/url"
	"strconv"
	"strings"
)

// Error reports a request that received no complete response. Unless Tries is 0 the
// request may have taken effect, so repeat it only with the same key.
//
// If the last attempt failed to connect and an earlier one may have taken effect, Err wraps
// the error of that earlier attempt, because a dial error would imply that nothing was sent.
//
// When [http.Client.Timeout] expires, net/http replaces the Error with one that has
// only its message. [Key] still works on that error; [errors.As] does not.
type Error struct {
	Key   string // the request's key; empty if it had none
	Tries int    // the number of attempts passed to [Config.Base]
	Err   error  // the error that ended the last attempt, or the delay after it
}

// keyPrefix precedes the quoted key in an Error's message, for extractKey.
const keyPrefix = "client: idempotency key "

// Error includes the key, so that the operation can be resumed from a log line.
func (e *Error) Error() string {
	prefix := "client"
	if e.Key != "" {
		prefix = keyPrefix + strconv.Quote(e.Key)
	}
	if e.Tries == 0 {
		return fmt.Sprintf("%s: not sent: %v", prefix, e.Err)
	}
	return fmt.Sprintf("%s: attempt %d: %v", prefix, e.Tries, e.Err)
}

// Unwrap returns e.Err.
func (e *Error) Unwrap() error { return e.Err }

// Timeout reports whether e.Err is a timeout. [url.Error.Timeout] relies on it.
func (e *Error) Timeout() bool {
	netErr, ok := errors.AsType[net.Error](e.Err)
	return ok && netErr.Timeout()
}

var errAttemptTimeout = fmt.Errorf("TryTimeout exceeded: %w", context.DeadlineExceeded)

// extractKey returns the key of the Error in err, or "". After http.Client.Timeout,
// net/http preserves only the Error's message, so the key is parsed from that.
func extractKey(err error) string {
	if clientErr, ok := errors.AsType[*Error](err); ok {
		return clientErr.Key
	}
	urlErr, ok := errors.AsType[*url.Error](err)
	if !ok || !urlErr.Timeout() {
		return ""
	}
	_, afterPrefix, _ := strings.Cut(urlErr.Err.Error(), keyPrefix)
	quotedKey, _ := strconv.QuotedPrefix(afterPrefix)
	key, _ := strconv.Unquote(quotedKey)
	return key
}
