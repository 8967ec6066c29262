//! bf16 keeps subnormal inputs, products and sums, which its dot-product instructions would flush.

use crossgemm_api::{MatRef, Matrix, Product, bf16};

use crate::DEVICES;

/// Every sum is exact: it has two terms, or is made of small integers.
#[test]
fn large_bf16_products_keep_subnormal_numbers() {
    let (m, n, k) = (100, 70, 131);
    let power = |exponent: i32| 2f64.powi(exponent);
    let odd = 1.0 + power(-7);
    // Two terms of A, and two of B.
    let cases = [
        ([power(-130), 0.0], [power(100), 0.0]),
        ([0.0, power(100)], [0.0, -power(-133)]),
        ([power(-70), 0.0], [power(-70), 0.0]),
        // Normal products that cancel to 2⁻¹²⁷.
        ([odd * power(-56), -(1.0 + power(-6)) * power(-56)], [odd * power(-57), power(-57)]),
        ([f64::INFINITY, 0.0], [power(-130), 0.0]),
    ];
    let places = [(0, 0, 0), (m - 1, n - 1, k - 2), (50, 64, 77)];
    for ((of_a, of_b), (row, column, term)) in
        cases.into_iter().flat_map(|case| places.map(|it| (case, it)))
    {
        let mut a = Vec::from_iter((0..m * k).map(|it| (it % 5) as f64 - 2.0));
        let mut b = Vec::from_iter((0..k * n).map(|it| (it % 7) as f64 - 3.0));
        a[row * k..][..k].fill(0.0);
        (0..k).for_each(|p| b[p * n + column] = 0.0);
        for i in 0..2 {
            (a[row * k + term + i], b[(term + i) * n + column]) = (of_a[i], of_b[i]);
        }
        let exact =
            |i: usize, j: usize| (0..k).map(|p| a[i * k + p] * b[p * n + j]).sum::<f64>() as f32;
        let narrow = |values: &[f64]| values.iter().map(|&it| bf16::from_f64(it)).collect();
        let (a, b) = (
            Matrix::from_vec(m, k, narrow(&a)).unwrap(),
            Matrix::from_vec(k, n, narrow(&b)).unwrap(),
        );
        assert_ne!(exact(row, column), 0.0);
        for device in *DEVICES {
            let packed = device.pack(&b).unwrap();
            for b in [MatRef::from(&b), MatRef::from(&packed)] {
                let mut c = Matrix::<f32>::zeros(m, n).unwrap();
                device.execute(Product::new(&a, b, &mut c)).unwrap();
                // Its neighbours share its tile.
                for (i, j) in [(row, column), (row ^ 1, column ^ 1)] {
                    assert_eq!(
                        c.as_slice()[i * n + j],
                        exact(i, j),
                        "{of_a:?}·{of_b:?} at {i}, {j}"
                    );
                }
            }
        }
    }
}
