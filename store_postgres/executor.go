package pgstore

import (
	"cmp"
	"context"
	"slices"
	"sync/atomic"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/idempotency/idempotency/internal/batch"
	"github.com/idempotency/idempotency/store"
)

// An executor runs the batches of a [batch.Queue], each in one round trip.
type executor struct {
	pool       *dedicatedPool
	statements *statements
	isReadOnly bool // the store cannot write, so it cannot wait for a standby either

	// unneededReadCount counts the single creates that have read since the last conflict.
	unneededReadCount atomic.Int64
}

// readsPerRoundTrip is how many unnecessary reads cost as much as a round trip of 1 ms.
// If conflicts are rarer than that, it is cheaper to read only after one.
const readsPerRoundTrip = 40

// executeBatch is a [batch.ExecFunc].
func (e *executor) executeBatch(ctx context.Context, ops []*batch.Op) {
	pooledConn, err := e.pool.acquireConn(ctx)
	if err != nil {
		for _, op := range ops {
			op.Reject(err)
		}
		return
	}
	defer pooledConn.Release()
	conn := pooledConn.Conn()

	reader := &rowReader{ops: ops}
	if isSingleWrite(ops) {
		err = e.sendSingleWrite(ctx, conn, ops, reader)
	} else {
		err = e.sendOps(ctx, conn, ops, reader)
	}
	err = cmp.Or(err, takeStandbyWaitError(conn.PgConn()))
	if err != nil {
		e.pool.recoverConn(ctx, conn, err)
		setBatchError(ops, err)
		return
	}
	isUnconfirmed := reader.hasSyncStandby && !e.isReadOnly && !hasAwaitedStandby(ops)
	for _, op := range ops {
		resolveResult(op)
		if isUnconfirmed {
			retryIfUnconfirmed(op)
		}
	}
}

// isSingleWrite reports whether ops is the first attempt at one write. A retry needs
// sendOps, which skips locked rows.
func isSingleWrite(ops []*batch.Op) bool {
	return len(ops) == 1 && ops[0].RetryCount == 0 && !ops[0].AwaitsReplication && len(ops[0].New.Data) > 0
}

// sendSingleWrite is the fast path for one write, which needs no arrays.
func (e *executor) sendSingleWrite(ctx context.Context, conn *pgx.Conn, ops []*batch.Op, reader *rowReader) error {
	op := ops[0]
	if needsReplace(op) {
		return sendWithSettings(ctx, conn, buildSingleWrite(ops, e.statements.replaceOne, op.Old[:]))
	}
	if op.Purpose == store.Claim && e.unneededReadCount.Load() >= readsPerRoundTrip {
		if err := sendWithSettings(ctx, conn, buildSingleWrite(ops, e.statements.createOne)); err != nil || op.OK {
			return err
		}
	}
	b := buildSingleWrite(ops, e.statements.createOne)
	b.Queue(e.statements.readOne, op.Key[:], op.New.Version[:], int32(op.MaxDataBytes)).Query(reader.readRows)
	err := sendWithSettings(ctx, conn, b)
	if op.OK {
		e.unneededReadCount.Add(1)
	} else {
		e.unneededReadCount.Store(0)
	}
	return err
}

// buildSingleWrite returns a batch that executes sql for ops[0], and sets its OK if that writes a row.
func buildSingleWrite(ops []*batch.Op, sql string, extraArgs ...any) *pgx.Batch {
	op := ops[0]
	b := newWriteBatch(ops)
	args := append([]any{op.Key[:], op.New.Version[:], op.New.Data, op.TTLMilliseconds()}, extraArgs...)
	b.Queue(sql, args...).Exec(func(tag pgconn.CommandTag) error {
		op.OK = tag.RowsAffected() > 0
		return nil
	})
	return b
}

// newWriteBatch returns a batch that has the commit mode for ops.
func newWriteBatch(ops []*batch.Op) *pgx.Batch {
	b := &pgx.Batch{QueuedQueries: make([]*pgx.QueuedQuery, 0, 3)}
	if allowsAsyncCommit(ops) {
		b.Queue(asyncCommitSQL)
	}
	return b
}

func (e *executor) sendOps(ctx context.Context, conn *pgx.Conn, ops []*batch.Op, reader *rowReader) error {
	var creates, replaces opColumns // creates includes reads
	for _, op := range ops {
		if needsReplace(op) {
			replaces.appendOp(op)
		} else {
			creates.appendOp(op)
		}
	}
	b := newWriteBatch(ops)
	// Only inserts wait for locks. They run first and in key order, so batches cannot deadlock.
	if creates.hasWrites {
		b.Queue(e.statements.create, creates.keys, creates.newVersions, creates.data, creates.ttls, creates.maxDataBytes).Query(reader.readRows)
	} else if len(creates.keys) > 0 {
		b.Queue(e.statements.read, creates.keys, creates.maxDataBytes).Query(reader.readRows)
	}
	if len(replaces.keys) > 0 {
		b.Queue(e.statements.replace, replaces.keys, replaces.newVersions, replaces.data, replaces.ttls, replaces.oldVersions).Query(reader.readRows)
	}
	if slices.ContainsFunc(ops, func(op *batch.Op) bool { return op.AwaitsReplication }) {
		b.Queue(e.statements.awaitStandby)
	}
	return sendWithSettings(ctx, conn, b)
}

// needsReplace reports whether op's next attempt uses replace.sql instead of
// create.sql. A write starts with the statement that matches op.IsCreate, and
// alternates between the two until one of them determines its result.
func needsReplace(op *batch.Op) bool {
	if op.IsRead() {
		return false
	}
	isOddPhase := op.Phase%2 == 1
	return op.IsCreate() == isOddPhase
}

// isLookup reports whether op's next attempt only reads the row.
func isLookup(op *batch.Op) bool { return op.IsRead() || op.IsTouch() && !needsReplace(op) }

// asyncCommitSQL lets the transaction commit without waiting for its WAL flush.
const asyncCommitSQL = "SELECT set_config('synchronous_commit', 'off', true)"

// allowsAsyncCommit reports whether ops contains writes, all of them are Unflushed, and no op awaits replication.
func allowsAsyncCommit(ops []*batch.Op) bool {
	hasUnflushed := false
	for _, op := range ops {
		if !op.IsRead() && !op.Unflushed || op.AwaitsReplication {
			return false
		}
		hasUnflushed = hasUnflushed || op.Unflushed
	}
	return hasUnflushed
}

// opColumns holds ops as the parallel arrays that a statement passes to unnest.
type opColumns struct {
	keys         [][]byte
	oldVersions  [][]byte
	newVersions  [][]byte // nil, which is NULL, for a lookup
	data         [][]byte
	ttls         []int64 // in milliseconds
	maxDataBytes []int32
	hasWrites    bool // at least one op is not a lookup
}

func (c *opColumns) appendOp(op *batch.Op) {
	var newVersion []byte
	if !isLookup(op) {
		newVersion = op.New.Version[:]
		c.hasWrites = true
	}
	c.keys = append(c.keys, op.Key[:])
	c.oldVersions = append(c.oldVersions, op.Old[:])
	c.newVersions = append(c.newVersions, newVersion)
	c.data = append(c.data, op.New.Data)
	c.ttls = append(c.ttls, op.TTLMilliseconds())
	c.maxDataBytes = append(c.maxDataBytes, int32(op.MaxDataBytes))
}
