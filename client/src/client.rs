//! The entry point.

use std::{collections::HashSet, sync::Arc};

use parking_lot::Mutex;

use crate::{
    Error,
    transport::{Target, Transport},
};

/// A handle on a gateway. It is cheap to clone, and all its streams share one connection.
#[derive(Clone, Debug)]
pub struct Client {
    pub(crate) transport: Arc<Transport>,
    /// The names of the live ones.
    pub(crate) registrars: Arc<Mutex<HashSet<String>>>,
}

impl Client {
    /// A client with default settings. See [`Client::builder`] for the form of `addresses`.
    pub fn new(addresses: &str) -> Result<Self, Error> {
        Self::builder(addresses).build()
    }

    /// Starts to configure a client. It connects on first use.
    ///
    /// An address is `HOST`, `HOST:PORT`, `http://HOST:PORT` or `unix:PATH`; the default port is
    /// 7443. Give several replicas separated by commas, or a DNS name with several addresses: the
    /// client moves on to the next whenever one fails.
    pub fn builder(addresses: &str) -> Builder {
        Builder { addresses: addresses.into() }
    }
}

/// Settings for a [`Client`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    addresses: String,
}

impl Builder {
    /// Fails with [`Reason::InvalidConfig`](crate::Reason::InvalidConfig) if a setting is wrong.
    pub fn build(self) -> Result<Client, Error> {
        Ok(Client {
            transport: Arc::new(Transport::new(Target::parse_list(&self.addresses)?)),
            registrars: Arc::default(),
        })
    }
}
