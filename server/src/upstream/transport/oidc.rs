//! Refreshes the ID token of a kubeconfig's `oidc` provider.
//!
//! kube's `oidc` feature ignores `idp-certificate-authority`, and cannot do without a client secret.

use std::collections::HashMap;

use base64::{Engine, engine::general_purpose::STANDARD};
use http::{Request, Uri, header};
use http_body_util::{BodyExt, Limited};
use jiff::Timestamp;
use kube::{client::Body, config::AuthInfo};
use serde_json::{Value, json};
use tower::BoxError;

use crate::{kubeconfig, upstream::jwt};

/// Not `Debug`, so that its tokens cannot reach a log.
pub(super) struct Provider {
    /// The provider's `config` in the kubeconfig. A refresh replaces the two tokens in it.
    pub settings: HashMap<String, String>,
}

impl Provider {
    pub fn id_token(&self) -> Option<&str> {
        self.setting("id-token").ok()
    }

    /// When the ID token expires, if it says so. Without a token, that is long ago.
    pub fn expiry(&self) -> Option<Timestamp> {
        self.id_token().map_or(Some(Timestamp::UNIX_EPOCH), jwt::expiry)
    }

    pub async fn refresh(&mut self) -> Result<(), BoxError> {
        let issuer = self.setting("idp-issuer-url")?.trim_end_matches('/');
        let mut form = vec![
            ("grant_type", "refresh_token"),
            ("refresh_token", self.setting("refresh-token")?),
        ];
        let discovery = Request::get(format!("{issuer}/.well-known/openid-configuration"));
        let metadata = self.send(discovery.body(Body::empty())?).await?;
        let endpoint = metadata["token_endpoint"].as_str();
        let endpoint = endpoint.ok_or("the OIDC issuer names no token_endpoint")?;
        let post = async |request: http::request::Builder, form: &[(&str, &str)]| {
            let form = form_urlencoded::Serializer::new(String::new()).extend_pairs(form).finish();
            let request = request.header(header::CONTENT_TYPE, "application/x-www-form-urlencoded");
            self.send(request.body(form.into_bytes().into())?).await
        };

        // Some issuers want the client's credentials in a header, and others in the form.
        let (id, secret) = (self.setting("client-id")?, self.setting("client-secret").ok());
        let escape =
            |text: &str| form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>();
        let basic = STANDARD.encode(escape(id) + ":" + &escape(secret.unwrap_or_default()));
        let with_header =
            Request::post(endpoint).header(header::AUTHORIZATION, format!("Basic {basic}"));
        let mut tokens = post(with_header, &form).await;
        if tokens.is_err() {
            form.push(("client_id", id));
            form.extend(secret.map(|secret| ("client_secret", secret)));
            tokens = post(Request::post(endpoint), &form).await;
        }
        let tokens = tokens?;
        if let Some(token) = tokens["refresh_token"].as_str() {
            self.settings.insert("refresh-token".into(), token.into());
        }
        let token = tokens["id_token"].as_str().ok_or("the OIDC issuer sent no id_token")?;
        self.settings.insert("id-token".into(), token.into());
        Ok(())
    }

    fn setting(&self, name: &str) -> Result<&str, String> {
        let value = self.settings.get(name).filter(|value| !value.is_empty());
        value.map(String::as_str).ok_or_else(|| format!("the oidc provider has no {name}"))
    }

    /// Treats the issuer as a cluster, so that its CA and the proxy variables apply.
    async fn send(&self, mut request: Request<Body>) -> Result<Value, BoxError> {
        let mut origin = std::mem::take(request.uri_mut()).into_parts();
        let path = origin.path_and_query.replace("/".parse()?);
        *request.uri_mut() = path.map(Uri::from).unwrap_or_default();
        let file = self.setting("idp-certificate-authority").ok();
        let data = self.setting("idp-certificate-authority-data").ok();
        let issuer = json!({
            "server": Uri::from_parts(origin)?.to_string(),
            "certificate-authority": file.filter(|_| data.is_none()),
            "certificate-authority-data": data,
        });
        let issuer = serde_json::from_value(issuer)?;
        let mut config = kubeconfig::client_config(&issuer, AuthInfo::default())?;
        config.default_retry = false;
        let (head, body) = kube::Client::try_from(config)?.send(request).await?.into_parts();
        if !head.status.is_success() {
            return Err(format!("the OIDC issuer answered {}", head.status).into());
        }
        let body = Limited::new(body, 1 << 20).collect().await?.to_bytes();
        Ok(serde_json::from_slice(&body)?)
    }
}
