//! Passing host operands of any size through a device's memory, in panels of C. k is never cut, so
//! each element is still rounded once.

use std::array::from_fn;
use std::ptr::without_provenance_mut;

use crossgemm_api::backend::{Memory, Role, Spec};
use crossgemm_api::{ErrorKind, Result};

use crate::{Output, Pitch, Staging};

/// The share of the device's memory that a call's panels take, if that much is free.
const MEMORY_SHARE: usize = 4;
/// Below this, the CPU would be faster than smaller panels.
const LEAST_BUDGET: usize = 256 << 10;
/// Overlap is worth its overhead down to this much traffic a panel, and gains little past this count.
const PANEL_BYTES: usize = 16 << 20;
const PANELS: usize = 8;
/// Rows and columns are cut at multiples of this, to keep tiles whole and addresses aligned.
const GRAIN: usize = 256;
/// The bytes that each staged operand is aligned to.
const ALIGNMENT: usize = 512;

/// The axes of [`Spec::extent`].
const OUTER: usize = 0;
const BATCH: usize = 1;
const ROWS: usize = 2;
const COLS: usize = 3;

/// How a back end takes host operands.
#[derive(Clone, Copy, Debug)]
pub struct Streaming {
    /// The pitch that its kernels want.
    pub pitch: Pitch,
    /// Whether it uploads a panel while the one before is in use, which takes room for both.
    pub overlaps: bool,
}

/// A host operand, and the device address of its copy.
pub type Transfer = (Staging, usize);

/// One box of C.
#[derive(Debug)]
pub struct Panel<'a> {
    /// What it reads, and the panel before has not left on the device.
    pub uploads: Vec<Transfer>,
    /// Its product, with every operand that has elements on the device.
    pub spec: Spec<'a>,
    /// Its part of C, if that is on the host.
    pub download: Option<Transfer>,
}

impl Streaming {
    /// Gives `run` the panels that suit a device of `memory_bytes`, and then smaller ones for as long
    /// as it runs out of memory before C is touched.
    pub fn run<'a, T>(
        self,
        spec: &Spec<'a>,
        memory_bytes: usize,
        output: &Output,
        mut run: impl FnMut(&Panels<'a>) -> Result<T>,
    ) -> Result<T> {
        let mut panels = self.panels(spec, memory_bytes / MEMORY_SHARE);
        loop {
            let error = match run(&panels) {
                Err(error) if error.kind() == ErrorKind::OutOfMemory && !output.is_touched() => {
                    error
                }
                outcome => return outcome,
            };
            let budget = panels.device_bytes() / 2;
            panels = self.panels(spec, budget);
            if budget < LEAST_BUDGET || panels.device_bytes() > budget {
                return Err(error);
            }
        }
    }

    /// For estimates: the call as the kernels would see it in one panel, and the bytes copied.
    pub fn at_once<'a>(self, spec: &Spec<'a>) -> (Spec<'a>, f64) {
        self.staged(spec).fold((*spec, 0.0), |(staged, bytes), (role, staging)| {
            let copies = f64::from(u8::from(is_uploaded(spec, role)) + u8::from(role == Role::C));
            let copy =
                staging.at(without_provenance_mut(ALIGNMENT * (1 + role as usize)), Memory::Device);
            (staged.with_operand(role, copy), bytes + copies * staging.bytes() as f64)
        })
    }

    /// The operands that have elements in host memory.
    fn staged(self, spec: &Spec) -> impl Iterator<Item = (Role, Staging)> {
        let on_host = spec
            .operands()
            .filter(|(_, it)| it.memory() == Memory::Host && !it.layout().is_empty());
        on_host.map(move |(role, operand)| (role, Staging::of(operand, self.pitch)))
    }

    /// Panels that are small enough to overlap, and to fit in `budget` bytes if any can.
    pub fn panels<'a>(self, spec: &Spec<'a>, budget: usize) -> Panels<'a> {
        let mut panels = Panels { spec: *spec, streaming: self, size: spec.extent() };
        if self.overlaps {
            let count = (panels.device_bytes() / PANEL_BYTES).clamp(1, PANELS);
            if spec.outer_batch() > 1 || spec.batch() >= count {
                panels.divide(panels.next_axis(), count);
            } else if panels.size[panels.longer_side()] > GRAIN {
                panels.divide(panels.longer_side(), count);
            }
        }
        while panels.device_bytes() > budget && panels.can_divide() {
            panels.divide(panels.next_axis(), 2);
        }
        panels
    }
}

/// A residual that is C itself gets a copy of its own.
fn is_uploaded(spec: &Spec, role: Role) -> bool {
    role != Role::C || spec.beta() != 0.0
}

