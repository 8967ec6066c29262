//! What each rank does with its pieces: read, multiply and write, panel by panel.

use std::ops::Range;
use std::time::Instant;

use anyhow::{Result, anyhow};
use crossgemm::{
    Activation, DType, Device, Error, ErrorKind, Layout, MatMut, MatRef, Product, Weights,
};
use crossgemm_command::blocks::{self, Block};
use crossgemm_command::job::{Job, USE_FLOATS};

use crossgemm_tensor_files::{Buffer, Tensor, Writer};
use serde::{Deserialize, Serialize};

use super::Args;
use super::files::{self, Elements};
use super::panels::Panels;
use super::schedule::{Order, Report};
use crate::command::watch::{Line, pulse};
use crate::placement::own_status;

/// What a rank did.
#[derive(Debug, Default, Deserialize, Serialize)]
pub struct Work {
    pub rows: usize,
    pub pieces: usize,
    pub kernel: Option<String>,
    pub seconds: f64,
    /// The part of `seconds` that the device took, with its start and its compiler.
    pub device_seconds: f64,
    pub read_bytes: u64,
    pub peak_memory_bytes: Option<u64>,
    /// Why its device left the job.
    pub failure: Option<String>,
}

enum Fault {
    /// Another device may do better.
    Device(Error),
    Job(anyhow::Error),
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Job(error.into())
    }
}

/// The panel of B that was used last.
enum Right {
    Host { elements: Elements, layout: Layout, may_pack: bool },
    Resident(Weights),
}

pub struct Worker<'a> {
    args: &'a Args,
    job: &'a Job,
    panels: Panels,
    device: Device,
    threads: usize,
    writer: &'a Writer,
    right: Option<(Block, Right)>,
    work: Work,
}

impl<'a> Worker<'a> {
    pub fn new(
        args: &'a Args,
        job: &'a Job,
        panels: Panels,
        device: Device,
        threads: usize,
        writer: &'a Writer,
    ) -> Self {
        Self { args, job, panels, device, threads, writer, right: None, work: Work::default() }
    }

    /// Takes orders until there are no more. What it reports as done is then on the disk.
    pub fn work(mut self, line: &Line<Report, Order>) -> Result<Work> {
        let (mut report, mut outcome) = (Report::Ready, Ok(()));
        while let Order::Rows(rows) = line.ask(report) {
            report = self.piece(rows).unwrap_or_else(|fault| match fault {
                Fault::Device(error) if !self.args.strict => {
                    self.work.failure = Some(error.to_string());
                    Report::Retired
                }
                Fault::Device(error) => {
                    outcome = Err(error.into());
                    Report::Failed
                }
                Fault::Job(error) => {
                    outcome = Err(error);
                    Report::Failed
                }
            });
        }
        outcome?;
        self.writer.sync()?;
        let kib = |text: String| text.split(' ').next()?.parse::<u64>().ok();
        self.work.peak_memory_bytes = own_status("VmHWM").and_then(kib).map(|kib| kib << 10);
        Ok(self.work)
    }

    fn piece(&mut self, rows: Range<usize>) -> Result<Report, Fault> {
        let (job, start) = (self.job, Instant::now());
        let (mut loading, mut matrices) = (0.0, 0);
        for strip in self.panels.strips(&job.matmul, rows.clone()) {
            let mut a = None;
            for (first_col, b, c) in self.panels.across(strip) {
                // B comes first: packing it takes the room of A and C for a moment.
                let began = Instant::now();
                self.load(b)?;
                loading += began.elapsed().as_secs_f64();
                matrices += if first_col == 0 { b.1.batch() } else { 0 };
                let (elements, layout) = match &mut a {
                    Some(a) => a,
                    None => a.insert(self.read(&job.a, strip.a, job.dtype)?),
                };
                let result = self.multiply(
                    MatRef::from_bytes(elements, job.dtype, 0, *layout)?,
                    c,
                    first_col,
                )?;
                blocks::write(c, &result, job.out_dtype, |at, run| self.writer.write_at(at, run))?;
                pulse();
            }
            self.writer.start_sync();
        }
        let (seconds, overhead) = (start.elapsed().as_secs_f64(), loading / matrices.max(1) as f64);
        self.work.rows += rows.len();
        self.work.pieces += 1;
        self.work.seconds += seconds;
        Ok(Report::Finished { seconds: seconds - overhead, overhead })
    }

