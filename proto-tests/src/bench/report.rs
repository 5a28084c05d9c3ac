//! Figures, from the part that measures them to the tables and the chart.

use super::{ENGINES, PARTS, chart, title};
use crate::lab::{self, Engine};
use std::path::PathBuf;
use std::{fmt, fs};

/// The table that sets the engines side by side.
const VERSUS: &str = "versus";
const CHART: &str = "performance.svg";

#[derive(Clone, Copy)]
pub struct Value {
    pub number: f64,
    /// The run was stopped, so the true value is higher.
    pub capped: bool,
}

impl Value {
    pub fn exact(number: f64) -> Self {
        Self::capped(number, false)
    }

    pub fn capped(number: f64, capped: bool) -> Self {
        Self { number, capped }
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bound = if self.capped { "more than " } else { "" };
        write!(f, "{bound}{}", grouped(self.number))
    }
}

/// Three significant digits or a whole number, with commas between thousands.
pub fn grouped(number: f64) -> String {
    if number.fract() != 0.0 && number < 100.0 {
        return format!("{number:.*}", if number < 10.0 { 2 } else { 1 });
    }
    let digits = format!("{number:.0}");
    let groups = digits.as_bytes().rchunks(3).rev();
    let groups: Vec<_> = groups.map(String::from_utf8_lossy).collect();
    groups.join(",")
}

pub struct Figure {
    table: String,
    row: String,
    column: String,
    value: Value,
}

impl Figure {
    pub fn new(table: &str, row: &str, column: &str, value: Value) -> Self {
        let [table, row, column] = [table, row, column].map(String::from);
        Self {
            table,
            row,
            column,
            value,
        }
    }

    fn parse(line: &str) -> Self {
        let [table, row, column, value] = line.split(" | ").collect::<Vec<_>>()[..] else {
            panic!("{line:?} is no figure");
        };
        let number = value.trim_start_matches('>').parse().unwrap();
        let value = Value::capped(number, value.starts_with('>'));
        Self::new(table, row, column, value)
    }
}

impl fmt::Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bound = if self.value.capped { ">" } else { "" };
        write!(f, "{} | {} | {} | ", self.table, self.row, self.column)?;
        write!(f, "{bound}{:.3}", self.value.number)
    }
}

pub(super) fn record(table: &str, row: &str, column: &str, number: f64) {
    lab::figure(Figure::new(table, row, column, Value::exact(number)));
}

pub(super) fn compare(row: &str, engine: Engine, value: Value) {
    lab::figure(Figure::new(VERSUS, row, title(engine), value));
}

/// Where the lab leaves a scenario's figures.
fn fresh() -> PathBuf {
    lab::target().join("lab/bench/figures.txt")
}

fn kept(name: &str) -> PathBuf {
    let directory = lab::target().join("bench");
    fs::create_dir_all(&directory).unwrap();
    directory.join(name)
}

/// For a part that runs outside the lab.
pub(super) fn leave(figures: impl Iterator<Item = Figure>) {
    let text: String = figures.map(|figure| format!("{figure}\n")).collect();
    print!("{text}");
    fs::create_dir_all(fresh().parent().unwrap()).unwrap();
    fs::write(fresh(), text).unwrap();
}

/// Replaces a part's results with the figures that it has just left, which may be none.
pub fn keep(part: &str) {
    let figures = fs::read(fresh()).unwrap_or_default();
    let _ = fs::remove_file(fresh());
    fs::write(kept(&format!("{part}.txt")), figures).unwrap();
}

pub(super) struct Table {
    name: String,
    pub columns: Vec<String>,
    pub rows: Vec<(String, Vec<Option<Value>>)>,
}

fn distinct<'a>(names: impl Iterator<Item = &'a String>) -> Vec<String> {
    let mut seen = std::collections::BTreeSet::new();
    names.filter(|name| seen.insert(*name)).cloned().collect()
}

fn tables() -> Vec<Table> {
    let read = |name| fs::read_to_string(kept(&format!("{name}.txt"))).unwrap_or_default();
    let text = PARTS.map(|part| read(part.name)).concat();
    let figures: Vec<_> = text.lines().map(Figure::parse).collect();
    let table = |name: String| {
        let own = || figures.iter().filter(|it| it.table == name);
        let columns = match name.as_str() {
            VERSUS => ENGINES.map(|engine| title(engine).to_owned()).into(),
            _ => distinct(own().map(|it| &it.column)),
        };
        let row = |row: String| {
            let cell = |column: &String| own().find(|it| it.row == row && it.column == *column);
            let cells = columns.iter().map(|it| Some(cell(it)?.value)).collect();
            (row, cells)
        };
        let rows = distinct(own().map(|it| &it.row));
        let rows = rows.into_iter().map(row).collect();
        Table {
            name,
            columns,
            rows,
        }
    };
    let names = distinct(figures.iter().map(|it| &it.table));
    names.into_iter().map(table).collect()
}

/// How many times better ikeep is than the better peer. Only of a rate is more better.
fn lead(row: &str, cells: &[Option<Value>]) -> Option<Value> {
    let (ours, peers) = cells.split_first()?;
    let ours = ours.filter(|it| !it.capped)?.number;
    let over = |peer: &Value| match row.ends_with("/s") {
        true => Value::exact(ours / peer.number),
        false => Value::capped(peer.number / ours, peer.capped),
    };
    let leads = peers.iter().flatten().map(over);
    leads.min_by(|one, other| one.number.total_cmp(&other.number))
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let versus = self.name == VERSUS;
        let mut columns = self.columns.clone();
        columns.extend(versus.then(|| "ikeep's lead, times".into()));
        writeln!(f, "| | {} |", columns.join(" | "))?;
        writeln!(f, "| --- |{}", " ---: |".repeat(columns.len()))?;
        for (row, cells) in &self.rows {
            let all = (cells.iter().copied()).chain(versus.then(|| lead(row, cells)));
            let texts = all.map(|cell| cell.map(|it| it.to_string()).unwrap_or_default());
            writeln!(f, "| {row} | {} |", texts.collect::<Vec<_>>().join(" | "))?;
        }
        Ok(())
    }
}

/// Writes the chart and the tables from every part's latest results, and returns the tables.
pub fn draw_up() -> String {
    let tables = tables();
    if let Some(versus) = tables.iter().find(|table| table.name == VERSUS) {
        fs::write(kept(CHART), chart::draw(versus)).unwrap();
    }
    let section = |table: &Table| format!("## {}\n\n{table}\n", table.name);
    let text: String = tables.iter().map(section).collect();
    fs::write(kept("results.md"), &text).unwrap();
    text
}

/// Puts the chart in docs/, and each table between its two comments in docs/performance.md.
pub fn publish() {
    draw_up();
    let docs = lab::checkout().join("docs");
    fs::copy(kept(CHART), docs.join(CHART)).unwrap();
    let mut page = fs::read_to_string(docs.join("performance.md")).unwrap();
    for table in tables() {
        let opening = format!("<!-- {} -->\n", table.name);
        let start = page.find(&opening).expect(&opening) + opening.len();
        let end = start + page[start..].find("<!-- end -->").unwrap();
        page.replace_range(start..end, &format!("\n{table}\n"));
    }
    fs::write(docs.join("performance.md"), page).unwrap();
}
