//! Codes in rows, with their scales in a grid beside them: what most formats in safetensors are.

use crossgemm_api::Result;
use crossgemm_api::quant::{Rows, Scheme, Source};

use crate::Tensor;
use crate::codes::{reorder, unpack};

pub struct Planes<'a> {
    /// The rows of all the matrices, and k.
    pub shape: [usize; 2],
    pub scheme: Scheme,
    /// Rows of equal length, with the codes from the lowest bits up.
    pub codes: Tensor<'a>,
    /// A row of scales for every `block_rows` rows of a matrix, which has `n`.
    pub scales: &'a [u8],
    pub block_rows: usize,
    pub n: usize,
    /// In the grid of the scales: as I8, or as codes in words that run along n.
    pub zero_points: Option<Tensor<'a>>,
    /// The scale of the whole tensor, if the scheme has super-groups.
    pub global_scale: f32,
    pub order: Option<Vec<u32>>,
}

impl<'a> Planes<'a> {
    /// With a row of scales for each row of codes.
    pub fn new(shape: [usize; 2], scheme: Scheme, codes: Tensor<'a>, scales: Tensor<'a>) -> Self {
        let (scales, n) = (scales.bytes, shape[0]);
        Self {
            shape,
            scheme,
            codes,
            scales,
            block_rows: 1,
            n,
            zero_points: None,
            global_scale: 1.0,
            order: None,
        }
    }

    fn zero_point(&self, tensor: &Tensor, line: usize, group: usize, groups: usize) -> f32 {
        let bits = self.scheme.bits as usize;
        match tensor.dtype {
            "I8" => f32::from(tensor.bytes[line * groups + group] as i8) + (1 << (bits - 1)) as f32,
            _ => {
                (tensor.word(line * bits / 32 * groups + group) >> (line * bits % 32)
                    & ((1 << bits) - 1)) as f32
            }
        }
    }
}

impl Source for Planes<'_> {
    fn shape(&self) -> [usize; 2] {
        self.shape
    }

    fn scheme(&self) -> Scheme {
        self.scheme
    }

    fn column_order(&self) -> Option<&[u32]> {
        self.order.as_deref()
    }

    fn read(&self, first: usize, rows: Rows) -> Result<()> {
        let Rows { codes, numbers: [scales, zero_points, global_scales, _], .. } = rows;
        let ([all, k], kind) = (self.shape, self.scheme.scale_type);
        let (groups, row_bytes) = (k.div_ceil(self.scheme.group), self.codes.bytes.len() / all);
        for (index, (codes, scales)) in
            codes.chunks_mut(k).zip(scales.chunks_mut(groups)).enumerate()
        {
            let row = first + index;
            let line =
                row / self.n * self.n.div_ceil(self.block_rows) + row % self.n / self.block_rows;
            unpack(self.scheme.bits, &self.codes.bytes[row * row_bytes..], codes);
            kind.read(&self.scales[line * groups * kind.size()..], scales);
            if let Some(tensor) = &self.zero_points {
                for (group, place) in zero_points[index * groups..][..groups].iter_mut().enumerate()
                {
                    *place = self.zero_point(tensor, line, group, groups);
                }
            }
        }
        // These alone are in two's complement.
        if self.codes.dtype == "I8" {
            codes.iter_mut().for_each(|code| *code ^= 0x80);
        }
        global_scales.fill(self.global_scale);
        reorder(self.column_order(), codes);
        Ok(())
    }
}
