//! Stacks whose experts are stored as tensors of their own.

use crossgemm_formats::{Checkpoint, Tensor};

use crate::assert_refused;

#[test]
fn an_index_picks_one_expert_of_a_stack_of_many_tensors() {
    let parts = ["0.gate_proj", "0.up_proj", "1.gate_proj", "1.up_proj"];
    let names =
        parts.map(|part| ["weight", "weight_scale"].map(|it| format!("experts.{part}.{it}")));
    let (codes, floats) =
        ([[1u8, 2], [3, 4], [5, 6], [7, 8]], [[1f32, 2.], [3., 4.], [5., 6.], [7., 8.]]);
    let one = 1f32.to_le_bytes();
    for is_quantised in [false, true] {
        let tensors =
            names.iter().enumerate().flat_map(|(part, [name, scale])| match is_quantised {
                true => vec![
                    Tensor::new(name, "I8", &[1, 2], &codes[part]),
                    Tensor::new(scale, "F32", &[1, 1], &one),
                ],
                false => {
                    vec![Tensor::new(name, "F32", &[1, 2], bytemuck::cast_slice(&floats[part]))]
                }
            });
        let checkpoint = Checkpoint::from_tensors(tensors.map(Result::unwrap), None).unwrap();
        let values = |name| checkpoint.weight(name)?.decode().map(|it| (it.rows(), it.into_vec()));
        assert_eq!(values("experts.gate_up_proj[1]").unwrap(), (2, vec![5., 6., 7., 8.]));
        assert_eq!(values("experts.*.up_proj.weight[0]").unwrap(), (1, vec![3., 4.]));
        assert_refused(values("experts.gate_up_proj[2]"), "no expert 2");
        let quantised = checkpoint.quantised("experts.gate_up_proj[1]").unwrap();
        assert_eq!(quantised.map(|it| it.shape().to_vec()), is_quantised.then(|| vec![2, 2]));
    }
}
