package sqlstore

import (
	"cmp"
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/idempotency/idempotency/internal/batch"
	"github.com/idempotency/idempotency/store"
)

// An executor runs the batches of a [batch.Queue]. A batch reads the rows that are
// likely to conflict, and then writes all the others in one statement. That statement
// commits by itself, so a process that freezes holds no lock on a server.
type executor struct {
	dialect    dialect
	statements *statements
	pool       *connPool
	isRemote   bool // the database is a server

	// expectsConflict is true if the latest batch of creates had a conflict, as a replay does.
	expectsConflict atomic.Bool
}

// executeBatch is a [batch.ExecFunc].
func (e *executor) executeBatch(ctx context.Context, ops []*batch.Op) {
	for _, op := range ops {
		op.Reject(batch.ErrRetry) // until a statement determines its result
	}
	statementCtx := ctx
	if !e.isRemote {
		// A SQLite statement waits only for the disk, which cannot be interrupted, and
		// watching ctx would cost a goroutine.
		statementCtx = context.WithoutCancel(ctx)
	}
	err := e.pool.withConn(ctx, func(c *conn) error {
		err := e.executeOps(statementCtx, c, ops)
		if err != nil && e.dialect.classifyError(err) != errorOther {
			return nil
		}
		return err
	})
	if err == nil {
		return
	}
	// Each op is retried after its first failure, which Phase counts. That is safe,
	// because a repeated write matches its own version.
	for _, op := range filterOps(ops, isPending) {
		op.Phase++
		if op.Phase > 1 {
			op.Err = err
		}
	}
}

func (e *executor) executeOps(ctx context.Context, c *conn, ops []*batch.Op) error {
	if err := e.readRecords(ctx, c, filterOps(ops, e.needsRead)); err != nil {
		return err
	}
	pendingOps := filterOps(ops, isPending)
	if err := e.touchRecords(ctx, c, filterOps(pendingOps, (*batch.Op).IsTouch)); err != nil {
		return err
	}
	return e.writeRecords(ctx, c, slices.DeleteFunc(pendingOps, (*batch.Op).IsTouch))
}

func isPending(op *batch.Op) bool { return op.Err != nil }

func isExpired(entry store.Entry) bool { return entry.TTL <= 0 }

func filterOps(ops []*batch.Op, keep func(*batch.Op) bool) (kept []*batch.Op) {
	for _, op := range ops {
		if keep(op) {
			kept = append(kept, op)
		}
	}
	return kept
}

// needsRead reports whether op's row is read before any is written.
func (e *executor) needsRead(op *batch.Op) bool {
	return op.IsRead() || op.RetryCount > 0 || op.IsCreate() && e.expectsConflict.Load()
}

// readRecords sets the results of the reads, and of the ops that cannot be applied.
func (e *executor) readRecords(ctx context.Context, c *conn, ops []*batch.Op) error {
	if len(ops) == 0 {
		return nil
	}
	args := make([]any, 1, 1+len(ops))
	maxDataBytes := 0
	for _, op := range ops {
		args = append(args, op.Key[:])
		maxDataBytes = max(maxDataBytes, op.MaxDataBytes)
	}
	args[0] = maxDataBytes
	read := e.statements.readConflicts
	if slices.ContainsFunc(ops, (*batch.Op).IsRead) {
		read = e.statements.read
	}
	entries, err := c.queryEntries(ctx, read, len(ops), args...)
	if read != e.statements.read && !e.isRemote && slices.ContainsFunc(entries, isExpired) { // it may have an extension
		entries, err = c.queryEntries(ctx, e.statements.read, len(ops), args...)
	}
	if err != nil {
		return err
	}
	unexpiredEntries := map[store.Key]store.Entry{}
	for _, entry := range entries {
		if !isExpired(entry) {
			unexpiredEntries[entry.Key] = entry
		}
	}

	var hasCreate, hasConflictingCreate bool
	for _, op := range ops {
		existing, exists := unexpiredEntries[op.Key]
		conflicts := exists && existing.Version != op.Old && existing.Version != op.New.Version
		if op.IsRead() || conflicts || op.IsTouch() && !exists {
			op.Result = batch.Result{OK: op.IsRead() && exists, Existing: existing.Record, Size: existing.Size}
		}
		hasCreate = hasCreate || op.IsCreate()
		hasConflictingCreate = hasConflictingCreate || op.IsCreate() && conflicts
	}
	if hasCreate {
		e.expectsConflict.Store(hasConflictingCreate)
	}
	return nil
}