    fn read(
        &mut self,
        tensor: &Tensor,
        block: Block,
        dtype: DType,
    ) -> Result<(Elements, Layout), Error> {
        let (elements, layout) = files::read(tensor, block, dtype)?;
        self.work.read_bytes += (elements.len() / dtype.size() * tensor.stored().size()) as u64;
        pulse();
        Ok((elements, layout))
    }

    /// Makes `block` the B of the next product. One that is wanted again moves to the device.
    fn load(&mut self, block: Block) -> Result<(), Fault> {
        // The old panel is freed before the new one is read.
        let right = match self.right.take().filter(|(old, _)| *old == block) {
            None => {
                let (elements, layout) = self.read(&self.job.b, block, self.job.dtype)?;
                // Weights are packed for one kernel, which need not be the forced one.
                let may_pack = self.panels.may_pack && self.args.kernel.is_none();
                Right::Host { elements, layout, may_pack }
            }
            Some((_, Right::Host { elements, layout, may_pack: true })) => {
                match self.device.pack(MatRef::from_bytes(&elements, self.job.dtype, 0, layout)?) {
                    Ok(weights) => Right::Resident(weights),
                    Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                        Right::Host { elements, layout, may_pack: false }
                    }
                    Err(error) => return Err(Fault::Device(error)),
                }
            }
            Some((_, same)) => same,
        };
        self.right = Some((block, right));
        Ok(())
    }

    /// The elements of the block `c` of the output, dense.
    fn multiply(&mut self, a: MatRef, c: Block, first_col: usize) -> Result<Buffer, Fault> {
        let (job, args) = (self.job, self.args);
        let dense = Layout::row_major(c.1.rows(), c.1.cols()).stacked(c.1.batch());
        let (count, out) = (c.1.batch() * c.1.rows() * c.1.cols(), job.device_dtype());
        let (mut result, is_fused) = (Buffer::zeroed(count * out.size())?, !job.has_host_epilogue);
        if let Some((tensor, axes)) = &job.c {
            if is_fused {
                blocks::read_addend(tensor, axes, c, out, &mut result)?;
            }
            self.work.read_bytes += (count * tensor.stored().size()) as u64;
        }
        let (row, wide) = (Layout::row_major(1, c.1.cols()), job.dtype.accumulator());
        let bias = job.bias.as_ref().filter(|_| is_fused);
        let bias = bias.map(|bias| self.read(bias, (first_col, row), wide)).transpose()?;
        let bias =
            bias.as_ref().map(|(bias, _)| MatRef::from_bytes(bias, wide, 0, row)).transpose()?;
        let b = match &self.right.as_ref().expect("B was loaded").1 {
            Right::Host { elements, layout, .. } => {
                MatRef::from_bytes(elements, job.dtype, 0, *layout)?
            }
            Right::Resident(weights) => weights.into(),
        };
        let product = Product::new(a, b, MatMut::from_bytes(&mut result, out, 0, dense)?)
            .alpha(args.formula.alpha)
            .beta(if is_fused { job.beta } else { 0.0 })
            .activation(if is_fused { args.formula.activation } else { Activation::None })
            .precision(args.method.precision)
            .threads(self.threads)
            .kernel(args.kernel.as_deref().unwrap_or(""));
        let start = Instant::now();
        let report = self.device.execute(bias.into_iter().fold(product, Product::bias));
        self.work.device_seconds += start.elapsed().as_secs_f64();
        let report = report.map_err(|error| match (error.kind(), job.dtype) {
            (ErrorKind::InvalidInput, DType::I8) => Fault::Job(anyhow!("{error}; {USE_FLOATS}")),
            (ErrorKind::InvalidInput, _) => error.into(),
            _ => Fault::Device(error),
        })?;
        self.work.kernel = Some(report.kernel().to_owned());
        if is_fused {
            return Ok(result);
        }
        Ok(blocks::finish(job, args.formula.activation, c, first_col, &result)?)
    }
}
