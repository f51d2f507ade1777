package pgtx

import (
	"context"
	_ "embed"
	"strings"

	"github.com/jackc/pgx/v5"
)

// The guard makes the server reject a COMMIT that endsTransaction cannot see. It costs a
// twelfth of a short transaction, so it is omitted until the handler could send one.

//go:embed guard.sql
var guardSQL string

// needsGuard is false only for a single query or DML statement, which cannot end a transaction.
// SAVEPOINT needs the guard too, because rolling back to it would close one that is declared later.
func needsGuard(sql string, args []any) bool {
	for _, arg := range args {
		if _, ok := arg.(pgx.QueryRewriter); ok {
			return true
		}
	}
	lexer := sqlLexer{strings.TrimRight(sql, "; \t\r\n")}
	return !lexer.acceptToken("select", "insert", "update", "delete", "merge", "with") || strings.Contains(lexer.input, ";")
}

// ensureGuard declares the guard in an open transaction. It does nothing while results are
// unread, because no other statement can be sent then. The caller holds connLock.
func (s *session) ensureGuard(ctx context.Context) error {
	if s.hasGuard.Load() || s.conn.PgConn().IsBusy() {
		return nil
	}
	_, err := s.conn.Exec(ctx, guardSQL)
	s.hasGuard.Store(err == nil)
	return err
}

// guardExposedConn declares the guard that was postponed because the handler got the
// connection while results were unread. The caller holds connLock.
func (s *session) guardExposedConn() {
	if s.hasGuard.Load() || !s.isExposed() {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), fallbackTimeout)
	defer cancel()
	if s.ensureGuard(ctx) != nil {
		s.abortConn()
	}
}
