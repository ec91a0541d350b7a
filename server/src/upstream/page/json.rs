//! The syntax of a list in JSON: `{"metadata": {...}, "items": [...]}`. Members come in any order.

use serde::{Deserialize, de::IgnoredAny};
use serde_json::value::RawValue;

use super::Part;
use crate::model::Encoded;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Place {
    Start,
    Members,
    Items,
    End,
}

impl Place {
    /// Reads one bracket, member or item, and returns the bytes after it. `None` until it is whole.
    pub fn step<'a>(&mut self, bytes: &'a [u8]) -> Option<(Part<'a>, &'a [u8])> {
        let (place, part, rest) = match (*self, skip_separators(bytes)) {
            (Self::Start, [b'{', rest @ ..]) | (Self::Items, [b']', rest @ ..]) => {
                (Self::Members, Part::Other, rest)
            }
            (Self::Members, [b'}', rest @ ..]) => (Self::End, Part::Other, rest),
            (Self::Members, bytes) => member(bytes)?,
            (Self::Items, bytes) => {
                let (item, rest) = value::<&RawValue>(bytes)?;
                (Self::Items, Part::Item(Encoded::Json(item.get())), rest)
            }
            (Self::Start | Self::End, _) => return None,
        };
        *self = place;
        Some((part, rest))
    }
}

fn member(bytes: &[u8]) -> Option<(Place, Part<'_>, &[u8])> {
    let (name, rest) = value::<String>(bytes)?;
    Some(match (name.as_str(), skip_separators(rest)) {
        ("items", [b'[', rest @ ..]) => (Place::Items, Part::Other, rest),
        ("metadata", bytes) => {
            let (metadata, rest) = value(bytes)?;
            (Place::Members, Part::Metadata(metadata), rest)
        }
        (_, bytes) => (Place::Members, Part::Other, value::<IgnoredAny>(bytes)?.1),
    })
}

/// The JSON value that the bytes start with, and what follows. `None` until it is whole.
fn value<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Option<(T, &'a [u8])> {
    let mut values = serde_json::Deserializer::from_slice(bytes).into_iter();
    let value = values.next()?.ok()?;
    // A number at the very end may have more digits to come.
    Some((value, bytes.get(values.byte_offset()..).filter(|rest| !rest.is_empty())?))
}

fn skip_separators(bytes: &[u8]) -> &[u8] {
    match bytes.trim_ascii_start() {
        [b',' | b':', rest @ ..] => rest.trim_ascii_start(),
        rest => rest,
    }
}
