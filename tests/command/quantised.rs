//! A quantised weight's codes are not multiplied as if they were its values.

use crate::support::{Folder, encode, safetensors};

/// A file of 1×1 tensors that hold 2, each given as `name=TYPE`.
fn save(folder: &Folder, file: &str, tensors: &str) {
    let tensors = tensors.split(' ').map(|tensor| {
        let (name, dtype) = tensor.split_once('=').unwrap();
        let descr = match dtype {
            "F16" => "<f2",
            "BF16" => "<V2",
            "F32" => "<f4",
            "I32" => "<i4",
            _ => "|i1",
        };
        (name, dtype, &[1, 1][..], encode(descr, &[2.]))
    });
    folder.write(file, safetensors(&Vec::from_iter(tensors), 0));
    folder.save("x.npy", "<f4", &[1, 1], &[3.]);
}

#[test]
fn each_format_is_refused_with_the_reason() {
    let folder = Folder::new();
    for (tensors, cause) in [
        ("up.qweight=I32 up.qzeros=I32 up.scales=F16 up.g_idx=I32", "GPTQ or AWQ"),
        ("up.qweight=I32", "several to a word"),
        ("up.weight_packed=I32 up.weight_scale=F16", "compressed-tensors"),
        ("up.weight_packed=U8 up.weight_scale=F8_E4M3", "compressed-tensors"),
        ("up.weight=I8 up.weight_scale=F32", "`up.weight_scale`"),
        ("up.weight=F8_E4M3 up.weight_scale_inv=F32", "`up.weight_scale_inv`"),
        ("up.weight=U8 up.weight_scale=F8_E4M3 up.weight_scale_2=F32", "`up.weight_scale`"),
        ("down_proj_blocks=U8 down_proj_scales=U8", "MXFP4"),
        ("mlp1_weight.blocks=U8 mlp1_weight.scales=U8", "MXFP4"),
        ("up.weight=U8 up.weight.absmax=F32", "bitsandbytes"),
        ("up.weight=BF16 up.weight.quant_state.bitsandbytes__nf4=U8", "bitsandbytes"),
        ("up.weight=I8 up.SCB=F32", "bitsandbytes"),
        ("weight=I8 scale=F32", "`scale`"),
        ("w=I8 w_scale=F32", "`w_scale`"),
    ] {
        save(&folder, "m", tensors);
        let weight = format!("m:{}", tensors.split('=').next().unwrap());
        folder.refuses(&format!("x.npy {weight}"), &["quantised", cause]);
        folder.refuses(&format!("{weight} x.npy --dtype f32"), &["quantised", cause]);
        folder.refuses(&format!("x.npy x.npy --bias {weight}"), &["quantised", cause]);
    }
}

#[test]
fn the_scales_may_be_in_another_shard() {
    let folder = Folder::new();
    save(&folder, "model-00001-of-00002.safetensors", "up.weight=I8");
    let index = r#"{"metadata": {}, "weight_map": {"up.weight": "1", "up.weight_scale": "2"}}"#;
    folder.write("model.safetensors.index.json", index);
    folder.refuses("x.npy model-00001-of-00002.safetensors", &["`up.weight_scale`"]);
}

#[test]
fn ordinary_tensors_beside_them_multiply() {
    let folder = Folder::new();
    for tensors in [
        "head.weight=F16 up.qweight=I32 up.scales=F16",
        "up.scales=F16 up.qweight=I32",
        "up.weight=I8 down.weight=I8 down.weight_scale=F32 up.bias=F32",
        "norm.weight=F32 norm.scale=F32",
        "up.weight=BF16 up.weight_scale=F32",
        "a=I8 scale=F32",
        "blocks=I32",
    ] {
        save(&folder, "m", tensors);
        let name = tensors.split('=').next().unwrap();
        assert_eq!(folder.product(&format!("x.npy m:{name}")).values, [6.], "{tensors}");
    }
}
