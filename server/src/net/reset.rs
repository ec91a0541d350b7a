//! Resets a stream whose client has stopped reading.
//!
//! hyper does not poll a response body while the client's window is full, so a body cannot end
//! itself then. But hyper runs each stream through an executor, which can drop it. That sends
//! RST_STREAM with CANCEL, and discards the stream's unsent data.

use std::{cell::Cell, future::poll_fn, task::Poll};

use futures::{FutureExt, future::BoxFuture};

type Condition = BoxFuture<'static, ()>;

tokio::task_local! {
    static NEW_CONDITION: Cell<Option<Condition>>;
}

/// Resets the stream that the current task serves once `condition` completes. It is polled even
/// while the stream is blocked, and replaces any earlier one.
pub(crate) fn reset_stream_when(condition: impl Future<Output = ()> + Send + 'static) {
    NEW_CONDITION.try_with(|new| new.set(Some(condition.boxed()))).ok();
}

/// Runs a stream until it ends or is reset.
pub(crate) fn resettable<F: Future>(stream: F) -> impl Future<Output = Option<F::Output>> {
    let (mut stream, mut condition) = (Box::pin(stream), None::<Condition>);
    let run = poll_fn(move |cx| {
        loop {
            if condition.as_mut().is_some_and(|condition| condition.poll_unpin(cx).is_ready()) {
                return Poll::Ready(None);
            }
            match (stream.poll_unpin(cx), NEW_CONDITION.with(Cell::take)) {
                (Poll::Pending, new @ Some(_)) => condition = new,
                (polled, _) => return polled.map(Some),
            }
        }
    });
    NEW_CONDITION.scope(Cell::new(None), run)
}

#[derive(Clone, Copy)]
pub(super) struct Executor;

impl<F: Future<Output = ()> + Send + 'static> hyper::rt::Executor<F> for Executor {
    fn execute(&self, stream: F) {
        tokio::spawn(resettable(stream));
    }
}
