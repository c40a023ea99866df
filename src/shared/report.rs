//! Tables for standard output, in the four formats that every report offers.

use std::io::{self, Write};

use anyhow::Result;
use bytesize::ByteSize;
use clap::ValueEnum;
use serde_json::{Value, json};

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    Table,
    Csv,
    Json,
    Md,
}

#[derive(Debug, Clone)]
pub enum Cell {
    Text(String),
    Count(u64),
    /// With a unit for people, and a plain count for programs.
    Bytes(u64),
    Decimal(f64),
    Flag(bool),
    Empty,
}

pub struct Table {
    pub columns: Vec<&'static str>,
    pub rows: Vec<Vec<Cell>>,
}

impl Cell {
    pub fn text(text: impl Into<String>) -> Self {
        Self::Text(text.into())
    }

    pub fn count(count: usize) -> Self {
        Self::Count(count as u64)
    }

    fn show(&self, format: Format) -> String {
        match (self, format) {
            // A spreadsheet would run it as a formula.
            (Self::Text(text), Format::Csv)
                if text.starts_with(['=', '+', '-', '@', '\t', '\r']) =>
            {
                format!("'{text}")
            }
            (Self::Text(text), Format::Csv) => text.clone(),
            (Self::Text(text), Format::Md) => {
                let escape = |c| ["|<[*`\\".contains(c).then_some('\\'), Some(c)];
                text.replace(char::is_control, " ").chars().flat_map(escape).flatten().collect()
            }
            (Self::Text(text), _) => text.replace(char::is_control, " "),
            (Self::Count(count), _) | (Self::Bytes(count), Format::Csv) => count.to_string(),
            (Self::Bytes(bytes), _) => ByteSize(*bytes).to_string(),
            (Self::Decimal(number), _) => format!("{number:.2}"),
            (Self::Flag(is_set), _) => if *is_set { "yes" } else { "no" }.into(),
            (Self::Empty, _) => String::new(),
        }
    }

    fn json(&self) -> Value {
        match self {
            Self::Text(text) => json!(text),
            Self::Count(count) | Self::Bytes(count) => json!(count),
            Self::Decimal(number) => json!(number),
            Self::Flag(is_set) => json!(is_set),
            Self::Empty => Value::Null,
        }
    }
}

impl Table {
    /// An object for each row.
    pub fn json(&self) -> Value {
        let object = |row: &Vec<Cell>| {
            self.columns.iter().copied().zip(row.iter().map(Cell::json)).collect::<Value>()
        };
        self.rows.iter().map(object).collect()
    }

    pub fn print(&self, format: Format) -> Result<()> {
        let header = self.columns.iter().map(|&name| name.to_owned()).collect();
        let body = self.rows.iter().map(|row| row.iter().map(|cell| cell.show(format)).collect());
        let lines: Vec<Vec<String>> = std::iter::once(header).chain(body).collect();
        match format {
            Format::Json => print_json(&self.json()),
            Format::Csv => {
                let mut csv = csv::Writer::from_writer(Vec::new());
                lines.iter().try_for_each(|line| csv.write_record(line))?;
                print(&String::from_utf8(csv.into_inner()?)?)
            }
            Format::Table | Format::Md => print(&self.align(lines, format)),
        }
    }

    fn align(&self, mut lines: Vec<Vec<String>>, format: Format) -> String {
        let columns = 0..self.columns.len();
        let width = |column: usize| {
            lines.iter().map(|line| line[column].chars().count()).fold(3, usize::max)
        };
        let is_text =
            |column: usize| self.rows.iter().any(|row| matches!(row[column], Cell::Text(_)));
        let layout: Vec<_> = columns.map(|column| (width(column), is_text(column))).collect();
        if format == Format::Md {
            let rule = |&(width, is_text): &(usize, bool)| {
                "-".repeat(width - 1) + if is_text { "-" } else { ":" }
            };
            lines.insert(1, layout.iter().map(rule).collect());
        }
        let draw = |line: &Vec<String>| {
            let pad = |(cell, &(width, is_text)): (&String, &(usize, bool))| {
                if is_text { format!("{cell:<width$}") } else { format!("{cell:>width$}") }
            };
            let cells: Vec<_> = line.iter().zip(&layout).map(pad).collect();
            match format {
                Format::Md => format!("| {} |\n", cells.join(" | ")),
                _ => format!("{}\n", cells.join("  ").trim_end()),
            }
        };
        lines.iter().map(draw).collect()
    }
}

pub fn print_json(value: &Value) -> Result<()> {
    print(&format!("{value:#}\n"))
}

/// Unlike `print!`, does not panic when the reader has gone.
pub fn print(text: &str) -> Result<()> {
    let mut out = io::stdout().lock();
    Ok(out.write_all(text.as_bytes()).and_then(|()| out.flush())?)
}

/// Adds the fields of one JSON object to another.
pub fn merge(object: &mut Value, more: Value) {
    if let (Value::Object(object), Value::Object(more)) = (object, more) {
        object.extend(more);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_stays_text() {
        assert_eq!(Cell::text("=1+1").show(Format::Csv), "'=1+1");
        assert_eq!(Cell::text("a|<b>\nc").show(Format::Md), r"a\|\<b> c");
    }
}
