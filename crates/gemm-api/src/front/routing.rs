//! A mixture-of-experts layer: whole on a back end that routes tokens, or else routed on the host.

use super::call::{call, if_supported};
use super::scratch::{Dense, copy};
use super::weights::Quantised;
use super::{Device, Report, groups};
use crate::abi::Str;
use crate::backend::{Memory, Mixing, Operand, Role};
use crate::{Layout, Mixture, Result, float_mode};

/// The elements of the pairs' results that are held at a time, unless one token has more.
const PANEL_ELEMENTS: usize = 1 << 24;

impl Device {
    /// Runs a mixture-of-experts layer here. It returns as [`Device::execute`] does.
    pub fn mix(self, mut mixture: Mixture) -> Result<Report> {
        let (precision, threads) = self.defaults();
        mixture.set_defaults(precision, threads);
        self.launch_mixture(&mut mixture)
    }

    /// [`Device::mix`] for a layer that may be offered to several devices in turn.
    #[doc(hidden)]
    pub fn launch_mixture(self, mixture: &mut Mixture) -> Result<Report> {
        float_mode::with_default(|| {
            let layer = mixture.check()?;
            self.admit(mixture.views(), mixture.output(), mixture.products[0].stream)?;
            if layer.down().is_empty() {
                return Ok(Report::new(self, "none"));
            }
            let weights = mixture.products.each_ref().map(|product| product.b.quantised());
            // SAFETY: the mixture borrows the operands, exclusively for the output; they are
            // validated, and they are on the host or on this device.
            unsafe {
                match self.offer(&layer, weights)? {
                    Some(report) => Ok(report),
                    None => Router { device: self, layer, weights }.run(),
                }
            }
        })
    }

    /// Gives the back end the layer, if it can have it. Its memory is valid on this device.
    unsafe fn offer(
        self,
        layer: &Mixing,
        weights: [Option<&Quantised>; 2],
    ) -> Result<Option<Report>> {
        // Only the stand-ins have no address.
        let is_resident = |it: Operand| it.memory != Memory::Host || it.first.is_null();
        let mut suits =
            layer.routing.iter().all(|it| it.memory == Memory::Device && !it.layout.is_empty());
        for (spec, weights) in layer.products.iter().zip(weights) {
            suits &= self.library().gate(spec)?.is_empty()
                && spec.k() > 0
                && weights.is_none_or(Quantised::is_packed)
                && spec.operands().all(|(_, operand)| is_resident(operand));
        }
        let Some(mix) = self.table().mix.filter(|_| suits) else { return Ok(None) };
        let (raw, mut kernel) = (layer.to_abi(), Str::new("none"));
        // SAFETY: the caller's promise, and the engine is this table's.
        let outcome =
            call(self.name(), |text| unsafe { mix(self.engine(), &raw, &mut kernel, text) });
        // SAFETY: the header requires a kernel's name to be static.
        Ok(if_supported(outcome)?.map(|()| Report::new(self, unsafe { kernel.get() })))
    }
}

/// Its methods need the layer's memory to be valid on the device.
struct Router<'a> {
    device: Device,
    layer: Mixing<'a>,
    weights: [Option<&'a Quantised>; 2],
}

impl Router<'_> {
    unsafe fn run(&self) -> Result<Report> {
        let (device, [gate_up, down]) = (self.device, &self.layer.products);
        // SAFETY: the caller's promise.
        let fetch = |operand| unsafe { Dense::fetch(device, gate_up, operand) };
        let (experts, weights) = (fetch(self.layer.experts())?, fetch(self.layer.weights())?);
        let (ids, top_k, width) = (experts.as_slice::<i32>(), experts.shape[3], down.n());
        let exists = |id: i32| usize::try_from(id).is_ok_and(|id| id < down.batch());
        let step = (PANEL_ELEMENTS / width.max(gate_up.k()) / top_k.max(1)).max(1);
        let mut report = Report::new(device, "none");
        for first in (0..down.m()).step_by(step) {
            let (tokens, before) = (first..down.m().min(first + step), first * top_k);
            let x = fetch(gate_up.group(0, tokens.clone()).a())?;
            let own = &ids[before..tokens.end * top_k];
            let mut pairs = Vec::from_iter((0..own.len()).filter(|&pair| exists(own[pair])));
            pairs.sort_by_key(|&pair| own[pair]);

            let mut results = Dense::new(x.dtype, [1, 1, pairs.len(), width])?;
            let (mut slots, mut done) = (vec![None; own.len()], 0);
            for pairs in pairs.chunk_by(|&one, &other| own[one] == own[other]) {
                let rows = pairs.iter().map(|pair| pair / top_k);
                let to = results.operand().first.wrapping_add(done * width * x.dtype.size());
                let to = Operand::new(x.dtype, Layout::row_major(pairs.len(), width))
                    .at(to, Memory::Host);
                // SAFETY: the caller's promise, and the results have those rows.
                report = unsafe { self.expert(own[pairs[0]] as usize, x.gather(rows)?, to) }?;
                (done..).zip(pairs).for_each(|(slot, &pair)| slots[pair] = Some(slot));
                done += pairs.len();
            }

            let mut output = Dense::new(down.c().dtype, [1, 1, tokens.len(), width])?;
            let (mut sums, mut terms) = (vec![0f32; width], vec![0f32; width]);
            for token in 0..tokens.len() {
                sums.fill(0.0);
                for (pair, slot) in slots.iter().enumerate().skip(token * top_k).take(top_k) {
                    let Some(slot) = *slot else { continue };
                    let weight = weights.get(before + pair) as f32;
                    results.read_row(slot, &mut terms);
                    sums.iter_mut().zip(&terms).for_each(|(sum, term)| *sum += weight * term);
                }
                output.write_row(token, &sums);
            }
            // SAFETY: the caller's promise, and the output has that part's type and shape.
            unsafe { copy(device, down, output.operand(), down.group(0, tokens).c()) }?;
        }
        let is_on_host = |role| gate_up.operand(role).is_none_or(|it| it.memory == Memory::Host);
        Ok(if is_on_host(Role::A) { report } else { report.composed() })
    }

    /// One expert's two products of the rows `x`, into host memory.
    unsafe fn expert(&self, expert: usize, mut x: Dense, to: Operand) -> Result<Report> {
        let mut hidden = Dense::new(x.dtype, [1, 1, x.shape[2], self.layer.down().k()])?;
        let (places, mut report) = ([x.operand(), hidden.operand(), to], None);
        for (index, (spec, weights)) in self.layer.products.iter().zip(self.weights).enumerate() {
            let own = groups::one_group(self.device, spec, expert, 0..0, weights)?;
            let own = own.with_rows(places[index], places[index + 1]);
            if !own.is_empty() {
                // SAFETY: the caller's promise. With a host operand, the call is done when it returns.
                report = Some(unsafe { self.device.compute(&own, weights) }?);
            }
        }
        Ok(report.unwrap_or(Report::new(self.device, "none")))
    }
}
