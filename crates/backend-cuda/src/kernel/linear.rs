//! The forms of the linear kernels.

use super::{Decoder, Instruction, Math};
use crate::chip::{Arch, Chip};

/// The instruction of the kernel, and the rows of A that its tile can have.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Form {
    pub name: &'static str,
    pub instruction: Instruction,
    /// Whether it has TMA and clusters, or else `cp.async`.
    pub is_hopper: bool,
    /// Whether A's rows are the instruction's rows, as in `linear_tall.cu`, and not its columns.
    pub is_tall: bool,
    /// The least, the greatest and the step.
    widths: [u32; 3],
    /// The rows of A in one instruction for 8-bit inputs, if the tile can have more.
    chunk: u32,
    /// The most blocks on one SM.
    pub blocks: u32,
    /// The rows of tiles that go across the weights together.
    pub raster_rows: u32,
    /// What a stage of the weights is a multiple of, in bytes.
    pub stage_alignment: u32,
    /// The rows of a box of a staged store, and the boxes that shared memory holds.
    pub box_rows: u32,
    pub boxes: u32,
}

const WGMMA: Form = Form {
    name: "linear-wgmma",
    instruction: Instruction::Wgmma,
    is_hopper: true,
    is_tall: false,
    widths: [16, 32, 16],
    chunk: 64,
    blocks: 2,
    // A tile's activations outweigh its weights.
    raster_rows: 4,
    stage_alignment: 1,
    // Three for each warpgroup.
    box_rows: 32,
    boxes: 6,
};
const SKINNY: Form =
    Form { name: "linear-skinny", instruction: Instruction::Mma, widths: [8, 16, 8], ..WGMMA };

pub(crate) static FORMS: [Form; 6] = [
    WGMMA,
    Form { widths: [48, 64, 16], ..WGMMA },
    Form { widths: [80, 256, 16], blocks: 1, ..WGMMA },
    SKINNY,
    Form {
        name: "linear-tall",
        is_tall: true,
        widths: [128, 256, 128],
        chunk: 128,
        blocks: 1,
        raster_rows: 8,
        // A swizzle of 64 bytes repeats after so many.
        stage_alignment: 512,
        // One for each warp.
        box_rows: 16,
        boxes: Form::CONSUMER_WARPS,
        ..WGMMA
    },
    // Two blocks would spill registers.
    Form { name: "linear-mma", is_hopper: false, widths: [8, 64, 8], blocks: 1, ..SKINNY },
];

impl Form {
    pub const CONSUMER_WARPS: u32 = 8;
    /// The most parts into which the kernel cuts the k of a grouped product.
    pub const MOST_GROUPED_PARTS: u32 = 8;

    /// The bytes of one warp's accumulators, which are an eighth of the tile.
    pub fn warp_sum_bytes(width: u32) -> u32 {
        4 * 16 * width
    }

    pub fn runs(&self, chip: &Chip) -> bool {
        if self.is_hopper { chip.arch == Arch::HOPPER } else { chip.arch >= Arch::AMPERE }
    }

    /// Whether the planner takes it without being asked to.
    pub fn is_chosen(&self, chip: &Chip) -> bool {
        self.runs(chip) && self.is_hopper == (chip.arch == Arch::HOPPER)
    }

    pub fn widths(&self) -> impl Iterator<Item = u32> + Clone + use<> {
        (self.widths[0]..=self.widths[1]).step_by(self.widths[2] as usize)
    }

    /// The widths of its instruction. Sums that are promoted need registers beside the accumulators, so a wide
    /// tile of 8-bit inputs goes in chunks.
    pub fn instruction_widths(
        &self,
        math: Math,
    ) -> std::iter::StepBy<std::ops::RangeInclusive<u32>> {
        let [least, most, step] = self.widths;
        let is_chunked = math.size() == 1 && most > self.chunk;
        let widths = if is_chunked { self.chunk..=self.chunk } else { least..=most };
        widths.step_by(step as usize)
    }

    /// Whether it is for so few rows that nothing but decoding takes time.
    pub fn is_skinny(&self) -> bool {
        self.is_hopper && self.instruction == Instruction::Mma
    }

    /// Whether it has a kernel for the weights of that decoder.
    pub fn reads(&self, decoder: Decoder, math: Math) -> bool {
        Decoder::all(self, math).contains(&decoder.in_form(self, math))
    }

    pub fn max_width(&self) -> u32 {
        self.widths[1]
    }

    /// Whether it has registers for a second set of accumulators.
    pub fn scales_sums(&self) -> bool {
        self.max_width() <= 32
    }

    /// Whether it has the epilogue for any types and strides, beside that of a model's layers. It
    /// takes as long to compile as all the rest.
    pub fn stores_any(&self, decoder: Decoder) -> bool {
        match (self.max_width(), decoder) {
            (64, _) | (32, Decoder::Int4Sums(_)) => true,
            (width, _) => width > 64 && decoder.undecoded().is_some(),
        }
    }

    /// Whether it can store through shared memory. Wide tiles of weights that need no decoding are done so
    /// soon that the store matters.
    pub fn stages_stores(&self, decoder: Decoder) -> bool {
        decoder.undecoded().is_some() && self.max_width() > 64
    }

    pub fn threads(&self) -> u32 {
        32 * (Self::CONSUMER_WARPS + if self.is_hopper { 4 } else { 2 })
    }
}
