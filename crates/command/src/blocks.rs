//! Blocks of the output, and of what is added to them.

use crossgemm_broadcast::Strided;
use crossgemm_tensor_files::{Buffer, Tensor, round_into};

use crate::job::Job;
use crossgemm_api::{Activation, DType, Error, Layout};

/// Matrices in a file: the offset of the first element, and their layout.
pub type Block = (usize, Layout);

/// Reads the elements of `tensor`, broadcast to the output as `axes`, that lie over its block `c`.
pub fn read_addend(
    tensor: &Tensor,
    axes: &Strided,
    (offset, c): Block,
    dtype: DType,
    target: &mut [u8],
) -> Result<(), Error> {
    // From an offset in the output, which is dense and in C order, to the one in the tensor.
    let locate = |offset: isize| {
        let digit = |(sum, rest): (isize, isize), (len, stride): (usize, isize)| {
            (sum + rest % len as isize * stride, rest / len as isize)
        };
        axes.axes().rev().fold((0, offset), digit).0
    };
    let from =
        Strided::new([(c.rows(), locate(c.row_stride())), (c.cols(), locate(c.col_stride()))]);
    let to = Strided::row_major(from.shape());
    target.chunks_mut(c.rows() * c.cols() * dtype.size()).zip(0..).try_for_each(|(matrix, item)| {
        let first = locate(offset as isize + item * c.batch_stride());
        tensor.read_into(first as usize, &from, dtype, matrix, &to)
    })
}

/// Hands `put` the dense `elements` of a block, in the longest runs that are adjacent in the output.
pub fn write(
    (offset, c): Block,
    elements: &[u8],
    dtype: DType,
    mut put: impl FnMut(usize, &[u8]) -> Result<(), Error>,
) -> Result<(), Error> {
    let (rows, cols) = (c.rows(), c.cols());
    let run = if rows > 1 && c.row_stride() != cols as isize {
        1
    } else if c.batch_stride() != (rows * cols) as isize {
        rows
    } else {
        rows * c.batch()
    };
    elements.chunks(run * cols * dtype.size()).zip((0..).step_by(run)).try_for_each(
        |(bytes, row)| {
            let within =
                row / rows * c.batch_stride() as usize + row % rows * c.row_stride() as usize;
            put(offset + within, bytes)
        },
    )
}

/// The epilogue on the host: from the dense alpha·A·B of the block `c` to its dense elements, in
/// f64 and with one rounding.
pub fn finish(
    job: &Job,
    activation: Activation,
    c: Block,
    first_col: usize,
    products: &[u8],
) -> Result<Buffer, Error> {
    let activate: fn(f64) -> f64 = match activation {
        Activation::None => |x| x,
        Activation::Relu => |x| if x < 0.0 { 0.0 } else { x },
        Activation::Gelu => |x| 0.5 * x * libm::erfc(-x * std::f64::consts::FRAC_1_SQRT_2),
        Activation::Silu => |x| x / (1.0 + (-x).exp()),
        other => return Err(Error::unsupported(format!("the host's epilogue lacks {other}"))),
    };
    // Every value fits f64, so a product that comes here was summed in f32.
    let products: &[f32] = bytemuck::cast_slice(products);
    let mut sums = Buffer::zeroed(products.len() * size_of::<f64>())?;
    if let Some((tensor, axes)) = &job.c {
        read_addend(tensor, axes, c, DType::F64, &mut sums)?;
    }
    let row = Layout::row_major(1, c.1.cols());
    let bias = job.bias.as_ref().map(|bias| bias.read(first_col, row, DType::F64)).transpose()?;
    let bias = bias.as_ref().map_or(&[0.0][..], |(bias, _)| bytemuck::cast_slice(bias));
    let sums: &mut [f64] = bytemuck::cast_slice_mut(&mut sums);
    for ((sum, &product), bias) in sums.iter_mut().zip(products).zip(bias.iter().cycle()) {
        *sum = activate(f64::from(product) + job.beta * *sum + bias);
    }
    let mut result = Buffer::zeroed(sums.len() * job.out_dtype.size())?;
    round_into(sums, &mut result, job.out_dtype)?;
    Ok(result)
}
