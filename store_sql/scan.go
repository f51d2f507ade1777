package sqlstore

import (
	"context"
	"iter"
	"math"

	"github.com/idempotency/idempotency/store"
)

const (
	maxPageBytes = 4 << 20
	minPageRows  = 4
	maxPageRows  = 500
)

// Scan implements [store.Scanner]. It reads one page of records at a time, in key order,
// and holds no connection or snapshot while the loop body runs.
func (s *Store) Scan(ctx context.Context, prefixLength int) iter.Seq2[store.Entry, error] {
	prefixLength = min(max(prefixLength, 0), math.MaxInt32-1)
	pageSize := min(max(maxPageBytes/(prefixLength+1), minPageRows), maxPageRows)
	return func(yield func(store.Entry, error) bool) {
		afterKey := []byte{0} // precedes every key, and follows the row of guard.sql
		for {
			var page []store.Entry
			err := s.runMaintenance(ctx, func(c *conn) (err error) {
				page, err = c.queryEntries(ctx, s.statements.scan, 1, prefixLength, afterKey, pageSize)
				return err
			})
			if err != nil {
				yield(store.Entry{}, wrapError(err))
				return
			}
			for _, entry := range page {
				if !isExpired(entry) && !yield(entry, nil) {
					return
				}
			}
			if len(page) < pageSize {
				return
			}
			afterKey = page[pageSize-1].Key[:]
		}
	}
}

// runMaintenance calls use with a connection. Scans and sweeps together use at most
// one, so that they cannot delay a batch. use must be safe to repeat.
func (s *Store) runMaintenance(ctx context.Context, use func(*conn) error) error {
	if err := s.maintenanceLock.Acquire(ctx, 1); err != nil {
		return err
	}
	defer s.maintenanceLock.Release(1)
	if s.pool.withConn(ctx, use) == nil {
		return nil
	}
	return s.pool.withConn(ctx, use) // the server may have closed an idle connection
}
