package apitest

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/idempotency/idempotency"
	. "github.com/idempotency/idempotency/internal/testing/ruletest" //nolint:revive // nearly every line uses these fixtures
	"github.com/idempotency/idempotency/store"
)

var programCount = flag.Uint64("programs", 40, "the number of generated handlers of each kind")

// A programNode is a part of a generated handler that branches only with errors.Is.
type programNode struct {
	kind, name string
	limit      int
	delay      time.Duration
	children   []*programNode
}

func (n *programNode) String() string {
	return fmt.Sprint(n.kind, ":", n.name, "/", n.limit, n.children)
}

func generateNode(rng *rand.Rand, kinds []string, depth int, name string) *programNode {
	n := &programNode{kind: "step", name: name, delay: time.Duration(rng.IntN(3)) * time.Millisecond}
	if depth > 0 {
		n.kind = kinds[rng.IntN(len(kinds))]
	}
	childCount := map[string]int{"sequence": 2, "fallback": 2, "compensate": 2, "nested": 1, "group": 3, "cancelGroup": 3}[n.kind]
	if childCount == 3 {
		n.limit = []int{-1, 1, 2}[rng.IntN(3)]
	}
	for index := range childCount {
		n.children = append(n.children, generateNode(rng, kinds, depth-1, fmt.Sprint(name, index)))
	}
	return n
}

// A programModel holds what attempts have observed.
type programModel struct {
	mu                sync.Mutex
	rng               *rand.Rand
	isTransactional   bool
	finished          map[string]string
	takenBranches     map[string]bool
	trace, violations []string
}

// A programAttempt is one process. It is also that process's connection to the store.
type programAttempt struct {
	store.Store
	*programModel
	hasFaults  bool
	hasCrashed atomic.Bool
	cancel     func()
}

func (a *programAttempt) drawFault(percent int) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.hasFaults && a.rng.IntN(100) < percent
}

func (a *programAttempt) injectCrash() bool {
	if a.drawFault(4) {
		a.hasCrashed.Store(true)
		a.cancel()
	}
	return a.hasCrashed.Load()
}

func (a *programAttempt) Swap(ctx context.Context, w store.Write) (store.Record, bool, error) {
	if a.injectCrash() || a.drawFault(4) {
		return store.Record{}, false, ErrStoreDown
	}
	existing, swapped, err := a.Store.Swap(ctx, w)
	if a.injectCrash() || a.drawFault(8) {
		return store.Record{}, false, ErrStoreDown
	}
	return existing, swapped, err
}

func (a *programAttempt) runStep(ctx context.Context, name string, fn func(context.Context) error) error {
	hasExecuted := false
	value, err := idempotency.Step(ctx, name, func(ctx context.Context) (string, error) {
		if a.injectCrash() {
			return "", ErrStoreDown
		}
		hasExecuted = true
		a.mu.Lock()
		if a.finished[name] != "" {
			a.violations = append(a.violations, "finished step ran again: "+name)
		}
		value := fmt.Sprint(a.rng.Uint64(), strings.Repeat("x", a.rng.IntN(2)*3000))
		a.mu.Unlock()
		return value, fn(ctx)
	})
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.hasCrashed.Load() {
		return ErrStoreDown
	}
	a.trace = append(a.trace, fmt.Sprintf("%s(executed=%v)=%.40v", name, hasExecuted, err))
	if earlier := a.finished[name]; earlier != "" && earlier != value {
		a.violations = append(a.violations, "result changed: "+name)
	}
	if err == nil && ctx.Err() == nil {
		a.finished[name] = value
	}
	if err != nil && strings.Contains(err.Error(), "another branch") {
		a.violations = append(a.violations, "guard rejected: "+name)
	}
	return err
}

func (a *programAttempt) runLeaf(ctx context.Context, n *programNode, wrapError func(error) error) error {
	return a.runStep(ctx, n.name, func(ctx context.Context) error {
		duration := 3 * n.delay
		if n.kind == "timeout" && a.drawFault(30) {
			duration = time.Hour
		}
		select {
		case <-time.After(duration):
		case <-ctx.Done():
			return wrapError(ctx.Err())
		}
		if a.drawFault(30) {
			return wrapError(errDeclined)
		}
		if a.isTransactional {
			return InsertRow(ctx, n.name)
		}
		return nil
	})
}

