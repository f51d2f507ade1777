package idemecho4_test

import (
	"log/slog"
	"net/http"
	"strings"
	"testing"

	"github.com/labstack/echo/v4"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/contrib/idemecho4"
	"github.com/idempotency/idempotency/contrib/internal/testing/adaptertest"
	"github.com/idempotency/idempotency/internal/testing/ruletest"
)

func TestErrorUnderWrapMiddlewareIsNotStoredAsSuccess(t *testing.T) {
	var log strings.Builder
	mw := adaptertest.NewMiddleware(t, idempotency.Config{Logger: slog.New(slog.NewTextHandler(&log, nil))})
	e := echo.New()
	e.Use(echo.WrapMiddleware(mw.Handler))
	e.POST("/orders", func(c echo.Context) error {
		if c.Request().Header.Get("Idempotency-Key") == "failing" {
			return echo.ErrInternalServerError
		}
		return c.NoContent(http.StatusOK)
	})
	adaptertest.PostOrder(e, "failing").Expect(t, ruletest.OutcomeUnknown)
	adaptertest.PostOrder(e, "failing").Expect(t, ruletest.OutcomeUnknown)
	if !strings.Contains(log.String(), "misconfigured") || !strings.Contains(log.String(), "idemecho") {
		t.Errorf("got log %q, expected it to name the adapter", &log)
	}
	adaptertest.PostOrder(e, "succeeding").Expect(t, "200")
	adaptertest.PostOrder(e, "succeeding").Expect(t, "200 replay")
}

func TestEmptyResponseInsideOtherWrappedMiddlewareIsStored(t *testing.T) {
	e := echo.New()
	e.Use(echo.WrapMiddleware(func(next http.Handler) http.Handler { return next }))
	e.Use(idemecho4.Middleware(adaptertest.NewMiddleware(t, idempotency.Config{})))
	e.POST("/orders", func(echo.Context) error { return nil })
	adaptertest.PostOrder(e, "key").Expect(t, "200")
	adaptertest.PostOrder(e, "key").Expect(t, "200 replay")
}
