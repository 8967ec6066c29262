//! The general call and the mixture of experts.

use crossgemm::{Mixture, Product, Report, Result, c128};
use crossgemm_api::abi::Status;

use crate::abi::{self, GATING_HALVES, GATING_INTERLEAVED, GATING_NONE};
use crate::arguments::{activation, characters, precision, read, text, unknown, writer};
use crate::failure::guard;
use crate::operands::Home;

#[unsafe(no_mangle)]
unsafe extern "C" fn crossgemm_multiply(
    product: *const abi::Product,
    report: *mut abi::Report,
) -> Status {
    // SAFETY: the caller's promise.
    unsafe { reported(report, || multiply(&read(product, "product")?)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn crossgemm_mix(layer: *const abi::Moe, report: *mut abi::Report) -> Status {
    // SAFETY: the caller's promise.
    unsafe { reported(report, || mix(&read(layer, "layer")?)) }
}

/// Runs `call`, and fills in `report` unless that is null. A bad one is refused before any work.
unsafe fn reported(report: *mut abi::Report, call: impl FnOnce() -> Result<Report>) -> Status {
    guard(|| {
        // SAFETY: the caller's promise.
        let write = (!report.is_null()).then(|| unsafe { writer(report, "report") }).transpose()?;
        let report = call()?;
        if let Some(write) = write {
            write(abi::Report {
                size: 0,
                device: characters(report.device().name()),
                kernel: characters(report.kernel()),
                composed: report.is_composed().into(),
            });
        }
        Ok(())
    })
}

unsafe fn multiply(call: &abi::Product) -> Result<Report> {
    // SAFETY: each pointer is null or as the header describes it.
    unsafe {
        let home = Home::new(call.device, &[(call.b, "b")])?;
        let stream = home.stream(call.stream)?;
        let (a, b) = (home.input(call.a, "a")?, home.input(call.b, "b")?);
        let alpha = call.alpha.as_ref().copied().unwrap_or(1.0);
        let mut product = Product::new(a, b, home.output(call.c, "c")?)
            .complex_alpha(c128::new(alpha, call.alpha_imag))
            .complex_beta(c128::new(call.beta, call.beta_imag))
            .conj_a(call.conj_a != 0)
            .conj_b(call.conj_b != 0)
            .activation(activation(call.activation)?)
            .precision(precision(call.precision)?)
            .batch_invariant(call.batch_invariant != 0)
            .threads(call.threads)
            .kernel(text(call.kernel, "kernel")?.unwrap_or(""));
        product = match call.gating {
            GATING_NONE => product,
            GATING_HALVES => product.gated(),
            GATING_INTERLEAVED => product.gated_interleaved(),
            code => return Err(unknown("gating", code)),
        };
        for (tensor, name, add) in [
            (call.bias, "bias", Product::bias as fn(_, _) -> _),
            (call.residual, "residual", Product::residual),
            (call.a_scale, "a_scale", Product::a_scale),
            (call.b_scale, "b_scale", Product::b_scale),
            (call.group_ends, "group_ends", Product::groups),
        ] {
            if let Some(view) = home.optional(tensor, name)? {
                product = add(product, view);
            }
        }
        if let Some(stream) = &stream {
            product = product.stream(stream);
        }
        home.gemm().execute(product)
    }
}

unsafe fn mix(call: &abi::Moe) -> Result<Report> {
    // SAFETY: each pointer is null or as the header describes it.
    unsafe {
        let home = Home::new(call.device, &[(call.gate_up, "gate_up"), (call.down, "down")])?;
        let stream = home.stream(call.stream)?;
        let mut layer = Mixture::new(
            home.input(call.x, "x")?,
            home.input(call.gate_up, "gate_up")?,
            home.input(call.down, "down")?,
            home.input(call.experts, "experts")?,
            home.input(call.routing_weights, "routing_weights")?,
            home.output(call.out, "out")?,
        )
        .precision(precision(call.precision)?)
        .batch_invariant(call.batch_invariant != 0)
        .threads(call.threads);
        if call.activation != 0 {
            layer = layer.activation(activation(call.activation)?);
        }
        layer = match call.gating {
            GATING_NONE | GATING_HALVES => layer,
            GATING_INTERLEAVED => layer.interleaved(),
            code => return Err(unknown("gating", code)),
        };
        if let Some(bias) = home.optional(call.gate_up_bias, "gate_up_bias")? {
            layer = layer.gate_up_bias(bias);
        }
        if let Some(bias) = home.optional(call.down_bias, "down_bias")? {
            layer = layer.down_bias(bias);
        }
        if let Some(stream) = &stream {
            layer = layer.stream(stream);
        }
        home.gemm().mix(layer)
    }
}
