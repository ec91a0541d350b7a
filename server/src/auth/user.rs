//! Users and their credentials.

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::api::{
    authentication::v1::UserInfo,
    authorization::v1::{ResourceAttributes, SubjectAccessReviewSpec},
};
use x509_parser::prelude::{AttributeTypeAndValue, FromDer, X509Certificate};

/// A certificate whose key the client has proved to hold.
pub(crate) trait Certificate: Send + Sync {
    /// In DER.
    fn leaf(&self) -> &[u8];

    /// As of now: a connection can outlast its certificate, or that certificate's authority.
    fn is_trusted(&self) -> bool;
}

/// A `UserInfo` that can be hashed.
#[derive(Clone, Debug, Default, Hash)]
pub(crate) struct User {
    pub name: String,
    uid: Option<String>,
    groups: Option<Vec<String>>,
    extra: Option<BTreeMap<String, Vec<String>>>,
}

impl From<UserInfo> for User {
    fn from(UserInfo { username, uid, groups, extra }: UserInfo) -> Self {
        Self { name: username.unwrap_or_default(), uid, groups, extra }
    }
}

impl User {
    pub(super) fn review_of(&self, attributes: ResourceAttributes) -> SubjectAccessReviewSpec {
        let Self { name, uid, groups, extra } = self.clone();
        let (user, resource_attributes) = (Some(name), Some(attributes));
        SubjectAccessReviewSpec { user, uid, groups, extra, resource_attributes, ..<_>::default() }
    }

    /// Reads a verified certificate as the apiserver does. `None` if it has no common name.
    pub fn of_certificate(der: &[u8]) -> Option<Self> {
        let (_, certificate) = X509Certificate::from_der(der).ok()?;
        let text =
            |attribute: &AttributeTypeAndValue<'_>| attribute.as_str().ok().map(String::from);
        let name = text(certificate.subject().iter_common_name().last()?)
            .filter(|name| !name.is_empty())?;
        let mut groups: Vec<_> =
            certificate.subject().iter_organization().map(text).collect::<Option<_>>()?;
        if name != "system:anonymous"
            && !groups.iter().any(|group| group == "system:unauthenticated")
        {
            groups.push("system:authenticated".into());
        }
        Some(Self { name, groups: Some(groups), ..Self::default() })
    }
}

/// Not `Debug`, so that a token cannot reach a log.
pub(crate) struct Credentials {
    pub(super) token: Option<Box<str>>,
    pub(super) certificate: Option<Arc<dyn Certificate>>,
    /// The key for caches, so that they hold no token.
    pub(super) fingerprint: blake3::Hash,
}

impl Credentials {
    pub fn new(authorization: Option<&[u8]>, certificate: Option<Arc<dyn Certificate>>) -> Self {
        let token = authorization.and_then(bearer_token);
        let mut hasher = blake3::Hasher::new();
        hasher.update(blake3::hash(token.unwrap_or_default().as_bytes()).as_bytes());
        hasher.update(certificate.as_deref().map(Certificate::leaf).unwrap_or_default());
        Self { token: token.map(Into::into), certificate, fingerprint: hasher.finalize() }
    }
}

fn bearer_token(header: &[u8]) -> Option<&str> {
    let (scheme, token) = str::from_utf8(header).ok()?.trim().split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(token.trim_start())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_bearer_header_holds_a_token() {
        for header in ["Bearer t", "bearer t", " BEARER   t "] {
            assert_eq!(bearer_token(header.as_bytes()), Some("t"));
        }
        for header in ["", "t", "Bearer", "Bearer ", "Basic dDp0"] {
            assert_eq!(bearer_token(header.as_bytes()), None);
        }
    }
}
