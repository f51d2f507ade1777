package orphan

import (
	"time"

	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/internal/operator"
	"github.com/idempotency/idempotency/internal/record"
)

// maxClockSkew widens the range of records that a scan reports.
const maxClockSkew = 30 * time.Second

// A crash describes the stale registry entries that this replica has taken over.
type crash struct {
	since       time.Time // the earliest of their Since
	lastAliveAt time.Time // the latest of their AliveAt
	isScanning  bool
	retryAt     time.Time // of a scan that has failed
}

// updateRegistry writes or removes this replica's entry, and takes over stale ones. It reports
// whether another tick is needed.
func (w *Watcher) updateRegistry() bool {
	w.mu.Lock()
	own := w.buildOwnEntry() // it can replace w.registered
	registered := w.registered
	mayScan := w.crash == nil
	w.mu.Unlock()

	result, err := w.registry.updateEntries(w.ctx, own, mayScan)

	w.mu.Lock()
	defer w.mu.Unlock()
	if result.crash != nil { // even after an error, because the write may have been applied
		w.crash = result.crash
	}
	if registered != nil && !isClosed(registered) {
		close(registered)
	}
	w.failureCount++
	if err == nil {
		w.failureCount = 0
	}
	return own != nil || w.crash != nil || result.hasOthers || err != nil && w.failureCount < maxIdleFailureCount
}

// buildOwnEntry returns nil if the replica has become idle. It requires mu.
func (w *Watcher) buildOwnEntry() *record.Replica {
	isServing := w.hasRequest.Swap(false) || w.isAwaited || w.registered != nil && w.engine.HasWork()
	w.isAwaited = false
	if !isServing && w.crash == nil && len(w.stoppedRuns) == 0 {
		w.registered = nil
		return nil
	}
	if w.registered == nil {
		w.registered = make(chan struct{})
	}
	now := time.Now()
	own := &record.Replica{AliveAt: now, Since: now, IsScanning: w.crash != nil}
	if w.crash != nil {
		own.Since = w.crash.since
	}
	for _, run := range w.stoppedRuns {
		if run.writtenAt.Before(own.Since) {
			own.Since = run.writtenAt
		}
	}
	return own
}

func isClosed(channel <-chan struct{}) bool {
	select {
	case <-channel:
		return true
	default:
		return false
	}
}

// scanAfterCrash adds the stopped runs that a crashed replica may have left unreported. If
// the scan fails, it is repeated a minute later.
func (w *Watcher) scanAfterCrash() {
	w.mu.Lock()
	current := w.crash
	w.mu.Unlock()
	w.engine.Config.Logger.Warn("idempotency: a replica stopped without reporting its runs; scanning for orphaned runs")

	var scanErr error
	for found, err := range w.stores[0].Scan(w.ctx) {
		if scanErr = err; err == nil && isStopped(found) && w.engine.IsOwnService(&found.Header) {
			w.addScannedRun(found, current)
		}
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	current.isScanning = false
	current.retryAt = time.Now().Add(orphanDelay)
	if scanErr == nil {
		w.crash = nil
	} else if w.ctx.Err() == nil {
		w.engine.Config.Logger.Error("idempotency: cannot scan for orphaned runs", "error", scanErr)
	}
}

func (w *Watcher) addScannedRun(found *operator.Inspection, current *crash) {
	storedState := found.Version.State()
	writtenAt := time.Now().Add(found.RemainingTTL - found.StoreTTL(storedState))
	if writtenAt.Before(current.since.Add(-maxClockSkew)) {
		return // it has been reported before
	}
	stoppedAt := writtenAt
	if storedState == record.Lapsed { // its last write is a reader's mark, perhaps this scan's
		stoppedAt = current.lastAliveAt.Add(tickInterval + 2*found.Lease)
	}
	w.addStoppedRun(engine.RunID{Key: found.ID, Owner: found.Version.Owner()}, stoppedRun{writtenAt, stoppedAt.Add(orphanDelay)})
}
