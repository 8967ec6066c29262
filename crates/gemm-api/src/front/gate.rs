//! The one gate between a call and a back end, and the ways around a feature that it lacks.

use std::mem::offset_of;

use super::{Device, Library, Report, aligned, complex, compose, decode};
use crate::abi;
use crate::backend::{Features, Memory, Spec};
use crate::{Activation, Error, ErrorKind, Result};

/// The epilogues that the front end can add to a plain product.
const COMPOSED: Features = Features::RESIDUAL
    .union(Features::GATED)
    .union(Features::GELU_TANH)
    .union(Features::INTERLEAVED)
    .union(Features::SWIGLU_OAI);

/// The inputs that it can decode.
const DECODED: Features = Features::QUANTISED.union(Features::SCALED);

/// The features that the front end can make up for.
const SUPPLIED: Features = COMPOSED
    .union(DECODED)
    .union(Features::GROUPED)
    .union(Features::STACKED)
    .union(Features::UNALIGNED)
    .union(Features::OUTER_BATCH);

/// What a back end would be given for a call.
pub(super) struct StandIn<'a> {
    pub spec: Spec<'a>,
    /// How many such calls there are.
    pub calls: usize,
    /// The time that the front end takes to decode the weights or add the epilogue, if it does.
    pub composing: Option<f64>,
}

/// Offers `spec` with its batch axes folded. A back end may decline the strides that this gives, and
/// is then offered the call as it came.
#[inline]
pub(super) fn folded_first<T>(spec: &Spec, offer: impl Fn(&Spec) -> Result<T>) -> Result<T> {
    match spec.folded().as_ref().map(&offer) {
        Some(Err(error)) if error.kind() == ErrorKind::Unsupported => offer(spec),
        Some(outcome) => outcome,
        None => offer(spec),
    }
}

impl Library {
    /// Declines a call that the back end must not be given. Otherwise it returns the features that
    /// the front end has to make up for. Every problem but a tiny plain one comes through here.
    #[inline]
    pub(super) fn gate(self, spec: &Spec) -> Result<Features> {
        const PLAIN: Features = Features::ALWAYS_OFFERED.difference(Features::EPILOGUE);
        match spec.features() {
            needs if PLAIN.contains(needs) => Ok(Features::empty()),
            needs => self.gate_options(spec, needs),
        }
    }

    /// [`Library::gate`] for a call that `needs` more than every back end is offered.
    fn gate_options(self, spec: &Spec, needs: Features) -> Result<Features> {
        let mut lacking = needs - self.features() - Features::ALWAYS_OFFERED;
        // Reproducible bits are the same everywhere because one piece of code finishes them.
        if needs.contains(Features::REPRODUCIBLE) && needs.intersects(COMPOSED) {
            let activation = spec.activation();
            if !matches!(activation, Activation::None | Activation::Relu) {
                let why =
                    format!("the reproducible precision has no {activation}; use relu or none");
                return Err(Error::unsupported(why).context(self.name()));
            }
            lacking |= needs & COMPOSED;
        }
        if needs.contains(Features::REPRODUCIBLE) {
            lacking |= needs & (DECODED | Features::GROUPED);
        }
        let known = self.table().problem_size as usize;
        let too_old = (known < offset_of!(abi::Problem, activation) && spec.bias().is_some())
            || (known < offset_of!(abi::Problem, outer_batch) && spec.0.activation != 0);
        if too_old || !SUPPLIED.contains(lacking) {
            return Err(self.refusal(lacking - SUPPLIED));
        }
        Ok(lacking)
    }

    #[cold]
    fn refusal(self, lacking: Features) -> Error {
        let why = match lacking.is_empty() {
            true => "is older than an option of this call, its bias or activation".to_owned(),
            false => format!("does not implement {}", lacking.names()),
        };
        Error::unsupported(format!("{}: {why}", self.name()))
    }

    /// Whether the back end gets a grouped call whole.
    pub(super) fn takes_groups(self, spec: &Spec) -> Result<bool> {
        Ok(self.gate(spec)?.is_empty() && spec.operands().all(|(_, it)| it.memory != Memory::Host))
    }

    /// What plans and estimates are asked about.
    pub(super) fn stand_in<'a>(self, spec: &Spec<'a>) -> Result<StandIn<'a>> {
        if spec.c().dtype.is_complex() {
            return self.stand_in(&complex::stand_in(spec));
        }
        let (lacking, mut spec, mut calls) = (self.gate(spec)?, *spec, 1);
        if spec.group_ends().is_some() && !self.takes_groups(&spec)? {
            let groups = spec.batch().min(spec.m()).max(1);
            let each = self.stand_in(&spec.group(0, 0..spec.m() / groups))?;
            let composing = each.composing.map(|seconds| seconds * groups as f64);
            return Ok(StandIn { calls: each.calls * groups, composing, ..each });
        }
        if lacking.intersects(DECODED) {
            if spec.b_scheme().is_none() && !lacking.contains(Features::SCALED) {
                return self.stand_in(&spec.without_b_scheme());
            }
            let dense = self.stand_in(&decode::dense_call(&spec))?;
            let weights =
                spec.n() as f64 * spec.k() as f64 * if spec.up().is_some() { 2.0 } else { 1.0 };
            let seconds = dense.composing.unwrap_or(0.0) + weights * decode::SECONDS_PER_WEIGHT;
            return Ok(StandIn { composing: Some(seconds), ..dense });
        }
        let elements = || spec.extent().iter().map(|&len| len as f64).product::<f64>();
        let composing =
            lacking.intersects(COMPOSED).then(|| elements() * compose::SECONDS_PER_ELEMENT);
        if composing.is_some() {
            let products = compose::plain_products(&spec, std::ptr::null_mut());
            (spec, calls) = (products[0], products.len());
        }
        if lacking.contains(Features::OUTER_BATCH) {
            spec = spec.shorter_axis_outside();
            (spec, calls) = (one_batch(&spec, 0), calls.saturating_mul(spec.outer_batch()));
        }
        Ok(StandIn { spec, calls, composing })
    }
}

fn one_batch<'a>(spec: &Spec<'a>, outer: usize) -> Spec<'a> {
    spec.part([outer..outer + 1, 0..spec.batch(), 0..spec.m(), 0..spec.n()])
}

impl Device {
    /// Computes `spec` in calls that the back end can be given.
    ///
    /// # Safety
    ///
    /// All that a `Problem` proves holds for `spec` on this device.
    pub(super) unsafe fn multiply(self, spec: &Spec) -> Result<Report> {
        let lacking = self.library().gate(spec)?;
        // SAFETY: the caller's promise covers every part of the call. A call with a host operand
        // returns only when it is done, so the copies outlive it.
        unsafe {
            if lacking.contains(Features::SCALED) {
                decode::multiply(self, spec, None)
            } else if lacking.contains(Features::QUANTISED) {
                // Only the precision is left: `compute` has decoded any weights.
                self.multiply(&spec.without_b_scheme())
            } else if lacking.intersects(COMPOSED) {
                compose::multiply(self, spec)
            } else if lacking.contains(Features::UNALIGNED) {
                aligned::with_copies(spec, |spec| self.multiply(spec))
            } else if lacking.contains(Features::OUTER_BATCH) {
                let spec = spec.shorter_axis_outside();
                let report = self.call_gemm(&one_batch(&spec, 0))?;
                for outer in 1..spec.outer_batch() {
                    self.call_gemm(&one_batch(&spec, outer)).map_err(Error::after_writing)?;
                }
                Ok(report)
            } else {
                self.call_gemm(spec)
            }
        }
    }
}
