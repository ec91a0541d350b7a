//! Finds the subscribers and references that an operator asks about, a page at a time.

use std::{fmt, sync::Arc, time::Instant};

use super::{
    Call, Gateway, Observer, ReferenceKey, ReferenceStatus, WatcherStatus, attachment::Attachment,
    status::Position,
};
use crate::{
    cache::SharedCache,
    error::{Error, Violations},
    model::{Object, Resource, ResourceRef},
    query::{Namespaces, RawQuery, Selection},
    quota::TIME_SLICE,
};

/// Bounds what a page holds. One that runs filters also ends with its time slice.
const MAX_PAGE_SIZE: usize = 10_000;

/// As in the API, where what is empty or zero leaves nothing out.
pub(crate) struct StreamFilter {
    pub user: String,
    pub own: bool,
    pub resource: String,
    pub page_size: u32,
    pub page_token: String,
}

/// A row's call, and its number within that. Its text is the token of the page that starts there.
#[derive(Clone, Copy, Default)]
pub(crate) struct Place(usize, usize);

impl Place {
    fn parse(token: &str) -> Result<Self, String> {
        let parse = |(call, row): (&str, &str)| Some(Self(call.parse().ok()?, row.parse().ok()?));
        let place =
            if token.is_empty() { Some(Self(0, 0)) } else { token.split_once('-').and_then(parse) };
        place.ok_or("is not the next_page_token of a response".into())
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.0, self.1)
    }
}

/// The rows that were found, and where the next page starts if there may be more.
pub(crate) type Page<T> = (Vec<(Place, Arc<Call>, T)>, Option<Place>);

/// A selection and an object on which its filter has yet to run.
type Unfiltered = Option<(Arc<Selection>, Arc<Object>)>;

/// A request that has been checked and authorized. What is `None` matches all.
pub(crate) struct Listing {
    user: Option<String>,
    kind: Option<Arc<Resource>>,
    object: Option<(Arc<Resource>, Selection)>,
    observer: Option<Observer>,
    start: Place,
    page_size: usize,
}

impl Listing {
    pub async fn new(
        call: &Call,
        StreamFilter { user, own, resource, page_size, page_token }: StreamFilter,
        object: Option<RawQuery>,
        observer: Option<Observer>,
    ) -> Result<Self, Error> {
        let mut violations = Violations::default();
        let is_own = own || user == call.user;
        if own && !user.is_empty() && user != call.user {
            violations.add("filter.user", "is not the caller, so it cannot be combined with own");
        }
        if !is_own {
            call.authorize_status().await?;
        }
        let start = violations.check("filter.page_token", Place::parse(&page_token));
        let object = object.map(|object| {
            let mut query = call.parse(Some(&object), &mut violations);
            if object.name.is_empty() {
                violations.add("query.name", "is required");
            }
            if object.namespace.contains(',') || !object.namespace_selector.is_empty() {
                violations.add("query.namespace", "must be one namespace, to name one object");
            }
            query.namespace_required = Some("to name one object");
            query
        });
        let of_kind = (!resource.is_empty()).then(|| RawQuery { resource, ..RawQuery::default() });
        let of_kind = of_kind.map(|query| call.parse(Some(&query), &mut violations));
        violations.finish(())?;

        let resolve =
            async |kind: &ResourceRef| call.gateway.discovery.recent().await.resolve(kind);
        let user =
            if own { Some(call.user.to_string()) } else { Some(user).filter(|it| !it.is_empty()) };
        let page_size = match page_size as usize {
            0 => MAX_PAGE_SIZE,
            size => size.min(MAX_PAGE_SIZE),
        };
        let mut listing = Self { user, kind: None, object: None, observer, start, page_size };
        if let Some(query) = of_kind {
            listing.kind = Some(resolve(&query.kind).await?);
        }
        if let Some(query) = object {
            let resource = resolve(&query.kind).await?;
            listing.object = Some((resource.clone(), query.select(&resource, &[])?));
        }
        Ok(listing)
    }

