//! A pool of connections to the apiserver.
//!
//! hyper-util's pool does not fit: it opens a connection for each request in a burst before it
//! knows that one would do, and it queues requests beyond the server's limit of concurrent streams
//! behind watches that last minutes.

use std::{
    error::Error,
    future::poll_fn,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use bytes::Bytes;
use futures::FutureExt;
use http::{Request, Response, Uri, header, request::Parts};
use http_body_util::{Either, Full};
use hyper::{
    body::Incoming,
    client::conn::{http1, http2},
};
use hyper_util::{
    client::legacy::connect::Connection as _,
    rt::{TokioExecutor, TokioTimer},
};
use parking_lot::Mutex;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Instant, sleep, timeout},
};
use tower::BoxError;

use super::dialer::{Dialer, Stream};
use crate::error::root_cause;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// An HTTP/2 connection is pinged after this much silence, and closed after as much again.
const PING_INTERVAL: Duration = Duration::from_secs(10);
/// HTTP/1.1 has no pings, so a connection that has been idle for longer may be dead unnoticed.
const HTTP1_IDLE_TIMEOUT: Duration = Duration::from_secs(5);
/// So much more than a stream's window that unread streams block no others.
const CONNECTION_WINDOW: u32 = 1 << 30;

/// One that is at hand can be sent again.
pub(super) type Body = Either<Full<Bytes>, Incoming>;

/// What any number of pools can share.
pub(super) struct Settings {
    pub dialer: Dialer,
    /// How much of each response is buffered for a reader that has stopped.
    pub stream_window: u32,
    /// A connection takes one of these.
    pub descriptors: Arc<Semaphore>,
}

pub(crate) struct Pool {
    settings: Arc<Settings>,
    connections: Mutex<Vec<Arc<Connection>>>,
    /// Whether the newest connection is HTTP/1.1, which requests cannot share.
    is_http1: AtomicBool,
    /// Held while dialing. It keeps the last failure, and its time, for the requests that waited.
    dialing: tokio::sync::Mutex<Option<(Instant, String)>>,
}

enum Connection {
    Http1 {
        sender: tokio::sync::Mutex<http1::SendRequest<Body>>,
        released_at: Mutex<Instant>,
        _descriptor: OwnedSemaphorePermit,
    },
    Http2 {
        sender: http2::SendRequest<Body>,
        /// A task polls it. It is shared because only it knows the server's limit of streams.
        driver: Arc<Mutex<http2::Connection<Stream, Body, TokioExecutor>>>,
        _descriptor: OwnedSemaphorePermit,
    },
}

/// One request's use of a connection. Keep it until the response's body has ended.
pub(crate) struct Lease(Arc<Connection>);

impl Pool {
    pub(super) fn new(settings: Arc<Settings>) -> Self {
        Self { settings, connections: <_>::default(), is_http1: false.into(), dialing: None.into() }
    }

    /// A request that finds its connection closing is sent again on another, if its body allows.
    pub(super) async fn send(
        &self,
        head: Parts,
        mut body: Body,
    ) -> Result<(Response<Incoming>, Lease), BoxError> {
        loop {
            let (lease, is_new) = self.lease().await?;
            let copy = match &body {
                Either::Left(whole) if !is_new => Some(Either::Left(whole.clone())),
                _ => None,
            };
            match lease.0.send(Request::from_parts(head.clone(), body)).await {
                Ok(response) => return Ok((response, lease)),
                Err(error) if !is_closing(&error) => return Err(error.into()),
                Err(error) => {
                    self.connections.lock().retain(|other| !Arc::ptr_eq(other, &lease.0));
                    body = copy.ok_or(error)?;
                }
            }
        }
    }

    /// Also returns whether the connection was opened for this lease.
    async fn lease(&self) -> Result<(Lease, bool), String> {
        if let Some(lease) = self.reuse() {
            return Ok((lease, false));
        }
        let asked_at = Instant::now();
        let mut last_failure = self.dialing.lock().await;
        if let Some(lease) = self.reuse() {
            return Ok((lease, false));
        }
        if let Some((_, error)) = last_failure.as_ref().filter(|(at, _)| *at > asked_at) {
            return Err(error.clone());
        }
        let opened = if self.is_http1.load(Ordering::Relaxed) {
            drop(last_failure);
            self.open().await
        } else {
            self.open().await.inspect_err(|e| *last_failure = Some((Instant::now(), e.clone())))
        };
        opened.map(|lease| (lease, true))
    }