/// A call, and the size of every panel of it but those at the edges.
#[derive(Clone, Copy, Debug)]
pub struct Panels<'a> {
    spec: Spec<'a>,
    streaming: Streaming,
    size: [usize; 4],
}

/// The device memory of one host operand: `count` places of `bytes`, which panels take in turn.
#[derive(Clone, Copy, Default)]
struct Slot {
    offset: usize,
    bytes: usize,
    count: usize,
}

impl<'a> Panels<'a> {
    /// The whole call.
    pub fn spec(&self) -> &Spec<'a> {
        &self.spec
    }

    /// Packed weights cannot be cut. Nor is the B of a batch-invariant call, since the order of its
    /// sums may follow n.
    fn longer_side(&self) -> usize {
        let is_whole = self.spec.batch_invariant() || self.spec.b().memory() == Memory::Packed;
        if self.size[COLS] > self.size[ROWS] && !is_whole { COLS } else { ROWS }
    }

    /// Batches are cut first, since their panels share the least.
    fn next_axis(&self) -> usize {
        [OUTER, BATCH].into_iter().find(|&axis| self.size[axis] > 1).unwrap_or(self.longer_side())
    }

    /// Where B stays whole and may alone pass the budget, thinner panels would only be slower.
    fn can_divide(&self) -> bool {
        let axis = self.next_axis();
        self.size[axis] > if axis == ROWS && self.spec.batch_invariant() { GRAIN } else { 1 }
    }

    fn divide(&mut self, axis: usize, parts: usize) {
        let (whole, part) = (self.size[axis], self.size[axis].div_ceil(parts));
        let grain = if axis >= ROWS && whole > GRAIN { GRAIN } else { 1 };
        self.size[axis] = whole.min(part.next_multiple_of(grain));
    }

    /// The slots, in the order of the roles, and where the last one ends.
    fn slots(&self) -> ([Slot; Role::COUNT], usize) {
        let (mut slots, mut end) = ([Slot::default(); Role::COUNT], 0usize);
        let (whole, largest) = (self.spec.extent(), self.spec.part(self.size.map(|size| 0..size)));
        for (role, staging) in self.streaming.staged(&largest) {
            let changes =
                (0..4).any(|axis| self.spec.varies(role)[axis] && self.size[axis] < whole[axis]);
            let count = 1 + usize::from(changes && self.streaming.overlaps);
            let bytes = staging.bytes().saturating_add(ALIGNMENT - 1) & !(ALIGNMENT - 1);
            slots[role as usize] = Slot { offset: end, bytes, count };
            end = end.saturating_add(bytes.saturating_mul(count));
        }
        (slots, end)
    }

    /// The device memory that the panels need.
    pub fn device_bytes(&self) -> usize {
        self.slots().1
    }

    /// Every panel, for [`Panels::device_bytes`] at `address`. The wider of the two inputs' panels
    /// changes least often. With overlap, no panel uploads to what the one before it uses.
    pub fn at(self, address: usize) -> impl Iterator<Item = Panel<'a>> {
        let (Self { spec, streaming, size }, slots) = (self, self.slots().0);
        let (whole, mut last, mut turns) = (spec.extent(), None::<[usize; 4]>, [0; Role::COUNT]);
        let sides = if size[ROWS] > size[COLS] { [COLS, ROWS] } else { [ROWS, COLS] };
        let counts: [usize; 4] = from_fn(|axis| whole[axis].div_ceil(size[axis]));
        (0..counts.iter().product()).map(move |mut index: usize| {
            let mut start = [0; 4];
            for axis in sides.into_iter().chain([BATCH, OUTER]) {
                (start[axis], index) = (index % counts[axis] * size[axis], index / counts[axis]);
            }
            let part =
                spec.part(from_fn(|axis| start[axis]..whole[axis].min(start[axis] + size[axis])));
            let mut panel = Panel { uploads: Vec::new(), spec: part, download: None };
            for (role, staging) in streaming.staged(&part) {
                let moved = |last: [usize; 4]| {
                    (0..4).any(|axis| spec.varies(role)[axis] && last[axis] != start[axis])
                };
                let (fresh, slot, turn) =
                    (last.is_none_or(moved), slots[role as usize], &mut turns[role as usize]);
                assert!(staging.bytes() <= slot.bytes, "the first panel is the largest");
                *turn += usize::from(fresh);
                let place = address + slot.offset + *turn % slot.count * slot.bytes;
                panel.spec = panel
                    .spec
                    .with_operand(role, staging.at(without_provenance_mut(place), Memory::Device));
                panel
                    .uploads
                    .extend((fresh && is_uploaded(&spec, role)).then_some((staging, place)));
                panel.download = panel.download.or((role == Role::C).then_some((staging, place)));
            }
            last = Some(start);
            panel
        })
    }
}
