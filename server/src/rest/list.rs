//! The bodies of lists and gets.

use futures::{Stream, stream};

use super::{encode::Encoder, response::Chunk};
use crate::{cache::Event, error::PassReason, model::Encoding, service::Reader};

/// A limit from this up is a pager's, which will take all objects anyway. client-go and kube use it.
const PAGE_SIZE: u64 = 500;

/// The whole list, a batch at a time. One with more objects than a small `limit` is passed.
pub(super) async fn chunks(
    mut reader: Reader,
    limit: u64,
) -> Result<impl Stream<Item = Chunk>, PassReason> {
    let (encoder, mut count, mut item_bytes) = (Encoder::of(&reader), 0, 0);
    let (is_protobuf, is_small) =
        (encoder.format.encoding == Encoding::Protobuf, (1..PAGE_SIZE).contains(&limit));
    if is_protobuf || is_small {
        let preview = reader.preview(|object| {
            count += 1;
            item_bytes += if is_protobuf { encoder.item_len(object) } else { 0 };
        });
        preview.await.ok_or(PassReason::NotCurrent)?;
    }
    if is_small && count > limit {
        return Err(PassReason::Paging);
    }
    let start = encoder.list_start(reader.version(), item_bytes);
    let list = List { reader, encoder, start, is_empty: true, is_complete: false };
    Ok(stream::unfold(Box::new(list), |mut list| async {
        if list.is_complete { None } else { Some((list.next().await, list)) }
    }))
}

struct List {
    reader: Reader,
    encoder: Encoder,
    /// Empty once it has been sent.
    start: Vec<u8>,
    is_empty: bool,
    is_complete: bool,
}

impl List {
    async fn next(&mut self) -> Chunk {
        let (batch, mut out) = (self.reader.next().await.ok()?, std::mem::take(&mut self.start));
        out.reserve(batch.size());
        for event in &batch.events {
            match event {
                Event::Added(object) => {
                    self.encoder.item(object, std::mem::take(&mut self.is_empty), &mut out)?
                }
                Event::Synced(_) => {
                    out.extend_from_slice(self.encoder.list_end(self.is_empty));
                    self.is_complete = true;
                }
                _ => {}
            }
        }
        Some(out)
    }
}

/// Without one, the apiserver words the error.
pub(super) async fn only_object(
    mut reader: Reader,
) -> Result<impl Stream<Item = Chunk>, PassReason> {
    let batch = reader.next().await.map_err(|_| PassReason::NotCurrent)?;
    let batch = match batch.events.last() {
        // A large object has a batch to itself.
        Some(Event::Snapshot(_)) => reader.next().await.map_err(|_| PassReason::NotCurrent)?,
        _ => batch,
    };
    let object = batch.events.iter().find_map(Event::object).ok_or(PassReason::NotFound)?.clone();
    let encoder = Encoder::of(&reader);
    Ok(stream::once(async move {
        let mut out = Vec::new();
        encoder.object(&object, &mut out)?;
        out.extend((encoder.format.encoding == Encoding::Json).then_some(b'\n'));
        Some(out)
    }))
}
