// Package callstack holds the checks that inspect the calling goroutine's stack.
// net/http offers no other way to detect a recovered panic, a TimeoutHandler or a
// ReverseProxy behind an arbitrary router. Each check sees the innermost 64 frames.
package callstack

import (
	"net/http"
	"runtime"
	"strings"
)

// ServeHTTP calls handler, and is the frame at which the checks stop: the frames
// outside it belong to outer middleware.
func ServeHTTP(handler http.Handler, w http.ResponseWriter, r *http.Request) { handler.ServeHTTP(w, r) }

const (
	boundaryFunction        = "github.com/idempotency/idempotency/internal/callstack.ServeHTTP"
	reverseProxyFunction    = "net/http/httputil.(*ReverseProxy).ServeHTTP"
	withClientTraceFunction = "net/http/httptrace.WithClientTrace"
)

// IsPanicking reports whether the caller runs inside a deferred function during a
// panic, as the usual recovery middleware does when it writes its 500.
func IsPanicking() bool { return containsFunction("runtime.gopanic") }

// IsInTimeoutHandler reports whether the caller was called by [http.TimeoutHandler].
func IsInTimeoutHandler() bool { return containsFunction("net/http.(*timeoutHandler).ServeHTTP") }

// IsInReverseProxy reports whether the caller was called by httputil.ReverseProxy.
func IsInReverseProxy() bool { return containsFunction(reverseProxyFunction) }

// IsComposingClientTrace reports whether httptrace.WithClientTrace has made the current context lookup.
func IsComposingClientTrace() bool {
	isLookup := func(function string) bool { return function == "net/http/httptrace.ContextClientTrace" }
	return findCaller(isLookup) == withClientTraceFunction
}

// IsComposingProxyTrace reports whether httputil.ReverseProxy has called httptrace.WithClientTrace,
// and no outbound.Tracker is already being added to its trace.
func IsComposingProxyTrace() (isComposing bool) {
	var callee string
	containsFrame(func(function string) bool {
		isComposing = function == reverseProxyFunction && callee == withClientTraceFunction
		callee = function
		return function == reverseProxyFunction || strings.HasSuffix(function, "/outbound.(*Tracker).ComposeTrace")
	})
	return isComposing
}

// IsInEchoWrapMiddleware reports whether the caller belongs to the middleware that was passed
// to echo.WrapMiddleware. It is false further down Echo's chain, which that function continues
// in an http.HandlerFunc.
func IsInEchoWrapMiddleware() bool {
	// The name of an inlined function's closure starts with the package of its caller.
	caller := findCaller(func(function string) bool { return strings.Contains(function, ".WrapMiddleware.") })
	return caller != "" && caller != "net/http.HandlerFunc.ServeHTTP"
}

// IsInFunctionOrClosure reports whether the named function, or a closure in it, is on the stack.
func IsInFunctionOrClosure(name string) bool {
	return containsFrame(func(function string) bool {
		suffix, ok := strings.CutPrefix(function, name)
		return ok && (suffix == "" || suffix[0] == '.')
	})
}

func containsFunction(name string) bool {
	return containsFrame(func(function string) bool { return function == name })
}

// findCaller returns the function that called the innermost function that matches, or "".
func findCaller(matches func(function string) bool) (caller string) {
	isCaller := false
	containsFrame(func(function string) bool {
		if isCaller {
			caller = function
		}
		isCaller = matches(function)
		return caller != ""
	})
	return caller
}

func containsFrame(matches func(function string) bool) bool {
	const skipCount = 3 // runtime.Callers, containsFrame and its caller
	callers := make([]uintptr, 64)
	frames := runtime.CallersFrames(callers[:runtime.Callers(skipCount, callers)])
	for {
		frame, more := frames.Next()
		if matches(frame.Function) {
			return true
		}
		if frame.Function == boundaryFunction || !more {
			return false
		}
	}
}
