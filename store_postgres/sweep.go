package pgstore

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
)

const (
	sweepBatchRows    = 1000
	sweepBatchTimeout = 30 * time.Second
)

// A rowDeleter deletes expired rows.
type rowDeleter struct {
	pool     *dedicatedPool
	sweepSQL string
}

// deleteExpiredRows deletes all expired rows. Each batch starts at the expiry time
// where the previous one ended, to skip dead index entries that are not yet vacuumed.
func (s *rowDeleter) deleteExpiredRows(ctx context.Context) error {
	var cursor time.Time
	for {
		deletedCount, nextCursor, err := s.deleteBatch(ctx, cursor)
		if err != nil || deletedCount < sweepBatchRows {
			return err
		}
		cursor = nextCursor
	}
}

func (s *rowDeleter) deleteBatch(ctx context.Context, cursor time.Time) (deletedCount int, nextCursor time.Time, err error) {
	ctx, cancel := context.WithTimeout(ctx, sweepBatchTimeout)
	defer cancel()
	b := new(pgx.Batch)
	b.Queue(asyncCommitSQL) // if a crash loses the deletion, a later sweep repeats it
	b.Queue(s.sweepSQL, cursor, sweepBatchRows).QueryRow(func(row pgx.Row) error { return row.Scan(&deletedCount, &nextCursor) })
	err = s.pool.sendMaintenanceBatch(ctx, b)
	return deletedCount, nextCursor, err
}
