package engine

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/idempotency/idempotency/internal/record"
)

// A lease is a run's ownership of its record. Every write of the run goes through
// it (see lease_write.go).
type lease struct {
	run     *Run
	address record.Address
	owner   record.Owner

	mu sync.Mutex
	// record has the latest known Version, with the Segments and Steps that are stored in
	// that version. Its only other field that changes is TTL.
	record record.Record
	// fieldRevision counts the changes to record that are not in its claim, and
	// savedFieldRevision those that the store has.
	fieldRevision, savedFieldRevision int
	maxWriteCount                     uint32    // the highest in any version that this run has sent
	renewedAt                         time.Time // when the latest applied write was sent
	isRenewing                        bool
	pendingWriteCount                 int  // writes in flight, excluding a renewal
	lockCount                         int  // transactions that lock the record, which then needs no renewal
	isFinishing                       bool // the final write has begun, and does not include the steps
	isStopped                         bool // the record must no longer be renewed
}

var errLeaseLost = errors.New("idempotency: another run has taken over the key")

func (l *lease) initFromClaim(r *Run, address record.Address, written *claim) {
	l.run = r
	l.address = address
	l.record = written.newRecord
	l.owner = written.newRecord.Version.Owner()
	l.renewedAt = written.sentAt
	if l.record.Trace != "" { // Trace was set after the claim was written
		l.fieldRevision++
	}
}

func (l *lease) logAttributes() logAttributes {
	return logAttributes{l.address.ID, l.record.Route, l.record.RequestID}
}

// tryBeginRenewal reports whether a renewal is due. If so, the caller must call renewLease.
func (l *lease) tryBeginRenewal(now time.Time) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.isStopped || l.lockCount > 0 || l.isRenewing || now.Sub(l.renewedAt) < l.record.Lease/4 {
		return false
	}
	l.isRenewing = true
	return true
}

// renewLease extends the lease. It returns the record's state, or Missing if that is
// unknown or no longer relevant.
func (l *lease) renewLease() (state record.State) {
	e := l.run.engine
	// A renewal that times out must leave time for another within the lease.
	timeout := min(e.Config.StoreTimeout, max(e.Config.Lease*2/5, time.Second))
	update := recordUpdate{kind: renewalUpdate, state: record.Running}
	var err error
	for shouldRetry := true; shouldRetry; {
		call, cancel := e.Store.newCallWithTimeout(l.run.ctx.parent, context.Background(), timeout)
		state, shouldRetry, err = l.trySwap(call, &update)
		cancel()
		// A renewal does not wait for replicas, so a former primary may have served it.
		if state == stateLost && !update.durable {
			update.durable = true
			shouldRetry = true
		}
	}

	l.mu.Lock()
	l.isRenewing = false
	isNeeded := !l.isStopped && l.lockCount == 0
	hasPendingWrite := l.pendingWriteCount > 0
	l.mu.Unlock()
	if isNeeded && err != nil {
		e.Reporter.reportIncident(RenewalFailed, l.logAttributes(), err)
	}
	if !isNeeded || hasPendingWrite { // that write may have released the key, and detects a lost lease itself
		return record.Missing
	}
	return state
}

// checkExpiry reports whether a full lease has passed since the last applied write,
// so that another run may own the key, and whether a transaction has locked the record.
func (l *lease) checkExpiry() (isExpired, isLocked bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return time.Since(l.renewedAt) >= l.record.Lease, l.lockCount > 0
}

// ownsRecord reports whether fetched is open and belongs to this run.
func (l *lease) ownsRecord(fetched *record.Record) bool {
	return fetched.State.IsOpen() && fetched.Version.Owner() == l.owner
}

// extendTTL raises the record's TTL to at least ttl, from the next write on.
func (l *lease) extendTTL(ttl time.Duration) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.record.Merged && ttl > l.record.TTL {
		l.record.TTL = ttl
		l.fieldRevision++
	}
}

// beginFinalWrite increments pendingWriteCount, and never decrements it.
func (l *lease) beginFinalWrite(update *recordUpdate) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.pendingWriteCount++
	l.isFinishing = update.data != nil // a renewal that conflicts with the response then does not download it
}

func (l *lease) addPendingWriteCount(delta int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.pendingWriteCount += delta
}

func (l *lease) addLockCount(delta int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.lockCount += delta
}

func (l *lease) loadProgress() record.Progress {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.record.Progress
}

func (l *lease) loadSegmentLifetime() segmentLifetime {
	return newSegmentLifetime(new(l.loadProgress()))
}

func (l *lease) hasStopped() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.isStopped
}

// stopRenewals reports whether this is its first call.
func (l *lease) stopRenewals() bool {
	l.mu.Lock()
	wasStopped := l.isStopped
	l.isStopped = true
	l.mu.Unlock()
	l.run.engine.waiter.notifyRunEnded(RunID{l.address.ID, l.owner})
	return !wasStopped
}
