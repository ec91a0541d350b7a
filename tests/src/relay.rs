//! A TCP relay on loopback that misbehaves on request.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU16, AtomicUsize, Ordering},
    },
    time::Duration,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::watch,
    task::JoinSet,
    time::sleep,
};
use tokio_util::task::AbortOnDropHandle;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    Pass,
    /// Bytes wait, and flow again later.
    Pause,
    /// Open connections stay open but never deliver again, and so do new ones.
    Blackhole,
    /// Open connections are closed, and so are new ones.
    Refuse,
}

#[derive(Clone, Copy)]
struct Setting {
    flow: Flow,
    /// Counts, so that a connection cannot miss a fault that is already over.
    blackholes: usize,
    disconnects: usize,
}

struct Shared {
    target: AtomicU16,
    accepted: AtomicUsize,
    open: AtomicUsize,
    bytes: AtomicUsize,
    setting: watch::Sender<Setting>,
    idle_limit: Duration,
}

pub struct Relay {
    pub port: u16,
    shared: Arc<Shared>,
    _task: AbortOnDropHandle<()>,
}

impl Relay {
    pub async fn to(port: u16) -> Self {
        Self::with_idle_limit(port, Duration::from_secs(86_400)).await
    }

    /// Like a load balancer, it closes a connection that carries nothing for this long.
    pub async fn with_idle_limit(port: u16, idle_limit: Duration) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let setting =
            watch::Sender::new(Setting { flow: Flow::Pass, blackholes: 0, disconnects: 0 });
        let shared = Arc::new(Shared {
            target: port.into(),
            accepted: 0.into(),
            open: 0.into(),
            bytes: 0.into(),
            setting,
            idle_limit,
        });
        let port = listener.local_addr().unwrap().port();
        Self {
            port,
            _task: AbortOnDropHandle::new(tokio::spawn(accept(listener, shared.clone()))),
            shared,
        }
    }

    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    pub fn https(&self) -> String {
        format!("https://{}", self.address())
    }

    pub fn set(&self, flow: Flow) {
        self.shared.setting.send_modify(|setting| {
            setting.flow = flow;
            setting.blackholes += usize::from(flow == Flow::Blackhole);
            setting.disconnects += usize::from(flow == Flow::Refuse);
        });
    }

    /// Closes the open connections only.
    pub fn disconnect(&self) {
        self.shared.setting.send_modify(|setting| setting.disconnects += 1);
    }

    /// Sends new connections elsewhere.
    pub fn retarget(&self, port: u16) {
        self.shared.target.store(port, Ordering::SeqCst);
    }

    pub fn accepted(&self) -> usize {
        self.shared.accepted.load(Ordering::SeqCst)
    }

    pub fn open_connections(&self) -> usize {
        self.shared.open.load(Ordering::SeqCst)
    }

    /// The bytes passed on so far, in both directions.
    pub fn bytes(&self) -> usize {
        self.shared.bytes.load(Ordering::SeqCst)
    }
}

async fn accept(listener: TcpListener, shared: Arc<Shared>) {
    let mut connections = JoinSet::new();
    while let Ok((client, _)) = listener.accept().await {
        shared.accepted.fetch_add(1, Ordering::SeqCst);
        shared.open.fetch_add(1, Ordering::SeqCst);
        let shared = shared.clone();
        connections.spawn(async move {
            carry(client, shared.clone()).await;
            shared.open.fetch_sub(1, Ordering::SeqCst);
        });
        while connections.try_join_next().is_some() {}
    }
}

async fn carry(mut client: TcpStream, shared: Arc<Shared>) {
    let began = *shared.setting.borrow();
    let until = async |holds: &(dyn Fn(&Setting) -> bool + Sync)| {
        shared.setting.subscribe().wait_for(holds).await.map(drop).unwrap();
    };
    let is_disconnected =
        |now: &Setting| now.flow == Flow::Refuse || now.disconnects > began.disconnects;
    let is_blackholed =
        |now: &Setting| now.flow == Flow::Blackhole || now.blackholes > began.blackholes;
    tokio::select! {
        biased;
        () = until(&is_disconnected) => return,
        () = until(&is_blackholed) => {}
        _ = copy(&mut client, &shared) => return,
    }
    let mut sink = tokio::io::sink();
    tokio::select! {
        () = until(&is_disconnected) => {}
        _ = tokio::io::copy(&mut client, &mut sink) => {}
    }
}

async fn copy(client: &mut TcpStream, shared: &Shared) -> std::io::Result<()> {
    let flowing =
        async || drop(shared.setting.subscribe().wait_for(|now| now.flow != Flow::Pause).await);
    flowing().await;
    let mut server =
        TcpStream::connect(("127.0.0.1", shared.target.load(Ordering::SeqCst))).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let (mut up, mut down) = (vec![0; 1 << 16], vec![0; 1 << 16]);
    loop {
        let (bytes, to) = tokio::select! {
            read = client.read(&mut up) => (&up[..read?], &mut server),
            read = server.read(&mut down) => (&down[..read?], &mut *client),
            () = sleep(shared.idle_limit) => return Ok(()),
        };
        flowing().await;
        if bytes.is_empty() {
            return Ok(());
        }
        shared.bytes.fetch_add(bytes.len(), Ordering::SeqCst);
        to.write_all(bytes).await?;
    }
}
