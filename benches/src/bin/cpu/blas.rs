//! OpenBLAS and MKL, loaded at run time. Each routine that can compute a shape is a peer of its own.

use std::ffi::{CStr, c_char, c_int};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use crossgemm::{DType, Element};
use crossgemm_benches::{BLayout, Shape};
use libloading::Library;

use crate::peers::{Multiply, Peer, mirror};
use crate::suite::is_gram;

/// A library's routines and its version, if it is installed.
type Loaded = Result<Option<(Vec<Peer>, String)>>;

pub fn openblas(path: Option<&Path>, threads: usize) -> Loaded {
    let script = "import scipy_openblas32 as it; print(it.get_lib_dir() + '/libscipy_openblas.so')";
    let Some(library) = open(path, script)? else {
        eprintln!("OpenBLAS is left out: `pip install scipy-openblas32`, or give --openblas");
        return Ok(None);
    };
    // SAFETY: the signatures are those of its cblas.h.
    unsafe {
        let set_threads: unsafe extern "C" fn(Int) =
            *library.get("scipy_openblas_set_num_threads")?;
        let config: unsafe extern "C" fn() -> *const c_char =
            *library.get("scipy_openblas_get_config")?;
        set_threads(threads as Int);
        ensure!(!config().is_null(), "OpenBLAS does not tell its version");
        let version = CStr::from_ptr(config()).to_string_lossy().into_owned();
        Ok(Some((both_types(library, "OpenBLAS", "scipy_cblas_")?, version)))
    }
}

pub fn mkl(path: Option<&Path>, threads: usize) -> Loaded {
    let script = "from importlib.metadata import files\n\
                  print(next(it for it in files('mkl') if 'libmkl_rt.so' in it.name).locate())";
    let Some(library) = open(path, script)? else {
        eprintln!("MKL is left out: `pip install mkl`, or give --mkl");
        return Ok(None);
    };
    // SAFETY: the signatures are those of its mkl_service.h, and the text has room for 255 bytes.
    unsafe {
        let set_threads: unsafe extern "C" fn(Int) = *library.get("MKL_Set_Num_Threads")?;
        let describe: unsafe extern "C" fn(*mut u8, Int) =
            *library.get("MKL_Get_Version_String")?;
        let mut text = [0; 256];
        set_threads(threads as Int);
        describe(text.as_mut_ptr(), 255);
        let version = CStr::from_bytes_until_nul(&text)?.to_string_lossy().trim().to_owned();
        Ok(Some((both_types(library, "MKL", "cblas_")?, version)))
    }
}

/// Loads for good the library at `path`, or else the one whose path a Python `script` prints.
fn open(path: Option<&Path>, script: &str) -> Result<Option<&'static Library>> {
    let installed = || {
        let output = Command::new("python3").args(["-c", script]).output().ok()?;
        output
            .status
            .success()
            .then(|| PathBuf::from(String::from_utf8_lossy(&output.stdout).trim()))
    };
    let Some(path) = path.map(Path::to_owned).or_else(installed) else { return Ok(None) };
    // SAFETY: the user named or installed the library.
    let library = unsafe { Library::new(&path) };
    Ok(Some(Box::leak(Box::new(
        library.with_context(|| format!("cannot use {}", path.display()))?,
    ))))
}

type Int = c_int;
type In = *const u8;
type Out = *mut u8;
#[rustfmt::skip]
type Gemm<T> = unsafe extern "C" fn(Int, Int, Int, Int, Int, Int, T, In, Int, In, Int, T, Out, Int);
type Gemv<T> = unsafe extern "C" fn(Int, Int, Int, Int, T, In, Int, In, Int, T, Out, Int);
type Dot<T> = unsafe extern "C" fn(Int, In, Int, In, Int) -> T;
type Ger<T> = unsafe extern "C" fn(Int, Int, Int, T, In, Int, In, Int, Out, Int);
type Syrk<T> = unsafe extern "C" fn(Int, Int, Int, Int, Int, T, In, Int, T, Out, Int);

const ROW_MAJOR: Int = 101;
const AS_STORED: Int = 111;
const TRANSPOSED: Int = 112;
const LOWER: Int = 122;

