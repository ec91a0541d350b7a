//! A pair of bars for the first measure of each row that compares the gateway with the apiserver.

use super::{
    figures::{Column, Line, Table},
    numbers::percentile,
};

const WIDTH: f64 = 900.0;
const MARGIN: f64 = 20.0;
const BARS_LEFT: f64 = 290.0;
const MAX_BAR_WIDTH: f64 = 290.0;
const BAR_HEIGHT: f64 = 13.0;
const LINE_HEIGHT: f64 = 38.0;
const INK: &str = "#1f2328";
const FAINT: &str = "#59636e";
const BARS: [&str; 2] = ["#afb8c1", "#2f81f7"];

/// It brings its own background, so it reads the same on a light page and on a dark one.
pub fn svg(tables: &[Table]) -> String {
    let mut chart = Chart { elements: String::new(), top: MARGIN };
    let caption = "Shorter is better. Each pair has its own scale; a thin line spans the rounds.";
    chart.text(MARGIN, 10.0, FAINT, "", caption);
    chart.top += 20.0;
    for table in tables.iter().filter(|table| table.is_beside_apiserver()) {
        if let Some(line) = table.lines.first() {
            chart.text(
                MARGIN,
                20.0,
                INK,
                r#"font-weight="bold""#,
                &table.workload.replace('`', ""),
            );
            chart.top += 28.0;
            chart.pair(table, line);
        }
    }
    let (elements, height) = (chart.elements, chart.top + MARGIN / 2.0);
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" font-family="Helvetica, Arial, sans-serif" font-size="12">
<title>Watchgate's benchmark</title>
<rect width="{WIDTH}" height="{height}" rx="8" fill="#f6f8fa"/>
{elements}</svg>
"##
    )
}

struct Chart {
    elements: String,
    top: f64,
}

impl Chart {
    fn pair(&mut self, table: &Table, line: &Line) {
        self.text(MARGIN, 18.0, INK, "", &line.label);
        let highest = line.samples[..2].iter().flatten().copied().fold(f64::MIN_POSITIVE, f64::max);
        let length = |value: f64| (value.max(0.0) / highest * MAX_BAR_WIDTH).max(1.0);
        for (side, (name, samples)) in table.columns.iter().zip(&line.samples).enumerate() {
            let [low, median, high] = [0.0, 0.5, 1.0].map(|share| percentile(samples, share));
            let y = side as f64 * (BAR_HEIGHT + 2.0);
            self.rectangle(BARS_LEFT, y, length(median), BAR_HEIGHT, BARS[side]);
            self.rectangle(BARS_LEFT + length(low), y + 6.0, length(high) - length(low), 1.0, INK);
            let label = format!("{}, {name}", line.quantity(median));
            self.text(BARS_LEFT + length(high) + 6.0, y + 11.0, FAINT, "", &label);
        }
        let attributes = r#"text-anchor="end" font-weight="bold""#;
        self.text(WIDTH - MARGIN, 18.0, INK, attributes, &line.ratio(Column::Reference));
        self.top += LINE_HEIGHT;
    }

    fn rectangle(&mut self, x: f64, y: f64, width: f64, height: f64, fill: &str) {
        let y = self.top + y;
        self.elements += &format!(
            "<rect x=\"{x:.1}\" y=\"{y}\" width=\"{width:.1}\" height=\"{height}\" fill=\"{fill}\"/>\n"
        );
    }

    fn text(&mut self, x: f64, y: f64, fill: &str, attributes: &str, text: &str) {
        let (y, text) =
            (self.top + y, text.replace('`', "").replace('&', "&amp;").replace('<', "&lt;"));
        self.elements +=
            &format!("<text x=\"{x:.1}\" y=\"{y}\" fill=\"{fill}\" {attributes}>{text}</text>\n");
    }
}
