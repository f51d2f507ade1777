package engine

import (
	"net/url"
	"strings"

	"github.com/idempotency/idempotency/internal/limit"
	"github.com/idempotency/idempotency/internal/record"
)

// A Request is the engine's view of an HTTP request or a call.
type Request struct {
	Scope string
	// PreviousScope, unless it is empty, is the scope that the caller had before a migration.
	PreviousScope string
	// Key is empty for a keyless request. If Merge is set, that shares a run with
	// the scope's identical requests. Otherwise it runs without a record.
	Key   string
	Merge bool
	// Adoptable is set for a keyless request whose client marks its retries, with IsRetry.
	Adoptable, IsRetry bool

	Identity  record.Identity
	PartNames *record.PartNames
	// LegacyFingerprint, if set, returns the fingerprint that format 1 may have stored instead.
	LegacyFingerprint func() record.Fingerprint

	Descriptor RequestDescriptor
	Attacher   Attacher // nil if the request needs a complete response

	// Detached makes the run's context outlive the caller's.
	Detached bool

	address    record.Address
	limitScope limit.Scope

	adoptedOwner *record.Owner // of the run that an Adoptable request has adopted
	isPublished  bool          // the request stands for the record of a published run
	previous     *Request      // the same request in its previous location, if it has one
	handlerRun   *Run          // for which this request holds a record, as a Publication or a mirror
}

// A RequestDescriptor is an entry point's own representation of a request.
type RequestDescriptor interface {
	// Describe returns the labels that identify the request in a record or a log line.
	Describe() (route, requestID string)
	// Pattern names the handler after it has run, without path parameters if possible.
	Pattern() string
}

// IsKeyed reports whether the request has a record.
func (r *Request) IsKeyed() bool { return r.Key != "" || r.Merge }

func (r *Request) resolveAddress() {
	if r.Merge {
		r.address = record.MergedAddress(r.Scope, r.Identity.Fingerprint)
	} else {
		r.address = record.NewAddress(r.Scope, r.Key)
	}
}

// matchesRecord reports whether existing was written for this request, and not for
// a different one with the same key.
func (r *Request) matchesRecord(existing *record.Record) bool {
	if _, differs := existing.OrderDigests.FindDifference(r.Identity.OrderDigests); differs {
		return false
	}
	return r.Merge || existing.Matches(r.Identity.Fingerprint) ||
		r.LegacyFingerprint != nil && existing.Fingerprint == r.LegacyFingerprint()
}

func (r *Request) logAttributes() logAttributes {
	route, requestID := r.Descriptor.Describe()
	return logAttributes{r.address.ID, sanitizeLabel(route, r.Key), sanitizeLabel(requestID, r.Key)}
}

// sanitizeLabel masks key in label and truncates it, for a record or a log line.
func sanitizeLabel(label, key string) string {
	const maxLabelLength = 200
	if strings.Contains(label, "%") { // the key may be percent-encoded
		if unescaped, err := url.PathUnescape(label); err == nil && maskKey(unescaped, key) != unescaped {
			label = unescaped
		}
	}
	label = maskKey(label, key)
	return label[:min(len(label), maxLabelLength)]
}

// maskKey removes key from text that is stored unencrypted. Clients repeat their key
// in the request id or the path, and it is an input of the encryption key. A very short
// key adds no secrecy, and would match unrelated text.
func maskKey(text, key string) string {
	const minMaskedLength = 8
	if len(key) < minMaskedLength {
		return text
	}
	return strings.ReplaceAll(text, key, "{key}")
}
