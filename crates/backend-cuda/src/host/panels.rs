//! Cutting a product into panels of C. k is never cut, so each element is still rounded once.

use crossgemm_api::backend::{Memory, Operand, Spec};
use crossgemm_api::{Layout, Result};

use super::Image;

/// Panels are worth their overhead down to this much traffic each, and gain little past this count.
const PANEL_BYTES: usize = 16 << 20;
const PANELS: usize = 8;
/// Rows and columns are cut at multiples of this, to keep tiles whole and addresses aligned.
const GRAIN: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    A,
    B,
    C,
    Bias,
}

impl Role {
    pub const ALL: [Self; 4] = [Self::A, Self::B, Self::C, Self::Bias];

    pub fn operand(self, spec: &Spec) -> Option<Operand> {
        match self {
            Self::A => Some(spec.a()),
            Self::B => Some(spec.b()),
            Self::C => Some(spec.c()),
            Self::Bias => spec.bias(),
        }
    }

    /// The operand, if it has elements and they are in host memory.
    pub fn on_host(self, spec: &Spec) -> Option<Operand> {
        self.operand(spec).filter(|o| o.memory() == Memory::Host && !o.layout().is_empty())
    }

    /// Whether it changes with the batch item, the row and the column of C.
    fn follows(self, spec: &Spec) -> [bool; 3] {
        let batched = self.operand(spec).is_some_and(|o| o.layout().batch_stride() != 0);
        [batched, matches!(self, Self::A | Self::C), self != Self::A]
    }
}

/// A box of C: batch items, rows and columns.
#[derive(Clone, Copy, Debug)]
pub(super) struct Panel {
    start: [usize; 3],
    size: [usize; 3],
}

impl Panel {
    pub fn whole(spec: &Spec) -> Self {
        Self { start: [0; 3], size: [spec.batch(), spec.m(), spec.n()] }
    }

    /// Whether both panels need the same part of an operand.
    pub fn shares(&self, other: &Self, spec: &Spec, role: Role) -> bool {
        (0..3).all(|axis| !role.follows(spec)[axis] || self.start[axis] == other.start[axis])
    }

    /// The part of an operand that this panel needs.
    pub fn operand(&self, spec: &Spec, role: Role) -> Option<Operand> {
        let (whole, follows) = (role.operand(spec)?, role.follows(spec));
        let layout = whole.layout();
        let strides = [layout.batch_stride(), layout.row_stride(), layout.col_stride()];
        let (mut size, mut offset) = ([1, layout.rows(), layout.cols()], 0);
        for axis in (0..3).filter(|&axis| follows[axis]) {
            size[axis] = self.size[axis];
            offset = strides[axis].wrapping_mul(self.start[axis] as isize).wrapping_add(offset);
        }
        let layout =
            Layout::strided(size[1], size[2], strides[1], strides[2]).batched(size[0], strides[0]);
        let first = whole.ptr().wrapping_offset(offset.wrapping_mul(whole.dtype().size() as isize));
        Some(Operand::new(whole.dtype(), layout).at(first, whole.memory()))
    }

    /// This panel as a call on the device, with the images of host operands at `addresses`.
    pub fn staged<'a>(&self, spec: &Spec<'a>, addresses: [Option<usize>; 4]) -> Result<Spec<'a>> {
        let [a, b, c, bias] = Role::ALL.map(|role| {
            let part = self.operand(spec, role)?;
            Some(
                addresses[role as usize].map_or(part, |address| Image::of(part).on_device(address)),
            )
        });
        let [a, b, c] = [a.unwrap_or(spec.a()), b.unwrap_or(spec.b()), c.unwrap_or(spec.c())];
        let staged = Spec::from_operands(a, b, c)?
            .with_scalars(spec.alpha(), spec.beta())
            .with_activation(spec.activation())
            .with_precision(spec.precision())
            .with_kernel(spec.kernel().unwrap_or_default());
        bias.map_or(Ok(staged), |bias| staged.with_bias(bias))
    }
}

/// The size of every panel but those at the edges.
#[derive(Clone, Copy, Debug)]
pub(super) struct Cut([usize; 3]);

