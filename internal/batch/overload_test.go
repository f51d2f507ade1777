package batch

import (
	"fmt"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

func TestOverloadServesMostOfCapacityAndRecoversWhenLoadDrops(t *testing.T) {
	for _, test := range []struct{ capacity, rate int }{{200, 400}, {200, 4000}, {2000, 6000}} {
		t.Run(fmt.Sprintf("%d requests per second at capacity %d", test.rate, test.capacity), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				server := &fakeServer{networkLatency: 80 * time.Millisecond, timePerOp: time.Second / time.Duration(2*test.capacity)}
				q := server.newQueue(t)
				nextKeyIndex := 0
				var wg sync.WaitGroup
				generateLoad := func(counts *requestCounts, rate, seconds int) {
					for range seconds * 50 {
						for range rate / 50 {
							keyIndex := nextKeyIndex
							nextKeyIndex++
							wg.Go(func() { counts.sendRequest(q, keyIndex) })
						}
						time.Sleep(time.Second / 50)
					}
				}

				var before, during, after requestCounts
				const overloadSeconds = 8
				generateLoad(&before, test.capacity/4, 1)
				generateLoad(&during, test.rate, overloadSeconds)
				servedCount := during.served.Load()
				generateLoad(new(requestCounts), test.capacity/4, 2)
				generateLoad(&after, test.capacity/2, 1)
				wg.Wait()

				if minimum := int64(overloadSeconds * test.capacity * 8 / 10); servedCount < minimum {
					t.Errorf("got %d requests served during the overload, expected at least %d", servedCount, minimum)
				}
				if got := during.indeterminate.Load(); got > 0 {
					t.Errorf("got %d indeterminate requests, expected 0", got)
				}
				if got, maximum := during.rejectedAfterQueueing.Load(), during.rejected.Load()/4; got > maximum {
					t.Errorf("got %d requests rejected after queueing, expected at most %d", got, maximum)
				}
				if got, expected := before.served.Load(), int64(test.capacity/4); got != expected {
					t.Errorf("got %d requests served before the overload, expected %d", got, expected)
				}
				if got, expected := after.served.Load(), int64(test.capacity/2); got != expected {
					t.Errorf("got %d requests served after the overload, expected %d", got, expected)
				}
			})
		})
	}
}
