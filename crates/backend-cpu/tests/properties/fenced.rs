//! Matrices that lie against an unmapped page, so that a stray access is a crash.

use crossgemm_api::{DType, Layout, MatMut, MatRef, bf16, f16};
use proptest::prelude::*;

/// How a matrix lies in memory.
#[derive(Clone, Copy, Debug)]
pub struct Placement {
    by_columns: bool,
    /// Elements from one to the next along the faster axis, and extra ones along the others.
    step: isize,
    gap: isize,
    reversed: [bool; 3],
    /// Against the page after it, rather than the one before.
    at_end: bool,
    /// Bytes between it and that page, which misalign it.
    skew: usize,
}

pub fn placements() -> impl Strategy<Value = Placement> {
    let rarely = || proptest::bool::weighted(0.08);
    let (step, gap) =
        (prop_oneof![9 => Just(1isize), 1 => 2..4isize], prop_oneof![Just(0isize), 0..20isize]);
    let (at_end, skew) =
        (proptest::bool::weighted(0.75), prop_oneof![3 => Just(0), 1 => 1..8usize]);
    (any::<bool>(), step, gap, [rarely(), rarely(), rarely()], at_end, skew).prop_map(
        |(by_columns, step, gap, reversed, at_end, skew)| Placement {
            by_columns,
            step,
            gap,
            reversed,
            at_end,
            skew,
        },
    )
}

impl Placement {
    /// By rows or by columns, with a `step` that may be negative, and against the page after it.
    pub fn stepped(by_columns: bool, step: isize) -> Self {
        let reversed = [false, step < 0 && by_columns, step < 0 && !by_columns];
        Self { by_columns, step: step.abs(), gap: 0, reversed, at_end: true, skew: 0 }
    }

    pub fn aligned(self) -> Self {
        Self { skew: 0, ..self }
    }

    fn layout(self, [outer, batch, rows, cols]: [usize; 4]) -> Layout {
        let (lines, length) = if self.by_columns { (cols, rows) } else { (rows, cols) };
        let pitch = length.max(1) as isize * self.step + self.gap;
        let item = pitch * lines as isize + if self.at_end { 0 } else { self.gap };
        let strides =
            if self.by_columns { [item, self.step, pitch] } else { [item, pitch, self.step] };
        let [item, row, col] =
            [0, 1, 2].map(|i| if self.reversed[i] { -strides[i] } else { strides[i] });
        Layout::strided(rows, cols, row, col)
            .batched(batch, item)
            .outer_batched(outer, item * batch as isize + item.signum() * self.gap)
    }
}

/// What the bytes between elements hold: NaN in every floating-point type.
const FILLER: u8 = 0xff;

pub struct Fenced {
    mapping: *mut u8,
    mapped: usize,
    /// The bytes from the lowest element to the highest.
    start: *mut u8,
    bytes: usize,
    offset: usize,
    dtype: DType,
    layout: Layout,
}

impl Fenced {
    pub fn new(dtype: DType, shape: [usize; 4], placement: Placement) -> Self {
        let layout = placement.layout(shape);
        let span = layout.span().unwrap();
        let bytes = span.len() * dtype.size();
        // SAFETY: the calls touch only the new mapping, and its inner pages are made writable.
        unsafe {
            let page = libc::sysconf(libc::_SC_PAGESIZE) as usize;
            let (inner, flags) = (
                (bytes + placement.skew).max(1).next_multiple_of(page),
                libc::MAP_PRIVATE | libc::MAP_ANONYMOUS,
            );
            let mapped = inner + 2 * page;
            let mapping = libc::mmap(std::ptr::null_mut(), mapped, libc::PROT_NONE, flags, -1, 0);
            assert_ne!(mapping, libc::MAP_FAILED);
            assert_eq!(
                libc::mprotect(mapping.add(page), inner, libc::PROT_READ | libc::PROT_WRITE),
                0
            );
            let mapping = mapping.cast::<u8>();
            mapping.add(page).write_bytes(FILLER, inner);
            let Placement { at_end, skew, .. } = placement;
            let start = mapping.add(page + if at_end { inner - bytes - skew } else { skew });
            Self { mapping, mapped, start, bytes, offset: span.start.unsigned_abs(), dtype, layout }
        }
    }

