package pgstore

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/idempotency/idempotency/internal/setting"
)

const (
	defaultTableName   = "idempotency_records"
	indexSuffix        = "_expiry"
	maxIdentifierBytes = 63 // PostgreSQL truncates longer identifiers
)

// Config configures a [Store]. The zero value is ready to use.
type Config struct {
	// Schema and Table name the table. They are quoted, so case matters. Services
	// that share a database each need a separate table. The default is
	// idempotency_records, in the schema that search_path selects.
	Schema, Table string

	// SweepInterval is the delay between sweeps. A sweep deletes all expired rows.
	// By default the delay is 5 seconds, and a sweep is skipped if the store has
	// written nothing since the previous one, so that an idle database can scale
	// to zero. If SweepInterval is set, no sweep is skipped.
	SweepInterval time.Duration

	// Unmanaged opens a table that another service manages. The store neither
	// creates it nor deletes its expired rows, and a missing table is an error.
	// Opening the store, [Store.Get] and [Store.Scan] then need only the SELECT privilege.
	Unmanaged bool

	// Logger receives sweep errors and warnings about the table's privileges and fsync=off.
	// The default is [slog.Default].
	Logger *slog.Logger
}

func (c *Config) validate() error {
	return errors.Join(
		validateIdentifier("Schema", c.Schema, maxIdentifierBytes),
		validateIdentifier("Table", c.Table, maxIdentifierBytes-len(indexSuffix)),
		setting.CheckDuration("SweepInterval", c.SweepInterval),
	)
}

func validateIdentifier(field, value string, maxBytes int) error {
	if len(value) > maxBytes || strings.Contains(value, "\x00") {
		return fmt.Errorf("Config.%s must be at most %d bytes and contain no NUL", field, maxBytes)
	}
	return nil
}

func (c *Config) tableName() string { return cmp.Or(c.Table, defaultTableName) }

// quotedTableName returns the table's name as SQL, qualified with Schema if that is set.
func (c *Config) quotedTableName() string {
	if c.Schema == "" {
		return pgx.Identifier{c.tableName()}.Sanitize()
	}
	return pgx.Identifier{c.Schema, c.tableName()}.Sanitize()
}
