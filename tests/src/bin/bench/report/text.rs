//! Tables for the terminal and in Markdown.

use super::figures::{Line, Table};

pub fn plain(table: &Table) -> String {
    let mut text = format!("  {}\n", table.workload);
    for line in &table.lines {
        let sides = table.columns.iter().zip(line.cells()).filter(|(_, cell)| !cell.is_empty());
        let mut parts: Vec<_> = sides.map(|(column, cell)| format!("{column} {cell}")).collect();
        parts.push(line.ratio());
        parts.extend(line.is_met().map(|_| format!("target {}: {}", line.goal(), line.verdict())));
        parts.retain(|part| !part.is_empty());
        text += &format!("    {}: {}\n", line.label, parts.join(" | "));
    }
    text
}

pub fn markdown(tables: &[Table]) -> String {
    let mut text = "![Bars for each measure that has a target](performance.svg)\n".to_owned();
    for group in tables.chunk_by(|a, b| a.columns == b.columns) {
        let [reference, subject] = &group[0].columns;
        let mut lines = group.iter().flat_map(|table| &table.lines);
        let width = if lines.any(|line| line.is_met().is_some()) { 7 } else { 5 };
        let head = ["Workload", "Measure", reference, subject, "Ratio", "Target", "Result"];
        text += &format!("\n| {} |\n|{}\n", head[..width].join(" | "), "---|".repeat(width));
        for table in group {
            let mut workload = format!("{} (`{}`)", table.workload, table.row);
            for line in &table.lines {
                let cells = cells(std::mem::take(&mut workload), line);
                text += &format!("| {} |\n", cells[..width].join(" | "));
            }
        }
    }
    text + &conditions(tables)
}

fn cells(workload: String, line: &Line) -> [String; 7] {
    let [reference, subject] = line.cells();
    let emphasis = if line.is_met() == Some(false) { "**" } else { "" };
    let result = format!("{emphasis}{}{emphasis}", line.verdict());
    [workload, line.label.clone(), reference, subject, line.ratio(), line.goal(), result]
}

/// Rows that were measured apart may have had different ones.
fn conditions(tables: &[Table]) -> String {
    let mut groups: Vec<(&str, Vec<String>)> = Vec::new();
    for table in tables {
        let row = format!("`{}`", table.row);
        match groups.iter_mut().find(|(conditions, _)| *conditions == table.conditions) {
            Some((_, rows)) => rows.push(row),
            None => groups.push((&table.conditions, vec![row])),
        }
    }
    let paragraph = |(conditions, rows): &(&str, Vec<String>)| match groups.len() {
        1 => format!("\n{conditions}\n"),
        _ => format!("\n{}: {conditions}\n", rows.join(", ")),
    };
    groups.iter().map(paragraph).collect()
}
