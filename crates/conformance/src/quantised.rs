//! The golden weights of `golden/quantised.py`, and their rows repeated to any n.
//!
//! The file has the metadata `format` = `1`. Every other entry is a weight's label and the JSON of its
//! configuration. Its tensors are stored as bytes, under `<label> <name> <type> <sides, with x>`. Those
//! of the weight `w.weight` are as a checkpoint has them, and `checksums` has one for each row.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use crossgemm_api::Result;
use crossgemm_api::quant::{Reader, Rows, Scheme, Source};
use crossgemm_formats::{Checkpoint, Tensor};
use safetensors::SafeTensors;

const FILE: &[u8] = include_bytes!("../golden/quantised.safetensors");

pub(crate) static GOLDEN: LazyLock<Vec<Golden>> = LazyLock::new(|| {
    let (_, header) = SafeTensors::read_metadata(FILE).expect("the golden file is valid");
    let mut entries = BTreeMap::from_iter(header.metadata().clone().unwrap_or_default());
    assert_eq!(entries.remove("format").as_deref(), Some("1"));
    let file = SafeTensors::deserialize(FILE).expect("the golden file is valid");
    let read = |(label, config): (String, String)| {
        Golden::read(&file, &label, &config).unwrap_or_else(|error| panic!("{label}: {error}"))
    };
    entries.into_iter().map(read).collect()
});

pub(crate) struct Golden {
    pub label: String,
    pub n: usize,
    pub k: usize,
    /// The values of its rows, which have the checksums.
    pub values: Vec<f32>,
    pub column_order: Option<Vec<u32>>,
    scheme: Scheme,
    codes: Vec<u8>,
    numbers: [Vec<f32>; 4],
}

fn checksum(row: &[f32]) -> u32 {
    let bits = row.iter().map(|value| (value + 0.0).to_bits());
    let terms =
        bits.zip((1..).step_by(2)).map(|(bits, factor)| (bits ^ bits >> 16).wrapping_mul(factor));
    terms.fold(0, u32::wrapping_add)
}

impl Golden {
    pub fn named(label: &str) -> &'static Self {
        GOLDEN.iter().find(|golden| golden.label == label).expect("there is such a golden weight")
    }

    fn read(file: &SafeTensors<'static>, label: &str, config: &str) -> Result<Self> {
        let parts = Vec::from_iter(file.iter().filter_map(|(key, tensor)| {
            let [own, name, dtype, sides] = Vec::from_iter(key.split(' '))[..] else { return None };
            let shape = Vec::from_iter(sides.split('x').filter_map(|side| side.parse().ok()));
            (own == label).then_some((name, dtype, shape, tensor.data()))
        }));
        let tensors =
            parts.iter().map(|(name, dtype, shape, bytes)| Tensor::new(name, dtype, shape, bytes));
        let checkpoint =
            Checkpoint::from_tensors(tensors.collect::<Result<Vec<_>>>()?, Some(config))?;
        let weight = checkpoint.weight("w.weight")?;
        let mut reader = Reader::new(weight.source().expect("it is quantised"))?;
        let ([n, k], scheme, values) =
            (reader.shape(), reader.scheme(), weight.decode()?.into_vec());

        let sums = Vec::from_iter(values.chunks(k).flat_map(|row| checksum(row).to_le_bytes()));
        let are_golden = parts.iter().any(|part| (part.0, part.3) == ("checksums", &sums));
        assert!(are_golden, "{label} is read as other values than its golden ones");
        let (label, column_order) = (label.to_owned(), reader.column_order().map(Vec::from));
        let Rows { codes, numbers, .. } = reader.read(0, n)?;
        Ok(Self {
            label,
            n,
            k,
            values,
            column_order,
            scheme,
            codes: codes.to_vec(),
            numbers: numbers.map(|it| it.to_vec()),
        })
    }

    /// Which of its rows stands at `row` of a taller weight. No tile's size is a period of this.
    pub fn row_at(&self, row: usize) -> usize {
        (row + row / 37) % self.n
    }
}

/// A golden weight as so many matrices, of so many rows each.
pub(crate) struct Repeated {
    golden: &'static Golden,
    shape: [usize; 2],
    column_order: Option<Vec<u32>>,
}

impl Repeated {
    pub fn new(golden: &'static Golden, shape: [usize; 2]) -> Self {
        Self {
            golden,
            shape,
            column_order: golden.column_order.as_ref().map(|it| it.repeat(shape[0])),
        }
    }
}

impl Source for Repeated {
    fn shape(&self) -> [usize; 2] {
        [self.shape[0] * self.shape[1], self.golden.k]
    }

    fn matrices(&self) -> usize {
        self.shape[0]
    }

    fn scheme(&self) -> Scheme {
        self.golden.scheme
    }

    fn column_order(&self) -> Option<&[u32]> {
        self.column_order.as_deref()
    }

    fn read(&self, first: usize, rows: Rows) -> Result<()> {
        fn fill<T: Copy>(golden: &Golden, first: usize, from: &[T], to: &mut [T]) {
            let each = from.len() / golden.n;
            for (row, to) in (first..).zip(to.chunks_mut(each.max(1))) {
                to.copy_from_slice(&from[golden.row_at(row) * each..][..each]);
            }
        }
        fill(self.golden, first, &self.golden.codes, rows.codes);
        self.golden
            .numbers
            .iter()
            .zip(rows.numbers)
            .for_each(|(from, to)| fill(self.golden, first, from, to));
        Ok(())
    }
}
