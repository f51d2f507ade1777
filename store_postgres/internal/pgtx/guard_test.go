package pgtx

import "testing"

func TestOnlySingleDataStatementsNeedNoGuard(t *testing.T) {
	for sql, expected := range map[string]bool{
		"INSERT INTO t VALUES ($1)":                  false,
		"-- name: GetOrder :one\r\nselect 1;\r\n":    false,
		"WITH x AS (DELETE FROM t) UPDATE u SET a=1": false,
		"":                         true,
		"SAVEPOINT a":              true,
		"select_and_commit":        true, // the name of a prepared statement
		"/* SELECT */ CALL p()":    true,
		`SELECT '\''; COMMIT; --'`: true, // two statements without standard_conforming_strings
	} {
		if got := needsGuard(sql, nil); got != expected {
			t.Errorf("needsGuard(%q) = %v, expected %v", sql, got, expected)
		}
	}
}
