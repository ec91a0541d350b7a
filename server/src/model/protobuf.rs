//! Reads parts of protobuf messages without their schemas, and knows Kubernetes' envelope.
//!
//! A path is the field numbers that lead into nested messages, from the `generated.proto` files of
//! Kubernetes. Nothing here recurses on its input, or allocates more than that takes.

use std::ops::Range;

use prost::{
    DecodeError,
    encoding::{
        DecodeContext, WireType, decode_key, decode_varint, encode_key, encode_varint,
        encoded_len_varint, key_len, skip_field,
    },
};

use super::Resource;

/// What a whole body starts with. A `runtime.Unknown` follows.
pub(crate) const MAGIC: &[u8] = b"k8s\0";
/// The content's encoding and type. The apiserver writes them, though they are empty.
pub(crate) const ENVELOPE_END: &[u8] = b"\x1a\0\x22\0";
/// The field of a `runtime.Unknown` that has the message.
pub(crate) const RAW: u32 = 2;
/// Every kind has its `ObjectMeta` here, and every list its `ListMeta`.
pub(crate) const METADATA: u32 = 1;
pub(crate) const RESOURCE_VERSION: [u32; 2] = [METADATA, 6];

/// Where one field lies in its message.
pub(crate) struct Field {
    pub number: u32,
    pub whole: Range<usize>,
    /// Of a string or a nested message.
    pub content: Option<Range<usize>>,
}

/// Ends after the first error.
pub(crate) fn fields(message: &[u8]) -> impl Iterator<Item = Result<Field, DecodeError>> {
    let offset = |rest: &[u8]| message.len() - rest.len();
    let next = move |rest: &mut &[u8]| {
        let start = offset(rest);
        let (number, wire_type) = decode_key(rest)?;
        let mut value = *rest;
        skip_field(wire_type, number, rest, DecodeContext::default())?;
        let content = match wire_type {
            WireType::LengthDelimited => {
                decode_varint(&mut value)?;
                Some(offset(value)..offset(rest))
            }
            _ => None,
        };
        Ok(Field { number, whole: start..offset(rest), content })
    };
    let mut rest = message;
    std::iter::from_fn(move || {
        (!rest.is_empty()).then(|| next(&mut rest).inspect_err(|_| rest = &[]))
    })
}

/// Each string or nested message that has this number.
pub(crate) fn repeated(message: &[u8], number: u32) -> impl Iterator<Item = &[u8]> {
    let found = fields(message).flatten().filter(move |field| field.number == number);
    found.filter_map(|field| message.get(field.content?))
}

/// The string or nested message at a path. Empty if there is none.
pub(crate) fn bytes_at<'a>(message: &'a [u8], path: &[u32]) -> &'a [u8] {
    path.iter().fold(message, |message, number| repeated(message, *number).next().unwrap_or(&[]))
}

/// Invalid UTF-8 is replaced, as the apiserver does when it writes JSON.
pub(crate) fn text_at<'a>(message: &'a [u8], path: &[u32]) -> std::borrow::Cow<'a, str> {
    String::from_utf8_lossy(bytes_at(message, path))
}

/// The integer or boolean at a path.
pub(crate) fn number_at(message: &[u8], path: &[u32]) -> Option<u64> {
    let (number, parents) = path.split_last()?;
    let message = bytes_at(message, parents);
    let mut field = &message[fields(message).flatten().find(|it| it.number == *number)?.whole];
    let is_number = decode_key(&mut field).ok()?.1 == WireType::Varint;
    decode_varint(&mut field).ok().filter(|_| is_number)
}

/// The message, with other bytes in place of those that [`bytes_at`] finds.
pub(super) fn replace(message: &[u8], path: &[u32], bytes: &[u8]) -> Vec<u8> {
    let Some((number, rest)) = path.split_first() else { return bytes.into() };
    let is_sought = |field: &Field| field.number == *number && field.content.is_some();
    let Some(Field { whole, content: Some(content), .. }) =
        fields(message).flatten().find(is_sought)
    else {
        return message.into();
    };
    let mut out = message[..whole.start].to_vec();
    write(*number, &replace(&message[content], rest, bytes), &mut out);
    out.extend_from_slice(&message[whole.end..]);
    out
}

/// The message inside a whole body. Empty if it is no such body.
pub(crate) fn unwrap(body: &[u8]) -> &[u8] {
    bytes_at(body.strip_prefix(MAGIC).unwrap_or_default(), &[RAW])
}

/// The body that the apiserver makes of a message. A list's items lack it.
pub(crate) fn wrap(message: &[u8], resource: &Resource) -> Vec<u8> {
    [&envelope_start(resource, message.len()), message, ENVELOPE_END].concat()
}

/// What comes before a message of this length in its body.
pub(crate) fn envelope_start(resource: &Resource, length: usize) -> Vec<u8> {
    let (mut type_meta, mut start) = (Vec::new(), MAGIC.to_vec());
    write(1, resource.api_version().as_bytes(), &mut type_meta);
    write(2, resource.kind.as_bytes(), &mut type_meta);
    write(1, &type_meta, &mut start);
    write_head(RAW, length, &mut start);
    start
}

/// Writes a string or a nested message.
pub(crate) fn write(number: u32, bytes: &[u8], out: &mut Vec<u8>) {
    write_head(number, bytes.len(), out);
    out.extend_from_slice(bytes);
}

/// Writes what comes before a string or a nested message of this length.
pub(crate) fn write_head(number: u32, length: usize, out: &mut Vec<u8>) {
    encode_key(number, WireType::LengthDelimited, out);
    encode_varint(length as u64, out);
}

/// How much [`write()`] adds for so many bytes.
pub(crate) fn written_len(number: u32, length: usize) -> usize {
    key_len(number) + encoded_len_varint(length as u64) + length
}

pub(crate) fn write_number(number: u32, value: u64, out: &mut Vec<u8>) {
    encode_key(number, WireType::Varint, out);
    encode_varint(value, out);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::testing::message;

    #[test]
    fn a_longer_value_lengthens_the_messages_around_it() {
        let with = |version: &[u8]| {
            let metadata = message(&[(1, &[b'n'; 120]), (6, version), (11, b"label")]);
            message(&[(1, &metadata), (2, b"spec")])
        };
        assert_eq!(replace(&with(b"7"), &RESOURCE_VERSION, b"1000000"), with(b"1000000"));
        assert_eq!(replace(&with(b"7"), &[1, 9], b"absent"), with(b"7"));
    }

    #[test]
    fn a_value_of_another_type_or_behind_an_error_is_absent() {
        let message = [&[0x08, 0x96, 0x01][..], &message(&[(2, b"x")]), &[0x1a, 0x7f, 0x20, 1]];
        let message = message.concat();
        assert_eq!([1, 2, 4].map(|it| number_at(&message, &[it])), [Some(150), None, None]);
        assert_eq!([1, 2, 3].map(|it| text_at(&message, &[it])), ["", "x", ""]);
    }
}
