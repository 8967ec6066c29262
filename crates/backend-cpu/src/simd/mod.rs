//! The few vector operations that the kernels are written in, and their forms on each
//! instruction set.
//!
//! Every method is inlined into an entry point that enables the instruction set (see
//! [`crate::kernel_set`]). All share one safety contract: the CPU has that instruction set, and each
//! pointer is valid for the elements that the method names. No pointer needs vector alignment.

use std::marker::PhantomData;
use std::mem::MaybeUninit;

/// Defines trait methods whose bodies are intrinsics.
macro_rules! methods {
    ($(fn $name:ident($($argument:tt)*) $(-> $result:ty)? $body:block)*) => {$(
        #[inline(always)]
        #[allow(unused_unsafe)]
        unsafe fn $name($($argument)*) $(-> $result)? {
            // SAFETY: the module's contract gives the instruction set and valid pointers.
            unsafe { $body }
        }
    )*};
}

#[cfg(target_arch = "x86_64")]
pub mod avx2;
#[cfg(target_arch = "x86_64")]
pub mod avx512;
#[cfg(any(target_arch = "x86_64", all(target_arch = "aarch64", target_endian = "little")))]
pub mod bf16_pairs;
#[cfg(all(target_arch = "aarch64", target_endian = "little"))]
pub mod neon;
pub mod portable;

/// The most lanes in any vector.
pub const MAX_LANES: usize = 16;

/// The type that accumulators are kept in.
pub trait Lane: Copy + Default {
    /// Converts alpha, beta or a constant.
    fn from_f64(value: f64) -> Self;
    fn plus(self, other: Self) -> Self;
}

macro_rules! lanes {
    ($($lane:ty: $add:path),*) => {$(
        impl Lane for $lane {
            #[inline(always)]
            fn from_f64(value: f64) -> Self {
                value as _
            }
            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                $add(self, other)
            }
        }
    )*};
}
lanes!(f32: std::ops::Add::add, f64: std::ops::Add::add, i32: i32::wrapping_add);

/// A register of f32, f64 or i32. Integer arithmetic wraps.
pub trait Vector: Copy {
    type Lane: Lane;
    const LANES: usize = size_of::<Self>() / size_of::<Self::Lane>();

    /// Whether it has the methods that take lanes apart, `load_after`, `permute` and `add_pairs`, and a
    /// `sum` that adds one half to the other again and again, so that rotating the lanes changes no bit.
    const SHUFFLES: bool = false;
    /// Whether it has `join` too.
    const JOINS: bool = false;
    /// The bytes to prefetch ahead of a B in memory, over all the streams that are read. Cores with
    /// 512-bit vectors need that many requests in flight, and older ones are slowed by as many.
    const IN_FLIGHT: usize = if size_of::<Self>() == 64 { 8 << 10 } else { 2 << 10 };

    unsafe fn splat(value: Self::Lane) -> Self;
    unsafe fn add(self, other: Self) -> Self;
    unsafe fn mul(self, other: Self) -> Self;
    /// `self * factor + addend`, fused where the instruction set can.
    unsafe fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// The sum of the lanes, added in a fixed order.
    unsafe fn sum(self) -> Self::Lane;
    /// Transposes the square held in the first `LANES` vectors.
    unsafe fn transpose(rows: &mut [Self; MAX_LANES]);

    methods! {
        fn sum_each(v: [Self; 4]) -> [Self::Lane; 4] { [v[0].sum(), v[1].sum(), v[2].sum(), v[3].sum()] }
        fn zero() -> Self { Self::splat(Self::Lane::default()) }
        fn constant(value: f64) -> Self { Self::splat(Self::Lane::from_f64(value)) }
        fn load(from: *const u8) -> Self { from.cast::<Self>().read_unaligned() }
        fn store(self, to: *mut u8) { to.cast::<Self>().write_unaligned(self) }
        fn every_second(from: *const u8) -> Self { Plain::<Self>::gather(from, 2 * size_of::<Self::Lane>() as isize) }
        fn store_masked(self, to: *mut u8, bytes: usize) { self.store_bytes(to, bytes) }
    }

    /// `load`, with zeros in place of the first `skipped` bytes, which are whole lanes and are not read.
    #[inline(always)]
    unsafe fn load_after(from: *const u8, skipped: usize) -> Self {
        assert!(skipped == 0, "these vectors have no masks");
        // SAFETY: the whole vector is the caller's.
        unsafe { Self::load(from) }
    }

    /// Each 32 bits are those of `self` that the same 32 bits of `places` count to.
    unsafe fn permute(self, _places: Self) -> Self {
        unreachable!("these vectors have no shuffles")
    }

    /// The sums of the first two lanes, the next two and so on, of `self` followed by `next`. Only for
    /// floats.
    unsafe fn add_pairs(self, _next: Self) -> Self {
        unreachable!("these vectors have no shuffles")
    }

