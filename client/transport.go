package client

import "net/http"

// Transport is an [http.RoundTripper] that sends every attempt of a request with the
// same idempotency key and the same body. It is safe for concurrent use.
//
// It uses the key in the request's header, or else generates one with [NewKey] for
// the methods in [Config.Methods]. A request without a key is retried only if it is
// a GET, HEAD or OPTIONS.
//
// A handler behind the idempotency middleware should set the header to its DownstreamKey.
// If it does not, and a request with its context fails after it may have taken effect, a
// failure of that handler or step leaves the outcome unknown: a rerun would send a new key.
type Transport struct {
	cfg Config
}

// New returns a Transport, or an error that lists every invalid field of cfg.
func New(cfg Config) (*Transport, error) {
	if err := cfg.validate(); err != nil {
		return nil, err
	}
	return &Transport{cfg.withDefaults()}, nil
}

// RoundTrip sends req until the result is not retryable, a limit of the [Config] is
// reached, or the next delay would exceed the deadline of the request's context. It
// returns the last attempt's response, whatever its status, or else an [*Error]. It
// does not modify req, and it closes req.Body.
//
// If the streamed body of a 2xx response to a keyed request fails, its Read method
// sends req again and continues after the bytes that it has returned. It does so only
// from a replay that starts with those bytes, and otherwise returns an [*Error].
func (t *Transport) RoundTrip(req *http.Request) (*http.Response, error) {
	c := &call{cfg: &t.cfg}
	if err := c.prepareRequest(req); err != nil {
		closeBody(req.Body)
		return nil, c.wrapError(err)
	}
	if c.isIdempotent() && hasBody(req) && req.GetBody == nil {
		body := newRewindableBody(req.Body, t.cfg.MaxBufferBytes)
		defer body.finishRoundTrip()
		c.req.Body = body.newReader()
		c.req.GetBody = body.getBody
	}
	resp, err := c.sendWithRetries()
	if err != nil {
		return nil, c.wrapError(err)
	}
	return resp, nil
}

// CloseIdleConnections forwards [http.Client.CloseIdleConnections] to [Config.Base].
func (t *Transport) CloseIdleConnections() {
	(&http.Client{Transport: t.cfg.Base}).CloseIdleConnections()
}