fn both_types(library: &Library, name: &str, prefix: &str) -> Result<Vec<Peer>> {
    let [singles, doubles] =
        [routines::<f32>(library, name, prefix)?, routines::<f64>(library, name, prefix)?];
    Ok(singles.into_iter().chain(doubles).collect())
}

fn routines<T: Element + From<f32>>(
    library: &Library,
    name: &str,
    prefix: &str,
) -> Result<[Peer; 5]> {
    let letter = if T::DTYPE == DType::F32 { 's' } else { 'd' };
    let symbol = |routine: &str| format!("{prefix}{letter}{routine}");
    let peer = |routine: &str, takes: fn(&Shape) -> bool, multiply: Multiply| Peer {
        name: format!("{name}{routine}"),
        dtype: T::DTYPE,
        takes,
        multiply,
    };
    let (one, zero) = (T::from(1.0), T::from(0.0));
    let sides = |shape: &Shape| [shape.m, shape.n, shape.k].map(|side| side as Int);
    // SAFETY: the signatures are those of cblas.h, and each call has the contract of `Multiply`.
    unsafe {
        let gemm: Gemm<T> = *library.get(&*symbol("gemm"))?;
        let gemv: Gemv<T> = *library.get(&*symbol("gemv"))?;
        let dot: Dot<T> = *library.get(&*symbol("dot"))?;
        let ger: Ger<T> = *library.get(&*symbol("ger"))?;
        let syrk: Syrk<T> = *library.get(&*symbol("syrk"))?;
        let gemm = move |shape: &Shape, a, b, c| {
            let [m, n, k] = sides(shape);
            let ((of_a, lda), (of_b, ldb)) = match shape.b_layout {
                BLayout::Kn if is_gram(shape) => ((TRANSPOSED, m), (AS_STORED, n)),
                BLayout::Kn => ((AS_STORED, k), (AS_STORED, n)),
                BLayout::Nk => ((AS_STORED, k), (TRANSPOSED, k)),
            };
            gemm(ROW_MAJOR, of_a, of_b, m, n, k, one, a, lda, b, ldb, zero, c, n)
        };
        let gemv = move |shape: &Shape, a, b, c| match (sides(shape), shape.b_layout) {
            ([m, 1, k], _) => gemv(ROW_MAJOR, AS_STORED, m, k, one, a, k, b, 1, zero, c, 1),
            ([_, n, k], BLayout::Nk) => {
                gemv(ROW_MAJOR, AS_STORED, n, k, one, b, k, a, 1, zero, c, 1)
            }
            ([_, n, k], BLayout::Kn) => {
                gemv(ROW_MAJOR, TRANSPOSED, k, n, one, b, n, a, 1, zero, c, 1)
            }
        };
        let dot = move |shape: &Shape, a, b, c: Out| *c.cast() = dot(shape.k as Int, a, 1, b, 1);
        // It can only add to C.
        let ger = move |shape: &Shape, a, b, c: Out| {
            let [m, n, _] = sides(shape);
            c.cast::<T>().write_bytes(0, shape.m * shape.n);
            ger(ROW_MAJOR, m, n, one, a, 1, b, 1, c, n)
        };
        // It writes one triangle.
        let syrk = move |shape: &Shape, a, _, c: Out| {
            let [_, n, k] = sides(shape);
            let (form, lda) =
                if shape.b_layout == BLayout::Kn { (TRANSPOSED, n) } else { (AS_STORED, k) };
            syrk(ROW_MAJOR, LOWER, form, n, k, one, a, lda, zero, c, n);
            mirror::<T>(c.cast(), shape.n)
        };
        Ok([
            peer("", |_| true, Box::new(gemm)),
            peer(" gemv", |it| it.m == 1 || it.n == 1, Box::new(gemv)),
            peer(" dot", |it| it.m == 1 && it.n == 1, Box::new(dot)),
            peer(" ger", |it| it.k == 1, Box::new(ger)),
            peer(" syrk", is_gram, Box::new(syrk)),
        ])
    }
}
