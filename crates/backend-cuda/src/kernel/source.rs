//! The text that the compiler gets for each kernel.

use std::fmt::{Display, Write};

use crossgemm_api::DType;

use super::{
    Decoder, Family, Form, Grouping, Instruction, Math, Multistage, ROW_HELD_BYTES, ROW_THREADS,
    Tile, Variant, Wgmma, ptx,
};

macro_rules! embedded {
    ($name:literal, $ending:literal) => {
        include_str!(concat!("../../kernels/", $name, $ending))
    };
}

macro_rules! headers {
    ($($name:literal),+) => { &[$((concat!($name, ".cuh"), embedded!($name, ".cuh"))),+] };
}

/// The name and text of each file that a kernel may include, after those that it includes itself.
pub(crate) const HEADERS: &[(&str, &str)] = headers!(
    "params",
    "common",
    "activation",
    "epilogue",
    "operand",
    "multistage",
    "hopper",
    "wgmma_tile",
    "wgmma_scheduler",
    "wgmma_fixup",
    "wgmma_store",
    "wgmma_epilogue",
    "wgmma_rolled",
    "reproducible_params",
    "reproducible",
    "linear_params",
    "quantised_layout",
    "linear_schedule",
    "linear_pipeline",
    "linear_fixup",
    "linear_store",
    "linear_block",
    "linear_multiply",
    "quantised_decoders"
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
    /// The headers that it includes, directly or not.
    pub fn headers(&self) -> Vec<(&'static str, &'static str)> {
        let includes = |text: &str, name: &str| text.contains(&format!("#include \"{name}\""));
        HEADERS.iter().rfold(Vec::new(), |mut found: Vec<(&str, &str)>, &header| {
            let mut texts = found.iter().map(|it| it.1).chain([self.text]);
            let is_included = texts.any(|text| includes(text, header.0));
            found.extend(is_included.then_some(header));
            found
        })
    }

    fn define(mut self, name: &str, value: impl Display) -> Self {
        // Writing to a string cannot fail.
        let _ = writeln!(self.prelude, "#define {name} {value}");
        self
    }

    fn element(self, dtype: DType) -> Self {
        self.define("ELEMENT", type_name(dtype))
    }
}

fn type_name(dtype: DType) -> &'static str {
    match dtype {
        DType::F32 => "float",
        DType::F64 => "double",
        DType::I32 => "int",
        other => other.name(),
    }
}

