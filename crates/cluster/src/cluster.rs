//! Products of data that is already sharded.

use std::fmt;
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use crossgemm::quant::Source;
use crossgemm::{Device, Element, Error, Gemm, MatRef, Matrix, Precision, Product, Registry};
use crossgemm::{Report, Result, Weights};
use mpi::traits::Communicator;

use crate::group::Group;
use crate::placement::{DeviceRequest, Place};
use crate::{sample, shares, transfer};

/// The options of a [`Cluster`]. They may differ from rank to rank, except for the precision.
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    backend: String,
    precision: Precision,
    threads: usize,
    registry: Option<&'static Registry>,
}

impl Builder {
    /// Chooses the back end, such as `cuda`, or one device, such as `cuda:1`. A list such as
    /// `cuda,cuda,cpu` has an entry for each rank of a node, and repeats. The default, `auto`, is
    /// the node's fastest back end.
    pub fn backend(self, backend: impl Into<String>) -> Self {
        Self { backend: backend.into(), ..self }
    }

    /// Sets the precision of calls that do not name one. With [`Precision::Reproducible`], the
    /// result's bits depend neither on the devices nor on the shares.
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// Sets this rank's host threads. By default, ranks that may run on the same cores divide them.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads, ..self }
    }

    /// Takes the back ends from `registry` instead of [`Registry::global`].
    pub fn registry(self, registry: &'static Registry) -> Self {
        Self { registry: Some(registry), ..self }
    }

    /// Checks that the ranks of `communicator` run the same version, and gives each a device: those
    /// of a node that want the same back end take its devices in turn. Every rank must call this.
    pub fn join(self, communicator: &impl Communicator) -> Result<Cluster> {
        let group = Group::join(communicator)?;
        group.require_same(&[("the precision", &self.precision)])?;
        let registry = self.registry.unwrap_or_else(Registry::global);
        let request = DeviceRequest::new(registry, &self.backend, group.location().local_rank);
        let place = Place::settle(&group, request);
        let device = group.agree(place.device)?;
        let threads = if self.threads > 0 { self.threads } else { place.threads };
        let gemm = Gemm::from(device).precision(self.precision).threads(threads);
        Ok(Cluster { group, device, gemm })
    }
}

/// One rank's part in a cluster. Its messages stay apart from the program's own.
///
/// Every rank must call the methods that return a [`Result`], in the same order. Each succeeds on
/// all ranks, or fails on all with one error that names the first rank to blame. The cluster can
/// still be used after that.
pub struct Cluster {
    group: Group,
    device: Device,
    gemm: Gemm,
}

impl Cluster {
    /// The default options.
    pub fn builder() -> Builder {
        Builder { backend: "auto".into(), precision: Precision::Native, threads: 0, registry: None }
    }

    /// [`Builder::join`] with the default options.
    pub fn join(communicator: &impl Communicator) -> Result<Self> {
        Self::builder().join(communicator)
    }

    /// This rank's number.
    pub fn rank(&self) -> usize {
        self.group.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.group.size()
    }

    /// This rank's device, where its shards can stay resident too.
    pub fn device(&self) -> Device {
        self.device
    }

    /// Puts a B that every rank has on its device, for any number of products. The ranks must agree
    /// on its shape and type.
    pub fn keep<'a, T: 'a>(&self, b: impl Into<MatRef<'a, T>>) -> Result<Weights<T>> {
        let b = b.into();
        self.group.require_same(&[("B", &format!("{} {}", b.layout(), b.dtype()))])?;
        self.group.agree(self.device.pack(b))
    }

    /// Like [`Cluster::keep`], for quantised n×k weights, which stay quantised on the devices. The
    /// ranks must agree on their shape, their scheme, and their first and last rows.
    pub fn keep_quantised<T>(&self, weights: &dyn Source) -> Result<Weights<T>> {
        let (hash, [n, k]) = (self.group.agree(sample::hash_quantised(weights))?, weights.shape());
        let form = format!("{n}×{k} in {} matrices of {:?}", weights.matrices(), weights.scheme());
        self.group.require_same(&[("B", &form), ("the contents of B", &hash)])?;
        self.group.agree(self.device.pack_quantised(weights))
    }

    /// Like [`Cluster::keep`], for a B that only the rank `root` has. The others pass `None`.
    pub fn broadcast<T: Element>(&self, root: usize, b: Option<&Matrix<T>>) -> Result<Weights<T>> {
        let (b, [batch, rows, cols]) = self.at_root(root, b)?;
        let batch = if b.is_some() { 0 } else { batch };
        let mut copy = self.group.agree(Matrix::batch_zeros(batch, rows, cols))?;
        let world = &self.group.world;
        match b {
            Some(b) => transfer::broadcast_from(world, cast_slice(b.as_slice())),
            None => transfer::broadcast(world, root, cast_slice_mut(copy.as_mut_slice())),
        }
        self.keep(b.unwrap_or(&copy))
    }

