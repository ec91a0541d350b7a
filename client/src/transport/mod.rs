//! The connection to a gateway, and its replacement when it fails.

mod cluster;
pub(crate) mod kubeconfig;
mod target;
mod tls;
mod token;

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use http::HeaderValue;
use parking_lot::Mutex;
pub(crate) use target::{Connect, Target};
pub(crate) use tls::Tls;
pub(crate) use token::Token;
use tokio::time::{Instant, timeout, timeout_at};
use tonic::{Request, Response, Status, Streaming, transport::Channel};
use watchgate_proto::v1::watch_service_client::WatchServiceClient;

use crate::{Error, Reason};

/// The gateway sends something every 15 seconds.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(25);
/// The gateway sends its response headers before it loads any data, so they come quickly.
const OPEN_TIMEOUT: Duration = Duration::from_secs(10);
/// A credential plugin may have to ask a person.
const TOKEN_TIMEOUT: Duration = Duration::from_secs(120);

pub(crate) type Stub = WatchServiceClient<Channel>;

#[derive(Debug)]
pub(crate) struct Transport {
    targets: Vec<Target>,
    tls: Arc<Tls>,
    token: Option<Token>,
    /// Spreads clients over the addresses of a DNS name.
    first_address: usize,
    current: Mutex<Current>,
    /// Set once the client is to stay on one cluster.
    cluster: OnceLock<cluster::Expected>,
}

#[derive(Debug, Default)]
struct Current {
    /// How many connections came before this one.
    generation: usize,
    channel: Option<Channel>,
    /// The last connection that was asked for its cluster.
    checked_generation: Option<usize>,
}

impl Transport {
    /// `targets` must not be empty.
    pub fn new(targets: Vec<Target>, tls: Tls, token: Option<Token>) -> Self {
        Self {
            targets,
            tls: tls.into(),
            token,
            first_address: fastrand::usize(..1 << 16),
            current: Mutex::default(),
            cluster: OnceLock::new(),
        }
    }

    pub fn target_count(&self) -> usize {
        self.targets.len()
    }

    /// Makes one call, which must answer within `limit`.
    pub async fn call<Req, Res, F>(
        &self,
        message: Req,
        limit: Duration,
        method: impl FnOnce(Stub, Request<Req>) -> F,
    ) -> Result<(Res, Link<'_>), Error>
    where
        F: Future<Output = Result<Response<Res>, Status>>,
    {
        self.call_on_channel(message, limit, |channel, request| method(Stub::new(channel), request))
            .await
    }

    /// The same, for any service.
    pub async fn call_on_channel<Req, Res, F>(
        &self,
        message: Req,
        limit: Duration,
        method: impl FnOnce(Channel, Request<Req>) -> F,
    ) -> Result<(Res, Link<'_>), Error>
    where
        F: Future<Output = Result<Response<Res>, Status>>,
    {
        let token = self.token_header().await?;
        let (channel, link) = self.connection();
        link.check_cluster(&channel, &token).await?;
        let response = method(channel, request(message, token));
        let response = link.until(Instant::now() + limit, response).await?;
        Ok((response.into_inner(), link))
    }

    async fn token_header(&self) -> Result<Option<HeaderValue>, Error> {
        let Some(token) = &self.token else { return Ok(None) };
        let slow =
            |_| Error::new(Reason::Disconnected, "the token's file or plugin does not answer");
        timeout(TOKEN_TIMEOUT, token.header()).await.map_err(slow)?.map(Some)
    }

    /// Starts a call that answers with a stream.
    pub async fn open<Req, Res, F>(
        &self,
        message: Req,
        method: impl FnOnce(Stub, Request<Req>) -> F,
    ) -> Result<Responses<'_, Res>, Error>
    where
        F: Future<Output = Result<Response<Streaming<Res>>, Status>>,
    {
        let (stream, link) = self.call(message, OPEN_TIMEOUT, method).await?;
        Ok(Responses { stream, link, deadline: None })
    }

    fn connection(&self) -> (Channel, Link<'_>) {
        let mut current = self.current.lock();
        let link = Link { transport: self, generation: current.generation };
        let address = self.first_address + link.generation / self.targets.len();
        (
            current
                .channel
                .get_or_insert_with(|| link.target().channel(address, self.tls.clone()))
                .clone(),
            link,
        )
    }
}

fn request<M>(message: M, token: Option<HeaderValue>) -> Request<M> {
    let mut request = Request::new(message);
    request.metadata_mut().as_mut().extend(token.map(|it| (http::header::AUTHORIZATION, it)));
    request
}

/// The connection that a call went over.
pub(crate) struct Link<'a> {
    transport: &'a Transport,
    generation: usize,
}

impl Link<'_> {
    fn target(&self) -> &Target {
        &self.transport.targets[self.generation % self.transport.targets.len()]
    }

    async fn until<T>(
        &self,
        deadline: Instant,
        answer: impl Future<Output = Result<T, Status>>,
    ) -> Result<T, Error> {
        match timeout_at(deadline, answer).await {
            Ok(Ok(answer)) => Ok(answer),
            Ok(Err(status)) => Err(self.failed(Error::from_status(&status, self.target()))),
            Err(_) => Err(self.lost("it went silent")),
        }
    }

    fn lost(&self, how: &str) -> Error {
        let message = format!("lost the gateway at {}: {how}", self.target());
        self.failed(Error::new(Reason::Disconnected, message))
    }

    /// After a retryable error, later calls go to the next replica. Streams that still work stay.
    fn failed(&self, error: Error) -> Error {
        let mut current = self.transport.current.lock();
        // A new connection also presents a renewed certificate.
        let may_help = error.retry_after().is_some() || error.reason() == Reason::Unauthenticated;
        if may_help && current.generation == self.generation {
            *current = Current { generation: self.generation + 1, ..Current::default() };
        }
        error
    }
}

pub(crate) struct Responses<'a, T> {
    stream: Streaming<T>,
    link: Link<'a>,
    /// Runs only while a response is awaited, so that a slow reader is not taken for a dead gateway.
    deadline: Option<Instant>,
}

impl<T> Responses<'_, T> {
    /// The next response. The end of the stream is an error. Cancel-safe.
    pub async fn next(&mut self) -> Result<T, Error> {
        let deadline = *self.deadline.get_or_insert_with(|| Instant::now() + HEARTBEAT_TIMEOUT);
        let response = self
            .link
            .until(deadline, self.stream.message())
            .await
            .map_err(Error::after_acceptance)?;
        self.deadline = None;
        response.ok_or_else(|| self.link.lost("it ended the stream"))
    }

    /// Reads a finished stream to its end, so that it closes without an `RST_STREAM`.
    pub async fn finish(mut self) {
        timeout(OPEN_TIMEOUT, self.stream.trailers()).await.ok();
    }
}
