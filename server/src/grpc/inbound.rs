//! Reads a call's messages from its request body. Each byte is charged to the caller before it is
//! stored, and a length prefix alone reserves nothing.

use std::{io::Read, sync::Arc};

use bytes::{Buf, Bytes};
use flate2::bufread::MultiGzDecoder;
use futures::{Stream, stream};
use http_body_util::BodyExt;
use tokio_util::task::AbortOnDropHandle;
use tonic::body::Body;

use super::{framed::PREFIX_BYTES, head::ENCODING};
use crate::{
    error::{Error, Reason},
    quota::{Limit, Permit, Quota},
};

/// A message that may be larger than this is decoded on a blocking thread.
const MAX_INLINE_BYTES: usize = 16 << 10;

/// An encoded message, and the permit for its memory.
pub(super) struct Payload {
    pub bytes: Vec<u8>,
    pub permit: Permit,
}

impl Payload {
    fn new(quota: &Arc<Quota>) -> Self {
        Self { bytes: Vec::new(), permit: quota.request_permit() }
    }

    /// The message will not grow beyond `max` bytes.
    fn extend(&mut self, chunk: &[u8], max: usize) -> Result<(), Error> {
        let (len, capacity) = (self.bytes.len(), self.bytes.capacity());
        if len + chunk.len() > capacity {
            let grown = (2 * capacity).min(max).max(len + chunk.len());
            self.permit.grow(grown - capacity)?;
            self.bytes.reserve_exact(grown - len);
        }
        self.bytes.extend_from_slice(chunk);
        Ok(())
    }

    fn decompress(self, quota: &Arc<Quota>, limit: Limit) -> Result<Self, Error> {
        let (mut plain, mut chunk) = (Self::new(quota), [0; 8192]);
        let mut decoder = MultiGzDecoder::new(&*self.bytes);
        loop {
            let corrupt = |error| Error::invalid(ENCODING, format!("is not gzip: {error}"));
            match decoder.read(&mut chunk).map_err(corrupt)? {
                0 => return Ok(plain),
                read if plain.bytes.len() + read > limit.max => {
                    return Err(limit.exceeded("the decompressed request"));
                }
                read => plain.extend(&chunk[..read], limit.max)?,
            }
        }
    }
}

pub(super) struct Inbound {
    body: Body,
    /// What is left of the last frame.
    unread: Bytes,
    gzip: bool,
    quota: Arc<Quota>,
    /// On one message, both as sent and decompressed.
    limit: Limit,
}

impl Inbound {
    pub fn new(body: Body, gzip: bool, quota: Arc<Quota>, limit: Limit) -> Self {
        Self { body, unread: Bytes::new(), gzip, quota, limit }
    }

    pub fn stream<T: Send + 'static>(
        self,
        decode: impl Fn(Payload) -> Result<T, Error> + Copy + Send + 'static,
    ) -> impl Stream<Item = Result<T, Error>> + Send {
        stream::try_unfold(self, move |mut this| async move {
            Ok(this.next(decode).await?.map(|message| (message, this)))
        })
    }

    pub async fn unary<T: Send + 'static>(
        mut self,
        decode: impl FnOnce(Payload) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        // Read to the end, or the server would reset a stream whose request is unfinished.
        match (self.next(decode).await?, self.has_more().await?) {
            (Some(message), false) => Ok(message),
            _ => Err(Error::invalid("request", "must be exactly one message")),
        }
    }

    async fn next<T: Send + 'static>(
        &mut self,
        decode: impl FnOnce(Payload) -> Result<T, Error> + Send + 'static,
    ) -> Result<Option<T>, Error> {
        if !self.has_more().await? {
            return Ok(None);
        }
        let (is_compressed, len) = self.prefix().await?;
        let (quota, limit) = (self.quota.clone(), self.limit);
        let mut payload = Payload::new(&quota);
        while payload.bytes.len() < len {
            payload.extend(&self.take(len - payload.bytes.len()).await?, len)?;
        }
        let turn = quota.decoding.clone();
        let decode = move || match is_compressed {
            true => decode(payload.decompress(&quota, limit)?),
            false => decode(payload),
        };
        if (if is_compressed { limit.max } else { len }) <= MAX_INLINE_BYTES {
            tokio::task::consume_budget().await;
            return decode().map(Some);
        }
        // In a task of its own: a blocked stream is not polled, and so would never give up its turn.
        let task = AbortOnDropHandle::new(tokio::spawn(async move {
            let turn = turn.lock_owned().await;
            tokio::task::spawn_blocking(move || (decode(), turn).0).await
        }));
        let stopped = |_| Error::new(Reason::Draining, "the gateway stopped reading the request");
        task.await.flatten().map_err(stopped)?.map(Some)
    }

    /// Whether the next message is compressed, and its length.
    async fn prefix(&mut self) -> Result<(bool, usize), Error> {
        let mut prefix = [0; PREFIX_BYTES];
        for byte in &mut prefix {
            *byte = self.take(1).await?.get_u8();
        }
        let [flag, len @ ..] = prefix;
        match (flag, u32::from_be_bytes(len) as usize) {
            (2.., _) => Err(unreadable("it does not start with a gRPC message prefix")),
            (1, _) if !self.gzip => Err(Error::invalid(ENCODING, "is required to compress")),
            (_, len) if len > self.limit.max => Err(self.limit.exceeded("the request")),
            (_, len) => Ok((flag == 1, len)),
        }
    }

    /// At least one byte, and at most `max`.
    async fn take(&mut self, max: usize) -> Result<Bytes, Error> {
        match self.has_more().await? {
            true => Ok(self.unread.split_to(max.min(self.unread.len()))),
            false => Err(unreadable("it ends inside a message")),
        }
    }

    async fn has_more(&mut self) -> Result<bool, Error> {
        while self.unread.is_empty() {
            // Even an empty slice would keep the connection's read buffer alive.
            self.unread = Bytes::new();
            let Some(frame) = self.body.frame().await else { return Ok(false) };
            let frame = frame.map_err(|status| unreadable(status.message()))?;
            self.unread = frame.into_data().unwrap_or_default();
        }
        Ok(true)
    }
}

pub(super) fn unreadable(cause: impl std::fmt::Display) -> Error {
    Error::invalid("request", format!("cannot be read: {cause}"))
}
