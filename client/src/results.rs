//! Streams of `Result`, for `?` and `TryStreamExt`.

use futures::{Stream, StreamExt};

use crate::{Error, Event, Object, Reason, RegistrarEvents, TrackEvent, Triggers, Watch};

impl<K> Watch<K> {
    /// The same events, with the error that ends the watch as `Err`. An object that does not decode
    /// stays an [`Event::Error`], so that `?` does not stop for one bad object.
    pub fn into_results(self) -> impl Stream<Item = Result<Event<K>, Error>> + Unpin {
        self.map(to_result)
    }
}

impl<K: Object> RegistrarEvents<K> {
    /// As [`Watch::into_results`]. An `Err` names the entry that has ended; the others go on.
    pub fn into_results(
        self,
    ) -> impl Stream<Item = Result<(String, Event<K>), Error>> + Send + Unpin {
        self.map(|(id, event)| match to_result(event) {
            Ok(event) => Ok((id, event)),
            Err(error) => Err(error.about(format_args!("entry {id:?}"))),
        })
    }
}

impl Triggers {
    /// The same events, with the failure of the tracker or of one reference as `Err`. The latter
    /// names the observer, and the other references go on.
    pub fn into_results(self) -> impl Stream<Item = Result<TrackEvent, Error>> + Send + Unpin {
        self.map(|event| match event {
            TrackEvent::Failed(observer, _, error) => {
                Err(error.about(format_args!("a reference of {observer}")))
            }
            TrackEvent::Error(error) => Err(error),
            event => Ok(event),
        })
    }
}

fn to_result<K>(event: Event<K>) -> Result<Event<K>, Error> {
    match event {
        Event::Error(error) if error.reason() != Reason::Undecodable => Err(error),
        event => Ok(event),
    }
}
