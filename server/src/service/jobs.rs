//! Runs a call's slow work on the worker threads, in its caller's turn.

use std::sync::Arc;

use tokio_util::task::AbortOnDropHandle;

use super::Call;
use crate::{
    error::{Error, Reason},
    query::{Evaluated, Evaluation},
    quota::{TIME_SLICE, Worker},
};

/// Dropping it takes the job out of the queue.
pub(crate) struct Job<T>(AbortOnDropHandle<Option<T>>);

impl<T> Job<T> {
    /// Cancel-safe.
    pub async fn finished(&mut self) -> Result<T, Error> {
        let failed =
            || Error::new(Reason::UpstreamUnavailable, "a job stopped unexpectedly; try again");
        (&mut self.0).await.ok().flatten().ok_or_else(failed)
    }
}

impl Call {
    pub fn spawn<T: Send + 'static>(&self, job: impl FnOnce() -> T + Send + 'static) -> Job<T> {
        let worker = self.worker();
        Job(AbortOnDropHandle::new(tokio::spawn(async { worker.await.run(job).await })))
    }

    pub(super) fn evaluate(&self, evaluation: Evaluation) -> Job<Evaluated> {
        let (worker, permit) = (self.worker(), self.quota.request_permit());
        Job(AbortOnDropHandle::new(tokio::spawn(async {
            let worker = worker.await;
            // Subscribers that share a filter all queue it at once, and only the first needs a thread.
            match evaluation.is_cached() {
                true => Some(evaluation.run(TIME_SLICE, permit)),
                false => worker.run(|| evaluation.run(TIME_SLICE, permit)).await,
            }
        })))
    }

    fn worker(&self) -> impl Future<Output = Worker> + Send + use<> {
        let (gateway, caller) = (self.gateway.clone(), self.user.clone());
        let connection = Arc::as_ptr(&self.peer).addr();
        async move { gateway.workers.acquire(caller, connection).await }
    }
}
