//! Errors as gRPC statuses.

use std::collections::HashMap;

use tonic::{
    Code, Status,
    metadata::{MetadataMap, MetadataValue},
};
use tonic_types::{ErrorDetails, StatusExt};

use super::head::ENCODING;
use crate::error::{Error, Reason};

/// These trailers repeat the details, for clients that lack `google.rpc`'s protos.
const REASON: &str = "watchgate-reason";
const RETRY_DELAY: &str = "watchgate-retry-delay-ms";

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let code = match error.reason {
            // gRPC's specification gives this code to a message that cannot be decompressed.
            _ if error.violations.iter().any(|v| v.field == ENCODING) => Code::Internal,
            Reason::InvalidQuery => Code::InvalidArgument,
            Reason::UnknownKind => Code::NotFound,
            Reason::Expired => Code::OutOfRange,
            Reason::Unauthenticated => Code::Unauthenticated,
            Reason::Forbidden | Reason::GatewayForbidden => Code::PermissionDenied,
            Reason::LimitExceeded => Code::ResourceExhausted,
            Reason::NotCaughtUp | Reason::UpstreamUnavailable | Reason::Draining => {
                Code::Unavailable
            }
        };
        let mut details = ErrorDetails::new();
        details.set_error_info(
            error.reason.as_str(),
            watchgate_proto::ERROR_DOMAIN,
            HashMap::new(),
        );
        let mut trailers = MetadataMap::new();
        trailers.insert(REASON, MetadataValue::from_static(error.reason.as_str()));
        if let Some(delay) = error.retry_after {
            details.set_retry_info(Some(delay));
            trailers.insert(RETRY_DELAY, (delay.as_millis() as u64).into());
        }
        for violation in error.violations {
            details.add_bad_request_violation(violation.field, violation.problem);
        }
        Self::with_error_details_and_metadata(code, error.message, details, trailers)
    }
}
