//! Loading real shared libraries: good, old, new, broken and panicking.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use crossgemm_api::ErrorKind::{self, Plugin, Unavailable, Unsupported};
use crossgemm_api::{Activation, Device, Facts, Library, Matrix, Product, Result};

use crate::assert_fails;

fn compile(macros: &[&str]) -> Vec<u8> {
    compile_against("../../include", macros)
}

/// The bytes of `fixture.c`, compiled with these macros and the header in the folder `include`.
fn compile_against(include: &str, macros: &[&str]) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    let (root, out) = (Path::new(env!("CARGO_MANIFEST_DIR")), folder.path().join("plugin.so"));
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC", "-I"]).arg(root.join(include));
    cc.args(macros.iter().map(|it| format!("-D{it}"))).arg(root.join("tests/plugins/fixture.c"));
    assert!(cc.arg("-o").arg(&out).status().unwrap().success());
    std::fs::read(out).unwrap()
}

fn load(path: impl AsRef<Path>) -> Result<Library> {
    // SAFETY: the files are this module's own, and their code keeps to the header where it runs.
    unsafe { Library::load(path) }
}

fn load_bytes(bytes: &[u8]) -> Result<Library> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("plugin.so");
    std::fs::write(&path, bytes).unwrap();
    load(&path).inspect_err(|error| assert!(error.to_string().starts_with(path.to_str().unwrap())))
}

fn fixture(macros: &[&str]) -> Result<Library> {
    load_bytes(&compile(macros))
}

fn device(macros: &[&str]) -> Device {
    fixture(macros).unwrap().device(0).unwrap()
}

/// The device of a plugin that was built for the first release.
fn old_device(macros: &[&str]) -> Device {
    let plugin = compile_against("../../tests/releases/0.1.0/include", macros);
    load_bytes(&plugin).unwrap().device(0).unwrap()
}

fn multiply(device: Device, activation: Activation) -> Result<f32> {
    let (a, mut c) = (Matrix::<f32>::zeros(1, 1)?, Matrix::<f32>::zeros(1, 1)?);
    device.execute(Product::new(&a, &a, &mut c).activation(activation))?;
    Ok(c.as_slice()[0])
}

#[test]
fn a_plugin_in_c_runs_and_describes_itself() {
    let device = device(&[]);
    assert_eq!((device.name(), device.library().version()), ("fixture:0", ""));
    assert_eq!(multiply(device, Activation::None).unwrap(), 42.0);
    let facts = Facts::new().with("text", "7").with("integer", -7).with("real", 0.5);
    assert_eq!(device.describe().unwrap(), facts.with("flag", true).with("newer", "kind"));
    assert_fails(device.library().device(1), Unavailable, "the last device is fixture:0");
}

#[test]
fn loading_a_file_again_gives_the_same_devices() {
    let folder = tempfile::tempdir().unwrap();
    let (path, link) = (folder.path().join("plugin.so"), folder.path().join("link.so"));
    std::fs::write(&path, compile(&[])).unwrap();
    std::os::unix::fs::symlink(&path, &link).unwrap();
    assert_eq!(load(path).unwrap().device(0).unwrap(), load(link).unwrap().device(0).unwrap());
}

#[test]
fn the_shortest_table_does_everything_that_has_a_default() {
    // The second ends in the middle of a pointer.
    for extra in [0, 4] {
        let device =
            old_device(&[&format!("EDIT=t.size=offsetof(crossgemm_backend,describe)+{extra}")]);
        assert_eq!((device.describe().unwrap(), device.kernels().unwrap()), Default::default());
        let one = Matrix::<f32>::zeros(1, 1).unwrap();
        let (a, b) = (device.upload(&one).unwrap(), device.pack(&one).unwrap());
        let (mut c, stream) = (device.zeros::<f32>(1, 1).unwrap(), device.stream().unwrap());
        let product = Product::new(&a, &b, &mut c).stream(&stream);
        let spec = product.spec().unwrap();
        assert_eq!(device.estimate(&spec).unwrap().seconds(), f64::INFINITY);
        assert_fails(device.library().plan(None, &spec), Unsupported, "no planner");
        assert_eq!(device.execute(product).unwrap().kernel(), "answer");
        assert_eq!(c.download().unwrap().as_slice(), [42.0]);
    }
}

#[test]
fn a_longer_table_from_a_later_release_loads() {
    let device = device(&["EDIT=t.size+=64; t.problem_size+=64; t.flags=~1ull"]);
    assert_eq!(multiply(device, Activation::Relu).unwrap(), 42.0);
    assert!(!device.library().is_explicit_only());
}

#[test]
fn an_older_plugin_never_gets_an_option_that_it_would_ignore() {
    let device = old_device(&["EDIT=t.problem_size=offsetof(crossgemm_problem,bias)"]);
    assert_eq!(multiply(device, Activation::None).unwrap(), 42.0);
    assert_fails(multiply(device, Activation::Relu), Unsupported, "older than an option");
    let (a, mut c) = (Matrix::<f32>::zeros(1, 1).unwrap(), Matrix::<f32>::zeros(1, 1).unwrap());
    assert_fails(device.execute(Product::new(&a, &a, &mut c).bias(&a)), Unsupported, "older");
}