    /// This goes through every stream and runs filters, so call it on a blocking thread.
    pub fn subscribers(&self, gateway: &Gateway) -> Page<WatcherStatus> {
        self.page(gateway, |call, first, room| {
            let activity = call.activity.lock();
            let found = activity.watchers.iter().skip_while(|(row, _)| *row < first).filter_map(
                |(row, watcher)| {
                    let position = watcher.position.as_ref();
                    let served = position.map(|Position { resource, selection, cache, .. }| {
                        (resource, selection, cache)
                    });
                    Some((row, self.may_match(served)?, watcher.clone()))
                },
            );
            found.take(room).collect()
        })
    }

    /// Likewise.
    pub fn references(&self, gateway: &Gateway) -> Page<ReferenceStatus> {
        let may_match = |ReferenceKey { observer, .. }: &ReferenceKey,
                         attachment: Option<&Attachment>| {
            let is_observer = |wanted: &Observer| {
                (&observer.namespace, &observer.name) == (&wanted.namespace, &wanted.name)
                    && (wanted.kind.is_empty() || wanted.kind == observer.kind)
            };
            self.observer.as_ref().is_none_or(is_observer).then_some(())?;
            self.may_match(
                attachment.map(|it| (it.informer.resource(), &it.selection, it.informer.cache())),
            )
        };
        self.page(gateway, |call, first, room| {
            let Some(references) = call.tracked() else { return Vec::new() };
            references.lock().status(first, may_match).take(room).collect()
        })
    }

    /// `candidates` gives at most so many rows of a call, from a number on.
    fn page<T>(
        &self,
        gateway: &Gateway,
        candidates: impl Fn(&Call, usize, usize) -> Vec<(usize, Unfiltered, T)>,
    ) -> Page<T> {
        let (Place(first_call, first_row), mut room, mut rows) =
            (self.start, self.page_size, Vec::new());
        let deadline = Instant::now() + TIME_SLICE;
        let is_wanted = |call: &Arc<Call>| {
            call.key >= first_call && self.user.as_ref().is_none_or(|user| *user == call.user)
        };
        for call in gateway.calls.all().into_iter().filter(is_wanted) {
            let first = if call.key == first_call { first_row } else { 0 };
            for (row, unfiltered, status) in candidates(&call, first, room + 1) {
                let place = Place(call.key, row);
                let Some(left) = room.checked_sub(1) else { return (rows, Some(place)) };
                let is_late =
                    unfiltered.as_ref().is_some_and(|(selection, _)| selection.has_filter())
                        && Instant::now() >= deadline;
                room = if is_late { 0 } else { left };
                // Filters run after the stream's lock is released, because the stream needs it too.
                if unfiltered.is_none_or(|(selection, object)| selection.matches(&object)) {
                    rows.push((place, call.clone(), status));
                }
            }
        }
        (rows, None)
    }

    /// `None` if a query certainly does not match. `served` is `None` while it waits for its kind.
    fn may_match(
        &self,
        served: Option<(&Arc<Resource>, &Arc<Selection>, &SharedCache)>,
    ) -> Option<Unfiltered> {
        let is_of = |kind: &Arc<Resource>| {
            served.is_some_and(|(it, ..)| (&it.group, &it.plural) == (&kind.group, &kind.plural))
        };
        self.kind.as_ref().is_none_or(is_of).then_some(())?;
        let Some((kind, object)) = &self.object else { return Some(None) };
        let (_, selection, cache) = served.filter(|_| is_of(kind))?;
        let has_namespace = match selection.namespaces.as_deref() {
            None => selection.namespace.is_empty() || selection.namespace == object.namespace,
            Some(Namespaces::Listed(names)) => names.contains(&object.namespace),
            Some(Namespaces::Selected(_)) => false,
        };
        if has_namespace && *selection.exact_name() == object.name {
            return Some(None);
        }
        let store = cache.lock().store().clone();
        let cached = store.candidates(object, None).find(|cached| selection.may_match(cached))?;
        Some(Some((selection.clone(), cached.clone())))
    }
}

impl Call {
    /// For what shows other callers' streams.
    pub async fn authorize_status(&self) -> Result<(), Error> {
        match &self.caller {
            Some(caller) => caller.authorize_status().await,
            None => Ok(()),
        }
    }
}
