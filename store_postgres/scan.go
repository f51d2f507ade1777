package pgstore

import (
	"context"
	"iter"
	"math"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/idempotency/idempotency/store"
)

const (
	maxPageBytes     = 4 << 20
	minPageRows      = 64
	maxPageRows      = 2000
	serverTimePerRow = 4 * time.Microsecond // an estimate
)

// Scan implements [store.Scanner]. It reads one page of records at a time, and holds
// no connection, transaction or snapshot while the loop body runs.
func (s *Store) Scan(ctx context.Context, head int) iter.Seq2[store.Entry, error] {
	prefixBytes := min(max(head, 0), math.MaxInt32-1) // substring adds 1 to its length argument
	return func(yield func(store.Entry, error) bool) {
		if err := s.scanner.yieldEntries(ctx, prefixBytes, yield); err != nil {
			yield(store.Entry{}, wrapError(err))
		}
	}
}

// A scanner reads the table in key order.
type scanner struct {
	pool    *dedicatedPool
	scanSQL string
}

// yieldEntries passes each unexpired record to yield, with the first prefixBytes of
// its data, until yield returns false.
func (s *scanner) yieldEntries(ctx context.Context, prefixBytes int, yield func(store.Entry, error) bool) error {
	pageSize, err := s.choosePageSize(ctx, prefixBytes)
	if err != nil {
		return err
	}
	page := make([]store.Entry, 0, pageSize)
	afterKey := []byte{}
	for {
		page, err = s.appendPage(ctx, page[:0], afterKey, prefixBytes, pageSize)
		if err != nil {
			return err
		}
		for _, entry := range page {
			if entry.TTL > 0 && !yield(entry, nil) {
				return nil
			}
		}
		if len(page) < pageSize {
			return nil
		}
		lastKey := page[pageSize-1].Key
		afterKey = lastKey[:]
	}
}

// choosePageSize returns a row count that takes the server about one round-trip time
// to read. Larger pages would delay requests that need the server's CPU, and with
// smaller pages network latency would dominate the scan.
func (s *scanner) choosePageSize(ctx context.Context, prefixBytes int) (int, error) {
	roundTripTime := time.Duration(math.MaxInt64)
	for range 3 { // the first sample may include connecting and preparing
		start := time.Now()
		if _, err := s.appendPage(ctx, nil, []byte{}, 0, 0); err != nil {
			return 0, err
		}
		roundTripTime = min(roundTripTime, time.Since(start))
	}
	limitByTime := int(min(max(roundTripTime/serverTimePerRow, minPageRows), maxPageRows))
	limitByBytes := max(maxPageBytes/(prefixBytes+1), 4)
	return min(limitByTime, limitByBytes), nil
}

// appendPage appends up to pageSize rows that follow afterKey, including expired rows.
func (s *scanner) appendPage(ctx context.Context, page []store.Entry, afterKey []byte, prefixBytes, pageSize int) ([]store.Entry, error) {
	b := new(pgx.Batch)
	b.Queue(s.scanSQL, afterKey, prefixBytes, pageSize).Query(func(rows pgx.Rows) error {
		var key, version pgtype.DriverBytes // valid only until the next row
		var entry store.Entry
		var ttlMicroseconds int64
		_, err := pgx.ForEachRow(rows, []any{&key, &version, &entry.Data, &entry.Size, &ttlMicroseconds}, func() error {
			if len(key) != len(entry.Key) || len(version) != len(entry.Version) {
				return newMalformedRowError(key, version)
			}
			entry.Key = store.Key(key)
			entry.Version = store.Version(version)
			entry.TTL = time.Duration(ttlMicroseconds) * time.Microsecond
			page = append(page, entry)
			return nil
		})
		return err
	})
	err := s.pool.sendMaintenanceBatch(ctx, b)
	return page, err
}
