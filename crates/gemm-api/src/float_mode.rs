//! The thread's floating-point mode: rounding, flushing of subnormals, and traps.
//!
//! Callers come in any mode: PyTorch can flush, Fortran can trap, and a library built with
//! `-ffast-math` flushes for whoever loads it. Products are computed in the default one.

use std::hint::black_box;

/// Runs `body` in the default mode, and leaves the thread's mode as it was. Threads that `body`
/// spawns start in the default mode too.
#[inline(always)]
pub fn with_default<T>(body: impl FnOnce() -> T) -> T {
    let found = register::read();
    if found & !register::FLAGS == register::DEFAULT { body() } else { switched(found, body) }
}

#[cold]
#[inline(never)]
fn switched<T>(found: register::Bits, body: impl FnOnce() -> T) -> T {
    struct Restore(register::Bits);
    impl Drop for Restore {
        fn drop(&mut self) {
            register::write(self.0);
        }
    }
    let _restore = Restore(found);
    register::write(register::DEFAULT);
    // The compiler knows nothing of modes, and could otherwise move arithmetic past either write.
    black_box(black_box(body)())
}

/// MXCSR. No code of ours uses the x87 unit, which has a mode of its own.
#[cfg(target_arch = "x86_64")]
mod register {
    use std::arch::asm;

    pub type Bits = u32;
    /// Every exception is masked.
    pub const DEFAULT: Bits = 0x1f80;
    /// These record exceptions, and change no result.
    pub const FLAGS: Bits = 0x3f;

    #[inline(always)]
    pub fn read() -> Bits {
        let mut bits = std::mem::MaybeUninit::uninit();
        // SAFETY: the instruction fills the variable, and does nothing else.
        unsafe {
            asm!("stmxcsr [{}]", in(reg) bits.as_mut_ptr(), options(nostack, preserves_flags));
            bits.assume_init()
        }
    }

    pub fn write(bits: Bits) {
        // SAFETY: the mode is the one that the compiler assumes, or the one that the caller chose.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &bits, options(nostack)) }
    }
}

/// FPCR.
#[cfg(target_arch = "aarch64")]
mod register {
    use std::arch::asm;

    pub type Bits = u64;
    pub const DEFAULT: Bits = 0;
    pub const FLAGS: Bits = 0;

    #[inline(always)]
    pub fn read() -> Bits {
        let bits;
        // SAFETY: the instruction only reads a register.
        unsafe { asm!("mrs {}, fpcr", out(reg) bits, options(nomem, nostack, preserves_flags)) };
        bits
    }

    pub fn write(bits: Bits) {
        // SAFETY: the mode is the one that the compiler assumes, or the one that the caller chose.
        unsafe { asm!("msr fpcr, {}", in(reg) bits, options(nostack)) }
    }
}

/// Elsewhere the caller must keep the default mode.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod register {
    pub type Bits = u8;
    pub const DEFAULT: Bits = 0;
    pub const FLAGS: Bits = 0;

    pub fn read() -> Bits {
        DEFAULT
    }

    pub fn write(_: Bits) {}
}
