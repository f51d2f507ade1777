// Package failure classifies the errors that handlers and steps return, and encodes
// a step's error so that a later attempt can return an equivalent one.
package failure

import (
	"context"
	"crypto/tls"
	"database/sql/driver"
	"io"
	"net"
	"net/http"
	"net/url"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"syscall"
)

// A class is what an error implies about the operation that failed. For an error that
// wraps several, the greatest class applies.
type class uint8

const (
	classOrdinary  class = iota // code in this process chose the failure
	classNotSent                // the operation never reached its destination
	classAmbiguous              // the operation may have had its effect
)

// IsAmbiguous reports whether the operation that returned err may have had its effect:
// err is or wraps a timeout, a cancellation, or the loss of an established connection.
// It is the only classification of errors, for every entry point.
func IsAmbiguous(err error) bool { return err != nil && classifyError(err) == classAmbiguous }

// IsAmbiguousStatus reports whether an HTTP status comes from a gateway that may have
// forwarded the request.
func IsAmbiguousStatus(status int) bool {
	const cdnUnknownError, cdnTimeout = 520, 524
	return status == http.StatusBadGateway || status == http.StatusGatewayTimeout || status == cdnUnknownError || status == cdnTimeout
}

// classifyError walks the tree itself, instead of using errors.Is, because a
// timeout inside a dial error is not ambiguous, but a timeout joined with it is.
func classifyError(err error) class {
	if isNotSent(err) {
		return classNotSent
	}
	wrappedClass := classOrdinary
	for _, wrapped := range unwrapErrors(err) {
		wrappedClass = max(wrappedClass, classifyError(wrapped))
	}
	if wrappedClass == classOrdinary && isInterruption(err) {
		return classAmbiguous
	}
	return wrappedClass
}

func unwrapErrors(err error) []error {
	var wrapped error
	switch err := err.(type) { //nolint:errorlint // inspects one node of the tree
	case interface{ Unwrap() []error }:
		return slices.DeleteFunc(slices.Clone(err.Unwrap()), func(wrapped error) bool { return wrapped == nil })
	case interface{ Unwrap() error }:
		wrapped = err.Unwrap()
	case interface{ Cause() error }:
		wrapped = err.Cause()
	}
	if wrapped == nil {
		return nil
	}
	return []error{wrapped}
}

func isNotSent(err error) bool {
	switch err := err.(type) { //nolint:errorlint // inspects one node of the tree
	case noEffectError, *replayedError, *net.DNSError, *tls.CertificateVerificationError:
		return true
	case *net.OpError:
		return err.Op == "dial" || err.Op == "proxyconnect"
	case interface{ SafeToRetry() bool }: // pgx, before it has sent any data
		return err.SafeToRetry()
	}
	return false
}

func isInterruption(err error) bool {
	switch err { //nolint:errorlint // inspects one node of the tree
	case context.Canceled, io.EOF, io.ErrUnexpectedEOF, net.ErrClosed, syscall.ECONNRESET, syscall.ECONNABORTED, syscall.EPIPE:
		return true
	case driver.ErrBadConn: // it should imply that nothing was sent, but lib/pq returns it for any EOF
		return true
	}
	switch err := err.(type) { //nolint:errorlint // inspects one node of the tree
	case *net.OpError:
		return true
	case *url.Error: // http.Client reports a broken connection with many unexported errors
		target, parseErr := url.Parse(err.URL)
		return err.Op != "parse" && parseErr == nil && target.Host != ""
	case interface{ SQLState() string }:
		return isAmbiguousSQLState(err.SQLState())
	case interface{ Timeout() bool }:
		if err.Timeout() {
			return true
		}
	}
	// Reading an HTTP/2 response body fails with types that net/http does not export.
	return strings.HasSuffix(findPackagePath(reflect.TypeOf(err)), "/http2") || hasAmbiguousRPCCode(err) ||
		mysqlDisconnectPattern.MatchString(err.Error())
}

// mysqlDisconnectPattern matches the errors of go-sql-driver/mysql for a lost connection, which
// wrap no network error: ErrInvalidConn, a server's shutdown or KILL, and a proxy's lost backend.
var mysqlDisconnectPattern = regexp.MustCompile(`^(invalid connection$|Error (1053|1927|2006|2013)( \(\w{5}\))?: )`)

// isAmbiguousSQLState matches the codes with which a database or a connection pooler
// reports a lost connection, perhaps during a commit.
func isAmbiguousSQLState(state string) bool {
	switch state {
	case "08001", "08004": // the connection was never established
		return false
	case "40003", "57P01", "57P02": // statement completion unknown; server shutdown or crash
		return true
	}
	return strings.HasPrefix(state, "08")
}

func findPackagePath(t reflect.Type) string {
	if t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	return t.PkgPath()
}

// hasAmbiguousRPCCode recognizes gRPC and Connect errors by reflection, because any
// step may call such a backend, and this module imports neither framework.
func hasAmbiguousRPCCode(err error) bool {
	const canceled, deadlineExceeded, unavailable = 1, 4, 14
	status := reflect.ValueOf(err)
	if isGRPCError(err) {
		status = callGetter(status.MethodByName("GRPCStatus"))
	} else if !strings.HasPrefix(findPackagePath(status.Type()), "connectrpc.com/connect") {
		return false
	}
	if !status.IsValid() {
		return false
	}
	code := callGetter(status.MethodByName("Code"))
	return code.CanUint() && (code.Uint() == canceled || code.Uint() == deadlineExceeded || code.Uint() == unavailable)
}

func isGRPCError(err error) bool { return reflect.ValueOf(err).MethodByName("GRPCStatus").IsValid() }

// callGetter returns the result of a method without parameters, or the zero Value.
func callGetter(method reflect.Value) reflect.Value {
	if !method.IsValid() || method.Type().NumIn() != 0 || method.Type().NumOut() != 1 {
		return reflect.Value{}
	}
	return method.Call(nil)[0]
}
