//! Quantised weights with reordered columns (GPTQ's act-order).

use crossgemm_api::backend::{Buffer as _, Memory, Operand, Role, Spec};
use crossgemm_api::quant::{Codebook, Reader, Rows, ScaleType, Scheme, Source};
use crossgemm_api::{Activation, DType, Layout, Library, MatRef, Matrix, Mixture, Product, Result};

use super::products::holding;
use super::{Rig, assert_says, run};
use crate::AscendSim;
use crate::acl::Buffer;
use crate::kernel::REORDER_SPAN;
use crate::plan::Job;
use crate::probe::Probe;
use crate::weights::Weights;

const SCHEME: Scheme = Scheme::new(4, Codebook::Signed, 4, ScaleType::F32);

/// Matrices of small integers, each with a column order of its own.
struct Stack {
    shape: [usize; 3],
    order: Vec<u32>,
}

impl Stack {
    /// `k` is no multiple of 7, so that steps of 7 reach each column once.
    fn new(shape @ [matrices, _, k]: [usize; 3]) -> Self {
        let order = (0..matrices * k).map(|at| ((7 * at + at / k + 1) % k) as u32).collect();
        Self { shape, order }
    }

    /// Its values, as the format defines them.
    fn decoded(&self) -> Matrix<f32> {
        let [matrices, n, k] = self.shape;
        let mut values = Matrix::batch_zeros(matrices, n, k).unwrap();
        Reader::new(self).unwrap().decode(0, values.as_mut_slice()).unwrap();
        values
    }
}

impl Source for Stack {
    fn shape(&self) -> [usize; 2] {
        [self.shape[0] * self.shape[1], self.shape[2]]
    }

    fn matrices(&self) -> usize {
        self.shape[0]
    }

    fn scheme(&self) -> Scheme {
        SCHEME
    }

    fn column_order(&self) -> Option<&[u32]> {
        Some(&self.order)
    }

    fn read(&self, first: usize, Rows { codes, numbers: [scales, ..], .. }: Rows) -> Result<()> {
        let k = self.shape[2];
        for (at, code) in (first * k..).zip(codes) {
            *code = (6 + (at + at / 3 + at / k) % 5) as u8;
        }
        for (at, scale) in (first * k.div_ceil(SCHEME.group)..).zip(scales) {
            *scale = [1.0, 2.0, -1.0][at % 3];
        }
        Ok(())
    }
}

fn tokens(m: usize, k: usize) -> Matrix<f32> {
    Matrix::from_vec(m, k, (0..m * k).map(|at| ((at + at / 4) % 5) as f32 - 2.0).collect()).unwrap()
}

#[test]
fn products_are_not_composed_and_equal_those_of_the_decoded_weights() {
    let npu = Library::built_in::<AscendSim>().unwrap().device(0).unwrap();
    let (m, n, k) = (5, 6, 18);
    let x = npu.upload(&tokens(m, k)).unwrap();
    let ends = npu.upload(&Matrix::from_vec(1, 3, vec![2, 2, 5]).unwrap()).unwrap();
    for matrices in [1, 3] {
        let stack = Stack::new([matrices, n, k]);
        let packed = npu.pack_quantised::<f32>(&stack).unwrap();
        let dense = npu.upload(&stack.decoded()).unwrap();
        for gate in ["none", "halves", "interleaved"] {
            let result = |b: MatRef<f32>| {
                let mut y = npu.zeros::<f32>(m, if gate == "none" { n } else { n / 2 }).unwrap();
                let product = Product::new(&x, b, &mut y);
                let product = match gate {
                    "none" => product,
                    "halves" => product.gated(),
                    _ => product.gated_interleaved(),
                };
                let product = if matrices > 1 { product.groups(&ends) } else { product };
                assert!(!npu.execute(product).unwrap().is_composed(), "{matrices}, {gate}");
                y.download().unwrap().as_slice().to_vec()
            };
            assert_eq!(result((&packed).into()), result(dense.view().t()), "{matrices}, {gate}");
        }
    }
}

#[test]
fn a_mixture_is_not_composed_and_equals_that_of_the_decoded_weights() {
    let npu = Library::built_in::<AscendSim>().unwrap().device(0).unwrap();
    let stacks = [Stack::new([3, 20, 18]), Stack::new([3, 18, 10])];
    let packed = stacks.each_ref().map(|stack| npu.pack_quantised::<f32>(stack).unwrap());
    let dense = stacks.each_ref().map(|stack| npu.upload(&stack.decoded()).unwrap());
    let [x, weights] = [tokens(3, 18), tokens(3, 2)].map(|it| npu.upload(&it).unwrap());
    let experts = npu.upload(&Matrix::from_vec(3, 2, vec![2, 0, 1, -1, 0, 2]).unwrap()).unwrap();
    let result = |[gate_up, down]: [MatRef<f32>; 2]| {
        let mut y = npu.zeros::<f32>(3, 18).unwrap();
        let layer = Mixture::new(&x, gate_up, down, &experts, &weights, &mut y);
        assert!(!npu.mix(layer.activation(Activation::Relu)).unwrap().is_composed());
        y.download().unwrap().as_slice().to_vec()
    };
    let expected = result(dense.each_ref().map(|it| it.view().t()));
    assert!(expected.iter().any(|&value| value != 0.0));
    assert_eq!(result(packed.each_ref().map(MatRef::from)), expected);
}

