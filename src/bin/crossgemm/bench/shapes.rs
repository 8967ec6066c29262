//! The shapes of a CSV file.

use anyhow::{Context, Result, ensure};
use crossgemm::Device;
use crossgemm_command::output;
use crossgemm_harness::{SUITES, Shape};

use super::Args;
use super::table::Table;

/// The other columns, each with the other names that it goes by.
const OPTIONAL: &[&[&str]] = &[
    &["batch", "batch_size", "batch_count", "batches"],
    &["b_layout", "layout", "layout_b"],
    &["class"],
    &["suite"],
];

/// The shapes of the file that are meant for `device`.
pub fn listed(args: &Args, device: Device) -> Result<Vec<Shape>> {
    let mut shapes = match &args.shapes {
        Some(path) => (std::fs::read(path).map_err(Into::into))
            .and_then(|text| read(&text))
            .with_context(|| format!("cannot read the shapes in {}", path.display()))?,
        None => read(SUITES.as_bytes())?,
    };
    let library = device.library();
    let usual = if library.name() == "cpu" || library.is_explicit_only() { "cpu" } else { "gpu" };
    let has = |suite: &str| shapes.iter().any(|(own, _)| own.eq_ignore_ascii_case(suite));
    let suite = args.suite.as_deref().unwrap_or(if has(usual) { usual } else { "all" });
    let takes_all = suite.eq_ignore_ascii_case("all");
    ensure!(takes_all || has(suite), "there are no shapes in the suite `{suite}`");
    let all = shapes.len();
    shapes.retain(|(own, _)| takes_all || own.eq_ignore_ascii_case(suite));
    if args.shapes.is_some() && args.suite.is_none() && shapes.len() < all {
        let others = all - shapes.len();
        output::note(format_args!(
            "warning: timing the suite `{suite}`, which leaves out {others} of {all} rows; --suite \
             all times every row"
        ));
    }
    Ok(shapes.into_iter().map(|(_, shape)| shape).collect())
}

/// Each row's suite and shape.
fn read(file: &[u8]) -> Result<Vec<(String, Shape)>> {
    let table = Table::read(file, &["m", "n", "k"], OPTIONAL)?;
    ensure!(!table.rows.is_empty(), "it holds no shapes");
    let shapes = table.rows.iter().map(|(line, row)| {
        let field = |name, default| table.field(row, name).unwrap_or(default);
        let sides = [field("batch", "1"), field("m", ""), field("n", ""), field("k", "")];
        let shape = Shape::new(field("class", ""), sides, field("b_layout", "kn"));
        Ok((field("suite", "").into(), shape.with_context(|| format!("line {line}"))?))
    });
    shapes.collect()
}
