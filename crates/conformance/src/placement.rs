//! Where the operands of a case are, and how their elements are spaced.

use crossgemm_api::{DType, Layout};

/// Where the operands are, and how the call is launched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Route {
    Host,
    Resident,
    /// Resident, on a stream of its own.
    Stream,
    /// B is resident.
    ResidentB,
    /// A and C are resident.
    HostB,
    /// B is packed and the rest is resident.
    Packed,
    /// B is packed and the rest is on the host.
    PackedHost,
}

impl Route {
    pub const ALL: [Self; 7] = [
        Self::Host,
        Self::Resident,
        Self::Stream,
        Self::ResidentB,
        Self::HostB,
        Self::Packed,
        Self::PackedHost,
    ];

    pub fn name(self) -> &'static str {
        ["host", "resident", "stream", "resident-b", "host-b", "packed", "packed-host"]
            [self as usize]
    }

    /// Whether A and C are on the device.
    pub fn is_resident(self) -> bool {
        matches!(self, Self::Resident | Self::Stream | Self::HostB | Self::Packed)
    }

    pub fn has_resident_b(self) -> bool {
        matches!(self, Self::Resident | Self::Stream | Self::ResidentB)
    }

    pub fn is_packed(self) -> bool {
        matches!(self, Self::Packed | Self::PackedHost)
    }
}

/// How far apart the elements of an operand lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Spacing {
    /// No gaps.
    Dense,
    /// No gaps and no guards: the operand is its whole allocation, for memory checkers.
    Bare,
    /// Guards between the lines, which start at multiples of 16 bytes.
    Aligned,
    /// Guards between the lines, which are an odd number of elements apart.
    Odd,
    /// As `Aligned`, but everything is one element further on.
    Shifted,
    /// A guard between any two elements.
    Spread,
    /// As `Aligned`, with the lines and the batch in reverse.
    Flipped,
    /// Every stride is negative.
    Reversed,
    /// Lines this many elements apart.
    Pitch(usize),
    /// Dense, with this stride on each axis of length 1.
    Free(isize),
    /// The items of a batch lie side by side within each line, as attention's heads do.
    Heads,
}

impl Spacing {
    pub fn name(self) -> String {
        match self {
            Self::Pitch(pitch) => format!("pitch{pitch}"),
            Self::Free(stride) => format!("free{stride}"),
            other => format!("{other:?}").to_lowercase(),
        }
    }

    pub fn layout(self, dtype: DType, [outer, batch, lines, len]: [usize; 4]) -> Layout {
        let unit = 16 / dtype.size();
        let (pitch, step) = match self {
            Self::Dense | Self::Bare | Self::Free(_) => (len, 1),
            Self::Aligned | Self::Shifted | Self::Flipped => (len.next_multiple_of(unit) + unit, 1),
            Self::Odd | Self::Reversed => ((len + 1) | 1, 1),
            Self::Spread => (2 * len + 3, 2),
            Self::Pitch(pitch) => (pitch, 1),
            Self::Heads => (batch * len, 1),
        };
        let gap = usize::from(pitch != len && outer * batch > 1);
        let item = (lines + gap) * pitch;
        let whole = batch * item + gap * pitch;
        let [whole, item, pitch, step] = [whole, item, pitch, step].map(|s| s as isize);
        let [whole, item, pitch, step] = match self {
            Self::Flipped => [-whole, -item, -pitch, step],
            Self::Reversed => [-whole, -item, -pitch, -step],
            Self::Free(free) => [(outer, whole), (batch, item), (lines, pitch), (len, step)]
                .map(|(len, stride)| if len == 1 { free } else { stride }),
            Self::Heads => [lines as isize * pitch, len as isize, pitch, step],
            _ => [whole, item, pitch, step],
        };
        Layout::strided(lines, len, pitch, step).batched(batch, item).outer_batched(outer, whole)
    }
}
