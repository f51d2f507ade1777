package redisstore

import (
	"errors"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/internal/batch"
	"github.com/idempotency/idempotency/store"
)

// versionSize is the length of the version at the start of every stored value.
const versionSize = len(store.Version{})

var errNotARecord = errors.New("a key under Config.Prefix has a value that is not a record")

// A scriptMode holds the parameters that all ops in one script call share.
type scriptMode struct {
	isRead             bool // selects read.lua instead of swap.lua
	isClaim            bool
	returnsPartialData bool // a read of longer data returns its first maxDataBytes instead of none
	maxDataBytes       int
}

func selectScriptMode(op *batch.Op) scriptMode {
	return scriptMode{isRead: op.IsRead(), isClaim: !op.IsRead() && op.Purpose == store.Claim, maxDataBytes: op.MaxDataBytes}
}

// A scriptCall is one invocation of a script, for one or more ops.
type scriptCall struct {
	scriptMode
	ops []*batch.Op
	cmd *redis.Cmd
}

// setResults sets the result of each op, or returns the command's error.
func (c *scriptCall) setResults() error {
	reply, err := c.cmd.Result()
	if err != nil {
		return err
	}
	replies, isArray := reply.([]any)
	if !isArray {
		replies = []any{reply}
	}
	for i, op := range c.ops {
		if !c.isRead {
			op.Result = decodeSwapReply(replies[i])
			continue
		}
		op.Result = decodeReadReply(replies, i)
		if c.isClaim && op.Err == nil {
			// The claim was sent as a read because a replica is missing. It fails
			// unless it found a conflicting record.
			version := op.Existing.Version
			if !op.OK || version == op.Old || version == op.New.Version {
				op.Reject(errReplicaMissing)
			}
			op.OK = false
		}
	}
	return nil
}

// decodeSwapReply decodes the reply of swap.lua for one key.
func decodeSwapReply(reply any) batch.Result {
	switch reply := reply.(type) {
	case int64:
		return batch.Result{OK: reply == 1}
	case string:
		return decodeValue(reply, int64(len(reply)))
	case []any:
		return decodeValue(reply[0], reply[1].(int64))
	}
	return decodeValue(reply, 0)
}

// decodeReadReply decodes the three replies of read.lua for the key at keyIndex.
func decodeReadReply(replies []any, keyIndex int) batch.Result {
	keyReplies := replies[3*keyIndex:]
	value, valueLength, ttlMilliseconds := keyReplies[0], keyReplies[1].(int64), keyReplies[2].(int64)
	if value == "" {
		return batch.Result{}
	}
	result := decodeValue(value, valueLength)
	if result.Err == nil {
		result.OK = true
		result.Existing.TTL = time.Duration(ttlMilliseconds) * time.Millisecond
	}
	return result
}

// decodeValue decodes reply, which is an error or a prefix of a stored value of
// valueLength bytes.
func decodeValue(reply any, valueLength int64) batch.Result {
	if err, ok := reply.(error); ok {
		return batch.Result{Err: err, NotApplied: true}
	}
	if valueLength <= int64(versionSize) {
		return batch.Result{Err: errNotARecord, NotApplied: true}
	}
	valuePrefix, _ := reply.(string)
	result := batch.Result{Size: int(valueLength) - versionSize}
	copy(result.Existing.Version[:], valuePrefix)
	if len(valuePrefix) > versionSize {
		result.Existing.Data = []byte(valuePrefix[versionSize:])
	}
	return result
}
