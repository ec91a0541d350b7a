//! Tables for the terminal and in Markdown.

use super::figures::Table;

pub fn plain(table: &Table) -> String {
    let mut text = format!("  {}\n", table.workload);
    for line in &table.lines {
        let sides = table.columns.iter().zip(line.cells()).filter(|(_, cell)| !cell.is_empty());
        let mut parts: Vec<_> = sides.map(|(column, cell)| format!("{column} {cell}")).collect();
        parts.push(table.ratio(line));
        parts.retain(|part| !part.is_empty());
        text += &format!("    {}: {}\n", line.label, parts.join(" | "));
    }
    text
}

pub fn markdown(tables: &[Table]) -> String {
    let mut text = "![The gateway beside the apiserver](performance.svg)\n".to_owned();
    for group in tables.chunk_by(|a, b| a.columns == b.columns) {
        let [reference, subject] = &group[0].columns;
        text += &format!("\n| Workload | Measure | {reference} | {subject} | Ratio |\n");
        text += "|---|---|---|---|---|\n";
        for table in group {
            let mut workload = format!("{} (`{}`)", table.workload, table.row);
            for line in &table.lines {
                let (first, cells) = (std::mem::take(&mut workload), line.cells().join(" | "));
                text +=
                    &format!("| {first} | {} | {cells} | {} |\n", line.label, table.ratio(line));
            }
        }
    }
    text + &conditions(tables)
}

/// The hardware and versions, which may differ between rows that were measured apart.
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
