// Package orphan reports runs that have been abandoned or paused for a minute without a retry.
//
// A replica remembers the runs that it has stopped itself, and reads each again a minute later.
// A crash loses that list, and leaves runs that are in none. So a replica that has runs also
// keeps an entry in a registry. Another that finds the entry stale scans the store once.
package orphan

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/internal/operator"
	"github.com/idempotency/idempotency/internal/record"
	"github.com/idempotency/idempotency/store"
)

const (
	orphanDelay  = time.Minute
	tickInterval = 10 * time.Second
	// reportConcurrency is the number of concurrent reads, and so of calls to the hook.
	reportConcurrency = 16
	// maxIdleFailureCount ends the ticks of an idle middleware whose store has been closed.
	maxIdleFailureCount = 30
)

// A Hook receives an orphaned run.
type Hook func(context.Context, *operator.Inspection)

// A Watcher implements [engine.RunWatcher]. It has a timer only while there is something to
// watch, and no goroutine between ticks.
type Watcher struct {
	engine   *engine.Engine
	stores   operator.Stores
	hook     Hook      // may be nil
	registry *registry // nil if a crash loses the records, or they cannot be scanned
	ctx      context.Context
	cancel   context.CancelFunc
	tasks    sync.WaitGroup

	// hasRequest is set if the replica is registered, and a request has begun since the last tick.
	hasRequest atomic.Bool
	tickMu     sync.Mutex // held during a tick

	mu           sync.Mutex
	timer        *time.Timer   // nil if no tick is scheduled
	registered   chan struct{} // nil without a registry entry; closed when its first write has ended
	isAwaited    bool          // a request has begun while registered was open
	stoppedRuns  map[engine.RunID]stoppedRun
	isReporting  bool
	crash        *crash // the scan that is due or running
	failureCount int
}

type stoppedRun struct{ writtenAt, dueAt time.Time }

// New returns an idle watcher.
func New(e *engine.Engine, stores operator.Stores, hook Hook) *Watcher {
	w := &Watcher{engine: e, stores: stores, hook: hook, stoppedRuns: map[engine.RunID]stoppedRun{}}
	w.ctx, w.cancel = context.WithCancel(context.Background())
	_, isLocal := store.As[store.Local](e.Config.Store)
	if _, canScan := store.As[store.Scanner](e.Config.Store); canScan && !isLocal {
		w.registry = newRegistry(e, hook != nil)
	}
	return w
}

// Start makes the watcher look for replicas that crashed before this one started.
func (w *Watcher) Start() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.registry != nil {
		w.scheduleTick()
	}
}

// NoteRequest implements [engine.RunWatcher].
func (w *Watcher) NoteRequest() <-chan struct{} {
	if w.registry == nil || w.hasRequest.Load() {
		return nil
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.ctx.Err() != nil {
		return nil
	}
	if w.registered == nil {
		w.registered = make(chan struct{})
		w.tasks.Go(w.runTick)
	}
	if isClosed(w.registered) {
		w.hasRequest.Store(true)
		return nil
	}
	w.isAwaited = true
	return w.registered
}

// WatchStoppedRun implements [engine.RunWatcher].
func (w *Watcher) WatchStoppedRun(id engine.RunID) {
	now := time.Now()
	w.addStoppedRun(id, stoppedRun{now, now.Add(orphanDelay)})
}

func (w *Watcher) addStoppedRun(id engine.RunID, run stoppedRun) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.stoppedRuns[id] = run
	w.scheduleTick()
}

// scheduleTick requires mu.
func (w *Watcher) scheduleTick() {
	if w.timer != nil || w.ctx.Err() != nil {
		return
	}
	w.timer = time.AfterFunc(tickInterval, func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.timer = nil
		if w.ctx.Err() == nil {
			w.tasks.Go(w.runTick)
		}
	})
}

