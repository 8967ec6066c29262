//! What a call allocates.

use std::alloc::{GlobalAlloc, Layout as Block, System};
use std::cell::Cell;

use crossgemm_api::backend::{Backend, Operand, Spec};
use crossgemm_api::{DType, Layout, Library, MatMut, MatRef, Product, Value};
use crossgemm_cpu::Cpu;

thread_local! {
    static ALLOCATED: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, block: Block) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get() + block.size());
        // SAFETY: the caller's promise.
        unsafe { System.alloc(block) }
    }

    unsafe fn dealloc(&self, start: *mut u8, block: Block) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(start, block) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The bytes that the first and the second call allocate on a new thread.
fn allocated(
    kernel: &str,
    dtype: DType,
    [m, n, k]: [usize; 3],
    b: fn(usize, usize) -> Layout,
) -> [usize; 2] {
    let device = Library::built_in::<Cpu>().unwrap().device(0).unwrap();
    let zeros = vec![0u64; (m.max(n) * k * dtype.size()).div_ceil(8)];
    let mut out = vec![0u64; (m * n * dtype.output().size()).div_ceil(8)];
    let input =
        |layout| MatRef::from_bytes(bytemuck::cast_slice(&zeros), dtype, 0, layout).unwrap();
    let out = bytemuck::cast_slice_mut(&mut out);
    let mut c = MatMut::from_bytes(out, dtype.output(), 0, Layout::row_major(m, n)).unwrap();
    let mut call = || {
        let before = ALLOCATED.get();
        let product = Product::new(input(Layout::row_major(m, k)), input(b(k, n)), &mut c);
        device.execute(product.threads(1).kernel(kernel)).unwrap();
        ALLOCATED.get() - before
    };
    std::thread::scope(|scope| scope.spawn(|| [call(), call()]).join().unwrap())
}

#[test]
fn tiny_and_skinny_products_allocate_nothing() {
    let kernels = Library::built_in::<Cpu>().unwrap().device(0).unwrap().kernels().unwrap();
    let kernels = kernels.iter().filter(|name| !name.contains('-') && *name != "portable");
    for (kernel, dtype) in
        kernels.flat_map(|k| [DType::F16, DType::F32, DType::F64].map(|t| (k, t)))
    {
        for shape in [
            [8, 8, 8],
            [32, 32, 32],
            [1, 4096, 1024],
            [4, 2048, 4096],
            [8, 1000, 4096],
            [4096, 1, 1024],
        ] {
            for layout in [Layout::row_major, Layout::col_major] {
                assert_eq!(
                    allocated(kernel, dtype, shape, layout),
                    [0, 0],
                    "{kernel} {dtype} {shape:?} {:?}",
                    layout(2, 2)
                );
            }
        }
    }
}

#[test]
fn scratch_memory_is_kept_and_does_not_grow_with_the_product() {
    for dtype in [DType::BF16, DType::F32, DType::I8] {
        for shape in [[300, 600, 600], [3000, 600, 600], [300, 6000, 600], [300, 600, 6000]] {
            let [first, second] = allocated("", dtype, shape, Layout::row_major);
            assert!(first <= 2 << 20 && second == 0, "{dtype} {shape:?}: {first}, then {second}");
        }
    }
}

#[test]
fn no_plan_needs_more_than_four_mebibytes_for_a_thread() {
    let sides = [1, 7, 50, 1000, 10_000, 100_000, 1 << 30];
    for (m, n, k) in
        sides.iter().flat_map(|&m| sides.iter().flat_map(move |&n| sides.map(|k| (m, n, k))))
    {
        for dtype in [DType::F16, DType::F32, DType::F64, DType::I8] {
            for form in 0..8u8 {
                let layout = |bit: u8, rows, cols| {
                    if form >> bit & 1 == 0 {
                        Layout::row_major(rows, cols)
                    } else {
                        Layout::col_major(rows, cols)
                    }
                };
                let (a, b) =
                    (Operand::new(dtype, layout(0, m, k)), Operand::new(dtype, layout(1, k, n)));
                let spec = Spec::from_operands(a, b, Operand::new(dtype.output(), layout(2, m, n)))
                    .unwrap();
                let spec = spec.with_threads(1 + 9 * usize::from(form));
                let gated = spec.with_up(b, None).unwrap_or(spec);
                for spec in [spec, gated, gated.with_batch_invariant(true)] {
                    let plan = Cpu::plan(None, &spec).unwrap();
                    let bytes = plan.get("scratch_per_thread_bytes");
                    assert!(
                        matches!(bytes, Some(&Value::Integer(..=0x40_0000))),
                        "{dtype} {m}×{n}×{k}:\n{plan}"
                    );
                }
            }
        }
    }
}
