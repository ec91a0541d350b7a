//! Turns objects into the lines of a table for each kind.

use anyhow::Result;
use jiff::Timestamp;
use kube::core::TypeMeta;
use serde_json::Value;
use watchgate_client::RawObject;

use super::{
    Summary, Table,
    columns::{Columns, CustomColumn, Row, labels, text},
    printable,
};

/// What the tables have beside their kinds' own columns.
pub struct Layout {
    pub headers: bool,
    /// For the kinds that have namespaces.
    pub namespace: bool,
    /// As a prefix of each name.
    pub kind: bool,
    pub wide: bool,
    pub label_columns: Vec<String>,
    pub show_labels: bool,
}

pub struct Tables {
    layout: Layout,
    sections: Vec<Section>,
    /// The section of the last line. A line of another needs that section's header first.
    current: Option<usize>,
    is_released: bool,
}

struct Section {
    /// `None` if it takes objects of any kind.
    kind: Option<TypeMeta>,
    columns: Columns,
    header: Vec<String>,
    table: Table,
}

impl Tables {
    pub fn new(layout: Layout) -> Self {
        Self { layout, sections: Vec::new(), current: None, is_released: false }
    }

    /// One table, with just these columns.
    pub fn with_custom_columns(layout: Layout, columns: Vec<CustomColumn>) -> Self {
        let mut tables = Self::new(layout);
        tables.add_section(None, Columns::Custom(columns));
        tables
    }

    /// The object's kind, if that has no columns yet.
    pub fn new_kind(&self, object: &RawObject) -> Option<TypeMeta> {
        Some(object.decode().unwrap_or_default()).filter(|kind| self.section_of(kind).is_none())
    }

    pub fn add_kind(&mut self, kind: TypeMeta, columns: Columns) {
        self.add_section(Some(kind), columns);
    }

    /// Adds the row of a watch's event, and returns the lines that are ready to print.
    pub fn push(&mut self, event: &str, object: &RawObject) -> Result<Vec<String>> {
        let (index, cells) = self.row(Some(event), object)?;
        let ready = self.sections[index].table.push(cells);
        Ok(self.with_header(index, ready))
    }

    /// The rows that `push` has held back. From now on it holds none.
    pub fn release(&mut self) -> Vec<String> {
        self.is_released = true;
        let indices = 0..self.sections.len();
        let release = |index: usize| {
            let held = self.sections[index].table.release();
            self.with_header(index, held)
        };
        indices.flat_map(release).collect()
    }

    /// All lines for the answer to a read.
    pub fn list(&mut self, objects: &[RawObject]) -> Result<Vec<String>> {
        if let ([], [Section { columns: Columns::Custom(columns), table, .. }]) =
            (objects, &mut self.sections[..])
        {
            // As in kubectl, only custom columns have a header without any row.
            let header = Vec::from_iter(columns.iter().map(|column| printable(&column.header)));
            table.fit(&header);
            return Ok(Vec::from_iter(self.layout.headers.then(|| table.render(&header))));
        }
        let rows: Vec<_> = objects.iter().map(|it| self.row(None, it)).collect::<Result<_>>()?;
        let render = |(index, cells): (usize, Vec<String>)| {
            let line = self.sections[index].table.render(&cells);
            self.with_header(index, vec![line])
        };
        Ok(rows.into_iter().flat_map(render).collect())
    }

    fn section_of(&self, kind: &TypeMeta) -> Option<usize> {
        self.sections.iter().position(|section| section.kind.as_ref().is_none_or(|it| it == kind))
    }

    fn add_section(&mut self, kind: Option<TypeMeta>, columns: Columns) -> usize {
        let mut table = Table::new(None);
        if self.is_released {
            table.release();
        }
        self.sections.push(Section { kind, columns, header: Vec::new(), table });
        self.sections.len() - 1
    }

    /// The object's section, which is widened to fit, and its cells.
    fn row(&mut self, event: Option<&str>, raw: &RawObject) -> Result<(usize, Vec<String>)> {
        // An object that is nested too deeply to decode still has a name.
        let object: Value = raw.decode().unwrap_or_default();
        let kind = raw.decode().unwrap_or_default();
        let index = self
            .section_of(&kind)
            .unwrap_or_else(|| self.add_section(Some(kind), Columns::GENERIC));
        let (layout, section) = (&self.layout, &mut self.sections[index]);
        let name = if layout.kind { Summary::of(raw).qualified_name } else { raw.name().into() };
        let mut row = Row::new(name, layout.wide, Timestamp::now());
        if let Some(event) = event.filter(|_| section.kind.is_some()) {
            // As wide as the widest event, so that the first change does not shift the table.
            row.add("EVENT", format!("{event:8}"));
        }
        if layout.namespace && !raw.namespace().is_empty() && section.kind.is_some() {
            row.add("NAMESPACE", raw.namespace());
        }
        section.columns.fill(&mut row, &object)?;
        for key in &layout.label_columns {
            let header = key.rsplit('/').next().unwrap_or(key).to_uppercase();
            row.add(&header, text(&object["metadata"]["labels"][key]));
        }
        if layout.show_labels {
            row.add("LABELS", labels(&object["metadata"]["labels"]));
        }
        let escape = |(header, cell): &(String, String)| (printable(header), printable(cell));
        let (header, cells): (Vec<_>, Vec<_>) = row.cells.iter().map(escape).unzip();
        if layout.headers {
            section.table.fit(&header);
        }
        section.table.fit(&cells);
        section.header = header;
        Ok((index, cells))
    }

    fn with_header(&mut self, index: usize, lines: Vec<String>) -> Vec<String> {
        if lines.is_empty() || !self.layout.headers || self.current == Some(index) {
            return lines;
        }
        let gap = self.current.replace(index).map(|_| String::new());
        let Section { header, table, .. } = &self.sections[index];
        gap.into_iter().chain([table.render(header)]).chain(lines).collect()
    }
}
