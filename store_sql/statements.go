package sqlstore

import (
	"embed"
	"encoding/hex"
	"reflect"
	"regexp"
	"strconv"
	"strings"
)

//go:embed sql
var sqlFiles embed.FS

// maxPreparedBatchRows is the maxPreparedRows of the statements that execute most batches.
const maxPreparedBatchRows = 64

var commentPattern = regexp.MustCompile(`(?m) *--.*$`)

// A statement is SQL text, split at the brackets of its [[row groups]], and each section at its
// parameters. The sections at odd indexes are repeated for each row.
type statement struct {
	sections [][]string
	// maxPreparedRows is the largest row count for which the statement stays prepared.
	maxPreparedRows int
}

// loadStatement returns the statement in sql/name.sql, with its {placeholders} replaced.
func loadStatement(name string, placeholders *strings.Replacer) *statement {
	s := &statement{maxPreparedRows: 1}
	for section := range strings.SplitSeq(strings.ReplaceAll(readSQLFile(name), "]]", "[["), "[[") {
		fragments := strings.Split(section, "?")
		for i, fragment := range fragments {
			fragments[i] = placeholders.Replace(fragment)
		}
		s.sections = append(s.sections, fragments)
	}
	return s
}

func readSQLFile(name string) string {
	text, err := sqlFiles.ReadFile("sql/" + name + ".sql")
	if err != nil {
		panic(err)
	}
	return strings.TrimSpace(commentPattern.ReplaceAllString(string(text), ""))
}

// render returns the text of s for rowCount rows. If there are literals, they replace its
// parameters, which saves the round trip that would prepare it.
func (s *statement) render(rowCount int, literals ...any) string {
	var text []byte
	for i, fragments := range s.sections {
		for rowIndex := range max(i%2*rowCount, 1) {
			if rowIndex > 0 {
				text = append(text, ", "...)
			}
			text = append(text, fragments[0]...)
			for _, fragment := range fragments[1:] {
				if len(literals) == 0 {
					text = append(text, '?')
				} else {
					text = appendLiteral(text, literals[0])
					literals = literals[1:]
				}
				text = append(text, fragment...)
			}
		}
	}
	return string(text)
}

// appendLiteral appends value, a []byte or an integer, as digits, which need no escaping.
func appendLiteral(text []byte, value any) []byte {
	if data, ok := value.([]byte); ok {
		return append(hex.AppendEncode(append(text, "x'"...), data), '\'')
	}
	return strconv.AppendInt(text, reflect.ValueOf(value).Int(), 10)
}

// statements holds the statements that both dialects have, for one table.
type statements struct {
	schema, read, insert, write, replace, touch, scan, findExpired, deleteExpired *statement
	// readConflicts is a faster read that ignores extensions, for writes, which need no exact TTL.
	readConflicts *statement
	// writeInTx is a write for which an expired row conflicts too. It reads no extension.
	writeInTx *statement
}

// loadStatements replaces {extended_expiry} with extendedExpiry, and each other placeholder
// with the value that follows it in replacements.
func loadStatements(dialectDirectory, extendedExpiry string, replacements ...string) *statements {
	newReplacer := func(expiry string) *strings.Replacer {
		return strings.NewReplacer(append([]string{"{extended_expiry}", expiry}, replacements...)...)
	}
	placeholders := newReplacer(extendedExpiry)
	s := &statements{
		readConflicts: loadStatement("read", newReplacer("expires_at")),
		writeInTx:     loadStatement(dialectDirectory+"/write", newReplacer("NULL")),
		insert:        loadStatement("insert", placeholders),
		schema:        loadStatement(dialectDirectory+"/schema", placeholders),
		write:         loadStatement(dialectDirectory+"/write", placeholders),
		replace:       loadStatement("replace", placeholders),
		read:          loadStatement("read", placeholders),
		touch:         loadStatement("touch", placeholders),
		scan:          loadStatement("scan", placeholders),
		findExpired:   loadStatement(dialectDirectory+"/find_expired", placeholders),
		deleteExpired: loadStatement("delete_expired", placeholders),
	}
	s.write.maxPreparedRows = maxPreparedBatchRows
	return s
}

// quoteIdentifier returns name as an identifier of either dialect.
func quoteIdentifier(name string) string { return "`" + strings.ReplaceAll(name, "`", "``") + "`" }
