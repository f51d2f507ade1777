package idemproxy

import (
	"context"
	"errors"
	"io"
	"net/http"
	"strings"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/engine"
)

const effectHeader = "Idempotency-Effect"

// reportEffect tells the middleware what response implies about the request's effect.
func reportEffect(ctx context.Context, response *http.Response) {
	switch strings.ToLower(strings.Join(response.Header[effectHeader], ",")) {
	case "none":
		idempotency.Release(ctx)
	case "applied":
		idempotency.Keep(ctx)
	case "":
		if isAmbiguousFailure(response) {
			engine.MarkFailureAmbiguous(ctx)
		}
	case "unknown":
		idempotency.Unknown(ctx)
	default: // an invalid value must neither release the key nor discard a success
		engine.MarkFailureAmbiguous(ctx)
	}
}

// isAmbiguousFailure is true for most 5xx responses: behind a proxy, a 500 is an uncaught
// exception, and a 503 may be a sidecar's report of a reset connection.
func isAmbiguousFailure(response *http.Response) bool {
	switch response.StatusCode {
	case http.StatusNotImplemented:
		return false
	case http.StatusServiceUnavailable:
		return response.Header.Get("Retry-After") == ""
	}
	return response.StatusCode >= http.StatusInternalServerError
}

// guardBody prevents response from being stored unless its body is received completely.
func guardBody(ctx context.Context, response *http.Response) {
	switch {
	case response.Body == http.NoBody || response.StatusCode == http.StatusSwitchingProtocols:
	case response.ProtoMajor == 1 && response.ContentLength < 0 && len(response.TransferEncoding) == 0:
		engine.WithholdResponse(ctx) // the body ends when the connection closes, as it would in a crash
	default:
		response.Body = &guardedBody{response.Body, ctx}
	}
}

// A guardedBody reports a read error to the middleware. ReverseProxy signals one only
// when it runs under an http.Server.
type guardedBody struct {
	io.ReadCloser
	ctx context.Context
}

func (b *guardedBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	if err != nil && !errors.Is(err, io.EOF) {
		engine.WithholdResponse(b.ctx)
	}
	return n, err
}
