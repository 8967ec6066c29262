//! Operands from standard input, and results on standard output.

use std::io::Write;
use std::process::Command;

use serde_json::json;

use crate::support::{A, B, Folder, encode, safetensors, succeed, text};

const PRINTED: &str = "   58.0   64.0\n  139.0  154.0\n";

/// The command with `input`, which fits a pipe's buffer, as its standard input.
fn fed(folder: &Folder, words: &str, input: &[u8]) -> Command {
    let (reader, mut writer) = std::io::pipe().unwrap();
    writer.write_all(input).unwrap();
    let mut command = folder.command(words);
    command.stdin(reader);
    command
}

#[test]
fn without_an_output_a_small_result_is_printed() {
    let folder = Folder::with_operands();
    assert_eq!(folder.ok("run a.npy b.npy"), PRINTED);
    assert_eq!(folder.json("run a.npy b.npy")["values"], json!([[58., 64.], [139., 154.]]));
    assert_eq!(folder.names(), ["a.npy", "b.npy"]);

    folder.save("tall.npy", "<f4", &[32, 1], &[0.; 32]);
    let mut command = folder.command("run tall.npy tall.npy --transpose-b");
    folder.refuses_command(&mut command, &["(32, 32)", "-o"]);
}

#[test]
fn operands_come_from_standard_input() {
    let folder = Folder::with_operands();
    let [a, b] = ["a.npy", "b.npy"].map(|name| folder.read(name));
    let tensors =
        [("a", "F32", &[2, 3][..], encode("<f4", &A)), ("b", "F32", &[3, 2], encode("<f4", &B))];
    for (words, input) in [
        ("run a.npy -", b.clone()),
        ("run - -", [a, b].concat()),
        ("run -:a -:b", safetensors(&tensors, 0)),
    ] {
        assert_eq!(text(&succeed(&mut fed(&folder, words, &input)).stdout), PRINTED, "{words}");
    }
}

#[test]
fn input_that_ends_too_soon() {
    let folder = Folder::with_operands();
    let a = folder.read("a.npy");
    for (input, cause) in
        [(&a[..0], "is empty"), (&a[..a.len() - 1], "truncated"), (&a, "after its first 1")]
    {
        folder.refuses_command(&mut fed(&folder, "run - - -o out.npy", input), &[cause]);
    }
}