impl Variant {
    pub fn source(self) -> Source {
        match self {
            Self::Tiled { tile, math, k_major, store } => {
                let [a, b] = [["km", "mk"], ["kn", "nk"]];
                let [a, b] = [a[usize::from(k_major[0])], b[usize::from(k_major[1])]];
                let label = format!("{}-{}-{a}-{b}", tile.name, math.name());
                let source = match tile.family {
                    Family::Wgmma(form) => {
                        let label = format!("{label}-{}", format!("{store:?}").to_lowercase());
                        let step = Wgmma::instruction_step(math, k_major, store);
                        wgmma(label, &form.with_store(store), math, k_major, step)
                            .define("EPILOGUE", format!("{store:?}"))
                    }
                    Family::Multistage(form) => multistage(label, tile, &form, math),
                };
                source
                    .element(math.dtype())
                    .define("A_K_MAJOR", u8::from(k_major[0]))
                    .define("B_K_MAJOR", u8::from(k_major[1]))
            }
            Self::Direct(dtype) => {
                source!("direct", format!("direct-{dtype}")).element(dtype).define("SCALED", 0)
            }
            Self::DirectScaled => {
                source!("direct", "direct-scaled".to_owned()).element(DType::I8).define("SCALED", 1)
            }
            Self::Rows { from, to } => source!("rows", format!("rows-{from}-{to}"))
                .element(from)
                .define("TARGET", type_name(to))
                .define("MOST_THREADS", ROW_THREADS)
                .define("HELD_BYTES", ROW_HELD_BYTES),
            Self::MoeSort => source!("moe_sort", "moe-sort".to_owned()).element(DType::I32),
            Self::MoeSum(dtype) => source!("moe_sum", format!("moe-sum-{dtype}")).element(dtype),
            Self::Survey => source!("survey", "survey".to_owned()).element(DType::I32),
            Self::Reduce(dtype) => source!("reduce", format!("reduce-{dtype}")).element(dtype),
            Self::Repack { size, transposed } => {
                let label = format!("repack-{size}{}", if transposed { "-transposed" } else { "" });
                source!("repack", label)
                    .define("ELEMENT", format!("u{}", 8 * size))
                    .define("TRANSPOSED", u8::from(transposed))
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
            Self::Linear { form, math, decoder } => linear(form, math, decoder),
            Self::QuantisedDecode { math, codes } => source!(
                "quantised_decode",
                format!("decode-{codes:?}-{}", math.name()).to_lowercase()
            )
            .element(math.dtype())
            .define("CODES", format!("{codes:?}").to_uppercase()),
        }
    }
}

fn multistage(label: String, tile: &Tile, form: &Multistage, math: Math) -> Source {
    let source = match form.instruction {
        Instruction::Mma | Instruction::Wgmma => {
            source!("mma", label).define("MMA", ptx::mma([math; 2]))
        }
        Instruction::Wmma => source!("wmma", label)
            .define("MMA_TYPE", ptx::types(math).0)
            .define("STAGED", u8::from(form.stages > 0)),
        Instruction::Dmma => source!("dmma", label),
        Instruction::Simt => {
            source!("simt", label).define("UNROLL", form.unroll.min(tile.depth(math)))
        }
    };
    let [k_major_pad, side_major_pad] = form.pads(math);
    source
        .define("BM", tile.sides[0])
        .define("BN", tile.sides[1])
        .define("BK", tile.depth(math))
        .define("WARPS_M", form.warps[0])
        .define("WARPS_N", form.warps[1])
        .define("STAGES", form.stages)
        .define("SWIZZLED", form.instruction == Instruction::Mma)
        .define("K_MAJOR_PAD", k_major_pad)
        .define("SIDE_MAJOR_PAD", side_major_pad)
        .define("ASYNC", u8::from(form.asynchronous))
        .define("BLOCKS_PER_SM", form.blocks)
}

fn wgmma(label: String, form: &Wgmma, math: Math, k_major: [bool; 2], step: u32) -> Source {
    source!("wgmma", label)
        .define("MULTIPLY", ptx::multiply(form, math, k_major, step))
        .define("ACCUMULATORS(acc)", ptx::accumulators(form.strips, form.max_width, math))
        .define("CONSUMERS", form.consumers)
        .define("STRIPS", form.strips)
        .define("MAX_WIDTH", form.max_width)
        .define("PING_PONG", form.ping_pong)
        .define("REGISTERS", form.registers())
        .define("BLOCKS_PER_SM", form.blocks())
}

fn linear(form: &Form, math: Math, decoder: Decoder) -> Source {
    let (name, own_type) = match decoder {
        Decoder::Widening(_) | Decoder::Int4(..) if form.is_skinny() => {
            (format!("{:?}", decoder.codes()), "Summing".to_owned())
        }
        Decoder::Widening(codes) => (format!("{codes:?}"), "Widening".to_owned()),
        Decoder::Int4(it, groups) => {
            (format!("int4-{}x{groups}", it.name()), format!("Int4<{}, {groups}>", it.name()))
        }
        Decoder::Int4Sums(it) => {
            (format!("sums-{}", it.name()), format!("Int4Sums<{}>", it.name()))
        }
        Decoder::Mxfp4 => ("mxfp4".to_owned(), "Mxfp4".to_owned()),
        Decoder::Strided(it) => (format!("strided-{}", it.name()), String::new()),
        Decoder::Packed(it) => (format!("packed-{}", it.name()), String::new()),
    };
    let label = format!("{}-{}-{}-{name}", form.name, form.max_width(), math.name()).to_lowercase();
    let source = match decoder.undecoded() {
        Some(_) if form.is_tall => source!("linear_tall", label),
        Some(_) => source!("linear", label),
        None if form.is_skinny() => source!("quantised_skinny", label)
            .define("DECODER", own_type)
            .define("GROUPINGS", groupings(decoder)),
        None => source!("quantised", label).define("DECODER", own_type),
    };
    let (maths, widths) =
        ([decoder.undecoded().unwrap_or(math), math], form.instruction_widths(math));
    let (chunk, is_packed) =
        (widths.clone().max().unwrap_or(0), !matches!(decoder, Decoder::Strided(_)));
    let source = source
        .element(math.dtype())
        .define("CODES", format!("{:?}", decoder.codes()).to_uppercase())
        .define("PACKED", u8::from(is_packed))
        .define("TALL", u8::from(form.is_tall))
        .define("STORES_ANY", form.stores_any(decoder))
        .define("STEPS", decoder.steps())
        .define("TMA", u8::from(form.is_hopper))
        .define("WGMMA", u8::from(form.instruction == Instruction::Wgmma))
        .define("BOX_ROWS", form.box_rows)
        .define("BOXES", form.boxes)
        .define("LEAST_WIDTH", widths.clone().next().unwrap_or(0))
        .define("MOST_GROUPED_PARTS", Form::MOST_GROUPED_PARTS)
        .define("CHUNK", chunk)
        .define("MAX_WIDTH", form.max_width())
        .define("STAGES_STORES", form.stages_stores(decoder))
        .define("BLOCKS_PER_SM", form.blocks);
    if form.instruction == Instruction::Mma {
        return source.define("MMA", ptx::mma(maths)).define("WEIGHT", maths[0].name());
    }
    let multiply = match form.is_tall {
        true => ptx::multiply_tall([math, maths[0]], is_packed),
        false => ptx::multiply_registers(form, maths),
    };
    source
        .define("MULTIPLY", multiply)
        .define("ACCUMULATORS(acc)", ptx::accumulators(1, chunk, math))
}

fn groupings(decoder: Decoder) -> String {
    let spell = |Grouping { scales, runs, shift, is_fp4 }| {
        let shift = format!("{shift:?}").to_uppercase();
        format!("{{SCALE_{scales:?}, {runs}, SHIFT_{shift}, {is_fp4}}}")
    };
    Vec::from_iter(Grouping::all(decoder).into_iter().map(spell)).join(", ")
}
