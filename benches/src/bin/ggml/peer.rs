//! ggml's `mul_mat` on its CPU back end, through its C interface.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::Path;
use std::ptr::null_mut;

use anyhow::{Context, Result, ensure};
use libloading::Library;

type Handle = *mut c_void;

const F32: c_int = 0;

#[repr(C)]
struct InitParams {
    mem_size: usize,
    mem_buffer: Handle,
    no_alloc: bool,
}

/// Declares the functions that are used, as `ggml.h`, `ggml-backend.h` and `ggml-cpu.h` have them.
macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)+) => {
        pub struct Ggml {
            $($name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)+
        }

        impl Ggml {
            /// Loads the libraries in `folder`, for the life of the process.
            pub fn load(folder: &Path) -> Result<Self> {
                let path = folder.join("libggml-cpu.so");
                // SAFETY: the user names a build of ggml, whose functions have these types.
                unsafe {
                    let library = Library::new(&path).with_context(|| format!("cannot load {}", path.display()))?;
                    let library = Box::leak(Box::new(library));
                    Ok(Self { $($name: *library.get(concat!("ggml_", stringify!($name)))?,)+ })
                }
            }
        }
    };
}

functions! {
    version() -> *const c_char;
    type_name(c_int) -> *const c_char;
    row_size(c_int, i64) -> usize;
    quantize_chunk(c_int, *const f32, *mut u8, i64, i64, i64, *const f32) -> usize;
    init(InitParams) -> Handle;
    free(Handle);
    new_tensor_2d(Handle, c_int, i64, i64) -> Handle;
    mul_mat(Handle, Handle, Handle) -> Handle;
    new_graph_custom(Handle, usize, bool) -> Handle;
    build_forward_expand(Handle, Handle);
    backend_cpu_init() -> Handle;
    backend_cpu_set_n_threads(Handle, c_int);
    backend_cpu_buffer_type() -> Handle;
    backend_cpu_reg() -> Handle;
    backend_reg_get_proc_address(Handle, *const c_char) -> Option<unsafe extern "C" fn(Handle) -> *const Handle>;
    backend_get_device(Handle) -> Handle;
    backend_supports_op(Handle, Handle) -> bool;
    backend_alloc_ctx_tensors_from_buft(Handle, Handle) -> Handle;
    backend_buft_name(Handle) -> *const c_char;
    backend_tensor_set(Handle, *const c_void, usize, usize);
    backend_tensor_get(Handle, *mut c_void, usize, usize);
    backend_graph_compute(Handle, Handle) -> c_int;
    backend_buffer_free(Handle);
    backend_free(Handle);
}

/// One product with each of several copies of a weight, as one graph.
pub struct Graph<'a> {
    ggml: &'a Ggml,
    /// The kind of buffer that holds the weights.
    pub name: String,
    backend: Handle,
    contexts: [Handle; 2],
    buffers: [Handle; 2],
    graph: Handle,
    output: Handle,
}

/// # Safety
///
/// `text` is a static string of ggml's.
unsafe fn text(text: *const c_char) -> String {
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}

impl Ggml {
    pub fn release(&self) -> String {
        // SAFETY: it returns a static string.
        format!("ggml {}", unsafe { text((self.version)()) })
    }

    /// The number of the type with this name.
    pub fn type_number(&self, name: &str) -> Result<c_int> {
        // SAFETY: every release that has MXFP4 has these numbers, each with a static name.
        let is_named =
            |&number: &c_int| unsafe { text((self.type_name)(number)) }.eq_ignore_ascii_case(name);
        (0..24)
            .filter(|number| !(4..6).contains(number))
            .chain([39])
            .find(is_named)
            .context("ggml has no such type")
    }

    /// Rows of `k` values, in the blocks of a type.
    pub fn quantise(&self, number: c_int, values: &[f32], k: usize) -> Vec<u8> {
        let (rows, k) = ((values.len() / k) as i64, k as i64);
        // SAFETY: the output has the size that ggml asks for.
        unsafe {
            let mut bytes = vec![0; rows as usize * (self.row_size)(number, k)];
            (self.quantize_chunk)(
                number,
                values.as_ptr(),
                bytes.as_mut_ptr(),
                0,
                rows,
                k,
                std::ptr::null(),
            );
            bytes
        }
    }

