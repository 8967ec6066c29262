//! Matrix instructions as text. `wgmma` names each of its up to 128 accumulators, and has its width
//! in its name; C++ has no way to spell that out.

use super::{Form, Math, Wgmma};

/// The high half of a matrix descriptor, for lines of 128 bytes and of 64: how far apart groups of 8
/// lines are, and the swizzle.
const SWIZZLE_128: u32 = (1024 / 16) | (1 << 30);
const SWIZZLE_64: u32 = (512 / 16) | (2 << 30);

/// The names of the inputs' type and of the accumulators'.
pub(super) fn types(math: Math) -> (&'static str, &'static str) {
    match math {
        Math::F16 | Math::BF16 | Math::Tf32 | Math::F32 => (math.name(), "f32"),
        Math::F64 => ("f64", "f64"),
        Math::I8 => ("s8", "s32"),
        Math::E4M3 => ("e4m3", "f32"),
        Math::E5M2 => ("e5m2", "f32"),
    }
}

/// The elements of k in one instruction of the Tensor Cores.
fn depth(math: Math) -> usize {
    32 / math.size()
}

/// The name of the `mma.sync` instruction for operands of these types, as a C string.
pub(super) fn mma([first, math]: [Math; 2]) -> String {
    let (first, (input, sum), depth) = (types(first).0, types(math), depth(math));
    format!("\"mma.sync.aligned.m16n8k{depth}.row.col.{sum}.{first}.{input}.{sum}\"")
}

/// The accumulators of a consumer thread, as the operands of [`multiply`].
pub(super) fn accumulators(strips: u32, max_width: u32, math: Math) -> String {
    let constraint = if types(math).1 == "f32" { 'f' } else { 'r' };
    let each = max_width / 2;
    let operand = |index| format!("\"+{constraint}\"(acc[{}][{}])", index / each, index % each);
    (0..strips * each).map(operand).collect::<Vec<_>>().join(", ")
}

/// The product of one k tile, as a C string. After the accumulators, its operands are the index of
/// the tile's width, the low halves of A's and B's descriptors, and whether to keep the accumulators.
pub(super) fn multiply(form: &Wgmma, math: Math, k_major: [bool; 2], width_step: u32) -> String {
    let each = form.max_width / 2;
    let [width, a, b, keep] = [0, 1, 2, 3].map(|index| form.strips * each + index);
    // A step is 32 bytes along a line, or 16 lines.
    let step_bytes = k_major.map(|k_major| if k_major { 32 } else { 16 * Wgmma::LINE });
    let signs_and_transposes = match math {
        Math::F16 | Math::BF16 => {
            format!(", 1, 1, {}, {}", u8::from(!k_major[0]), u8::from(!k_major[1]))
        }
        Math::Tf32 | Math::E4M3 | Math::E5M2 => ", 1, 1".to_owned(),
        Math::I8 | Math::F32 | Math::F64 => String::new(),
    };
    by_width(form.widths(width_step), [width, keep], |n, step, lines| {
        for strip in 0..form.strips {
            lines.push(descriptor(
                "a",
                a,
                step * step_bytes[0] + strip * 64 * Wgmma::LINE,
                SWIZZLE_128,
            ));
            lines.extend(
                (strip == 0).then(|| descriptor("b", b, step * step_bytes[1], SWIZZLE_128)),
            );
            lines.push(wgmma([math; 2], n, strip * each, "a", step, &signs_and_transposes));
        }
    })
}

/// The same with A in registers. After the accumulators, its operands are the index of the width, the
/// low half of B's descriptor, whether to keep the accumulators, and four registers for each step.
pub(super) fn multiply_registers(form: &Form, maths: [Math; 2]) -> String {
    let widths = form.instruction_widths(maths[1]);
    let [width, b, keep, a] =
        [0, 1, 2, 3].map(|index| widths.clone().max().unwrap_or(0) / 2 + index);
    let signs_and_transposes = match maths[1] {
        Math::I8 => "",
        Math::E4M3 | Math::E5M2 => ", 1, 1",
        _ => ", 1, 1, 0",
    };
    by_width(widths, [width, keep], |n, step, lines| {
        lines.push(descriptor("b", b, step * 32, SWIZZLE_128));
        lines.push(wgmma(maths, n, 0, &registers(a + 4 * step, 4), step, signs_and_transposes));
    })
}

/// 64 rows of A times 128 rows of 8-bit weights. After the accumulators, its operands are the low halves
/// of their descriptors, and whether to keep the accumulators. Packed weights are in lines of 64 bytes.
pub(super) fn multiply_tall(maths: [Math; 2], is_packed: bool) -> String {
    let ([a, b, keep], signs) = ([64, 65, 66], if maths[0] == Math::I8 { "" } else { ", 1, 1" });
    by_width([128].into_iter(), [0, keep], |n, step, lines| {
        lines.push(descriptor("a", a, step * 32, SWIZZLE_128));
        lines.push(match is_packed {
            true => descriptor("b", b, step / 2 * n * 64 + step % 2 * 32, SWIZZLE_64),
            false => descriptor("b", b, step * 32, SWIZZLE_128),
        });
        lines.push(wgmma(maths, n, 0, "a", step, signs));
    })
}

/// A jump by the operand `width` to one group of instructions, which `write` gives for each of the
/// `widths` and each of four steps along k.
fn by_width(
    widths: impl Iterator<Item = u32>,
    [width, keep]: [u32; 2],
    write: impl Fn(u32, u32, &mut Vec<String>),
) -> String {
    let widths = Vec::from_iter(widths);
    let labels = Vec::from_iter(widths.iter().map(|n| format!("n{n}")));
    let mut lines = vec![
        format!("{{ .reg .b32 low; .reg .b64 a, b; .reg .pred keep; setp.ne.u32 keep, %{keep}, 0;"),
        match &labels[..] {
            [_] => String::new(),
            [_, second] => {
                format!(".reg .pred wide; setp.ne.u32 wide, %{width}, 0; @wide bra.uni {second};")
            }
            _ => format!(
                "widths: .branchtargets {}; brx.idx.uni %{width}, widths;",
                labels.join(", ")
            ),
        },
    ];
    for n in widths {
        lines.push(format!("n{n}: wgmma.fence.sync.aligned;"));
        (0..4).for_each(|step| write(n, step, &mut lines));
        lines.push("wgmma.commit_group.sync.aligned; bra.uni done;".to_owned());
    }
    format!("\"{}\\ndone: }}\"", lines.join("\\n"))
}

/// Sets the descriptor `name` to that of the operand `low`, `bytes_on` further.
fn descriptor(name: &str, low: u32, bytes_on: u32, high: u32) -> String {
    format!("add.u32 low, %{low}, {}; mov.b64 {name}, {{low, {high}}};", bytes_on / 16)
}

fn registers(first: u32, count: u32) -> String {
    let names = Vec::from_iter((first..first + count).map(|index| format!("%{index}")));
    format!("{{{}}}", names.join(","))
}

/// One instruction of width `n`, into the accumulators from operand `first` on.
fn wgmma([of_a, math]: [Math; 2], n: u32, first: u32, a: &str, step: u32, ending: &str) -> String {
    let ((input, sum), depth, sums) = (types(math), depth(math), registers(first, n / 2));
    let (of_a, keep) = (types(of_a).0, if step == 0 { "keep" } else { "1" });
    format!(
        "wgmma.mma_async.sync.aligned.m64n{n}k{depth}.{sum}.{of_a}.{input} {sums}, \
         {a}, b, {keep}{ending};"
    )
}
