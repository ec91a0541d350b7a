//! Decodes requests. An empty item takes two bytes on the wire and a hundred times that once
//! decoded, so repeated fields are counted first, and items are decoded one at a time.
//!
//! The numbers here are the field numbers of the proto files.

use prost::{DecodeError, Message};
use watchgate_proto::v1 as pb;

use super::inbound::{Payload, unreadable};
use crate::{
    error::Error,
    model::protobuf::{Field, fields},
    quota::{Limit, Permit},
    service::{Items, check_item_count},
};

const QUERY_FIELDS: u32 = 10;
const WRITTEN: u32 = 3;
/// `references` of a Track request, and `watches` of a ReplaceWatches request.
const ITEMS: u32 = 4;

/// A message whose repeated fields are all small, as the `fields` of a query are.
pub(super) trait Flat: Message + Default {
    /// The field numbers that lead to each.
    const REPEATED: &[&[u32]];
}

macro_rules! flat {
    ($($message:ident: $($path:expr),*;)*) => {
        $(impl Flat for pb::$message { const REPEATED: &[&[u32]] = &[$(&$path),*]; })*
    };
}

flat! {
    Query: [QUERY_FIELDS];
    NamedWatch: [2, QUERY_FIELDS];
    WatchRequest: [1, QUERY_FIELDS];
    GetClusterRequest: ;
    GetRequest: [1, QUERY_FIELDS], [WRITTEN];
    ListRequest: [1, QUERY_FIELDS], [WRITTEN];
    GetCategoryRequest: ;
    GetPrinterColumnsRequest: [1, QUERY_FIELDS];
    GetStatusRequest: ;
    ListChangesRequest: [1, QUERY_FIELDS];
    ListSubscribersRequest: [2, QUERY_FIELDS];
    ListReferencesRequest: [2, QUERY_FIELDS];
}

/// A unary request. The permit covers it until that is dropped.
pub(super) fn request<M: Flat>(
    Payload { bytes, mut permit }: Payload,
    query_bytes: Limit,
) -> Result<(M, Permit), Error> {
    permit.grow(decoded_size::<M>(&bytes, query_bytes)?)?;
    Ok((M::decode(&*bytes).map_err(unreadable)?, permit))
}

/// A Track or ReplaceWatches request without its items, and those.
pub(super) fn request_with_items<M: Message + Default, I: Flat + Into<T>, T>(
    Payload { bytes, mut permit }: Payload,
    query_bytes: Limit,
) -> Result<(M, Items<T>), Error> {
    permit.grow(bytes.len())?;
    let (mut request, mut items, mut largest) = (M::default(), Vec::new(), 0);
    for field in fields(&bytes) {
        let Field { number, whole, content } = field.map_err(unreadable)?;
        let Some(item) = content.filter(|_| number == ITEMS) else {
            request.merge(&bytes[whole]).map_err(unreadable)?;
            continue;
        };
        check_item_count(items.len() + 1)?;
        largest = largest.max(decoded_size::<I>(&bytes[item.clone()], query_bytes)?);
        permit.grow(size_of_val(&item))?;
        items.push(item);
    }
    permit.grow(largest)?;
    items.shrink_to_fit();
    let len = items.len();
    let decode = move |index: usize| I::decode(&bytes[items[index].clone()]).map(Into::into);
    Ok((request, Items::new(len, permit, move |index| decode(index).map_err(unreadable))))
}

/// The most that the message takes once decoded.
fn decoded_size<M: Flat>(message: &[u8], query_bytes: Limit) -> Result<usize, Error> {
    let items = M::REPEATED.iter().map(|path| count(message, path)).sum::<Result<usize, _>>();
    let items = items.map_err(unreadable)?;
    // Each counts as at least two bytes of a query. A vector can have room for twice its items,
    // which goes for `held` too.
    match 2 * items <= query_bytes.max {
        true => Ok(2 * (message.len() + items * size_of::<pb::KindVersion>())),
        false => Err(query_bytes.exceeded("a query")),
    }
}

/// How often the field at the end of a path occurs. A message that occurs twice is merged with
/// itself, so its fields add up.
fn count(message: &[u8], path: &[u32]) -> Result<usize, DecodeError> {
    let Some((first, rest)) = path.split_first() else { return Ok(0) };
    fields(message).try_fold(0, |sum, field| {
        let Field { number, content, .. } = field?;
        Ok(match content.filter(|_| number == *first) {
            None => sum,
            Some(_) if rest.is_empty() => sum + 1,
            Some(content) => sum + count(&message[content], rest)?,
        })
    })
}

#[cfg(test)]
mod tests {
    use futures::StreamExt;

    use super::*;
    use crate::quota::Quota;

    const LIMIT: Limit = Limit { max: 1 << 20, unit: "", field: "" };

    fn paths<M: Flat>(message: M) -> usize {
        count(&message.encode_to_vec().repeat(2), M::REPEATED[0]).unwrap()
    }

    #[tokio::test]
    async fn the_field_numbers_are_those_of_the_proto_files() {
        let plain = pb::Query { fields: vec![String::new(); 3], ..Default::default() };
        let query = || Some(plain.clone());
        let counted = [
            paths(plain.clone()),
            paths(pb::NamedWatch { query: query(), ..Default::default() }),
            paths(pb::WatchRequest { query: query(), ..Default::default() }),
            paths(pb::GetRequest { query: query(), ..Default::default() }),
            paths(pb::ListRequest { query: query(), ..Default::default() }),
            paths(pb::GetPrinterColumnsRequest { query: query() }),
            paths(pb::ListReferencesRequest { object: query(), ..Default::default() }),
            paths(pb::ListSubscribersRequest { object: query(), ..Default::default() }),
            paths(pb::ListChangesRequest { query: query(), ..Default::default() }),
        ];
        assert_eq!(counted, [6; 9]);

        let rest = pb::TrackRequest { request_id: 7, mode: 2, ..Default::default() };
        let whole = pb::TrackRequest { references: vec![plain.clone(); 2], ..rest.clone() };
        let payload =
            Payload { bytes: whole.encode_to_vec(), permit: Quota::new(LIMIT).request_permit() };
        let (decoded, items): (pb::TrackRequest, Items<pb::Query>) =
            request_with_items::<_, pb::Query, _>(payload, LIMIT).unwrap();
        let items: Vec<_> = items.stream().map(|item| item.unwrap().1).collect().await;
        assert_eq!((decoded, items), (rest, whole.references));
    }
}
