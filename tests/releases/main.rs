//! What was written against a release, or stored by it, works with this build. See `README.md`.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use crossgemm::{Device, Library};
use crossgemm_cache::{Cache, Key};
use crossgemm_conformance::Suite;
use serde_json::Value;

// Later lints and deprecations do not apply to code that may not change.
#[allow(warnings)]
#[rustfmt::skip]
#[path = "0.1.0"]
mod v0_1_0 {
    pub mod plugin;
    pub mod program;
}

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn releases() -> Vec<PathBuf> {
    let entries = Path::new(ROOT).join("tests/releases").read_dir().unwrap();
    let folders: Vec<_> = entries.map(|it| it.unwrap().path()).filter(|it| it.is_dir()).collect();
    assert!(!folders.is_empty());
    folders
}

fn assert_conforms(device: Device) {
    let outcome = Suite::new().quick(true).run(device);
    assert!(outcome.is_success() && outcome.kernels()[0].passed() > 50, "{outcome}");
}

/// Runs each line of `part/commands.txt`, which reads `FILE: ARGUMENTS`. `check` gets the stored
/// file, the standard output, and the file that `OUT` stands for.
fn for_each_command(part: &str, suffix: &str, check: impl Fn(&Path, &[u8], &Path)) {
    for release in releases() {
        for line in fs::read_to_string(release.join(part).join("commands.txt")).unwrap().lines() {
            let (stored, words) = line.split_once(": ").unwrap();
            let folder = tempfile::tempdir().unwrap();
            let out = folder.path().join("c.safetensors");
            let words = words.split(' ').chain(suffix.split_whitespace());
            let output = Command::new(env!("CARGO_BIN_EXE_crossgemm"))
                .args(words.map(|word| if word == "OUT" { &out } else { Path::new(word) }))
                .env_remove("CROSSGEMM_BACKEND")
                .env("CROSSGEMM_CACHE_DIR", folder.path())
                .current_dir(&release)
                .output()
                .unwrap();
            assert!(output.status.success(), "{line}: {output:?}");
            check(&release.join(part).join(stored), &output.stdout, &out);
        }
    }
}

#[test]
fn the_rust_programs_run() {
    v0_1_0::program::main().unwrap();
}

#[test]
fn the_rust_plugins_conform() {
    assert_conforms(Library::built_in::<v0_1_0::plugin::Loops>().unwrap().device(0).unwrap());
}

#[test]
fn the_c_plugins_conform_as_released_and_when_recompiled() {
    for release in releases() {
        for headers in [release.join("include"), Path::new(ROOT).join("include")] {
            let folder = tempfile::tempdir().unwrap();
            let path = folder.path().join("plugin.so");
            let mut cc = Command::new("cc");
            cc.args(["-std=c11", "-O2", "-Wall", "-Werror", "-shared", "-fPIC", "-I"]).arg(headers);
            assert!(
                cc.arg(release.join("plugin.c")).arg("-o").arg(&path).status().unwrap().success()
            );
            // SAFETY: the plugin keeps to its release's header.
            assert_conforms(unsafe { Library::load(path) }.unwrap().device(0).unwrap());
        }
    }
}

#[test]
fn stored_kernels_open() {
    for release in releases() {
        // A checkout may be world-writable, and kernels there would be ignored.
        let folder = tempfile::tempdir().unwrap();
        fs::set_permissions(folder.path(), fs::Permissions::from_mode(0o755)).unwrap();
        for entry in release.join("kernels").read_dir().unwrap().map(Result::unwrap) {
            fs::write(folder.path().join(entry.file_name()), fs::read(entry.path()).unwrap())
                .unwrap();
        }
        let (cache, key) =
            (Cache::at(folder.path()), Key::new("demo-sm_90", ["source", "-arch=sm_90a"]));
        for code in [cache.cached_by_any(&key, &[]).next(), cache.cached(&key, "13.0")] {
            assert_eq!(code, Some((0..=255).collect()));
        }
    }
}

#[test]
fn reproducible_products_keep_their_bits() {
    let elements = |path: &Path| {
        let bytes = fs::read(path).unwrap();
        bytes[8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize..].to_vec()
    };
    for_each_command("reproducible", "--backend cpu -o OUT", |stored, _, out| {
        assert_eq!(elements(out), elements(stored), "{stored:?}");
    });
}

/// Asserts that `now` has every field of `then`, with a value of the same kind.
fn assert_has_fields(now: &Value, then: &Value, path: &str) {
    match (now, then) {
        (Value::Object(now), Value::Object(then)) => {
            // The keys within these are a back end's own.
            if path.ends_with(".facts") || path.ends_with(".plan") {
                return;
            }
            for (key, then) in then {
                let path = format!("{path}.{key}");
                assert_has_fields(now.get(key).expect(&path), then, &path);
            }
        }
        (Value::Array(now), Value::Array(then)) => {
            now.iter().zip(then).for_each(|(now, then)| assert_has_fields(now, then, path));
        }
        (_, Value::Null) => {}
        _ => assert_eq!(std::mem::discriminant(now), std::mem::discriminant(then), "{path}"),
    }
}

#[test]
fn the_commands_keep_their_flags_and_json_fields() {
    for_each_command("json", "", |stored, printed, _| {
        let then: Value = serde_json::from_slice(&fs::read(stored).unwrap()).unwrap();
        let now: Value = serde_json::from_slice(printed).unwrap();
        assert_eq!(now["format"], then["format"]);
        assert_has_fields(&now, &then, &stored.to_string_lossy());
    });
}
