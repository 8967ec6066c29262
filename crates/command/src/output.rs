//! Results on standard output; notes and progress on standard error.

use std::fmt::{self, Display};
use std::io::{self, IsTerminal, Write};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

use crossgemm_api::{Facts, Value};

/// The `format` field of every JSON document. Fields are only ever added within one format.
pub const JSON_FORMAT: u32 = 1;

/// Prints a line. A reader that has gone, as `head` does, is no error.
pub fn print(line: impl Display) -> Result<()> {
    match writeln!(io::stdout().lock(), "{line}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome.context("cannot write to standard output"),
    }
}

/// Prints a JSON document.
pub fn print_json(document: &serde_json::Value) -> Result<()> {
    print(format_args!("{document:#}"))
}

/// Prints a line on standard error, if it can be written.
pub fn note(line: impl Display) {
    let _ = writeln!(io::stderr().lock(), "{line}");
}

/// `facts` as a JSON object.
pub fn facts_json(facts: &Facts) -> serde_json::Value {
    let convert = |value: &Value| match *value {
        Value::Integer(value) => serde_json::Value::from(value),
        Value::Real(value) => value.into(),
        Value::Flag(value) => value.into(),
        ref text => text.to_string().into(),
    };
    facts.iter().map(|(key, value)| (key, convert(value))).collect()
}

/// `facts` as lines under a heading.
pub fn indented(facts: &Facts) -> String {
    facts.to_string().lines().map(|line| format!("  {line}\n")).collect()
}

/// Prints a time in the unit that suits it.
pub struct Seconds(pub f64);

impl Display for Seconds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [(1.0, "s"), (1e-3, "ms"), (1e-6, "µs")];
        let (scale, unit) = units.into_iter().find(|unit| self.0 >= unit.0).unwrap_or((1e-9, "ns"));
        let value = self.0 / scale;
        write!(f, "{value:.*} {unit}", if value < 10.0 { 2 } else { 1 })
    }
}

/// Progress of long work: a bar on a terminal, and a line now and then in a log. Short work shows
/// nothing. Dropping it removes the bar.
pub struct Progress {
    bar: ProgressBar,
    ticker: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

impl Progress {
    /// Starts work of `steps` steps, or of an unknown number.
    pub fn new(label: impl Into<String>, steps: Option<u64>) -> Self {
        let template = match steps {
            Some(_) => "{prefix} [{bar:24}] {percent}% {elapsed} {wide_msg}",
            None => "{prefix} {spinner} {elapsed} {wide_msg}",
        };
        let style = ProgressStyle::with_template(template).expect("the template is valid");
        let bar = ProgressBar::with_draw_target(steps, ProgressDrawTarget::hidden())
            .with_style(style.progress_chars("=> "))
            .with_prefix(label.into());
        let (stop, stopped) = mpsc::channel();
        let shown = bar.clone();
        // Without a thread the work still runs, only unseen.
        let ticker = thread::Builder::new().spawn(move || show(&shown, &stopped)).ok();
        Self { bar, ticker: ticker.map(|ticker| (stop, ticker)) }
    }

    /// Names the step that is under way.
    pub fn working_on(&self, step: impl Into<String>) {
        self.bar.set_message(step.into());
    }

    /// Counts finished steps.
    pub fn advance(&self, steps: u64) {
        self.bar.inc(steps);
    }

    /// Prints a line on standard output without breaking the bar.
    pub fn print(&self, line: impl Display) -> Result<()> {
        self.bar.suspend(|| print(line))
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if let Some((stop, ticker)) = self.ticker.take() {
            drop(stop);
            let _ = ticker.join();
        }
        self.bar.finish_and_clear();
    }
}

fn show(bar: &ProgressBar, stopped: &mpsc::Receiver<()>) {
    let lasts =
        |ms| stopped.recv_timeout(Duration::from_millis(ms)) == Err(RecvTimeoutError::Timeout);
    if io::stderr().is_terminal() {
        if lasts(500) {
            bar.set_draw_target(ProgressDrawTarget::stderr());
        }
        while lasts(100) {
            bar.tick();
        }
        return;
    }
    let mut pause = 3000;
    while lasts(pause) {
        let share = bar.length().map(|steps| bar.position() as f64 / steps.max(1) as f64);
        let share = share.map_or(String::new(), |share| format!("{:.0}% ", share * 100.0));
        let (label, seconds) = (bar.prefix(), bar.elapsed().as_secs());
        note(format!("{label}: {share}after {seconds} s {}", bar.message()).trim_end());
        pause = (pause * 2).min(30_000);
    }
}
