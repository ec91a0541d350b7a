//! A watch that a test feeds by hand. It needs no gateway.
//!
//! ```
//! use futures::StreamExt;
//! use watchgate_client::{Event, Interface, fake};
//!
//! # futures::executor::block_on(async {
//! let (fake, mut watch) = fake::watch();
//! fake.add("web");
//! fake.synced();
//! assert_eq!(watch.next().await, Some(Event::Added("web")));
//! assert_eq!(watch.next().await, Some(Event::Synced));
//!
//! watch.stop();
//! assert!(fake.is_stopped());
//! # });
//! ```

use tokio::sync::mpsc;

use crate::{DeletionCause, Event, Watch};

/// How many events a fake holds unread.
pub const CAPACITY: usize = 1 << 16;

/// A [`Watch`] and its other end. Dropping that ends the watch, after its unread events.
pub fn watch<K>() -> (FakeWatch<K>, Watch<K>) {
    let (sender, events) = mpsc::channel(CAPACITY);
    (FakeWatch(sender), Watch { events, task: None, restart: None })
}

/// Feeds a fake watch. Each method returns false if the watch is stopped or has [`CAPACITY`]
/// unread events.
#[derive(Clone, Debug)]
pub struct FakeWatch<K>(mpsc::Sender<Event<K>>);

impl<K> FakeWatch<K> {
    /// Sends any event.
    pub fn send(&self, event: Event<K>) -> bool {
        self.0.try_send(event).is_ok()
    }

    /// Sends [`Event::Added`].
    pub fn add(&self, object: K) -> bool {
        self.send(Event::Added(object))
    }

    /// Sends [`Event::Modified`].
    pub fn modify(&self, object: K) -> bool {
        self.send(Event::Modified(object))
    }

    /// Sends [`Event::Deleted`], as a real deletion.
    pub fn delete(&self, object: K) -> bool {
        self.send(Event::Deleted(object, DeletionCause::Deleted))
    }

    /// Sends [`Event::Synced`].
    pub fn synced(&self) -> bool {
        self.send(Event::Synced)
    }

    /// Whether the code under test has stopped or dropped its watch.
    pub fn is_stopped(&self) -> bool {
        self.0.is_closed()
    }
}
