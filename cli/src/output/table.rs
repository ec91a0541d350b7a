//! Aligns rows that arrive over time.

/// Rows are buffered to size the columns, but no more than this many.
const MAX_BUFFERED_ROWS: usize = 1000;
/// As in kubectl.
const MIN_WIDTH: usize = 3;

pub struct Table {
    widths: Vec<usize>,
    /// `None` once rows print as they come.
    held: Option<Vec<Vec<String>>>,
}

impl Table {
    pub fn new(header: Option<Vec<String>>) -> Self {
        let mut table = Self { widths: Vec::new(), held: Some(Vec::new()) };
        if let Some(header) = header {
            table.push(header);
        }
        table
    }

    /// Returns the lines that are ready to print.
    pub fn push(&mut self, row: Vec<String>) -> Vec<String> {
        self.fit(&row);
        let Some(held) = &mut self.held else { return vec![self.render(&row)] };
        held.push(row);
        if held.len() < MAX_BUFFERED_ROWS { Vec::new() } else { self.release() }
    }

    pub fn release(&mut self) -> Vec<String> {
        self.held.take().unwrap_or_default().iter().map(|row| self.render(row)).collect()
    }

    /// Widens the columns to hold this row.
    pub fn fit(&mut self, row: &[String]) {
        self.widths.resize(row.len(), MIN_WIDTH);
        for (width, cell) in self.widths.iter_mut().zip(row) {
            *width = cell.chars().count().max(*width);
        }
    }

    pub fn render(&self, row: &[String]) -> String {
        let pad = |(cell, width): (&String, &usize)| {
            cell.clone() + &" ".repeat(width.saturating_sub(cell.chars().count()))
        };
        row.iter().zip(&self.widths).map(pad).collect::<Vec<_>>().join("   ").trim_end().into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_rows_align_and_later_ones_do_not_wait() {
        let row = |cells: [&str; 2]| cells.map(String::from).to_vec();
        let mut table = Table::new(Some(row(["NAME", "AGE"])));
        assert!(table.push(row(["longer", "1s"])).is_empty());
        assert_eq!(table.release(), ["NAME     AGE", "longer   1s"]);
        assert_eq!(table.push(row(["a", "2s"])), ["a        2s"]);
    }
}