    /// Divides `total` rows, or items of a batch, among the ranks by how fast each multiplies by
    /// `b`. The result has a range for each rank. Measuring takes a few tenths of a second.
    pub fn shares<T: Element>(&self, b: &Weights<T>, total: usize) -> Result<Vec<Range<usize>>> {
        self.group.require_same(&[("the number to share", &total)])?;
        let rate = self.group.agree(shares::measure(&self.gemm, b.into(), total))?;
        // In sixteenths, so that a rank that needs seconds for a row is still told apart.
        Ok(shares::divide(total, &self.group.exchange(&((rate * 16.0) as u64))))
    }

    /// This rank's shard of A times B, as a new host matrix. A shard may be empty.
    pub fn run<'a, T: Element>(
        &self,
        a: impl Into<MatRef<'a, T>>,
        b: impl Into<MatRef<'a, T>>,
    ) -> Result<Matrix<T::Output>> {
        self.group.agree(self.gemm.run(a, b))
    }

    /// Runs the general call on this rank's shard, and waits for it.
    pub fn execute(&self, product: Product) -> Result<Report> {
        let finish = |report| self.device.synchronize().map(|()| report);
        self.group.agree(self.gemm.execute(product).and_then(finish))
    }

    /// Sends each rank the `rows` that it asks for of a matrix that only `root` has.
    ///
    /// This usually takes longer than multiplying them on `root` would.
    pub fn scatter<T: Element>(
        &self,
        root: usize,
        a: Option<&Matrix<T>>,
        rows: Range<usize>,
    ) -> Result<Matrix<T>> {
        let (a, [batch, height, cols]) = self.at_root(root, a)?;
        require_one(batch)?;
        let shard = if rows.start <= rows.end && rows.end <= height {
            Matrix::zeros(rows.len(), cols)
        } else {
            Err(Error::invalid(format!("a matrix of {height} rows has no rows {rows:?}")))
        };
        let mut shard = self.group.agree(shard)?;
        let (wanted, world) = (self.group.exchange(&rows), &self.group.world);
        let Some(a) = a else {
            transfer::receive(world, root, cast_slice_mut(shard.as_mut_slice()));
            return Ok(shard);
        };
        for (rank, rows) in wanted.into_iter().enumerate() {
            let part = &a.as_slice()[rows.start * cols..rows.end * cols];
            if rank == root {
                shard.as_mut_slice().copy_from_slice(part);
            } else {
                transfer::send(world, rank, cast_slice(part));
            }
        }
        Ok(shard)
    }

    /// Stacks the ranks' shards, in the order of the ranks, on `root`. The others get `None`.
    pub fn gather<T: Element>(&self, root: usize, shard: &Matrix<T>) -> Result<Option<Matrix<T>>> {
        self.check_root::<T>(root)?;
        self.group.agree(require_one(shard.batch()))?;
        self.group.require_same(&[("the number of columns", &shard.cols())])?;
        let (heights, world) = (self.group.exchange(&shard.rows()), &self.group.world);
        let whole = || Matrix::<T>::zeros(heights.iter().sum(), shard.cols());
        let Some(mut whole) = self.group.agree((self.rank() == root).then(whole).transpose())?
        else {
            transfer::send(world, root, cast_slice(shard.as_slice()));
            return Ok(None);
        };
        let mut rest = whole.as_mut_slice();
        for (rank, height) in heights.iter().enumerate() {
            let part;
            (part, rest) = rest.split_at_mut(height * shard.cols());
            if rank == root {
                part.copy_from_slice(shard.as_slice());
            } else {
                transfer::receive(world, rank, cast_slice_mut(part));
            }
        }
        Ok(Some(whole))
    }

    fn check_root<T: Element>(&self, root: usize) -> Result<()> {
        self.group.require_same(&[("the root", &root), ("the element type", &T::DTYPE)])?;
        match self.size() {
            size if root < size => Ok(()),
            size => Err(Error::invalid(format!("the root is {root}, but there are {size} ranks"))),
        }
    }

    /// The root's matrix if this is the root, and its shape.
    fn at_root<'a, T: Element>(
        &self,
        root: usize,
        matrix: Option<&'a Matrix<T>>,
    ) -> Result<(Option<&'a Matrix<T>>, [usize; 3])> {
        self.check_root::<T>(root)?;
        let matrix = matrix.filter(|_| self.rank() == root);
        let shapes = self.group.exchange(&matrix.map(|it| [it.batch(), it.rows(), it.cols()]));
        let missing = || Error::invalid(format!("the root, rank {root}, gave no matrix"));
        Ok((matrix, shapes[root].ok_or_else(missing)?))
    }
}

fn require_one(batch: usize) -> Result<()> {
    match batch {
        1 => Ok(()),
        _ => Err(Error::invalid(format!("rows move between matrices, not batches of {batch}"))),
    }
}

impl fmt::Debug for Cluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Cluster");
        fields.field("rank", &self.rank()).field("size", &self.size());
        fields.field("device", &self.device).finish()
    }
}