    /// `permute`, from `self` followed by `next`.
    unsafe fn join(self, _next: Self, _places: Self) -> Self {
        unreachable!("these vectors have no shuffle of two")
    }

    /// Loads `bytes` bytes, at most a vector's, and zeroes the rest.
    #[inline(always)]
    unsafe fn load_bytes(from: *const u8, bytes: usize) -> Self {
        // SAFETY: the caller's `bytes` are readable and fit, and zero is a valid vector.
        unsafe { load_through_memory(from, bytes) }
    }

    /// Stores the first `bytes` bytes.
    #[inline(always)]
    unsafe fn store_bytes(self, to: *mut u8, bytes: usize) {
        // SAFETY: the caller's `bytes` are writable and no more than a vector's.
        unsafe { to.copy_from_nonoverlapping((&raw const self).cast(), bytes) }
    }
}

#[inline(always)]
unsafe fn load_through_memory<V>(from: *const u8, bytes: usize) -> V {
    let mut vector = MaybeUninit::<V>::zeroed();
    // SAFETY: as for `Vector::load_bytes`.
    unsafe {
        from.copy_to_nonoverlapping(vector.as_mut_ptr().cast(), bytes);
        vector.assume_init()
    }
}

/// What the activations need beyond [`Vector`].
pub trait Float: Vector {
    unsafe fn sub(self, other: Self) -> Self;
    unsafe fn div(self, other: Self) -> Self;
    unsafe fn abs(self) -> Self;
    /// The larger of the two; NaN if `self` is.
    unsafe fn at_least(self, floor: Self) -> Self;
    /// The smaller of the two; NaN if `self` is.
    unsafe fn at_most(self, ceiling: Self) -> Self;
    /// Shifts the lowest bits of the significand up into the exponent field.
    unsafe fn shift_into_exponent(self) -> Self;
}

/// A register of i32 whose lanes hold the codes of quantised weights.
pub trait Codes: Vector<Lane = i32> {
    type Floats: Float<Lane = f32>;
    /// Whether `look_up_floats` is one instruction.
    const LOOKS_UP_FAST: bool = false;

    /// Reads an unsigned byte into each lane.
    unsafe fn widen(from: *const u8) -> Self;
    unsafe fn and(self, other: Self) -> Self;
    unsafe fn or(self, other: Self) -> Self;
    unsafe fn shift_left(self, bits: u32) -> Self;
    unsafe fn shift_right(self, bits: u32) -> Self;
    unsafe fn shift_right_signed(self, bits: u32) -> Self;
    unsafe fn to_floats(self) -> Self::Floats;
    /// The entries that the lowest four bits of each lane name.
    unsafe fn look_up_floats(self, table: &[f32; 16]) -> Self::Floats;
    /// The entries that each byte, which is below 16, names.
    unsafe fn look_up_bytes(self, table: &[u8; 16]) -> Self;

    methods! {
        fn as_floats(self) -> Self::Floats { Self::Floats::load((&raw const self).cast()) }
        fn byte(self, index: u32) -> Self { self.shift_right(8 * index).and(Self::splat(0xff)) }
    }
}

/// Sums of unsigned codes of so many `bits` times activations from −127 to 127, a byte each.
pub trait ByteDot {
    type Words: Codes;
    /// Whether it takes 128 off codes of 8 bits.
    const SIGNED: bool;

    /// Adds two quads' products to each lane. A sum takes up to four such steps.
    unsafe fn accumulate(
        bits: u32,
        sum: Self::Words,
        codes: [Self::Words; 2],
        a: [Self::Words; 2],
    ) -> Self::Words;

    // A sum has the value that it starts from added at its `start`, or else at its `finish`.
    methods! {
        fn start(_bits: u32, from: Self::Words) -> Self::Words { from }
        fn finish(_bits: u32, sum: Self::Words, _from: Self::Words) -> Self::Words { sum }
    }
}

/// An element type in memory, and how it is read into vectors.
///
/// A lane holds one *word*: `K_GROUP` elements that are consecutive along k, in the form that a
/// [`Multiply`] consumes.
pub trait Source {
    type Vector: Vector;
    type Element: Copy + Default;
    const K_GROUP: usize = 1;
    const SIZE: usize = size_of::<Self::Element>();

    /// Reads `LANES * K_GROUP` consecutive elements.
    unsafe fn load(from: *const u8) -> Self::Vector;

    /// Reads `LANES` consecutive elements from each of `K_GROUP` rows, a word from each column.
    #[inline(always)]
    unsafe fn load_across(from: *const u8, _row_stride: isize) -> Self::Vector {
        // SAFETY: with one row, which this default is for, the same elements are read.
        unsafe { Self::load(from) }
    }

