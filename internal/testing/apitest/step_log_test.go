package apitest

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/record"
	. "github.com/idempotency/idempotency/internal/testing/ruletest" //nolint:revive // nearly every line uses these fixtures
	"github.com/idempotency/idempotency/store"
)

// A meteredStore counts writes, each of which takes a millisecond. Its records are encrypted.
type meteredStore struct {
	store.Scanner
	writeCount, writtenBytes, maxRenewalBytes atomic.Int64
	failsDeletions                            atomic.Bool
}

func newMeteredStore(t *testing.T) *meteredStore { return &meteredStore{Scanner: newMemoryStore(t)} }

func (s *meteredStore) Swap(ctx context.Context, w store.Write) (store.Record, bool, error) {
	time.Sleep(time.Millisecond)
	if s.failsDeletions.Load() && w.New.TTL == time.Millisecond {
		return store.Record{}, false, ErrStoreDown
	}
	if w.Purpose == store.Renew {
		s.maxRenewalBytes.Store(max(s.maxRenewalBytes.Load(), int64(len(w.New.Data))))
	} else {
		s.writeCount.Add(1)
		s.writtenBytes.Add(int64(len(w.New.Data)))
	}
	return s.Scanner.Swap(ctx, w)
}

// listSegments returns the step segments that remain after pending deletions.
func (s *meteredStore) listSegments(t *testing.T) (segments []store.Entry) {
	time.Sleep(time.Second)
	for entry, err := range s.Scan(t.Context(), 64) {
		if err != nil {
			t.Fatal(err)
		}
		var segment record.Segment
		_ = segment.Decode(entry.Data) // the entry is truncated, but has the kind
		if record.Version(entry.Version).State() == record.SegmentState && segment.Kind != record.ReplicaRegistrySegment {
			segments = append(segments, entry)
		}
	}
	return segments
}

// A stepBatch is a request of stepCount steps, each with an incompressible result.
type stepBatch struct {
	stepCount, resultBytes, concurrency int
	executedCount                       atomic.Int64
}

func (b *stepBatch) runSteps(ctx context.Context) error {
	var group errgroup.Group
	group.SetLimit(max(b.concurrency, 1))
	content := newRandomBytes(b.stepCount + b.resultBytes)
	for i := range b.stepCount {
		group.Go(func() error {
			expected := content[i : i+b.resultBytes]
			got, err := idempotency.Step(ctx, fmt.Sprint(i), func(context.Context) ([]byte, error) {
				b.executedCount.Add(1)
				return expected, nil
			})
			if err == nil && !bytes.Equal(got, expected) {
				return fmt.Errorf("step %d returned another result", i)
			}
			return err
		})
	}
	return group.Wait()
}

// runAndPause runs the steps, and then fails.
func (b *stepBatch) runAndPause(t *testing.T, cfg config) {
	t.Helper()
	if err := runDo(t, cfg, func(ctx context.Context) error { return errors.Join(b.runSteps(ctx), errReceipt) }); err.Error() != errReceipt.Error() {
		t.Errorf("got %v, expected only %v", err, errReceipt)
	}
}

func (b *stepBatch) expectResume(t *testing.T, cfg config) {
	t.Helper()
	if err := runDo(t, cfg, b.runSteps); err != nil || b.executedCount.Load() != int64(b.stepCount) {
		t.Errorf("got error %v with %d steps executed, expected none and %d", err, b.executedCount.Load(), b.stepCount)
	}
}

func TestBytesWrittenGrowLinearlyWithSteps(t *testing.T) {
	t.Parallel()
	for _, resultBytes := range []int{8, 300, 5000} {
		var writtenBytes []int64
		for _, stepCount := range []int{100, 1000} {
			synctest.Test(t, func(t *testing.T) {
				testStore := newMeteredStore(t)
				batch := &stepBatch{stepCount: stepCount, resultBytes: resultBytes}
				batch.runAndPause(t, config{Store: testStore})
				writtenBytes = append(writtenBytes, testStore.writtenBytes.Load())
				batch.expectResume(t, config{Store: testStore})
				if segments := testStore.listSegments(t); len(segments) != 0 {
					t.Errorf("got %d segments after the request finished, expected none", len(segments))
				}
			})
		}
		if writtenBytes[1] > 12*writtenBytes[0] {
			t.Errorf("results of %d bytes: 100 and 1,000 steps wrote %d bytes, expected a factor of about 10", resultBytes, writtenBytes)
		}
	}
}

