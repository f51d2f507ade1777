package engine

import (
	"cmp"
	"errors"
	"sync/atomic"
	"time"

	"github.com/idempotency/idempotency/internal/record"
	"github.com/idempotency/idempotency/store"
)

const (
	signalPollInterval = time.Second
	// signalTTL lets a signal outlast a store outage.
	signalTTL = 15 * time.Minute
	// attachSignalInterval is how often a follower repeats its signal, to show that a client is waiting.
	attachSignalInterval = 20 * time.Second
)

var errCanceledBySignal = errors.New("idempotency: the run was canceled by Operator.Cancel, or no retry adopted it")

// SendSignal adds signal to those of the run that owner has for the record parentID.
func (c StoreCall) SendSignal(parentID store.Key, owner record.Owner, signal record.Signals) error {
	segment := record.Segment{Kind: record.SignalSegment, ParentID: parentID}
	write := store.Write{Purpose: store.Settle, VersionOnly: true, New: store.Record{Data: segment.Append(nil), TTL: signalTTL}}
	for signals := signal; ; {
		ref := record.NewSignalRef(parentID, owner, signals)
		write.Key = ref.ID
		write.New.Version = store.Version(ref.Version)
		write.Old = cmp.Or(write.Old, write.New.Version) // so that a repeated signal restarts the TTL
		conflicting, swapped, err := c.Swap(&write)
		if swapped || err != nil {
			return err
		}
		write.Old = conflicting.Version
		signals = signal | record.Version(conflicting.Version).Signals()
	}
}

// A signalPoller schedules a run's reads of its signals. A short run makes none.
type signalPoller struct {
	nextPoll       time.Time // guarded by runRegistry.mu
	isPolling      atomic.Bool
	hasChunkWriter bool // guarded by isPolling
}

// pollSignalsIfDue does not block.
func (r *Run) pollSignalsIfDue(now time.Time) {
	if now.Before(r.signals.nextPoll) || r.lease.hasStopped() || r.signals.isPolling.Swap(true) {
		return
	}
	r.signals.nextPoll = now.Add(signalPollInterval - r.engine.runs.tickInterval()/2)
	go func() {
		defer r.signals.isPolling.Store(false)
		ref := record.NewSignalRef(r.lease.address.ID, r.lease.owner, 0)
		stored, _, err := r.engine.Store.newCall(r.ctx.parent).getRecord(ref.ID)
		if err != nil || r.lease.hasStopped() {
			return // a renewal reports an outage
		}
		signals := record.Version(stored.Version).Signals()
		if signals&record.AttachSignal != 0 {
			r.handleAttachSignal(signalTTL - stored.TTL)
		}
		if signals&record.CancelSignal != 0 {
			r.handlerRun.ctx.interruptHandler(errCanceledBySignal)
		}
	}()
}

// handleAttachSignal is called on each poll. signalAge is the time since a follower last sent the signal.
func (r *Run) handleAttachSignal(signalAge time.Duration) {
	if !r.signals.hasChunkWriter {
		r.signals.hasChunkWriter = true
		r.startChunkWriter()
	}
	// A retry that receives the response replaces the client that has disconnected.
	isFollowed := signalAge < attachSignalInterval*3/2
	if isFollowed && (r.handlerRun.Publication != nil || r.handlerRun.getStream().hasBegun()) {
		r.handlerRun.ctx.restartDetachTimer()
	}
}
