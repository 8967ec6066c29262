//! Where and how the result is written.

use std::fs::Permissions;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::support::{AB, B, Folder, decode, encode, safetensors, succeed};

#[test]
fn a_safetensors_output_holds_one_named_tensor() {
    let folder = Folder::with_operands();
    for suffix in ["", ":c"] {
        folder.ok(&format!("run a.npy b.npy --dtype bf16 -o c.safetensors{suffix}"));
        let bytes = folder.read("c.safetensors");
        let (table, data) = bytes[8..].split_at(bytes[0].into());
        let entry = json!({"dtype": "BF16", "shape": [2, 2], "data_offsets": [0, 8]});
        assert_eq!(serde_json::from_slice::<Value>(table).unwrap(), json!({"c": entry}));
        assert_eq!(decode("<V2", data), AB);
    }
    let mut other = folder.command("run a.npy b.npy -o c.safetensors:other");
    folder.refuses_command(&mut other, &["`c`, which would be lost"]);
    folder.ok("run a.npy b.npy -o d.safetensors:mine");
    assert_eq!(folder.product("d.safetensors:mine a.npy").shape, [2, 3]);
}

#[test]
fn an_input_can_be_replaced_by_the_result() {
    let folder = Folder::with_operands();
    folder.ok("run a.npy b.npy -o a.npy");
    assert_eq!(folder.load("a.npy").values, AB);
    assert_eq!(folder.names(), ["a.npy", "b.npy"]);
}

#[test]
fn links_and_permissions_survive() {
    let folder = Folder::with_operands();
    let mode = |name| folder.path(name).metadata().unwrap().permissions().mode() & 0o777;
    symlink("real.npy", folder.path("out.npy")).unwrap();
    folder.product("a.npy b.npy");
    assert_eq!(mode("real.npy"), mode("a.npy"));
    std::fs::set_permissions(folder.path("real.npy"), Permissions::from_mode(0o640)).unwrap();
    folder.product("b.npy a.npy");
    assert!(folder.path("out.npy").is_symlink());
    assert_eq!((folder.load("real.npy").shape, mode("real.npy")), (vec![3, 3], 0o640));
}

#[test]
fn a_model_is_never_replaced() {
    let folder = Folder::with_operands();
    let tensor = |name| (name, "F32", &[3, 2][..], encode("<f4", &B));
    let (two, one) = (safetensors(&[tensor("w"), tensor("c")], 0), safetensors(&[tensor("w")], 0));
    folder.write("m.safetensors", "");
    symlink("m.safetensors", folder.path("soft.npy")).unwrap();
    std::fs::hard_link(folder.path("m.safetensors"), folder.path("hard.safetensors")).unwrap();
    let (cut, newer) = (&two[..two.len() - 1], safetensors(&[("w", "F3", &[0], vec![])], 0));
    for (model, b) in [
        (&*two, "m.safetensors:w"),
        (&two, "b.npy"),
        (&one, "b.npy"),
        (cut, "b.npy"),
        (&newer, "b.npy"),
    ] {
        folder.write("m.safetensors", model);
        for output in
            ["m.safetensors", "m.safetensors:", "m.safetensors:c", "soft.npy", "hard.safetensors"]
        {
            let mut command = folder.command(&format!("run a.npy {b} -o {output}"));
            folder.refuses_command(&mut command, &["would be lost"]);
            assert_eq!(folder.read("m.safetensors"), model);
        }
    }
    folder.write("m.safetensors", one);
    folder.ok("run a.npy m.safetensors -o m.safetensors");
    assert_eq!(folder.product("m.safetensors:c a.npy").shape, [2, 3]);
}

#[test]
fn a_tensor_may_be_named_like_a_file() {
    let folder = Folder::with_operands();
    std::fs::create_dir(folder.path("d.safetensors:1")).unwrap();
    for output in
        ["x.safetensors:a.npy", "y.safetensors:p/q.safetensors", "d.safetensors:1/c.npy", "1:2.npy"]
    {
        folder.ok(&format!("run a.npy b.npy -o {output}"));
        assert_eq!(folder.product(&format!("{output} a.npy")).shape, [2, 3]);
    }
    let names = "1:2.npy a.npy b.npy d.safetensors:1 out.npy x.safetensors y.safetensors";
    assert_eq!(folder.names().join(" "), names);
}

