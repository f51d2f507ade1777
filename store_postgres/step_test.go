package pgstore_test

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/base64"
	"errors"
	"fmt"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"golang.org/x/sync/errgroup"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/testing/ruletest"
	"github.com/idempotency/idempotency/internal/testing/testserver"
	pgstore "github.com/idempotency/idempotency/store_postgres"
)

// A stepLedger counts the committed rows and the runs of one step.
type stepLedger struct {
	ledger
	runCount atomic.Int64
	result   string
}

func (db database) newStepLedgers(t *testing.T, count int) []*stepLedger {
	steps := make([]*stepLedger, count)
	for i := range steps {
		steps[i] = &stepLedger{ledger: db.newLedger(t), result: rand.Text()}
	}
	return steps
}

// runStep runs a step that inserts its row and returns afterInsert's error.
func (s *stepLedger) runStep(ctx context.Context, afterInsert func() error) error {
	got, err := idempotency.Step(ctx, s.key, func(ctx context.Context) (string, error) {
		s.runCount.Add(1)
		s.insertRow(ctx)
		return s.result, afterInsert()
	})
	if err == nil && got != s.result {
		s.t.Errorf("Step: got %.30q (%d bytes), expected %.30q (%d bytes)", got, len(got), s.result, len(s.result))
	}
	return err
}

func (s *stepLedger) expectCounts(expectedRuns int64, expectedRows int) {
	s.t.Helper()
	s.expectRowCount(expectedRows)
	if got := s.runCount.Load(); got != expectedRuns {
		s.t.Errorf("got %d runs of the step, expected %d", got, expectedRuns)
	}
}

// newRandomText returns byteCount bytes that compress too little to avoid a segment.
func newRandomText(byteCount int) string {
	raw := make([]byte, byteCount)
	rand.Read(raw)
	return base64.StdEncoding.EncodeToString(raw)[:byteCount]
}

func returnNil() error { return nil }

// newStepService returns a service that responds 201, or 500 if runSteps fails.
func newStepService(t *testing.T, cfg idempotency.Config, runSteps func(context.Context) error) *ruletest.Service {
	return ruletest.NewService(t, cfg, func(w http.ResponseWriter, r *http.Request) {
		if err := runSteps(r.Context()); err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
			return
		}
		ruletest.CreateOrder(w, r)
	})
}

// A stepFixture is a store at one isolation level, behind a fault-injecting proxy.
type stepFixture struct {
	database
	cfg           idempotency.Config
	countAcquired func() int
	proxy         *testserver.FaultProxy
}

func (db database) testSteps(t *testing.T, open storeOpener, level pgx.TxIsoLevel) {
	proxy := testserver.NewFaultProxy(t, db.Addr)
	st, countAcquired := open(t, buildURL(proxy.Addr, execModeParam), newTableConfig())
	cfg := idempotency.Config{Store: st.OneTransaction(pgx.TxOptions{IsoLevel: level}), StoreTimeout: time.Minute}
	f := stepFixture{database: db, cfg: cfg, countAcquired: countAcquired, proxy: proxy}
	for name, test := range map[string]func(*testing.T){
		"each step commits once and releases its connection": f.testResume,
		"concurrent steps each commit once":                  f.testConcurrentSteps,
		"a large result commits with its step":               f.testLargeResult,
		"a recorded failure resumes beside concurrent steps": f.testRecordedFailure,
		"a step outlasts its lease":                          f.testSlowStep,
		"a lost commit is resolved from the record":          func(t *testing.T) { f.testLostCommit(t, true) },
		"a lost commit response is resolved from the record": func(t *testing.T) { f.testLostCommit(t, false) },
		"a commit is resolved after the step's context ends": f.testCommitAfterCancel,
		"a nested Do times out on an exhausted pool":         f.testNestedDo,
	} {
		t.Run(name, test)
	}
}

func (f stepFixture) testResume(t *testing.T) {
	steps := f.newStepLedgers(t, 3)
	handlerLedger := f.newLedger(t)
	service := newStepService(t, f.cfg, func(ctx context.Context) error {
		for _, step := range steps {
			err := step.runStep(ctx, func() error {
				if step.runCount.Load() == 1 {
					return errors.New("each step fails on its first run")
				}
				return nil
			})
			if acquiredCount := f.countAcquired(); acquiredCount != 0 {
				t.Errorf("got %d acquired connections after a step, expected 0", acquiredCount)
			}
			if err != nil {
				return err
			}
		}
		handlerLedger.insertRow(ctx) // the handler's transaction may follow its steps
		return nil
	})
	for _, step := range steps {
		service.Post(handlerLedger.key, "{}").Expect(t, "500")
		step.expectCounts(1, 0)
	}
	first := service.Post(handlerLedger.key, "{}").Expect(t, "201")
	service.Post(handlerLedger.key, "{}").ExpectReplayOf(t, first)
	for _, step := range steps {
		step.expectCounts(2, 1)
	}
	handlerLedger.expectRowCount(1)
}

