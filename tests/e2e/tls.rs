//! TLS, client certificates, and the credentials of the SDK and the command line.

use base64::{Engine, engine::general_purpose::STANDARD};
use rustls::{
    ClientConfig, HandshakeKind, NamedGroup, RootCertStore,
    pki_types::{CertificateDer, pem::PemObject},
};
use tokio::{io::AsyncWriteExt, net::TcpStream};
use tokio_rustls::TlsConnector;
use watchgate_client::Builder;

use crate::{authorization::*, support::*};

pub struct Secured {
    pub gateway: Gateway,
    pub files: Scratch,
}

impl Secured {
    /// It trusts the shared cluster's client certificates, and has its own from the same authority.
    pub async fn start(flags: &[&str]) -> Self {
        let files = Scratch::default();
        let ca = files.write("ca.crt", Cluster::shared().authority.certificate());
        let [certificate, key] =
            write_identity(&files, "tls", &Cluster::shared().authority.server());
        let tls = ["--tls-cert", &certificate, "--tls-key", &key, "--client-ca", &ca];
        Self { gateway: Gateway::start(&[&tls, flags].concat()).await, files }
    }

    pub fn client(&self) -> Builder {
        Client::builder(&self.gateway.address).ca_file(self.files.path("ca.crt"))
    }

    fn certified(&self, identity: &Identity) -> Builder {
        let [certificate, key] = write_identity(&self.files, &unique("client"), identity);
        self.client().identity_files(certificate, key)
    }
}

fn write_identity(files: &Scratch, name: &str, identity: &Identity) -> [String; 2] {
    [
        files.write(&format!("{name}.crt"), &identity.certificate),
        files.write(&format!("{name}.key"), &identity.key),
    ]
}

async fn outcome(client: Builder, query: Query) -> Result<(), Reason> {
    client.build().unwrap().list::<RawObject>(query).await.map(drop).map_err(|error| error.reason())
}

#[tokio::test]
async fn a_client_certificate_names_a_user_and_groups() {
    let (secured, kind) = (Secured::start(&[AUTH]).await, Kind::installed(&api()).await);
    let (authority, user, group) = (&Cluster::shared().authority, unique("user"), unique("group"));
    for (subject, name) in [("User", &user), ("Group", &group)] {
        api()
            .grant_to(
                json!({ "kind": subject, "name": name }),
                "",
                rule(&kind.group, kind.plural, &["list"]),
            )
            .await;
    }
    for (identity, expected) in [
        (authority.client(&user, "none"), Ok(())),
        (authority.client("someone", &group), Ok(())),
        (authority.client("someone", "none"), Err(Reason::Forbidden)),
        (authority.client("", "system:masters"), Err(Reason::Unauthenticated)),
        (Authority::default().client("admin", "system:masters"), Err(Reason::Disconnected)),
    ] {
        assert_eq!(outcome(secured.certified(&identity), kind.query()).await, expected);
    }
    assert_eq!(outcome(secured.client(), kind.query()).await, Err(Reason::Unauthenticated));
    let admin = || secured.client().token(&Cluster::shared().admin_token);
    assert_eq!(outcome(admin(), kind.query()).await, Ok(()));
    assert_eq!(
        outcome(admin().tls_server_name("other.invalid"), kind.query()).await,
        Err(Reason::Disconnected)
    );
}

#[tokio::test]
async fn without_auth_a_client_ca_makes_certificates_required() {
    let (secured, namespaces) = (Secured::start(&[]).await, Query::resource("ns"));
    assert_eq!(outcome(secured.client(), namespaces.clone()).await, Err(Reason::Disconnected));
    assert_eq!(
        outcome(secured.certified(&Cluster::shared().authority.client("a", "b")), namespaces).await,
        Ok(())
    );
}

#[tokio::test]
async fn certificates_reload_under_open_streams_and_a_dropped_authority_ends_its_own() {
    let (secured, kind) =
        (Secured::start(&[AUTH, "--auth-recheck=2s"]).await, Kind::installed(&api()).await);
    let (admin, successor) = (&Cluster::shared().admin_token, Authority::default());
    let mut by_token =
        secured.client().token(admin).build().unwrap().watch::<RawObject>(kind.query());
    let mut by_certificate = secured
        .certified(&Cluster::shared().authority.client("a", "system:masters"))
        .build()
        .unwrap()
        .watch(kind.query());
    tokio::join!(until(&mut by_token, "synced"), until(&mut by_certificate, "synced"));

    secured.files.write("tls.key", "half written");
    eventually(async || !secured.gateway.logged("keeping the old").is_empty()).await;
    assert_eq!(outcome(secured.client().token(admin), kind.query()).await, Ok(()));
    write_identity(&secured.files, "tls", &successor.server());
    secured.files.write("ca.crt", successor.certificate());
    eventually(async || outcome(secured.client().token(admin), kind.query()).await.is_ok()).await;
    until(&mut by_certificate, "stale UNAUTHENTICATED").await;
    kind.create("a").await;
    assert!(!until(&mut by_token, "added a").await.contains(&"stale DISCONNECTED".into()));
}