func TestConcurrentStepsShareWrites(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		testStore := newMeteredStore(t)
		batch := &stepBatch{stepCount: 100, resultBytes: 2500, concurrency: 100}
		batch.runAndPause(t, config{Store: testStore})
		if got := testStore.writeCount.Load(); got > 50 {
			t.Errorf("got %d writes for 100 concurrent steps, expected at most 50", got)
		}
		batch.expectResume(t, config{Store: testStore})
	})
}

func TestLargeResultsAreNotRepeatedByRenewals(t *testing.T) {
	for _, transactional := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			testStore := newMeteredStore(t)
			cfg := config{Store: testStore}
			if transactional {
				cfg.Store = &TxStore{Store: testStore}
			}
			executedCount := 0
			for _, finalErr := range []error{errReceipt, nil} {
				err := runDo(t, cfg, func(ctx context.Context) error {
					result, err := idempotency.Step(ctx, "report", func(ctx context.Context) ([]byte, error) {
						executedCount++
						if transactional {
							return newRandomBytes(300 << 10), InsertRow(ctx, "report")
						}
						return newRandomBytes(300 << 10), nil
					})
					if err != nil || !bytes.Equal(result, newRandomBytes(300<<10)) {
						t.Errorf("got %d bytes and error %v, expected the result", len(result), err)
					}
					time.Sleep(time.Minute)
					return finalErr
				})
				if !errors.Is(err, finalErr) {
					t.Errorf("got %v, expected %v", err, finalErr)
				}
			}
			if got := testStore.maxRenewalBytes.Load(); got == 0 || got > 256 || executedCount != 1 {
				t.Errorf("transactional %v: got renewals of %d bytes and %d executions, expected under 256 and 1", transactional, got, executedCount)
			}
		})
	}
}

func TestSegmentsDoNotExpireBeforeTheirParent(t *testing.T) {
	const ttl = time.Hour
	runWithFakeClock(t, "a run outlasts many TTLs", func(t *testing.T) {
		cfg := config{Store: newMeteredStore(t), TTL: ttl, Lease: time.Minute}
		batch := &stepBatch{stepCount: 3, resultBytes: 5000}
		_ = runDo(t, cfg, func(ctx context.Context) error {
			defer time.Sleep(5 * ttl)
			return errors.Join(batch.runSteps(ctx), errReceipt)
		})
		time.Sleep(ttl - time.Second)
		batch.expectResume(t, cfg)
	})

	runWithFakeClock(t, "retries pause it again and again", func(t *testing.T) {
		cfg := config{Store: newMeteredStore(t), TTL: ttl}
		batch := &stepBatch{stepCount: 3, resultBytes: 5000}
		for range 10 {
			batch.runAndPause(t, cfg)
			time.Sleep(ttl - time.Second)
		}
		batch.expectResume(t, cfg)
	})

	runWithFakeClock(t, "a reader and an operator extend it after a crash", func(t *testing.T) {
		cfg := config{Store: newMeteredStore(t), TTL: ttl}
		faultStore := &FaultStore{Store: cfg.Store}
		batch := &stepBatch{stepCount: 3, resultBytes: 5000}
		_ = runDo(t, config{Store: faultStore, TTL: ttl}, func(ctx context.Context) error {
			defer faultStore.Down.Store(true)
			return batch.runSteps(ctx)
		})
		s := newTestService(t, cfg, nil)
		time.Sleep(ttl - time.Second)
		lapsed, _ := s.Lookup(t.Context(), Caller, "k")
		time.Sleep(ttl - time.Second)
		if err := s.Operator().Resume(t.Context(), lapsed.ID); err != nil {
			t.Fatal(err)
		}
		time.Sleep(ttl - time.Second)
		batch.expectResume(t, cfg)
	})
}

func TestRunWithMissingSegmentIsNotResumed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		testStore := newMeteredStore(t)
		batch := &stepBatch{stepCount: 2, resultBytes: 5000}
		batch.runAndPause(t, config{Store: testStore})
		lost := testStore.listSegments(t)[0]
		_, _, _ = testStore.Swap(t.Context(), store.Write{Key: lost.Key, Old: lost.Version, New: store.Record{Version: store.Version{1}, Data: []byte{0}, TTL: time.Millisecond}})
		time.Sleep(time.Second)
		if err := runDo(t, config{Store: testStore}, batch.runSteps); !errors.Is(err, idempotency.ErrStoreUnavailable) || batch.executedCount.Load() != 2 {
			t.Errorf("got %v with %d steps executed, expected ErrStoreUnavailable and 2", err, batch.executedCount.Load())
		}
		if err := newTestService(t, config{Store: testStore}, nil).Forget(t.Context(), Caller, "k"); err != nil {
			t.Fatal(err)
		}
		if err := runDo(t, config{Store: testStore}, batch.runSteps); err != nil {
			t.Errorf("after Forget: got %v, expected success", err)
		}
	})
}

