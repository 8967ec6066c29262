//! `devices`, `plan`, `bench` and `warm`.

use serde_json::json;

use crate::support::{Folder, succeed, text};

#[test]
fn devices_describes_the_cpu_and_the_settings() {
    let folder = Folder::new();
    let output = succeed(folder.command("devices --json").env("CROSSGEMM_THREADS", "1"));
    let found: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    let cpu = found["devices"].as_array().unwrap().iter().find(|it| it["name"] == "cpu:0").unwrap();
    assert_eq!((&cpu["origin"], &cpu["facts"]["threads"]), (&json!("built-in"), &json!(1)));
    assert!(cpu["facts"]["memory_bytes"].as_u64().unwrap() > 1 << 20);
    assert!(cpu["kernels"].as_array().unwrap().contains(&json!("portable")));
    assert_eq!(found["version"], env!("CARGO_PKG_VERSION"));
    assert_eq!(found["settings"]["CROSSGEMM_THREADS"], "1");
    assert!(folder.ok("devices").contains("cpu:0\n  back end"));
}

#[test]
#[cfg(all(feature = "cuda", feature = "ascend"))]
fn plans_need_no_hardware() {
    let folder = Folder::new();
    for (backend, arch) in [("cuda", "sm_90"), ("ascend", "Ascend910B1"), ("cpu", "portable")] {
        // Only one back end knows the architecture, so naming it changes nothing.
        let plans =
            folder.json(&format!("plan 4096 2048 1024 --dtype bf16 --arch {arch}"))["plans"].take();
        let named = format!("plan 4096 2048 1024 --dtype bf16 --arch {arch} --backend {backend}");
        assert_eq!(folder.json(&named)["plans"], plans);
        assert_eq!((&plans[0]["backend"], &plans[0]["dtype"]), (&json!(backend), &json!("bf16")));
        assert!(folder.ok(&named).contains(plans[0]["plan"]["kernel"].as_str().unwrap()));
    }
}

#[test]
fn any_sizes_are_planned_or_refused() {
    let folder = Folder::new();
    for sizes in [
        "0 5 5",
        "5 5 0",
        "16777216 16777216 16777216",
        "1 1 281474976710656",
        "281474976710656 1 1",
    ] {
        let output = succeed(&mut folder.command(&format!("plan {sizes}")));
        assert!(!text(&[output.stdout, output.stderr].concat()).contains("panic"), "{sizes}");
    }
    for (words, cause) in [
        ("plan 9999999999999 9999999999999 1", "too large"),
        ("plan 8 8 8 --arch z80", "z80"),
        ("plan 8 8 8 --dtype i8 --out-dtype f64", "give i32"),
    ] {
        folder.refuses_command(&mut folder.command(words), &[cause]);
    }
}

#[test]
fn bench_reads_shapes_as_a_spreadsheet_saves_them() {
    let folder = Folder::new();
    folder.write(
        "s.csv",
        "\u{feff}K,\"m\",n,b_layout,batch,suite\r\n7, 5,3,nk,2,cpu\r\n\r\n1,1,1,,,gpu\r\n",
    );
    for dtype in ["f16", "bf16", "f32", "f64", "i8"] {
        let words = format!("bench --backend cpu --shapes s.csv --seconds 0 --dtype {dtype}");
        let report = folder.json(&words);
        let [result] = &report["results"].as_array().unwrap()[..] else { panic!("{report}") };
        assert_eq!(["batch", "m", "n", "k"].map(|key| result[key].clone()), [2, 5, 3, 7]);
        let flops = result["gflops"].as_f64().unwrap() * result["seconds"].as_f64().unwrap() * 1e9;
        assert_eq!((flops.round(), &result["b_layout"]), (420., &json!("nk")));
    }
    let all = folder.ok("bench --backend cpu --shapes s.csv --seconds 0 --suite all --transfers");
    assert!(all.contains("2 of 5×3×7 nk") && all.contains("1×1×1 kn"), "{all}");
}