    /// A graph for each kind of buffer that takes the weights: the plain one, and those that repack.
    pub fn graphs(
        &self,
        number: c_int,
        weights: &[u8],
        x: &[f32],
        [m, n, k]: [usize; 3],
        copies: usize,
        threads: usize,
    ) -> Result<Vec<Graph<'_>>> {
        ensure!(x.len() == m * k);
        // SAFETY: each handle is used as ggml's headers say, and each copy has its tensor's size.
        unsafe {
            ensure!(weights.len() == n * (self.row_size)(number, k as i64));
            let plain = (self.backend_cpu_buffer_type)();
            let extra = (self.backend_reg_get_proc_address)(
                (self.backend_cpu_reg)(),
                c"ggml_backend_dev_get_extra_bufts".as_ptr(),
            );
            let (mut kinds, mut graphs) = (vec![plain], Vec::new());
            while let Some(&kind) = kinds.get(graphs.len()) {
                let backend = (self.backend_cpu_init)();
                if let Some(extra) = extra.filter(|_| kind == plain) {
                    let list = extra((self.backend_get_device)(backend));
                    kinds
                        .extend((0..).map(|index| *list.add(index)).take_while(|it| !it.is_null()));
                }
                (self.backend_cpu_set_n_threads)(backend, threads as c_int);
                let contexts = [(); 2].map(|()| {
                    (self.init)(InitParams {
                        mem_size: 4 << 20,
                        mem_buffer: null_mut(),
                        no_alloc: true,
                    })
                });
                let input = (self.new_tensor_2d)(contexts[1], F32, k as i64, m as i64);
                let tensors = Vec::from_iter(
                    (0..copies)
                        .map(|_| (self.new_tensor_2d)(contexts[0], number, k as i64, n as i64)),
                );
                let (graph, mut output) =
                    ((self.new_graph_custom)(contexts[1], 2 * copies + 2, false), null_mut());
                for &tensor in &tensors {
                    output = (self.mul_mat)(contexts[1], tensor, input);
                    (self.build_forward_expand)(graph, output);
                }
                let buffers = [(contexts[0], kind), (contexts[1], plain)].map(|(context, kind)| {
                    (self.backend_alloc_ctx_tensors_from_buft)(context, kind)
                });
                let name = format!("ggml {}", text((self.backend_buft_name)(kind)));
                let graph = Graph { ggml: self, name, backend, contexts, buffers, graph, output };
                ensure!(!buffers.contains(&null_mut()), "ggml has no memory");
                graphs.push((self.backend_supports_op)(backend, output).then(|| {
                    tensors.iter().for_each(|&it| {
                        (self.backend_tensor_set)(it, weights.as_ptr().cast(), 0, weights.len())
                    });
                    (self.backend_tensor_set)(input, x.as_ptr().cast(), 0, size_of_val(x));
                    graph
                }));
            }
            Ok(graphs.into_iter().flatten().collect())
        }
    }
}

impl Graph<'_> {
    pub fn run(&self) -> Result<()> {
        // SAFETY: the graph and all its tensors are alive.
        let status = unsafe { (self.ggml.backend_graph_compute)(self.backend, self.graph) };
        ensure!(status == 0, "ggml failed with status {status}");
        Ok(())
    }

    /// Fills `values` from the start of the last product. ggml aborts if that is too short.
    pub fn read(&self, values: &mut [f32]) {
        // SAFETY: the tensor is alive, and `values` has the bytes that are asked for.
        unsafe {
            (self.ggml.backend_tensor_get)(
                self.output,
                values.as_mut_ptr().cast(),
                0,
                size_of_val(values),
            )
        }
    }
}

impl Drop for Graph<'_> {
    fn drop(&mut self) {
        // SAFETY: this is the last use of each handle.
        unsafe {
            self.buffers.into_iter().for_each(|buffer| (self.ggml.backend_buffer_free)(buffer));
            self.contexts.into_iter().for_each(|context| (self.ggml.free)(context));
            (self.ggml.backend_free)(self.backend);
        }
    }
}
