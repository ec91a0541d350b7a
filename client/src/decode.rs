//! Converts changes to the caller's type, and keeps Added, Modified and Deleted consistent when a
//! state fails to decode.

use std::collections::HashMap;

use crate::{Event, Object, RawObject, mirror::Change};

#[derive(Default)]
pub(crate) struct Decoder {
    /// The objects whose present state does not decode, with the last state that the caller got.
    undecodable: HashMap<String, Option<RawObject>>,
}

impl Decoder {
    pub fn decode<K: Object>(&mut self, change: Change) -> Option<Event<K>> {
        Some(match change {
            Change::Added(new) => self.update(None, &new),
            Change::Modified { old, new } => {
                let delivered = self.delivered(old);
                self.update(delivered, &new)
            }
            Change::Deleted { old, last, cause } => {
                let delivered = self.delivered(old)?;
                match K::from_raw(&last).or_else(|_| K::from_raw(&delivered)) {
                    Ok(object) => Event::Deleted(object, cause),
                    Err(error) => Event::Error(error),
                }
            }
            Change::Synced => Event::Synced,
            Change::Condition(condition) => Event::Condition(condition),
        })
    }

    fn delivered(&mut self, old: RawObject) -> Option<RawObject> {
        if self.undecodable.is_empty() {
            return Some(old);
        }
        self.undecodable.remove(&old.key()).unwrap_or(Some(old))
    }

    fn update<K: Object>(&mut self, delivered: Option<RawObject>, new: &RawObject) -> Event<K> {
        match K::from_raw(new) {
            Ok(object) if delivered.is_some() => Event::Modified(object),
            Ok(object) => Event::Added(object),
            Err(error) => {
                self.undecodable.insert(new.key(), delivered);
                Event::Error(error)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use watchgate_proto::v1 as pb;

    use super::*;
    use crate::{DeletionCause, Error};

    #[derive(Debug)]
    struct Number(u8);

    impl Object for Number {
        fn kind() -> Option<(String, String)> {
            None
        }

        fn from_raw(raw: &RawObject) -> Result<Self, Error> {
            raw.decode().map(Self)
        }
    }

    /// The events for an object that goes through these bodies and is then deleted.
    fn life(bodies: &[&str]) -> String {
        let states: Vec<RawObject> = bodies
            .iter()
            .map(|json| pb::KubeObject { json: (*json).into(), ..Default::default() }.into())
            .collect();
        let last = states[states.len() - 1].clone();
        let changes = std::iter::once(Change::Added(states[0].clone()))
            .chain(
                states
                    .windows(2)
                    .map(|w| Change::Modified { old: w[0].clone(), new: w[1].clone() }),
            )
            .chain([Change::Deleted { old: last.clone(), last, cause: DeletionCause::Deleted }]);
        let mut decoder = Decoder::default();
        let words = changes.filter_map(|change| decoder.decode(change)).map(|event| match event {
            Event::Added(Number(n)) => format!("+{n}"),
            Event::Modified(Number(n)) => format!("~{n}"),
            Event::Deleted(Number(n), _) => format!("-{n}"),
            _ => "error".into(),
        });
        words.collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn events_stay_well_formed_around_undecodable_states() {
        assert_eq!(life(&["x"]), "error");
        assert_eq!(life(&["x", "1"]), "error +1 -1");
        assert_eq!(life(&["1", "x", "2"]), "+1 error ~2 -2");
        assert_eq!(life(&["1", "x", "y"]), "+1 error error -1");
    }
}
