//! Turns the parts of an object that a filter reads into CEL values.

use std::collections::HashMap;

use cel::common::{
    types::{CelBool, CelDouble, CelInt, CelList, CelMap, CelMapKey, CelNull, CelString},
    value::Val,
};
use serde_json::Value;

use crate::{json::Members, narrowing::projection::Tree};

/// `None` if it is nested deeper than `serde_json` reads.
pub(super) fn convert(json: &str, wanted: &Tree) -> Option<Box<dyn Val>> {
    if wanted.whole || !json.starts_with('{') {
        return serde_json::from_str(json).ok().map(whole);
    }
    let Members(members) = serde_json::from_str(json).ok()?;
    let mut map = HashMap::new();
    for (name, value) in members {
        if let Some(wanted) = wanted.members.get(&*name) {
            map.insert(CelMapKey::from(name.into_owned()), convert(value.get(), wanted)?);
        }
    }
    Some(Box::new(CelMap::from(map)))
}

fn whole(value: Value) -> Box<dyn Val> {
    match value {
        Value::Null => Box::new(CelNull),
        Value::Bool(truth) => Box::new(CelBool::from(truth)),
        Value::Number(number) => match number.as_i64() {
            Some(integer) => Box::new(CelInt::from(integer)),
            None => Box::new(CelDouble::from(number.as_f64().unwrap_or(f64::NAN))),
        },
        Value::String(text) => Box::new(CelString::from(text)),
        Value::Array(items) => {
            Box::new(CelList::from(Vec::from_iter(items.into_iter().map(whole))))
        }
        Value::Object(members) => {
            let members =
                members.into_iter().map(|(name, value)| (CelMapKey::from(name), whole(value)));
            Box::new(CelMap::from(HashMap::from_iter(members)))
        }
    }
}
