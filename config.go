package idempotency

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/internal/fingerprint"
	"github.com/idempotency/idempotency/internal/httprequest"
	"github.com/idempotency/idempotency/internal/httpresponse"
	"github.com/idempotency/idempotency/internal/limit"
	"github.com/idempotency/idempotency/internal/setting"
	"github.com/idempotency/idempotency/store"
)

// Config configures a [Middleware]. Store is required, and Scope is required to
// serve HTTP. For every other field, the zero value selects the default. Its
// functions are called concurrently.
//
// A limit that callers share, such as MaxDetached, allows one scope at most 80% of what the
// other scopes have left. [SingleTenant] can use all of it.
type Config struct {
	// Store holds the records. All replicas must share one store.
	Store store.Store

	// Scope returns the caller's identity, so that no caller receives another's
	// response. A replay skips everything inside the middleware, so include all that
	// determines who may see the response: tenant, principal and environment. Do not
	// use the token, which may be refreshed between attempts. A keyed request with an
	// empty scope is rejected. Scope may read the body. See [SingleTenant].
	Scope func(*http.Request) string

	// PreviousStore and PreviousScope move keys to another Store or Scope without running a
	// request twice. While either is set, a key is claimed in its previous location and then
	// in the new one, and its steps and outcome go to both. Deploy with them set, and remove
	// them one TTL after that deploy has finished. A PreviousScope that returns "" selects the
	// current scope. For [Do] and interceptors, see [Call.PreviousScope].
	PreviousStore store.Store
	PreviousScope func(*http.Request) string

	// ServiceName identifies the service in its records. A record with another name is
	// never replayed: the request is rejected with [ErrMisconfigured]. The default is the
	// import path of the main package. Set it if several programs serve the same keys, or
	// before that path changes.
	ServiceName string

	// Secrets strengthen the encryption of stored responses. By default the
	// encryption key is derived from the scope and the idempotency key alone, which
	// is no protection if both can be guessed. Each secret is at least 16 random
	// bytes. The first encrypts and any decrypts. To rotate, append the new secret on
	// every replica, then move it to the front, and remove the old one a TTL later. A
	// record that no secret decrypts is rejected with [ErrMisconfigured]. Secrets also
	// let an [Operator] read the scope of an unfinished record.
	//
	// To add the first secret, deploy it after the word "none", which keeps encrypting
	// without a secret, and then deploy it alone.
	Secrets [][]byte

	// TTL is how long a record is retained after its run ends. The default is 24 hours.
	TTL time.Duration

	// Lease is how long a run owns its key without a renewal. It is renewed while the
	// handler runs, so it does not limit the handler's duration. A run whose process
	// has crashed is abandoned after two leases. The default is 5 seconds, or 2.5
	// times StoreTimeout if that is longer.
	Lease time.Duration

	// Wait is how long a duplicate waits for the first request, on any replica,
	// before it is rejected with [ErrInProgress]. By default it waits only if it finds
	// an expired lease and can take the run over, for about one more Lease. Set it for
	// clients that never retry a 409, and for streams: a duplicate that may wait attaches to
	// a successful response that has begun, and follows it to its end. A dialect with
	// EditReplay needs complete responses, so its duplicates do not attach.
	Wait time.Duration

	// MaxWaiters limits the duplicates that wait or are attached. The default is 4096.
	MaxWaiters int

	// Methods are the HTTP methods to protect. The default is POST, PUT, PATCH and
	// DELETE. GET is excluded because a client that follows a 303 resends its key.
	Methods []string

	// RequireKey rejects a request without a key. By default it passes through.
	RequireKey bool

	// RerunAbandoned lets one retry take over a run whose outcome is unknown. By
	// default retries are rejected with [ErrOutcomeUnknown]. Set it only if the handler
	// can safely repeat its effect; see [Step], [DownstreamKey] and [TookOver].
	RerunAbandoned bool

	// MaxRequestBytes limits a request body that must be read for its fingerprint.
	// The default is 128 MiB. A body over 1 MiB is buffered in a temporary file.
	MaxRequestBytes int64

	// MaxTempFileBytes limits the total size of the request bodies in temporary files. Beyond
	// it, such a request is rejected with [ErrStoreUnavailable]. The default is 8 times
	// MaxRequestBytes, and the minimum 1.25 times.
	MaxTempFileBytes int64

	// MaxResponseBytes limits a stored response body, and the total of a request's step
	// results. The default is 8 MiB. A larger body is sent in full, and its retries are
	// rejected with [ErrResponseUnavailable].
	MaxResponseBytes int64

	// MaxBytesPerScope limits the bytes that one scope stores per TTL through this middleware,
	// counted after compression and since the process started. Beyond it, the scope's new keys
	// are rejected with [ErrQuotaExceeded], and its retries are still served. By default there
	// is no limit.
	MaxBytesPerScope int64

	// RetryAfter is the delay that a retryable error advises. The default is 5 seconds.
	RetryAfter time.Duration

	// StoreTimeout limits each store operation, which can take several round trips.
	// The default is 2 seconds.
	StoreTimeout time.Duration

	// DetachTimeout is how long a handler's context outlives the request's context, and
	// any retry that has attached to its stream or adopted it. The default is 5 minutes.
	DetachTimeout time.Duration

	// MaxDetached limits the handlers that run for disconnected clients. At the
	// limit, new keys are rejected with [ErrStoreUnavailable], and retries are still
	// served. The default is 1024.
	MaxDetached int

	// Dialect determines what clients see. The default is [DefaultDialect].
	Dialect Dialect

	// Fingerprint determines which requests are the same. By default it compares the
	// method, path, query and body.
	Fingerprint Fingerprint

	// Merge selects keyless requests to merge: a scope's identical requests share one
	// run, and wait for it for the longer of Wait and 30 seconds. Merge may read the
	// body; if it returns false, only the bytes that it read are buffered. By default
	// no request is merged.
	Merge func(*http.Request) bool

	// MergeWindow is the TTL of a merged request, and of a run that DeduplicateSDKRetries has
	// published. The default is 5 minutes.
	MergeWindow time.Duration

	// DeduplicateSDKRetries protects keyless calls from the OpenAI and Anthropic SDKs, which
	// number their attempts in X-Stainless-Retry-Count. If such a client disconnects, its
	// handler continues, and one retry of an identical request receives the response, on any
	// replica. Without a retry, the handler's context ends after 15 seconds.
	//
	// Two deliberate identical calls always run twice. A first attempt that stays connected
	// makes no store call, so unlike a key, this does not protect against a crash. By default
	// such requests pass through.
	DeduplicateSDKRetries bool

	// OnOrphanedRun receives each run that has been abandoned or paused for a minute without a
	// retry, within another minute, so that the service can reconcile its effect. A run is passed
	// at least once, on any replica or after a restart. The function's context ends after 30
	// seconds. By default such a run is only logged and counted. To find the runs of a crashed
	// process, the store must be a [store.Scanner].
	OnOrphanedRun func(context.Context, Record)

	// Observer receives metrics and traces. By default there are none.
	Observer Observer

	// Logger receives the events that an operator must act on, and never a body,
	// key or scope. The default is [slog.Default].
	Logger *slog.Logger
}

