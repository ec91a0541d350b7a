//! Finds the values that a path names, within a budget.

use std::cmp::Ordering;

use serde_json::Value;

use super::{
    Error,
    syntax::{Operand, Operator, Path, Predicate, Step},
};

/// Enough to search a list of 100,000 Pods with `..`.
pub(super) const DEFAULT_BUDGET: usize = 1 << 26;
const BYTES_PER_UNIT: usize = 64;

impl Path {
    /// The values at this path. A missing member adds none.
    ///
    /// # Errors
    ///
    /// As in kubectl, if the path does not fit the value: an index is out of bounds, something
    /// other than a list is indexed or filtered, or a filter compares different types. Also if the
    /// search takes too many steps.
    pub fn find<'v>(&self, root: &'v Value) -> Result<Vec<&'v Value>, Error> {
        Search::strict(DEFAULT_BUDGET).find(self, root)
    }

    /// Like [`find`](Self::find), but skips the parts of the value that the path does not fit.
    ///
    /// # Errors
    ///
    /// If the search takes too many steps.
    pub fn find_lenient<'v>(&self, root: &'v Value) -> Result<Vec<&'v Value>, Error> {
        Search::lenient(DEFAULT_BUDGET).find(self, root)
    }
}

/// Any number of lookups that share one budget. A unit of it is one value or 64 bytes of text.
pub(crate) struct Search<'v> {
    budget: usize,
    /// Whether it is an error that a path does not fit a value.
    strict: bool,
    /// The values that filters read in the items that passed them.
    pub operands: Vec<&'v Value>,
}

impl<'v> Search<'v> {
    pub fn strict(budget: usize) -> Self {
        Self { budget, strict: true, operands: Vec::new() }
    }

    pub fn lenient(budget: usize) -> Self {
        Self { strict: false, ..Self::strict(budget) }
    }

    pub fn find(&mut self, path: &Path, root: &'v Value) -> Result<Vec<&'v Value>, Error> {
        path.0.iter().try_fold(vec![root], |values, step| self.take(step, &values))
    }

    /// Like [`find`](Self::find), but a name after a list is that member of each of its items.
    pub fn find_through_lists(
        &mut self,
        path: &Path,
        root: &'v Value,
    ) -> Result<Vec<&'v Value>, Error> {
        let (mut values, mut has_items) = (vec![root], false);
        for step in &path.0 {
            let names =
                selectors(step).iter().filter(|it| matches!(it, Step::Member(_) | Step::Dotted(_)));
            let mut found = self.take(step, &values)?;
            for name in names.filter(|_| !has_items) {
                let mut items = values.iter().filter_map(|value| value.as_array()).flatten();
                items.try_for_each(|item| self.select(name, item, &mut found))?;
            }
            // What `..` finds has the items of each list already.
            (values, has_items) = (found, *step == Step::Descendants);
        }
        Ok(values)
    }

