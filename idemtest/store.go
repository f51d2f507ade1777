package idemtest

import (
	"context"
	"sync"

	"github.com/idempotency/idempotency/internal/record"
	"github.com/idempotency/idempotency/store"
)

// A crashableStore discards the writes of crashed runs.
type crashableStore struct {
	store.Store

	mu      sync.Mutex
	crashed map[record.Owner]bool // has an entry for every run that has written
}

func newCrashableStore(inner store.Store) *crashableStore {
	return &crashableStore{Store: inner, crashed: map[record.Owner]bool{}}
}

// Unwrap implements [store.Wrapper].
func (s *crashableStore) Unwrap() store.Store { return s.Store }

// Swap implements [store.Store].
func (s *crashableStore) Swap(ctx context.Context, w store.Write) (store.Record, bool, error) {
	version := record.Version(w.New.Version)
	owner := version.Owner()
	s.mu.Lock()
	crashed := s.crashed[owner]
	s.crashed[owner] = crashed
	s.mu.Unlock()

	// A write of the lapsed state carries the crashed owner's token, but comes from a reader of
	// the record, so it must be applied.
	if crashed && version.State() != record.Lapsed {
		return store.Record{}, true, nil
	}
	return s.Store.Swap(ctx, w)
}

// crashAllRuns marks every run that has written so far as crashed.
func (s *crashableStore) crashAllRuns() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for owner := range s.crashed {
		s.crashed[owner] = true
	}
}
