//! Matrix instructions as text. `wgmma` names each of its up to 128 accumulators, and has its width
//! in its name; C++ has no way to spell that out.

use super::{Math, Wgmma};

/// The names of the inputs' type and of the accumulators'.
pub(super) fn types(math: Math) -> (&'static str, &'static str) {
    match math {
        Math::F16 | Math::BF16 | Math::Tf32 | Math::F32 => (math.name(), "f32"),
        Math::F64 => ("f64", "f64"),
        Math::I8 => ("s8", "s32"),
    }
}

/// The elements of k in one instruction of the Tensor Cores.
fn depth(math: Math) -> usize {
    32 / math.size()
}

/// The name of the `mma.sync` instruction, as a C string.
pub(super) fn mma(math: Math) -> String {
    let ((input, sum), depth) = (types(math), depth(math));
    format!("\"mma.sync.aligned.m16n8k{depth}.row.col.{sum}.{input}.{input}.{sum}\"")
}

/// The accumulators of a consumer thread, as the operands of [`multiply`].
pub(super) fn accumulators(form: &Wgmma, math: Math) -> String {
    let constraint = if types(math).1 == "f32" { 'f' } else { 'r' };
    let each = form.max_width / 2;
    let operand = |index| format!("\"+{constraint}\"(acc[{}][{}])", index / each, index % each);
    (0..form.strips * each).map(operand).collect::<Vec<_>>().join(", ")
}

/// The product of one k tile, as a C string: a jump to the instructions of the tile's width.
/// After the accumulators, its operands are the index of that width, the low halves of A's and B's
/// descriptors, and whether to keep the accumulators.
pub(super) fn multiply(form: &Wgmma, math: Math, k_major: [bool; 2]) -> String {
    /// The high half of a descriptor: groups of 8 lines are 1024 bytes apart, and swizzled in 128.
    const HIGH: u32 = (1024 / 16) | (1 << 30);
    let ((input, sum), depth, each) = (types(math), depth(math), form.max_width / 2);
    let [width, a, b, keep] = [0, 1, 2, 3].map(|index| form.strips * each + index);
    let steps = || (0..4).flat_map(|step| (0..form.strips).map(move |strip| (step, strip)));

    // A step is 32 bytes along a line, or 16 lines.
    let step_bytes = k_major.map(|k_major| if k_major { 32 } else { 16 * Wgmma::LINE });
    let descriptor = |name: &str, low: u32, bytes_on: u32| {
        format!("add.u32 low, %{low}, {}; mov.b64 {name}, {{low, {HIGH}}};", bytes_on / 16)
    };
    let signs_and_transposes = match math {
        Math::F16 | Math::BF16 => {
            format!(", 1, 1, {}, {}", u8::from(!k_major[0]), u8::from(!k_major[1]))
        }
        Math::Tf32 => ", 1, 1".to_owned(),
        Math::I8 | Math::F32 | Math::F64 => String::new(),
    };
    let labels: Vec<_> = form.widths(math).map(|n| format!("n{n}")).collect();
    let mut lines = vec![
        format!("{{ .reg .b32 low; .reg .b64 a, b; .reg .pred keep; setp.ne.u32 keep, %{keep}, 0;"),
        format!("widths: .branchtargets {}; brx.idx.uni %{width}, widths;", labels.join(", ")),
    ];
    for n in form.widths(math) {
        lines.push(format!("n{n}: wgmma.fence.sync.aligned;"));
        for (step, strip) in steps() {
            lines.push(descriptor("a", a, step * step_bytes[0] + strip * 64 * Wgmma::LINE));
            lines.extend((strip == 0).then(|| descriptor("b", b, step * step_bytes[1])));
            let sums: Vec<_> = (0..n / 2).map(|i| format!("%{}", strip * each + i)).collect();
            lines.push(format!(
                "wgmma.mma_async.sync.aligned.m64n{n}k{depth}.{sum}.{input}.{input} {{{}}}, \
                 a, b, {}{signs_and_transposes};",
                sums.join(","),
                if step == 0 { "keep" } else { "1" },
            ));
        }
        lines.push("wgmma.commit_group.sync.aligned; bra.uni done;".to_owned());
    }
    format!("\"{}\\ndone: }}\"", lines.join("\\n"))
}
