//! bf16, two to a word, for the instructions that add both products of a pair to a lane of f32.

use std::marker::PhantomData;

use super::{Multiply, Source, Vector};

/// A register of f32 whose lanes can hold such words instead.
pub trait PairDot: Vector<Lane = f32> {
    /// Words from `LANES` elements at each of two places.
    unsafe fn interleave(first: *const u8, second: *const u8) -> Self;
    /// The first and the second element of each word, as f32.
    unsafe fn unpair(self) -> [Self; 2];
    /// The instruction. It takes subnormal inputs, products and sums for zero.
    unsafe fn dot(acc: Self, a: Self, b: Self) -> Self;
}

/// Words that are multiplied by the instruction.
pub struct Bf16Pairs<V>(PhantomData<V>);
/// The same words, taken apart and multiplied in f32, which keeps subnormal numbers.
pub struct Unpaired<V>(PhantomData<V>);

impl<V: PairDot> Source for Bf16Pairs<V> {
    type Vector = V;
    type Element = u16;
    const K_GROUP: usize = 2;
    methods! {
        fn load(from: *const u8) -> V { V::load(from) }
        fn load_across(from: *const u8, row_stride: isize) -> V { V::interleave(from, from.offset(row_stride)) }
    }
}

impl<V: PairDot> Multiply for Bf16Pairs<V> {
    type Vector = V;
    methods! { fn accumulate(acc: V, a: V, b: V) -> V { V::dot(acc, a, b) } }
}

impl<V: PairDot> Multiply for Unpaired<V> {
    type Vector = V;
    const UNROLLS: bool = false;
    methods! {
        fn accumulate(acc: V, a: V, b: V) -> V {
            let (a, b) = (a.unpair(), b.unpair());
            a[0].mul_add(b[0], a[1].mul_add(b[1], acc))
        }
    }
}
