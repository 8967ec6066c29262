//! Copying a strided block out of a file, without mapping it.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use crossgemm_api::strided::Strides;
use crossgemm_api::{DType, Result};

use crate::convert::{convert, keep_bits};
use crate::header::{Header, unreadable};

/// Elements in one read: few enough to stay in the cache until they are converted.
const WINDOW: usize = 32 << 10;

/// Reading through a gap of this many elements is cheaper than another system call.
const GAP: usize = 1 << 10;

/// The block is not empty, and lies within the array and the target.
pub(crate) fn copy(
    file: &File,
    header: &Header,
    offset: usize,
    strides: Strides<4>,
    dtype: DType,
    target: &mut [u8],
) -> Result<()> {
    let strides = strides.in_source_order().merged();
    let Strides { shape, from, to } = strides;
    let end =
        offset + 1 + (0..4).map(|axis| (shape[axis] - 1) * from[axis] as usize).sum::<usize>();
    // A run is adjacent in the file.
    let (run, next) = if from[3] == 1 { (shape[3], from[2]) } else { (1, from[3]) };
    let read_ahead = next as usize <= run + GAP;
    let mut window = Window { file, header, held: 0..0, bytes: Vec::new() };
    for (source, place, len) in strides.lines(strides.all()) {
        for done in (0..len).step_by(run.min(WINDOW)) {
            let first = offset + source as usize + done * from[3] as usize;
            let wanted = first..first + run.min(WINDOW).min(len - done);
            let limit = if read_ahead { end.min(first + WINDOW) } else { wanted.end };
            let target = &mut target[(place as usize + done * to[3] as usize) * dtype.size()..];
            convert(
                window.get(wanted, limit)?,
                header.stored,
                target,
                dtype,
                to[3].max(1) as usize,
            )?;
        }
    }
    Ok(())
}

/// The elements that were read last, in the machine's byte order.
struct Window<'a> {
    file: &'a File,
    header: &'a Header,
    held: Range<usize>,
    bytes: Vec<u8>,
}

impl Window<'_> {
    /// The elements `wanted`. If they have to be read, so are those after them up to `limit`.
    fn get(&mut self, wanted: Range<usize>, limit: usize) -> Result<&[u8]> {
        let size = self.header.stored.size();
        if wanted.start < self.held.start || wanted.end > self.held.end {
            self.held = wanted.start..limit;
            self.bytes.resize(self.held.len() * size, 0);
            let position = self.header.start + (wanted.start * size) as u64;
            self.file.read_exact_at(&mut self.bytes, position).map_err(unreadable)?;
            match self.header.stored.real().size() {
                _ if !self.header.big_endian => {}
                2 => self.bytes.as_chunks_mut::<2>().0.iter_mut().for_each(|x| x.reverse()),
                4 => self.bytes.as_chunks_mut::<4>().0.iter_mut().for_each(|x| x.reverse()),
                _ => self.bytes.as_chunks_mut::<8>().0.iter_mut().for_each(|x| x.reverse()),
            }
            if let Some(bits) = &self.header.bits {
                keep_bits(&mut self.bytes, self.header.stored, bits);
            }
        }
        Ok(&self.bytes[(wanted.start - self.held.start) * size..][..wanted.len() * size])
    }
}
