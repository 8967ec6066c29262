//! Plugins and devices that misbehave.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::support::{AB, Folder, succeed, text};

/// A folder with the usual operands and `mock.so`.
fn with_mock() -> Folder {
    let (folder, root) = (Folder::with_operands(), env!("CARGO_MANIFEST_DIR"));
    let mut compile = Command::new("cc");
    compile
        .args(["-shared", "-fPIC", "-Itests/releases/0.1.0/include", "tests/command/mock.c", "-o"])
        .current_dir(root);
    succeed(compile.arg(folder.path("mock.so")));
    folder
}

fn mock(folder: &Folder, mode: &str, words: &str) -> Command {
    let mut command = folder.command(&format!("{words} --plugin-path mock.so"));
    command.env("MOCK", mode);
    command
}

fn json(command: &mut Command) -> Value {
    serde_json::from_slice(&succeed(command.arg("--json")).stdout).unwrap()
}

fn entry<'a>(list: &'a Value, name: &str) -> &'a Value {
    list.as_array().unwrap().iter().find(|entry| entry["name"] == name).expect(name)
}

#[test]
fn a_junk_plugin_is_an_error_if_named_and_a_warning_if_found() {
    let folder = Folder::with_operands();
    folder.write("junk.so", "not a library");
    folder.refuses("a.npy b.npy --plugin-path junk.so", &["junk.so cannot be loaded"]);
    folder.refuses("a.npy b.npy --plugin-path absent", &["absent cannot be searched"]);
    let found = succeed(&mut folder.command("run a.npy b.npy -o c.npy --plugin-path ."));
    assert!(text(&found.stderr).starts_with("warning: ./junk.so cannot be loaded"));
    assert_eq!(folder.load("c.npy").values, AB);
}

#[test]
fn failures_of_a_plugin_name_their_cause() {
    let folder = with_mock();
    for (mode, cause) in [
        ("future", "ABI version 99"),
        ("absent", "mock: no driver"),
        ("full", "mock:0: out of device memory"),
        ("declining", "mock:0: not today"),
    ] {
        let mut command = mock(&folder, mode, "run a.npy b.npy -o out.npy --backend mock");
        folder.refuses_command(&mut command, &[cause]);
    }
}

#[test]
fn the_cpu_takes_over_unless_that_is_forbidden() {
    let folder = with_mock();
    folder.save("ones.npy", "<f4", &[200, 200], &[1.; 200 * 200]);
    let run = |mode| mock(&folder, mode, "run ones.npy ones.npy -o out.npy");
    assert_eq!(json(&mut run("willing"))["device"], "mock:0");
    assert_eq!(json(&mut run("declining"))["device"], "cpu:0");
    assert_eq!(folder.load("out.npy").values, [200.; 200 * 200]);

    let mut forbidden = run("declining");
    forbidden.envs([("CROSSGEMM_REQUIRE_ACCELERATOR", "1"), ("CUDA_VISIBLE_DEVICES", "")]);
    folder.refuses_command(&mut forbidden, &["not today", "CROSSGEMM_REQUIRE_ACCELERATOR"]);
    let mut pinned = run("declining");
    folder.refuses_command(pinned.env("CROSSGEMM_BACKEND", "mock"), &["not today"]);
}

#[test]
fn devices_tells_origins_and_remedies() {
    let folder = with_mock();
    let found = json(&mut mock(&folder, "willing", "devices"));
    let backend = entry(&found["backends"], "mock");
    assert_eq!((&backend["origin"], &backend["version"]), (&json!("plugin"), &json!("7.7")));
    assert!(backend["path"].as_str().unwrap().ends_with("/mock.so"));
    assert_eq!(entry(&found["devices"], "mock:0")["origin"], "plugin");
    assert_eq!(entry(&found["rejections"], "mock:1")["reason"], "mock:1: too old");

    for (mode, name, kind, remedy) in [
        ("willing", "mock:1", "device", "check its driver"),
        ("absent", "mock", "backend", "install it"),
        ("future", "mock.so", "plugin", "rebuild it"),
    ] {
        let found = json(&mut mock(&folder, mode, "devices"));
        let rejection = entry(&found["rejections"], name);
        assert_eq!(rejection["kind"], kind);
        assert!(rejection["remedy"].as_str().unwrap().contains(remedy), "{rejection}");
    }
}

#[test]
fn bench_gives_no_time_for_a_wrong_result() {
    let folder = with_mock();
    let output =
        mock(&folder, "willing", "bench --backend mock --shape 9x9x9 --seconds 0").output();
    let output = output.unwrap();
    assert!(!output.status.success() && text(&output.stdout).contains("wrong result"));
}

#[test]
fn long_work_shows_progress_and_can_be_killed_without_a_trace() {
    let folder = with_mock();
    folder.save("tall.npy", "<f4", &[4096, 3], &[1.; 4096 * 3]);
    let names = folder.names();
    let mut command = mock(&folder, "slow", "run tall.npy b.npy -o out.npy --backend mock");
    let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
    let line = BufReader::new(child.stderr.take().unwrap()).lines().next().unwrap().unwrap();
    child.kill().unwrap();
    child.wait().unwrap();
    assert!(line.starts_with("multiplying: ") && line.contains("% after"), "{line}");
    assert_eq!(folder.names(), names);
}
