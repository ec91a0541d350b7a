//! `--sort-by`.

use std::{cmp::Ordering, str::FromStr};

use anyhow::{Context, Result, bail};
use serde_json::Value;
use watchgate_client::RawObject;
use watchgate_server::jsonpath::{self, Path};

#[derive(Clone)]
pub struct SortBy(Path);

impl FromStr for SortBy {
    type Err = jsonpath::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse().map(Self)
    }
}

impl SortBy {
    /// Objects that lack the value come first, and those with equal ones keep their order. With
    /// `within_kinds`, so do the kinds.
    pub fn sort(&self, objects: Vec<RawObject>, within_kinds: bool) -> Result<Vec<RawObject>> {
        let (Self(path), mut kinds, mut values) = (self, Vec::new(), Vec::new());
        for raw in &objects {
            let object: Value = raw.decode()?;
            let found = path.find(&object).with_context(|| format!("cannot sort by {path}"))?;
            let value = found.first().copied().cloned();
            if let Some(Value::Array(_) | Value::Object(_)) = value {
                bail!("cannot sort by {path}, which is a list or a map");
            }
            let kind = [object["apiVersion"].clone(), object["kind"].clone()];
            if within_kinds && kinds.last() != Some(&kind) {
                kinds.push(kind);
            }
            values.push((kinds.len(), value));
        }
        if !objects.is_empty() && values.iter().all(|(_, value)| value.is_none()) {
            bail!("cannot sort by {path}, which no object has");
        }
        let mut texts = values.iter().filter_map(|(_, value)| value.as_ref()?.as_str());
        let are_quantities = texts.all(|text| quantity(text).is_some());
        let keys = values.into_iter().map(|(kind, value)| (kind, Key::of(value, are_quantities)));
        let mut keyed = Vec::from_iter(keys.zip(objects));
        // Neither JSON nor `quantity` gives a NaN, so the order is total.
        keyed.sort_by(|(a, _), (b, _)| a.partial_cmp(b).unwrap_or(Ordering::Equal));
        Ok(keyed.into_iter().map(|(_, object)| object).collect())
    }
}

#[derive(PartialEq, PartialOrd)]
enum Key {
    Missing,
    Boolean(bool),
    Number(f64),
    Text(String),
}

impl Key {
    fn of(value: Option<Value>, is_quantity: bool) -> Self {
        match value {
            Some(Value::Bool(value)) => Self::Boolean(value),
            Some(Value::Number(number)) => number.as_f64().map_or(Self::Missing, Self::Number),
            Some(Value::String(text)) => match quantity(&text).filter(|_| is_quantity) {
                Some(amount) => Self::Number(amount),
                None => Self::Text(text),
            },
            _ => Self::Missing,
        }
    }
}

/// The amount of a Kubernetes quantity, such as `500m` or `2Gi`.
fn quantity(text: &str) -> Option<f64> {
    let number = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let position = |units: &str| units.split(',').position(|unit| unit == &text[number.len()..]);
    let scale = match position("n,u,m,,k,M,G,T,P,E") {
        Some(index) => 1000_f64.powi(index as i32 - 3),
        None => 1024_f64.powi(position("Ki,Mi,Gi,Ti,Pi,Ei")? as i32 + 1),
    };
    Some(number.parse::<f64>().ok()? * scale)
}