/// The command without root's powers to give files away and to ignore their modes.
fn unprivileged(folder: &Folder, words: &str) -> Command {
    let mut command = folder.command(words);
    // SAFETY: `prctl` may be called between fork and exec. For other users it fails, harmlessly.
    unsafe {
        command.pre_exec(|| {
            // CAP_CHOWN and CAP_DAC_OVERRIDE.
            let _ = [0 as libc::c_ulong, 1].map(|power| libc::prctl(libc::PR_CAPBSET_DROP, power));
            Ok(())
        })
    };
    command
}

#[test]
fn a_read_only_file_is_refused() {
    let folder = Folder::with_operands();
    folder.write("kept.npy", "kept");
    std::fs::set_permissions(folder.path("kept.npy"), Permissions::from_mode(0o444)).unwrap();
    for words in ["run a.npy b.npy -o kept.npy", "conform --junit kept.npy"] {
        folder.refuses_command(&mut unprivileged(&folder, words), &["Permission denied"]);
        assert_eq!(folder.read("kept.npy"), b"kept");
    }
}

#[test]
fn the_owner_and_the_mode_are_kept() {
    let (folder, words) = (Folder::with_operands(), "run a.npy b.npy -o c.npy");
    let path = folder.path("c.npy");
    let identity = || path.metadata().map(|file| (file.uid(), file.gid(), file.mode())).unwrap();
    for mut command in [folder.command(words), unprivileged(&folder, words)] {
        folder.write("c.npy", [1; 999]);
        // Only root can make another user's file; others test their own.
        let _ = chown(&path, Some(1234), Some(5678));
        std::fs::set_permissions(&path, Permissions::from_mode(0o266)).unwrap();
        let before = identity();
        succeed(&mut command);
        assert_eq!(identity(), before);
        std::fs::set_permissions(&path, Permissions::from_mode(0o644)).unwrap();
        assert_eq!(folder.load("c.npy").values, AB);
    }
}

#[test]
fn no_signal_leaves_a_file() {
    let folder = Folder::new();
    folder.save("tall.npy", "<f4", &[4096, 0], &[]);
    for signal in [libc::SIGKILL, libc::SIGUSR1, libc::SIGTERM] {
        let mut command = folder.command("run tall.npy tall.npy --transpose-b -o out.npy");
        let mut child = command.stdout(Stdio::null()).spawn().unwrap();
        let open = format!("/proc/{}/fd", child.id());
        let is_large =
            |file: std::fs::DirEntry| file.path().metadata().is_ok_and(|it| it.len() > 1 << 20);
        let writes = || std::fs::read_dir(&open).is_ok_and(|files| files.flatten().any(is_large));
        while child.try_wait().unwrap().is_none() {
            if writes() {
                // SAFETY: the process is this test's child, and has not been reaped.
                unsafe { libc::kill(child.id() as i32, signal) };
            }
        }
        assert!(folder.names().iter().all(|name| name.ends_with(".npy")), "{:?}", folder.names());
        let _ = std::fs::remove_file(folder.path("out.npy"));
    }
}

#[test]
fn places_that_cannot_be_written() {
    let folder = Folder::with_operands();
    std::fs::create_dir(folder.path("folder.npy")).unwrap();
    for (output, cause) in [
        ("c.txt", "must end in .npy, .npz or .safetensors"),
        ("c.npy:name", "has no name"),
        ("absent/c.npy", "absent/c.npy cannot be written: there is no folder absent"),
        ("folder.npy", "not a regular file"),
    ] {
        let mut command = folder.command(&format!("run a.npy b.npy -o {output}"));
        folder.refuses_command(&mut command, &[cause]);
    }
}

#[test]
fn limits_of_the_process_give_errors() {
    let folder = Folder::new();
    for (resource, limit, side, cause) in [
        (libc::RLIMIT_FSIZE, 4096, 100, "File too large"),
        (libc::RLIMIT_AS, 1 << 30, 1 << 14, "1.0 GiB is too large for memory"),
    ] {
        folder.save("tall.npy", "<f4", &[side, 0], &[]);
        let mut command = folder.command("run tall.npy tall.npy --transpose-b -o out.npy");
        let limit = libc::rlimit { rlim_cur: limit, rlim_max: limit };
        // SAFETY: `setrlimit` may be called between fork and exec.
        unsafe {
            command.pre_exec(move || match libc::setrlimit(resource, &limit) {
                0 => Ok(()),
                _ => Err(std::io::Error::last_os_error()),
            })
        };
        folder.refuses_command(&mut command, &[cause]);
    }
}
