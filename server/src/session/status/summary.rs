//! GetStatus.

use std::{cmp::Reverse, sync::Arc};

use watchgate_proto::v1 as pb;

use super::{FeedActivity, Room, condition, duration, off_thread, stream};
use crate::{
    cache::Selection,
    error::Error,
    session::{Call, Gateway},
    upstream::InformerStatus,
};

const FURTHEST_BEHIND: usize = 20;
const LONGEST_QUERY: usize = 500;

pub(crate) async fn get_status(call: Arc<Call>) -> Result<pb::GetStatusResponse, Error> {
    call.caller.authorize_status().await?;
    off_thread(move || summarize(&call.gateway)).await
}

fn summarize(gateway: &Gateway) -> pb::GetStatusResponse {
    let (mut room, calls) = (Room::new(), gateway.calls.all());
    let mut informers: Vec<_> = gateway.informers.status().into_iter().map(informer).collect();
    informers.sort_by(|a, b| (&a.resource, &a.namespace).cmp(&(&b.resource, &b.namespace)));
    let informers = room.take(informers);

    let (mut feeds, mut reference_count) = (Vec::new(), 0);
    for call in &calls {
        let activity = call.activity.lock();
        feeds.extend(activity.feeds.iter().map(|(_, feed)| (feed.lag(), call, feed.clone())));
        reference_count +=
            activity.references.upgrade().map_or(0, |references| references.lock().len() as u64);
    }
    feeds.sort_by_key(|(lag, ..)| Reverse(*lag));
    let furthest = feeds.iter().take(FURTHEST_BEHIND);
    let subscribers = room.take(furthest.map(|(lag, call, feed)| pb::SubscriberStatus {
        stream: Some(stream(call)),
        ..subscriber(feed, *lag)
    }));

    let failing = gateway.narrowings.recent_filters().into_iter().filter_map(|filter| {
        let (errors, last_error) = filter.failures();
        (errors > 0).then(|| pb::FilterStatus {
            filter: shortened(filter.text().into()),
            errors,
            last_error,
        })
    });
    let failing_filters = room.take(failing);
    let registrars = calls.iter().filter_map(|call| registrar(call, &mut room)).collect();
    pb::GetStatusResponse {
        version: env!("CARGO_PKG_VERSION").into(),
        informers,
        registrars,
        subscribers,
        subscriber_count: feeds.len() as u64,
        reference_count,
        failing_filters,
        truncated: room.ran_out,
    }
}

fn informer(
    InformerStatus { resource, namespace, users, since_answer, cache, .. }: InformerStatus,
) -> pb::InformerStatus {
    pb::InformerStatus {
        resource: resource.to_string(),
        namespace: namespace.into(),
        condition: Some(condition(cache.condition.as_ref())),
        users: users as u64,
        objects: cache.objects as u64,
        bytes: cache.bytes as u64,
        history_bytes: cache.history_bytes as u64,
        relists: cache.relists.into(),
        resource_version: cache.position.to_string(),
        since_answer: since_answer.and_then(duration),
    }
}

fn registrar(call: &Call, room: &mut Room) -> Option<pb::RegistrarStatus> {
    let activity = call.activity.lock();
    let name = activity.registrar.as_deref()?.into();
    let registrar = room
        .take([pb::RegistrarStatus { stream: Some(stream(call)), name, entries: Vec::new() }])
        .pop()?;
    let mut feeds: Vec<_> = activity.feeds.iter().map(|(_, feed)| feed).collect();
    feeds.sort_by_key(|feed| &feed.entry);
    Some(pb::RegistrarStatus {
        entries: room.take(feeds.into_iter().map(|feed| subscriber(feed, feed.lag()))),
        ..registrar
    })
}

fn subscriber(feed: &FeedActivity, behind: u64) -> pb::SubscriberStatus {
    let health = feed.place.as_ref().and_then(|place| place.cache.lock().condition());
    let query = feed
        .place
        .as_ref()
        .map(|place| format!("{}{}", place.resource, describe(&place.selection)));
    pb::SubscriberStatus {
        stream: None,
        id: feed.entry.as_deref().unwrap_or_default().into(),
        query: shortened(query.unwrap_or_else(|| feed.kind.to_string())),
        state: condition(health.as_ref()).state,
        behind,
    }
}

fn describe(Selection { namespace, name, labels, fields, narrowing }: &Selection) -> String {
    let parts = [
        ("namespace", namespace.to_string()),
        ("name", name.to_string()),
        ("labels", labels.to_string()),
    ];
    let parts = parts.into_iter().chain(fields.iter().map(|term| ("field", term.to_string())));
    let words = parts
        .filter(|(_, value)| !value.is_empty())
        .map(|(part, value)| format!(" {part}[{value}]"));
    words.chain(narrowing.as_ref().map(ToString::to_string)).collect()
}

fn shortened(mut text: String) -> String {
    text.truncate(text.floor_char_boundary(LONGEST_QUERY));
    text
}
