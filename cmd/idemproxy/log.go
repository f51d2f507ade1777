package main

import (
	"io"
	"log/slog"
	"strings"
)

// remedyReplacer rewrites the remedies in the library's errors, which name Go fields, as the
// command's settings. It removes those that the command does not offer.
var remedyReplacer = strings.NewReplacer(
	"idempotency: ", "",
	"Config.ServiceName", "-service",
	"ServiceName", "-service",
	"store prefix or table", "-prefix or -table",
	"Config.Secrets", "IDEMPOTENCY_SECRETS",
	"Config.TTL", "-ttl",
	"Config.Wait", "-wait",
	"Config.MaxRequestBytes", "-max-request-bytes",
	"Config.MaxResponseBytes", "-max-response-bytes",
	"Config.Dialect.KeyHeader", "-key-header",
	"Config.Prefix", "-prefix",
	"Config.Schema", "-schema",
	"Config.Table", "-table",
	"a request's Scope is empty: run authentication before the middleware, and return the caller's identity",
	"a keyed request has no scope: a gateway in -trusted-proxies must set -scope-header, or a 2xx response of "+
		"-auth-url must have Idempotency-Scope, exactly once",
	", or accept the risk with Config.DangerouslyAllowDataLoss", "",
	", or accept the risk with Config.DangerouslyAllowEviction", "",
	", or set Config.DangerouslyAllowDataLoss", "",
	", or check maxmemory-policy yourself and set Config.DangerouslyAllowEviction", "",
)

func translateError(err error) string { return remedyReplacer.Replace(err.Error()) }

func newLogger(output io.Writer) *slog.Logger {
	return slog.New(slog.NewTextHandler(output, &slog.HandlerOptions{
		ReplaceAttr: func(_ []string, attr slog.Attr) slog.Attr {
			if err, isError := attr.Value.Any().(error); isError {
				return slog.String(attr.Key, translateError(err))
			}
			return attr
		},
	}))
}
