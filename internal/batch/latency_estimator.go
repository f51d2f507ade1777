package batch

import (
	"cmp"
	"time"
)

const (
	maxBatchBytes = 1 << 20 // a larger op is sent in a batch by itself

	// These bound the number of ops in a batch.
	minBatchSize     = 8
	initialBatchSize = 64
	maxBatchSize     = 1024

	// maxEstimateAge is how long a slow transfer causes later ones to be rejected.
	// After that one is sent regardless, to detect whether the network has recovered.
	maxEstimateAge = 5 * time.Second
)

// A latencyEstimator predicts a server's response time from earlier batches, and
// derives the batch size from it. The zero value predicts zero latency.
//
// Under overload an op's timeout is divided as follows: a batch is sized to take a
// quarter of it, an op is admitted if it is expected to complete within half of it,
// and the remainder is a safety margin.
type latencyEstimator struct {
	roundTripTime  time.Duration // moving average per batch, or per maxBatchBytes of a larger op
	lastSampleTime time.Time
	batchSize      int // zero until the first sample

	// busyFraction is the moving average of the part of a batch's time by which it exceeds
	// the fastest batch. That part is spent on a processor, or in a queue for one.
	busyFraction float64
	fastestRead  time.Duration
	fastestWrite time.Duration // includes the wait for a disk or a replica
}

// A latencySample is the measurement of one executed batch.
type latencySample struct {
	opCount            int
	transferBytes      int
	longestTimeout     time.Duration // among the batch's ops
	startTime, endTime time.Time
	timedOut           bool
	hasResult          bool // at least one op has no error
	hasWritten         bool
}

// countFullBatches returns byteCount in units of maxBatchBytes, and at least 1.
func countFullBatches(byteCount int) float64 { return max(1, float64(byteCount)/maxBatchBytes) }

func (e *latencyEstimator) estimateDuration(roundTripCount float64) time.Duration {
	return time.Duration(roundTripCount * float64(e.roundTripTime))
}

// batchSizeLimit returns the maximum number of ops in the next batch.
func (e *latencyEstimator) batchSizeLimit() int { return cmp.Or(e.batchSize, initialBatchSize) }

// estimateDrainTime returns how long workerCount workers need to execute opCount ops
// that transfer byteCount bytes in total.
func (e *latencyEstimator) estimateDrainTime(opCount, byteCount, workerCount int) time.Duration {
	batchCount := max(float64(opCount)/float64(e.batchSizeLimit()), countFullBatches(byteCount))
	return e.estimateDuration(batchCount / float64(workerCount))
}

// predictsTimeout reports whether op is likely to miss its deadline if it is sent now.
func (e *latencyEstimator) predictsTimeout(op *Op, now time.Time) bool {
	if !op.IsOptional() && op.transferBytes <= MaxSmallRecordBytes {
		// Its caller would only send it again, and it may be applied even if it is late.
		return false
	}
	remainingTime := op.deadline.Sub(now)
	expectedDuration := e.estimateDuration(countFullBatches(op.transferBytes))
	if remainingTime < op.timeout*7/8 {
		return remainingTime <= expectedDuration*3/2
	}
	// op was queued only briefly, so any delay is the server's. Only sending detects
	// that the server has recovered, and small ops are cheap to send.
	return op.transferBytes > maxBatchBytes && remainingTime <= expectedDuration && now.Sub(e.lastSampleTime) < maxEstimateAge
}

// recordSample updates roundTripTime, busyFraction and batchSize.
func (e *latencyEstimator) recordSample(sample *latencySample) {
	elapsed := max(sample.endTime.Sub(sample.startTime), 1)
	if sample.timedOut {
		elapsed *= 2 // an estimate: the measured time is only a lower bound
	}
	batchSize := e.batchSizeLimit()
	isLargeBatch := sample.opCount >= batchSize/2

	// A slow batch with few ops has a low weight, because a brief server stall must
	// not cause rejections.
	fullBatchCount := countFullBatches(sample.transferBytes)
	roundTripTime := time.Duration(float64(elapsed) / fullBatchCount)
	weight := min(fullBatchCount/8, 1)
	if e.lastSampleTime.IsZero() {
		weight = 1
	} else if roundTripTime < e.roundTripTime || isLargeBatch {
		weight = max(weight, 0.5)
	}
	e.roundTripTime += time.Duration(weight * float64(roundTripTime-e.roundTripTime))
	if sample.hasResult || sample.timedOut { // any other failure can take less than a round trip
		e.updateBusyFraction(elapsed, sample.hasWritten)
	}
	e.lastSampleTime = sample.endTime

	targetDuration := sample.longestTimeout / 4
	targetSize := int(min(float64(sample.opCount)*float64(targetDuration)/float64(elapsed), maxBatchSize))
	switch {
	case elapsed <= targetDuration:
		batchSize = max(batchSize, min(targetSize, sample.opCount*3/2))
	case isLargeBatch:
		batchSize = targetSize
	default:
		batchSize /= 2 // targetSize is unreliable when extrapolated from so few ops
	}
	e.batchSize = max(batchSize, minBatchSize)
}

func (e *latencyEstimator) updateBusyFraction(elapsed time.Duration, hasWritten bool) {
	fastest := &e.fastestRead
	if hasWritten {
		fastest = &e.fastestWrite
	}
	*fastest = min(elapsed, cmp.Or(*fastest+*fastest/1024, elapsed)) // it rises slowly, in case the server has moved
	e.busyFraction += (1 - float64(*fastest)/float64(elapsed) - e.busyFraction) / 8
}
