package sqlstore

import (
	"context"
	"database/sql"

	"github.com/idempotency/idempotency/store"
)

// A dialect holds what differs between SQLite and MySQL, for one table.
type dialect interface {
	// runWrite calls write, which executes one statement that changes the table.
	runWrite(ctx context.Context, write func() error) error

	// classifyError identifies an error by its message, because the package imports no driver.
	classifyError(err error) errorKind

	// swapRecord passes w to queue, which is the store's batch queue.
	swapRecord(ctx context.Context, queue store.Store, w store.Write) (store.Record, bool, error)

	// finishSweep deletes the obsolete rows of any other table that the dialect has.
	finishSweep(ctx context.Context) error

	// getMaxTransactions returns how many handlers may have a transaction open, or 0 if that is unlimited.
	getMaxTransactions() int

	// beginSession begins a handler's transaction, as [store.Transactor.Begin] does.
	beginSession(ctx context.Context, level sql.IsolationLevel, key *store.Key) (_ session, locked bool, _ error)

	close()
}

// An errorKind is the cause of a failed statement. Only after errorOther may the
// statement have been applied, or its connection be unusable.
type errorKind int

const (
	errorOther    errorKind = iota
	errorConflict           // insert.sql or write.sql found a conflicting row
	errorLocked             // another transaction holds a lock that the statement needs
)