    fn reuse(&self) -> Option<Lease> {
        let mut connections = self.connections.lock();
        let leases = |connection: &Arc<Connection>| Arc::strong_count(connection) - 1;
        connections.retain(|connection| connection.is_usable(leases(connection)));
        connections.iter().find(|c| leases(c) < c.max_streams()).cloned().map(Lease)
    }

    async fn open(&self) -> Result<Lease, String> {
        let descriptor = self.settings.descriptors.clone().try_acquire_owned();
        let descriptor = descriptor.map_err(|_| "the gateway is at its limit on open files")?;
        let opening = timeout(CONNECT_TIMEOUT, Connection::open(&self.settings, descriptor));
        let opened = opening.await.map_err(|_| "connecting timed out")?;
        let connection = Arc::new(opened.map_err(|error| root_cause(&*error))?);
        self.is_http1.store(matches!(*connection, Connection::Http1 { .. }), Ordering::Relaxed);
        self.connections.lock().push(connection.clone());
        Ok(Lease(connection))
    }
}

impl Connection {
    async fn open(
        settings: &Settings,
        _descriptor: OwnedSemaphorePermit,
    ) -> Result<Self, BoxError> {
        let stream = settings.dialer.dial().await?;
        if !stream.connected().is_negotiated_h2() {
            let (sender, driver) = http1::handshake(stream).await?;
            tokio::spawn(driver.with_upgrades());
            return Ok(Self::Http1 {
                sender: sender.into(),
                released_at: Instant::now().into(),
                _descriptor,
            });
        }
        let (sender, driver) = http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(PING_INTERVAL)
            .keep_alive_while_idle(true)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .initial_stream_window_size(settings.stream_window)
            .initial_max_send_streams(0)
            .max_header_list_size(1 << 20)
            .handshake(stream)
            .await?;
        let driver = Arc::new(Mutex::new(driver));
        let polled = driver.clone();
        tokio::spawn(poll_fn(move |context| polled.lock().poll_unpin(context)));
        let connection = Self::Http2 { sender, driver, _descriptor };
        // The limit comes with the server's first frame, and hyper has no way to await that.
        while connection.max_streams() == 0 && connection.is_usable(0) {
            sleep(Duration::from_millis(1)).await;
        }
        Ok(connection)
    }

    fn max_streams(&self) -> usize {
        match self {
            Self::Http1 { .. } => 1,
            Self::Http2 { driver, .. } => driver.lock().current_max_send_streams(),
        }
    }

    fn is_usable(&self, leases: usize) -> bool {
        match self {
            Self::Http1 { released_at, .. } => {
                leases > 0 || released_at.lock().elapsed() < HTTP1_IDLE_TIMEOUT
            }
            Self::Http2 { sender, .. } => !sender.is_closed(),
        }
    }

    async fn send(&self, mut request: Request<Body>) -> hyper::Result<Response<Incoming>> {
        match self {
            Self::Http1 { sender, .. } => {
                // HTTP/1.1 has the path in the request line, and the host in a header.
                let url = std::mem::take(request.uri_mut()).into_parts();
                *request.uri_mut() = url.path_and_query.map(Uri::from).unwrap_or_default();
                let host = url.authority.and_then(|host| host.as_str().parse().ok());
                request.headers_mut().extend(host.map(|host| (header::HOST, host)));
                let mut sender = sender.lock().await;
                sender.ready().await?;
                sender.send_request(request).await
            }
            Self::Http2 { sender, .. } => sender.clone().send_request(request).await,
        }
    }
}

/// Whether the apiserver has certainly not acted on the request. It sends GOAWAY when it shuts down,
/// and at random with `--goaway-chance`.
pub(super) fn is_closing(error: &hyper::Error) -> bool {
    let cause = error.source().and_then(|cause| cause.downcast_ref::<h2::Error>());
    error.is_canceled()
        || error.is_closed()
        || cause.is_some_and(|it| it.is_go_away() && it.is_remote())
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Connection::Http1 { released_at, .. } = &*self.0 {
            *released_at.lock() = Instant::now();
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpListener;

    use super::{super::dialer::Protocols, *};

    #[tokio::test]
    async fn pools_share_one_limit_on_connections() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let dialer = Dialer::new(&kube::Config::new(url.parse().unwrap()), Protocols::Both);
        let descriptors = Semaphore::new(1).into();
        let settings =
            Arc::new(Settings { dialer: dialer.unwrap(), stream_window: 1, descriptors });
        let [first, second] = [settings.clone(), settings].map(Pool::new);
        let lease = first.lease().await.unwrap();
        assert!(second.lease().await.is_err_and(|error| error.contains("limit on open files")));
        drop((lease, first));
        assert!(second.lease().await.is_ok());
    }
}
