//! Schemes and sources on their way through the C table.

use std::ffi::c_void;
use std::slice;

use super::{Codebook, Reader, Rows, ScaleType, Scheme, Shift, Source};
use crate::abi::{self, Message, Status};
use crate::backend::guarded;
use crate::front::call;
use crate::{Error, Result};

impl From<Scheme> for abi::Scheme {
    fn from(scheme: Scheme) -> Self {
        let (codebook, table) = match scheme.codebook {
            Codebook::Unsigned => (abi::CODEBOOK_UNSIGNED, [0.0; 16]),
            Codebook::Signed => (abi::CODEBOOK_SIGNED, [0.0; 16]),
            Codebook::Table(table) => (abi::CODEBOOK_TABLE, table),
            Codebook::E4M3 => (abi::CODEBOOK_E4M3, [0.0; 16]),
            Codebook::E5M2 => (abi::CODEBOOK_E5M2, [0.0; 16]),
        };
        let level = scheme.super_groups;
        Self {
            size: size_of::<Self>() as u64,
            bits: scheme.bits,
            codebook,
            table,
            group: scheme.group as u64,
            scale_type: scheme.scale_type as u32,
            shift: scheme.shift as u32,
            super_group: level.map_or(0, |it| it.length as u64),
            super_scale_type: level.map_or(0, |it| it.scale_type as u32),
            super_divides: level.is_some_and(|it| it.divides).into(),
        }
    }
}

impl abi::Scheme {
    /// `None` if it has a code that this release does not know.
    pub(crate) fn known(&self) -> Option<Scheme> {
        let codebook = match self.codebook {
            abi::CODEBOOK_UNSIGNED => Codebook::Unsigned,
            abi::CODEBOOK_SIGNED => Codebook::Signed,
            abi::CODEBOOK_TABLE => Codebook::Table(self.table),
            abi::CODEBOOK_E4M3 => Codebook::E4M3,
            abi::CODEBOOK_E5M2 => Codebook::E5M2,
            _ => return None,
        };
        let [scale_type, super_type] =
            [self.scale_type, self.super_scale_type].map(ScaleType::from_code);
        let scheme = Scheme::new(self.bits, codebook, self.group as usize, scale_type?)
            .with_shift(Shift::from_code(self.shift)?);
        Some(match self.super_group as usize {
            0 => scheme,
            length => scheme.with_super_groups(length, super_type?, self.super_divides != 0),
        })
    }
}

/// Lends `body` the C form of a source. What a back end reads through it has been checked.
pub(crate) fn lend<T>(reader: &Reader, body: impl FnOnce(&abi::Source) -> T) -> T {
    unsafe extern "C" fn read(
        context: *mut c_void,
        first: u64,
        rows: *const abi::Rows,
        message: Message,
    ) -> Status {
        // SAFETY: the context is the reader below, and the back end's arrays and message have the
        // room that the header asks for.
        unsafe {
            let (reader, rows) = (&*context.cast::<Reader>(), &*rows);
            let ([_, k], count) = (reader.shape(), rows.count as usize);
            let places = [rows.scales, rows.shifts, rows.super_scales, rows.super_offsets];
            let numbers = std::array::from_fn(|index| match reader.scheme().numbers(k)[index].1 {
                0 => &mut [][..],
                each => slice::from_raw_parts_mut(places[index], count * each),
            });
            let codes = slice::from_raw_parts_mut(rows.codes, count * k);
            guarded(message, || {
                reader.read_into(first as usize, &mut Rows { count, codes, numbers })
            })
        }
    }

    let ([n, k], scheme) = (reader.shape().map(|side| side as u64), reader.scheme().into());
    body(&abi::Source {
        size: size_of::<abi::Source>() as u64,
        n,
        k,
        scheme: &scheme,
        column_order: reader.column_order().map_or(std::ptr::null(), <[u32]>::as_ptr),
        context: std::ptr::from_ref(reader).cast_mut().cast(),
        read,
        matrices: reader.matrices() as u64,
    })
}

/// A source that came through the C table.
pub(crate) struct Borrowed<'a> {
    raw: &'a abi::Source,
    scheme: Scheme,
}

// SAFETY: the header lets any thread read a source, and several at once.
unsafe impl Send for Borrowed<'_> {}
// SAFETY: as above.
unsafe impl Sync for Borrowed<'_> {}

impl<'a> Borrowed<'a> {
    /// # Safety
    ///
    /// `raw` is as the header describes it.
    pub unsafe fn new(raw: &'a abi::Source) -> Result<Self> {
        // SAFETY: the caller's promise.
        let scheme = unsafe { &*raw.scheme }.known();
        let newer = || Error::unsupported("the format is newer than this back end");
        Ok(Self { raw, scheme: scheme.ok_or_else(newer)? })
    }
}

impl Source for Borrowed<'_> {
    fn shape(&self) -> [usize; 2] {
        [self.raw.n, self.raw.k].map(|side| side as usize)
    }

    fn matrices(&self) -> usize {
        self.raw.matrices as usize
    }

    fn scheme(&self) -> Scheme {
        self.scheme
    }

    fn column_order(&self) -> Option<&[u32]> {
        let abi::Source { column_order, k, matrices, .. } = *self.raw;
        // SAFETY: an order has k entries for each matrix, which last as long as the source.
        (!column_order.is_null())
            .then(|| unsafe { slice::from_raw_parts(column_order, (matrices * k) as usize) })
    }

    fn read(&self, first: usize, Rows { count, codes, numbers }: Rows) -> Result<()> {
        // Safe code can pass on rows that were made for another source.
        let ([_, k], lengths) = (self.shape(), numbers.each_ref().map(|it| it.len()));
        let wanted = self.scheme.numbers(k).map(|(_, each)| count.saturating_mul(each));
        if codes.len() != count.saturating_mul(k) || lengths != wanted {
            return Err(Error::invalid("the rows are not of this source's size"));
        }
        let [scales, shifts, super_scales, super_offsets] = numbers.map(<[f32]>::as_mut_ptr);
        let (count, codes) = (count as u64, codes.as_mut_ptr());
        let rows = abi::Rows { count, codes, scales, shifts, super_scales, super_offsets };
        // SAFETY: the arrays have the room that the header asks for.
        call("the weights", |text| unsafe {
            (self.raw.read)(self.raw.context, first as u64, &rows, text)
        })
    }
}
