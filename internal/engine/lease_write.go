package engine

import (
	"time"

	"github.com/idempotency/idempotency/internal/record"
	"github.com/idempotency/idempotency/store"
)

// A write can be applied without an acknowledgement, or long after it has timed out.
// Two invariants prevent such a write from losing a finished step:
//
//   - A write that changes the steps has a version that no other write has.
//   - A write replaces only a version whose steps it includes, because this run has
//     written or read that version.
//
// A renewal repeats the current version, so a store can extend it without receiving its data.

// A recordUpdate is a write that a run makes to its record.
type recordUpdate struct {
	kind  updateKind
	state record.State
	data  []byte       // for a state without a Progress; otherwise the lease encodes the record
	step  *record.Step // added if and only if this write is applied
	tx    store.Tx     // committed together with the write
	// durable gives a renewal the replication guarantee of other writes.
	durable bool
}

type updateKind uint8

const (
	renewalUpdate updateKind = iota
	stepUpdate
	finalUpdate
	amendmentUpdate // replaces this run's Done record
)

// stateLost is the state that a write returns if the record has another owner.
const stateLost record.State = 0xff

// applyUpdate writes update if the record is still open and owned by this run. It
// returns the record's resulting state.
func (l *lease) applyUpdate(call StoreCall, update recordUpdate) (record.State, error) {
	for {
		if state, shouldRetry, err := l.trySwap(call, &update); !shouldRetry {
			return state, err
		}
	}
}

// trySwap makes one swap. shouldRetry is true if another write of this run was applied
// first, or a reader has marked the record Lapsed.
func (l *lease) trySwap(call StoreCall, update *recordUpdate) (_ record.State, shouldRetry bool, _ error) {
	buffer := record.GetBuffer()
	defer record.PutBuffer(buffer)
	write, content := l.prepareWrite(update, buffer)
	var sentAt time.Time
	extendsLease := update.state == record.Running
	if extendsLease {
		sentAt = time.Now()
	}
	conflicting, swapped, err := call.swapInTx(update.tx, &write)
	switch conflictingVersion := record.Version(conflicting.Version); {
	case err != nil:
		return record.Missing, false, err
	case swapped:
		if extendsLease {
			l.recordAppliedWrite(record.Version(write.New.Version), &content, update.step, sentAt)
		}
		return update.state, false, nil
	case conflictingVersion.Owner() != l.owner:
		return stateLost, false, nil
	case !conflictingVersion.State().IsOpen() && (update.kind != amendmentUpdate || conflictingVersion.State() != record.Done):
		return conflictingVersion.State(), false, nil
	}
	err = l.adoptVersion(conflicting)
	return record.Missing, err == nil, err
}

// writeContent identifies what a write of an unfinished record stores.
type writeContent struct {
	log           logSnapshot
	fieldRevision int
}

func (l *lease) prepareWrite(update *recordUpdate, buffer *[]byte) (write store.Write, content writeContent) {
	l.mu.Lock()
	defer l.mu.Unlock()
	write = store.Write{
		Key: l.address.ID, Old: store.Version(l.record.Version), Purpose: store.Settle, Scope: uint64(l.run.limitScope),
		VersionOnly: update.data != nil || l.isFinishing,
		New:         store.Record{Version: store.Version(l.nextVersion(update)), Data: update.data, TTL: l.record.StoreTTL(update.state)},
	}
	if update.data != nil {
		return write, content
	}

	content = writeContent{logSnapshot{segments: l.record.Segments, inline: l.record.Steps}, l.fieldRevision}
	if update.kind != renewalUpdate {
		content.log = l.run.log.takeSnapshot()
	} else if !update.durable {
		write.Purpose = store.Renew
	}
	if update.step != nil {
		content.log.inline = append(content.log.inline, *update.step)
	}
	newRecord := l.record
	newRecord.Segments = content.log.segments
	newRecord.Steps = content.log.inline
	*buffer = newRecord.Append(*buffer, update.state)
	write.New.Data = *buffer
	return write, content
}

func (l *lease) nextVersion(update *recordUpdate) record.Version {
	current := l.record.Version
	switch {
	case update.kind == finalUpdate:
		return current.WithState(update.state, 0) // equal on every attempt, so that the store detects a repeat
	case update.kind == amendmentUpdate:
		return current.WithState(update.state, 1)
	case update.kind == renewalUpdate && current.State() == record.Running && l.fieldRevision == l.savedFieldRevision:
		return current
	}
	l.maxWriteCount = max(l.maxWriteCount, current.WriteCount()) + 1
	return current.WithState(record.Running, l.maxWriteCount)
}

func (l *lease) recordAppliedWrite(version record.Version, content *writeContent, committed *record.Step, sentAt time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if committed != nil {
		l.run.log.appendCommitted(*committed)
	}
	l.run.log.markSaved(content.log.appendedCount)
	l.savedFieldRevision = max(l.savedFieldRevision, content.fieldRevision)
	if version.WriteCount() > l.record.Version.WriteCount() {
		l.record.Version = version
		l.record.Segments = content.log.segments
		l.record.Steps = content.log.inline
	}
	if sentAt.After(l.renewedAt) {
		l.renewedAt = sentAt
	}
}

// adoptVersion merges conflicting, a version of this run's record that the lease lacks. The
// log can lack only entries whose commit was not acknowledged, and those are inline.
func (l *lease) adoptVersion(conflicting store.Record) error {
	var decoded record.Record
	if len(conflicting.Data) == 0 { // after a VersionOnly write; a renewal must still not drop a step
		snapshot := l.run.log.takeSnapshot()
		decoded.Segments = snapshot.segments
		decoded.Steps = snapshot.inline
	} else if err := decoded.Decode(conflicting); err != nil {
		return err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.record.Version = record.Version(conflicting.Version)
	l.record.Segments = decoded.Segments
	l.record.Steps = decoded.Steps
	l.run.log.appendCommitted(decoded.Steps...)
	return nil
}
