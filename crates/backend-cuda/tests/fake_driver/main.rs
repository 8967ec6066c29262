//! The back end against an imitation of the driver, for what one idle GPU never shows.
#![cfg(target_os = "linux")]

mod copies;
mod node;

use std::fs;
use std::time::Duration;

use crossgemm_api::backend::Backend;
use crossgemm_api::{Device, ErrorKind, Library, Matrix, Precision, Product, Result, f16};
use crossgemm_cuda::Cuda;
use node::{Node, on_node};

const OUT_OF_MEMORY: i64 = 2;
const DEVICE_UNAVAILABLE: i64 = 46;
const INVALID_IMAGE: i64 = 200;
const LAUNCH_OUT_OF_RESOURCES: i64 = 701;
const LAUNCH_FAILED: i64 = 719;

fn gpu() -> Result<Device> {
    Library::built_in::<Cuda>()?.device(0)
}

/// Multiplies host matrices, and says whether C changed. The fake GPU's answer is all zeros.
fn host_product([m, n, k]: [usize; 3]) -> (Result<()>, bool) {
    let (a, b) = (Matrix::<f16>::zeros(m, k).unwrap(), Matrix::<f16>::zeros(k, n).unwrap());
    let mut c = Matrix::from_vec(m, n, vec![7f32; m * n]).unwrap();
    let outcome = gpu().and_then(|gpu| gpu.execute(Product::new(&a, &b, &mut c)));
    let old = c.as_slice().chunks(n).filter(|row| row[0] == 7.0 || row[n - 1] == 7.0).count();
    assert!(outcome.is_err() || old == 0, "part of C was not written");
    (outcome.map(drop), old < m)
}

fn reproducible_host_product() {
    let [a, mut c] = [(); 2].map(|()| Matrix::<f32>::zeros(500, 500).unwrap());
    let product = Product::new(&a, &a, &mut c).precision(Precision::Reproducible);
    gpu().unwrap().execute(product).unwrap();
}

const SMALL: [usize; 3] = [300, 200, 101];
const IN_PANELS: [usize; 3] = [4096, 2560, 64];

#[track_caller]
fn assert_says<T>(outcome: Result<T>, words: &str) {
    let Err(error) = outcome else { panic!("expected an error with `{words}`") };
    assert!(error.to_string().contains(words), "expected `{words}` in: {error}");
}

#[test]
fn each_refusal_leaves_c_untouched_and_the_next_call_possible() {
    on_node(|node| {
        for (function, status) in [
            ("cuDevicePrimaryCtxRetain", DEVICE_UNAVAILABLE),
            ("cuDevicePrimaryCtxRetain", OUT_OF_MEMORY),
            ("cuMemPoolCreate", OUT_OF_MEMORY),
            ("cuStreamCreate", OUT_OF_MEMORY),
            ("cuMemHostAlloc", OUT_OF_MEMORY),
            ("cuMemAllocFromPoolAsync", OUT_OF_MEMORY),
            ("cuMemcpyHtoDAsync_v2", LAUNCH_FAILED),
            ("cuModuleLoadData", OUT_OF_MEMORY),
            ("cuModuleLoadData", INVALID_IMAGE),
            ("cuLaunchKernelEx", LAUNCH_OUT_OF_RESOURCES),
            // A status that this release has never heard of.
            ("cuStreamSynchronize", 12345),
        ] {
            node.refuse(function, status, 0);
            let (outcome, changed) = host_product(SMALL);
            let error = outcome.expect_err(function);
            assert!(error.output_untouched() && !changed, "{function}: {error}");
            assert_eq!(error.kind() == ErrorKind::OutOfMemory, status == OUT_OF_MEMORY, "{error}");
            assert!(error.to_string().contains(&format!("CUDA error {status}")), "{error}");
            node.refuse(function, 0, 0);
        }
        host_product(SMALL).0.unwrap();
        assert_eq!(node.get("free bytes"), node.get("total bytes"));
    });
}

#[test]
fn a_failure_after_the_first_panel_does_not_claim_an_untouched_c() {
    on_node(|node| {
        node.refuse("cuLaunchKernelEx", LAUNCH_FAILED, 1);
        let (outcome, changed) = host_product(IN_PANELS);
        assert!(changed && !outcome.unwrap_err().output_untouched());
    });
}

#[test]
fn a_nearly_full_card_takes_smaller_panels_and_a_full_one_declines() {
    on_node(|node| {
        node.set("free bytes", 4 << 20);
        host_product(IN_PANELS).0.unwrap();
        node.set("free bytes", 64 << 10);
        let error = host_product(IN_PANELS).0.unwrap_err();
        assert!(error.kind() == ErrorKind::OutOfMemory && error.output_untouched(), "{error}");
    });
}

