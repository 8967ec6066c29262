//! The epilogue of a product that `plan` and `bench` make up.

use crossgemm::Activation;
use crossgemm_command::flags;

#[derive(clap::Args)]
pub struct Epilogue {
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

impl Epilogue {
    /// The columns of B for each of C.
    pub fn widening(&self) -> usize {
        1 + usize::from(self.gated)
    }

    /// Its parts as the end of a list, such as `, silu, gated`; nothing for a plain product.
    pub fn words(&self) -> String {
        let activation = (self.activation != Activation::None, self.activation.name());
        let parts = [activation, (self.gated, "gated"), (self.residual, "residual")];
        parts.iter().filter(|part| part.0).flat_map(|part| [", ", part.1]).collect()
    }
}
