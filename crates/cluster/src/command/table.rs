//! Text in aligned columns.

use anyhow::Result;
use crossgemm_command::output;

/// Prints `rows` under `titles`. A title that starts with `>` aligns its column to the right.
pub fn print<const N: usize>(
    titles: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Result<()> {
    let heading = titles.map(|title| title.trim_start_matches('>').to_owned());
    let rows: Vec<_> = std::iter::once(heading).chain(rows).collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0)
    });
    rows.iter().try_for_each(|row| {
        let cells = row.iter().zip(titles).zip(widths).map(|((cell, title), width)| {
            if title.starts_with('>') {
                format!("{cell:>width$}")
            } else {
                format!("{cell:width$}")
            }
        });
        output::print(cells.collect::<Vec<_>>().join("  ").trim_end())
    })
}
