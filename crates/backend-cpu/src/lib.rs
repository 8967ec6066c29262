//! The CPU back end of crossgemm.
//!
//! Programs reach it through the `crossgemm` crate, as the device `cpu`. Its kernels are named
//! after their instruction sets, and the fastest that the CPU runs is chosen at run time.
//!
//! A call uses as many threads as it names, else as `CROSSGEMM_THREADS` says, else as the
//! affinity mask and the cgroup's quota allow; small products use fewer.

// A call flows engine -> job -> plan -> loops -> kernel_set -> kernels -> simd.
//
// The blocking is BLIS's: a micro-kernel holds an mr × nr tile of C in registers, and a
// macro-kernel sweeps an mc × kc block of A over a kc × nc block of B, which lies in panels nr
// wide. A *word* is what one lane multiplies in one step: one float, or the two bf16 or the one,
// two or four i8 of a k group.
mod caches;
mod engine;
mod isa;
mod job;
mod kernel_set;
mod kernels;
mod loops;
mod openmp;
mod plan;
mod pool;
mod quantised;
mod reproducible;
mod scales;
mod scratch;
mod simd;
mod strided;
mod weights;

pub use engine::{Cpu, CpuEngine};
#[doc(hidden)]
pub use openmp::OpenMp;
