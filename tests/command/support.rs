//! A folder to run the command in, and the two file formats by hand.

use std::path::PathBuf;
use std::process::{Command, Output, Stdio};

use crossgemm::{bf16, f16};
use serde_json::{Value, json};

pub struct Folder(tempfile::TempDir);

/// An array in C order.
#[derive(Debug, PartialEq)]
pub struct Array {
    pub descr: String,
    pub shape: Vec<usize>,
    pub values: Vec<f64>,
}

pub fn array(descr: &str, shape: &[usize], values: &[f64]) -> Array {
    Array { descr: descr.into(), shape: shape.into(), values: values.into() }
}

impl Folder {
    pub fn new() -> Self {
        Self(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap())
    }

    /// A folder with `a.npy`, 2×3, and `b.npy`, 3×2, whose product is [`AB`].
    pub fn with_operands() -> Self {
        let folder = Self::new();
        folder.save("a.npy", "<f4", &[2, 3], &A);
        folder.save("b.npy", "<f4", &[3, 2], &B);
        folder
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), bytes).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.path(name)).unwrap()
    }

    pub fn names(&self) -> Vec<String> {
        let entries = self.0.path().read_dir().unwrap().flatten();
        let mut names: Vec<_> = entries.map(|e| e.file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    pub fn save(&self, name: &str, descr: &str, shape: &[usize], values: &[f64]) {
        self.write(name, [npy_header(1, &dict(descr, shape)), encode(descr, values)].concat());
    }

    pub fn load(&self, name: &str) -> Array {
        let bytes = self.read(name);
        let start = 10 + usize::from(u16::from_le_bytes([bytes[8], bytes[9]]));
        let text = str::from_utf8(&bytes[10..start]).unwrap();
        assert!(text.contains("'fortran_order': False") && start % 64 == 0, "{text}");
        let descr = text.split('\'').nth(3).unwrap();
        let shape = text.split(['(', ')']).nth(1).unwrap().split(',');
        let shape: Vec<_> = shape.filter_map(|len| len.trim().parse().ok()).collect();
        array(descr, &shape, &decode(descr, &bytes[start..]))
    }

    /// The command with these words as its arguments, and none of the user's settings.
    pub fn command(&self, words: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_crossgemm"));
        for (name, _) in std::env::vars_os() {
            if name.to_string_lossy().starts_with("CROSSGEMM_") {
                command.env_remove(name);
            }
        }
        command.env("CROSSGEMM_CACHE_DIR", concat!(env!("CARGO_TARGET_TMPDIR"), "/kernels"));
        command.args(words.split_whitespace()).current_dir(self.0.path());
        command
    }

    /// The standard output of a command that must succeed.
    pub fn ok(&self, words: &str) -> String {
        text(&succeed(&mut self.command(words)).stdout)
    }

    pub fn json(&self, words: &str) -> Value {
        serde_json::from_str(&self.ok(&format!("{words} --json"))).unwrap()
    }

    /// What `run` makes of these operands and flags.
    pub fn product(&self, words: &str) -> Array {
        self.ok(&format!("run {words} -o out.npy"));
        self.load("out.npy")
    }

    /// Asserts that `run` refuses these operands and flags; see [`Folder::refuses_command`].
    #[track_caller]
    pub fn refuses(&self, words: &str, causes: &[&str]) {
        self.refuses_command(&mut self.command(&format!("run {words} -o out.npy")), causes);
    }

    /// Asserts an error that mentions every one of `causes`, and that leaves `out.npy` and the rest
    /// of the folder as they were.
    #[track_caller]
    pub fn refuses_command(&self, command: &mut Command, causes: &[&str]) {
        self.write("out.npy", "earlier");
        let names = self.names();
        let output = command.output().unwrap();
        let message = text(&output.stderr);
        assert!(matches!(output.status.code(), Some(1 | 2)), "{command:?}: {output:?}");
        assert!(message.contains("error: ") && !message.contains("panicked at"), "{message}");
        for cause in causes {
            assert!(message.contains(cause), "{command:?}: no `{cause}` in {message}");
        }
        assert_eq!((self.names(), self.read("out.npy")), (names, b"earlier".into()));
    }
}

pub const A: [f64; 6] = [1., 2., 3., 4., 5., 6.];
pub const B: [f64; 6] = [7., 8., 9., 10., 11., 12.];
pub const AB: [f64; 4] = [58., 64., 139., 154.];

pub fn succeed(command: &mut Command) -> Output {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", text(&output.stderr));
    output
}

/// The exit status, standard error and peak memory of a command. The peak starts from this
/// process's, so keep that small.
pub fn measure(command: &mut Command) -> (i32, String, u64) {
    #[expect(clippy::zombie_processes, reason = "wait4 reaps it")]
    let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let errors = std::io::read_to_string(child.stderr.take().unwrap()).unwrap();
    // SAFETY: the child is this test's, and `rusage` is plain numbers.
    let (status, usage) = unsafe {
        let (mut status, mut usage) = (-1, std::mem::zeroed::<libc::rusage>());
        libc::wait4(child.id() as i32, &mut status, 0, &mut usage);
        (status, usage)
    };
    (status, errors, usage.ru_maxrss as u64 * 1024)
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}

pub fn dict(descr: &str, shape: &[usize]) -> String {
    let shape: String = shape.iter().map(|len| format!("{len}, ")).collect();
    format!("{{'descr': '{descr}', 'fortran_order': False, 'shape': ({shape}), }}")
}

pub fn npy_header(version: u8, dict: &str) -> Vec<u8> {
    let field = if version == 1 { 2 } else { 4 };
    let size = (8 + field + dict.len() + 1).next_multiple_of(64) - 8 - field;
    let text = format!("{dict}{}\n", " ".repeat(size - 1 - dict.len()));
    [b"\x93NUMPY", &[version, 0][..], &size.to_le_bytes()[..field], text.as_bytes()].concat()
}

/// A safetensors file whose header is `skew` bytes longer than a multiple of 8.
pub fn safetensors(tensors: &[(&str, &str, &[usize], Vec<u8>)], skew: usize) -> Vec<u8> {
    let (mut table, mut data) = (json!({"__metadata__": {"format": "pt"}}), Vec::new());
    for (name, dtype, shape, bytes) in tensors {
        let offsets = [data.len(), data.len() + bytes.len()];
        table[name] = json!({"dtype": dtype, "shape": shape, "data_offsets": offsets});
        data.extend(bytes);
    }
    let mut text = table.to_string().into_bytes();
    text.resize(text.len().next_multiple_of(8) + skew, b' ');
    [text.len().to_le_bytes().into(), text, data].concat()
}

pub fn encode(descr: &str, values: &[f64]) -> Vec<u8> {
    let one = |&x: &f64| {
        let mut bytes: Vec<u8> = match &descr[1..] {
            "f2" => f16::from_f64(x).to_le_bytes().into(),
            "V2" => bf16::from_f64(x).to_le_bytes().into(),
            "f4" => (x as f32).to_le_bytes().into(),
            "f8" => x.to_le_bytes().into(),
            _ => (x as i64).to_le_bytes()[..descr[2..].parse().unwrap()].into(),
        };
        if descr.starts_with('>') {
            bytes.reverse();
        }
        bytes
    };
    values.iter().flat_map(one).collect()
}

pub fn decode(descr: &str, bytes: &[u8]) -> Vec<f64> {
    let one = |bytes: &[u8]| match descr {
        "<f2" => f16::from_le_bytes(bytes.try_into().unwrap()).into(),
        "<V2" => bf16::from_le_bytes(bytes.try_into().unwrap()).into(),
        "<f4" => f32::from_le_bytes(bytes.try_into().unwrap()).into(),
        "<f8" => f64::from_le_bytes(bytes.try_into().unwrap()),
        "<i4" => i32::from_le_bytes(bytes.try_into().unwrap()).into(),
        "<i8" => i64::from_le_bytes(bytes.try_into().unwrap()) as f64,
        other => panic!("the output holds {other}"),
    };
    bytes.chunks(descr[2..].parse().unwrap()).map(one).collect()
}
