//! The syntax of a list in protobuf: an envelope around a message that has metadata and items.

use prost::encoding::{WireType, decode_key, decode_varint};

use super::{ListMeta, Part};
use crate::model::{
    Encoded,
    protobuf::{self, MAGIC, METADATA, RAW},
};

const ITEMS: u32 = 2;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Place {
    Start,
    Envelope,
    /// With this many bytes of it still to come.
    List(u64),
}

impl Place {
    /// Reads one field, or the head of the list, and returns the bytes after it. `None` until it is
    /// whole.
    pub fn step<'a>(&mut self, bytes: &'a [u8]) -> Option<(Part<'a>, &'a [u8])> {
        let mut rest = bytes;
        let (place, part) = match *self {
            Self::Start => {
                rest = bytes.strip_prefix(MAGIC)?;
                (Self::Envelope, Part::Other)
            }
            Self::Envelope if decode_key(&mut rest).ok()? == (RAW, WireType::LengthDelimited) => {
                (Self::List(decode_varint(&mut rest).ok()?), Part::Other)
            }
            Self::Envelope | Self::List(_) => {
                let field = protobuf::fields(bytes).next()?.ok()?;
                rest = &bytes[field.whole.end..];
                let Self::List(left) = *self else { return Some((Part::Other, rest)) };
                let part = match (field.number, field.content.map(|content| &bytes[content])) {
                    (METADATA, Some(metadata)) => Part::Metadata(ListMeta {
                        resource_version: protobuf::text_at(metadata, &[2]).into(),
                        r#continue: protobuf::text_at(metadata, &[3]).into(),
                    }),
                    (ITEMS, Some(item)) => Part::Item(Encoded::Protobuf(item)),
                    _ => Part::Other,
                };
                (Self::List(left.checked_sub(field.whole.len() as u64)?), part)
            }
        };
        *self = if place == Self::List(0) { Self::Envelope } else { place };
        Some((part, rest))
    }
}
