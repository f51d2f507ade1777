package protorpc

import (
	"errors"
	"strconv"
	"strings"
	"time"

	"google.golang.org/genproto/googleapis/rpc/code"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/idempotency/idempotency"
)

// errorDomain distinguishes the ErrorInfo of a rejection from those of the service.
const errorDomain = "idempotency"

// rejectionToStatus converts an error from Intercept. It returns nil if err is nil.
func rejectionToStatus(err error) *status.Status {
	if err == nil {
		return nil
	}
	rejection, ok := errors.AsType[*idempotency.Error](err)
	if !ok {
		rejection = idempotency.ErrStoreUnavailable
	}
	info := &errdetails.ErrorInfo{
		Domain:   errorDomain,
		Reason:   strings.ToUpper(rejection.Code), // ErrorInfo requires upper case
		Metadata: map[string]string{"retryable": strconv.FormatBool(rejection.Retryable)},
	}
	if rejection.Differs != "" {
		info.Metadata["differs"] = rejection.Differs
	}
	details := []*anypb.Any{packDetail(info)}
	if rejection.RetryAfter > 0 {
		details = append(details, packDetail(&errdetails.RetryInfo{RetryDelay: durationpb.New(rejection.RetryAfter)}))
	}
	return &status.Status{
		Code:    int32(rejectionToCode(rejection)),
		Message: rejection.Error() + " " + strings.Join(rejection.NextSteps, " "),
		Details: details,
	}
}

// rejectionToCode returns UNAVAILABLE only for a retryable rejection, because retry
// policies usually list that code.
func rejectionToCode(rejection *idempotency.Error) code.Code {
	switch {
	case rejection.Retryable:
		return code.Code_UNAVAILABLE
	case rejection.Is(idempotency.ErrCallerUnknown):
		return code.Code_PERMISSION_DENIED
	case rejection.Is(idempotency.ErrOutcomeUnknown):
		return code.Code_UNKNOWN
	case rejection.Is(idempotency.ErrResponseUnavailable):
		return code.Code_DATA_LOSS
	case rejection.Is(idempotency.ErrQuotaExceeded):
		return code.Code_RESOURCE_EXHAUSTED
	case rejection.Is(idempotency.ErrMisconfigured):
		return code.Code_INTERNAL
	}
	return code.Code_INVALID_ARGUMENT
}

// mayFollowEffect reports whether rejection implies an earlier run that has had, or may have
// had, its effect. rejection may be nil.
func mayFollowEffect(rejection *idempotency.Error) bool {
	return rejection != nil && (rejection.Is(idempotency.ErrInProgress) ||
		rejection.Is(idempotency.ErrOutcomeUnknown) || rejection.Is(idempotency.ErrResponseUnavailable))
}

func packDetail(detail proto.Message) *anypb.Any {
	packed, _ := anypb.New(detail) // cannot fail: the library's strings are valid UTF-8
	return packed
}

// ParseRejection returns the rejection that failure encodes, or nil if it encodes none.
func ParseRejection(failure *status.Status) *idempotency.Error {
	rejection, _ := parseDetails(failure)
	return rejection
}

// parseDetails returns the rejection that failure encodes, or nil, and the delay in its RetryInfo, or 0.
func parseDetails(failure *status.Status) (rejection *idempotency.Error, retryDelay time.Duration) {
	var errorInfo errdetails.ErrorInfo
	var retryInfo errdetails.RetryInfo
	for _, detail := range failure.GetDetails() {
		if detail.UnmarshalTo(&retryInfo) == nil {
			retryDelay = retryInfo.GetRetryDelay().AsDuration()
		} else if detail.UnmarshalTo(&errorInfo) == nil && errorInfo.GetDomain() == errorDomain {
			rejection = &idempotency.Error{
				Code:      strings.ToLower(errorInfo.GetReason()),
				Retryable: errorInfo.GetMetadata()["retryable"] == "true",
				Differs:   errorInfo.GetMetadata()["differs"],
			}
		}
	}
	if rejection != nil {
		rejection.Message = strings.TrimPrefix(failure.GetMessage(), rejection.Code+": ")
		rejection.RetryAfter = retryDelay
	}
	return rejection, retryDelay
}
