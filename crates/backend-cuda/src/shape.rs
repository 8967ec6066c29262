//! The part of a call that the planner sees.

use crate::kernel::{Math, StorePath};

/// All that a plan depends on. Pairs are for A and B, or for m and n.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Shape {
    pub math: Math,
    /// The products on both batch axes together.
    pub batch: usize,
    /// The lines of each input. Those of gated weights are twice C's, in whole groups of 16.
    pub sides: [usize; 2],
    pub k: usize,
    pub inputs: [Access; 2],
    pub output_size: usize,
    /// How C is stored as the call stands, and with A and B swapped.
    pub stores: [Store; 2],
    pub batch_invariant: bool,
    /// Whether the plan may use scratch memory, and clusters.
    pub scratch: bool,
    pub clusters: bool,
}

/// How an input can be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Access {
    /// Whether k is its faster axis.
    pub k_major: bool,
    /// The best way to read it where it is.
    pub loads: Loads,
    /// The power of two, up to 128, that the address of each line is a multiple of.
    pub alignment: u8,
    /// The distinct matrices in it.
    pub items: usize,
    pub gated: bool,
}

/// Ways to read an input. Where one works, so do those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Loads {
    /// Not in tiles: gated weights whose halves are not whole groups of lines.
    Direct,
    Elements,
    Vectors,
    Tma,
}

/// How C can be written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Store {
    pub path: StorePath,
    /// Whether C is contiguous down its columns, and not along its rows.
    pub transposed: bool,
    /// 16, 4 or 2: what the start and the end of each of those lines are multiples of.
    pub word_bytes: u8,
    /// Whether the old C or a residual is added.
    pub addend: bool,
}

impl Store {
    /// How the partial sums of split-K are written.
    pub const PARTIALS: Self =
        Self { path: StorePath::Plain, transposed: false, word_bytes: 16, addend: false };
}

impl Shape {
    /// The same product as Cᵀ = Bᵀ·Aᵀ.
    pub fn swapped(mut self) -> Self {
        self.sides.reverse();
        self.inputs.reverse();
        self.stores.reverse();
        self
    }

    /// The dot products in it.
    pub fn elements(&self) -> f64 {
        self.batch as f64 * self.sides[0] as f64 * self.sides[1] as f64
    }

    pub fn input_bytes(&self, index: usize) -> f64 {
        let factors = [self.inputs[index].items, self.sides[index], self.k, self.math.size()];
        factors.into_iter().map(|factor| factor as f64).product()
    }

    /// The bytes of C for each dot product: half as many if two make one element.
    pub fn output_bytes_each(&self) -> f64 {
        let gated = self.inputs.iter().any(|input| input.gated);
        self.output_size as f64 / if gated { 2.0 } else { 1.0 }
    }
}
