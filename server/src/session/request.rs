//! Checks whole requests, and reports all of their bad fields at once.

use watchgate_proto::v1 as pb;

use super::{Call, feed::Subscription};
use crate::{
    cache::{Cursor, Reader, SnapshotReason, Start, Told, Version},
    error::{Error, Violations},
};

const LONGEST_VERSION: usize = 256;

pub(crate) fn watch_request(
    request: &pb::WatchRequest,
    call: &Call,
) -> Result<Subscription, Error> {
    let mut violations = Violations::default();
    let query = call.parse(request.query.as_ref(), &mut violations);
    let mut reader = resuming(&request.cursor);
    if let Some(version) = violations.check("resource_version", version(&request.resource_version))
    {
        if !request.cursor.is_empty() {
            violations.add("resource_version", "cannot be combined with cursor");
        }
        reader.start = Start::After(version);
    }
    let wait_for_kind = request.wait_for_kind;
    violations.finish(Subscription { query, reader, wait_for_kind })
}

pub(crate) fn list_request(request: &pb::ListRequest, call: &Call) -> Result<Subscription, Error> {
    let mut violations = Violations::default();
    let list =
        reading(call, request.query.as_ref(), &request.min_resource_version, &mut violations);
    violations.finish(list)
}

pub(crate) fn get_request(request: &pb::GetRequest, call: &Call) -> Result<Subscription, Error> {
    let mut violations = Violations::default();
    let mut list =
        reading(call, request.query.as_ref(), &request.min_resource_version, &mut violations);
    if request.query.as_ref().is_some_and(|query| query.name.is_empty()) {
        violations.add("query.name", "is required; use List for several objects");
    }
    list.query.namespace_required = Some("as Get reads one object");
    violations.finish(list)
}

fn reading(
    call: &Call,
    query: Option<&pb::Query>,
    at_least: &str,
    violations: &mut Violations,
) -> Subscription {
    let mut reader = resuming("");
    if let Some(version) = violations.check("min_resource_version", version(at_least)) {
        reader.start = Start::AtLeast(version);
    }
    Subscription { query: call.parse(query, violations), reader, wait_for_kind: false }
}

pub(super) fn resuming(cursor: &str) -> Reader {
    let reason =
        if cursor.is_empty() { SnapshotReason::Initial } else { SnapshotReason::CursorUnusable };
    let cursor = Cursor::decode(cursor).unwrap_or_default();
    Reader { start: Start::Cursor(reason), cursor, told: Told::default() }
}

fn version(text: &str) -> Result<Option<Version>, String> {
    if text.len() > LONGEST_VERSION {
        return Err(format!("is over {LONGEST_VERSION} bytes, so it is no resourceVersion"));
    }
    // The apiserver reads "007" as 7.
    let text = if Version::new(text).is_numeric() { text.trim_start_matches('0') } else { text };
    Ok((!text.is_empty()).then(|| Version::new(text)))
}
