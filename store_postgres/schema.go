package pgstore

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
)

// SchemaSQL returns the statements that create the table, for use in a migration.
// They are idempotent, and require that cfg.Schema exists.
func SchemaSQL(cfg Config) string {
	return renderSQL("schema.sql", &cfg) + "\n" + renderSQL("revoke.sql", &cfg)
}

// ensureTable returns the schema that contains the table. Unless cfg.Unmanaged is
// set, it creates a missing table and revokes the privileges of web API roles.
func ensureTable(ctx context.Context, conn *pgx.Conn, cfg *Config) (schema string, err error) {
	schema, hasAPIGrants, err := findTable(ctx, conn, cfg)
	if errors.Is(err, pgx.ErrNoRows) {
		if cfg.Unmanaged {
			return "", fmt.Errorf("there is no table %s", cfg.quotedTableName())
		}
		if err := createTable(ctx, conn, cfg); err != nil {
			return "", fmt.Errorf("create table %s (SchemaSQL returns the statements): %w", cfg.quotedTableName(), err)
		}
		schema, hasAPIGrants, err = findTable(ctx, conn, cfg)
	}
	if err != nil {
		return "", err
	}
	if hasAPIGrants && !cfg.Unmanaged {
		revokeAPIGrants(ctx, conn, cfg)
	}
	return schema, nil
}

// findTable returns the table's schema, and whether a web API role has privileges on the table.
func findTable(ctx context.Context, conn *pgx.Conn, cfg *Config) (schema string, hasAPIGrants bool, err error) {
	err = conn.QueryRow(ctx, renderSQL("find_table.sql", cfg), cfg.quotedTableName()).Scan(&schema, &hasAPIGrants)
	return schema, hasAPIGrants, err
}

func createTable(ctx context.Context, conn *pgx.Conn, cfg *Config) error {
	return withSchemaLock(ctx, conn, func(tx pgx.Tx) error {
		// CREATE SCHEMA IF NOT EXISTS needs the CREATE privilege on the database even if the schema exists.
		const schemaExistsSQL = `SELECT $1 = '' OR EXISTS (SELECT FROM pg_namespace WHERE nspname = $1)`
		var schemaExists bool
		if err := tx.QueryRow(ctx, schemaExistsSQL, cfg.Schema).Scan(&schemaExists); err != nil {
			return err
		}
		if !schemaExists {
			if _, err := tx.Exec(ctx, "CREATE SCHEMA "+pgx.Identifier{cfg.Schema}.Sanitize()); err != nil {
				return err
			}
		}
		_, err := tx.Exec(ctx, SchemaSQL(*cfg))
		return err
	})
}

// revokeAPIGrants runs revoke.sql, and logs a warning if any of the privileges remain.
func revokeAPIGrants(ctx context.Context, conn *pgx.Conn, cfg *Config) {
	revokeErr := withSchemaLock(ctx, conn, func(tx pgx.Tx) error {
		_, err := tx.Exec(ctx, renderSQL("revoke.sql", cfg))
		return err
	})
	// If the current role does not own the table, REVOKE succeeds without effect.
	_, hasAPIGrants, findErr := findTable(ctx, conn, cfg)
	if hasAPIGrants || findErr != nil {
		cfg.Logger.Warn("idempotency: the database's web API roles have privileges on the table: run pgstore.SchemaSQL as the table's owner",
			"table", cfg.quotedTableName(), "error", errors.Join(revokeErr, findErr))
	}
}

// withSchemaLock calls f in a transaction that holds an advisory lock, because
// CREATE ... IF NOT EXISTS and REVOKE can fail if replicas run them concurrently.
func withSchemaLock(ctx context.Context, conn *pgx.Conn, f func(pgx.Tx) error) error {
	return pgx.BeginTxFunc(ctx, conn, pgx.TxOptions{IsoLevel: pgx.ReadCommitted}, func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, `SELECT pg_advisory_xact_lock(hashtext('idempotency schema'))`); err != nil {
			return err
		}
		return f(tx)
	})
}

// verifyTable checks the table's columns and privileges, by running statements
// with arguments that match no rows.
func verifyTable(ctx context.Context, pool *dedicatedPool, statements *statements, cfg *Config) error {
	b := new(pgx.Batch)
	b.Queue(statements.scan, []byte{}, 0, 0)
	if !cfg.Unmanaged {
		var empty opColumns
		b.Queue(statements.create, empty.keys, empty.newVersions, empty.data, empty.ttls, empty.maxDataBytes)
		b.Queue(statements.replace, empty.keys, empty.newVersions, empty.data, empty.ttls, empty.oldVersions)
		b.Queue(statements.sweep, time.Time{}, 0)
	}
	if err := pool.sendMaintenanceBatch(ctx, b); err != nil {
		return fmt.Errorf("use table %s: %w", cfg.quotedTableName(), err)
	}
	return nil
}
