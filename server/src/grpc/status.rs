//! Errors as gRPC statuses.

use std::collections::HashMap;

use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

use crate::error::{Error, Reason};

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let code = match error.reason {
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
        if error.retry_after.is_some() {
            details.set_retry_info(error.retry_after);
        }
        for violation in error.violations {
            details.add_bad_request_violation(violation.field, violation.problem);
        }
        Self::with_error_details(code, error.message, details)
    }
}
