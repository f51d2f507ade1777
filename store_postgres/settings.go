package pgstore

import (
	"context"
	_ "embed"
	"strings"

	"github.com/jackc/pgx/v5"
)

// The store's statements need READ COMMITTED and settings.sql. A connection that only the
// store can change gets them once. On any other, each batch is a transaction that sets them.

var (
	//go:embed settings.sql
	settingsTemplate string

	localSettingsSQL = strings.ReplaceAll(settingsTemplate, "{is_local}", "true")
	// A pooler gives its client a process id that is not the backend's. There the
	// settings would leak to other clients.
	sessionSettingsSQL = strings.ReplaceAll(settingsTemplate, "{is_local}", "false") +
		", set_config('default_transaction_isolation', 'read committed', false) WHERE pg_backend_pid() = $1::bigint"
)

// sessionSettingsKey is true in the CustomData of a connection that has the settings.
const sessionSettingsKey = "pgstore: has session settings"

// applySessionSettings does nothing if conn is to a pooler.
func applySessionSettings(ctx context.Context, conn *pgx.Conn) error {
	tag, err := conn.Exec(ctx, sessionSettingsSQL, pgx.QueryExecModeExec, int64(conn.PgConn().PID()))
	conn.PgConn().CustomData()[sessionSettingsKey] = tag.RowsAffected() > 0
	return err
}

// sendWithSettings executes b in one transaction that has the settings.
func sendWithSettings(ctx context.Context, conn *pgx.Conn, b *pgx.Batch) error {
	if conn.PgConn().CustomData()[sessionSettingsKey] != true {
		transaction := &pgx.Batch{QueuedQueries: make([]*pgx.QueuedQuery, 0, b.Len()+3)}
		transaction.Queue("BEGIN ISOLATION LEVEL READ COMMITTED")
		transaction.Queue(localSettingsSQL)
		transaction.QueuedQueries = append(transaction.QueuedQueries, b.QueuedQueries...)
		transaction.Queue("COMMIT")
		b = transaction
	}
	return conn.SendBatch(ctx, b).Close()
}
