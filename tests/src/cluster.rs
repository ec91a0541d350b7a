//! A real etcd and kube-apiserver on loopback.

use std::{fs, path::PathBuf, sync::OnceLock, thread};

use base64::{Engine, engine::general_purpose::STANDARD};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::{Api, Authority, Process, Scratch, command, eventually, free_port, tool, unique};

pub struct Cluster {
    apiserver: Option<Process>,
    etcd: Option<Process>,
    etcd_program: PathBuf,
    pub authority: Authority,
    pub scratch: Scratch,
    pub port: u16,
    apiserver_flags: Vec<String>,
    etcd_port: u16,
    /// A member of `system:masters`.
    pub admin_token: String,
}

impl Cluster {
    /// The one cluster for all tests that do not break it.
    pub fn shared() -> &'static Self {
        static SHARED: OnceLock<Cluster> = OnceLock::new();
        let start = || tokio::runtime::Runtime::new().unwrap().block_on(Self::start());
        SHARED.get_or_init(|| thread::spawn(start).join().unwrap())
    }

    pub async fn start() -> Self {
        Self::start_with_flags(&[]).await
    }

    /// With more flags for the apiserver.
    pub async fn start_with_flags(flags: &[&str]) -> Self {
        Self::start_on(tool("etcd-3.6"), flags).await
    }

    /// On etcd 3.4.16, where the apiserver has neither watch-lists nor consistent reads from its
    /// watch cache. This etcd comes prebuilt, so it needs no Go.
    pub async fn start_on_old_etcd() -> Self {
        Self::start_on(tool("etcd"), &[]).await
    }

    async fn start_on(etcd_program: PathBuf, flags: &[&str]) -> Self {
        let (authority, scratch) = (Authority::default(), Scratch::default());
        let serving = authority.server();
        let admin_token = format!("{:032x}", fastrand::u128(..));
        scratch.write("ca.crt", authority.certificate());
        scratch.write("tls.crt", serving.certificate);
        scratch.write("tls.key", serving.key);
        let signer = authority.server();
        scratch.write("accounts.crt", signer.certificate);
        scratch.write("accounts.key", signer.key);
        let users = format!(
            "{admin_token},admin,1,system:masters\n{admin_token}-alice,alice,2,\"dev,qa\"\n"
        );
        scratch.write("tokens.csv", users);
        let (port, etcd_port) = (free_port(), free_port());
        let mut cluster = Self {
            apiserver: None,
            etcd: None,
            etcd_program,
            authority,
            scratch,
            port,
            apiserver_flags: flags.iter().map(|flag| (*flag).into()).collect(),
            etcd_port,
            admin_token,
        };
        cluster.start_etcd();
        cluster.start_apiserver().await;
        cluster
    }

    fn start_etcd(&mut self) {
        let [clients, peers] =
            [self.etcd_port, free_port()].map(|port| format!("http://127.0.0.1:{port}"));
        let mut etcd = command(&self.etcd_program);
        etcd.args(["--data-dir", &self.scratch.path("etcd"), "--unsafe-no-fsync"])
            .args(["--listen-client-urls", &clients, "--advertise-client-urls", &clients])
            .args([
                "--listen-peer-urls",
                &peers,
                "--heartbeat-interval=20",
                "--election-timeout=100",
                // The benchmark's Secrets exceed the default of 2 GiB.
                "--quota-backend-bytes=8589934592",
            ]);
        self.etcd = Some(Process::spawn(&mut etcd, self.scratch.path("etcd.log")));
    }

    pub async fn start_apiserver(&mut self) {
        self.apiserver = Some(self.spawn_apiserver(self.port).await);
    }

    /// Another apiserver on the same etcd, and its administrator's client.
    pub async fn start_second_apiserver(&mut self) -> (Process, Api) {
        let port = free_port();
        (self.spawn_apiserver(port).await, self.admin_api_at(port))
    }

    async fn spawn_apiserver(&mut self, port: u16) -> Process {
        let file = |name| self.scratch.path(name);
        let mut command = command(tool("kube-apiserver"));
        command
            .arg(format!("--etcd-servers=http://127.0.0.1:{}", self.etcd_port))
            .arg(format!("--secure-port={port}"))
            .args(["--bind-address=127.0.0.1", "--advertise-address=127.0.0.1"])
            .args(["--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.0.0.0/16"])
            .args(["--cert-dir", &file("certs"), "--client-ca-file", &file("ca.crt")])
            .args(["--tls-cert-file", &file("tls.crt"), "--tls-private-key-file", &file("tls.key")])
            .args(["--service-account-key-file", &file("accounts.crt")])
            .args(["--service-account-signing-key-file", &file("accounts.key")])
            .args([
                "--service-account-issuer=https://localhost",
                "--token-auth-file",
                &file("tokens.csv"),
            ])
            .args(["--authorization-mode=RBAC", "--disable-admission-plugins=ServiceAccount"])
            .args(&self.apiserver_flags);
        let mut apiserver = Process::spawn(&mut command, file(&format!("apiserver-{port}.log")));
        let api = self.admin_api_at(port);
        eventually(async || {
            self.etcd.as_mut().unwrap().assert_running();
            apiserver.assert_running();
            api.request("GET", "/readyz", None).await.0 == 200
                && api.request("GET", "/api/v1/namespaces/default", None).await.0 == 200
        })
        .await;
        apiserver
    }

    /// Open watches hold this up for a minute, unless `--shutdown-watch-termination-grace-period` is set.
    pub async fn stop_apiserver(&mut self) {
        let mut apiserver = self.apiserver.take().unwrap();
        apiserver.signal(Signal::TERM);
        eventually(async || apiserver.exit_status().is_some()).await;
    }

    pub fn kill_apiserver(&mut self) {
        self.apiserver = None;
    }

    pub fn apiserver(&self) -> &Process {
        self.apiserver.as_ref().unwrap()
    }

    /// Saves etcd's data, and returns where.
    pub fn back_up(&self) -> String {
        let backup = self.scratch.path(&unique("backup"));
        let endpoints = format!("--endpoints=127.0.0.1:{}", self.etcd_port);
        run("etcdctl", &[&endpoints, "snapshot", "save", &backup]);
        backup
    }

    /// Restores as Kubernetes documents it: with the apiserver stopped.
    pub async fn restore(&mut self, backup: &str) {
        (self.apiserver, self.etcd) = (None, None);
        let data = self.scratch.path("etcd");
        fs::remove_dir_all(&data).unwrap();
        run("etcdutl", &["snapshot", "restore", backup, "--data-dir", &data]);
        self.start_etcd();
        self.start_apiserver().await;
    }

    pub fn url(&self) -> String {
        format!("https://127.0.0.1:{}", self.port)
    }

    pub fn api(&self) -> Api {
        self.admin_api_at(self.port)
    }

    /// `user` is the `user` of a kubeconfig.
    pub fn api_as(&self, user: Value) -> Api {
        self.api_at(self.port, user)
    }

    fn admin_api_at(&self, port: u16) -> Api {
        self.api_at(port, json!({ "token": self.admin_token }))
    }

    /// For any server on loopback that has a certificate of the cluster's CA.
    pub fn api_at(&self, port: u16, user: Value) -> Api {
        let mut config = kube::Config::new(format!("https://127.0.0.1:{port}").parse().unwrap());
        config.root_cert_file = Some(self.scratch.path("ca.crt").into());
        config.auth_info = serde_json::from_value(user).unwrap();
        config.default_retry = false;
        Api(config.try_into().unwrap())
    }

    /// Writes a kubeconfig for the administrator, and returns its path.
    pub fn kubeconfig(&self) -> String {
        self.kubeconfig_via(&self.url())
    }

    pub fn kubeconfig_via(&self, url: &str) -> String {
        self.kubeconfig_with(url, json!({ "token": self.admin_token }), "")
    }

    pub fn kubeconfig_with(&self, url: &str, user: Value, namespace: &str) -> String {
        let authority = STANDARD.encode(self.authority.certificate());
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "test",
            "clusters": [{ "name": "test", "cluster": { "server": url, "certificate-authority-data": authority } }],
            "users": [{ "name": "test", "user": user }],
            "contexts": [{ "name": "test", "context": { "cluster": "test", "user": "test", "namespace": namespace } }],
        });
        self.scratch.write(&unique("kubeconfig"), serde_saphyr::to_string(&config).unwrap())
    }
}

fn run(name: &str, arguments: &[&str]) {
    let output = command(tool(name)).args(arguments).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
