//! Host inputs at any byte address.

use crossgemm::{DType, Device, ErrorKind, Layout, Library, MatRef, Matrix, Precision, Product};
use crossgemm_cpu::Cpu;

use crate::assert_fails;
use crate::plain::Plain;

/// The same f32 values, `skew` bytes past an aligned address.
struct Skewed {
    words: Vec<u32>,
    skew: usize,
}

impl Skewed {
    const MIDDLE: usize = 4000;

    fn new(skew: usize) -> Self {
        let values = (0..2 * Self::MIDDLE).flat_map(|i| (i as f32).sin().to_ne_bytes());
        let bytes: Vec<u8> = vec![0; skew].into_iter().chain(values).collect();
        let words = bytes.as_chunks().0.iter().map(|word| u32::from_ne_bytes(*word)).collect();
        Self { words, skew }
    }

    fn view(&self, layout: Layout) -> MatRef<'_> {
        assert!(layout.span().unwrap().len() < Self::MIDDLE);
        let first = self.words.as_ptr().wrapping_add(Self::MIDDLE).wrapping_byte_add(self.skew);
        // SAFETY: the layout reaches less than half the values to either side of the middle one.
        unsafe { MatRef::from_raw_unaligned(first.cast(), DType::F32, layout) }.unwrap()
    }
}

/// Reproducible, so that the layout of a copy changes no bit.
fn product(device: Device, inputs: &Skewed, b: MatRef) -> Matrix<f32> {
    let mut c = Matrix::batch_zeros(2, 9, 20).unwrap();
    let product = Product::new(inputs.view(Layout::row_major(9, 30).stacked(2)), b, &mut c);
    let bias = inputs.view(Layout::strided(1, 20, 0, -3));
    device.execute(product.bias(bias).precision(Precision::Reproducible)).unwrap();
    c
}

#[test]
fn every_back_end_gives_the_product_of_aligned_inputs() {
    let devices = [Library::built_in::<Cpu>(), Library::built_in::<Plain>()];
    let devices = devices.map(|library| library.unwrap().device(0).unwrap());
    let aligned = Skewed::new(0);
    for layout in [
        Layout::row_major(30, 20),
        Layout::col_major(30, 20).stacked(2),
        Layout::strided(30, 20, -50, 2).batched(2, 1),
        Layout::strided(30, 20, 0, 1).batched(2, -20),
    ] {
        let wanted = product(devices[0], &aligned, aligned.view(layout));
        for (device, skewed) in
            devices.iter().flat_map(|&it| [1, 2, 3].map(|skew| (it, Skewed::new(skew))))
        {
            let b = skewed.view(layout);
            let (packed, resident) = (device.pack(b).unwrap(), device.upload(b).unwrap());
            for b in [b, (&packed).into(), resident.view()] {
                assert_eq!(product(device, &skewed, b), wanted, "{device} {layout:?}");
            }
        }
    }
}

#[test]
fn an_engine_is_not_handed_one_directly() {
    let (skewed, mut c) = (Skewed::new(1), Matrix::<f32>::zeros(2, 2).unwrap());
    let a = skewed.view(Layout::row_major(2, 2));
    assert_fails(Product::new(a, a, &mut c).into_problem(), ErrorKind::InvalidInput, "`unaligned`");
}
