//! The entry point.

use std::{collections::HashSet, io, path::PathBuf, sync::Arc};

use parking_lot::Mutex;
use tokio::net::UnixStream;

use crate::{
    Error, Reason,
    health::Probes,
    transport::{Connect, Target, Tls, Token, Transport, kubeconfig},
};

const SERVICE_ACCOUNT_TOKEN: &str = "/var/run/secrets/kubernetes.io/serviceaccount/token";

/// A handle on a gateway. It is cheap to clone, and all its streams share one connection.
#[derive(Clone, Debug)]
pub struct Client {
    pub(crate) transport: Arc<Transport>,
    /// The names of the running registrars.
    pub(crate) registrars: Arc<Mutex<HashSet<String>>>,
    pub(crate) probes: Arc<Probes>,
    pub(crate) retries_refusals: bool,
}

impl Client {
    /// A client without credentials. See [`Client::builder`] for the form of `addresses`.
    pub fn new(addresses: &str) -> Result<Self, Error> {
        Self::builder(addresses).build()
    }

    /// A client of a gateway in this process, whose `Connector` in `watchgate-server` can `connect`.
    pub fn in_process(
        connect: impl Fn() -> io::Result<UnixStream> + Send + Sync + 'static,
    ) -> Self {
        let target = Target::InProcess(Connect(Arc::new(connect)));
        Self::over(Transport::new(vec![target], Tls::default(), None))
    }

    fn over(transport: Transport) -> Self {
        Self {
            transport: transport.into(),
            registrars: Arc::default(),
            probes: Arc::default(),
            retries_refusals: false,
        }
    }

    /// Starts to configure a client. It connects on first use.
    ///
    /// An address is `HOST`, `HOST:PORT`, `https://HOST:PORT`, `http://HOST:PORT` or `unix:PATH`;
    /// the default port is 7443. One without a scheme uses TLS if any TLS setting is given.
    ///
    /// Give several replicas separated by commas, or a DNS name with several addresses: the client
    /// moves on to the next whenever one fails.
    ///
    /// ```no_run
    /// let client = watchgate_client::Client::builder("watchgate.watchgate.svc")
    ///     .ca_file("/etc/watchgate/ca.crt")
    ///     .service_account()
    ///     .build()?;
    /// # Ok::<(), watchgate_client::Error>(())
    /// ```
    pub fn builder(addresses: &str) -> Builder {
        Builder {
            addresses: addresses.into(),
            tls: Tls::default(),
            token: Ok(None),
            allow_plaintext_token: false,
        }
    }
}

/// Settings for a [`Client`]. Of the ways to give a token, the last counts.
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    addresses: String,
    tls: Tls,
    token: Result<Option<Token>, Error>,
    allow_plaintext_token: bool,
}

impl Builder {
    /// Trusts the CAs in a PEM file, and not the system's. It is read for each connection.
    pub fn ca_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.tls.ca = Some(path.into());
        self
    }

    /// Presents a client certificate. The PEM files are read for each connection.
    pub fn identity_files(
        mut self,
        certificate: impl Into<PathBuf>,
        key: impl Into<PathBuf>,
    ) -> Self {
        self.tls.identity = Some((certificate.into(), key.into()));
        self
    }

    /// Expects this name in the gateway's certificate, rather than the address's host.
    pub fn tls_server_name(mut self, name: impl Into<String>) -> Self {
        self.tls.server_name = Some(name.into());
        self
    }

    /// Sends a Kubernetes token.
    pub fn token(self, token: &str) -> Self {
        Self { token: Token::fixed(token).map(Some), ..self }
    }

    /// Sends the token in a file, which is read for each call.
    pub fn token_file(self, path: impl Into<PathBuf>) -> Self {
        Self { token: Token::file(path.into()).map(Some), ..self }
    }

    /// Sends the token of the pod's service account.
    pub fn service_account(self) -> Self {
        self.token_file(SERVICE_ACCOUNT_TOKEN)
    }

    /// Uses the token, credential plugin or client certificate of a kubeconfig. The gateway can
    /// pass such a token on to the apiserver, so give it only to one that you trust.
    pub fn kube_credentials(mut self, config: &kube::Config) -> Self {
        let config = kubeconfig::credentials(config);
        self.token = self.tls.take_identity(&config).and_then(|()| Token::of_kubeconfig(&config));
        self
    }

    /// Lets a token go to another machine without TLS, as through a mesh that encrypts.
    pub fn allow_plaintext_token(self) -> Self {
        Self { allow_plaintext_token: true, ..self }
    }

    /// Fails with [`Reason::InvalidConfig`] if a setting is wrong or a file unreadable.
    pub fn build(self) -> Result<Client, Error> {
        let (targets, token) =
            (Target::parse_list(&self.addresses, self.tls.is_set())?, self.token?);
        let exposed = targets.iter().find(|target| !target.is_private());
        if let Some(target) = exposed.filter(|_| token.is_some() && !self.allow_plaintext_token) {
            let message = format!(
                "refusing to send a token to {target} in plaintext; use https://, or allow a plaintext token"
            );
            return Err(Error::new(Reason::InvalidConfig, message));
        }
        if targets.iter().any(Target::uses_tls) {
            self.tls.load().map_err(|problem| Error::new(Reason::InvalidConfig, problem))?;
        }
        Ok(Client::over(Transport::new(targets, self.tls, token)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_leaves_the_machine_only_encrypted_or_by_consent() {
        for address in ["127.0.0.1:1", "localhost", "http://[::1]:1", "unix:/a.sock"] {
            assert!(Client::builder(address).token("t").build().is_ok(), "{address}");
        }
        for address in ["gateway.invalid", "http://gateway.invalid", "localhost,192.0.2.1"] {
            let builder = Client::builder(address).token("hunter2");
            assert!(!format!("{builder:?}").contains("hunter2"));
            assert!(builder.clone().build().unwrap_err().to_string().contains("plaintext"));
            assert!(builder.allow_plaintext_token().build().is_ok());
        }
    }
}
