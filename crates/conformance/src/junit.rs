//! Outcomes as JUnit XML.

use crate::Outcome;

/// A JUnit XML document with a suite for each device, and in it a test for each kernel and group
/// of cases. A group that the kernel declined altogether shows as skipped.
pub fn junit(outcomes: &[Outcome]) -> String {
    junit_document(outcomes.iter().map(|outcome| junit_suite(outcome, outcome.device().name())))
}

/// A document of suites that were made apart, perhaps by other processes.
#[doc(hidden)]
pub fn junit_document(suites: impl Iterator<Item = String>) -> String {
    let suites: String = suites.collect();
    format!(
        "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites name=\"crossgemm\">\n{suites}</testsuites>\n"
    )
}

/// A suite for a device that could not be checked.
#[doc(hidden)]
pub fn junit_error(name: &str, message: &str) -> String {
    let (name, message) = (escape(name), escape(message));
    format!(
        "  <testsuite name=\"{name}\" tests=\"1\" failures=\"0\" errors=\"1\" skipped=\"0\">\n    \
         <testcase classname=\"{name}\" name=\"run\"><error message=\"{message}\"/></testcase>\n  \
         </testsuite>\n"
    )
}

/// One device's suite, under any name.
#[doc(hidden)]
pub fn junit_suite(outcome: &Outcome, name: &str) -> String {
    let device = escape(name);
    let (mut tests, mut failures, mut skipped) = (Vec::new(), 0, 0);
    let mut test = |class: &str, name: &str, body: String| {
        tests.push(format!(
            "    <testcase classname=\"{class}\" name=\"{name}\">{body}</testcase>\n"
        ));
    };
    for kernel in outcome.kernels() {
        let class = format!("{device}.{}", escape(kernel.name()));
        for (group, tally) in &kernel.groups {
            let body = if tally.failed > 0 {
                failures += 1;
                let lines: Vec<_> = tally.failures.iter().map(|f| escape(&f.to_string())).collect();
                let (failed, ran) = (tally.failed, tally.failed + tally.passed);
                let lines = lines.join("\n");
                format!("<failure message=\"{failed} of {ran} cases failed\">{lines}</failure>")
            } else if tally.passed == 0 {
                skipped += 1;
                format!("<skipped message=\"{}\"/>", escape(tally.reason.as_deref().unwrap_or("")))
            } else {
                let (passed, declined) = (tally.passed, tally.declined);
                format!("<system-out>{passed} passed, {declined} skipped</system-out>")
            };
            test(&class, group, body);
        }
    }
    for problem in outcome.problems() {
        test(&device, "run", format!("<error message=\"{}\"/>", escape(problem)));
    }
    format!(
        "  <testsuite name=\"{device}\" tests=\"{}\" failures=\"{failures}\" errors=\"{}\" \
         skipped=\"{skipped}\" time=\"{:.3}\" hostname=\"{}\" timestamp=\"{}\">\n    \
         <properties><property name=\"version\" value=\"{}\"/></properties>\n{}  </testsuite>\n",
        tests.len(),
        outcome.problems().len(),
        outcome.seconds(),
        escape(outcome.host()),
        outcome.time(),
        outcome.version(),
        tests.concat()
    )
}

/// Text that is safe in an attribute. XML 1.0 has no way to write most control characters.
fn escape(text: &str) -> String {
    let escape = |c: char| match c {
        '<' | '>' | '&' | '"' | '\n' | '\t' => format!("&#{};", u32::from(c)),
        '\0'..' ' | '\u{fffe}' | '\u{ffff}' => char::REPLACEMENT_CHARACTER.to_string(),
        _ => c.to_string(),
    };
    text.chars().map(escape).collect()
}
