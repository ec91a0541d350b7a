//! Bearer tokens, fetched anew for each call.

use std::{
    fmt, io,
    path::{Path, PathBuf},
};

use futures::FutureExt;
use http::{HeaderValue, Request, header::AUTHORIZATION};
use kube::client::{Body, ConfigExt, middleware::AuthLayer};
use secrecy::ExposeSecret;
use tower::{BoxError, Layer, ServiceExt, service_fn};

use crate::{Error, Reason};

#[derive(Clone)]
pub(crate) enum Token {
    Fixed(HeaderValue),
    File(PathBuf),
    /// kube runs credential plugins, and knows when their tokens expire.
    Kubeconfig(std::sync::Arc<AuthLayer>),
}

impl Token {
    pub fn fixed(token: &str) -> Result<Self, Error> {
        header(token).map(Self::Fixed).map_err(invalid)
    }

    pub fn file(path: PathBuf) -> Result<Self, Error> {
        from_file(&path, std::fs::read_to_string(&path)).map(|_| Self::File(path)).map_err(invalid)
    }

    /// `None` if the kubeconfig has no token.
    pub fn of_kubeconfig(config: &kube::Config) -> Result<Option<Self>, Error> {
        let user = &config.auth_info;
        if user.impersonate.is_some() {
            return Err(invalid(
                "the kubeconfig impersonates a user, which a gateway does not support".into(),
            ));
        }
        match (&user.token_file, &user.token) {
            (Some(path), _) => return Self::file(path.into()).map(Some),
            (_, Some(token)) => return Self::fixed(token.expose_secret()).map(Some),
            _ => {}
        }
        let layer = config.auth_layer().map_err(|error| {
            invalid(format!("cannot use the kubeconfig's credentials: {error}"))
        })?;
        Ok(layer.map(|layer| Self::Kubeconfig(layer.into())))
    }

    /// An error may be transient, as when a file is being rewritten.
    pub async fn header(&self) -> Result<HeaderValue, Error> {
        let found = match self {
            Self::Fixed(header) => Ok(header.clone()),
            Self::File(path) => from_file(path, tokio::fs::read_to_string(path).await),
            Self::Kubeconfig(layer) => from_layer(layer).await,
        };
        found.map_err(|problem| Error::new(Reason::Disconnected, problem))
    }
}

/// kube exposes its token only as a tower layer, so this runs a dummy request through the layer
/// and reads the header that it added.
async fn from_layer(layer: &AuthLayer) -> Result<HeaderValue, String> {
    let capture = service_fn(|request: Request<Body>| {
        std::future::ready(Ok::<_, BoxError>(http::Response::new(
            request.headers().get(AUTHORIZATION).cloned(),
        )))
    });
    let captured = layer.layer(capture).oneshot(Request::new(Body::empty())).boxed().await;
    let header =
        captured.map_err(|error| format!("cannot refresh the kubeconfig's token: {error}"))?;
    header.into_body().ok_or_else(|| "the kubeconfig gave no token".into())
}

fn from_file(path: &Path, content: io::Result<String>) -> Result<HeaderValue, String> {
    let header = content.map_err(|error| error.to_string()).and_then(|token| header(&token));
    header.map_err(|problem| format!("cannot use the token file {}: {problem}", path.display()))
}

fn header(token: &str) -> Result<HeaderValue, String> {
    let token = token.trim_start_matches('\u{feff}').trim();
    let token = token.strip_prefix("Bearer ").unwrap_or(token);
    let is_one_word = !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic());
    let header = HeaderValue::try_from(format!("Bearer {token}")).ok().filter(|_| is_one_word);
    let mut header = header.ok_or(if token.is_empty() {
        "the token is empty"
    } else {
        "a token must be one word of ASCII"
    })?;
    header.set_sensitive(true);
    Ok(header)
}

fn invalid(problem: String) -> Error {
    Error::new(Reason::InvalidConfig, problem)
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_work_as_editors_and_shells_leave_them() {
        for token in ["t.1", "t.1\n", "\u{feff}t.1\r\n", " Bearer t.1 "] {
            assert_eq!(header(token).unwrap(), "Bearer t.1");
        }
        assert!(["", "\n", "a\nb", "é"].iter().all(|token| header(token).is_err()));
    }
}
