//! The flags for who may call, and over what.

use std::path::PathBuf;

use clap::{Args, ValueEnum, builder::BoolishValueParser};
use watchgate_server::{Auth, Config, Tls};

use crate::units::Period;

#[derive(Clone, Copy, ValueEnum)]
enum Mode {
    None,
    Kubernetes,
}

#[derive(Args)]
#[command(next_help_heading = "Security")]
pub struct Security {
    /// Who may call: anyone, or those whom the apiserver would allow [default: none on loopback or a
    /// Unix socket without --kube-listen, else kubernetes]
    #[arg(long, env = "WATCHGATE_AUTH", ignore_case = true)]
    auth: Option<Mode>,
    /// Token audiences to accept besides the apiserver's own
    #[arg(long, env = "WATCHGATE_AUDIENCE", value_delimiter = ',')]
    audience: Vec<String>,
    /// How soon a revoked permission or an expired token ends a stream
    #[arg(long, env = "WATCHGATE_AUTH_RECHECK", default_value_t = Period(Config::default().auth_recheck), value_parser = Period::whole_seconds, value_name = "DURATION")]
    auth_recheck: Period,
    /// API groups whose lists depend on who asks; --auth kubernetes refuses queries for them
    #[arg(long, env = "WATCHGATE_PER_CALLER_GROUPS", value_delimiter = ',', default_values_t = Config::default().per_caller_groups, value_name = "GROUPS")]
    per_caller_groups: Vec<String>,
    /// The server's certificate chain in PEM; it is reloaded when it changes
    #[arg(long, env = "WATCHGATE_TLS_CERT", requires = "tls_key", value_name = "PATH")]
    tls_cert: Option<PathBuf>,
    /// The server's private key in PEM
    #[arg(long, env = "WATCHGATE_TLS_KEY", requires = "tls_cert", value_name = "PATH")]
    tls_key: Option<PathBuf>,
    /// The CAs of client certificates; with --auth none, each caller must have one
    #[arg(long, env = "WATCHGATE_CLIENT_CA", requires = "tls_cert", value_name = "PATH")]
    client_ca: Option<PathBuf>,
    /// Listen beyond loopback without TLS, as behind a mesh that encrypts
    #[arg(long, env = "WATCHGATE_ALLOW_PLAINTEXT", value_parser = BoolishValueParser::new())]
    allow_plaintext: bool,
}

impl Security {
    pub fn configure(&self, config: &mut Config) {
        config.auth = self.auth.map(|mode| match mode {
            Mode::None => Auth::None,
            Mode::Kubernetes => Auth::Kubernetes,
        });
        config.audiences = super::trimmed(&self.audience);
        config.auth_recheck = self.auth_recheck.0;
        config.per_caller_groups = super::trimmed(&self.per_caller_groups);
        config.tls = self.tls_cert.as_ref().zip(self.tls_key.as_ref()).map(|(certificate, key)| {
            let mut tls = Tls::new(certificate, key);
            tls.client_ca.clone_from(&self.client_ca);
            tls
        });
        config.allow_plaintext = self.allow_plaintext;
    }
}