// SingleTenant is the [Config.Scope] of a service whose callers may all see each
// other's responses. It ignores its argument, which may be nil.
func SingleTenant(*http.Request) string { return limit.SingleTenant }

// New returns a middleware, or an error that lists every invalid field of cfg. Later
// changes to cfg's slices have no effect on it.
func New(cfg Config) (*Middleware, error) {
	observer := &observerAdapter{observer: cfg.Observer}
	e, engineErr := engine.New(engine.Config{
		Store: cfg.Store, PreviousStore: cfg.PreviousStore, MaxBytesPerScope: cfg.MaxBytesPerScope,
		ServiceName: cfg.ServiceName, Secrets: cfg.Secrets, TTL: cfg.TTL, Lease: cfg.Lease, RerunAbandoned: cfg.RerunAbandoned,
		Wait: cfg.Wait, MaxWaiters: cfg.MaxWaiters, MergeWindow: cfg.MergeWindow, StoreTimeout: cfg.StoreTimeout,
		DetachTimeout: cfg.DetachTimeout, MaxDetached: cfg.MaxDetached, MaxResponseBytes: cfg.MaxResponseBytes,
		Instrumentation: observer, Logger: cfg.Logger,
	})
	if err := errors.Join(engineErr, cfg.validateFields(), cfg.Dialect.validateFields(), cfg.Fingerprint.validateFields()); err != nil {
		return nil, fmt.Errorf("idempotency: %w", err)
	}
	cfg.applyDefaults()

	headerPolicy := httpresponse.HeaderPolicy{
		Keep: canonicalizeHeaderNames(cfg.Dialect.KeepHeaders),
		Omit: canonicalizeHeaderNames(cfg.Dialect.OmitHeaders),
	}
	tempFiles := limit.New("bytes of request bodies in temporary files (Config.MaxTempFileBytes)", cfg.MaxTempFileBytes)
	m := &Middleware{
		config:               cfg,
		engine:               e,
		observer:             observer,
		fingerprinter:        fingerprint.New(fingerprint.Options(cfg.Fingerprint)),
		requestOptions:       httprequest.Options{MaxBytes: cfg.MaxRequestBytes, TempFiles: tempFiles},
		responseOptions:      httpresponse.Options{HeaderPolicy: headerPolicy, MaxBytes: e.Config.MaxResponseBytes, BufferUntilCommit: e.IsTransactional()},
		inspectsEveryRequest: cfg.Dialect.KeyHeader == "" || cfg.RequireKey || cfg.Merge != nil || e.IsTransactional(),
	}
	m.initOperators()
	return m, nil
}

