package batch

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/idempotency/idempotency/store"
)

// A recordingQueue is a Queue whose ExecFunc logs each batch and accepts every op.
type recordingQueue struct {
	*Queue
	callers         sync.WaitGroup
	mu              sync.Mutex
	batchLog        []string // "keys@start time" for each batch
	firstWriteSizes []int    // the data length of each batch's first op
}

func newRecordingQueue(t *testing.T, getLatency func(firstOp *Op) time.Duration) *recordingQueue {
	q := new(recordingQueue)
	startTime := time.Now()
	q.Queue = New(t.Context(), func(_ context.Context, ops []*Op) {
		var keys []byte
		for _, op := range ops {
			keys = append(keys, op.Key[0])
			op.OK = true
		}
		q.mu.Lock()
		q.batchLog = append(q.batchLog, fmt.Sprint(string(keys), "@", time.Since(startTime)))
		q.firstWriteSizes = append(q.firstWriteSizes, len(ops[0].New.Data))
		q.mu.Unlock()
		time.Sleep(getLatency(ops[0]))
	}, Options{MaxConcurrency: 2})
	return q
}

func newWrite(key byte, dataBytes int) store.Write {
	return store.Write{Key: store.Key{key}, Old: store.Version{1}, New: store.Record{Version: store.Version{2}, Data: make([]byte, dataBytes)}}
}

// startWrites starts the writes in order, one millisecond apart.
func (q *recordingQueue) startWrites(t *testing.T, writes ...store.Write) {
	for _, w := range writes {
		q.callers.Go(func() {
			if _, _, err := q.Swap(t.Context(), w); err != nil {
				t.Error(err)
			}
		})
		time.Sleep(time.Millisecond)
	}
}

func (q *recordingQueue) expectBatches(t *testing.T, expected string) {
	t.Helper()
	q.callers.Wait()
	q.mu.Lock()
	defer q.mu.Unlock()
	if got := strings.Join(q.batchLog, " "); got != expected {
		t.Errorf("got batches %s, expected %s", got, expected)
	}
}

func getConstantLatency(*Op) time.Duration { return 8 * time.Millisecond }

func TestSingleOpsAreSentImmediatelyAndQueuedOpsAreBatchedInKeyOrder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q := newRecordingQueue(t, getConstantLatency)
		q.startWrites(t, newWrite('a', 1), newWrite('b', 1), newWrite('z', 1), newWrite('y', 1), newWrite('z', 1), newWrite('x', 1))
		q.expectBatches(t, "a@0s b@1ms xyz@8ms z@16ms")
	})
}

// measureLoad returns the mean latency and batch size of callerCount callers that each read in a loop.
func measureLoad(t *testing.T, callerCount int, options Options, exec ExecFunc) (latency time.Duration, batchSize float64) {
	const readsPerCaller = 200
	var batchCount atomic.Int64
	q := New(t.Context(), func(ctx context.Context, ops []*Op) {
		batchCount.Add(1)
		exec(ctx, ops)
	}, options)
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	var totalLatency atomic.Int64
	var callers sync.WaitGroup
	for index := range callerCount {
		callers.Go(func() {
			for range readsPerCaller {
				start := time.Now()
				if _, _, err := q.Get(ctx, newKey(index)); err != nil {
					t.Error(err)
				}
				totalLatency.Add(int64(time.Since(start)))
			}
		})
		time.Sleep(time.Millisecond / time.Duration(callerCount))
	}
	callers.Wait()
	readCount := int64(callerCount * readsPerCaller)
	return time.Duration(totalLatency.Load() / readCount), float64(readCount) / float64(batchCount.Load())
}

func TestOpsOnDistantServerDoNotWaitForEachOther(t *testing.T) {
	for _, test := range []struct {
		callerCount int
		options     Options
	}{{8, Options{}}, {8, Options{HonorsDeadline: true}}, {16, Options{MaxConcurrency: 16}}} {
		synctest.Test(t, func(t *testing.T) {
			latency, _ := measureLoad(t, test.callerCount, test.options, func(context.Context, []*Op) { time.Sleep(time.Millisecond) })
			if latency != time.Millisecond {
				t.Errorf("%+v: got a mean latency of %v, expected one round trip of 1ms", test, latency)
			}
		})
	}
}

func TestFastFailureDoesNotMakeDistantServerSeemBusy(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var hasFailed atomic.Bool
		latency, _ := measureLoad(t, 8, Options{}, func(_ context.Context, ops []*Op) {
			if hasFailed.Swap(true) {
				time.Sleep(time.Millisecond)
				return
			}
			time.Sleep(10 * time.Microsecond)
			ops[0].Reject(ErrRetry) // as after a write to a closed connection
		})
		if latency > 1010*time.Microsecond {
			t.Errorf("got a mean latency of %v, expected one round trip of 1ms", latency)
		}
	})
}

