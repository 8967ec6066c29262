//! The formats by name, for plans and benchmarks of weights that do not exist.

use crossgemm_api::quant::{Codebook, ScaleType, Scheme, Shift};
use crossgemm_api::{Error, Result};

use crate::adapters::{bitsandbytes, gguf};
use crate::codes::E2M1;

/// A group that is as long as any row.
pub(crate) const WHOLE_ROW: usize = usize::MAX;

pub(crate) const INT4: Scheme =
    Scheme::new(4, Codebook::Unsigned, 128, ScaleType::F16).with_shift(Shift::ZeroPoint);
pub(crate) const MXFP4: Scheme = Scheme::new(4, Codebook::Table(E2M1), 32, ScaleType::E8M0);

/// FP4 with a scale for the whole tensor, which `divides` or multiplies.
pub(crate) const fn nvfp4(divides: bool) -> Scheme {
    Scheme::new(4, Codebook::Table(E2M1), 16, ScaleType::E4M3).with_super_groups(
        WHOLE_ROW,
        ScaleType::F32,
        divides,
    )
}

/// Those that a dense weight can be quantised to.
pub(crate) const TARGETS: [(&str, Scheme); 5] = [
    ("int4", INT4),
    ("int8", Scheme::new(8, Codebook::Signed, WHOLE_ROW, ScaleType::F32)),
    ("fp8", Scheme::new(8, Codebook::E4M3, WHOLE_ROW, ScaleType::F32)),
    ("fp8-block", Scheme::new(8, Codebook::E4M3, 128, ScaleType::F32)),
    ("mxfp4", MXFP4),
];

/// The others in safetensors, with their usual settings.
const OTHERS: [(&str, Scheme); 5] = [
    ("gptq-int4", INT4),
    (
        "gptq-int8",
        Scheme::new(8, Codebook::Unsigned, 128, ScaleType::F16).with_shift(Shift::ZeroPoint),
    ),
    ("awq-int4", INT4),
    ("nvfp4", nvfp4(true)),
    ("nf4", Scheme::new(4, Codebook::Table(bitsandbytes::NF4), 64, ScaleType::F32)),
];

/// The usual encoding of the format that [`Weight::format`](crate::Weight::format) calls `format`, in
/// upper or lower case.
pub fn scheme(format: &str) -> Result<Scheme> {
    let blocks = gguf::TYPES.iter().filter(|it| it.name != "MXFP4").map(|it| (it.name, it.scheme));
    let all = TARGETS.into_iter().chain(OTHERS).chain(blocks);
    let found = all.clone().find(|(name, _)| name.eq_ignore_ascii_case(format.trim()));
    found.map(|(_, scheme)| scheme).ok_or_else(|| {
        let known = Vec::from_iter(all.map(|(name, _)| name)).join(", ");
        Error::invalid(format!("unknown format `{format}`; use one of {known}"))
    })
}
