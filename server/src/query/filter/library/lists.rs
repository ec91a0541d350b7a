//! Kubernetes' list library, and lists as sets.

use std::cmp::Ordering;

use cel::common::{
    types::{CelInt, CelMap, CelOptional, Kind},
    value::Val,
};

use super::{Items, Library, meter};

pub(super) const FUNCTIONS: Library = functions! {
    "list<T>.isSorted() bool for bool int uint double string bytes duration timestamp" =>
        |items: Items| is_sorted(items),
    "list<T>.min() T for bool int uint double string bytes duration timestamp" =>
        |items: Items| extreme(items, Ordering::Less),
    "list<T>.max() T for bool int uint double string bytes duration timestamp" =>
        |items: Items| extreme(items, Ordering::Greater),
    "list<T>.sum() T for int uint double duration" => |items: Items| sum(items),
    "list<T>.indexOf(T) int" => |items: Items, wanted: &dyn Val|
        items.iter().position(|it| it.equals(wanted)).map_or(-1, |index| index as i64),
    "list<T>.lastIndexOf(T) int" => |items: Items, wanted: &dyn Val|
        items.iter().rposition(|it| it.equals(wanted)).map_or(-1, |index| index as i64),
    "list<T>.first() optional<T>" => |items: Items| optional(items.first().cloned()),
    "list<T>.last() optional<T>" => |items: Items| optional(items.last().cloned()),
    "sets::contains(list<T>, list<T>) bool" => |a: Items, b: Items| shared(a, b)? == b.len(),
    "sets::intersects(list<T>, list<T>) bool" => |a: Items, b: Items| shared(a, b)? > 0,
    "sets::equivalent(list<T>, list<T>) bool" => |a: Items, b: Items|
        shared(a, b)? == b.len() && shared(b, a)? == a.len(),
    // For the macros that have two variables.
    "#keys(list<dyn>) list<int>" => |items: Items| Vec::from_iter(0..items.len() as i64),
    "#keys(map<dyn>) list<dyn>" => |map: &dyn Val| keys(map),
};

fn compare(a: &dyn Val, b: &dyn Val) -> Option<Ordering> {
    a.as_comparer()?.compare(b).ok()
}

fn is_sorted(items: Items<'_, '_>) -> Option<bool> {
    for (a, b) in items.iter().zip(items.iter().skip(1)) {
        if compare(a.as_ref(), b.as_ref())?.is_gt() {
            return Some(false);
        }
    }
    Some(true)
}

fn extreme<'v>(items: Items<'_, 'v>, wanted: Ordering) -> Option<Box<dyn Val + 'v>> {
    let best = items.iter().try_fold(items.first()?, |best, item| {
        Some(if compare(item.as_ref(), best.as_ref())? == wanted { item } else { best })
    });
    best.cloned()
}

fn sum<'v>(items: Items<'_, 'v>) -> Option<Box<dyn Val + 'v>> {
    let Some((first, rest)) = items.split_first() else { return Some(Box::new(CelInt::from(0))) };
    // Strings and lists can be added too, which would take quadratic time.
    if !matches!(first.get_type().kind(), Kind::Int | Kind::UInt | Kind::Double | Kind::Duration) {
        return None;
    }
    rest.iter().try_fold(first.clone(), |total, item| {
        Some(total.as_adder()?.add(item.as_ref()).ok()?.into_owned())
    })
}

fn optional<'v>(value: Option<Box<dyn Val + 'v>>) -> Box<dyn Val + 'v> {
    Box::new(CelOptional::from(value))
}

/// How many of `wanted` are among `items`.
fn shared(items: Items<'_, '_>, wanted: Items<'_, '_>) -> Option<usize> {
    wanted.iter().try_fold(0, |count, wanted| {
        meter::charge_for(wanted.as_ref(), items.len())?;
        Some(count + usize::from(items.iter().any(|it| it.equals(wanted.as_ref()))))
    })
}

fn keys<'v>(map: &(dyn Val + 'v)) -> Option<Vec<Box<dyn Val + 'v>>> {
    Some(map.downcast_ref::<CelMap>()?.keys().map(|key| key.inner().clone_as_boxed()).collect())
}
