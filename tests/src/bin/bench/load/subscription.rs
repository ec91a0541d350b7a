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
    /// The same by a filter that compares its node with a constant, and by one that searches it.
    Equality(usize),
    Suffix(usize),
}

impl Selection {
    /// The one Pod that it selects, if it is not all of them.
    pub fn pod(self) -> Option<usize> {
        match self {
            Self::All(_) => None,
            Self::Key(pod) | Self::Label(pod) | Self::Name(pod) | Self::Node(pod) => Some(pod),
            Self::Equality(pod) | Self::Suffix(pod) => Some(pod),
        }
    }

    pub fn matches(self) -> usize {
        if let Self::All(count) = self { count } else { (self.pod() < Some(pods::ABSENT)).into() }
    }

    pub fn in_protobuf(self) -> Subscription {
        Subscription { encoding: pb::Encoding::Protobuf, ..self.into() }
    }

    /// The label selector and the field selector.
    fn selectors(self) -> (String, String) {
        let term = |key: &str, pod: usize| format!("{key}={}", pods::name(pod));
        match self {
            Self::All(_) | Self::Equality(_) | Self::Suffix(_) => Default::default(),
            Self::Label(pod) => (term("instance", pod), String::new()),
            Self::Key(pod) | Self::Name(pod) => (String::new(), term("metadata.name", pod)),
            Self::Node(pod) => (String::new(), term("spec.nodeName", pod)),
        }
    }
}

#[derive(Clone)]
pub struct Subscription {
    pub selection: Selection,
    pub token: Option<String>,
    /// The rest is only for the gateway. The apiserver always sends protobuf.
    pub encoding: pb::Encoding,
    pub fields: &'static [&'static str],
    pub cursor: String,
    pub held: Vec<u64>,
}

impl From<Selection> for Subscription {
    fn from(selection: Selection) -> Self {
        let (token, encoding, fields, cursor, held) = Default::default();
        Self { selection, token, encoding, fields, cursor, held }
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
            Server::Gateway | Server::Limit => connection.call("Watch", self.request()).await?,
        };
        Ok(Messages::new(endpoint.server, body, connection))
    }

    fn url(&self) -> String {
        let (labels, fields) = self.selection.selectors();
        let query = form_urlencoded::Serializer::new(String::new())
            .extend_pairs([("labelSelector", labels), ("fieldSelector", fields)])
            .finish();
        let watch_list = "watch=true&sendInitialEvents=true&allowWatchBookmarks=true";
        let from_cache = "resourceVersion=0&resourceVersionMatch=NotOlderThan";
        format!("{}?{watch_list}&{from_cache}&{query}", pods::PATH)
    }

    pub fn request(&self) -> Vec<u8> {
        let mut query = pods::query();
        match self.selection {
            Selection::Key(pod) => query.name = pods::name(pod),
            Selection::Equality(pod) => {
                query.filter = format!("object.spec.nodeName == '{}'", pods::name(pod));
            }
            Selection::Suffix(pod) => {
                query.filter = format!("object.spec.nodeName.endsWith('{pod:06}')");
            }
            other => (query.label_selector, query.field_selector) = other.selectors(),
        }
        query.fields = self.fields.iter().map(|&path| path.into()).collect();
        query.set_encoding(self.encoding);
        let (query, cursor, held) = (Some(query), self.cursor.clone(), self.held.clone());
        let mut framed = Vec::new();
        wire::frame(&pb::WatchRequest { query, cursor, held, ..Default::default() }, &mut framed);
        framed
    }
}
