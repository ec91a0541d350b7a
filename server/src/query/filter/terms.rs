//! The simple terms that all of a filter's matches satisfy, such as `object.spec.nodeName == 'a'`.
//! An object that contradicts one is ruled out without running the filter.
//!
//! That hides no failure: in CEL, `&&` is false if either side is, even if the other fails. And a
//! term decides nothing about a field that is missing or of another type, on which it might fail.

use std::cmp::Ordering;

use cel::{
    IdedExpr,
    common::ast::{Expr, LiteralValue, operators},
};
use serde_json::Value;

use super::input::ObjectPath;
use crate::model::Document;

/// Terms are not metered, so there are few of them.
const MAX_TERMS: usize = 4;

type Test = fn(&Value, &Value) -> Option<bool>;

pub(super) struct Term {
    path: Box<[String]>,
    test: Test,
    /// The term holds if the field passes the test against any of these.
    literals: Box<[Value]>,
}

impl Term {
    /// The expression must have been checked, which bounds its depth.
    pub fn required_by(expression: &IdedExpr) -> Vec<Self> {
        match &expression.expr {
            Expr::Call(call) if call.func_name == operators::LOGICAL_AND => {
                call.args.iter().flat_map(Self::required_by).take(MAX_TERMS).collect()
            }
            other => Self::of(other).into_iter().collect(),
        }
    }

    fn of(expression: &Expr) -> Option<Self> {
        let Expr::Call(call) = expression else { return None };
        let operands = Vec::from_iter(call.target.as_deref().into_iter().chain(&call.args));
        let (field, literals) = match (call.func_name.as_str(), &operands[..]) {
            (operators::IN, [field, IdedExpr { expr: Expr::List(list), .. }]) => {
                (field, list.elements.iter().map(literal).collect::<Option<_>>()?)
            }
            (operators::EQUALS, [first, field]) if literal(first).is_some() => {
                (field, [literal(first)?].into())
            }
            (_, [field, second]) => (field, [literal(second)?].into()),
            _ => return None,
        };
        let test: Test = match call.func_name.as_str() {
            operators::EQUALS | operators::IN => |a, b| Some(compare(a, b)?.is_eq()),
            operators::NOT_EQUALS => |a, b| Some(compare(a, b)?.is_ne()),
            operators::LESS => |a, b| Some(compare(a, b)?.is_lt()),
            operators::LESS_EQUALS => |a, b| Some(compare(a, b)?.is_le()),
            operators::GREATER => |a, b| Some(compare(a, b)?.is_gt()),
            operators::GREATER_EQUALS => |a, b| Some(compare(a, b)?.is_ge()),
            "startsWith" => |a, b| Some(a.as_str()?.starts_with(b.as_str()?)),
            "endsWith" => |a, b| Some(a.as_str()?.ends_with(b.as_str()?)),
            "contains" => |a, b| Some(a.as_str()?.contains(b.as_str()?)),
            _ => return None,
        };
        Some(Self { path: path(field)?, test, literals })
    }

    pub fn rules_out(&self, object: &Document) -> bool {
        object.scalar(&self.path).is_some_and(|field| {
            self.literals.iter().all(|literal| (self.test)(&field, literal) == Some(false))
        })
    }
}

/// The path in `object.a.b` or `object.?a.b.orValue('')`.
fn path(field: &IdedExpr) -> Option<Box<[String]>> {
    let (field, has_default) = match &field.expr {
        Expr::Call(call) if call.func_name == "orValue" => {
            literal(call.args.first()?)?;
            (call.target.as_deref()?, true)
        }
        _ => (field, false),
    };
    let path = ObjectPath::of(&field.expr)?;
    (!path.is_test && path.is_optional == has_default)
        .then(|| path.names.into_iter().map(String::from).collect())
}

fn literal(expression: &IdedExpr) -> Option<Value> {
    match &expression.expr {
        Expr::Literal(LiteralValue::String(text)) => Some(text.inner().into()),
        Expr::Literal(LiteralValue::Int(number)) => Some((*number.inner()).into()),
        Expr::Literal(LiteralValue::Boolean(truth)) => Some((*truth.inner()).into()),
        _ => None,
    }
}

fn compare(a: &Value, b: &Value) -> Option<Ordering> {
    match (a, b) {
        (Value::String(a), Value::String(b)) => Some(a.cmp(b)),
        (Value::Bool(a), Value::Bool(b)) => Some(a.cmp(b)),
        _ => Some(a.as_i64()?.cmp(&b.as_i64()?)),
    }
}