    /// Reads `LANES` elements that lie `step` bytes apart, and nothing between them.
    #[inline(always)]
    unsafe fn gather(from: *const u8, step: isize) -> Self::Vector {
        // Of a fixed length, this is put together in registers.
        let mut elements = [Self::Element::default(); MAX_LANES];
        // SAFETY: only the caller's elements are read, and the array holds any source's load.
        unsafe {
            for (i, element) in elements[..Self::Vector::LANES].iter_mut().enumerate() {
                *element = from.offset(i as isize * step).cast::<Self::Element>().read_unaligned();
            }
            Self::load(elements.as_ptr().cast())
        }
    }

    /// `gather`, of every second element.
    #[inline(always)]
    unsafe fn every_second(from: *const u8) -> Self::Vector {
        // SAFETY: the same elements are read.
        unsafe { Self::gather(from, 2 * Self::SIZE as isize) }
    }

    /// As `load`, of only `count` elements, with zeros after them.
    #[inline(always)]
    unsafe fn load_part(from: *const u8, count: usize) -> Self::Vector {
        // SAFETY: only the caller's elements are read; `load` never reads more than a vector.
        unsafe {
            let raw = Self::Vector::load_bytes(from, count * Self::SIZE);
            Self::load((&raw const raw).cast())
        }
    }
}

/// An element type that results are rounded to.
pub trait Sink: Source {
    /// Writes `LANES` elements, rounding to nearest even.
    unsafe fn store(vector: Self::Vector, to: *mut u8);

    /// Writes the first `count` elements.
    #[inline(always)]
    unsafe fn store_part(vector: Self::Vector, to: *mut u8, count: usize) {
        // SAFETY: `store` never writes more than a vector; only the caller's elements reach `to`.
        unsafe {
            let mut raw = Self::Vector::zero();
            Self::store(vector, (&raw mut raw).cast());
            raw.store_bytes(to, count * Self::SIZE);
        }
    }
}

/// The multiply-accumulate step on words.
pub trait Multiply {
    type Vector: Vector;
    /// The instruction reads B as unsigned bytes. B is then stored as B + 128, and each sum starts
    /// from a *compensation*, -128 times the sum of its row of A.
    const OFFSET_B: bool = false;
    /// Unrolled, a step that ends in an integer addition is regrouped by the compiler into more
    /// values than there are registers.
    const UNROLLS: bool = true;

    unsafe fn accumulate(acc: Self::Vector, a: Self::Vector, b: Self::Vector) -> Self::Vector;

    /// Turns words of B, as a [`Source`] loads them, into the form `accumulate` takes.
    #[inline(always)]
    unsafe fn encode_b(b: Self::Vector) -> Self::Vector {
        b
    }
}

/// Elements of the lane's own type, multiplied one by one.
pub struct Plain<V>(PhantomData<V>);
/// f16 widened to f32.
pub struct F16<V>(PhantomData<V>);
/// bf16 widened to f32.
pub struct Bf16<V>(PhantomData<V>);
/// A 256th of FP8 E4M3, widened to f32 by way of f16.
///
/// A code with its sign extended, and shifted left by 7, is the f16 of that 256th, but for
/// bit 14, which is a copy of the sign. Adding 1 to the code carries into that bit only for a NaN. So an
/// exclusive or with the sum's bit 14 sets it for a NaN, and clears it for a number.
pub struct E4M3<V>(PhantomData<V>);
/// FP8 E5M2, which is the high byte of an f16, widened to f32.
pub struct E5M2<V>(PhantomData<V>);
/// What `S` reads, times `FACTOR`.
pub struct Times<S, const FACTOR: u32>(PhantomData<S>);
/// i8 widened to i32.
pub struct Singles<V>(PhantomData<V>);
/// i8 widened to i16, two to a word.
#[cfg(target_arch = "x86_64")]
pub struct Pairs<V>(PhantomData<V>);
/// i8, four to a word.
#[cfg(any(target_arch = "x86_64", all(target_arch = "aarch64", target_endian = "little")))]
pub struct Quads<V>(PhantomData<V>);

impl<V: Vector> Source for Plain<V> {
    type Vector = V;
    type Element = V::Lane;
    methods! {
        fn load(from: *const u8) -> V { V::load(from) }
        fn every_second(from: *const u8) -> V { V::every_second(from) }
    }
}

impl<S: Source, const FACTOR: u32> Source for Times<S, FACTOR> {
    type Vector = S::Vector;
    type Element = S::Element;
    methods! {
        fn load(from: *const u8) -> S::Vector { S::load(from).mul(S::Vector::constant(FACTOR.into())) }
    }
}

impl<V: Vector> Sink for Plain<V> {
    methods! { fn store(vector: V, to: *mut u8) { vector.store(to) } }
}

impl<V: Vector> Multiply for Plain<V> {
    type Vector = V;
    methods! { fn accumulate(acc: V, a: V, b: V) -> V { a.mul_add(b, acc) } }
}

/// Asks for the cache line at `address`, which need not be valid.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults and changes no state.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}

/// As [`prefetch`], into the second-level cache.
#[inline(always)]
pub fn prefetch_l2(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults and changes no state.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}