    fn take(&mut self, step: &Step, values: &[&'v Value]) -> Result<Vec<&'v Value>, Error> {
        let mut found = Vec::new();
        // kubectl lists all results of a union's first selector, then those of its second.
        for selector in selectors(step) {
            values.iter().try_for_each(|value| self.select(selector, value, &mut found))?;
        }
        Ok(found)
    }

    pub(super) fn spend(&mut self, values: usize, bytes: usize) -> Result<(), Error> {
        let left = self.budget.checked_sub(values + bytes / BYTES_PER_UNIT);
        self.budget = left.unwrap_or(0);
        left.map(drop).ok_or_else(|| Error("the path takes too many steps to evaluate".into()))
    }

    fn mismatch(&self, message: impl FnOnce() -> String) -> Result<(), Error> {
        if self.strict { Err(Error(message())) } else { Ok(()) }
    }

    fn select(
        &mut self,
        step: &Step,
        value: &'v Value,
        found: &mut Vec<&'v Value>,
    ) -> Result<(), Error> {
        self.spend(1, 0)?;
        match (step, value) {
            (Step::Member(name), _) => {
                self.spend(0, name.len())?;
                found.extend(value.get(name));
            }
            (Step::Dotted(name), _) => found.extend(self.dotted(name, value)?),
            (Step::Every, _) => self.add(children(value), found)?,
            (Step::Descendants, _) => {
                // kubectl leaves out the values in which a next step could find nothing.
                let has_text = value.as_str().is_some_and(|text| !text.is_empty());
                found.extend((has_text || children(value).next().is_some()).then_some(value));
                children(value).try_for_each(|child| self.select(step, child, found))?;
            }
            (Step::Item(index), Value::Array(items)) => found.extend(self.item(*index, items)?),
            (Step::EmptyBrackets, Value::Array(items)) => found.extend(self.item(0, items)?),
            (Step::Slice { start, end, stride }, Value::Array(items)) => {
                let slice = self.slice(*start, *end, items)?;
                self.add(slice.iter().step_by(*stride), found)?;
            }
            (Step::Filter(predicate), Value::Array(items)) => {
                for item in items {
                    let earlier = self.operands.len();
                    match self.holds(predicate, item)? {
                        true => found.push(item),
                        false => self.operands.truncate(earlier),
                    }
                }
            }
            (_, Value::Null) => {}
            _ => {
                self.mismatch(|| format!("[{step}] needs a list, but found {}", type_of(value)))?
            }
        }
        Ok(())
    }

    fn add(
        &mut self,
        mut values: impl Iterator<Item = &'v Value>,
        found: &mut Vec<&'v Value>,
    ) -> Result<(), Error> {
        values.try_for_each(|value| self.spend(1, 0).map(|()| found.push(value)))
    }

    /// The member with this name, or else the nested members whose names, joined by dots, spell it.
    fn dotted(&mut self, name: &str, value: &'v Value) -> Result<Option<&'v Value>, Error> {
        let Some(members) = value.as_object() else { return Ok(None) };
        self.spend(1, name.len())?;
        if let Some(member) = members.get(name) {
            return Ok(Some(member));
        }
        for (dot, _) in name.match_indices('.') {
            self.spend(1, dot)?;
            if let Some(outer) = members.get(&name[..dot])
                && let Some(inner) = self.dotted(&name[dot + 1..], outer)?
            {
                return Ok(Some(inner));
            }
        }
        Ok(None)
    }

    fn item(&self, index: i128, items: &'v [Value]) -> Result<Option<&'v Value>, Error> {
        let item = usize::try_from(from_start(index, items)).ok().and_then(|at| items.get(at));
        if item.is_none() {
            self.mismatch(|| format!("index {index} is outside a list of {}", items.len()))?;
        }
        Ok(item)
    }

    fn slice(
        &self,
        start: Option<i128>,
        end: Option<i128>,
        items: &'v [Value],
    ) -> Result<&'v [Value], Error> {
        let length = items.len() as i128;
        let [start, end] =
            [start.unwrap_or(0), end.unwrap_or(length)].map(|i| from_start(i, items));
        if start != end && (start < 0 || start > end || end > length) {
            self.mismatch(|| format!("the slice {start}:{end} is outside a list of {length}"))?;
        }
        let [start, end] = [start, end].map(|index| index.clamp(0, length) as usize);
        Ok(items.get(start..end).unwrap_or_default())
    }

    fn holds(&mut self, predicate: &Predicate, item: &'v Value) -> Result<bool, Error> {
        self.spend(1, 0)?;
        match predicate {
            Predicate::Exists(path) => {
                let strict = std::mem::replace(&mut self.strict, false);
                let found = self.read(path, item);
                self.strict = strict;
                Ok(!found?.is_empty())
            }
            Predicate::Compare(left, operator, right) => {
                match (self.operand(left, item)?, self.operand(right, item)?) {
                    (Some(left), Some(right)) => self.compare(left, *operator, right),
                    _ => Ok(false),
                }
            }
            Predicate::Not(inner) => Ok(!self.holds(inner, item)?),
            Predicate::All(all) => {
                all.iter().try_fold(true, |so_far, next| Ok(so_far && self.holds(next, item)?))
            }
            Predicate::Any(any) => {
                any.iter().try_fold(false, |so_far, next| Ok(so_far || self.holds(next, item)?))
            }
        }
    }

    fn read(&mut self, path: &Path, item: &'v Value) -> Result<Vec<&'v Value>, Error> {
        let found = self.find(path, item)?;
        self.operands.extend(&found);
        Ok(found)
    }

    fn operand<'a>(
        &mut self,
        operand: &'a Operand,
        item: &'v Value,
    ) -> Result<Option<&'a Value>, Error>
    where
        'v: 'a,
    {
        match operand {
            Operand::Literal(value) => Ok(Some(value)),
            Operand::Path(path) => match self.read(path, item)?[..] {
                [] => Ok(None),
                [value] => Ok(Some(value)),
                _ => {
                    self.mismatch(|| format!("{path} has several values to compare")).map(|()| None)
                }
            },
        }
    }

    fn compare(&mut self, left: &Value, operator: Operator, right: &Value) -> Result<bool, Error> {
        self.spend(0, left.as_str().map_or(0, str::len))?;
        let is_equality = matches!(operator, Operator::Equal | Operator::NotEqual);
        let order = match (left, right) {
            (Value::String(left), Value::String(right)) => Some(left.cmp(right)),
            (Value::Number(left), Value::Number(right)) => {
                match left.as_i64().zip(right.as_i64()) {
                    Some((left, right)) => Some(left.cmp(&right)),
                    None => left.as_f64().partial_cmp(&right.as_f64()),
                }
            }
            (Value::Bool(left), Value::Bool(right)) if is_equality => Some(left.cmp(right)),
            (Value::Null, _) | (_, Value::Null) if is_equality => {
                (left.is_null() && right.is_null()).then_some(Ordering::Equal)
            }
            _ => {
                self.mismatch(|| {
                    format!("cannot compare {} with {}", type_of(left), type_of(right))
                })?;
                None
            }
        };
        Ok(order.map_or(operator == Operator::NotEqual, |order| match operator {
            Operator::Equal => order.is_eq(),
            Operator::NotEqual => order.is_ne(),
            Operator::LessOrEqual => order.is_le(),
            Operator::GreaterOrEqual => order.is_ge(),
            Operator::Less => order.is_lt(),
            Operator::Greater => order.is_gt(),
        }))
    }
}

fn selectors(step: &Step) -> &[Step] {
    match step {
        Step::Union(selectors) => selectors,
        _ => std::slice::from_ref(step),
    }
}

fn from_start(index: i128, items: &[Value]) -> i128 {
    if index < 0 { index + items.len() as i128 } else { index }
}

fn children(value: &Value) -> impl Iterator<Item = &Value> {
    let members = value.as_object().into_iter().flat_map(|members| members.values());
    members.chain(value.as_array().into_iter().flatten())
}

/// Errors name a value's type, and never the value, which may be a Secret's.
fn type_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "a boolean",
        Value::Number(_) => "a number",
        Value::String(_) => "a string",
        Value::Array(_) => "a list",
        Value::Object(_) => "a map",
    }
}
