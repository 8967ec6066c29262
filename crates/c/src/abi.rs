//! The structs of `include/crossgemm.h`, field for field. None has padding, so a field that is added
//! later lies wholly beyond an older caller's `size`.

use std::ffi::{c_char, c_void};

use crate::weights::Weights;

pub const GATING_NONE: u32 = 0;
pub const GATING_HALVES: u32 = 1;
pub const GATING_INTERLEAVED: u32 = 2;

/// A struct that starts with its size.
///
/// # Safety
///
/// Its first field is a `usize`, it has no padding, and all zeros is a value of it.
pub unsafe trait Prefixed: Copy {
    const NAME: &str;
    /// Its size in the first release that had it. Once it grows, this must become a number.
    const SHORTEST: usize = size_of::<Self>();
}

macro_rules! structs {
    ($($rust:ident = $c:ident { $($field:ident: $type:ty,)+ })+) => {
        $(
            #[repr(C)]
            #[derive(Clone, Copy)]
            pub struct $rust {
                pub size: usize,
                $(pub $field: $type,)+
            }

            const _: () = assert!(size_of::<$rust>() == size_of::<usize>() $(+ size_of::<$type>())+);

            // SAFETY: it has no padding, as just asserted, and holds only numbers and raw pointers.
            unsafe impl Prefixed for $rust {
                const NAME: &str = stringify!($c);
            }
        )+

        /// C expressions for each struct's size and each field's place, with Rust's values.
        #[cfg(test)]
        pub fn layouts() -> Vec<(String, usize)> {
            let mut facts = Vec::new();
            $(
                let c = stringify!($c);
                facts.push((format!("sizeof({c})"), size_of::<$rust>()));
                facts.push((format!("offsetof({c}, size)"), 0));
                $(
                    let field = stringify!($field);
                    facts.push((format!("offsetof({c}, {field})"), std::mem::offset_of!($rust, $field)));
                    facts.push((format!("sizeof((({c} *)0)->{field})"), size_of::<$type>()));
                )+
            )+
            facts
        }
    };
}

structs! {
    DeviceInfo = crossgemm_device_info {
        name: [u8; 64],
        model: [u8; 128],
        arch: [u8; 64],
        memory_bytes: u64,
    }
    Tensor = crossgemm_tensor {
        data: *mut c_void,
        dtype: u32,
        memory: u32,
        rank: usize,
        shape: [usize; 4],
        strides: [isize; 4],
        weights: *const Weights,
    }
    Product = crossgemm_product {
        a: *const Tensor,
        b: *const Tensor,
        c: *const Tensor,
        bias: *const Tensor,
        residual: *const Tensor,
        a_scale: *const Tensor,
        b_scale: *const Tensor,
        group_ends: *const Tensor,
        alpha: *const f64,
        beta: f64,
        alpha_imag: f64,
        beta_imag: f64,
        conj_a: u32,
        conj_b: u32,
        activation: u32,
        gating: u32,
        precision: u32,
        batch_invariant: u32,
        threads: usize,
        device: *const c_char,
        stream: *mut c_void,
        kernel: *const c_char,
    }
    Moe = crossgemm_moe {
        x: *const Tensor,
        gate_up: *const Tensor,
        down: *const Tensor,
        experts: *const Tensor,
        routing_weights: *const Tensor,
        out: *const Tensor,
        gate_up_bias: *const Tensor,
        down_bias: *const Tensor,
        activation: u32,
        gating: u32,
        precision: u32,
        batch_invariant: u32,
        threads: usize,
        device: *const c_char,
        stream: *mut c_void,
    }
    Report = crossgemm_report {
        device: [u8; 64],
        kernel: [u8; 128],
        composed: u64,
    }
    WeightsInfo = crossgemm_weights_info {
        experts: usize,
        n: usize,
        k: usize,
        bytes: usize,
        format: [u8; 64],
        device: [u8; 64],
    }
}