const defaultMaxRequestBytes = 128 << 20

// applyDefaults sets the fields that the engine does not.
func (c *Config) applyDefaults() {
	c.Methods = slices.Clone(c.Methods)
	if len(c.Methods) == 0 {
		c.Methods = []string{http.MethodPost, http.MethodPut, http.MethodPatch, http.MethodDelete}
	}
	c.MaxRequestBytes = cmp.Or(c.MaxRequestBytes, defaultMaxRequestBytes)
	c.MaxTempFileBytes = cmp.Or(c.MaxTempFileBytes, 8*min(c.MaxRequestBytes, math.MaxInt64/8))
	c.RetryAfter = cmp.Or(c.RetryAfter, 5*time.Second)
	c.Fingerprint.Headers = canonicalizeHeaderNames(c.Fingerprint.Headers)
	c.Dialect.applyDefaults()
}

func (c *Config) validateFields() error {
	isInvalidMethod := func(method string) bool { return isInvalidToken(method) || method != strings.ToUpper(method) }
	requestFitsShare := c.MaxTempFileBytes == 0 || c.MaxTempFileBytes-c.MaxTempFileBytes/5 >= cmp.Or(c.MaxRequestBytes, defaultMaxRequestBytes)
	return errors.Join(
		setting.ConfigError(c.MaxRequestBytes < 0, "MaxRequestBytes", "is negative"),
		setting.ConfigError(!requestFitsShare, "MaxTempFileBytes", "must be at least 1.25 times MaxRequestBytes"),
		setting.ConfigError(slices.ContainsFunc(c.Methods, isInvalidMethod), "Methods", "must hold HTTP methods, in upper case"),
		setting.ConfigError(c.Merge != nil && c.RequireKey, "Merge", "has no effect with RequireKey set"),
		setting.ConfigError(c.Merge != nil && c.Fingerprint.None, "Merge", "would merge different requests with Fingerprint.None set"),
		setting.ConfigError(c.DeduplicateSDKRetries && c.RequireKey, "DeduplicateSDKRetries", "has no effect with RequireKey set"),
		setting.ConfigError(c.DeduplicateSDKRetries && c.Fingerprint.None, "DeduplicateSDKRetries", "would confuse different requests with Fingerprint.None set"),
		setting.CheckDuration("RetryAfter", c.RetryAfter),
	)
}

func checkHeaderNames(field string, names ...string) error {
	return setting.ConfigError(slices.ContainsFunc(names, isInvalidToken), field, "has an invalid header name")
}

func countTrue(conditions ...bool) (count int) {
	for _, condition := range conditions {
		if condition {
			count++
		}
	}
	return count
}

// isInvalidToken reports whether text is not a token, as RFC 9110 defines it.
func isInvalidToken(text string) bool {
	return text == "" || strings.ContainsFunc(text, func(c rune) bool {
		return c <= ' ' || c > '~' || strings.ContainsRune(`"(),/:;<=>?@[\]{}`, c)
	})
}

// canonicalizeHeaderNames returns names in canonical form, sorted and without duplicates.
func canonicalizeHeaderNames(names []string) []string {
	var canonicalNames []string
	for _, name := range names {
		canonicalNames = append(canonicalNames, http.CanonicalHeaderKey(name))
	}
	slices.Sort(canonicalNames)
	return slices.Compact(canonicalNames)
}
