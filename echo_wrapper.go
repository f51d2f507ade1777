package idempotency

import (
	"errors"
	"net/http"
	"reflect"
	"strings"

	"github.com/idempotency/idempotency/internal/callstack"
)

var errEchoWrapper = errors.New("a handler wrote no response under echo.WrapMiddleware, which hides a returned error, " +
	"so its outcome is unknown: use Middleware from contrib/idemecho or contrib/idemecho4")

// isWrappedByEcho reports whether echo.WrapMiddleware has called the middleware with w. Echo then
// renders a handler's error only after the run has ended, so writing nothing does not imply success.
func isWrappedByEcho(w http.ResponseWriter) bool {
	for { // the writer's type is much cheaper to check than the stack
		if writerType := reflect.TypeOf(w); writerType.Kind() == reflect.Pointer && strings.HasPrefix(writerType.Elem().PkgPath(), "github.com/labstack/echo") {
			return callstack.IsInEchoWrapMiddleware()
		}
		wrapper, isWrapper := w.(interface{ Unwrap() http.ResponseWriter })
		if !isWrapper || wrapper.Unwrap() == nil {
			return false
		}
		w = wrapper.Unwrap()
	}
}
