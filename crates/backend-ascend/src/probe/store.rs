//! The memory of a probe's operands.

use crossgemm_api::backend::{Buffer as _, Memory, Operand};
use crossgemm_api::quant::ScaleType;
use crossgemm_api::{DType, Layout, Result, bf16, f16};

use crate::acl::Buffer;
use crate::launch::Launcher;

/// What lies between an operand's elements: NaN in every floating-point type.
const FILLER: u8 = 0xff;

/// Every (item, row, column) of a layout, with a shared matrix only once.
pub fn positions(layout: Layout) -> impl Iterator<Item = [usize; 3]> {
    let items = if layout.batch_stride() == 0 { 1 } else { layout.batch() };
    let lines = (0..items).flat_map(move |item| (0..layout.rows()).map(move |row| (item, row)));
    lines.flat_map(move |(item, row)| (0..layout.cols()).map(move |col| [item, row, col]))
}

/// An operand's memory, with filler in its gaps and one element of it at each end.
pub struct Store {
    dtype: DType,
    layout: Layout,
    /// The byte offset of element (0, 0, 0).
    first: usize,
    bytes: Vec<u8>,
    buffer: Option<Buffer>,
}

impl Store {
    pub fn new(dtype: DType, layout: Layout, value: &dyn Fn([usize; 3]) -> f64) -> Self {
        let span = layout.span().expect("a probe is small");
        let first = (span.start.unsigned_abs() + 1) * dtype.size();
        let bytes = vec![FILLER; (span.len() + 2) * dtype.size()];
        let mut store = Self { dtype, layout, first, bytes, buffer: None };
        positions(layout).for_each(|at| encode(dtype, value(at), store.element(at)));
        store
    }

    fn element(&mut self, at: [usize; 3]) -> &mut [u8] {
        let ([item, row, col], l, size) = (at.map(|i| i as isize), self.layout, self.dtype.size());
        let offset = item * l.batch_stride() + row * l.row_stride() + col * l.col_stride();
        &mut self.bytes[self.first.wrapping_add_signed(offset * size as isize)..][..size]
    }

    pub fn download(&mut self) -> Result<()> {
        self.buffer.as_ref().map_or(Ok(()), |buffer| buffer.read(0, &mut self.bytes))
    }

    /// An element, which filler then replaces.
    pub fn take(&mut self, at: [usize; 3]) -> f64 {
        let value = decode(self.dtype, self.element(at));
        self.element(at).fill(FILLER);
        value
    }

    /// For after every element has been taken.
    pub fn check_filler(&self) -> Result<(), String> {
        match self.bytes.iter().all(|&byte| byte == FILLER) {
            true => Ok(()),
            false => Err("memory beside C was overwritten".to_owned()),
        }
    }

    pub fn operand(&mut self, launcher: &Launcher, memory: Memory) -> Result<Operand> {
        let mut start = self.bytes.as_mut_ptr();
        if memory == Memory::Device {
            let buffer = self.buffer.insert(launcher.context.buffer(self.bytes.len())?);
            buffer.write(0, &self.bytes)?;
            start = std::ptr::without_provenance_mut(buffer.address());
        }
        Ok(Operand::new(self.dtype, self.layout).at(start.wrapping_add(self.first), memory))
    }
}

pub fn rounded(dtype: DType, value: f64) -> f64 {
    let bytes = &mut [0; 4][..dtype.size()];
    encode(dtype, value, bytes);
    decode(dtype, bytes)
}

fn encode(dtype: DType, value: f64, to: &mut [u8]) {
    match dtype {
        DType::F16 => to.copy_from_slice(&f16::from_f32(value as f32).to_ne_bytes()),
        DType::BF16 => to.copy_from_slice(&bf16::from_f32(value as f32).to_ne_bytes()),
        DType::I8 => to[0] = value as i8 as u8,
        DType::F8E4M3 => to[0] = ScaleType::E4M3.encode(value as f32) as u8,
        DType::F8E5M2 => to[0] = (f16::from_f64(value).to_bits() >> 8) as u8,
        DType::I32 => to.copy_from_slice(&(value as i32).to_ne_bytes()),
        DType::F32 => to.copy_from_slice(&(value as f32).to_ne_bytes()),
        _ => unreachable!("the planner declines {dtype}"),
    }
}

fn decode(dtype: DType, from: &[u8]) -> f64 {
    match (dtype, from) {
        (DType::F16, &[a, b]) => f16::from_ne_bytes([a, b]).into(),
        (DType::BF16, &[a, b]) => bf16::from_ne_bytes([a, b]).into(),
        (DType::I32, &[a, b, c, d]) => i32::from_ne_bytes([a, b, c, d]).into(),
        (DType::F32, &[a, b, c, d]) => f32::from_ne_bytes([a, b, c, d]).into(),
        _ => unreachable!("{dtype} is not an output type"),
    }
}
