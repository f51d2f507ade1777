package redisstore

import (
	"context"
	"encoding/hex"
	"slices"
	"sync/atomic"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/internal/batch"
	"github.com/idempotency/idempotency/store"
)

// A commandBuilder translates ops into the Redis commands that the server supports.
// Its methods take one op as a one-element slice of the batch, which avoids an
// allocation per op.
type commandBuilder struct {
	keyPrefix          string
	canGetRange        bool
	allowsMultipleKeys atomic.Bool // in one script call; false if the server may be sharded
}

// formatKey returns the Redis key for key.
func (b *commandBuilder) formatKey(key *store.Key) string {
	prefix := append(make([]byte, 0, 128), b.keyPrefix...)
	return string(hex.AppendEncode(prefix, key[:]))
}

// canCreateNatively reports whether op is the first attempt of a claim that expects
// no record, which queueCreate can send without a script.
func (b *commandBuilder) canCreateNatively(op *batch.Op) bool {
	return b.canGetRange && op.IsCreate() && op.Purpose == store.Claim && op.RetryCount == 0 && !op.VersionOnly
}

func (b *commandBuilder) queueCreate(ctx context.Context, pipe redis.Pipeliner, singleOp []*batch.Op) nativeCall {
	op := singleOp[0]
	var redisKey any = b.formatKey(&op.Key) // converted once, to save an allocation
	call := nativeCall{
		ops:     singleOp,
		setCmd:  redis.NewBoolCmd(ctx, "set", redisKey, op.Value, "nx", "px", op.TTLMilliseconds()),
		readCmd: redis.NewStringCmd(ctx, "getrange", redisKey, 0, maxConflictValueBytes),
	}
	// SET is first, because go-redis closes a former primary's connection only if a pipeline's
	// first command fails with READONLY.
	_ = pipe.BatchProcess(ctx, call.setCmd, call.readCmd) // queueing cannot fail
	return call
}

func (b *commandBuilder) queueDownload(ctx context.Context, pipe redis.Pipeliner, singleOp []*batch.Op) nativeCall {
	return nativeCall{ops: singleOp, readCmd: pipe.Get(ctx, b.formatKey(&singleOp[0].Key))}
}

// addToScriptCalls adds singleOp to the call that has the same mode, or appends a new
// call. On a sharded server every op has a separate call, because a script cannot
// span shards.
func (b *commandBuilder) addToScriptCalls(calls []scriptCall, mode scriptMode, singleOp []*batch.Op) []scriptCall {
	if b.allowsMultipleKeys.Load() {
		if i := slices.IndexFunc(calls, func(call scriptCall) bool { return call.scriptMode == mode }); i >= 0 {
			calls[i].ops = append(calls[i].ops, singleOp...)
			return calls
		}
	}
	return append(calls, scriptCall{scriptMode: mode, ops: slices.Clip(singleOp)})
}

func (b *commandBuilder) queueScriptCalls(ctx context.Context, pipe redis.Pipeliner, calls []scriptCall) {
	for i := range calls {
		calls[i].cmd = redis.NewCmd(ctx, b.buildScriptArgs(&calls[i])...)
		_ = pipe.Process(ctx, calls[i].cmd) // queueing cannot fail
	}
}

// buildScriptArgs returns the command for call. read.lua and swap.lua document their
// arguments.
func (b *commandBuilder) buildScriptArgs(call *scriptCall) []any {
	script, argvCount := swapScript, 2+3*len(call.ops)
	if call.isRead {
		script, argvCount = readScript, 2
	}
	args := make([]any, 0, 3+len(call.ops)+argvCount)
	if slices.ContainsFunc(call.ops, requiresScriptSource) {
		args = append(args, "eval", script.source, len(call.ops))
	} else {
		args = append(args, "evalsha", script.digest, len(call.ops))
	}
	for _, op := range call.ops {
		args = append(args, b.formatKey(&op.Key))
	}
	lastByteIndex := int64(versionSize-1) + int64(call.maxDataBytes)
	if call.isRead {
		return append(args, lastByteIndex, call.returnsPartialData)
	}
	args = append(args, lastByteIndex, call.isClaim)
	for _, op := range call.ops {
		args = append(args, op.Old[:], op.Value, op.TTLMilliseconds())
	}
	return args
}

// requiresScriptSource reports whether op must use EVAL instead of EVALSHA. A retry
// must, because a restart empties the server's script cache. A large record must,
// because sending it again after NOSCRIPT would be expensive.
func requiresScriptSource(op *batch.Op) bool {
	return op.RetryCount > 0 || len(op.New.Data) > batch.MaxSmallRecordBytes
}

// prepareScriptRetry reports whether a script call with keyCount keys failed only
// because of how it was built, and ensures that its retry is built differently.
func (b *commandBuilder) prepareScriptRetry(err error, keyCount int) bool {
	if redis.HasErrorPrefix(err, "CROSSSLOT") && keyCount > 1 {
		b.allowsMultipleKeys.Store(false) // a sharding proxy can report cluster_enabled:0
		return true
	}
	return redis.HasErrorPrefix(err, "NOSCRIPT")
}
