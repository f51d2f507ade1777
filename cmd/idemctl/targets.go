package main

import (
	"bufio"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/record"
)

var idPattern = regexp.MustCompile(`^[[:xdigit:]]{64}$`)

// A target is a record that a command applies to.
type target struct {
	id          string
	listedState idempotency.State // set only if the id was read from the output of list
}

// collectTargets returns the distinct records selected by -scope and -key, the
// arguments, or stdin. It validates every id, so that a command changes nothing if
// one is malformed.
func (inv *invocation) collectTargets() (targets []target, err error) {
	switch {
	case inv.key != "":
		id := record.HashKey(inv.scope, inv.key)
		targets = []target{{id: hex.EncodeToString(id[:])}}
	case len(inv.ids) > 0 && !slices.Equal(inv.ids, []string{"-"}):
		targets = appendIDs(nil, inv.ids)
	case !isTerminal(inv.stdin):
		targets, err = readTargets(inv.stdin)
		if err != nil {
			return nil, err
		}
	}
	if len(targets) == 0 {
		return nil, errors.New("there are no ids: pass them as arguments or on stdin, or use -scope and -key")
	}
	return normalizeTargets(targets)
}

// normalizeTargets validates and lowercases the ids, and merges duplicates. The last
// listedState of an id applies.
func normalizeTargets(targets []target) ([]target, error) {
	var distinct []target
	indexByID := map[string]int{}
	for i, t := range targets {
		t.id = strings.ToLower(trimInput(t.id))
		if !idPattern.MatchString(t.id) {
			return nil, fmt.Errorf("id number %d is not 64 hexadecimal digits, so no record was processed", i+1)
		}
		index, isDuplicate := indexByID[t.id]
		if !isDuplicate {
			indexByID[t.id] = len(distinct)
			distinct = append(distinct, t)
		} else if t.listedState != "" {
			distinct[index] = t
		}
	}
	return distinct, nil
}

// readTargets reads whitespace-separated ids, and the text or JSON output of list.
func readTargets(r io.Reader) ([]target, error) {
	var targets []target
	scanner := bufio.NewScanner(r)
	scanner.Buffer(nil, 1<<20) // the line for a record with 1,000 steps is long
	for scanner.Scan() {
		line := trimInput(scanner.Text())
		switch fields := strings.Fields(line); {
		case len(fields) == 0 || fields[0] == headerRow[0]:
		case strings.HasPrefix(line, "{"):
			var listed struct{ ID, State string }
			_ = json.Unmarshal([]byte(line), &listed) // normalizeTargets rejects an empty id
			targets = append(targets, target{id: listed.ID, listedState: idempotency.State(listed.State)})
		case len(fields) > 1 && slices.Contains(states, idempotency.State(fields[1])):
			targets = append(targets, target{id: fields[0], listedState: idempotency.State(fields[1])})
		default:
			targets = appendIDs(targets, fields)
		}
	}
	return targets, scanner.Err()
}

func appendIDs(targets []target, ids []string) []target {
	for _, id := range ids {
		targets = append(targets, target{id: id})
	}
	return targets
}

// trimInput removes the whitespace and byte order mark that pasted text can include.
func trimInput(text string) string { return strings.TrimSpace(strings.TrimPrefix(text, "\ufeff")) }
