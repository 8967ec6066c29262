//! Blocks of the inputs.

use std::ops::Deref;

use crossgemm::{DType, Error, Layout};
use crossgemm_command::blocks::Block;
use crossgemm_tensor_files::Tensor;

pub type Elements = Box<dyn Deref<Target = [u8]>>;

/// A block as `dtype`, with its layout in memory. One without gaps is mapped where it can be, which
/// saves a copy and lets the ranks of a node share B's pages.
pub fn read(
    tensor: &Tensor,
    (offset, layout): Block,
    dtype: DType,
) -> Result<(Elements, Layout), Error> {
    let count = layout.batch() * layout.rows() * layout.cols();
    if layout.span() == Some(0..count as isize)
        // SAFETY: nobody may write an input while the command runs, as the manual says. If somebody
        // does, numbers change; no index or length is read from the mapping.
        && let Some(mapped) = unsafe { tensor.map(offset..offset + count, dtype) }
    {
        // One large read instead of a fault for every few pages. Older kernels decline.
        #[cfg(target_os = "linux")]
        let _ = mapped.advise(memmap2::Advice::PopulateRead);
        return Ok((Box::new(mapped), layout));
    }
    let (elements, dense) = tensor.read(offset, layout, dtype)?;
    Ok((Box::new(elements), dense))
}
