//! Enumerations that have a name on the command line and a code in the C ABI.

/// Defines an enum together with its names and ABI codes.
macro_rules! named_enum {
    ($(#[$meta:meta])* $enum:ident, $what:literal {
        $($(#[$doc:meta])* $variant:ident = $code:literal, $name:literal;)+
    }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        #[repr(u32)]
        pub enum $enum {
            $($(#[$doc])* $variant = $code,)+
        }

        impl $enum {
            /// Every value that this release knows.
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            /// The name that `Display` prints and `FromStr` reads.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)+
                }
            }

            #[inline]
            #[allow(dead_code, reason = "only a call's own fields are checked without decoding")]
            pub(crate) const fn has_code(code: u32) -> bool {
                false $(|| code == $code)+
            }

            #[inline]
            pub(crate) const fn from_code(code: u32) -> Option<Self> {
                match code {
                    $($code => Some(Self::$variant),)+
                    _ => None,
                }
            }
        }

        impl std::fmt::Display for $enum {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.name())
            }
        }

        impl std::str::FromStr for $enum {
            type Err = crate::Error;

            fn from_str(text: &str) -> crate::Result<Self> {
                let found = Self::ALL.iter().find(|v| v.name().eq_ignore_ascii_case(text.trim()));
                found.copied().ok_or_else(|| {
                    let known = [$($name),+].join(", ");
                    crate::Error::invalid(format!("unknown {} `{text}`; use one of {known}", $what))
                })
            }
        }
    };
}
pub(crate) use named_enum;

named_enum! {
    /// How a product is rounded on its way.
    #[derive(Default)]
    Precision, "precision" {
        /// Accumulate in f32, or in f64 for f64 inputs, and round once to the output's type.
        #[default]
        Native = 0, "native";
        /// Allow f32 inputs to be cut to the 10 fraction bits of TF32. Other types, and devices
        /// without TF32, compute as [`Precision::Native`].
        Tf32 = 1, "tf32";
        /// Give the same bits on every device, thread count and batch position.
        Reproducible = 2, "reproducible";
        /// Allow A to be rounded to scaled 8-bit integers if B is quantised. Other products, and
        /// devices without that, compute as [`Precision::Native`].
        Int8 = 3, "int8";
        /// Allow A to be rounded to scaled FP8 if B is quantised to FP8. Other products, and devices
        /// without that, compute as [`Precision::Native`].
        Fp8 = 4, "fp8";
    }
}

named_enum! {
    /// A function applied to each element before it is rounded to the output's type.
    #[derive(Default)]
    Activation, "activation" {
        /// x.
        #[default]
        None = 0, "none";
        /// max(x, 0); NaN stays NaN.
        Relu = 1, "relu";
        /// x·(1 + erf(x/√2))/2.
        Gelu = 2, "gelu";
        /// x/(1 + e⁻ˣ).
        Silu = 3, "silu";
        /// x·(1 + tanh(√(2/π)·(x + 0.044715·x³)))/2, the approximation of GELU that GPT-2 and Gemma use.
        GeluTanh = 4, "gelu_tanh";
        /// y/(1 + e^(−1.702·y)) with y = min(x, 7), as in gpt-oss. In a gated product it also clamps
        /// up to ±7, and adds 1 to that.
        SwigluOai = 5, "swiglu_oai";
    }
}
