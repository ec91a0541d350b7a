//! Finds the parts of an object that a filter reads, and turns them into CEL values.

use std::collections::HashMap;

use cel::{
    IdedExpr,
    common::{
        ast::{Expr, LiteralValue, operators},
        types::{CelBool, CelDouble, CelInt, CelList, CelMap, CelMapKey, CelNull, CelString},
        value::Val,
    },
};
use serde_json::Value;

use super::MAX_DEPTH;
use crate::model::{Document, FieldMask};

/// What a filter sees of an object, as `object`.
pub(crate) struct Input {
    /// `None` if it is nested too deeply.
    pub(super) value: Option<Box<dyn Val>>,
}

impl Input {
    pub fn new(object: &Document, mask: &FieldMask) -> Self {
        Self { value: object.select(mask).map(convert) }
    }
}

/// An expression such as `object.a.b`, `object['a'].?b` or `has(object.a.b)`.
#[derive(Default)]
pub(super) struct ObjectPath<'a> {
    pub names: Vec<&'a str>,
    pub is_optional: bool,
    /// Whether it is within `has`.
    pub is_test: bool,
}

impl<'a> ObjectPath<'a> {
    pub fn of(mut expression: &'a Expr) -> Option<Self> {
        let mut path = Self::default();
        while path.names.len() <= MAX_DEPTH {
            let (operand, name) = match expression {
                Expr::Ident(name) if name == "object" => {
                    path.names.reverse();
                    return Some(path);
                }
                Expr::Select(select) if !select.test || path.names.is_empty() => {
                    path.is_test |= select.test;
                    (&*select.operand, select.field.as_str())
                }
                Expr::Call(call) => match (call.func_name.as_str(), &call.args[..]) {
                    (
                        operators::INDEX | operators::OPT_INDEX | operators::OPT_SELECT,
                        [operand, IdedExpr { expr: Expr::Literal(LiteralValue::String(name)), .. }],
                    ) => {
                        path.is_optional |= call.func_name != operators::INDEX;
                        (operand, name.inner())
                    }
                    _ => return None,
                },
                _ => return None,
            };
            path.names.push(name);
            expression = &operand.expr;
        }
        None
    }
}

fn convert(value: Value) -> Box<dyn Val> {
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
