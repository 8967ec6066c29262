//! Every way in which an ordinary input may be saved.

use crate::support::{A, AB, B, Folder, array, dict, encode, npy_header, safetensors};

#[test]
fn npy_of_any_version_order_and_byte_order() {
    let folder = Folder::with_operands();
    for version in 1..=3 {
        for descr in ["<f2", ">f2", "<f4", ">f4", ">f8", ">i2"] {
            for (order, values) in [("False", A), ("True", [1., 4., 2., 5., 3., 6.])] {
                let header = npy_header(version, &dict(descr, &[2, 3]).replace("False", order));
                folder.write("a.npy", [header, encode(descr, &values)].concat());
                assert_eq!(folder.product("a.npy b.npy").values, AB, "{version} {descr} {order}");
            }
        }
    }
}

#[test]
fn npy_from_python_2_and_from_other_writers() {
    let folder = Folder::with_operands();
    for text in [
        "{'descr': '<f4', 'fortran_order': False, 'shape': (2L, 3L), }  \n",
        "{\"shape\":(2,3),\"fortran_order\":False,\"descr\":\"<f4\"}\n",
    ] {
        let start = [b"\x93NUMPY\x01\0", &[text.len() as u8, 0][..], text.as_bytes()].concat();
        folder.write("no-extension", [start, encode("<f4", &A), b"more".into()].concat());
        assert_eq!(folder.product("no-extension b.npy").values, AB, "{text}");
    }
}

#[test]
fn safetensors_at_any_offset() {
    let folder = Folder::new();
    let tensors = [
        ("scale", "F8_E8M0", &[2][..], vec![0; 2]),
        ("dense/kernel:0", "BF16", &[2, 3], encode("<V2", &A)),
        ("b", "F32", &[3, 2], encode("<f4", &B)),
    ];
    for skew in 0..4 {
        folder.write("m:1.safetensors", safetensors(&tensors, skew));
        let product = folder.product("m:1.safetensors:dense/kernel:0 m:1.safetensors:b");
        assert_eq!(product, array("<f4", &[2, 2], &AB));
    }
    folder.refuses("m:1.safetensors:scale m:1.safetensors:b", &["`scale` as F8_E8M0"]);
}

#[test]
fn the_only_tensor_needs_no_name() {
    let folder = Folder::with_operands();
    folder.write("a.safetensors", safetensors(&[("w", "F32", &[2, 3], encode("<f4", &A))], 0));
    assert_eq!(folder.product("a.safetensors b.npy").values, AB);
}

#[test]
fn npy_types_as_numpy_spells_them() {
    let folder = Folder::with_operands();
    for (stored, spellings) in [
        ("<f4", "f4 =f4 |f4 float32 single f <f"),
        (">f8", ">d"),
        ("<f8", "f8 float double"),
        ("<f2", "e half float16"),
        ("<V2", "bfloat16"),
        ("|i1", "i1 b int8 <i1 >i1"),
        ("<i8", "int64 q =i8"),
        ("<u2", "H uint16"),
    ] {
        for descr in spellings.split(' ') {
            let header = npy_header(1, &dict(descr, &[2, 3]));
            folder.write("a.npy", [header, encode(stored, &A)].concat());
            assert_eq!(folder.product("a.npy b.npy").values, AB, "{descr}");
        }
    }
}
