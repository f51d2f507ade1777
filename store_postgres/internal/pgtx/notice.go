package pgtx

import (
	"bytes"
	"context"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgproto3"
)

// sendAndDetectNotice executes b, and reports whether its last statement caused a notice or a
// warning. OnNotice cannot be set on a connection that the application has opened, so this
// reads the names of the messages from pgx's protocol trace.
func sendAndDetectNotice(ctx context.Context, conn *pgx.Conn, b *pgx.Batch) (hasNotice bool, err error) {
	results := conn.SendBatch(ctx, b)
	for range b.Len() - 1 {
		_, _ = results.Exec() // Close returns the first error
	}
	// After pgx has closed a connection, its cleanup goroutine uses the frontend.
	if conn.IsClosed() {
		return false, results.Close()
	}
	var trace bytes.Buffer
	frontend := conn.PgConn().Frontend()
	frontend.Trace(&trace, pgproto3.TracerOptions{SuppressTimestamps: true})
	err = results.Close()
	if conn.IsClosed() {
		return false, err
	}
	frontend.Untrace()
	return bytes.Contains(trace.Bytes(), []byte("NoticeResponse")), err
}
