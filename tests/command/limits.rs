//! Headers up to their stated limits are read, and those beyond are refused in little memory.

use std::fs::File;
use std::io::{BufWriter, Write};

use crate::support::{Folder, dict, encode, measure, npy_header, safetensors};

#[track_caller]
fn refuses(folder: &Folder, limit: &str) {
    let (status, errors, peak) = measure(&mut folder.command("run x x -o out.npy"));
    assert!(status != 0 && errors.contains(&format!("beyond the limit of {limit}")), "{errors}");
    assert!(peak < 200 << 20, "{limit}: {peak} bytes");
}

#[test]
fn safetensors_headers_beyond_a_limit() {
    let folder = Folder::new();
    for (head, item, count, limit) in [
        (r#"{"w":{"dtype":"I8","shape":["#, "1,".repeat(1000), 10_000, "64 axes"),
        (r#"{"w\"":"#, "[".repeat(1000), 1000, "8 levels of nesting"),
        ("{", r#""w":{},"#.repeat(1000), 501, "500000 tensors"),
        ("{\"", "w".repeat(1000), 5, "4096 bytes in a name"),
        ("{", " ".repeat(1000), 100_000, "100000000 bytes"),
    ] {
        let mut file = BufWriter::new(File::create(folder.path("x")).unwrap());
        file.write_all(&(head.len() + item.len() * count).to_le_bytes()).unwrap();
        file.write_all(head.as_bytes()).unwrap();
        (0..count).for_each(|_| file.write_all(item.as_bytes()).unwrap());
        drop(file);
        refuses(&folder, limit);
    }
}

#[test]
fn npy_headers_beyond_a_limit() {
    let folder = Folder::new();
    for (text, limit) in [
        (dict("<f4", &[1; 65]), "64 axes"),
        (dict("<f4", &[1; 100_000]), "64 axes"),
        ("{".repeat(400_000), "4 nested brackets"),
        (format!("{{{{{{{{'{}", "x".repeat(400_000)), "1024 characters"),
        (" ".repeat(1 << 20), "1048576 bytes"),
    ] {
        folder.write("x", npy_header(2, &text));
        refuses(&folder, limit);
    }
}

#[test]
fn headers_at_the_limits_are_read() {
    let (folder, three) = (Folder::new(), encode("<f4", &[3.]));
    let padded = dict("<f4", &[1; 64]).replace(')', &format!("{})", " ".repeat(9000)));
    folder.write("x.npy", [npy_header(1, &padded), three.clone()].concat());
    let name = format!("\\\"{}", "[,".repeat(99));
    folder.write("x.safetensors", safetensors(&[(&name, "F32", &[1; 64], three)], 0));
    let product = folder.product("x.npy x.safetensors");
    assert_eq!((product.shape, product.values), (vec![1; 64], vec![9.]));
}
