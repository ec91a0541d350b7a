//! Turns the parts of an object that a filter reads into CEL values.

use std::collections::HashMap;

use cel::common::{
    types::{CelBool, CelDouble, CelInt, CelList, CelMap, CelMapKey, CelNull, CelString},
    value::Val,
};
use serde_json::Value;

pub(super) fn convert(value: Value) -> Box<dyn Val> {
    match value {
        Value::Null => Box::new(CelNull),
        Value::Bool(truth) => Box::new(CelBool::from(truth)),
        Value::Number(number) => match number.as_i64() {
            Some(integer) => Box::new(CelInt::from(integer)),
            None => Box::new(CelDouble::from(number.as_f64().unwrap_or(f64::NAN))),
        },
        Value::String(text) => Box::new(CelString::from(text)),
        Value::Array(items) => {
            Box::new(CelList::from(Vec::from_iter(items.into_iter().map(convert))))
        }
        Value::Object(members) => {
            let members =
                members.into_iter().map(|(name, value)| (CelMapKey::from(name), convert(value)));
            Box::new(CelMap::from(HashMap::from_iter(members)))
        }
    }
}
