//! The shape rules of `numpy.matmul`, from strided arrays down to batched products.
//!
//! This crate only does arithmetic on shapes and strides. It touches no elements, and allocates
//! nothing for arrays of up to four axes.
//!
//! ```
//! use crossgemm_broadcast::{Matmul, Strided, output_shape};
//!
//! let (a, b) = (Strided::row_major(&[5, 1, 2, 3]), Strided::row_major(&[7, 3, 4]));
//! let shape = output_shape(a.shape(), b.shape())?;
//! assert_eq!(*shape, [5, 7, 2, 4]);
//!
//! // One call, on five batches of seven.
//! let matmul = Matmul::new(&a, &b, &Strided::row_major(&shape))?;
//! let [.., c] = matmul.layouts();
//! assert_eq!((matmul.offsets().len(), c.outer_batch(), c.batch()), (1, 5, 7));
//! # Ok::<(), crossgemm_api::Error>(())
//! ```

mod matmul;
mod strided;

pub use matmul::{Matmul, output_shape};
pub use strided::{Shape, Strided, Tuple};
