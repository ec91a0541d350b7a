//! Reads a Watch stream with a stock gRPC client and no SDK.

use std::collections::VecDeque;

use tonic::{Status, Streaming};
use tonic_types::StatusExt;
use watchgate_proto::v1::{self as pb, event::Event as Case};

use crate::{Gateway, soon};

pub struct RawWatch {
    pub stream: Streaming<pb::WatchResponse>,
    unread: VecDeque<pb::Event>,
    pub cursor: String,
}

impl From<Streaming<pb::WatchResponse>> for RawWatch {
    fn from(stream: Streaming<pb::WatchResponse>) -> Self {
        Self { stream, unread: VecDeque::new(), cursor: String::new() }
    }
}

impl Gateway {
    pub async fn try_watch(&self, request: pb::WatchRequest) -> Result<RawWatch, Status> {
        Ok(soon(self.stub().watch(request)).await?.into_inner().into())
    }

    pub async fn watch(&self, query: pb::Query) -> RawWatch {
        self.resume(query, "").await
    }

    pub async fn resume(&self, query: pb::Query, cursor: &str) -> RawWatch {
        let request =
            pb::WatchRequest { query: Some(query), cursor: cursor.into(), ..Default::default() };
        self.try_watch(request).await.unwrap()
    }

    /// A watch that has been read up to its `synced`.
    pub async fn synced(&self, query: pb::Query) -> RawWatch {
        let mut watch = self.watch(query).await;
        watch.until("synced").await;
        watch
    }

    /// The error that a watch fails with before its first event.
    pub async fn watch_error(&self, request: pb::WatchRequest) -> Status {
        match self.try_watch(request).await {
            Ok(mut watch) => watch.try_next().await.unwrap_err(),
            Err(status) => status,
        }
    }
}

impl RawWatch {
    pub async fn try_next(&mut self) -> Result<Case, Status> {
        soon(async {
            loop {
                if let Some(event) = self.unread.pop_front() {
                    return Ok(event.event.unwrap());
                }
                let response = self.stream.message().await?.expect("the stream ended");
                assert!(!response.cursor.is_empty());
                (self.unread, self.cursor) = (response.events.into(), response.cursor);
            }
        })
        .await
    }

    pub async fn next(&mut self) -> Case {
        self.try_next().await.unwrap()
    }

    /// Asserts the next events, as [`describe`] formats them.
    pub async fn expect(&mut self, expected: &[&str]) {
        for (index, event) in expected.iter().enumerate() {
            assert_eq!(describe(&self.next().await), *event, "event {index} of {expected:?}");
        }
    }

    /// The events before the first whose description starts so.
    pub async fn until(&mut self, start: &str) -> Vec<String> {
        let mut before = Vec::new();
        loop {
            match describe(&self.next().await) {
                event if event.starts_with(start) => return before,
                event => before.push(event),
            }
        }
    }

    /// Skips events up to the error that ends the stream.
    pub async fn error(&mut self) -> Status {
        loop {
            if let Err(status) = self.try_next().await {
                return status;
            }
        }
    }
}

pub fn describe(event: &Case) -> String {
    let suffix = |name: &str| name.rsplit('_').next().unwrap().to_lowercase();
    match event {
        Case::Snapshot(_) => "snapshot".into(),
        Case::Synced(_) => "synced".into(),
        Case::Added(object) => format!("added {}", object.name),
        Case::Modified(object) => format!("modified {}", object.name),
        Case::Deleted(deletion) => {
            format!(
                "{} {}",
                suffix(deletion.cause().as_str_name()),
                deletion.object.as_ref().unwrap().name
            )
        }
        Case::Condition(condition) => {
            format!("{} {}", suffix(condition.state().as_str_name()), condition.reason)
        }
        Case::Fragment(_) => "fragment".into(),
        Case::Kept(kept) => format!("kept {}", kept.fingerprints.len()),
    }
}

/// A status's code and the reason in its `ErrorInfo`.
pub fn reason(status: &Status) -> String {
    let info =
        status.get_details_error_info().unwrap_or_else(|| panic!("no ErrorInfo in {status:?}"));
    assert_eq!(info.domain, "watchgate");
    format!("{:?} {}", status.code(), info.reason)
}