/// A first call, large and small ones, and one with scratch memory of its own.
fn multiply_during_capture(node: &Node, capture: i64) {
    node.set("capture", capture);
    for shape in [SMALL, IN_PANELS, [64, 64, 20_000]] {
        host_product(shape).0.unwrap();
    }
    reproducible_host_product();
    // A failure frees what the call had.
    node.refuse("cuLaunchKernelEx", LAUNCH_FAILED, 0);
    host_product(SMALL).0.unwrap_err();
    assert_eq!(node.get("captures ended"), 0);
}

#[test]
fn a_host_product_leaves_another_threads_capture_alone() {
    on_node(|node| multiply_during_capture(node, 1));
}

#[test]
fn so_it_does_with_a_blocking_stream_and_no_memory_pools() {
    on_node(|node| {
        node.set("pools", 0);
        // So little is kept that blocks are freed too.
        node.set("total bytes", 128 << 20);
        multiply_during_capture(node, 2);
        assert!(node.get("cuMemFree_v2") > 0);
    });
}

#[test]
fn without_memory_pools_a_warm_call_neither_waits_nor_allocates() {
    on_node(|node| {
        node.set("pools", 0);
        node.set("busy", 1);
        let gpu = gpu().unwrap();
        let a = gpu.zeros::<f32>(99, 99).unwrap();
        let mut lanes =
            [(); 2].map(|()| (gpu.stream().unwrap(), gpu.zeros::<f32>(99, 99).unwrap()));
        let mut round = || {
            for (stream, c) in &mut lanes {
                let product = Product::new(&a, &a, c).precision(Precision::Reproducible);
                gpu.execute(product.stream(stream)).unwrap();
            }
            let slow = ["cuCtxSynchronize", "cuStreamSynchronize", "cuEventSynchronize"];
            (slow.map(|name| node.get(name)), node.get("cuMemAlloc_v2"), node.get("cuMemFree_v2"))
        };
        let before = node.get("cuMemAlloc_v2");
        let warm = round();
        assert!(warm.1 >= before + 2, "a stream got a block that the other still uses");
        assert_eq!(round(), warm);
        assert!(node.get("cuStreamWaitEvent") >= 4);
    });
}

#[test]
fn weights_can_be_transposed_as_in_the_first_release() {
    on_node(|_| {
        let gpu = gpu().unwrap();
        let weights = gpu.pack(&Matrix::<f16>::zeros(64, 128).unwrap()).unwrap();
        let (x, mut y) = (gpu.zeros::<f16>(8, 128).unwrap(), gpu.zeros::<f16>(8, 64).unwrap());
        let tied = crossgemm_api::MatRef::from(&weights).t();
        assert_ne!(gpu.execute(Product::new(&x, tied, &mut y)).unwrap().kernel(), "");
    });
}

#[test]
fn the_driver_is_preferred_to_the_toolkits_stub() {
    on_node(|node| {
        node.install_driver("libcuda.so", &["-DSTUB"]);
        host_product(SMALL).0.unwrap();
    });
}

#[test]
fn a_stub_under_the_drivers_name_is_called_one() {
    on_node(|node| {
        node.install_driver("libcuda.so.1", &["-DSTUB"]);
        assert_says(gpu(), "the toolkit's stub");
    });
}

#[test]
fn the_nvrtc_that_knows_the_architecture_is_chosen() {
    on_node(|node| {
        fs::remove_dir_all(node.folder.join("nvrtc")).unwrap();
        node.install_nvrtc("nvrtc", 124);
        let warm = |arch| Cuda::warm(Some(arch), Some(&node.folder.join("out")), &mut |_| {});
        assert_says(warm("sm_120"), "NVRTC 12.4 cannot compile for sm_120");
        node.install_nvrtc("nvrtc/lib64", 130);
        node.set("arch", 100);
        host_product(SMALL).0.unwrap();
        assert_eq!(node.get("loaded release"), 130);
    });
}

/// Stores the kernels that NVRTC `release` makes for `arch`, and leaves the node with no NVRTC.
fn store(node: &Node, release: u32, arch: &str, folder: &str) {
    let _ = fs::remove_dir_all(node.folder.join("nvrtc"));
    // The loader takes a path that it has seen for the same library.
    let place = ["nvrtc", "nvrtc/lib", "nvrtc/lib64"][release as usize % 3];
    node.install_nvrtc(place, release);
    Cuda::warm(Some(arch), Some(&node.folder.join(folder)), &mut |_| {}).unwrap();
    fs::remove_dir_all(node.folder.join("nvrtc")).unwrap();
}

