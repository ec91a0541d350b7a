package watchgate

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// Reason says what went wrong, or why a condition holds. The set may grow.
//
// Errors also carry a [metav1.Status], so the predicates of k8s.io/apimachinery/pkg/api/errors
// work on them.
type Reason string

const (
	// ReasonInvalidQuery means a malformed request. The message lists every bad field.
	ReasonInvalidQuery Reason = "INVALID_QUERY"
	// ReasonUnknownKind means that the cluster serves no such kind.
	ReasonUnknownKind Reason = "UNKNOWN_KIND"
	// ReasonNotFound means that the object to get does not exist.
	ReasonNotFound Reason = "NOT_FOUND"
	// ReasonExpired means that the changes after a resourceVersion are not all known.
	ReasonExpired Reason = "EXPIRED"
	// ReasonUnauthenticated means that the gateway does not know who is calling.
	ReasonUnauthenticated Reason = "UNAUTHENTICATED"
	// ReasonForbidden means that the caller lacks permission to read these objects.
	ReasonForbidden Reason = "FORBIDDEN"
	// ReasonGatewayForbidden means that the gateway itself lacks permission to read these objects.
	ReasonGatewayForbidden Reason = "GATEWAY_FORBIDDEN"
	// ReasonLimitExceeded means that a limit of the gateway or the client was reached.
	ReasonLimitExceeded Reason = "LIMIT_EXCEEDED"
	// ReasonNotCaughtUp means that the gateway did not reach the requested version in time.
	ReasonNotCaughtUp Reason = "NOT_CAUGHT_UP"
	// ReasonUpstreamUnavailable means that the gateway cannot reach the apiserver.
	ReasonUpstreamUnavailable Reason = "UPSTREAM_UNAVAILABLE"
	// ReasonDraining means that the gateway wants its clients to reconnect.
	ReasonDraining Reason = "DRAINING"
	// ReasonDisconnected means that the gateway cannot be reached, or has gone silent.
	ReasonDisconnected Reason = "DISCONNECTED"
	// ReasonUndecodable means that an object does not fit the Go type that it was asked for in.
	ReasonUndecodable Reason = "UNDECODABLE"
	// ReasonInvalidConfig means that the client's own settings are wrong.
	ReasonInvalidConfig Reason = "INVALID_CONFIG"
	// ReasonOther means an error from something that is not a gateway.
	ReasonOther Reason = "OTHER"

	// ReasonLoaded means that what was pending, stale or left out is live.
	ReasonLoaded Reason = "LOADED"
	// ReasonRelisted means live, after the net differences that the gateway found by listing again.
	ReasonRelisted Reason = "RELISTED"
	// ReasonResynced means live, after the net differences that the client found in a new snapshot.
	ReasonResynced Reason = "RESYNCED"
	// ReasonFilterFailed means live, but without the objects on which the query's Filter fails. The
	// message names the first of them, and the cause.
	ReasonFilterFailed Reason = "FILTER_FAILED"
)

const (
	errorDomain = "watchgate"
	// reasonCause is the cause of a Status whose message is the Reason.
	reasonCause metav1.CauseType = "WatchgateReason"
)

// ReasonOf returns the reason of an error from this package, also of one that was made from a
// watch's Error event with apierrors.FromObject. For any other error it is empty.
func ReasonOf(err error) Reason {
	cause, _ := apierrors.StatusCause(err, reasonCause)
	return Reason(cause.Message)
}

