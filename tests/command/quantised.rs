//! Quantised weights. Their codes are never multiplied as if they were their values.

use serde_json::json;

use crate::support::{Folder, array, encode, safetensors};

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

/// A folder `model` in two shards. `up.weight` is [[1, 2, 3], [−2, 0, 8]], as int8 with a scale a row.
fn with_model() -> Folder {
    let folder = Folder::new();
    std::fs::create_dir(folder.path("model")).unwrap();
    let codes = ("up.weight", "I8", &[2, 3][..], encode("|i1", &[2., 4., 6., -1., 0., 4.]));
    let scales = ("up.weight_scale", "F32", &[2, 1][..], encode("<f4", &[0.5, 2.]));
    let bias = ("up.bias", "F32", &[2][..], encode("<f4", &[100., 200.]));
    folder.write("model/1.safetensors", safetensors(&[codes], 0));
    folder.write("model/2.safetensors", safetensors(&[scales, bias], 1));
    let shards = json!({
        "up.weight": "1.safetensors", "up.weight_scale": "2.safetensors", "up.bias": "2.safetensors"
    });
    folder.write("model/model.safetensors.index.json", json!({"weight_map": shards}).to_string());
    folder.save("x.npy", "<f4", &[1, 3], &[1., 10., 2.]);
    folder
}

#[test]
fn a_weight_is_read_from_a_folder_an_index_or_one_shard() {
    let folder = with_model();
    for path in ["model", "model/model.safetensors.index.json", "model/1.safetensors"] {
        let product = folder.product(&format!("x.npy {path}:up.weight --transpose-b"));
        assert_eq!(product, array("<f4", &[1, 2], &[27., 14.]), "{path}");
    }
    for flags in ["", "--dtype bf16 --out-dtype f32", "--precision reproducible"] {
        let words = format!("x.npy model:up.weight --transpose-b --bias model:up.bias {flags}");
        assert_eq!(folder.product(&words).values, [127., 214.], "{flags}");
    }
}

#[test]
fn numbered_shards_need_no_index() {
    let folder = with_model();
    for number in [1, 2] {
        let bytes = folder.read(&format!("model/{number}.safetensors"));
        folder.write(&format!("m-0000{number}-of-00002.safetensors"), bytes);
    }
    let product = folder.product("x.npy m-00001-of-00002.safetensors:up.weight --transpose-b");
    assert_eq!(product.values, [27., 14.]);
}

#[test]
fn a_weight_is_only_a_transposed_b() {
    let folder = with_model();
    folder.refuses("x.npy model:up.weight", &["--transpose-b"]);
    folder.refuses("model:up.weight x.npy --transpose-b", &["quantised"]);
    folder.refuses("x.npy model:up.weight --transpose-b --dtype f64", &["f16, bf16 or f32"]);
    folder.refuses("x.npy model:down.weight --transpose-b", &["down.weight", "up.weight"]);
    std::fs::remove_file(folder.path("model/2.safetensors")).unwrap();
    folder.refuses("x.npy model:up.weight --transpose-b", &["2.safetensors"]);
}

#[test]
fn no_part_of_a_model_is_replaced_by_the_product() {
    let folder = with_model();
    for part in ["model/1.safetensors", "model/2.safetensors"] {
        let before = folder.read(part);
        let words = format!("run x.npy model:up.weight --transpose-b -o {part}");
        folder.refuses_command(&mut folder.command(&words), &[part]);
        assert_eq!(folder.read(part), before);
    }
}

#[test]
fn inspect_lists_weights_and_other_tensors() {
    let folder = with_model();
    let listed = json!([
        {"name": "up.bias", "shape": [2], "format": "F32", "bytes": 8, "problem": null},
        {"name": "up.weight", "shape": [2, 3], "format": "int8", "bytes": 14, "problem": null},
    ]);
    assert_eq!(folder.json("inspect model")["tensors"], listed);
    assert!(folder.ok("inspect model").contains("int8"));
    assert_eq!(folder.json("inspect x.npy")["tensors"][0]["shape"], json!([1, 3]));
    folder.refuses_command(&mut folder.command("inspect out.npy"), &["out.npy"]);
}

#[test]
fn plan_and_bench_take_a_format() {
    let folder = Folder::new();
    let plan = folder.ok("plan 4 4096 4096 --backend cuda --arch sm_90 --dtype bf16 --format Q4_K");
    assert!(plan.contains("linear-skinny"), "{plan}");
    let bench = folder.ok("bench --shape 2x64x256 --seconds 0 --backend cpu --format mxfp4");
    assert!(bench.contains("mxfp4"), "{bench}");
    folder.refuses_command(&mut folder.command("plan 1 1 1 --format int3"), &["int3", "Q4_K"]);
}

#[test]
fn the_codes_of_each_format_are_refused_with_the_reason() {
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
        folder.refuses(&format!("x.npy {weight}"), &[]);
        folder.refuses(&format!("{weight} x.npy --dtype f32"), &["quantised", cause]);
        folder.refuses(&format!("x.npy x.npy --bias {weight}"), &["quantised", cause]);
    }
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
