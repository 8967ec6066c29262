//! The text that the compiler gets for each kernel.

use std::fmt::{Display, Write};

use crossgemm_api::DType;

use super::{Family, Hopper, Math, Staged, Tile, Unit, Variant};

macro_rules! embedded {
    ($name:literal, $ending:literal) => {
        include_str!(concat!("../../kernels/", $name, $ending))
    };
}

macro_rules! headers {
    ($($name:literal),+) => { &[$((concat!($name, ".cuh"), embedded!($name, ".cuh"))),+] };
}

/// The name and text of each file that a kernel may include.
pub(crate) const HEADERS: &[(&str, &str)] = headers!(
    "common",
    "activation",
    "output",
    "pipeline",
    "hopper",
    "wgmma_output",
    "wgmma_relay",
    "wgmma_schedule",
    "reproducible"
);

#[derive(Debug)]
pub(crate) struct Source {
    /// Names the variant, in file names and messages.
    pub label: String,
    pub entry: &'static str,
    /// The configuration, as `#define` lines.
    pub prelude: String,
    pub text: &'static str,
}

macro_rules! source {
    ($entry:literal, $label:expr) => {
        Source {
            label: $label,
            entry: $entry,
            prelude: String::new(),
            text: embedded!($entry, ".cu"),
        }
    };
}

impl Source {
    fn define(mut self, name: &str, value: impl Display) -> Self {
        // Writing to a string cannot fail.
        let _ = writeln!(self.prelude, "#define {name} {value}");
        self
    }

    fn element(self, dtype: DType) -> Self {
        let name = match dtype {
            DType::F32 => "float",
            DType::F64 => "double",
            DType::I32 => "int",
            other => other.name(),
        };
        self.define("ELEMENT", name)
    }
}

impl Variant {
    pub fn source(self) -> Source {
        match self {
            Self::Tiled { tile, math, along_k, activated } => {
                let [a, b] = [["km", "mk"], ["kn", "nk"]];
                let [a, b] = [a[usize::from(along_k[0])], b[usize::from(along_k[1])]];
                let form = if activated { "-activated" } else { "" };
                let label = format!("{}-{}-{a}-{b}{form}", tile.name, math.name());
                let source = match tile.family {
                    Family::Hopper(form) => {
                        hopper(label, tile, &form, math, along_k).define("ACTIVATED", activated)
                    }
                    Family::Staged(form) => staged(label, tile, &form, math),
                };
                source
                    .element(math.dtype())
                    .define("BN", tile.sides[1])
                    .define("A_ALONG_K", u8::from(along_k[0]))
                    .define("B_ALONG_K", u8::from(along_k[1]))
            }
            Self::Direct(dtype) => source!("direct", format!("direct-{dtype}")).element(dtype),
            Self::Survey => source!("survey", "survey".to_owned()).element(DType::I32),
            Self::Reduce(dtype) => source!("reduce", format!("reduce-{dtype}")).element(dtype),
            Self::Repack { size, turned } => {
                let label = format!("repack-{size}{}", if turned { "-turned" } else { "" });
                source!("repack", label)
                    .define("ELEMENT", format!("u{}", 8 * size))
                    .define("TURNED", u8::from(turned))
            }
            Self::Measure(dtype) => source!("reproducible_measure", format!("measure-{dtype}"))
                .element(dtype)
                .define("DOTS", 0),
            Self::Dots(dtype) => source!("reproducible_measure", format!("dots-{dtype}"))
                .element(dtype)
                .define("DOTS", 1),
            Self::Slice(dtype) => {
                source!("reproducible_slice", format!("slice-{dtype}")).element(dtype)
            }
            Self::Combine { moduli } => {
                source!("reproducible_combine", format!("combine-{moduli}"))
                    .element(if moduli > 8 { DType::F64 } else { DType::F32 })
                    .define("MODULI", moduli)
            }
        }
    }
}

/// The PTX name of the inputs' type.
fn ptx_type(math: Math) -> &'static str {
    if math == Math::I8 { "s8" } else { math.name() }
}

fn staged(label: String, tile: &Tile, form: &Staged, math: Math) -> Source {
    let source = match form.unit {
        Unit::Wmma => source!("wmma", label)
            .define("MMA_TYPE", ptx_type(math))
            .define("STAGED", u8::from(form.stages > 0)),
        Unit::Simt => source!("simt", label).define("UNROLL", form.unroll.min(tile.depth(math))),
        Unit::Dmma => source!("dmma", label),
    };
    source
        .define("BM", tile.sides[0])
        .define("BK", tile.depth(math))
        .define("WARPS_M", form.warps[0])
        .define("WARPS_N", form.warps[1])
        .define("STAGES", form.stages)
        .define("PAD", form.pad(math))
        .define("ASYNC", u8::from(form.asynchronous))
        .define("BLOCKS_PER_SM", form.blocks)
}

/// `wgmma` names each of its up to 128 accumulators, which C++ has no way to spell out.
fn hopper(label: String, tile: &Tile, form: &Hopper, math: Math, along_k: [bool; 2]) -> Source {
    let (n, input) = (tile.sides[1], ptx_type(math));
    let (sums, depth) = (n / 2, tile.depth(math) / 4);
    let (output, constraint) = if math == Math::I8 { ("s32", 'r') } else { ("f32", 'f') };
    let list = |item: &dyn Fn(u32) -> String| (0..sums).map(item).collect::<Vec<_>>().join(", ");
    let signs_and_transposes = match math {
        Math::I8 => String::new(),
        Math::Tf32 => ", 1, 1".to_owned(),
        _ => format!(", 1, 1, {}, {}", u8::from(!along_k[0]), u8::from(!along_k[1])),
    };
    let instruction = format!(
        "\"wgmma.mma_async.sync.aligned.m64n{n}k{depth}.{output}.{input}.{input} \
         {{{}}}, %{sums}, %{}, keep{signs_and_transposes};\"",
        list(&|i| format!("%{i}")),
        sums + 1,
    );
    source!("wgmma", label)
        .define("MMA", instruction)
        .define("MMA_OPERANDS(sums)", list(&|i| format!("\"+{constraint}\"(sums[{i}])")))
        .define("MMA_KEEP", format!("\"%{}\"", sums + 2))
        .define("CONSUMERS", form.consumers)
        .define("STRIPS", form.sums / sums)
        .define("PING_PONG", form.ping_pong)
        .define("REGISTERS", form.registers().unwrap_or(0))
        .define("BLOCKS_PER_SM", form.blocks())
}
