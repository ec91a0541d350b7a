//! A request's method and headers, as gRPC's specification for HTTP/2 defines them.

use std::time::Duration;

use http::{HeaderValue, Method, Response, StatusCode, Uri, header, request::Parts};
use tokio::time::Instant;
use tonic::{Status, body::Body};

use crate::error::Quoted;

pub(super) const ENCODING: &str = "grpc-encoding";
pub(super) const ACCEPT_ENCODING: &str = "grpc-accept-encoding";

/// All that a call keeps of them.
pub(super) struct Head {
    pub uri: Uri,
    pub authorization: Option<HeaderValue>,
    /// Whether messages that are flagged as compressed are in gzip.
    pub gzip: bool,
    pub deadline: Option<Instant>,
}

impl Head {
    /// An error is the whole response.
    pub fn parse(Parts { method, uri, headers, .. }: Parts) -> Result<Self, Box<Response<Body>>> {
        let text = |name| headers.get(name).map(|value| value.to_str().unwrap_or("?"));
        if method != Method::POST {
            let status = Status::internal("this port serves gRPC, whose method is POST");
            let mut response = refuse(StatusCode::METHOD_NOT_ALLOWED, status);
            response.headers_mut().insert(header::ALLOW, HeaderValue::from_static("POST"));
            return Err(response);
        }
        if !text("content-type").is_some_and(is_grpc) {
            let status = Status::internal("this port serves only content-type application/grpc");
            return Err(refuse(StatusCode::UNSUPPORTED_MEDIA_TYPE, status));
        }
        let gzip = match text(ENCODING) {
            None | Some("identity") => false,
            Some("gzip") => true,
            Some(other) => {
                let message = format!("{ENCODING} {} is not supported; use gzip", Quoted(other));
                return Err(refuse(StatusCode::OK, Status::unimplemented(message)));
            }
        };
        let timeout = text("grpc-timeout").map(|text| {
            let message = || format!("grpc-timeout {} is malformed", Quoted(text));
            timeout(text)
                .ok_or_else(|| refuse(StatusCode::BAD_REQUEST, Status::internal(message())))
        });
        let deadline = timeout.transpose()?.and_then(|timeout| Instant::now().checked_add(timeout));
        Ok(Self { uri, authorization: headers.get(header::AUTHORIZATION).cloned(), gzip, deadline })
    }
}

fn refuse(code: StatusCode, status: Status) -> Box<Response<Body>> {
    let mut response = status.into_http();
    *response.status_mut() = code;
    Box::new(response)
}

fn is_grpc(content_type: &str) -> bool {
    let media_type = content_type.split(';').next().unwrap_or_default().trim();
    ["application/grpc", "application/grpc+proto"]
        .iter()
        .any(|t| t.eq_ignore_ascii_case(media_type))
}

/// Up to eight digits, and a unit.
fn timeout(text: &str) -> Option<Duration> {
    let (digits, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let is_valid = digits.len() <= 8 && digits.bytes().all(|byte| byte.is_ascii_digit());
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(digits.parse().ok().filter(|_| is_valid)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timeout_is_digits_and_a_unit() {
        let nanos = |text| timeout(text).map(|timeout| timeout.as_nanos());
        assert_eq!(["0n", "7n", "7u", "7m"].map(nanos), [0, 7, 7_000, 7_000_000].map(Some));
        let seconds = |text| timeout(text).map(|timeout| timeout.as_secs());
        assert_eq!(["7S", "7M", "99999999H"].map(seconds), [7, 420, 359_999_996_400].map(Some));
        for malformed in ["", "S", "7", "7s", "+7S", "-7S", "1.5S", "123456789n", "7é"] {
            assert_eq!(timeout(malformed), None, "{malformed}");
        }
    }
}
