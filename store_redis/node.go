package redisstore

import (
	"context"
	"fmt"
	"slices"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/internal/batch"
)

// maxRetries limits the retries of an op after an error that may be permanent. It is
// above 1 because a pool can hold several connections that are dead, or that are
// connected to a former primary.
const maxRetries = 3

// A node executes batches on the standalone server, or on one primary of a cluster.
// Each node has a separate queue, so that a slow node delays no other.
type node struct {
	router        *router
	commands      *commandBuilder
	client        redis.UniversalClient
	clientRetries bool // client retries commands itself, so an error describes only the last attempt
	queue         *batch.Queue
	replicas      replicaTracker
}

// executeBatch is the [batch.ExecFunc] of n.queue. In a cluster, an unbatched op has
// been redirected, so it may belong to another node.
func (n *node) executeBatch(ctx context.Context, ops []*batch.Op) {
	target := n
	if n.router.cluster != nil && ops[0].Unbatched {
		var err error
		target, err = n.router.findRedirectTarget(ctx, ops[0])
		if err != nil {
			ops[0].Reject(err)
			return
		}
	}
	target.executePipeline(ctx, ops)
}

// executePipeline sends ops in one pipeline, and sets their results.
func (n *node) executePipeline(ctx context.Context, ops []*batch.Op) {
	plan := n.replicas.planReplication()
	pipe := n.client.Pipeline()
	if ops[0].Redirect != "" {
		pipe.Do(ctx, "asking")
	}
	nativeCalls, scriptCalls := n.queueOps(ctx, pipe, ops, plan)
	check := n.replicas.queueCheck(ctx, pipe, ops, plan)
	sendPipeline(ctx, pipe)

	for i := range nativeCalls {
		if err := nativeCalls[i].setResult(n.clientRetries); err != nil {
			n.handleError(ctx, nativeCalls[i].ops, err)
		}
	}
	for i := range scriptCalls {
		if err := scriptCalls[i].setResults(); err != nil {
			n.handleError(ctx, scriptCalls[i].ops, err)
		}
	}
	n.replicas.confirmWrites(ops, check)
}

// queueOps adds the commands for ops to pipe.
func (n *node) queueOps(ctx context.Context, pipe redis.Pipeliner, ops []*batch.Op, plan replicationPlan) ([]nativeCall, []scriptCall) {
	var nativeCalls []nativeCall
	var scriptCalls []scriptCall
	for i, op := range ops {
		singleOp := ops[i : i+1]
		mode := selectScriptMode(op)
		// While a replica is missing, no write can be confirmed. A claim then only
		// reads, to find a record to replay, and a large outcome is not uploaded.
		isUnconfirmable := plan.isReplicaMissing && requiresReplication(op)
		switch {
		case isUnconfirmable && mode.isClaim:
			mode.isRead = true
			scriptCalls = n.commands.addToScriptCalls(scriptCalls, mode, singleOp)
		case isUnconfirmable && len(op.New.Data) > batch.MaxSmallRecordBytes:
			op.Reject(errReplicaMissing)
		case n.commands.canCreateNatively(op):
			nativeCalls = append(nativeCalls, n.commands.queueCreate(ctx, pipe, singleOp))
		case op.IsDownload():
			nativeCalls = append(nativeCalls, n.commands.queueDownload(ctx, pipe, singleOp))
		default:
			scriptCalls = n.commands.addToScriptCalls(scriptCalls, mode, singleOp)
		}
	}
	n.commands.queueScriptCalls(ctx, pipe, scriptCalls)
	return nativeCalls, scriptCalls
}

// sendPipeline executes pipe, and ensures that each command has a reply or an error.
// A hook that aborts a pipeline, such as a circuit breaker, may set neither.
func sendPipeline(ctx context.Context, pipe redis.Pipeliner) {
	cmds, err := pipe.Exec(ctx)
	if err != nil && !slices.ContainsFunc(cmds, func(cmd redis.Cmder) bool { return cmd.Err() != nil }) {
		for _, cmd := range cmds {
			cmd.SetErr(err)
		}
	}
}

// handleError fails the ops of a command that returned err, or marks them for a
// retry if another attempt can succeed.
func (n *node) handleError(ctx context.Context, ops []*batch.Op, err error) {
	cluster := n.router.cluster
	if cluster != nil && !redis.HasErrorPrefix(err, "NOSCRIPT") {
		cluster.ReloadState(ctx) // a node may have failed over, or a slot may have moved
	}
	isUnreachable := isDialError(err)
	_, isMoved := redis.IsMovedError(err)
	importingAddr, isMigrating := redis.IsAskError(err)
	isRedirect := isMoved || isMigrating

	for _, op := range ops {
		op.Redirect = ""
		switch {
		case isRedirect && cluster == nil:
			op.Reject(fmt.Errorf("the server is one node of a cluster, so pass a redis.ClusterClient to New: %w", err))
		case isRedirect:
			op.Unbatched = true // its node may now differ from that of the other queued ops
			op.Redirect = importingAddr
			op.Reject(batch.ErrRetry)
		case n.commands.prepareScriptRetry(err, len(ops)) || redis.IsTryAgainError(err):
			op.Reject(batch.ErrRetry)
		default:
			op.Result = batch.Result{Err: err, NotApplied: isUnreachable || isRejection(err)}
			// A dial error is not retried, because the client has already dialed several times.
			if op.RetryCount < maxRetries && !isUnreachable && !n.clientRetries && ctx.Err() == nil {
				op.Err = batch.ErrRetry
			}
		}
		op.NotApplied = op.NotApplied && !n.clientRetries
	}
}
