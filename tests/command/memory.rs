//! Peak memory stays within the operands, the output and 128 MiB.

use std::fs::File;
use std::os::unix::fs::FileExt;

use crate::support::{Folder, dict, encode, measure, npy_header};

const ROWS: usize = 9_001;
const K: usize = 8_000;

/// A sparse file, so that this process stays small: a child's peak starts from its parent's.
/// Row r of it is zeros and then r mod 1000.
fn large(folder: &Folder, descr: &str, shape: &[usize]) {
    let (header, size) = (npy_header(1, &dict(descr, shape)), encode(descr, &[0.]).len());
    let file = File::create(folder.path("large.npy")).unwrap();
    file.write_all_at(&header, 0).unwrap();
    for row in (0..ROWS).step_by(9) {
        let position = header.len() + ((row + 1) * K - 1) * size;
        file.write_all_at(&encode(descr, &[(row % 1000) as f64]), position as u64).unwrap();
    }
}

/// The result of `run`, once its peak memory is checked.
fn bounded(folder: &Folder, operands: &str) -> Vec<f64> {
    let mut command = folder.command(&format!("run {operands} --backend cpu -o out.npy"));
    let (status, errors, peak) = measure(&mut command);
    assert_eq!(status, 0, "{operands}: {errors}");
    let size = |name: &String| folder.path(name).metadata().unwrap().len();
    let files: u64 = folder.names().iter().map(size).sum();
    assert!(peak <= files + (128 << 20), "{operands}: {peak} bytes for files of {files}");
    folder.load("out.npy").values
}

fn check(folder: &Folder, operands: &str, added: f64) {
    let wanted =
        (0..ROWS).map(|row| added + if row % 9 == 0 { 2. * (row % 1000) as f64 } else { 0. });
    assert!(bounded(folder, operands).into_iter().eq(wanted), "{operands}");
}

#[test]
fn mapped_swapped_and_promoted_inputs() {
    let folder = Folder::new();
    folder.save("f32.npy", "<f4", &[K], &[2.; K]);
    folder.save("f64.npy", "<f8", &[K], &[2.; K]);
    folder.save("one.npy", "<f8", &[ROWS], &[1.; ROWS]);
    for descr in ["<f4", ">f4"] {
        large(&folder, descr, &[ROWS, K]);
        check(&folder, "large.npy f32.npy", 0.);
    }
    // These are four times as large in f64, so they take several panels: of rows, of columns, and
    // of batch items.
    large(&folder, "<f2", &[ROWS, K]);
    check(&folder, "large.npy f64.npy --beta 3 --c one.npy", 3.);
    check(&folder, "f64.npy large.npy --transpose-b --bias one.npy", 1.);
    large(&folder, "<f2", &[ROWS, 1, K]);
    check(&folder, "large.npy f64.npy", 0.);
}

#[test]
fn a_promoted_row_that_is_too_long_by_itself() {
    let folder = Folder::new();
    large(&folder, "<f2", &[ROWS * K]);
    folder.save("one.npy", "<f8", &[], &[1.]);
    let operands = "large.npy large.npy --dtype f64 --alpha -1 --beta 4e8 --c one.npy \
                    --bias one.npy --activation relu";
    let squares: usize = (0..ROWS).step_by(9).map(|row| (row % 1000).pow(2)).sum();
    assert_eq!(bounded(&folder, operands), [4e8 + 1. - squares as f64]);
}
