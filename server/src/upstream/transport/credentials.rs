//! Chooses among a kubeconfig's credentials as client-go does, and fetches them.

use jiff::{SignedDuration, Timestamp};
use kube::config::{AuthInfo, ExecConfig};
use secrecy::{ExposeSecret, SecretString};
use tower::BoxError;

use super::{exec, oidc};
use crate::kubeconfig::uses_tls;

const TOKEN_FILE_INTERVAL: SignedDuration = SignedDuration::from_secs(60);

/// Where credentials come from.
pub(super) enum Source {
    /// The kubeconfig itself, and the certificate files that it names.
    Kubeconfig,
    TokenFile(String),
    Exec(Box<ExecConfig>),
    Oidc(oidc::Provider),
}

impl Source {
    /// Takes the source out of `config`, and leaves there only what is to be sent. The order is a
    /// token file, a token or a password, a provider, and then a plugin if there is no certificate.
    pub fn take(config: &mut kube::Config) -> Self {
        let user = &mut config.auth_info;
        if !uses_tls(&config.cluster_url) {
            *user = without_credentials(std::mem::take(user));
        }
        remove_empty(user);
        let (plugin, provider) = (user.exec.take(), user.auth_provider.take());
        if let Some(path) = user.token_file.take() {
            return Self::TokenFile(path);
        }
        if user.username.is_some() {
            user.password.get_or_insert_default();
        }
        let has_certificate =
            user.client_certificate.is_some() || user.client_certificate_data.is_some();
        match (provider, plugin) {
            _ if user.token.is_some() || user.username.is_some() => Self::Kubeconfig,
            (Some(provider), _) if provider.name == "oidc" => {
                Self::Oidc(oidc::Provider { settings: provider.config })
            }
            (None, Some(plugin)) if !has_certificate => Self::Exec(plugin.into()),
            (provider, _) => {
                user.auth_provider = provider;
                Self::Kubeconfig
            }
        }
    }

    /// Writes the credentials into `user`, and returns when they expire.
    pub async fn load(&self, user: &mut AuthInfo) -> Result<Option<Timestamp>, BoxError> {
        let has_groups = user.impersonate_groups.as_ref().is_some_and(|groups| !groups.is_empty());
        let has_uid = user.impersonate_uid.as_ref().is_some_and(|uid| !uid.is_empty());
        if user.impersonate.is_none() && (has_groups || has_uid) {
            return Err("the user has `as-groups` or `as-uid`, but no `as`".into());
        }
        let expiry = match self {
            Self::Kubeconfig => None,
            Self::TokenFile(path) => {
                match read_token(path.clone()).await {
                    Ok(token) => user.token = Some(token),
                    // Some programs remove the file once it is read, so the last token stays.
                    Err(_) if user.token.is_some() => {}
                    Err(error) => return Err(format!("cannot read {path}: {error}").into()),
                }
                Some(Timestamp::now() + TOKEN_FILE_INTERVAL)
            }
            Self::Exec(plugin) => exec::run(plugin, user).await?,
            Self::Oidc(provider) => {
                user.token = provider.id_token().map(Into::into);
                provider.expiry()
            }
        };
        if let Some(token) = &mut user.token {
            *token = token.expose_secret().trim_start_matches('\u{feff}').trim().into();
            // kube panics on a token that cannot be a header.
            if token.expose_secret().contains(char::is_control) {
                return Err("the token holds a line break or another control character".into());
            }
        }
        Ok(expiry)
    }
}

async fn read_token(path: String) -> Result<SecretString, BoxError> {
    let token = tokio::task::spawn_blocking(|| std::fs::read_to_string(path)).await??;
    if token.trim().is_empty() { Err("it is empty".into()) } else { Ok(token.into()) }
}

/// Over plain HTTP, kubectl sends nothing but whom to impersonate.
fn without_credentials(user: AuthInfo) -> AuthInfo {
    AuthInfo {
        impersonate: user.impersonate,
        impersonate_uid: user.impersonate_uid,
        impersonate_groups: user.impersonate_groups,
        impersonate_user_extra: user.impersonate_user_extra,
        ..AuthInfo::default()
    }
}

/// For a config that kube's own loader made, which keeps empty strings.
fn remove_empty(user: &mut AuthInfo) {
    for secret in [&mut user.token, &mut user.password, &mut user.client_key_data] {
        secret.take_if(|secret| secret.expose_secret().is_empty());
    }
    for text in [&mut user.username, &mut user.client_certificate_data, &mut user.impersonate] {
        text.take_if(|text| text.is_empty());
    }
}