impl Cut {
    /// Panels that are small enough to overlap, and to fit in `budget` bytes if any can.
    pub fn within(spec: &Spec, budget: usize) -> Self {
        let mut cut = Self(Panel::whole(spec).size);
        let panels = (cut.device_bytes(spec) / PANEL_BYTES).clamp(1, PANELS);
        let axis = if spec.batch() >= panels { 0 } else { 1 + usize::from(spec.n() > spec.m()) };
        let part = cut.0[axis].div_ceil(panels);
        cut.0[axis] = cut.0[axis].min(if axis == 0 { part } else { part.next_multiple_of(GRAIN) });
        while cut.device_bytes(spec) > budget
            && let Some(smaller) = cut.halved()
        {
            cut = smaller;
        }
        cut
    }

    fn halved(mut self) -> Option<Self> {
        let axis = if self.0[0] > 1 { 0 } else { 1 + usize::from(self.0[2] > self.0[1]) };
        let (old, half) = (self.0[axis], self.0[axis].div_ceil(2));
        self.0[axis] = if axis > 0 && half > GRAIN { half.next_multiple_of(GRAIN) } else { half };
        (old > 1).then_some(self)
    }

    pub fn can_shrink(&self) -> bool {
        self.halved().is_some()
    }

    /// The bytes of a host operand's largest panel, and how many are on the device at once.
    pub fn slot(&self, spec: &Spec, role: Role) -> Option<(usize, usize)> {
        role.on_host(spec)?;
        let (whole, follows) = (Panel::whole(spec).size, role.follows(spec));
        let changes = (0..3).any(|axis| follows[axis] && self.0[axis] < whole[axis]);
        let image = Image::of(Panel { start: [0; 3], size: self.0 }.operand(spec, role)?);
        Some((image.bytes().saturating_add(255) & !255, 1 + usize::from(changes)))
    }

    pub fn device_bytes(&self, spec: &Spec) -> usize {
        let slots = Role::ALL.into_iter().filter_map(|role| self.slot(spec, role));
        slots.map(|(bytes, count)| bytes.saturating_mul(count)).fold(0, usize::saturating_add)
    }

    /// Every panel. The wider of the two inputs' panels changes least often.
    pub fn panels(&self, spec: &Spec) -> impl Iterator<Item = Panel> + use<> {
        let (cut, whole) = (self.0, Panel::whole(spec).size);
        let order = if cut[1] > cut[2] { [2, 1, 0] } else { [1, 2, 0] };
        let counts = [0, 1, 2].map(|axis| whole[axis].div_ceil(cut[axis]));
        (0..counts.iter().product()).map(move |mut index: usize| {
            let mut start = [0; 3];
            for axis in order {
                start[axis] = index % counts[axis] * cut[axis];
                index /= counts[axis];
            }
            Panel { start, size: [0, 1, 2].map(|axis| cut[axis].min(whole[axis] - start[axis])) }
        })
    }
}

#[cfg(test)]
mod tests {
    use crossgemm_api::DType;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn panels_cover_the_output_once_and_fit_their_slots(
            batch in 1..4usize, m in 1..700usize, n in 1..700usize, k in 1..300usize,
            budget in 20_000..3_000_000usize, by_column: bool,
        ) {
            let dense = if by_column { Layout::col_major } else { Layout::row_major };
            let [a, b, c] = [dense(m, k).stacked(batch), dense(k, n), dense(m, n).stacked(batch)]
                .map(|layout| Operand::new(DType::F32, layout).at(std::ptr::null_mut(), Memory::Host));
            let spec = Spec::from_operands(a, b, c).unwrap();
            let cut = Cut::within(&spec, budget);
            prop_assert!(cut.device_bytes(&spec) <= budget);
            let mut starts = std::collections::HashSet::new();
            let mut covered = 0;
            for panel in cut.panels(&spec) {
                prop_assert!(starts.insert(panel.start));
                covered += panel.size.iter().product::<usize>();
                for role in [Role::A, Role::B, Role::C] {
                    let bytes = Image::of(panel.operand(&spec, role).unwrap()).bytes();
                    prop_assert!(bytes <= cut.slot(&spec, role).unwrap().0);
                }
            }
            prop_assert_eq!(covered, batch * m * n);
        }
    }
}
