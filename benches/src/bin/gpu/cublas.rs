//! The peer: cuBLASLt with f32 sums, a 64 MiB workspace and no 16-bit partial sums.

use std::ptr::{from_ref, null_mut};

use anyhow::{Result, ensure};
use crossgemm::{DType, Device, DeviceMatrix, Precision};
use crossgemm_benches::{BLayout, Shape};
use cudarc::cublaslt::sys::{self, cudaDataType_t as Type};

const WORKSPACE_BYTES: usize = 64 << 20;
/// How many of its heuristic's best algorithms are tried.
const CANDIDATES: usize = 8;

pub struct Cublas {
    handle: sys::cublasLtHandle_t,
    workspace: DeviceMatrix<i8>,
}

/// A product as cuBLASLt describes it. It is column-major, so it computes Cᵀ = Bᵀ·Aᵀ. The few
/// bytes of its descriptors are left to the end of the process.
pub struct Matmul<'a> {
    library: &'a Cublas,
    operation: sys::cublasLtMatmulDesc_t,
    layouts: [sys::cublasLtMatrixLayout_t; 3],
    /// Alpha, as the bits of the accumulator's 1.
    one: u64,
    pub algorithms: Vec<sys::cublasLtMatmulAlgo_t>,
}

fn data_type(dtype: DType) -> Type {
    match dtype {
        DType::F16 => Type::CUDA_R_16F,
        DType::BF16 => Type::CUDA_R_16BF,
        DType::F64 => Type::CUDA_R_64F,
        DType::I8 => Type::CUDA_R_8I,
        DType::I32 => Type::CUDA_R_32I,
        _ => Type::CUDA_R_32F,
    }
}

/// Sets an attribute of a descriptor, which copies the value.
macro_rules! set {
    ($function:ident, $target:expr, $attribute:expr, $value:expr) => {{
        let value = $value;
        sys::$function($target, $attribute, from_ref(&value).cast(), size_of_val(&value))
            .result()?
    }};
}

impl Cublas {
    pub fn new(device: Device) -> Result<Self> {
        let mut handle = null_mut();
        // SAFETY: this loads NVIDIA's library, which cudarc would panic without.
        unsafe {
            ensure!(sys::is_culib_present(), "libcublasLt.so is not on the loader's path");
            sys::cublasLtCreate(&mut handle).result()?;
        }
        Ok(Self { handle, workspace: device.zeros(1, WORKSPACE_BYTES)? })
    }

    pub fn version(&self) -> String {
        // SAFETY: the library is loaded.
        let version = unsafe { sys::cublasLtGetVersion() };
        format!("cuBLASLt {}.{}.{}", version / 10000, version / 100 % 100, version % 100)
    }

    pub fn describe(
        &self,
        shape: &Shape,
        input: DType,
        output: DType,
        precision: Precision,
    ) -> Result<Matmul<'_>> {
        use sys::cublasComputeType_t::*;
        use sys::cublasLtMatmulDescAttributes_t::*;
        use sys::cublasLtMatmulPreferenceAttributes_t::*;
        use sys::cublasLtMatrixLayoutAttribute_t::*;
        let (compute, one) = match input {
            DType::F64 => (CUBLAS_COMPUTE_64F, 1f64.to_bits()),
            DType::I8 => (CUBLAS_COMPUTE_32I, 1),
            DType::F32 if precision == Precision::Tf32 => {
                (CUBLAS_COMPUTE_32F_FAST_TF32, 1f32.to_bits().into())
            }
            _ => (CUBLAS_COMPUTE_32F, 1f32.to_bits().into()),
        };
        let (&Shape { batch, m, n, k, .. }, transposed) = (shape, shape.b_layout == BLayout::Nk);
        let stored =
            [(if transposed { (k, n) } else { (n, k) }, input), ((k, m), input), ((n, m), output)];
        let (mut operation, mut layouts, mut preference) =
            (null_mut(), [null_mut(); 3], null_mut());
        // SAFETY: each attribute has the type that the library documents, and the results' array has
        // the length given.
        unsafe {
            sys::cublasLtMatmulDescCreate(&mut operation, compute, data_type(input.accumulator()))
                .result()?;
            set!(
                cublasLtMatmulDescSetAttribute,
                operation,
                CUBLASLT_MATMUL_DESC_TRANSA,
                i32::from(transposed)
            );
            for (layout, ((rows, cols), dtype)) in layouts.iter_mut().zip(stored) {
                sys::cublasLtMatrixLayoutCreate(
                    layout,
                    data_type(dtype),
                    rows as u64,
                    cols as u64,
                    rows as i64,
                )
                .result()?;
                if batch > 1 {
                    set!(
                        cublasLtMatrixLayoutSetAttribute,
                        *layout,
                        CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
                        batch as i32
                    );
                    set!(
                        cublasLtMatrixLayoutSetAttribute,
                        *layout,
                        CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                        (rows * cols) as i64
                    );
                }
            }
            sys::cublasLtMatmulPreferenceCreate(&mut preference).result()?;
            set!(
                cublasLtMatmulPreferenceSetAttribute,
                preference,
                CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                WORKSPACE_BYTES as u64
            );
            let wide_sums =
                sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
            // Where the output has the sums' type, every scheme keeps them wide.
            if output != input.accumulator() {
                set!(
                    cublasLtMatmulPreferenceSetAttribute,
                    preference,
                    CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                    wide_sums
                );
            }
            let mut results: [sys::cublasLtMatmulHeuristicResult_t; CANDIDATES] =
                std::mem::zeroed();
            let ([b, a, c], mut found) = (layouts, 0);
            sys::cublasLtMatmulAlgoGetHeuristic(
                self.handle,
                operation,
                b,
                a,
                c,
                c,
                preference,
                CANDIDATES as i32,
                results.as_mut_ptr(),
                &mut found,
            )
            .result()?;
            ensure!(found > 0, "cuBLASLt has no algorithm for {shape}");
            let algorithms = results[..found as usize].iter().map(|result| result.algo).collect();
            Ok(Matmul { library: self, operation, layouts, one, algorithms })
        }
    }
}

impl Matmul<'_> {
    /// Queues C = A·B by one of the algorithms, plus `addend`, which may be C, with beta = 1.
    ///
    /// # Safety
    ///
    /// The addresses are of device memory with the described layouts, and `stream` is alive.
    pub unsafe fn run(
        &self,
        algorithm: usize,
        [a, b, c]: [usize; 3],
        addend: Option<usize>,
        stream: usize,
    ) -> Result<()> {
        let [b_layout, a_layout, c_layout] = self.layouts;
        // SAFETY: the caller's promise.
        let status = unsafe {
            sys::cublasLtMatmul(
                self.library.handle,
                self.operation,
                from_ref(&self.one).cast(),
                b as _,
                b_layout,
                a as _,
                a_layout,
                from_ref(if addend.is_some() { &self.one } else { &0 }).cast(),
                addend.unwrap_or(c) as _,
                c_layout,
                c as _,
                c_layout,
                &self.algorithms[algorithm],
                self.library.workspace.as_ptr(),
                WORKSPACE_BYTES,
                stream as _,
            )
        };
        Ok(status.result()?)
    }
}