func (f stepFixture) testConcurrentSteps(t *testing.T) {
	steps := f.newStepLedgers(t, 8)
	key := rand.Text()
	var attemptCount atomic.Int64
	service := newStepService(t, f.cfg, func(ctx context.Context) error {
		errs := make([]error, len(steps)+1)
		var wg sync.WaitGroup
		for i, step := range steps {
			wg.Go(func() { errs[i] = step.runStep(ctx, returnNil) })
		}
		wg.Go(func() {
			_, errs[len(steps)] = idempotency.Step(ctx, "no transaction", func(context.Context) (int, error) { return 1, nil })
		})
		wg.Wait()
		if err := errors.Join(errs...); err != nil {
			t.Error(err)
		}
		if attemptCount.Add(1) == 1 {
			return errors.New("fails after its steps")
		}
		return nil
	})
	service.Post(key, "{}").Expect(t, "500")
	service.Post(key, "{}").Expect(t, "201")
	for _, step := range steps {
		step.expectCounts(1, 1)
	}
}

// pauseAndResume sends a request that fails twice after runSteps, and then succeeds.
func (f stepFixture) pauseAndResume(t *testing.T, runSteps func(context.Context) error) {
	key := rand.Text()
	var attemptCount atomic.Int64
	service := newStepService(t, f.cfg, func(ctx context.Context) error {
		if err := runSteps(ctx); err != nil {
			t.Error(err)
		}
		if attemptCount.Add(1) <= 2 {
			return errors.New("fails after its steps")
		}
		return nil
	})
	service.Post(key, "{}").Expect(t, "500")
	service.Post(key, "{}").Expect(t, "500")
	first := service.Post(key, "{}").Expect(t, "201")
	service.Post(key, "{}").ExpectReplayOf(t, first)
}

func (f stepFixture) testLargeResult(t *testing.T) {
	steps := f.newStepLedgers(t, 2)
	steps[0].result = newRandomText(300 << 10)
	f.pauseAndResume(t, func(ctx context.Context) error {
		return errors.Join(steps[0].runStep(ctx, returnNil), steps[1].runStep(ctx, returnNil))
	})
	steps[0].expectCounts(1, 1)
	steps[1].expectCounts(1, 1)
}

// The primary step would succeed if it ran again. The concurrent steps write several segments.
func (f stepFixture) testRecordedFailure(t *testing.T) {
	errDeclined := errors.New("declined")
	primary := f.newStepLedgers(t, 1)[0]
	fallback := f.newStepLedgers(t, 1)[0]
	concurrentSteps := f.newStepLedgers(t, 8)
	for _, step := range concurrentSteps {
		step.result = newRandomText(3 << 10)
	}
	concurrentSteps[0].result = newRandomText(300 << 10)
	f.pauseAndResume(t, func(ctx context.Context) error {
		var group errgroup.Group
		for _, step := range concurrentSteps {
			group.Go(func() error { return step.runStep(ctx, returnNil) })
		}
		group.Go(func() error {
			err := primary.runStep(ctx, func() error {
				if primary.runCount.Load() == 1 {
					return errDeclined
				}
				return nil
			})
			if !errors.Is(err, errDeclined) {
				t.Errorf("primary step: got %v, expected %v", err, errDeclined)
			}
			return fallback.runStep(ctx, returnNil)
		})
		return group.Wait()
	})
	primary.expectCounts(1, 0)
	fallback.expectCounts(1, 1)
	for _, step := range concurrentSteps {
		step.expectCounts(1, 1)
	}
}

func (f stepFixture) testSlowStep(t *testing.T) {
	f.cfg.Lease = 300 * time.Millisecond
	steps := f.newStepLedgers(t, 2)
	newStepService(t, f.cfg, func(ctx context.Context) error {
		return errors.Join(steps[0].runStep(ctx, func() error { time.Sleep(2 * f.cfg.Lease); return nil }), steps[1].runStep(ctx, returnNil))
	}).Post(rand.Text(), "{}").Expect(t, "201")
	steps[0].expectCounts(1, 1)
	steps[1].expectCounts(1, 1)
}