func TestOperatorSeesAndErasesStepsInSegments(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		testStore := newMeteredStore(t)
		cfg := config{Store: testStore}
		batch := &stepBatch{stepCount: 3, resultBytes: 5000}
		s := newTestService(t, cfg, func(w http.ResponseWriter, r *http.Request) {
			_ = (&stepBatch{stepCount: 1, resultBytes: 5000}).runSteps(r.Context())
			if r.Header.Get("Caller") == "bob" {
				w.WriteHeader(http.StatusInternalServerError)
			}
		})
		batch.runAndPause(t, cfg)
		s.Post("paused", "{}", "Caller", "bob").Expect(t, "500")
		testStore.failsDeletions.Store(true)
		s.Post("done", "{}").Expect(t, "200")
		segmentCount := len(testStore.listSegments(t))
		testStore.failsDeletions.Store(false)

		var listed []string
		for rec, err := range s.Operator().List(t.Context(), Caller) {
			if err != nil || rec.State == idempotency.StatePaused && (len(rec.Steps) != 3 || rec.Size < 15000) {
				t.Errorf("got %+v and %v, expected 3 steps and their size", rec, err)
			}
			listed = append(listed, string(rec.State))
		}
		erasure, err := s.Operator().Erase(t.Context(), Caller)
		if remainingCount := len(testStore.listSegments(t)); err != nil || len(listed) != 2 || erasure != (idempotency.Erasure{Records: 2, Erased: 2}) || segmentCount != 5 || remainingCount != 1 {
			t.Errorf("listed %q; Erase = %+v, %v; %d of %d segments remain, expected only the other scope's", listed, erasure, err, remainingCount, segmentCount)
		}
		if err := runDo(t, cfg, batch.runSteps); err == nil || batch.executedCount.Load() != 3 {
			t.Errorf("after Erase: got %v with %d steps executed, expected an error and 3", err, batch.executedCount.Load())
		}
	})
}

func TestConcurrentRetriesOfAPausedRunAllReceiveItsResult(t *testing.T) {
	testStore := newMemoryStore(t)
	batch := &stepBatch{stepCount: 120, resultBytes: 1000, concurrency: 8}
	batch.runAndPause(t, config{Store: testStore})
	var wg sync.WaitGroup
	for range 8 { // one resumes and deletes the segments, while the others are reading them
		wg.Go(func() {
			if err := runDo(t, config{Store: testStore, Wait: time.Minute}, batch.runSteps); err != nil {
				t.Errorf("got %v, expected the result", err)
			}
		})
	}
	wg.Wait()
	batch.expectResume(t, config{Store: testStore})
}

// A scriptedFaultStore omits the conflicting data of a VersionOnly write, as the contract allows.
type scriptedFaultStore struct {
	store.Store
	decideFault func(store.Write) (applies, fails bool)
}

func (s scriptedFaultStore) Swap(ctx context.Context, w store.Write) (conflicting store.Record, swapped bool, err error) {
	applies, fails := s.decideFault(w)
	if applies {
		conflicting, swapped, err = s.Store.Swap(ctx, w)
	}
	if fails {
		return store.Record{}, false, ErrStoreDown
	}
	if w.VersionOnly {
		conflicting.Data = nil
	}
	return conflicting, swapped, err
}

func TestRenewalDuringAFailingFinalWriteKeepsAnUnacknowledgedStep(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		testStore := newMeteredStore(t)
		var stepWriteCount, finalWriteCount atomic.Int64
		var hasCrashed atomic.Bool
		faultStore := scriptedFaultStore{testStore, func(w store.Write) (applies, fails bool) {
			switch {
			case hasCrashed.Load():
				return false, true
			case w.Purpose != store.Settle:
				return true, false
			case record.Version(w.New.Version).State() == record.Running:
				return stepWriteCount.Add(1) == 1, true
			}
			isFirst := finalWriteCount.Add(1) == 1 // it conflicts with the step's write
			return isFirst, !isFirst
		}}
		batch := &stepBatch{stepCount: 1, resultBytes: 8}
		_ = runDo(t, config{Store: faultStore}, func(ctx context.Context) error {
			ctx, cancel := context.WithTimeout(ctx, 100*time.Millisecond)
			defer cancel()
			return batch.runSteps(ctx)
		})
		time.Sleep(3 * time.Second)
		hasCrashed.Store(true)
		time.Sleep(time.Minute)
		batch.expectResume(t, config{Store: testStore, RerunAbandoned: true})
	})
}
