//! Splits one page of a list into its items as its bytes arrive, so that it can be of any size.

use serde::{Deserialize, de::IgnoredAny};
use serde_json::value::RawValue;

use super::{api::Failure, watch::MAX_OBJECT_BYTES};
use crate::model::ResourceVersion;

/// An item that is cut off is scanned again with the next bytes, so they are gathered first.
const MIN_BATCH_BYTES: usize = 256 << 10;

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct ListMeta {
    resource_version: String,
    pub r#continue: String,
}

impl ListMeta {
    pub fn version(&self) -> ResourceVersion {
        ResourceVersion::new(&self.resource_version)
    }
}

/// Where in `{"metadata": {...}, "items": [...]}` the decoder is. Members come in any order.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Place {
    #[default]
    Start,
    Members,
    Items,
    End,
}

#[derive(Default)]
pub(super) struct PageDecoder {
    unread: Vec<u8>,
    /// How much of `unread` was left over by the last attempt.
    incomplete: usize,
    place: Place,
    metadata: Option<ListMeta>,
}

type Visit<'a> = &'a mut dyn FnMut(&str) -> Result<(), Failure>;

impl PageDecoder {
    pub fn push(&mut self, bytes: &[u8], visit: Visit<'_>) -> Result<(), Failure> {
        self.unread.extend_from_slice(bytes);
        if self.unread.len() >= MIN_BATCH_BYTES.max(2 * self.incomplete) {
            self.decode(visit)?;
        }
        Ok(())
    }

    pub fn finish(mut self, visit: Visit<'_>) -> Result<ListMeta, Failure> {
        self.decode(visit)?;
        let is_whole = self.place == Place::End && self.unread.trim_ascii().is_empty();
        (self.metadata.filter(|_| is_whole))
            .ok_or_else(|| Failure::Malformed("the list is cut short, or is not JSON".into()))
    }

    fn decode(&mut self, visit: Visit<'_>) -> Result<(), Failure> {
        let mut unread = std::mem::take(&mut self.unread);
        let mut rest = &unread[..];
        while let Some((item, after)) = self.step(rest) {
            item.map_or(Ok(()), |item| visit(item.get()))?;
            rest = after;
        }
        self.incomplete = rest.len();
        if self.incomplete > MAX_OBJECT_BYTES {
            return Err(Failure::Malformed(format!("an item is over {MAX_OBJECT_BYTES} bytes")));
        }
        unread.drain(..unread.len() - self.incomplete);
        self.unread = unread;
        Ok(())
    }

    /// Reads one bracket, member or item. Returns the item, if it was one, and the bytes after it.
    fn step<'a>(&mut self, bytes: &'a [u8]) -> Option<(Option<&'a RawValue>, &'a [u8])> {
        let (place, rest) = match (self.place, skip_separators(bytes)) {
            (Place::Start, [b'{', rest @ ..]) | (Place::Items, [b']', rest @ ..]) => {
                (Place::Members, rest)
            }
            (Place::Members, [b'}', rest @ ..]) => (Place::End, rest),
            (Place::Members, bytes) => self.member(bytes)?,
            (Place::Items, bytes) => return value(bytes).map(|(item, rest)| (Some(item), rest)),
            (Place::Start | Place::End, _) => return None,
        };
        self.place = place;
        Some((None, rest))
    }

    fn member<'a>(&mut self, bytes: &'a [u8]) -> Option<(Place, &'a [u8])> {
        let (name, rest) = value::<String>(bytes)?;
        match (name.as_str(), skip_separators(rest)) {
            ("items", [b'[', rest @ ..]) => Some((Place::Items, rest)),
            ("metadata", bytes) => {
                let (metadata, rest) = value(bytes)?;
                self.metadata = Some(metadata);
                Some((Place::Members, rest))
            }
            (_, bytes) => Some((Place::Members, value::<IgnoredAny>(bytes)?.1)),
        }
    }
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

#[cfg(test)]
mod tests {
    use super::*;

    fn decode(text: &str, chunk_size: usize) -> Result<String, Failure> {
        let (mut decoder, mut items) = (PageDecoder::default(), String::new());
        let mut visit = |item: &str| {
            items += item;
            Ok(())
        };
        for chunk in text.as_bytes().chunks(chunk_size) {
            decoder.push(chunk, &mut visit)?;
            decoder.decode(&mut visit)?;
        }
        let ListMeta { resource_version, r#continue } = decoder.finish(&mut visit)?;
        Ok(format!("{items} {resource_version} {continue}"))
    }

    #[test]
    fn items_do_not_depend_on_how_the_bytes_are_cut() {
        for (text, expected) in [
            (
                r#"{"n":12,"items":[{"é":"]}\""}, {"a":[1.5e3]}],"metadata":{"continue":"c"}}"#,
                r#"{"é":"]}\""}{"a":[1.5e3]}  c"#,
            ),
            (r#" { "metadata" : {"resourceVersion":"7"} , "items" : null } "#, " 7 "),
        ] {
            (1..=text.len()).for_each(|size| assert_eq!(decode(text, size).unwrap(), expected));
        }
    }

    #[test]
    fn a_page_that_is_cut_short_or_is_no_list_is_an_error() {
        let whole = r#"{"metadata":{},"items":[{},{}]}"#;
        for end in 0..whole.len() {
            assert!(decode(&whole[..end], 100).is_err(), "{}", &whole[..end]);
        }
        for text in ["<html>", r#"{"items":[]}"#, r#"{"metadata":{}}{}"#] {
            assert!(decode(text, 100).is_err(), "{text}");
        }
    }
}