func (e *executor) writeRecords(ctx context.Context, c *conn, ops []*batch.Op) error {
	if len(ops) == 0 {
		return nil
	}
	if op := ops[0]; len(ops) == 1 && op.RetryCount == 0 {
		if op.IsCreate() {
			return e.execWrite(ctx, c, e.statements.insert, 1, ops, appendWriteArgs(nil, &op.Write)...)
		}
		return e.execWrite(ctx, c, e.statements.replace, 1, ops, op.New.Version[:], op.New.TTL.Microseconds(), op.New.Data, op.Key[:], op.Old[:])
	}
	rowCount := padRowCount(len(ops))
	args := make([]any, 0, 5*rowCount)
	for _, op := range ops {
		args = appendWriteArgs(args, &op.Write)
	}
	smallestOp := slices.MinFunc(ops, func(a, b *batch.Op) int { return cmp.Compare(len(a.Value), len(b.Value)) })
	for range rowCount - len(ops) { // a repeated row matches its own version, and changes nothing
		args = appendWriteArgs(args, &smallestOp.Write)
	}
	return e.execWrite(ctx, c, e.statements.write, rowCount, ops, args...)
}

// padRowCount rounds rowCount up, so that a connection prepares at most 19 forms of write.sql.
func padRowCount(rowCount int) int {
	const step = 4
	if rowCount < step {
		return rowCount
	}
	return (rowCount + step - 1) / step * step
}

// touchRecords executes one statement for each distinct TTL.
func (e *executor) touchRecords(ctx context.Context, c *conn, ops []*batch.Op) error {
	opsByTTL := map[time.Duration][]*batch.Op{}
	for _, op := range ops {
		opsByTTL[op.New.TTL] = append(opsByTTL[op.New.TTL], op)
	}
	for ttl, ops := range opsByTTL {
		var keys, keysAndVersions []any
		for _, op := range ops {
			keys = append(keys, op.Key[:])
			keysAndVersions = append(keysAndVersions, op.Key[:], op.Old[:])
		}
		if err := e.execWrite(ctx, c, e.statements.touch, len(ops), ops, slices.Concat([]any{ttl.Microseconds()}, keys, keysAndVersions)...); err != nil {
			return err
		}
		// If the statement missed some rows, it touched those that still have their version.
		if err := e.readRecords(ctx, c, filterOps(ops, isPending)); err != nil {
			return err
		}
		for _, op := range filterOps(ops, isPending) {
			op.Result = batch.Result{OK: true}
		}
	}
	return nil
}

// execWrite executes s, whose rows are those of ops. Unless it writes them all, the
// ops stay pending, and a read must determine which of them conflict.
func (e *executor) execWrite(ctx context.Context, c *conn, s *statement, rowCount int, ops []*batch.Op, args ...any) error {
	var affectedCount int64
	err := e.dialect.runWrite(ctx, func() error {
		result, err := c.execStatement(ctx, s, rowCount, args...)
		if err == nil {
			affectedCount, err = result.RowsAffected()
		}
		return err
	})
	kind := errorOther
	if err != nil {
		kind = e.dialect.classifyError(err)
	}
	for _, op := range ops {
		switch {
		case err == nil && (s == e.statements.write || affectedCount == int64(len(ops))):
			op.Result = batch.Result{OK: true}
		case kind == errorOther:
			op.NotApplied = err == nil && affectedCount == 0
		case kind == errorConflict && op.IsCreate():
			e.expectsConflict.Store(true)
		case kind == errorLocked && e.isRemote:
			op.Unbatched = true // so that one locked row delays only its own op
		}
	}
	return err
}
