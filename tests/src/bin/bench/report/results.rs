//! The docs' figures. A JSON file keeps those of the rows that a run leaves out.

use std::{
    fs,
    io::ErrorKind,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

use super::{Table, chart, text};
use crate::rows::Row;

const START: &str = "<!-- results -->";
const END: &str = "<!-- /results -->";

pub struct Results {
    /// The three files, less their extensions.
    stem: PathBuf,
    tables: Vec<Table>,
}

impl Results {
    /// Fails now, rather than after minutes of measuring.
    pub fn open(folder: &Path) -> Result<Self> {
        let stem = folder.join("performance");
        let path = stem.with_extension("json");
        let tables = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            Err(error) => Err(anyhow::Error::from(error)),
            Ok(json) => serde_json::from_slice(&json).map_err(Into::into),
        };
        let tables = tables.with_context(|| format!("cannot read {}", path.display()))?;
        let results = Self { stem, tables };
        results.page().map(|_| results)
    }

    pub fn update(&mut self, table: Table) -> Result<()> {
        self.tables.retain(|old| old.row != table.row);
        self.tables.push(table);
        self.tables.sort_by_key(|table| Row::AS_PRESENTED.iter().position(|row| *row == table.row));
        self.write()
    }

    pub fn write(&self) -> Result<()> {
        let rows = self.tables.iter().map(serde_json::to_string).collect::<Result<Vec<_>, _>>()?;
        let json = format!("[\n{}\n]\n", rows.join(",\n"));
        for (extension, content) in
            [("json", json), ("svg", chart::svg(&self.tables)), ("md", self.page()?)]
        {
            let path = self.stem.with_extension(extension);
            fs::write(&path, content)
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(())
    }

    fn page(&self) -> Result<String> {
        let path = self.stem.with_extension("md");
        let page =
            fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?;
        let (before, after) = (page.split_once(START))
            .and_then(|(before, rest)| Some((before, rest.split_once(END)?.1)))
            .with_context(|| format!("{} needs {START}, then {END}", path.display()))?;
        Ok(format!("{before}{START}\n\n{}\n{END}{after}", text::markdown(&self.tables)))
    }
}