// UNKNOWN_KIND is no 404, which callers would take to mean that an object is gone.
var statuses = map[Reason]metav1.Status{
	ReasonInvalidQuery:        {Code: http.StatusBadRequest, Reason: metav1.StatusReasonBadRequest},
	ReasonUnknownKind:         {Code: http.StatusBadRequest, Reason: metav1.StatusReasonBadRequest},
	ReasonInvalidConfig:       {Code: http.StatusBadRequest, Reason: metav1.StatusReasonBadRequest},
	ReasonNotFound:            {Code: http.StatusNotFound, Reason: metav1.StatusReasonNotFound},
	ReasonExpired:             {Code: http.StatusGone, Reason: metav1.StatusReasonExpired},
	ReasonUnauthenticated:     {Code: http.StatusUnauthorized, Reason: metav1.StatusReasonUnauthorized},
	ReasonForbidden:           {Code: http.StatusForbidden, Reason: metav1.StatusReasonForbidden},
	ReasonGatewayForbidden:    {Code: http.StatusForbidden, Reason: metav1.StatusReasonForbidden},
	ReasonLimitExceeded:       {Code: http.StatusTooManyRequests, Reason: metav1.StatusReasonTooManyRequests},
	ReasonNotCaughtUp:         {Code: http.StatusGatewayTimeout, Reason: metav1.StatusReasonTimeout},
	ReasonUpstreamUnavailable: {Code: http.StatusServiceUnavailable, Reason: metav1.StatusReasonServiceUnavailable},
	ReasonDraining:            {Code: http.StatusServiceUnavailable, Reason: metav1.StatusReasonServiceUnavailable},
	ReasonDisconnected:        {Code: http.StatusServiceUnavailable, Reason: metav1.StatusReasonServiceUnavailable},
}

type failure struct {
	reason  Reason
	message string
	// retryable errors are worth another attempt, no sooner than retryAfter.
	retryable  bool
	retryAfter time.Duration
	// badObject is set if one object does not decode, though others of its kind may.
	badObject bool
}

func newError(reason Reason, format string, arguments ...any) *failure {
	return &failure{reason: reason, message: fmt.Sprintf(format, arguments...), retryable: reason == ReasonDisconnected}
}

// rejectionError is for an item that an Ack rejected, or an entry or reference that failed.
func rejectionError(reason, message string) error {
	return &failure{reason: Reason(reason), message: cmp.Or(message, reason)}
}

func (f *failure) Error() string { return f.message }

// Status implements [apierrors.APIStatus].
func (f *failure) Status() metav1.Status {
	s := statuses[f.reason]
	s.Kind, s.APIVersion, s.Status, s.Message = "Status", "v1", metav1.StatusFailure, f.message
	s.Code = cmp.Or(s.Code, http.StatusInternalServerError)
	s.Details = &metav1.StatusDetails{Causes: []metav1.StatusCause{{Type: reasonCause, Message: string(f.reason)}}}
	if f.reason == ReasonNotCaughtUp {
		// This cause makes a reflector relist without its resourceVersion, which a restored
		// cluster may never reach.
		s.Details.Causes = append(s.Details.Causes, metav1.StatusCause{Type: metav1.CauseTypeResourceVersionTooLarge})
	}
	return s
}

func ownFailure(err error) (f *failure, ok bool) {
	ok = errors.As(err, &f)
	return f, ok
}

func asFailure(err error) *failure {
	if f, ok := ownFailure(err); ok {
		return f
	}
	return newError(ReasonOther, "%v", err)
}

// fromStatus interprets the error of a gRPC call.
func fromStatus(err error, from target) *failure {
	s := status.Convert(err)
	f := &failure{message: s.Message(), retryable: s.Code() == codes.Unavailable}
	for _, detail := range s.Details() {
		switch detail := detail.(type) {
		case *errdetails.ErrorInfo:
			if detail.GetDomain() == errorDomain {
				f.reason = Reason(detail.GetReason())
			}
		case *errdetails.RetryInfo:
			f.retryable, f.retryAfter = true, detail.GetRetryDelay().AsDuration()
		}
	}
	if f.reason != "" {
		return f
	}
	// A status without the gateway's ErrorInfo comes from a proxy or the transport.
	reason := ReasonDisconnected
	switch s.Code() {
	case codes.Unauthenticated:
		reason = ReasonUnauthenticated
	case codes.PermissionDenied:
		reason = ReasonForbidden
	case codes.Unimplemented, codes.InvalidArgument, codes.OutOfRange:
		reason = ReasonOther
	}
	return newError(reason, "cannot reach the gateway at %s: %s", from, s.Message())
}