#[test]
fn the_newest_stored_kernel_that_the_driver_loads_is_used() {
    on_node(|node| {
        // One family, so the same kernels.
        for (release, arch) in [(129, "sm_100"), (130, "sm_101"), (128, "sm_103")] {
            store(node, release, arch, "bundle");
        }
        node.set("arch", 100);
        node.set("driver", 12_080);
        host_product(SMALL).0.unwrap();
        assert_eq!(node.get("loaded release"), 129);
    });
}

#[test]
fn a_bundle_that_the_driver_refuses_gives_way_to_a_compilation() {
    on_node(|node| {
        store(node, 130, "sm_90", "bundle");
        node.install_nvrtc("nvrtc", 124);
        node.set("driver", 12_040);
        host_product(SMALL).0.unwrap();
        assert_eq!(node.get("loaded release"), 124);
    });
}

#[test]
fn with_no_compiler_it_gives_way_to_another_device() {
    on_node(|node| {
        store(node, 130, "sm_90", "bundle");
        node.set("driver", 12_040);
        let outcome = host_product(SMALL).0;
        assert!(outcome.as_ref().is_err_and(|error| error.output_untouched()));
        assert_says(outcome.clone(), "CUDA error 200");
        assert_says(outcome, "pip install nvidia-cuda-nvrtc-cu12");
    });
}

#[test]
fn a_new_compiler_replaces_what_an_old_one_cached() {
    on_node(|node| {
        store(node, 124, "sm_90", "cache");
        node.install_nvrtc("nvrtc", 130);
        host_product(SMALL).0.unwrap();
        assert_eq!(node.get("loaded release"), 130);
    });
}

#[test]
fn a_first_call_fits_a_stack_of_64_kib() {
    on_node(|_| {
        let calls = || {
            host_product(SMALL).0.unwrap();
            host_product(IN_PANELS).0.unwrap();
            reproducible_host_product();
            gpu().unwrap().describe().unwrap();
            Cuda::warm(Some("sm_75"), None, &mut |_| {}).unwrap();
        };
        // The rest is for a real driver's frames.
        std::thread::Builder::new().stack_size(40 << 10).spawn(calls).unwrap().join().unwrap();
    });
}

#[test]
fn a_child_forked_at_any_point_of_a_first_call_gets_an_error() {
    on_node(|node| {
        let points =
            ["cuInit", "cuDevicePrimaryCtxRetain", "cuMemcpyHtoDAsync_v2", "cuModuleLoadData"];
        points.iter().for_each(|point| node.set(&format!("stall {point}"), 1));
        let first = std::thread::spawn(|| host_product(IN_PANELS).0);
        for point in points {
            while node.get(point) == 0 {
                std::thread::sleep(Duration::from_millis(1));
            }
            // SAFETY: the child only makes the calls under test, and an alarm ends it if they hang.
            let status = unsafe {
                let (child, mut status) = (libc::fork(), 0);
                if child == 0 {
                    libc::alarm(60);
                    let errors = [host_product(SMALL).0.err(), Cuda::device_count().err()];
                    let named =
                        errors.map(|error| error.is_some_and(|e| e.to_string().contains("fork")));
                    libc::_exit(i32::from(named != [true; 2]));
                }
                libc::waitpid(child, &mut status, 0);
                status
            };
            assert_eq!(status, 0, "forked in {point}");
            node.set(&format!("stall {point}"), 0);
        }
        first.join().unwrap().unwrap();
    });
}

#[test]
fn the_driver_says_which_gpu_owns_an_address() {
    on_node(|node| {
        node.set("pointer's device", 3);
        assert_eq!(crossgemm_cuda::device_of(0x1000).unwrap(), 3);
        assert_says(crossgemm_cuda::device_of(0), "find the GPU that owns");
    });
}

/// A product that is large enough to be planned with clusters, and the cluster of its last launch.
fn cluster_of_a_large_product(node: &Node) -> i64 {
    let gpu = gpu().unwrap();
    // Rows that straddle lines of the cache gain most from sharing their loads.
    let (a, mut c) = (gpu.zeros::<f16>(2000, 1208).unwrap(), gpu.zeros::<f16>(2000, 2000).unwrap());
    gpu.execute(Product::new(&a, a.t(), &mut c)).unwrap();
    node.get("last cluster")
}

#[test]
fn clusters_are_planned_only_where_the_driver_counts_room_for_them() {
    on_node(|node| {
        node.set("cluster SMs", 0);
        assert_eq!(cluster_of_a_large_product(node), 1);
        assert_eq!(node.get("refused clusters"), 0);
    });
}

#[test]
fn a_refused_launch_of_clusters_has_a_second_plan() {
    on_node(|node| {
        assert!(cluster_of_a_large_product(node) > 1);
        node.set("cluster SMs", 0);
        assert_eq!(cluster_of_a_large_product(node), 1);
        assert!(node.get("refused clusters") > 0);
    });
}
