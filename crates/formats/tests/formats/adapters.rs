//! Companion tensors and configurations that are missing, ill-shaped or of another variant.

use crossgemm_api::{Matrix, Result};
use crossgemm_formats::{Checkpoint, Tensor};
use crossgemm_tensor_files::stored_bytes;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use serde_json::{Value, json};

use crate::{assert_refused, seeded};

/// The tensors and configuration of an 8×64 weight.
#[derive(Clone, Debug)]
struct Layer {
    tensors: Vec<(&'static str, &'static str, Vec<usize>, Vec<u8>)>,
    config: Value,
}

impl Layer {
    fn new(tensors: &[(&'static str, &'static str, &[usize])], config: Value) -> Self {
        let layer = Self { tensors: Vec::new(), config };
        tensors.iter().fold(layer, |layer, &(name, dtype, shape)| layer.with(name, dtype, shape))
    }

    fn without(mut self, name: &str) -> Self {
        self.tensors.retain(|tensor| tensor.0 != name);
        self
    }

    fn with(self, name: &'static str, dtype: &'static str, shape: &[usize]) -> Self {
        self.holding(name, dtype, shape, vec![0x33; stored_bytes(dtype, shape).unwrap()])
    }

    fn holding(
        self,
        name: &'static str,
        dtype: &'static str,
        shape: &[usize],
        bytes: Vec<u8>,
    ) -> Self {
        let mut layer = self.without(name);
        layer.tensors.push((name, dtype, shape.to_vec(), bytes));
        layer
    }

    fn set(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.config[key] = value.into();
        self
    }

    fn decode(&self) -> Result<Matrix<f32>> {
        let tensors = self.tensors.iter().map(|it| Tensor::new(it.0, it.1, &it.2, &it.3).unwrap());
        let checkpoint = Checkpoint::from_tensors(tensors, Some(&self.config.to_string()))?;
        checkpoint.list()?;
        checkpoint.weight("weight")?.decode()
    }
}

fn gptq() -> Layer {
    Layer::new(
        &[("qweight", "I32", &[8, 8]), ("qzeros", "I32", &[2, 1]), ("scales", "F16", &[2, 8])],
        json!({"quant_method": "gptq", "bits": 4, "group_size": 32}),
    )
}

fn awq() -> Layer {
    gptq().with("qweight", "I32", &[64, 1]).set("quant_method", "awq")
}

fn compressed() -> Layer {
    let weights = json!({"num_bits": 4, "group_size": 32, "symmetric": false});
    let tensors: [(_, _, &[_]); 3] = [
        ("weight_packed", "I32", &[8, 8]),
        ("weight_scale", "BF16", &[8, 2]),
        ("weight_zero_point", "I32", &[1, 2]),
    ];
    let shape = [8i64, 64].map(i64::to_le_bytes).concat();
    Layer::new(&tensors, json!({"config_groups": {"0": {"weights": weights}}})).holding(
        "weight_shape",
        "I64",
        &[2],
        shape,
    )
}

fn nvfp4() -> Layer {
    Layer::new(
        &[("weight_packed", "U8", &[8, 32]), ("weight_scale", "F8_E4M3", &[8, 4])],
        json!({}),
    )
    .with("weight_global_scale", "F32", &[1])
}

fn fp8() -> Layer {
    Layer::new(&[("weight", "F8_E4M3", &[8, 64]), ("weight_scale", "F32", &[8, 1])], json!({}))
}

fn gpt_oss() -> Layer {
    Layer::new(&[("weight_blocks", "U8", &[8, 2, 16]), ("weight_scales", "U8", &[8, 2])], json!({}))
}

fn nf4(state: Value) -> Layer {
    let state = state.to_string().into_bytes();
    Layer::new(&[("weight", "U8", &[256, 1]), ("weight.absmax", "F32", &[8])], json!({}))
        .with("weight.quant_map", "F32", &[16])
        .holding("weight.quant_state.bitsandbytes__nf4", "U8", &[state.len()], state)
}

fn every_layer() -> Vec<Layer> {
    let nf4 = nf4(json!({"shape": [8, 64], "blocksize": 64}));
    vec![gptq(), awq(), compressed(), nvfp4(), fp8(), gpt_oss(), nf4]
}

#[test]
fn every_tensor_is_needed_and_its_shape_is_checked() {
    for layer in every_layer() {
        assert_eq!(layer.decode().unwrap().as_slice().len(), 8 * 64);
        for (name, dtype, ..) in &layer.tensors {
            assert!(layer.clone().without(name).decode().is_err(), "without {name}");
            assert!(layer.clone().with(name, dtype, &[3, 500]).decode().is_err(), "{name}");
        }
    }
}

