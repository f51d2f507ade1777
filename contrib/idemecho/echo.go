// Package idemecho makes Echo v5 routes safe to retry. For Echo v4, see idemecho4.
//
//	e.Use(middleware.Recover(), authorize, idemecho.Middleware(mw))
package idemecho

import (
	"errors"
	"net/http"

	"github.com/labstack/echo/v5"
	"github.com/labstack/echo/v5/middleware"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/contrib/internal/webctx"
)

// Middleware is [idempotency.Middleware.Handler] for Echo. Handlers give
// c.Request().Context() to [idempotency.Omit], [idempotency.Step] and the like.
//
// It renders a keyed request's error, so that it is judged by its status, and
// then returns it for loggers. So a custom HTTPErrorHandler must do nothing once
// the response is committed, like Echo's own, and middleware that turns one error
// into another belongs after this one. An error that follows the start of a
// success leaves the outcome unknown.
//
// So does a panic. Put Recover first if it has DisablePrintStack, with which it
// makes some panics look like returned errors.
func Middleware(mw *idempotency.Middleware) echo.MiddlewareFunc {
	serve := framework.Wrap(mw)
	return func(next echo.HandlerFunc) echo.HandlerFunc {
		return func(c *echo.Context) error {
			_, err := serve(c, c.Response(), next)
			return err
		}
	}
}

// Scope returns an [idempotency.Config.Scope] that names the caller from what
// authentication has put in Echo's context. A keyed request that has not come
// through [Middleware] is refused.
func Scope(scope func(*echo.Context) string) func(*http.Request) string {
	return framework.Scope(scope)
}

var framework = webctx.Framework[*echo.Context]{Request: (*echo.Context).Request, SetRequest: (*echo.Context).SetRequest, Record: record}

// record runs the rest of the chain on the middleware's writer.
func record(c *echo.Context, w http.ResponseWriter, r *http.Request, next func(*echo.Context) error) error {
	defer c.SetRequest(c.Request())
	defer c.SetResponse(c.Response())
	response := echo.NewResponse(w, c.Logger())
	c.SetRequest(r)
	c.SetResponse(response)

	err := next(c)
	if _, panicked := errors.AsType[*middleware.PanicStackError](err); panicked || webctx.Inconclusive(err, response.Committed, response.Status) {
		idempotency.Unknown(r.Context())
	}
	if err != nil && !response.Committed {
		c.Echo().HTTPErrorHandler(c, err)
	}
	return err
}