func (f stepFixture) testLostCommit(t *testing.T, dropRequest bool) {
	var commitSent, dropped atomic.Bool
	defer f.proxy.Set(nil)
	f.proxy.Set(func(toServer bool, chunk []byte) bool {
		if toServer && bytes.Contains(chunk, []byte("SAVEPOINT idempotency_record")) {
			commitSent.Store(true)
		}
		return toServer != dropRequest || !commitSent.Load() || dropped.Swap(true)
	})
	step := f.newStepLedgers(t, 1)[0]
	key := rand.Text()
	service := newStepService(t, f.cfg, func(ctx context.Context) error { return step.runStep(ctx, returnNil) })
	expectedRuns := int64(1)
	if dropRequest {
		service.Post(key, "{}").Expect(t, "500")
		step.expectCounts(1, 0)
		expectedRuns++
	}
	service.Post(key, "{}").Expect(t, "201")
	step.expectCounts(expectedRuns, 1)
	if !dropped.Load() {
		t.Error("the proxy dropped no message, expected one")
	}
}

// The commit's response is lost, the step's context ends, and the store is briefly unreachable.
func (f stepFixture) testCommitAfterCancel(t *testing.T) {
	step := f.newStepLedgers(t, 1)[0]
	defer f.proxy.Set(nil)
	newStepService(t, f.cfg, func(ctx context.Context) error {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		var commitSent atomic.Bool
		startOutage := sync.OnceFunc(func() {
			cancel()
			f.proxy.Set(func(bool, []byte) bool { return false })
			time.AfterFunc(200*time.Millisecond, func() { f.proxy.Set(nil) })
		})
		f.proxy.Set(func(toServer bool, chunk []byte) bool {
			if toServer && bytes.Contains(chunk, []byte("SAVEPOINT idempotency_record")) {
				commitSent.Store(true)
			}
			if toServer || !commitSent.Load() {
				return true
			}
			startOutage()
			return false
		})
		if err := step.runStep(ctx, returnNil); err != nil {
			t.Errorf("Step: got %v, expected success because its transaction committed", err)
		}
		return nil
	}).Post(rand.Text(), "{}").Expect(t, "201")
	step.expectCounts(1, 1)
}

// Each handler holds one of the pool's connections and then needs a second.
func (f stepFixture) testNestedDo(t *testing.T) {
	const handlerCount = appPoolSize
	f.cfg.Scope = idempotency.SingleTenant // no other scope can exhaust the pool
	outer := f.newLedger(t)
	inner := f.newLedger(t)
	var allAcquired sync.WaitGroup
	var timeoutCount atomic.Int64
	allAcquired.Add(handlerCount)
	newNestedService := func(timeout time.Duration, beforeDo func()) *ruletest.Service {
		cfg := f.cfg
		cfg.StoreTimeout = timeout
		mw := ruletest.NewService(t, cfg, nil).Middleware
		return newStepService(t, f.cfg, func(ctx context.Context) error {
			outer.insertRow(ctx)
			beforeDo()
			_, _, err := idempotency.Do(ctx, mw, idempotency.Call{Scope: "s", Name: "inner", Key: idempotency.DownstreamKey(ctx)}, func(ctx context.Context) (int, error) {
				tx, err := pgstore.Tx(ctx)
				if errors.Is(err, context.DeadlineExceeded) {
					timeoutCount.Add(1)
				}
				if err == nil {
					_, err = tx.Exec(ctx, insertRowSQL, inner.key)
				}
				return 1, err
			})
			return err
		})
	}
	synchronizedService := newNestedService(2*time.Second, func() { allAcquired.Done(); allAcquired.Wait() })
	var pendingResponses []<-chan ruletest.Response
	for i := range handlerCount {
		pendingResponses = append(pendingResponses, synchronizedService.ServeAsync(ruletest.NewRequest(fmt.Sprint(outer.key, i), "{}")))
	}
	for _, pendingResponse := range pendingResponses {
		<-pendingResponse
	}
	if timeoutCount.Load() == 0 {
		t.Error("got no timeout, expected at least one nested Do to time out")
	}
	for i := range handlerCount {
		if retry := newNestedService(time.Minute, func() {}).PostWhile(fmt.Sprint(outer.key, i), "{}", "500", ruletest.InProgress, ruletest.StoreUnavailable); retry.Status != http.StatusCreated {
			t.Errorf("retry: got %v with body %s, expected status 201", retry, retry.Body)
		}
	}
	outer.expectRowCount(handlerCount)
	inner.expectRowCount(handlerCount)
}