func (a *programAttempt) runNode(ctx context.Context, n *programNode) (err error) {
	keepError := func(err error) error { return err }
	time.Sleep(n.delay)
	switch n.kind {
	case "timeout":
		ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
		defer cancel()
		return a.runLeaf(ctx, n, keepError)
	case "retryable":
		if err := a.runLeaf(ctx, n, idempotency.MarkRetryable); !errors.Is(err, errDeclined) {
			return err
		}
		return nil
	case "loop":
		for range 3 {
			err = a.runLeaf(ctx, n, keepError)
			if !errors.Is(err, errDeclined) {
				break
			}
		}
		return err
	case "sequence":
		if err := a.runNode(ctx, n.children[0]); err != nil {
			return err
		}
		return a.runNode(ctx, n.children[1])
	case "fallback", "compensate":
		err := a.runNode(ctx, n.children[0])
		a.mu.Lock()
		if a.takenBranches[n.name] && err == nil {
			a.violations = append(a.violations, "branch changed: "+n.name)
		}
		a.mu.Unlock()
		if !errors.Is(err, errDeclined) {
			return err
		}
		if a.runStep(ctx, n.name+"-branch", func(context.Context) error { return nil }) == nil {
			a.mu.Lock()
			a.takenBranches[n.name] = true
			a.mu.Unlock()
		}
		if fallbackErr := a.runNode(ctx, n.children[1]); n.kind == "fallback" || fallbackErr != nil {
			return fallbackErr
		}
		return err
	case "nested":
		return a.runStep(ctx, n.name, func(ctx context.Context) error { return a.runNode(ctx, n.children[0]) })
	case "group", "cancelGroup":
		group := new(errgroup.Group)
		if n.kind == "cancelGroup" {
			group, ctx = errgroup.WithContext(ctx)
		}
		group.SetLimit(n.limit)
		errs := make([]error, len(n.children))
		for index, child := range n.children {
			group.Go(func() error { errs[index] = a.runNode(ctx, child); return errs[index] })
		}
		if err := group.Wait(); n.kind == "cancelGroup" {
			return err
		}
		return errors.Join(errs...)
	}
	return a.runLeaf(ctx, n, keepError)
}

func checkProgram(t *testing.T, seed uint64, kinds []string, isTransactional bool) (violation, report string) {
	rng := rand.New(rand.NewPCG(seed, 1))
	program := &programNode{kind: "sequence", children: []*programNode{generateNode(rng, kinds, 3, "a"), generateNode(rng, kinds, 2, "b")}}
	model := &programModel{rng: rng, isTransactional: isTransactional, finished: map[string]string{}, takenBranches: map[string]bool{}}
	memoryStore := newMemoryStore(t)
	rowCounts := map[string]int{}
	for index := range 7 {
		ctx, cancel := context.WithCancel(t.Context())
		a := &programAttempt{Store: memoryStore, programModel: model, hasFaults: index < 4, cancel: cancel}
		cfg := config{Store: a, RerunAbandoned: true}
		txStore := &TxStore{Store: a}
		if isTransactional {
			cfg = config{Store: txStore}
		}
		service := newTestService(t, cfg, nil)
		startTime := time.Now()
		_, _, err := idempotency.Do(ctx, service.Middleware, newCall("k", ""), func(ctx context.Context) (bool, error) {
			if err := a.runStep(ctx, "init", func(context.Context) error { return nil }); err != nil {
				return false, err
			}
			err := a.runNode(ctx, program)
			if err == nil && a.hasFaults {
				err = errReceipt
			}
			return true, err
		})
		duration := time.Since(startTime)
		cancel()
		shutdownCtx, cancelShutdown := context.WithTimeout(t.Context(), time.Second)
		_ = service.Shutdown(shutdownCtx)
		cancelShutdown()
		a.hasCrashed.Store(true)
		time.Sleep(2 * time.Minute)
		model.trace = append(model.trace, fmt.Sprintf("| attempt %d ended after %v: %.60v\n", index, duration, err))
		for _, row := range txStore.Rows() {
			rowCounts[row]++
			if rowCounts[row] > 1 {
				model.violations = append(model.violations, "row committed twice: "+row)
			}
		}
		if index == 6 {
			if _, isRejection := errors.AsType[*idempotency.Error](err); isRejection || err != nil && strings.Contains(err.Error(), "another branch") {
				model.violations = append([]string{"rejected without faults: "}, model.violations...)
			} else if duration >= 2*time.Second {
				model.violations = append(model.violations, "delayed without faults: ")
			}
		}
	}
	if len(model.violations) == 0 {
		return "", ""
	}
	violation, _, _ = strings.Cut(model.violations[0], ":")
	return violation, fmt.Sprint("seed ", seed, " ", model.violations[0], "\n", program, "\n", model.trace)
}

// Each handler has four attempts with step failures, crashes and store faults, and then three without.
func TestGeneratedHandlersRepeatNoStepAndFinish(t *testing.T) {
	t.Parallel()
	const sequential = "step sequence fallback compensate nested loop timeout"
	for name, kinds := range map[string]string{
		"sequential": sequential, "transactional": sequential + " group", "group": sequential + " group",
		"retryable": sequential + " group retryable", "cancelGroup": sequential + " cancelGroup",
	} {
		t.Run(name, func(t *testing.T) {
			shortestReports := map[string]string{}
			for seed := range *programCount {
				synctest.Test(t, func(t *testing.T) {
					violation, report := checkProgram(t, seed, strings.Fields(kinds), name == "transactional")
					if earlier := shortestReports[violation]; earlier == "" || len(report) < len(earlier) {
						shortestReports[violation] = report
					}
				})
			}
			for violation, report := range shortestReports {
				if violation != "" {
					t.Error(report)
				}
			}
		})
	}
}