#[test]
fn the_error_names_the_cause() {
    let g_idx = |group: i32| gptq().holding("g_idx", "I32", &[64], group.to_le_bytes().repeat(64));
    for (layer, cause) in [
        (gptq().without("qzeros"), "`qzeros` is missing"),
        (gptq().with("scales", "F16", &[8, 2]), "must have the shape (2, 8)"),
        (gptq().with("scales", "I32", &[2, 8]), "floating-point scales"),
        (Layer { config: Value::Null, ..gptq() }, "config.json"),
        (gptq().set("bits", 3), "3 bits"),
        (gptq().set("bits", "four"), "does not fit"),
        (gptq().set("group_size", 0), "group_size is 0"),
        (gptq().set("quant_method", "exl2"), "exl2"),
        (gptq().set("checkpoint_format", "marlin"), "marlin"),
        (gptq().set("desc_act", true), "`g_idx` is missing"),
        (g_idx(2), "g_idx"),
        (g_idx(-2), "g_idx"),
        (gptq().holding("qzeros", "I32", &[2, 1], vec![0xff; 8]), "gptq_v2"),
        (awq().set("version", "gemv"), "gemv"),
        (compressed().set("config_groups", json!({})), "none of the config_groups"),
        (compressed().with("weight_shape", "I64", &[2]), "weight_shape"),
        (nvfp4().without("weight_global_scale"), "weight_global_scale"),
        (fp8().without("weight_scale"), "F8_E4M3"),
        (fp8().set("quant_method", "quark"), "quark"),
        (gpt_oss().with("weight_blocks", "U8", &[8, 4, 8]), "last axis of 16"),
        (nf4(json!({"shape": [8, 65], "blocksize": 64})), "[8, 65]"),
        (nf4(json!({"shape": [8, 64], "blocksize": 0})), "blocks of 0"),
        (nf4(json!([])), "damaged"),
    ] {
        assert_refused(layer.decode(), cause);
    }
}

fn side() -> impl Strategy<Value = usize> {
    select(&[0, 1, 2, 3, 4, 7, 8, 16, 32, 64][..])
}

fn setting() -> impl Strategy<Value = Value> {
    let number = || select(&[-1, 0, 1, 2, 4, 8, 31, 32, 64, 1 << 32, i64::MAX][..]);
    prop_oneof![
        number().prop_map(Value::from),
        [number(), number()].prop_map(Value::from),
        any::<bool>().prop_map(Value::from),
    ]
}

const TYPES: &[&str] = &["I32", "I64", "U8", "I8", "F16", "F32", "F8_E4M3", "F8_E5M2", "F8_E8M0"];
const EXTRAS: &[&str] = &["g_idx", "weight_g_idx", "weight_zero_point", "weight_scale_2"];
const KEYS: &[&str] =
    &["bits", "num_bits", "group_size", "block_structure", "weight_block_size", "symmetric"];

proptest! {
    #![proptest_config(seeded(5000))]

    #[test]
    fn changed_tensors_and_settings_are_refused_or_read_within_their_bytes(
        mut layer in select(every_layer()),
        tensors in prop::collection::vec(
            (any::<Index>(), prop::option::of(select(TYPES)), prop::collection::vec(side(), 0..4), any::<u8>()),
            0..3,
        ),
        settings in prop::collection::vec((select(KEYS), setting()), 0..3),
    ) {
        for (index, dtype, shape, byte) in tensors {
            let own = layer.tensors.iter().map(|it| (it.0, it.1));
            let all = Vec::from_iter(own.chain(EXTRAS.iter().map(|&name| (name, "I32"))));
            let (name, dtype) = (index.get(&all).0, dtype.unwrap_or(index.get(&all).1));
            layer = layer.holding(name, dtype, &shape, vec![byte; stored_bytes(dtype, &shape).unwrap()]);
        }
        for (key, value) in settings {
            if let Some(weights) = layer.config.pointer_mut("/config_groups/0/weights") {
                weights[key] = value.clone();
            }
            layer = layer.set(key, value);
        }
        if let Ok(values) = layer.decode() {
            let bytes: usize = layer.tensors.iter().map(|tensor| tensor.3.len()).sum();
            prop_assert!(values.as_slice().len() <= 4 * bytes);
        }
    }
}
