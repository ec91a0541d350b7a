//! ListChanges: what an informer's history holds for a query.

use std::{
    convert::Infallible,
    ops::Range,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use futures::{Stream, stream};

use super::{
    Call,
    attachment::{Attachment, Resolver},
};
use crate::{
    auth::GrantStatus,
    cache::{Batch, Condition, Entry, Event, Seq},
    error::{Error, Reason, Violations},
    model::Object,
    query::{Query, RawQuery, Selection},
    quota::TIME_SLICE,
};

const ENTRIES_PER_PAGE: Seq = 256;

pub(crate) struct PastChange {
    pub at: SystemTime,
    pub event: Event,
    /// Of a modification.
    pub before: Option<Arc<Object>>,
}

pub(crate) struct PastChanges {
    pub changes: Vec<PastChange>,
    /// From when the history is complete.
    pub start: SystemTime,
    /// The informer has lost the apiserver, so the newest changes may be missing.
    pub stale: bool,
    pub is_last: bool,
}

struct Reader {
    call: Arc<Call>,
    attachment: Attachment,
    _query: Query,
    period: Duration,
    /// The entries that remain, and [`PastChanges::start`]. They are chosen with the first page,
    /// because a full history drops its oldest entry at every write.
    progress: Option<(Range<Seq>, SystemTime)>,
}

pub(crate) async fn list_changes(
    call: Arc<Call>,
    query: Option<RawQuery>,
    period: Duration,
) -> Result<impl Stream<Item = Result<PastChanges, Error>> + Send, Error> {
    let mut violations = Violations::default();
    // A merged informer's history is its caller's own, and outlasts their rights to its namespaces.
    if query
        .as_ref()
        .is_some_and(|it| it.namespace.contains(',') || !it.namespace_selector.is_empty())
    {
        violations.add("query.namespace", "must be one namespace or all; ask for each in turn");
    }
    let query = call.parse(query.as_ref(), &mut violations);
    if period.is_zero() {
        violations.add("since", "is required, and must be positive");
    }
    let query = violations.finish(query)?;
    let attachment = Resolver::new(&call).attach(&query).await?;
    let reader = Box::new(Reader { call, attachment, _query: query, period, progress: None });
    Ok(stream::try_unfold(Some(reader), |reader| async move {
        let Some(mut reader) = reader else { return Ok(None) };
        let page = reader.next().await?;
        let reader = (!page.is_last).then_some(reader);
        Ok(Some((page, reader)))
    }))
}

impl Reader {
    async fn next(&mut self) -> Result<PastChanges, Error> {
        let (mut unread, start, entries, condition) = {
            let cache = self.attachment.informer.cache().lock();
            let (unread, start) = self.progress.take().unwrap_or_else(|| {
                let (entries, covered) = cache.history().within(self.period);
                (entries, SystemTime::now() - covered)
            });
            let end = unread.end.min(unread.start + ENTRIES_PER_PAGE);
            (
                unread.clone(),
                start,
                cache.history().read(unread.start..end),
                cache.summary().condition,
            )
        };
        if let Some(Condition::Pending(error) | Condition::Failed(error)) = &condition {
            return Err(Error::clone(error));
        }
        let overtaken =
            || Error::new(Reason::Expired, "the history was dropped before it was read");
        let (entries, selection) =
            (entries.ok_or_else(overtaken)?, self.attachment.selection.clone());
        let (changes, count) =
            self.call.spawn(move || select(&entries, &selection)).finished().await?;
        match self.attachment.grant_status() {
            GrantStatus::Allowed => {}
            GrantStatus::Revoked(error) => return Err(Error::clone(&error)),
            GrantStatus::Suspended(_) => {
                let message = "the caller's permission cannot be checked; try again";
                return Err(Error::new(Reason::UpstreamUnavailable, message));
            }
        }
        unread.start += count;
        let is_last = unread.is_empty();
        self.progress = Some((unread, start));
        Ok(PastChanges {
            changes,
            start,
            stale: matches!(condition, Some(Condition::Stale(_))),
            is_last,
        })
    }
}

/// The changes among as many entries as fit a message and a time slice, and how many those were.
fn select(entries: &[Arc<Entry>], selection: &Selection) -> (Vec<PastChange>, Seq) {
    let (deadline, mut changes, mut bytes) = (Instant::now() + TIME_SLICE, Vec::new(), 0);
    for (count, entry) in (1..).zip(entries) {
        if let Some(change) = entry.change()
            && let Ok(Some(event)) =
                change.event(|(a, b)| Ok::<_, Infallible>(selection.view(a, b)))
        {
            let old = change.before_and_after().0.filter(|_| matches!(event, Event::Modified(_)));
            let before = old.and_then(|old| selection.view(old, old));
            bytes += event.object().into_iter().chain(&before).map(|it| it.size()).sum::<usize>();
            let at = SystemTime::now() - entry.recorded_at.elapsed();
            changes.push(PastChange { at, event, before });
        }
        if bytes >= Batch::TARGET_BYTES || Instant::now() >= deadline {
            return (changes, count);
        }
    }
    (changes, entries.len() as Seq)
}
