package idemmcp_test

import (
	"context"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemtest"
	"github.com/idempotency/idempotency/internal/testing/ruletest"
)

func TestErrorResultAfterLostBackendResponseLeavesOutcomeUnknown(t *testing.T) {
	var chargeCount atomic.Int64
	bank := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {
		chargeCount.Add(1)
		panic(http.ErrAbortHandler)
	}))
	defer bank.Close()
	layer := ruletest.Layer{
		Middleware: idemtest.New(t, idempotency.Config{}).Middleware,
		Scope:      func(caller string) string { return caller }, PreviousScope: func(string) string { return "" },
	}
	callTool := serveWithLayers(t, []ruletest.Layer{layer}, func(ctx context.Context, _ *mcp.CallToolRequest) (*mcp.CallToolResult, error) {
		r, _ := http.NewRequestWithContext(ctx, http.MethodPost, bank.URL, nil)
		if resp, err := bank.Client().Do(r); err == nil {
			resp.Body.Close()
		}
		result := newTextResult("the payment failed")
		result.IsError = true
		return result, nil
	})
	request := ruletest.CallRequest{Caller: ruletest.Caller, Key: "key", Payload: "book"}
	first, retry := callTool(t.Context(), request), callTool(t.Context(), request)
	if first.String() != "failed" || retry.RejectionCode != idempotency.ErrOutcomeUnknown.Code || chargeCount.Load() != 1 {
		t.Errorf("got %v, %v and %d charges, expected a failure, an unknown outcome and 1 charge", first, retry, chargeCount.Load())
	}
}
