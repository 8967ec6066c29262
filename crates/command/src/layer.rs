//! The weights and the epilogue of a product that `plan` and `bench` make up.

use crossgemm_api::quant::Scheme;
use crossgemm_api::{Activation, Result};

use crate::flags;

#[derive(Clone, clap::Args)]
pub struct Layer {
    /// Quantise B, such as to int4, fp8-block, mxfp4, nf4 or Q4_K
    #[arg(long, value_name = "NAME")]
    pub format: Option<String>,

    /// The function that is applied to the result
    #[arg(long, value_name = "NAME", default_value = "none", ignore_case = true)]
    #[arg(value_parser = flags::activation())]
    pub activation: Activation,

    /// Compute activation(gate)·up, as in SwiGLU; B then has 2n columns
    #[arg(long)]
    pub gated: bool,

    /// Add an m×n residual of the output's type
    #[arg(long)]
    pub residual: bool,
}

impl Layer {
    /// How B is quantised, if it is.
    pub fn scheme(&self) -> Result<Option<Scheme>> {
        self.format.as_deref().map(crossgemm_formats::scheme).transpose()
    }

    /// The columns of B for each of C.
    pub fn widening(&self) -> usize {
        1 + usize::from(self.gated)
    }

    /// Its parts as the end of a list, such as `, silu, gated`; nothing for a plain product.
    pub fn words(&self) -> String {
        let activation = (self.activation != Activation::None, self.activation.name());
        let format = (self.format.is_some(), self.format.as_deref().unwrap_or(""));
        let parts = [format, activation, (self.gated, "gated"), (self.residual, "residual")];
        parts.iter().filter(|part| part.0).flat_map(|part| [", ", part.1]).collect()
    }
}
