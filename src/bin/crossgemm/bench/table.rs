//! A table of text, as people type it and spreadsheets save it.

use anyhow::{Result, bail, ensure};
use crossgemm_command::output;
use csv::StringRecord;

/// What a spreadsheet writes for a formula that failed. Any other `#` starts a comment line.
const FAILED_FORMULAS: [&str; 6] = ["#DIV/0!", "#N/A", "#NAME?", "#NUM!", "#REF!", "#VALUE!"];

const DELIMITERS: [u8; 3] = *b",;\t";

pub struct Table {
    names: Vec<String>,
    /// Each with the number of its line.
    pub rows: Vec<(u64, StringRecord)>,
}

impl Table {
    /// Reads the rows below the first one that names all the `needed` columns. Commas, semicolons
    /// or tabs separate the fields. It warns of what it leaves out and the writer may have meant.
    pub fn read(file: &[u8], needed: &[&str], optional: &[&[&str]]) -> Result<Self> {
        let text = decode(file);
        let lines: Vec<_> = text.lines().collect();
        let starts = std::iter::once(0).chain(text.match_indices('\n').map(|(at, _)| at + 1));
        let mut starts = Vec::from_iter(starts.zip(&lines).enumerate());
        // A header may start with `#` too, as NumPy's `savetxt` writes it, but a plain one wins.
        starts.sort_by_key(|(_, (_, line))| is_comment(line));
        let mut candidates = starts.into_iter().flat_map(|start| DELIMITERS.map(|it| (start, it)));
        let header = candidates.find_map(|((number, (start, line)), delimiter)| {
            line.find(delimiter as char)?;
            let cells = records(&text[start..], delimiter).next()?;
            let names_all = needed.iter().all(|name| cells.iter().any(|cell| key(cell) == *name));
            names_all.then(|| (number + cells.as_slice().matches('\n').count(), delimiter, cells))
        });
        let Some((above, delimiter, header)) = header else {
            bail!("no line names the columns {}", needed.join(", "))
        };
        let names = columns(&header, needed, optional)?;

        let is_row = |line: &str| line.matches(delimiter as char).count() + 1 >= names.len();
        // Other lines are blanked, not dropped, so that the rows keep their numbers.
        let mut body = "\n".repeat(above + 1);
        for (number, line) in (1..).zip(&lines).skip(above + 1) {
            if !is_comment(line) {
                body += line;
            } else if is_row(line) {
                warn(format!("line {number} is a comment; if it is a row, quote its first cell"));
            }
            body.push('\n');
        }
        // An open quote swallows the rest of the file, and so this last row.
        body += &(delimiter as char).to_string().repeat(names.len());

        let mut rows = Vec::new();
        for row in records(&body, delimiter) {
            // A record's position is that of the empty lines before it.
            let (line, byte) = row.position().map_or((0, 0), |at| (at.line(), at.byte() as usize));
            let line = line + body[byte..].bytes().take_while(|&byte| byte == b'\n').count() as u64;
            let (fields, columns) = (row.len(), names.len());
            let swallows = row.iter().any(|field| field.lines().skip(1).any(is_row));
            ensure!(!swallows, "line {line} opens a quote that is not closed");
            let row = StringRecord::from_iter(row.iter().map(str::trim));
            if row.iter().any(|field| !field.is_empty()) {
                let fits = fields >= columns && row.iter().skip(columns).all(str::is_empty);
                ensure!(fits, "line {line} has {fields} fields, but there are {columns} columns");
                rows.push((line, row));
            }
        }
        Ok(Self { names, rows })
    }

    /// The row's entry in a column, unless it is empty or there is no such column.
    pub fn field<'a>(&self, row: &'a StringRecord, name: &str) -> Option<&'a str> {
        let column = self.names.iter().position(|other| *other == key(name))?;
        row.get(column).filter(|text| !text.is_empty())
    }
}

fn records(text: &str, delimiter: u8) -> impl Iterator<Item = StringRecord> {
    let mut reader = csv::ReaderBuilder::new();
    reader.delimiter(delimiter).has_headers(false).flexible(true);
    reader.from_reader(text.as_bytes()).into_records().flatten()
}

/// The [`key`] of each column, under the first of its names.
fn columns(header: &StringRecord, needed: &[&str], optional: &[&[&str]]) -> Result<Vec<String>> {
    let known = needed.iter().map(std::slice::from_ref).chain(optional.iter().copied());
    let mut names = Vec::new();
    for cell in header {
        let found = known.clone().find(|names| names.iter().any(|name| key(name) == key(cell)));
        let name = found.map_or(String::new(), |names| key(names[0]));
        if let Some([first, ..]) = found {
            ensure!(!names.contains(&name), "two columns give `{first}`");
        } else if !key(cell).is_empty() {
            let known = Vec::from_iter(known.clone().map(|names| names[0])).join(", ");
            warn(format!("the column `{}` is ignored; the known ones are {known}", cell.trim()));
        }
        names.push(name);
    }
    Ok(names)
}

fn warn(warning: String) {
    output::note(format_args!("warning: {warning}"));
}

/// `B Layout` and `b_layout` are one name.
fn key(name: &str) -> String {
    name.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

fn is_comment(line: &str) -> bool {
    line.starts_with('#') && !FAILED_FORMULAS.iter().any(|failure| line.starts_with(failure))
}

/// UTF-16 by its byte-order mark, or else UTF-8, with every line ending in `\n`.
fn decode(file: &[u8]) -> String {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&Vec::from_iter(bytes.as_chunks().0.iter().copied().map(unit)))
    };
    let text = match file {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest).into_owned(),
    };
    text.replace("\r\n", "\n").replace('\r', "\n")
}
