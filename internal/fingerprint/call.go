package fingerprint

import (
	"context"
	"crypto/sha256"

	"github.com/idempotency/idempotency/internal/canon"
	"github.com/idempotency/idempotency/internal/record"
)

// A CallKind is the tag that distinguishes the fingerprints of two kinds of call.
type CallKind byte

// The kinds of call.
const (
	FunctionCall CallKind = 'f'
	RemoteCall   CallKind = 't'
)

// CallPartNames are the names that a conflict error reports for the parts of a call.
var CallPartNames = record.PartNames{"name", "name", "name", "name", "payload"}

// IdentifyCall returns the identity of a call, without the omitted members of a JSON payload.
func (f *Fingerprinter) IdentifyCall(ctx context.Context, scope string, kind CallKind, name string, payload []byte, omit canon.Fields) (record.Identity, error) {
	release, err := f.reserveMemory(ctx, scope, int64(len(payload)))
	if err != nil {
		return record.Identity{}, err
	}
	defer release()
	identity := record.Identity{Fingerprint: HashCall(kind, name, payload, omit)}
	identity.Checksums.Set(record.Path, append([]byte{byte(kind)}, name...))
	return identity, nil
}

// HashCall returns the fingerprint of a call. It hashes payload in canonical form
// if it is JSON, and otherwise as bytes.
func HashCall(kind CallKind, name string, payload []byte, omit canon.Fields) record.Fingerprint {
	h := getHasher()
	defer putHasher(h, int64(len(payload)))
	h.buffer = append(h.buffer[:0], byte(kind))
	prefix := canon.AppendText(h.buffer, name)
	input, isJSON := h.canon.AppendJSON(append(prefix, tagJSON), payload, omit)
	if !isJSON {
		digest := sha256.Sum256(payload)
		input = append(input[:len(prefix)], tagBytes)
		input = append(input, digest[:]...)
	}
	h.buffer = input
	return sha256.Sum256(input)
}
