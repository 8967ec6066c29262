//! The second half of the peer's gated product: one kernel for SiLU and the multiplication, with
//! 16-byte accesses, as inference engines have it.

use anyhow::Result;
use cudarc::driver::{result, sys};

const SOURCE: &str = r#"
__device__ float gated(unsigned gate, unsigned up) {
    float x = __uint_as_float(gate);
    return __fdividef(x, 1.f + __expf(-x)) * __uint_as_float(up);
}
__device__ unsigned pair(unsigned gate, unsigned up) {
    unsigned both;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both)
        : "f"(gated(gate & 0xffff0000, up & 0xffff0000)), "f"(gated(gate << 16, up << 16)));
    return both;
}
extern "C" __global__ void swiglu(const uint4* both, uint4* out, unsigned long long vectors) {
    unsigned long long row = blockIdx.y, col = blockIdx.x * blockDim.x + threadIdx.x;
    if (col >= vectors) return;
    uint4 g = both[2 * row * vectors + col], u = both[(2 * row + 1) * vectors + col];
    out[row * vectors + col] = {pair(g.x, u.x), pair(g.y, u.y), pair(g.z, u.z), pair(g.w, u.w)};
}"#;
const THREADS: usize = 256;

/// The kernel, for bf16. It stays loaded.
pub struct Swiglu(sys::CUfunction);

impl Swiglu {
    /// Compiles it for the current context.
    pub fn new() -> Result<Self> {
        let options =
            cudarc::nvrtc::CompileOptions { arch: Some("compute_80"), ..Default::default() };
        let ptx = std::ffi::CString::new(
            cudarc::nvrtc::compile_ptx_with_opts(SOURCE, options)?.to_src(),
        )?;
        // SAFETY: the text is the compiler's, and the module is never unloaded.
        unsafe {
            let module = result::module::load_data(ptx.as_ptr().cast())?;
            Ok(Self(result::module::get_function(module, c"swiglu".to_owned())?))
        }
    }

    /// Queues `out` = SiLU(gate) · up, for m rows of `both` that each have n of the gate and then n of up.
    ///
    /// # Safety
    ///
    /// The addresses are of device memory of those sizes, n is a multiple of 8, and `stream` is alive.
    pub unsafe fn run(
        &self,
        [both, out]: [usize; 2],
        [m, n]: [usize; 2],
        stream: usize,
    ) -> Result<()> {
        let mut values = [both, out, n / 8];
        let mut params = values.each_mut().map(|value| std::ptr::from_mut(value).cast());
        let (grid, block) =
            (((n / 8).div_ceil(THREADS) as u32, m as u32, 1), (THREADS as u32, 1, 1));
        // SAFETY: the caller's promise.
        unsafe { result::launch_kernel(self.0, grid, block, 0, stream as _, &mut params) }?;
        Ok(())
    }
}
