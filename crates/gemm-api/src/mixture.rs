//! The description of a mixture-of-experts layer.

use std::marker::PhantomData;

use crate::backend::{Memory, Mixing, Operand, Role, Spec};
use crate::view::{Place, View};
use crate::{Activation, DType, Device, Error, Layout, MatMut, MatRef, Precision, Product};
use crate::{Result, Stream, validate};

/// A mixture-of-experts layer: each token's output is a weighted sum over its experts of
/// (activation(x·gate) ∘ x·up)·down.
///
/// Both products are rounded to the tokens' type. The sum is taken in f32, in the order of a token's
/// experts, so the bits are the same on every run.
#[derive(Debug)]
#[must_use = "a layer does nothing until it is executed"]
pub struct Mixture<'a> {
    /// Grouped products of the tokens, with stand-ins for the hidden rows and the groups' ends.
    pub(crate) products: [Product<'a>; 2],
    /// The experts and their weights.
    routing: [View<'a>; 2],
}

/// A view of no memory, which only tells a type and a shape.
fn stand_in<'a>(dtype: DType, rows: usize, cols: usize) -> View<'a> {
    let layout = Layout::strided(rows, cols, 0, 0);
    View { first: std::ptr::null_mut(), dtype, layout, place: Place::Host, raw: false }
}

impl<'a> Mixture<'a> {
    /// A SwiGLU layer. `x` and `out` have a row for each token. `gate_up` and `down` are batches with a
    /// matrix for each expert, as B of a [gated](Product::gated) product and of a plain one.
    ///
    /// `experts` (i32) and `weights` are tokens × top_k. On the host, an expert that does not exist is
    /// an error; on the device it adds nothing.
    pub fn new<X: 'a, B: 'a, E: 'a, W: 'a, C: 'a>(
        x: impl Into<MatRef<'a, X>>,
        gate_up: impl Into<MatRef<'a, B>>,
        down: impl Into<MatRef<'a, B>>,
        experts: impl Into<MatRef<'a, E>>,
        weights: impl Into<MatRef<'a, W>>,
        out: impl Into<MatMut<'a, C>>,
    ) -> Self {
        let (x, gate_up, down) = (x.into(), gate_up.into(), down.into());
        let hidden = stand_in(x.dtype(), x.layout().rows(), down.layout().rows());
        let ends = || MatRef::<i32>::wrap(stand_in(DType::I32, 1, gate_up.layout().batch()));
        let products = [
            Product::new(x, gate_up, MatMut::<X>::wrap(hidden))
                .gated()
                .activation(Activation::Silu),
            Product::new(MatRef::<X>::wrap(hidden), down, out),
        ];
        let routing = [experts.into().0, weights.into().0];
        Self { products: products.map(|product| product.groups(ends())), routing }
    }

    /// Applies this function to the gate instead of SiLU.
    pub fn activation(mut self, activation: Activation) -> Self {
        self.products[0].activation = activation;
        self
    }

    /// Says that the columns of the gate and of up alternate, in their bias too.
    pub fn interleaved(mut self) -> Self {
        self.products[0].extras.get_or_insert_default().interleaved = true;
        self
    }

    /// Adds a bias with a row for each expert to the first product.
    pub fn gate_up_bias<T: 'a>(mut self, bias: impl Into<MatRef<'a, T>>) -> Self {
        self.products[0].bias = Some(bias.into().0);
        self
    }

    /// The same for the second product.
    pub fn down_bias<T: 'a>(mut self, bias: impl Into<MatRef<'a, T>>) -> Self {
        self.products[1].bias = Some(bias.into().0);
        self
    }

    /// As [`Product::precision`], for both products.
    pub fn precision(mut self, precision: Precision) -> Self {
        self.products.iter_mut().for_each(|it| it.precision = Some(precision));
        self
    }

    /// Asks that on one device a token's bits depend on nothing but its own inputs and the weights.
    pub fn batch_invariant(mut self, batch_invariant: bool) -> Self {
        self.products.iter_mut().for_each(|it| it.batch_invariant = batch_invariant);
        self
    }

    /// As [`Product::threads`].
    pub fn threads(mut self, threads: usize) -> Self {
        self.products.iter_mut().for_each(|it| it.threads = Some(threads));
        self
    }

    /// As [`Product::stream`].
    pub fn stream(mut self, stream: &'a Stream) -> Self {
        self.products.iter_mut().for_each(|it| it.stream = Some(stream));
        self
    }

    /// Fills in the options that the caller has not set.
    #[doc(hidden)]
    pub fn set_defaults(&mut self, precision: Precision, threads: usize) {
        self.products.iter_mut().for_each(|it| it.set_defaults(precision, threads));
    }

    /// The device that the operands or the stream tie this layer to, if any.
    pub fn device(&self) -> Option<Device> {
        self.views().find_map(View::device).or(self.products[0].device())
    }

    /// Checks the layer, and describes its larger product for estimates.
    #[doc(hidden)]
    pub fn spec(&self) -> Result<Spec<'a>> {
        Ok(self.check()?.gate_up())
    }

    pub(crate) fn output(&self) -> &View<'a> {
        &self.products[1].c
    }

    pub(crate) fn views(&self) -> impl Iterator<Item = &View<'a>> + Clone {
        self.products.iter().flat_map(|it| it.views().map(|(_, view)| view)).chain(&self.routing)
    }

    /// The layer for a back end, whose operands may still be anywhere.
    pub(crate) fn check(&self) -> Result<Mixing<'a>> {
        let ([gate_up, down], [experts, weights]) = (&self.products, &self.routing);
        let (tokens, counts) = (gate_up.a.layout.rows(), [gate_up, down].map(|it| it.b.layout));
        let fault = if !gate_up.a.dtype.is_half_or_single() {
            format!("the tokens must be f16, bf16 or f32, not {}", gate_up.a.dtype)
        } else if experts.dtype != DType::I32 || !weights.dtype.is_half_or_single() {
            let [experts, weights] = [experts.dtype, weights.dtype];
            format!(
                "experts are i32 and their weights f16, bf16 or f32, not {experts} and {weights}"
            )
        } else if experts.layout.shape != weights.layout.shape
            || experts.layout.shape[..3] != [1, 1, tokens]
        {
            let [experts, weights] = [experts.layout, weights.layout];
            format!(
                "the experts are {experts} and their weights {weights}; both must be {tokens}×top_k"
            )
        } else if counts[0].batch() != counts[1].batch() || counts[0].cols() != 2 * counts[1].rows()
        {
            format!("gate_up is {}, which does not lead into a down of {}", counts[0], counts[1])
        } else if self
            .routing
            .iter()
            .any(|it| matches!(it.place, Place::Packed(..) | Place::Quantised(..)))
        {
            "packed weights cannot route tokens".to_owned()
        } else {
            let output = self.output();
            let inputs = gate_up.views().filter(|it| it.0 != Role::C && it.0 != Role::GroupEnds);
            let mut inputs = inputs.map(|it| it.1).chain(&self.routing);
            if inputs.any(|input| (input.raw || output.raw) && validate::collide(input, output)) {
                return Err(validate::overlap_error("an input"));
            }
            let products = [gate_up.spec()?, down.spec()?];
            let routing = [validate::operand(experts)?, validate::operand(weights)?];
            check_experts(routing[0], counts[0].batch())?;
            return Ok(Mixing { products, routing, alone: PhantomData });
        };
        Err(Error::invalid(fault))
    }
}

/// Refuses a token's expert that is not among `count`, if the mixture's `experts` are on the host.
fn check_experts(experts: Operand, count: usize) -> Result<()> {
    let layout = experts.layout;
    let tokens =
        if experts.memory == Memory::Host && !layout.is_empty() { layout.rows() } else { 0 };
    for (token, pair) in (0..tokens).flat_map(|token| (0..layout.cols()).map(move |it| (token, it)))
    {
        let own = experts.slice(2, token..token + 1).slice(3, pair..pair + 1);
        // SAFETY: this is an element of a view of i32 in host memory, which the mixture borrows.
        let id = unsafe { own.first.cast::<i32>().read_unaligned() };
        if !usize::try_from(id).is_ok_and(|id| id < count) {
            return Err(Error::invalid(format!("token {token} asks for expert {id} of {count}")));
        }
    }
    Ok(())
}