func TestOpsOnBusyServerAreBatched(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		processor := make(chan struct{}, 1)
		_, batchSize := measureLoad(t, 64, Options{HonorsDeadline: true}, func(_ context.Context, ops []*Op) {
			processor <- struct{}{}
			time.Sleep(100*time.Microsecond + time.Duration(len(ops))*10*time.Microsecond)
			<-processor
		})
		if batchSize < 14 {
			t.Errorf("got a mean batch size of %.1f, expected at least 14", batchSize)
		}
	})
}

func TestLargeWritesAreSentSequentiallyAndSeparatelyFromSmallWrites(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q := newRecordingQueue(t, func(op *Op) time.Duration { return time.Duration(len(op.New.Data)>>10) * time.Millisecond })
		q.startWrites(t, newWrite('a', 2<<20), newWrite('b', 2<<20), newWrite('c', 600<<10), newWrite('d', 600<<10),
			newWrite('e', 600<<10), newWrite('f', 600<<10), newWrite('g', 100<<10), newWrite('h', 1))
		q.expectBatches(t, "a@0s c@2ms d@3ms h@7ms eg@602ms f@603ms b@2.048s")
	})
}

func TestOutcomesAreSentBeforeClaims(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q := newRecordingQueue(t, getConstantLatency)
		outcome := newWrite('k', 1)
		outcome.Purpose = store.Settle
		q.startWrites(t, newWrite('a', 1), newWrite('b', 1), newWrite('k', 2), outcome)
		q.callers.Wait()
		if got := fmt.Sprint(q.firstWriteSizes); got != "[1 1 1 2]" {
			t.Errorf("got write sizes %s, expected [1 1 1 2]", got)
		}
	})
}

func TestQueuedOutcomeIsSentEvenIfAClaimWouldBeRejected(t *testing.T) {
	now := time.Now()
	estimator := latencyEstimator{roundTripTime: 800 * time.Millisecond}
	for purpose, expected := range map[store.Purpose]bool{store.Claim: true, store.Settle: false} {
		op := &Op{Purpose: purpose, Value: make([]byte, 100), deadline: now.Add(time.Second), timeout: 2 * time.Second}
		if got := estimator.predictsTimeout(op, now); got != expected {
			t.Errorf("predictsTimeout for purpose %d = %v, expected %v", purpose, got, expected)
		}
	}
}

func TestStalledBatchesDelayNoRenewal(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q := newRecordingQueue(t, func(*Op) time.Duration { return time.Second })
		renewal := newWrite('r', 1)
		renewal.Purpose = store.Renew
		q.startWrites(t, newWrite('a', 1), newWrite('b', 1), newWrite('c', 1), renewal)
		q.expectBatches(t, "a@0s b@1ms r@3ms c@1s")
	})
}

func TestStalledBatchesDelayOtherOpsOnlyBriefly(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q := newRecordingQueue(t, func(*Op) time.Duration { return time.Minute })
		q.smallOps.maxWorkers = 8
		q.smallOps.latencyEstimator.busyFraction = 1 // as after a period of saturation
		q.startWrites(t, newWrite('a', 1), newWrite('b', 1), newWrite('c', 1), newWrite('d', 1))
		q.expectBatches(t, "a@0s b@1ms cd@102ms")
	})
}

func TestDuplicateCreatesShareOneOp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q := newRecordingQueue(t, getConstantLatency)
		q.startWrites(t, newWrite('a', 1), newWrite('b', 1), newWrite('k', 3))
		for range 100 {
			q.callers.Go(func() {
				w := store.Write{Key: store.Key{'k'}, New: store.Record{Version: store.Version{9}, Data: []byte{9}}}
				existing, swapped, err := q.Swap(t.Context(), w)
				if swapped || err != nil || existing.Version != (store.Version{2}) || len(existing.Data) != 3 {
					t.Errorf("got Swap = %v, %v, %v, expected a conflict with version 2 and 3 bytes of data", existing, swapped, err)
				}
			})
		}
		q.expectBatches(t, "a@0s b@1ms k@8ms")
	})
}

func TestOnlyAnUnsentOpIsReportedAsNotApplied(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q := newRecordingQueue(t, getConstantLatency)
		for i, expectedNotApplied := range []bool{false, false, true} {
			ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
			_, _, err := q.Swap(ctx, newWrite('a'+byte(i), 1))
			cancel()
			if !errors.Is(err, context.DeadlineExceeded) || errors.Is(err, store.ErrNotApplied) != expectedNotApplied {
				t.Errorf("write %d: got %v, expected DeadlineExceeded with ErrNotApplied = %v", i, err, expectedNotApplied)
			}
		}
		time.Sleep(time.Second)
		q.expectBatches(t, "a@0s b@1ms")
	})
}
