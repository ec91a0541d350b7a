//! Tables for the terminal and in Markdown.

use super::figures::{Column, Line, Table};

pub fn plain(table: &Table) -> String {
    let mut text = format!("  {}\n", table.workload);
    for line in &table.lines {
        let sides = table.columns.iter().zip(line.cells()).filter(|(_, cell)| !cell.is_empty());
        let mut parts: Vec<_> = sides.map(|(column, cell)| format!("{column} {cell}")).collect();
        parts.extend([line.ratio(Column::Reference), limit(line, "limit ")]);
        parts.retain(|part| !part.is_empty());
        text += &format!("    {}: {}\n", line.label, parts.join(" | "));
    }
    text
}

/// The limit's figure, and how the subject compares with it. Empty if it has none.
fn limit(line: &Line, prefix: &str) -> String {
    match (&line.cells()[Column::Limit as usize], line.ratio(Column::Limit)) {
        (cell, _) if cell.is_empty() => String::new(),
        (cell, ratio) if ratio.is_empty() => format!("{prefix}{cell}"),
        (cell, ratio) => format!("{prefix}{cell}; the gateway: {ratio}"),
    }
}

pub fn markdown(tables: &[Table]) -> String {
    let mut text = "![The gateway beside the apiserver](performance.svg)\n".to_owned();
    for group in tables.chunk_by(|a, b| a.columns == b.columns) {
        let [reference, subject] = &group[0].columns;
        let has_limit = group[0].is_beside_apiserver();
        let mut row = |cells: [&str; 6]| {
            text += &format!("\n| {} |", cells[..5 + usize::from(has_limit)].join(" | "));
        };
        row(["Workload", "Measure", reference, subject, "Ratio", "The limit"]);
        row(["---"; 6]);
        for table in group {
            let mut workload = format!("{} (`{}`)", table.workload, table.row);
            for line in &table.lines {
                let (first, [reference, subject, _]) =
                    (std::mem::take(&mut workload), line.cells());
                let ratio = line.ratio(Column::Reference);
                row([&first, &line.label, &reference, &subject, &ratio, &limit(line, "")]);
            }
        }
        text += "\n";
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