#[test]
fn an_unusable_table_is_refused_with_its_reason() {
    for (edit, words) in [
        ("EDIT=t.abi_version=2", "has ABI version 2, but this crossgemm loads version 1"),
        ("EDIT=return NULL", "returned no function table"),
        ("EDIT=t.size=0", "must set `size`"),
        ("EDIT=t.size=offsetof(crossgemm_backend,gemm)", "lacks `device_count`, `open` or `gemm`"),
        ("EDIT=t.open=NULL", "lacks"),
        ("EDIT=t.problem_size=0", "must set `problem_size`"),
        ("EDIT=t.name.data=NULL", "has the name ``"),
        ("NAME=\"auto\"", "has the name `auto`"),
        ("NAME=\"my:gpu\"", "has the name `my:gpu`"),
        ("NAME=\"\\xff\"", "not UTF-8"),
        ("crossgemm_backend_v1=crossgemm_backend_v2", "exports no `crossgemm_backend_v1`"),
        ("GEMM=absent_symbol()", "absent_symbol"),
    ] {
        assert_fails(fixture(&[edit]), Plugin, words);
    }
}

#[test]
fn a_file_that_is_no_library_is_refused_with_its_reason() {
    let whole = compile(&[]);
    for junk in [&b""[..], b"not a library", &[0x55; 9000], &whole[..40]] {
        assert_fails(load_bytes(junk), Plugin, "cannot be loaded");
    }
    for cut in [64, 1000, whole.len() / 2, whole.len() - 1] {
        assert_fails(load_bytes(&whole[..cut]), Plugin, "is truncated");
    }
    let mut foreign = whole.clone();
    foreign[0x12] ^= 1;
    assert_fails(load_bytes(&foreign), Plugin, "rebuild it for this machine");

    let folder = tempfile::tempdir().unwrap();
    let pipe = folder.path().join("pipe.so");
    assert!(Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    assert_fails(load(pipe), Plugin, "is not a file");
    assert_fails(load(folder.path()), Plugin, "is not a file");
    // A bare name must not send the dynamic linker searching.
    assert_fails(load("libc.so.6"), Plugin, "cannot be read");
}

#[test]
fn a_plugin_without_devices_says_why() {
    let missing = "COUNT=strcpy(message,\"no driver\"); return CROSSGEMM_UNAVAILABLE";
    assert_fails(fixture(&[missing]).unwrap().device(0), Unavailable, "fixture: no driver");
    assert_fails(fixture(&["COUNT=*count=0"]).unwrap().device(0), Unavailable, "0 devices");
    assert_fails(fixture(&["COUNT=*count=-1"]).unwrap().device(0), Unavailable, "4294967295");
}

#[test]
fn any_status_and_message_make_an_error() {
    for (body, kind, words) in [
        ("return CROSSGEMM_OUT_OF_MEMORY", ErrorKind::OutOfMemory, "status 3 and no message"),
        ("strcpy(message,\"bad \\xff\"); return -9", ErrorKind::Device, "fixture:0: bad \u{fffd}"),
        ("memset(message,'x',CROSSGEMM_MESSAGE_CAPACITY); return 99", ErrorKind::Device, "xxx"),
    ] {
        assert_fails(multiply(device(&[&format!("GEMM={body}")]), Activation::None), kind, words);
    }
}

static PANICKING: LazyLock<PathBuf> = LazyLock::new(|| {
    if let Some(built) = std::env::var_os("PANICKING_PLUGIN") {
        return built.into();
    }
    let built = Command::new(env!("CARGO"))
        .args(["build", "--offline", "--example", "panicking_plugin", "--message-format=json"])
        .current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../.."))
        .output()
        .unwrap();
    assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
    let messages = String::from_utf8(built.stdout).unwrap();
    messages.split('"').find(|text| text.ends_with("/libpanicking_plugin.so")).unwrap().into()
});

#[test]
fn every_panic_of_a_rust_plugin_becomes_an_error() {
    let library = load(&*PANICKING).unwrap();
    assert_fails(library.device(1), Plugin, "panicking:1: the back end panicked: cannot open 1");
    assert_fails(library.warm(None, None, &mut |_| {}), Plugin, "ééé");
    let device = library.device(0).unwrap();
    assert_fails(device.describe(), Plugin, "no message");
    drop(device.stream().unwrap());
    for _ in 0..2 {
        assert_fails(multiply(device, Activation::None), Plugin, "in gemm (");
        assert_fails(multiply(device, Activation::None), Plugin, "panicking.rs:");
    }
}

#[test]
fn those_panics_print_nothing() {
    let output = Command::new(std::env::current_exe().unwrap())
        .args(["every_panic_of_a_rust_plugin", "--nocapture"])
        .env("PANICKING_PLUGIN", &*PANICKING)
        .output()
        .unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("1 passed"));
    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
}

#[test]
fn a_failure_can_say_that_c_is_untouched() {
    let fail = |first: &str| {
        let body = format!("GEMM={first}; return CROSSGEMM_OUT_OF_MEMORY");
        multiply(device(&[&body]), Activation::None).unwrap_err()
    };
    let marked = fail("*kernel=(crossgemm_str)CROSSGEMM_STR(CROSSGEMM_UNTOUCHED)");
    assert_eq!((marked.kind(), marked.output_untouched()), (ErrorKind::OutOfMemory, true));
    assert!(!fail("").output_untouched());
}
