package main

import (
	"bufio"
	"errors"
	"io"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/idempotency/idempotency/internal/idle"
)

// declareShortBodyLength gives a chunked body of a few bytes its length. The middleware rejects
// a blank body without one, because in a Go program other middleware may have consumed it.
func declareShortBodyLength(r *http.Request) *http.Request {
	const lookaheadBytes = 16
	if r.ContentLength >= 0 {
		return r
	}
	reader := bufio.NewReaderSize(r.Body, lookaheadBytes)
	declared := *r
	declared.Body = io.NopCloser(reader) // net/http closes the original
	if content, err := reader.Peek(lookaheadBytes); errors.Is(err, io.EOF) {
		declared.ContentLength, declared.TransferEncoding = int64(len(content)), nil
	}
	return &declared
}

// An idleLimitedBody extends its connection's read deadline before each read.
type idleLimitedBody struct {
	io.ReadCloser
	controller *http.ResponseController
	// isFinished prevents a deadline after the body, where net/http would take it for a disconnect.
	isFinished atomic.Bool
}

// limitIdleBody returns r with a body that fails after [idle.Timeout]. Unlike [idle.Read], the
// deadline also applies if the handler reads nothing, and net/http discards the body.
func limitIdleBody(w http.ResponseWriter, r *http.Request) *http.Request {
	if r.ContentLength == 0 {
		return r
	}
	body := &idleLimitedBody{ReadCloser: r.Body, controller: http.NewResponseController(w)}
	body.extendDeadline()
	limited := *r
	limited.Body = body
	return &limited
}

func (b *idleLimitedBody) extendDeadline() {
	if !b.isFinished.Load() {
		_ = b.controller.SetReadDeadline(time.Now().Add(idle.Timeout))
	}
}

func (b *idleLimitedBody) Read(p []byte) (int, error) {
	b.extendDeadline()
	n, err := b.ReadCloser.Read(p)
	if err != nil {
		b.isFinished.Store(true)
	}
	return n, err
}

func (b *idleLimitedBody) Close() error {
	b.isFinished.Store(true)
	return b.ReadCloser.Close()
}