    fn bytes(&self) -> &[u8] {
        // SAFETY: the bytes are mapped and initialised, and this value owns them.
        unsafe { std::slice::from_raw_parts(self.start, self.bytes) }
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.bytes) }
    }

    pub fn view(&self) -> MatRef<'_> {
        // SAFETY: the view borrows this value.
        unsafe { self.alias() }
    }

    /// A view that borrows nothing, and must not outlive this value.
    pub unsafe fn alias<'a>(&self) -> MatRef<'a> {
        let first = self.start.wrapping_add(self.offset * self.dtype.size());
        // SAFETY: the layout lies within this value's bytes.
        unsafe { MatRef::from_raw_unaligned(first.cast(), self.dtype, self.layout) }.unwrap()
    }

    pub fn view_mut(&mut self) -> MatMut<'_> {
        let (dtype, offset, layout) = (self.dtype, self.offset, self.layout);
        MatMut::from_bytes(self.bytes_mut(), dtype, offset, layout).unwrap()
    }

    /// The bytes of every element, in row-major order.
    fn elements(&mut self, mut visit: impl FnMut(&mut [u8])) {
        let (layout, size, offset) = (self.layout, self.dtype.size(), self.offset as isize);
        let bytes = self.bytes_mut();
        let batch = layout.batch() as isize;
        for item in 0..layout.outer_batch() as isize * batch {
            for row in 0..layout.rows() as isize {
                let first = offset
                    + item / batch * layout.outer_stride()
                    + item % batch * layout.batch_stride()
                    + row * layout.row_stride();
                for col in 0..layout.cols() as isize {
                    visit(
                        &mut bytes[(first + col * layout.col_stride()) as usize * size..][..size],
                    );
                }
            }
        }
    }

    /// Fills the matrix with integers that every type holds exactly, and returns them.
    pub fn fill(&mut self, seed: &mut u64) -> Vec<i32> {
        self.fill_with_bits(seed, 3)
    }

    /// The same with signed integers of so many `bits`, which the type must hold.
    pub fn fill_with_bits(&mut self, seed: &mut u64, bits: u32) -> Vec<i32> {
        /// The codes of 0 to 4.
        const E4M3: [u8; 5] = [0, 0x38, 0x40, 0x44, 0x48];
        const E5M2: [u8; 5] = [0, 0x3c, 0x40, 0x42, 0x44];
        let (dtype, mut values) = (self.dtype, Vec::new());
        self.elements(|bytes| {
            *seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            let value = (*seed as i64 >> (64 - bits)) as i32;
            let fp8 = |codes: [u8; 5]| codes[value.unsigned_abs() as usize] | value as u8 & 0x80;
            match dtype {
                DType::F16 => bytes.copy_from_slice(&f16::from_f32(value as f32).to_ne_bytes()),
                DType::BF16 => bytes.copy_from_slice(&bf16::from_f32(value as f32).to_ne_bytes()),
                DType::F32 => bytes.copy_from_slice(&(value as f32).to_ne_bytes()),
                DType::F64 => bytes.copy_from_slice(&f64::from(value).to_ne_bytes()),
                DType::I8 => bytes[0] = value as u8,
                DType::F8E4M3 => bytes[0] = fp8(E4M3),
                DType::F8E5M2 => bytes[0] = fp8(E5M2),
                _ => bytes.copy_from_slice(&value.to_ne_bytes()),
            }
            values.push(value);
        });
        values
    }

    /// The elements, after checking that nothing between them has changed.
    pub fn into_values(mut self) -> Vec<f64> {
        let (dtype, mut values) = (self.dtype, Vec::new());
        self.elements(|bytes| {
            values.push(match dtype {
                DType::F16 => f16::from_ne_bytes(bytes.try_into().unwrap()).to_f64(),
                DType::BF16 => bf16::from_ne_bytes(bytes.try_into().unwrap()).to_f64(),
                DType::F32 => f32::from_ne_bytes(bytes.try_into().unwrap()).into(),
                DType::F64 => f64::from_ne_bytes(bytes.try_into().unwrap()),
                _ => i32::from_ne_bytes(bytes.try_into().unwrap()).into(),
            });
            bytes.fill(FILLER);
        });
        assert!(self.bytes() == vec![FILLER; self.bytes], "a byte between elements was written");
        values
    }
}

impl Drop for Fenced {
    fn drop(&mut self) {
        // SAFETY: the mapping is this value's own, and no view of it is left.
        unsafe { libc::munmap(self.mapping.cast(), self.mapped) };
    }
}
