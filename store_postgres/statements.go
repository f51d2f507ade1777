package pgstore

import (
	"embed"
	"encoding/hex"
	"strings"

	"github.com/jackc/pgx/v5"
)

//go:embed *.sql
var sqlTemplates embed.FS

// statements holds the SQL for one table. Each field is rendered from the file of the same name.
type statements struct {
	awaitStandby        string
	create, createOne   string
	read, readOne       string
	replace, replaceOne string
	scan, sweep         string
}

func renderStatements(cfg *Config) *statements {
	return &statements{
		awaitStandby: renderSQL("await_standby.sql", cfg),
		create:       renderSQL("create.sql", cfg),
		createOne:    renderSQL("create_one.sql", cfg),
		read:         renderSQL("read.sql", cfg),
		readOne:      renderSQL("read_one.sql", cfg),
		replace:      renderSQL("replace.sql", cfg),
		replaceOne:   renderSQL("replace_one.sql", cfg),
		scan:         renderSQL("scan.sql", cfg),
		sweep:        renderSQL("sweep.sql", cfg),
	}
}

// renderSQL returns the embedded file fileName with cfg's names in its placeholders.
func renderSQL(fileName string, cfg *Config) string {
	template, _ := sqlTemplates.ReadFile(fileName) // cannot fail for an embedded file
	return strings.NewReplacer(
		"{table}", cfg.quotedTableName(),
		"{index}", pgx.Identifier{cfg.tableName() + indexSuffix}.Sanitize(),
		// Inside a dollar-quoted string, a name that contains $$ would end the string.
		"{hex}", hex.EncodeToString([]byte(cfg.quotedTableName())),
	).Replace(string(template))
}
