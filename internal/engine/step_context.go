package engine

import (
	"context"

	"github.com/idempotency/idempotency/internal/outbound"
	"github.com/idempotency/idempotency/internal/runctx"
)

// A stepContext is the context of a step's function.
type stepContext struct {
	context.Context
	step *step
}

func (c *stepContext) Value(key any) any {
	switch s := c.step; {
	case key == (runctx.Key{}):
		return s
	case outbound.IsTransportLookup(key) && s.run.CanBeRetried() && !s.hasReturned.Load():
		// A downstream key exempts no request here: it does not deduplicate the effect of a fallback step.
		s.outboundRequests.CompareAndSwap(nil, new(outbound.Tracker))
		return s.outboundRequests.Load().ComposeTrace(c.Context)
	}
	return c.Context.Value(key)
}