#[tokio::test]
async fn the_key_exchange_is_the_client_s_first_choice_and_takes_no_retry() {
    let Secured { gateway, files } = &Secured::start(&[AUTH]).await;
    for group in [NamedGroup::X25519, NamedGroup::secp256r1, NamedGroup::secp384r1] {
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_file(files.path("ca.crt")).unwrap()).unwrap();
        #[allow(deprecated, reason = "as in the gateway")]
        let mut provider = rustls::crypto::ring::default_provider();
        provider.kx_groups.sort_by_key(|it| it.name() != group);
        let config = ClientConfig::builder_with_provider(provider.into());
        let config =
            config.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots);
        let connector = TlsConnector::from(std::sync::Arc::new(config.with_no_client_auth()));
        let tcp = TcpStream::connect(&gateway.address).await.unwrap();
        let tls = connector.connect("localhost".try_into().unwrap(), tcp).await.unwrap();
        assert_eq!(tls.get_ref().1.negotiated_key_exchange_group().unwrap().name(), group);
        assert_eq!(tls.get_ref().1.handshake_kind(), Some(HandshakeKind::Full));
    }
}

#[tokio::test]
async fn stalled_and_broken_handshakes_delay_nobody() {
    let secured = Secured::start(&[AUTH]).await;
    let mut stalled = Vec::new();
    for greeting in [&b""[..], b"\x16\x03\x01\x02\x00", b"GET / HTTP/1.1\r\n\r\n"].repeat(20) {
        stalled.push(TcpStream::connect(&secured.gateway.address).await.unwrap());
        stalled.last_mut().unwrap().write_all(greeting).await.unwrap();
    }
    assert_eq!(
        outcome(secured.client().token(&Cluster::shared().admin_token), Query::resource("ns"))
            .await,
        Ok(())
    );
    assert_eq!(stalled[0].try_read(&mut [0]).unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
}

#[tokio::test]
async fn the_command_line_takes_each_kind_of_credentials() {
    let (secured, cluster) = (Secured::start(&[AUTH]).await, Cluster::shared());
    let (token, identity) = (&cluster.admin_token, cluster.authority.client("a", "system:masters"));
    let [certificate, key] = write_identity(&secured.files, "client", &identity);
    let credential = json!({ "apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": { "token": token } });
    let plugin = json!({ "apiVersion": credential["apiVersion"], "command": "echo", "args": [credential.to_string()], "interactiveMode": "Never" });
    let embedded = json!({ "client-certificate-data": STANDARD.encode(identity.certificate), "client-key-data": STANDARD.encode(identity.key) });
    let kubeconfig =
        |user| format!("--kubeconfig {}", cluster.kubeconfig_with(&cluster.url(), user, ""));
    let get = async |flags: &str| {
        run(cli(
            &secured.gateway,
            &format!("get ns/default -o name --ca {} {flags}", secured.files.path("ca.crt")),
        ))
        .await
    };
    for flags in [
        format!("--token {token}"),
        format!("--token-file {}", secured.files.write("token", format!("{token}\r\n"))),
        format!("--client-certificate {certificate} --client-key {key}"),
        format!("--kube-credentials {}", kubeconfig(json!({ "token": token }))),
        format!("--kube-credentials {}", kubeconfig(json!({ "exec": plugin }))),
        format!("--kube-credentials {}", kubeconfig(embedded)),
    ] {
        let output = get(&flags).await;
        assert_eq!(output.out, "namespace/default\n", "{output:?}");
    }
    assert!(
        get(&kubeconfig(json!({ "token": token }))).await.err.contains("send a Kubernetes token")
    );
}

#[tokio::test]
async fn unusable_tls_files_stop_the_start_with_one_line() {
    let (files, authority) = (Scratch::default(), Authority::default());
    let ([certificate, key], [_, other_key]) = (
        write_identity(&files, "a", &authority.server()),
        write_identity(&files, "b", &authority.server()),
    );
    for (certificate, key, cause) in [
        (&files.path("absent"), &key, "No such file"),
        (&key, &key, "holds no certificate"),
        (&certificate, &certificate, "holds no unencrypted private key"),
        (&certificate, &other_key, "cannot use"),
    ] {
        let mut serve = watchgate();
        serve.args([
            "serve",
            "--listen=127.0.0.1:0",
            "--kubeconfig",
            &Cluster::shared().kubeconfig(),
            "--tls-cert",
            certificate,
            "--tls-key",
            key,
        ]);
        let output = run(serve).await;
        assert!(
            output.code == Some(1) && output.err.lines().count() == 1 && output.err.contains(cause),
            "{output:?}"
        );
    }
}
