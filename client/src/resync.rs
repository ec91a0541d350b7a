//! Tells a new stream what the client holds, so that its snapshot brings only the other objects.

/// At 8 bytes each, these leave room for a query in a request of 4 MiB.
const MAX_HELD: usize = 500_000;

/// What has become of the last request's `held`.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Resync {
    /// No request with fingerprints awaits its first event.
    #[default]
    Idle,
    Sent,
    /// A request with fingerprints was over a limit, and no event has come since.
    Refused,
}

impl Resync {
    /// The `held` of the next request. Objects that it leaves out are sent again.
    pub fn held(&mut self, fingerprints: impl Iterator<Item = u64>) -> Vec<u64> {
        if *self == Self::Refused {
            return Vec::new();
        }
        // An older gateway sends none.
        let held = Vec::from_iter(fingerprints.filter(|it| *it != 0).take(MAX_HELD));
        *self = if held.is_empty() { Self::Idle } else { Self::Sent };
        held
    }

    /// Handles a call that was over a limit. If its fingerprints may be why, it returns true and
    /// leaves them out of the next request.
    pub fn drop_held(&mut self) -> bool {
        let was_sent = *self == Self::Sent;
        if was_sent {
            *self = Self::Refused;
        }
        was_sent
    }
}

#[cfg(test)]
mod tests {
    use prost::Message;
    use watchgate_proto::v1 as pb;

    use super::*;

    #[test]
    fn held_fits_a_request_with_a_large_query() {
        let query = pb::Query { filter: "x".repeat(128 << 10), ..Default::default() };
        let held = Resync::default().held(0..1 << 20);
        assert_eq!((held.len(), held[0]), (MAX_HELD, 1));
        let request = pb::WatchRequest { query: Some(query), held, ..Default::default() };
        assert!(request.encoded_len() < 4 << 20);
    }

    #[test]
    fn only_a_request_with_fingerprints_is_tried_again_without() {
        let mut resync = Resync::default();
        assert!(resync.held(0..1).is_empty() && !resync.drop_held());
        assert!(resync.held(1..2) == [1] && resync.drop_held());
        assert!(resync.held(1..2).is_empty() && !resync.drop_held());
    }
}
