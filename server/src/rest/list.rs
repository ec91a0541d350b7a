//! The bodies of lists and gets.

use futures::{Stream, stream};

use super::{encode::Encoder, response::Chunk};
use crate::{cache::Event, error::PassReason, model::Encoding, service::Reader};

/// The whole list, a batch at a time.
pub(super) async fn chunks(mut reader: Reader) -> Result<impl Stream<Item = Chunk>, PassReason> {
    let (encoder, mut item_bytes) = (Encoder::of(&reader), 0);
    if encoder.format.encoding == Encoding::Protobuf {
        let preview = reader.preview(|object| item_bytes += encoder.item_len(object));
        preview.await.ok_or(PassReason::NotCurrent)?;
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
