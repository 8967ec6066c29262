//! The flags that several subcommands share.

use std::str::FromStr;

use clap::builder::{PossibleValuesParser, TypedValueParser};

use crossgemm_api::{Activation, DType, Library, Precision, c128};
use crossgemm_tensor_files::Stored;

/// How a product is computed.
#[derive(Clone, clap::Args)]
pub struct Method {
    /// tf32 lets f32 inputs be cut to 10 fraction bits; int8 lets A be rounded to 8 bits beside
    /// quantised weights; reproducible gives the same bits on every device
    #[arg(long, value_name = "MODE", default_value = "native", ignore_case = true)]
    #[arg(value_parser = one_of::<Precision>(Precision::ALL.iter().map(|mode| mode.name())))]
    pub precision: Precision,

    /// Make each row's bits independent of the other rows, their number and the threads
    #[arg(long)]
    pub batch_invariant: bool,

    /// The most host threads [default: CROSSGEMM_THREADS, or one per core]
    #[arg(long, value_name = "N", default_value = "0", hide_default_value = true)]
    pub threads: usize,
}

/// Reads a type by crossgemm's name or NumPy's.
pub fn dtype(text: &str) -> crossgemm_api::Result<DType> {
    short_name(text).parse().or(text.parse())
}

/// The same for the type of a result, which may also be any of NumPy's integers.
pub fn stored(text: &str) -> crossgemm_api::Result<Stored> {
    let integer = Stored::INTEGERS.into_iter().find(|it| it.to_string() == short_name(text));
    integer.map_or_else(|| dtype(text).map(Stored::Native), Ok)
}

fn short_name(text: &str) -> String {
    let short = [("complex", "c"), ("float", "f"), ("uint", "u"), ("int", "i")];
    short.iter().fold(text.to_ascii_lowercase(), |text, (long, short)| text.replace(long, short))
}

/// Reads a real number, or a complex one as Python or mathematics writes it.
pub fn scalar(text: &str) -> Result<c128, &'static str> {
    let bare = text.strip_prefix('(').and_then(|text| text.strip_suffix(')')).unwrap_or(text);
    let real = bare.parse::<f64>().map(c128::from);
    real.or_else(|_| bare.parse()).or(Err("it is not a number such as 2, -1e-3 or 0.5+2j"))
}

/// The type that a back end is usually measured in.
pub fn usual_dtype(library: Library) -> DType {
    if library.name() == "cpu" { DType::F32 } else { DType::F16 }
}

/// Reads an activation, and lists them in the help.
pub fn activation() -> impl TypedValueParser<Value = Activation> {
    one_of(Activation::ALL.iter().map(|activation| activation.name()))
}

fn one_of<T: FromStr<Err = crossgemm_api::Error> + Clone + Send + Sync + 'static>(
    names: impl Iterator<Item = &'static str>,
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(names).try_map(|name| name.parse())
}
