//! `crossgemm conform`: its selections, reports and exit status.

use std::process::Command;

use serde_json::Value;

use crate::support::{Folder, succeed, text};

#[test]
fn a_listed_case_runs_alone_by_its_name() {
    let folder = Folder::new();
    let names = folder.ok("conform --backend cpu --quick --case ragged/bf16 --list");
    let name = names.lines().next().unwrap();
    let report = folder.json(&format!("conform --backend cpu:0 --kernel port* --case {name}"));
    let device = &report["devices"][0];
    assert_eq!((&report["success"], &device["cases"]), (&true.into(), &1.into()));
    assert_eq!(device["kernels"].as_array().unwrap().len(), 1);
    assert_eq!(device["kernels"][0]["kernel"], "portable");
}

#[test]
fn a_wrong_plugin_fails_in_every_report() {
    let folder = Folder::new();
    let mut compile = Command::new("cc");
    compile.args([
        "-shared",
        "-fPIC",
        "-Iinclude",
        "crates/gemm-api/tests/plugins/fixture.c",
        "-o",
    ]);
    succeed(compile.arg(folder.path("wrong.so")).current_dir(env!("CARGO_MANIFEST_DIR")));
    let run = |flags: &str| {
        let words = "conform --plugin-path wrong.so --backend fixture --case beta-0-reads-c/f32/";
        let output = folder.command(&format!("{words} {flags}")).output().unwrap();
        assert_eq!(output.status.code(), Some(1));
        text(&output.stdout)
    };
    let words = "C[0, 0] is 42.0, expected 3.0";
    assert!(run("--junit out.xml").contains(words));
    assert!(text(&folder.read("out.xml")).contains(words));
    let report: Value = serde_json::from_str(&run("--json")).unwrap();
    assert_eq!(report["success"], false);
    let failure = &report["devices"][0]["kernels"][0]["failures"][0];
    assert!(failure["message"].as_str().unwrap().starts_with(words));
}

#[test]
fn running_nothing_is_no_success() {
    let folder = Folder::new();
    for (flags, words) in
        [("--case absent", "no case ran"), ("--kernel absent", "no kernel matches")]
    {
        let output = folder.command(&format!("conform --backend cpu {flags}")).output().unwrap();
        assert_eq!(output.status.code(), Some(1));
        assert!(text(&output.stdout).contains(words));
    }
    folder.refuses_command(&mut folder.command("conform --backend tpu"), &["no back end `tpu`"]);
    let words = "conform --backend cpu --junit absent/out.xml";
    folder.refuses_command(&mut folder.command(words), &["no folder absent"]);
}

#[test]
fn a_node_that_lacks_its_required_accelerator_fails() {
    let folder = Folder::new();
    let mut command = folder.command("conform --quick");
    command.envs([("CUDA_VISIBLE_DEVICES", "-1"), ("ASCEND_RT_VISIBLE_DEVICES", "-1")]);
    folder.refuses_command(command.env("CROSSGEMM_REQUIRE_ACCELERATOR", "1"), &["forbids it"]);
}

#[test]
fn no_failure_leaves_an_earlier_report_green() {
    let folder = Folder::new();
    folder.ok("conform --backend cpu --quick --case golden/normal --junit n.xml");
    let green = folder.read("n.xml");
    assert!(text(&green).contains(r#"failures="0" errors="0""#));
    folder.write(
        "crash.c",
        "void _exit(int); __attribute__((constructor)) void f(void) { _exit(3); }",
    );
    let words = ["-shared", "-fPIC", "crash.c", "-o", "crash.so"];
    succeed(Command::new("cc").args(words).current_dir(folder.path("")));
    for (flags, cause) in [
        ("--backend tpu --junit n.xml", "no back end `tpu`"),
        ("--backend cpu:7 --junit n.xml", "no cpu:7"),
        ("--plugin-path absent.so --junit n.xml", "absent.so"),
        ("--plugin-path crash.so --junit n.xml", "did not finish"),
        ("--nonsense --junit n.xml", "--nonsense"),
        ("--jobs many --junit=n.xml", "many"),
    ] {
        folder.write("n.xml", &green);
        assert!(!folder.command(&format!("conform {flags}")).output().unwrap().status.success());
        let report = text(&folder.read("n.xml"));
        assert!(report.contains(r#"errors="1""#) && report.contains(cause), "{flags}: {report}");
    }
}

#[test]
fn a_report_may_go_to_a_pipe_but_not_over_an_array() {
    let folder = Folder::with_operands();
    let words = "conform --backend cpu --quick --case golden/normal --junit";
    assert_eq!(folder.ok(&format!("{words} /dev/stdout")).matches("<testsuites").count(), 1);
    let array = folder.read("a.npy");
    folder.refuses_command(&mut folder.command(&format!("{words} a.npy")), &["would be lost"]);
    assert_eq!(folder.read("a.npy"), array);
}
