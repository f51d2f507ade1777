// Package engine runs a request at most once per scope and key. An entry point
// (HTTP, Do or an RPC interceptor) extracts the scope, key and fingerprint, and
// renders the result. Every rule about the state of a key is in this package.
//
// An entry point calls [Engine.Begin]. If that returns a [Run], it calls the handler
// with [Run.Context], then [Run.Finalize], and then [Run.Close].
package engine

import (
	"context"
	"slices"

	"github.com/idempotency/idempotency/internal/limit"
	"github.com/idempotency/idempotency/internal/record"
	"github.com/idempotency/idempotency/store"
)

// An Engine holds the state that the requests of one middleware share. It is safe
// for concurrent use, and its exported fields are read-only.
type Engine struct {
	Config   Config // with defaults applied
	Store    *StoreClient
	Segments SegmentStore
	Codec    record.Codec
	Reporter *Reporter
	Previous *Engine    // serves the previous location of a key; nil in that engine
	Watcher  RunWatcher // must be set before the first request

	serviceTag   record.ServiceTag
	transactor   store.Transactor // nil unless effects commit with their record
	isStoreLocal bool             // the store is in this process's memory
	mirrorOf     *Engine          // the engine whose Previous this is

	workload   *workload
	quota      *limit.Quota
	runs       runRegistry
	waiter     waiter
	adoptions  adoptionQueues
	background *backgroundWriter
	rollbacks  *rollbackQueue
	replays    *replayCache
}

// A RunWatcher finds the runs that no retry continues. Its methods must not block.
type RunWatcher interface {
	// NoteRequest is called before a claim. If it returns a channel, the handler starts only
	// when that is closed.
	NoteRequest() (registered <-chan struct{})
	// WatchStoppedRun is called when a run has left its record abandoned or paused.
	WatchStoppedRun(id RunID)
}

// New returns an engine, or an error that lists every invalid field of config.
func New(config Config) (*Engine, error) {
	if err := config.validateFields(); err != nil {
		return nil, err
	}
	config.applyDefaults()

	reporter := &Reporter{logger: config.Logger, instrumentation: config.Instrumentation}
	e := newEngine(config, newWorkload(&config), reporter, limit.New("bytes of large responses being replayed", maxReplayMemoryBytes))
	e.quota = limit.NewQuota(config.MaxBytesPerScope, config.TTL)
	e.Previous = newPreviousEngine(e)
	if config.ServiceName == "command-line-arguments" && !e.isStoreLocal {
		config.Logger.Warn("idempotency: a program built from a list of files has no import path: set Config.ServiceName")
	}
	return e, nil
}

func newEngine(config Config, workload *workload, reporter *Reporter, replayMemory *limit.Limit) *Engine {
	e := &Engine{Config: config, Reporter: reporter, workload: workload, serviceTag: record.HashServiceName(config.ServiceName)}
	e.transactor, _ = store.As[store.Transactor](config.Store)
	_, e.isStoreLocal = store.As[store.Local](config.Store)
	e.Codec.Disabled = e.isStoreLocal
	for _, secret := range config.Secrets {
		e.Codec.Secrets = append(e.Codec.Secrets, slices.Clone(secret))
	}
	e.Store = &StoreClient{store: config.Store, timeout: config.StoreTimeout, reporter: reporter, instrumentation: config.Instrumentation}
	e.Segments = SegmentStore{e.Store}
	e.background = &backgroundWriter{config: &e.Config, store: e.Store, workload: workload, reporter: reporter}
	e.rollbacks = newRollbackQueue(e.background)
	e.runs.lease = config.Lease
	e.waiter = waiter{engine: e, pollers: map[RunID]*poller{}}
	e.adoptions = adoptionQueues{e, offerUpdater{store: e.Store, pending: map[store.Key][]offerUpdate{}}}
	e.replays = &replayCache{memory: replayMemory, responses: map[responseID]*sharedResponse{}}
	return e
}

// A Decision is the result of [Engine.Begin]: a Rejection, or else a Run, a Stream or a Replay.
type Decision struct {
	Rejection *Rejection
	Run       *Run    // must be finalized and closed
	Stream    *Stream // only for a request with an Attacher; must be closed
	Replay    Replay  // must be closed
}

func (d *Decision) isInProgress() bool { return d.Rejection != nil && d.Rejection.Reason == InProgress }

// Begin claims the request's key, finds its stored response, or rejects it.
func (e *Engine) Begin(ctx context.Context, request *Request) Decision {
	if request.IsKeyed() && request.Scope == "" {
		return Decision{Rejection: e.Reporter.rejectEmptyScope()}
	}
	if err := e.workload.admitRequest(); err != nil {
		return Decision{Rejection: &Rejection{Reason: Unavailable, Cause: err}}
	}
	defer e.workload.endTask()
	request.limitScope = limit.NewScope(request.Scope)
	if request.Adoptable {
		return e.beginAdoptable(ctx, request)
	}
	if !request.IsKeyed() {
		return Decision{Run: startRun(ctx, e, request, nil)}
	}

	request.resolveAddress()
	request.resolvePreviousRequest(e)
	registered := e.Watcher.NoteRequest()
	claimer := claimer{engine: e, request: request}
	decision := claimer.claimKey(ctx)
	if decision.isInProgress() {
		decision = claimer.waitAndRepeat(ctx, decision, claimer.claimKey)
	}
	if decision.Run != nil && registered != nil {
		<-registered // otherwise nothing would report the run after a crash
	}
	return decision
}

// IsTransactional reports whether a run's effects commit with its record. If so, no
// response may be sent before [Run.Finalize], and a keyless request also needs a run.
func (e *Engine) IsTransactional() bool { return e.transactor != nil }

// RerunsAbandoned reports whether a retry takes over an abandoned run of this engine.
func (e *Engine) RerunsAbandoned() bool { return e.Config.RerunAbandoned || e.IsTransactional() }

// IsOwnService reports whether the record with header may belong to this engine's service.
func (e *Engine) IsOwnService(header *record.Header) bool {
	return header.ServiceTag == e.serviceTag || header.ServiceTag == record.ServiceTag{}
}

// HasWork reports whether a claim, a run or a background write is unfinished.
func (e *Engine) HasWork() bool { return e.workload.taskCount.Load() > 0 }

// Shutdown rejects new requests, and waits for runs and background writes. When ctx
// ends, it interrupts the runs and stops retrying writes.
func (e *Engine) Shutdown(ctx context.Context) error {
	err := e.workload.drainTasks(ctx)
	e.runs.interruptAll(errShutdown)
	e.Previous.runs.interruptAll(errShutdown)
	return err
}