func (w *Watcher) runTick() {
	w.tickMu.Lock()
	defer w.tickMu.Unlock()
	needsTick := w.registry != nil && w.updateRegistry()

	w.mu.Lock()
	defer w.mu.Unlock()
	if w.crash != nil && !w.crash.isScanning && time.Now().After(w.crash.retryAt) && w.ctx.Err() == nil {
		w.crash.isScanning = true
		w.tasks.Go(w.scanAfterCrash)
	}
	if !w.isReporting && len(w.stoppedRuns) > 0 && w.ctx.Err() == nil {
		w.isReporting = true
		w.tasks.Go(w.reportDueRuns)
	}
	if needsTick || len(w.stoppedRuns) > 0 {
		w.scheduleTick()
	}
}

func (w *Watcher) reportDueRuns() {
	var group errgroup.Group
	group.SetLimit(reportConcurrency)
	for id, run := range w.listDueRuns() {
		group.Go(func() error {
			hasExpired := time.Since(run.dueAt) > w.engine.Config.TTL
			if w.ctx.Err() == nil && (w.reportIfOrphaned(id) == nil || hasExpired) {
				w.mu.Lock()
				defer w.mu.Unlock()
				delete(w.stoppedRuns, id)
			}
			return nil
		})
	}
	_ = group.Wait() // after an error, a run is due again at the next tick
	w.mu.Lock()
	defer w.mu.Unlock()
	w.isReporting = false
}

func (w *Watcher) listDueRuns() map[engine.RunID]stoppedRun {
	w.mu.Lock()
	defer w.mu.Unlock()
	now, dueRuns := time.Now(), map[engine.RunID]stoppedRun{}
	for id, run := range w.stoppedRuns {
		if !run.dueAt.After(now) {
			dueRuns[id] = run
		}
	}
	return dueRuns
}

var errGracePeriod = errors.New("the run's grace period has not expired")

// reportIfOrphaned reports the run unless it has finished, or a retry has replaced it. That
// retry's replica then watches it.
func (w *Watcher) reportIfOrphaned(id engine.RunID) error {
	copies, err := w.stores.LookupCopies(w.ctx, id.Key, (*operator.Inspector).Lookup)
	isUnwatched := func(stored operator.Copy) bool {
		return stored.Version.Owner() == id.Owner || stored.Version.IsFromOperator()
	}
	found := copies[0].Inspection
	if err == nil && found.State == record.Lapsed { // in a previous store, which no scan has marked
		return errGracePeriod
	}
	if err != nil || !isStopped(&found) || !slices.ContainsFunc(copies, isUnwatched) {
		return err
	}
	w.engine.Reporter.ReportOrphanedRun(id.Key, &found.Record)
	if w.hook == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(w.ctx, orphanDelay/2)
	defer cancel()
	defer func() {
		if value := recover(); value != nil { // a crash would repeat the report, and so the panic
			w.engine.Config.Logger.Error("idempotency: Config.OnOrphanedRun panicked", "panic", value)
		}
	}()
	w.hook(ctx, &found)
	return w.ctx.Err() // after Stop, the hook may not have finished its work
}

func isStopped(found *operator.Inspection) bool {
	return found.State == record.Abandoned || found.State == record.Paused
}

// Stop ends the watcher. It leaves its registry entry for another replica to find, unless
// isDrained is set and there is nothing left to report.
func (w *Watcher) Stop(ctx context.Context, isDrained bool) {
	w.mu.Lock()
	w.cancel()
	if w.timer != nil {
		w.timer.Stop()
	}
	w.mu.Unlock()

	stopped := make(chan struct{})
	go func() {
		w.tasks.Wait()
		close(stopped)
	}()
	select {
	case <-stopped:
	case <-ctx.Done():
		return
	}
	w.mu.Lock()
	canLeave := isDrained && w.registered != nil && len(w.stoppedRuns) == 0 && w.crash == nil
	w.registered = nil
	w.mu.Unlock()
	if canLeave {
		_, _ = w.registry.updateEntries(ctx, nil, false) // if this fails, another replica scans once
	}
}