#[test]
fn bench_reads_shapes_with_any_separator_title_or_encoding() {
    let folder = Folder::new();
    let utf16 = "\u{feff}m\tn\tk\tb_layout\r\n5\t3\t7\tnk\r\n".encode_utf16();
    for content in [
        b"sep=;\nM;N;K;B Layout\n5;3;7;NK\n;;;\n".to_vec(),
        b"Gr\xf6\xdfen\r\rm,n,k,b-layout\r# \"old\r#8,8,8,kn\r  \r5.0,3.0,7.0,nk,\r".to_vec(),
        b"m,n,k,layout,suite\n5,3,7,nk,CPU\n1,1,1,kn,GPU\n".to_vec(),
        b"# m,n,k,\"B\nlayout\",class\n5.000e+00,3E0,7,nk,\"two\nlines\"\n".to_vec(),
        b"#,m,n,k,b_layout\n\"#1\",5,3,7,nk\n".to_vec(),
        utf16.flat_map(u16::to_le_bytes).collect(),
    ] {
        folder.write("s.csv", content);
        let report = folder.json("bench --backend cpu --shapes s.csv --seconds 0");
        let [result] = &report["results"].as_array().unwrap()[..] else { panic!("{report}") };
        assert_eq!(["m", "n", "k"].map(|key| result[key].clone()), [5, 3, 7]);
        assert_eq!(result["b_layout"], "nk");
    }
}

#[test]
fn bench_says_what_it_leaves_out_of_a_table() {
    let folder = Folder::new();
    folder.write("s.csv", "class,batch_size,m,n,k,trans_b\n#1,1,8,8,8,T\n# old\nx,2,5,3,7,T\n");
    let output = succeed(&mut folder.command("bench --backend cpu --shapes s.csv --seconds 0"));
    let (results, warnings) = (text(&output.stdout), text(&output.stderr));
    assert!(results.contains("2 of 5×3×7"), "{results}");
    assert!(warnings.contains("`trans_b` is ignored") && warnings.contains("line 2 is a comment"));
    assert_eq!(warnings.lines().count(), 2, "{warnings}");
}

#[test]
fn bench_compares_kernels() {
    let words = "bench --backend cpu --shape 8x8x8 --seconds 0 --kernel portable,absent";
    let results = Folder::new().json(words)["results"].take();
    assert_eq!([0, 1].map(|row| results[row]["status"].clone()), ["timed", "declined"]);
    assert_eq!(results[0]["kernel"], "portable");
}

#[test]
fn bench_refuses_bad_shapes() {
    let folder = Folder::new();
    for (content, cause) in [
        ("8,8,8\n", "no line names the columns m, n, k"),
        ("m,n,k\n", "no shapes"),
        ("m,n,k\n1,1,1\n8,x,8\n", "line 3: `x`"),
        ("m,n,k,class\n\n1,1,1,\"a\n2,2,2,b\n", "line 3 opens a quote"),
        ("m,n,k,class\n1,1,1,\"a\n2,2,2,\"b\n", "line 2 opens a quote"),
        ("m,n,k,class\n1,1,1,\"a", "line 2 opens a quote"),
        ("m,n,k,batch,Batch size\n1,1,1,2,3\n", "two columns give `batch`"),
        ("m,n,k\n8,8\n", "2 fields"),
        ("m,n,k\n1,024,8,8\n", "4 fields"),
        ("m;n;k\n1.000;8;8\n", "line 2: `1.000`"),
        ("m,n,k\n#REF!,8,8\n", "line 2: `#REF!`"),
        ("m,n,k\n99999999999,99999999999,1\n", "1 of the measurements failed"),
    ] {
        folder.write("s.csv", content);
        folder.refuses_command(&mut folder.command("bench --backend cpu --shapes s.csv"), &[cause]);
    }
}

#[test]
#[cfg(feature = "cuda")]
fn warm_says_what_it_could_not_compile() {
    let folder = Folder::new();
    assert_eq!(folder.ok("warm --backend cpu"), "cpu: nothing to compile\n");
    for words in ["warm --backend cuda --arch sm_75", "warm --arch sm_75"] {
        let mut command = folder.command(words);
        folder.refuses_command(command.env("CROSSGEMM_NVRTC", "absent.so"), &["NVRTC"]);
    }
    folder.refuses_command(&mut folder.command("warm --backend cuda --arch z80"), &["z80"]);
}
