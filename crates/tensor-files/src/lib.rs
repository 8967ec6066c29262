//! Reading and writing `.npy`, `.npz` and safetensors files, whole or in parts, and reading GGUF.
//!
//! A [`Model`] lists named tensors. A [`Tensor`] is an array in a file, which can be mapped, or read in blocks with a change of
//! type. A [`Draft`] is an output that gets its name only when it is complete; other processes add
//! their parts to it through a [`Writer`]. Offsets and strides count elements.
//!
//! ```
//! use crossgemm_api::{DType, Layout};
//! use crossgemm_tensor_files::{Draft, Tensor};
//!
//! let folder = tempfile::tempdir()?;
//! let draft = Draft::create(folder.path().join("x.npy"), DType::I8, &[2, 3], &[])?;
//! draft.writer().write_at(0, &[1, 2, 3, 4, 5, 6])?;
//! draft.commit()?;
//!
//! // The last column, as f32.
//! let tensor = Tensor::open(folder.path().join("x.npy"))?;
//! let (column, _) = tensor.read(2, Layout::strided(2, 1, 3, 1), DType::F32)?;
//! assert_eq!(bytemuck::cast_slice::<u8, f32>(&column), [3., 6.]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod buffer;
mod convert;
mod destination;
mod draft;
mod gather;
mod gguf;
mod header;
mod model;
mod npy;
mod npz;
mod pipe;
mod quantised;
mod safetensors;
mod spool;
mod stored;
mod table;
mod tensor;
mod unfinished;

pub use buffer::{Buffer, Bytes, available_memory};
pub use convert::round_into;
pub use draft::{Address, Draft, Writer};
pub use model::{Model, read_json};
pub use npz::Array;
pub use quantised::refuse as refuse_codes;
pub use stored::Stored;
pub use table::{Entry, listing, stored_bytes};
pub use tensor::{Tensor, arrays};
pub use unfinished::remove_partial;

const _: () = assert!(cfg!(target_endian = "little"), "elements are mapped as little-endian");
