//! What a subscriber asks for, in the terms of either server.

use anyhow::Result;
use http::Method;
use watchgate_proto::v1 as pb;

use super::{
    Endpoint, Server, pods,
    wire::{self, Messages},
};

#[derive(Clone, Copy)]
pub enum Selection {
    /// All Pods, of which there are this many.
    All(usize),
    /// The Pod with this number, by the gateway's own `name`.
    Key(usize),
    /// The same by a label selector, and by field selectors on its name and its node.
    Label(usize),
    Name(usize),
    Node(usize),
}

impl Selection {
    /// The one Pod that it selects, if it is not all of them.
    pub fn pod(self) -> Option<usize> {
        match self {
            Self::All(_) => None,
            Self::Key(pod) | Self::Label(pod) | Self::Name(pod) | Self::Node(pod) => Some(pod),
        }
    }

    pub fn matches(self) -> usize {
        if let Self::All(count) = self { count } else { 1 }
    }

    /// The label selector and the field selector.
    fn selectors(self) -> (String, String) {
        let term = |key: &str, pod: usize| format!("{key}={}", pods::name(pod));
        match self {
            Self::All(_) => Default::default(),
            Self::Label(pod) => (term("instance", pod), String::new()),
            Self::Key(pod) | Self::Name(pod) => (String::new(), term("metadata.name", pod)),
            Self::Node(pod) => (String::new(), term("spec.nodeName", pod)),
        }
    }
}

#[derive(Clone)]
pub struct Subscription {
    pub selection: Selection,
    /// Only the gateway has these.
    pub fields: &'static [&'static str],
    pub token: Option<String>,
}

impl From<Selection> for Subscription {
    fn from(selection: Selection) -> Self {
        Self { selection, fields: &[], token: None }
    }
}

impl Subscription {
    /// Starts the watch, on a connection of its own.
    pub async fn open(&self, endpoint: &Endpoint) -> Result<Messages> {
        let own = self.token.as_ref().map(|token| endpoint.with_token(token));
        let connection = own.as_ref().unwrap_or(endpoint).connect().await?;
        let body = match endpoint.server {
            Server::Apiserver => {
                connection.open(connection.protobuf(Method::GET, &self.url()), Vec::new()).await?
            }
            Server::Gateway => connection.call("Watch", self.request()).await?,
        };
        Ok(Messages::new(endpoint.server, body, connection))
    }

    fn url(&self) -> String {
        let (labels, fields) = self.selection.selectors();
        let query = form_urlencoded::Serializer::new(String::new())
            .extend_pairs([("labelSelector", labels), ("fieldSelector", fields)])
            .finish();
        format!("{}?watch=true&resourceVersion=0&{query}", pods::PATH)
    }

    fn request(&self) -> Vec<u8> {
        let mut query = pods::query();
        match self.selection {
            Selection::Key(pod) => query.name = pods::name(pod),
            other => (query.label_selector, query.field_selector) = other.selectors(),
        }
        query.fields = self.fields.iter().map(|&path| path.into()).collect();
        let mut framed = Vec::new();
        wire::frame(&pb::WatchRequest { query: Some(query), ..Default::default() }, &mut framed);
        framed
    }
}