#[test]
fn packed_weights_read_back_in_their_own_order_unless_they_are_too_deep_to_pack() {
    let context = Rig::new().context();
    let pack = |stack: &Stack| Weights::pack_quantised(&context, &Reader::new(stack).unwrap());
    for k in [18, REORDER_SPAN + 5] {
        let (stack, mut values) = (Stack::new([2, 3, k]), vec![0.0; 5 * k]);
        pack(&stack).unwrap().unpack(1, &mut values).unwrap();
        assert!(values == stack.decoded().as_slice()[k..], "{k}");
    }
    let error = assert_says(pack(&Stack::new([1, 1, 262_145])), "more than 262144 columns");
    assert_eq!(error.kind(), crossgemm_api::ErrorKind::Unsupported);
}

#[test]
fn rows_of_three_spans_are_right_in_groups_that_leave_a_row_out() {
    let probe = Probe::new(DType::F16, [4, 2, 2 * REORDER_SPAN + 9]);
    let scheme = Some(Scheme::new(4, Codebook::Signed, 128, ScaleType::F32));
    run(&Rig::new().open(), &Probe { scheme, reordered: true, ..probe }.grouped(&[1, 3])).unwrap();
}

#[test]
fn warm_resident_calls_neither_allocate_nor_wait() {
    const SIDE: usize = 8;
    let rig = Rig::new();
    let npu = rig.open();
    let pack = |n| {
        let stack = Stack::new([2, n, SIDE]);
        Weights::pack_quantised(&npu.launcher.context, &Reader::new(&stack).unwrap()).unwrap()
    };
    let (gate_up, down, scheme) = (pack(2 * SIDE), pack(SIDE), SCHEME.into());
    // Zeros serve as the token, as its expert and that one's weight, and as the groups' ends.
    let (mut zeros, y) = (holding(&npu, 2 * SIDE, &[]), holding(&npu, 2 * SIDE, &[]));
    zeros.write(0, &[0; 2 * SIDE]).unwrap();
    let row = |buffer: &Buffer, dtype, width, batch| {
        let first = std::ptr::without_provenance_mut(buffer.address());
        Operand::new(dtype, Layout::row_major(1, width).batched(batch, 0)).at(first, Memory::Device)
    };
    let job = |is_gated: bool, groups: Option<usize>| {
        let (batch, weights) = (groups.unwrap_or(1), if is_gated { &gate_up } else { &down });
        let [a, c] = [&zeros, &y].map(|buffer| row(buffer, DType::F16, SIDE, batch));
        let b = Operand::new(DType::F16, Layout::row_major(SIDE, SIDE).stacked(batch));
        let b = weights.as_b(b);
        let mut spec = Spec::from_operands(a, b, c).unwrap();
        if is_gated {
            spec = spec.with_operand(Role::Up, b);
        }
        if let Some(groups) = groups {
            spec = spec.with_operand(Role::GroupEnds, row(&zeros, DType::I32, groups, 1));
        }
        Job { spec: spec.with_b_scheme(&scheme).unwrap(), is_reordered: weights.is_reordered() }
    };
    let calls = || {
        let entries = |kernel| npu.trusted(kernel);
        for job in [job(false, None), job(true, None), job(false, Some(2))] {
            // SAFETY: the operands lie within the buffers, which wait for queued work when dropped.
            unsafe { npu.launcher.run(&job, npu.target, &entries) }.unwrap();
        }
        let layer = [job(true, Some(2)), job(false, Some(2))];
        let routing = [DType::I32, DType::F32].map(|dtype| row(&zeros, dtype, 1, 1));
        // SAFETY: as above.
        unsafe { npu.launcher.mix(&layer, routing, npu.target, &entries) }.unwrap();
    };
    calls();
    npu.launcher.context.synchronize().unwrap();

    let before = rig.counters();
    calls();
    let after = rig.counters();
    assert_eq!((after.mallocs, after.waits), (before.mallocs, before.waits));
    // Five products reorder, widen and multiply, two are gated, and the mixture has three more.
    assert_eq!(after.launches - before.launches, 5 * 3 + 2 + 3);
    npu.launcher.context.synchronize().unwrap();
}
