//! Addresses, and how to dial them.

use std::{fmt, io, net::SocketAddr, path::PathBuf, time::Duration};

use http::Uri;
use hyper_util::rt::TokioIo;
use tokio::{
    net::{TcpStream, UnixStream, lookup_host},
    time::timeout,
};
use tokio_util::either::Either;
use tonic::transport::{Channel, Endpoint};

use crate::{Error, Reason};

const DEFAULT_PORT: u16 = 7443;
const DIAL_LIMIT: Duration = Duration::from_secs(3);
/// The most that a stream which nobody reads can buffer.
const STREAM_WINDOW: u32 = 1 << 20;
/// As large as HTTP/2 allows, so that streams which nobody reads cannot block the others.
const CONNECTION_WINDOW: u32 = (1 << 31) - 1;
/// Lets the gateway send each message in one frame.
const MAX_FRAME: u32 = 1 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Target {
    Tcp { host: String, port: u16 },
    Unix(PathBuf),
}

impl Target {
    pub fn parse_list(text: &str) -> Result<Vec<Self>, Error> {
        let invalid = |address: &str| {
            let message =
                format!("{address:?} is not a gateway address: use HOST:PORT or unix:PATH");
            Error::new(Reason::InvalidConfig, message)
        };
        let addresses = text.split(',').map(str::trim).filter(|address| !address.is_empty());
        let targets: Vec<Self> = addresses
            .map(|a| Self::parse(a).ok_or_else(|| invalid(a)))
            .collect::<Result<_, _>>()?;
        if targets.is_empty() { Err(invalid(text)) } else { Ok(targets) }
    }

    fn parse(text: &str) -> Option<Self> {
        if let Some(path) = text.strip_prefix("unix:") {
            let path = path.strip_prefix("//").unwrap_or(path);
            return (!path.is_empty()).then(|| Self::Unix(path.into()));
        }
        let bare = ["http://", "dns:///"].iter().find_map(|scheme| text.strip_prefix(scheme));
        let bare = bare.unwrap_or(text).trim_end_matches('/');
        let authority: http::uri::Authority = bare.parse().ok()?;
        let port = match bare.strip_prefix(authority.host())? {
            "" => DEFAULT_PORT,
            _ => authority.port_u16()?,
        };
        let host = match authority.host().trim_start_matches('[').trim_end_matches(']') {
            "" => "localhost",
            host => host,
        };
        Some(Self::Tcp { host: host.into(), port })
    }

    /// A channel that connects on first use. Of a name's addresses it tries number `nth` first.
    pub fn channel(&self, nth: usize) -> Channel {
        let uri = match self {
            Self::Tcp { .. } => format!("http://{self}").parse().ok(),
            Self::Unix(_) => None,
        };
        let target = self.clone();
        let dial = move |_| {
            let target = target.clone();
            async move { target.dial(nth).await.map(TokioIo::new) }
        };
        Endpoint::from(uri.unwrap_or_else(|| Uri::from_static("http://localhost")))
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_frame_size(MAX_FRAME)
            .connect_with_connector_lazy(tower::service_fn(dial))
    }

    async fn dial(&self, nth: usize) -> io::Result<Either<TcpStream, UnixStream>> {
        match self {
            Self::Unix(path) => UnixStream::connect(path).await.map(Either::Right),
            Self::Tcp { host, port } => {
                let addresses = lookup_host((host.as_str(), *port)).await?.collect();
                dial_any(addresses, nth).await.map(Either::Left)
            }
        }
    }
}

async fn dial_any(mut addresses: Vec<SocketAddr>, nth: usize) -> io::Result<TcpStream> {
    // DNS shuffles its answers, which would defeat taking them in turn.
    addresses.sort();
    let mut failure = io::Error::other("the host has no address");
    for address in addresses.iter().cycle().skip(nth % addresses.len().max(1)).take(addresses.len())
    {
        match timeout(DIAL_LIMIT, TcpStream::connect(address)).await {
            Ok(Ok(stream)) => return stream.set_nodelay(true).map(|()| stream),
            Ok(Err(error)) => failure = error,
            Err(_) => failure = io::ErrorKind::TimedOut.into(),
        }
    }
    Err(failure)
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp { host, port } if host.contains(':') => write!(f, "[{host}]:{port}"),
            Self::Tcp { host, port } => write!(f, "{host}:{port}"),
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpListener;

    use super::*;

    #[test]
    fn addresses_parse_as_people_type_them() {
        let targets =
            Target::parse_list("gw, gw:1,http://gw:2/ ,dns:///gw:3,[::1]:4,unix:///a.sock,");
        let shown: Vec<_> = targets.unwrap().iter().map(Target::to_string).collect();
        assert_eq!(shown, ["gw:7443", "gw:1", "gw:2", "gw:3", "[::1]:4", "unix:/a.sock"]);
        for bad in ["", "gw:port", "gw:70000", "ftp://gw", "gw/path", "unix:", "me@gw"] {
            assert_eq!(
                Target::parse_list(bad).unwrap_err().reason(),
                Reason::InvalidConfig,
                "{bad}"
            );
        }
    }

    #[tokio::test]
    async fn a_name_s_addresses_take_turns_and_dead_ones_are_passed() {
        let mut listeners = Vec::new();
        for _ in 0..3 {
            listeners.push(TcpListener::bind("127.0.0.1:0").await.unwrap());
        }
        listeners.sort_by_key(|listener| listener.local_addr().unwrap());
        let addresses: Vec<_> = listeners.iter().map(|l| l.local_addr().unwrap()).collect();
        listeners.remove(1);
        for (nth, expected) in [(0, 0), (1, 2), (2, 2), (3, 0)] {
            let stream = dial_any(addresses.clone(), nth).await.unwrap();
            assert_eq!(stream.peer_addr().unwrap(), addresses[expected]);
        }
    }
}
