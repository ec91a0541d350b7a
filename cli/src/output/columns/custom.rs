//! Columns that are given by a path: a CRD's printer columns, and `-o custom-columns`.

use anyhow::{Context, Result, bail};
use serde_json::Value;
use watchgate_proto::v1 as pb;
use watchgate_server::jsonpath::{self, Path};

use super::{NONE, Row, UNKNOWN, join};

pub struct PrinterColumn {
    definition: pb::PrinterColumn,
    path: Path,
}

impl PrinterColumn {
    pub fn new(definition: pb::PrinterColumn) -> Result<Self> {
        let pb::PrinterColumn { name, json_path, .. } = &definition;
        if json_path.is_empty() {
            bail!("{name}, as the gateway may not list CustomResourceDefinitions");
        }
        Ok(Self { path: json_path.parse().context(name.clone())?, definition })
    }

    /// The cell is empty unless the path's first match has the column's type.
    pub fn fill(&self, row: &mut Row, object: &Value) {
        let found = self.path.find(object).unwrap_or_default();
        let cell = found.first().and_then(|value| match (&*self.definition.r#type, value) {
            ("string", _) | ("boolean", Value::Bool(_)) => Some(jsonpath::text(value).into()),
            ("integer", Value::Number(number)) => {
                Some(number.as_i64().or(number.as_f64().map(|it| it as i64))?.to_string())
            }
            ("number", Value::Number(_)) => Some(jsonpath::text(value).into()),
            ("date", Value::String(text)) if text.is_empty() => Some(UNKNOWN.into()),
            ("date", Value::String(_)) => Some(row.since(value).unwrap_or("<invalid>".into())),
            _ => None,
        });
        let (header, cell) = (self.definition.name.to_uppercase(), cell.unwrap_or_default());
        if self.definition.priority == 0 { row.add(&header, cell) } else { row.wide(&header, cell) }
    }
}

#[derive(Clone)]
pub struct CustomColumn {
    pub header: String,
    path: Path,
}

impl CustomColumn {
    /// `HEADER:PATH,HEADER:PATH`.
    pub fn parse_list(list: &str) -> Result<Vec<Self>> {
        let parse = |column: &str| {
            Self::new(
                column.split_once(':').with_context(|| format!("{column:?} is not HEADER:PATH"))?,
            )
        };
        jsonpath::split(list, ',').into_iter().map(parse).collect()
    }

    /// A line of headers, and a line of paths.
    pub fn parse_file(text: &str) -> Result<Vec<Self>> {
        let lines = text.trim().lines().map(|line| Vec::from_iter(line.split_whitespace()));
        match &Vec::from_iter(lines)[..] {
            [headers, paths] if headers.len() == paths.len() => {
                headers.iter().copied().zip(paths.iter().copied()).map(Self::new).collect()
            }
            _ => bail!("expected a line of headers, and a line with a path for each"),
        }
    }

    fn new((header, path): (&str, &str)) -> Result<Self> {
        Ok(Self { header: header.into(), path: path.parse()? })
    }

    pub fn fill(&self, row: &mut Row, object: &Value) -> Result<()> {
        let found =
            self.path.find(object).with_context(|| format!("the column {}", self.header))?;
        let cell =
            if found.is_empty() { NONE.into() } else { join(found.into_iter().map(as_in_go)) };
        // The user asked for this value, so it is not cut at its first line.
        row.cells.push((self.header.clone(), cell));
        Ok(())
    }
}

/// As Go's `%v` prints it: `map[a:b]`, `[a b]`.
fn as_in_go(value: &Value) -> String {
    match value {
        Value::Null => "<nil>".into(),
        Value::Array(items) => {
            format!("[{}]", Vec::from_iter(items.iter().map(as_in_go)).join(" "))
        }
        Value::Object(members) => {
            let mut members = Vec::from_iter(members);
            members.sort_by_key(|(key, _)| *key);
            let members = members.iter().map(|(key, value)| format!("{key}:{}", as_in_go(value)));
            format!("map[{}]", Vec::from_iter(members).join(" "))
        }
        _ => jsonpath::text(value).into(),
    }
}
