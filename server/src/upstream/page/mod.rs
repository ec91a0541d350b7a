//! Splits one page of a list into its items as its bytes arrive, so that it can be of any size.

mod json;
mod protobuf;

use serde::Deserialize;

use super::{api::Failure, events::MAX_OBJECT_BYTES};
use crate::model::{Encoded, Encoding, ResourceVersion};

/// An item that is cut off is scanned again with the next bytes, so they are gathered first.
const MIN_BATCH_BYTES: usize = 256 << 10;

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ListMeta {
    resource_version: String,
    pub r#continue: String,
}

impl ListMeta {
    pub fn version(&self) -> ResourceVersion {
        ResourceVersion::new(&self.resource_version)
    }
}

/// Where in the list the decoder is.
enum Place {
    Json(json::Place),
    Protobuf(protobuf::Place),
}

/// What one step has read.
enum Part<'a> {
    Item(Encoded<'a>),
    Metadata(ListMeta),
    Other,
}

pub(crate) struct PageDecoder {
    unread: Vec<u8>,
    /// How much of `unread` was left over by the last attempt.
    incomplete: usize,
    place: Place,
    metadata: Option<ListMeta>,
}

type Visit<'a> = &'a mut dyn FnMut(Encoded<'_>) -> Result<(), Failure>;

impl PageDecoder {
    pub fn new(encoding: Encoding) -> Self {
        let place = match encoding {
            Encoding::Json => Place::Json(json::Place::Start),
            Encoding::Protobuf => Place::Protobuf(protobuf::Place::Start),
        };
        Self { unread: Vec::new(), incomplete: 0, place, metadata: None }
    }

    pub fn push(&mut self, bytes: &[u8], visit: Visit<'_>) -> Result<(), Failure> {
        self.unread.extend_from_slice(bytes);
        if self.unread.len() >= MIN_BATCH_BYTES.max(2 * self.incomplete) {
            self.decode(visit)?;
        }
        Ok(())
    }

    pub fn finish(mut self, visit: Visit<'_>) -> Result<ListMeta, Failure> {
        self.decode(visit)?;
        let is_whole = match self.place {
            Place::Json(json::Place::End) => self.unread.trim_ascii().is_empty(),
            Place::Protobuf(protobuf::Place::Envelope) => self.unread.is_empty(),
            _ => false,
        };
        (self.metadata.filter(|_| is_whole))
            .ok_or_else(|| Failure::Malformed("the list is cut short, or is no list".into()))
    }

    /// Visits the items that are whole so far.
    pub fn decode(&mut self, visit: Visit<'_>) -> Result<(), Failure> {
        let mut rest = &self.unread[..];
        while let Some((part, after)) = match &mut self.place {
            Place::Json(place) => place.step(rest),
            Place::Protobuf(place) => place.step(rest),
        } {
            match part {
                Part::Item(item) => visit(item)?,
                Part::Metadata(metadata) => self.metadata = Some(metadata),
                Part::Other => {}
            }
            rest = after;
        }
        self.incomplete = rest.len();
        if self.incomplete > MAX_OBJECT_BYTES {
            return Err(Failure::Malformed(format!("an item is over {MAX_OBJECT_BYTES} bytes")));
        }
        self.unread.drain(..self.unread.len() - self.incomplete);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::testing::{config_maps, message};

    fn decode(text: &str, chunk_size: usize) -> Result<String, Failure> {
        decode_as(Encoding::Json, text.as_bytes(), chunk_size)
    }

    fn decode_as(encoding: Encoding, bytes: &[u8], chunk_size: usize) -> Result<String, Failure> {
        let (mut decoder, mut items) = (PageDecoder::new(encoding), String::new());
        let mut visit = |item: Encoded<'_>| {
            items += str::from_utf8(item.bytes()).unwrap();
            Ok(())
        };
        for chunk in bytes.chunks(chunk_size) {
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
    fn a_protobuf_page_is_read_in_any_pieces_and_only_whole() {
        let long = "b".repeat(200);
        let metadata = message(&[(2, b"7"), (3, b"c")]);
        let list = message(&[(1, &metadata), (2, b"a"), (9, b"new"), (2, long.as_bytes())]);
        let page = crate::model::protobuf::wrap(&list, &config_maps());
        for size in 1..=page.len() {
            assert_eq!(decode_as(Encoding::Protobuf, &page, size), Ok(format!("a{long} 7 c")));
        }
        // The envelope ends in two empty fields.
        for end in 0..page.len() - 4 {
            assert!(decode_as(Encoding::Protobuf, &page[..end], 100).is_err(), "{end}");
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
