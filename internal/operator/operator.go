// Package operator inspects and changes records by id, outside any run.
package operator

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/internal/record"
	"github.com/idempotency/idempotency/store"
)

// An Operator is safe for concurrent use.
type Operator struct {
	Inspector
	defaultTTL time.Duration
}

// New returns the operator of e's store.
func New(e *engine.Engine) *Operator {
	scanner, _ := store.As[store.Scanner](e.Config.Store)
	return &Operator{Inspector{e.Store, e.Segments, scanner, &e.Codec}, e.Config.TTL}
}

// The reasons for which a change is rejected.
var (
	ErrNoRecord      = errors.New("there is no such record")
	ErrRunning       = errors.New("the run is still in progress")
	ErrNotRunning    = errors.New("the run has already ended")
	errAlreadyDone   = errors.New("the key is done, not abandoned or paused")
	errRecordChanged = errors.New("the record changed during the operation; look it up again")
	errNeedsForce    = errors.New("the key is done, unreadable or has finished steps, so an effect could be repeated: use force to forget it anyway")
	errMissingSecret = errors.New("the record was encrypted with a secret that is not in Config.Secrets")
)

// Resolve stores a response for an abandoned or paused run, as if it had finished.
func (o *Operator) Resolve(ctx context.Context, address record.Address, target *Inspection, status int, response []byte) error {
	if err := target.checkStopped(); err != nil {
		return err
	}
	if target.EncryptedScope.Size() > 0 && target.Scope == "" {
		return errMissingSecret // the response would be unencrypted, or unreadable for the service
	}
	header := target.Header
	header.Status = status
	if address.Scope != "" {
		header.ScopeTag = record.HashScope(address.Scope) // format 1 has none
	}
	ttl := max(o.defaultTTL, target.TTL)
	if target.Merged {
		ttl = target.TTL // after the merge window, an identical request must run
	}
	return o.replaceRecord(ctx, target, record.Done, o.codec.AppendResponse(nil, &address, &header, response), ttl)
}

// Resume lets the next retry continue an abandoned run, with its steps.
func (o *Operator) Resume(ctx context.Context, target *Inspection) error {
	if err := target.checkStopped(); err != nil || target.State == record.Paused {
		return err
	}
	if _, err := o.segments.LoadAndExtend(ctx, target.ID, &target.Progress); err != nil {
		return err
	}
	paused := target.Record
	paused.TookOver = true
	return o.replaceRecord(ctx, target, record.Paused, paused.Append(nil, record.Paused), paused.TTL)
}

// Cancel signals the owner of a run to cancel its handler's context.
func (o *Operator) Cancel(ctx context.Context, id store.Key) error {
	call, cancel := o.store.NewCancelableCall(ctx)
	defer cancel()
	var target record.Record
	switch err := call.Fetch(id, &target); {
	case err != nil:
		return err
	case target.State.IsFree():
		return ErrNoRecord
	case !target.State.IsOpen():
		return ErrNotRunning
	}
	return call.SendSignal(id, target.Version.Owner(), record.CancelSignal)
}

// Forget releases a key, even if its record is unreadable. It rejects a run in
// progress and, unless force is set, a record that shows an effect.
func (o *Operator) Forget(ctx context.Context, target *Inspection, force bool) error {
	switch {
	case target.State.IsOpen():
		return ErrRunning
	case target.State.IsFree() && !target.Unreadable:
		return ErrNoRecord
	case target.changedDuringWait:
		return errRecordChanged // force applies only to the record that the caller saw
	case !force && (target.State.IsFinished() || slices.ContainsFunc(target.StepLog, record.Step.IsFinished) || target.Unreadable):
		return errNeedsForce
	}
	released := record.Record{StartedAt: time.Now(), ScopeTag: target.ScopeTag, TTL: o.defaultTTL}
	return o.replaceRecord(ctx, target, record.Released, released.Append(nil, record.Released), released.StoreTTL(record.Released))
}

// replaceRecord writes as a new owner, so that the previous owner's writes fail.
func (o *Operator) replaceRecord(ctx context.Context, target *Inspection, state record.State, data []byte, ttl time.Duration) error {
	if err := checkPrecondition(ctx, target); err != nil {
		return err
	}
	call, cancel := o.store.NewCancelableCall(ctx)
	defer cancel()
	_, swapped, err := call.Swap(&store.Write{
		Key: target.ID, Old: store.Version(target.Version), Purpose: store.Settle, VersionOnly: true,
		New: store.Record{Version: store.Version(record.NewOperatorVersion(state, time.Now())), Data: data, TTL: max(ttl, time.Millisecond)},
	})
	if err != nil {
		return fmt.Errorf("the write may or may not have been applied: %w", err)
	}
	if !swapped {
		return errRecordChanged
	}
	if !state.IsUnfinished() {
		// If this fails, the segments expire by their TTL, and Erase still finds them.
		_ = o.segments.Delete(ctx, slices.Collect(record.ListSegments(target.ID, target.Segments)))
	}
	return nil
}
