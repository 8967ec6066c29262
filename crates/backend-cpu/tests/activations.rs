//! The fused activations against libm, on every kernel.

use crossgemm_api::Activation::{Gelu, GeluTanh, Relu, Silu, SwigluOai};
use crossgemm_api::{Activation, Element, Library, Matrix, Product};
use crossgemm_cpu::Cpu;

fn reference(activation: Activation, x: f64) -> f64 {
    match activation {
        _ if x == f64::NEG_INFINITY => 0.0,
        Activation::Gelu => x * (libm::erfc(-x / std::f64::consts::SQRT_2) / 2.0),
        Activation::GeluTanh => {
            let u = (2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3));
            x * ((1.0 + u.tanh()) / 2.0)
        }
        Activation::Silu => x / (1.0 + (-x).exp()),
        Activation::SwigluOai if x > 7.0 => reference(activation, 7.0),
        Activation::SwigluOai => x / (1.0 + (-1.702 * x).exp()),
        _ if x < 0.0 => 0.0,
        _ => x,
    }
}

/// Each result is within `4 * epsilon * |x|` of the true one, and infinities and NaN come through.
fn check<T: Element + Into<f64>>(round: fn(f64) -> T, epsilon: f64, largest: f64) {
    let device = Library::built_in::<Cpu>().unwrap().device(0).unwrap();
    let dense = (-20_000..20_000).map(|i| f64::from(i) / 997.0);
    let wide = (-400..400).flat_map(|i| [1.0, -1.0].map(|sign| sign * 1.1f64.powi(i)));
    let special = [0.0, largest, -largest, f64::INFINITY, f64::NEG_INFINITY, f64::NAN];
    let inputs: Vec<T> = dense.chain(wide).chain(special).map(round).collect();
    let one = Matrix::from_vec(1, 1, vec![round(1.0)]).unwrap();
    let x = Matrix::from_vec(1, inputs.len(), inputs).unwrap();
    for kernel in device.kernels().unwrap().iter().filter(|name| !name.contains('-')) {
        for activation in [Relu, Gelu, Silu, GeluTanh, SwigluOai] {
            let mut y = x.clone();
            device
                .execute(Product::new(&one, &x, &mut y).activation(activation).kernel(kernel))
                .unwrap();
            for (&x, &y) in x.as_slice().iter().zip(y.as_slice()) {
                let (x, got): (f64, f64) = (x.into(), y.into());
                let wanted = reference(activation, x);
                // Far into the negative side, the result must vanish however large x is.
                let bound = 4.0 * epsilon * if x < -40.0 { 1.0 } else { x.abs() };
                let same = got == wanted || (got.is_nan() && wanted.is_nan());
                let close = wanted.is_finite() && (got - wanted).abs() <= bound;
                assert!(same || close, "{kernel}: {activation}({x}) is {got}, not {wanted}");
            }
        }
    }
}

#[test]
fn f32_activations_are_accurate() {
    check(|x| x as f32, f32::EPSILON.into(), f32::MAX.into());
}

#[test]
fn f64_activations_are_accurate() {
    check(|x| x, f64::EPSILON, f64::MAX);
}
