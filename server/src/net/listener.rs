//! Binds TCP and Unix sockets, or takes connections from within the process.

use std::{
    fmt, fs, io,
    net::SocketAddr,
    os::unix::fs::{FileTypeExt, PermissionsExt},
    path::{Path, PathBuf},
    str::FromStr,
    time::Duration,
};

use socket2::{Domain, SockAddr, Socket, TcpKeepalive, Type};
use tokio::{
    net::{TcpListener, TcpSocket, TcpStream, UnixListener, UnixStream},
    sync::{Mutex, mpsc},
};
use tokio_util::either::Either;

const BACKLOG: u16 = 4096;
const KEEPALIVE_AFTER: Duration = Duration::from_secs(120);

/// Where to listen.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Address {
    /// A host name or IP address, and a port. Port 0 picks a free one.
    Tcp(String, u16),
    /// The path of a Unix socket.
    Unix(PathBuf),
    /// Nowhere that another process can reach; see [`Server::connector`](crate::Server::connector).
    InProcess,
}

/// Opens connections to a server in the same process.
#[derive(Clone, Debug)]
pub struct Connector(mpsc::Sender<UnixStream>);

impl Connector {
    /// A connection to speak HTTP/2 on. It fails if the server has stopped.
    pub fn connect(&self) -> io::Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        self.0.try_send(theirs).map_err(|_| io::ErrorKind::ConnectionRefused)?;
        Ok(ours)
    }
}

impl FromStr for Address {
    type Err = &'static str;

    /// Takes `HOST:PORT`, `:PORT` for all interfaces, `unix:PATH` or `unix://PATH`.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORMS: &str = "expected HOST:PORT or unix:PATH";
        if let Some(path) = text.strip_prefix("unix:") {
            let path = path.strip_prefix("//").unwrap_or(path);
            return if path.is_empty() { Err(FORMS) } else { Ok(Self::Unix(path.into())) };
        }
        let (host, port) = text.rsplit_once(':').filter(|_| !text.contains('/')).ok_or(FORMS)?;
        let host = match host.trim_start_matches('[').trim_end_matches(']') {
            "" => "0.0.0.0",
            host => host,
        };
        Ok(Self::Tcp(host.into(), port.parse().map_err(|_| "the port must be from 0 to 65535")?))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(host, port) if host.contains(':') => write!(f, "[{host}]:{port}"),
            Self::Tcp(host, port) => write!(f, "{host}:{port}"),
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
            Self::InProcess => f.write_str("this process"),
        }
    }
}

/// An address with its host looked up, so that what is checked is what gets bound.
pub(crate) enum Resolved<'a> {
    Tcp(SocketAddr),
    Unix(&'a Path),
    InProcess,
}

impl Address {
    pub(crate) async fn resolve(&self) -> io::Result<Resolved<'_>> {
        match self {
            Self::Tcp(host, port) => {
                let found = tokio::net::lookup_host((host.as_str(), *port)).await?;
                let first = found.min_by_key(SocketAddr::is_ipv6);
                first.map(Resolved::Tcp).ok_or_else(|| io::Error::other("the host has no address"))
            }
            Self::Unix(path) => Ok(Resolved::Unix(path)),
            Self::InProcess => Ok(Resolved::InProcess),
        }
    }
}

impl Resolved<'_> {
    /// Whether only this machine can connect.
    pub fn is_local(&self) -> bool {
        match self {
            Self::Tcp(address) => address.ip().to_canonical().is_loopback(),
            Self::Unix(_) | Self::InProcess => true,
        }
    }

    pub fn bind(&self) -> io::Result<Listener> {
        match *self {
            Self::Tcp(address) => {
                let socket =
                    if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
                socket.set_reuseaddr(true)?;
                socket.bind(address)?;
                socket.listen(BACKLOG.into()).map(Listener::Tcp)
            }
            Self::Unix(path) => Ok(Listener::Unix(bind_unix(path)?, path.into())),
            Self::InProcess => {
                let (sender, receiver) = mpsc::channel(BACKLOG.into());
                Ok(Listener::InProcess(Connector(sender), receiver.into()))
            }
        }
    }
}

fn bind_unix(path: &Path) -> io::Result<UnixListener> {
    // A gateway that was killed leaves its socket behind. Anything else there is left alone.
    let is_socket = fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket());
    let refuses = |error: io::Error| error.kind() == io::ErrorKind::ConnectionRefused;
    if is_socket && std::os::unix::net::UnixStream::connect(path).is_err_and(refuses) {
        fs::remove_file(path)?;
    }
    let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    socket.bind(&SockAddr::unix(path)?)?;
    // Nobody can connect before `listen`, so the socket is never open to other users.
    fs::set_permissions(path, fs::Permissions::from_mode(0o600))?;
    socket.listen(BACKLOG.into())?;
    socket.set_nonblocking(true)?;
    UnixListener::from_std(socket.into())
}

pub(crate) enum Listener {
    Tcp(TcpListener),
    Unix(UnixListener, PathBuf),
    InProcess(Connector, Mutex<mpsc::Receiver<UnixStream>>),
}

pub(crate) type Stream = Either<TcpStream, UnixStream>;

impl Listener {
    pub fn address(&self) -> io::Result<Address> {
        match self {
            Self::Tcp(listener) => {
                listener.local_addr().map(|a| Address::Tcp(a.ip().to_string(), a.port()))
            }
            Self::Unix(_, path) => Ok(Address::Unix(path.clone())),
            Self::InProcess(..) => Ok(Address::InProcess),
        }
    }

    pub fn connector(&self) -> Option<Connector> {
        match self {
            Self::InProcess(connector, _) => Some(connector.clone()),
            _ => None,
        }
    }

    pub async fn accept(&self) -> io::Result<(Stream, Option<SocketAddr>)> {
        match self {
            Self::Tcp(listener) => {
                let (stream, address) = listener.accept().await?;
                stream.set_nodelay(true)?;
                // HTTP/1.1 and tunnels have no pings to show a client that has vanished.
                let keepalive = TcpKeepalive::new().with_time(KEEPALIVE_AFTER);
                socket2::SockRef::from(&stream).set_tcp_keepalive(&keepalive).ok();
                // Without this, each frozen client holds megabytes of kernel memory.
                #[cfg(target_os = "linux")]
                socket2::SockRef::from(&stream).set_tcp_notsent_lowat(128 * 1024).ok();
                Ok((Either::Left(stream), Some(address)))
            }
            Self::Unix(listener, _) => Ok((Either::Right(listener.accept().await?.0), None)),
            Self::InProcess(_, incoming) => {
                let stream = incoming.lock().await.recv().await;
                Ok((Either::Right(stream.ok_or(io::ErrorKind::BrokenPipe)?), None))
            }
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Self::Unix(_, path) = self {
            fs::remove_file(path).ok();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_loopback_and_unix_sockets_are_local() {
        for (text, local) in [
            ("127.0.0.1:1", true),
            ("localhost:1", true),
            ("[::1]:1", true),
            ("[::ffff:127.0.0.1]:1", true),
            ("unix:///run/gateway.sock", true),
            (":1", false),
            ("0.0.0.0:1", false),
            ("[::]:1", false),
        ] {
            let address: Address = text.parse().unwrap();
            assert_eq!(address.resolve().await.unwrap().is_local(), local, "{text}");
        }
    }
}
