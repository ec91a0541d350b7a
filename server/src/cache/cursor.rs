//! Cursors: names for the states of a query's objects that every replica agrees on.
//!
//! The text is unpadded URL-safe base64 of a format byte (1), a replay flag (0 or 1), 16 bytes of
//! query hash, 16 bytes of digest, and the resourceVersion. Clients store cursors, so a new
//! format needs a new first byte, and this one stays readable.
//!
//! The digest covers the objects that the query may match, so it is the same whichever informer
//! serves it. One that covers the whole kind, as clients may have stored, is taken too.

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};

use crate::{
    model::{Digest, Resource, ResourceVersion},
    query::Selection,
};

const FORMAT: u8 = 1;
const MAX_TEXT: usize = 512;

/// A state of a set of objects. The digest tells apart states that share a version, as after an etcd
/// restore or across clusters.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Checkpoint {
    pub version: ResourceVersion,
    pub digest: Digest,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct QueryHash(u128);

impl QueryHash {
    /// Hashes a canonical text, so that the value is the same in every release and on every CPU.
    pub fn of(resource: &Resource, selection: &Selection) -> Self {
        Self(Digest::of(format!("{resource} {selection}")).0)
    }
}

/// The default cursor belongs to no query, and so always leads to a snapshot.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Cursor {
    pub query: QueryHash,
    pub checkpoint: Checkpoint,
    /// Whether the client holds exactly the state at `checkpoint`. If not, as inside a snapshot, `checkpoint`
    /// only says how new its objects may be.
    pub exact: bool,
}

impl Cursor {
    pub fn encode(&self) -> String {
        let bytes = [
            &[FORMAT, u8::from(self.exact)][..],
            &self.query.0.to_le_bytes(),
            &self.checkpoint.digest.0.to_le_bytes(),
            self.checkpoint.version.as_str().as_bytes(),
        ];
        URL_SAFE_NO_PAD.encode(bytes.concat())
    }

    pub fn decode(text: &str) -> Option<Self> {
        if text.len() > MAX_TEXT {
            return None;
        }
        let bytes = URL_SAFE_NO_PAD.decode(text).ok()?;
        let (&[FORMAT, exact @ (0 | 1)], rest) = bytes.split_first_chunk()? else { return None };
        let (query, rest) = rest.split_first_chunk()?;
        let (digest, version) = rest.split_first_chunk()?;
        Some(Self {
            query: QueryHash(u128::from_le_bytes(*query)),
            checkpoint: Checkpoint {
                version: ResourceVersion::new(str::from_utf8(version).ok()?),
                digest: Digest(u128::from_le_bytes(*digest)),
            },
            exact: exact == 1,
        })
    }
}
