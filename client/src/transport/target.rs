//! Addresses, and how to dial them.

use std::{
    fmt, io,
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use http::Uri;
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpStream, UnixStream, lookup_host},
    time::timeout,
};
use tonic::transport::{Channel, Endpoint};

use super::Tls;
use crate::{Error, Reason};

const DEFAULT_PORT: u16 = 7443;
const DIAL_TIMEOUT: Duration = Duration::from_secs(3);
/// The most that a stream which nobody reads can buffer.
const STREAM_WINDOW: u32 = 1 << 20;
/// As large as HTTP/2 allows, so that streams which nobody reads cannot block the others.
const CONNECTION_WINDOW: u32 = (1 << 31) - 1;
/// Lets the gateway send each message in one frame.
const MAX_FRAME: u32 = 1 << 20;

trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<S: AsyncRead + AsyncWrite + Send + Unpin> Stream for S {}

/// Opens a connection to a gateway in this process.
#[derive(Clone)]
pub(crate) struct Connect(pub Arc<dyn Fn() -> io::Result<UnixStream> + Send + Sync>);

impl fmt::Debug for Connect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Connect")
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Target {
    Tcp { host: String, port: u16, tls: bool },
    Unix(PathBuf),
    InProcess(Connect),
}

impl Target {
    /// `tls` is for the addresses that have no scheme.
    pub fn parse_list(text: &str, tls: bool) -> Result<Vec<Self>, Error> {
        let invalid = |address: &str| {
            let message =
                format!("{address:?} is not a gateway address: use HOST:PORT or unix:PATH");
            Error::new(Reason::InvalidConfig, message)
        };
        let addresses = text.split(',').map(str::trim).filter(|address| !address.is_empty());
        let targets: Vec<Self> = addresses
            .map(|a| Self::parse(a, tls).ok_or_else(|| invalid(a)))
            .collect::<Result<_, _>>()?;
        if targets.is_empty() { Err(invalid(text)) } else { Ok(targets) }
    }

    fn parse(text: &str, tls: bool) -> Option<Self> {
        if let Some(path) = text.strip_prefix("unix:") {
            let path = path.strip_prefix("//").unwrap_or(path);
            return (!path.is_empty()).then(|| Self::Unix(path.into()));
        }
        let schemes = [("http://", false), ("https://", true), ("dns:///", tls), ("", tls)];
        let (bare, tls) =
            schemes.iter().find_map(|(scheme, tls)| Some((text.strip_prefix(scheme)?, *tls)))?;
        let bare = bare.trim_end_matches('/');
        let authority: http::uri::Authority = bare.parse().ok()?;
        let port = match bare.strip_prefix(authority.host())? {
            "" => DEFAULT_PORT,
            _ => authority.port_u16()?,
        };
        let host = match authority.host().trim_start_matches('[').trim_end_matches(']') {
            "" => "localhost",
            host => host,
        };
        Some(Self::Tcp { host: host.into(), port, tls })
    }

    pub fn uses_tls(&self) -> bool {
        matches!(self, Self::Tcp { tls: true, .. })
    }

    /// Whether nobody on the network can read what is sent to it.
    pub fn is_private(&self) -> bool {
        let Self::Tcp { host, tls: false, .. } = self else { return true };
        host.eq_ignore_ascii_case("localhost")
            || host.parse().is_ok_and(|ip: IpAddr| ip.to_canonical().is_loopback())
    }

    /// A channel that connects on first use. Of a name's addresses it tries number `nth` first.
    pub fn channel(&self, nth: usize, tls: Arc<Tls>) -> Channel {
        // TLS is set up while dialling, so tonic sees the real scheme only as the origin.
        let anywhere = Uri::from_static("http://localhost");
        let origin = match self {
            Self::Tcp { tls, .. } => {
                format!("{}://{self}", if *tls { "https" } else { "http" }).parse().ok()
            }
            Self::Unix(_) | Self::InProcess(_) => None,
        };
        let target = self.clone();
        let dial = move |_| {
            let (target, tls) = (target.clone(), tls.clone());
            async move { target.dial(nth, tls).await.map(TokioIo::new) }
        };
        Endpoint::from(anywhere.clone())
            .origin(origin.unwrap_or(anywhere))
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_frame_size(MAX_FRAME)
            .connect_with_connector_lazy(tower::service_fn(dial))
    }

    async fn dial(&self, nth: usize, settings: Arc<Tls>) -> io::Result<Box<dyn Stream>> {
        match self {
            Self::Unix(path) => Ok(Box::new(UnixStream::connect(path).await?)),
            Self::InProcess(Connect(connect)) => Ok(Box::new(connect()?)),
            Self::Tcp { host, port, tls } => {
                let stream =
                    dial_any(lookup_host((host.as_str(), *port)).await?.collect(), nth).await?;
                Ok(if *tls {
                    Box::new(settings.connect(host, stream).await?)
                } else {
                    Box::new(stream)
                })
            }
        }
    }
}

async fn dial_any(mut addresses: Vec<SocketAddr>, nth: usize) -> io::Result<TcpStream> {
    // DNS shuffles its answers, so they are sorted for round-robin.
    addresses.sort();
    let mut failure = io::Error::other("the host has no address");
    for address in addresses.iter().cycle().skip(nth % addresses.len().max(1)).take(addresses.len())
    {
        match timeout(DIAL_TIMEOUT, TcpStream::connect(address)).await {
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
            Self::Tcp { host, port, .. } if host.contains(':') => write!(f, "[{host}]:{port}"),
            Self::Tcp { host, port, .. } => write!(f, "{host}:{port}"),
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
            Self::InProcess(_) => f.write_str("this process"),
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
            Target::parse_list("gw, gw:1,http://gw:2/ ,dns:///gw:3,[::1]:4,unix:///a.sock,", false);
        let shown: Vec<_> = targets.unwrap().iter().map(Target::to_string).collect();
        assert_eq!(shown, ["gw:7443", "gw:1", "gw:2", "gw:3", "[::1]:4", "unix:/a.sock"]);
        for bad in ["", "gw:port", "gw:70000", "ftp://gw", "gw/path", "unix:", "me@gw"] {
            assert_eq!(
                Target::parse_list(bad, false).unwrap_err().reason(),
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
