//! What each rank does with its pieces: read, multiply and write, panel by panel.

use std::ops::Range;
use std::time::Instant;

use anyhow::Result;
use crossgemm::{DType, Device, Error, ErrorKind, Layout, MatRef, Weights};
use crossgemm_command::run::{Block, Elements, Job, Panel, Panels, Right};
use crossgemm_tensor_files::{Buffer, Tensor, Writer};
use serde::{Deserialize, Serialize};

use super::Args;
use super::schedule::{Order, Report};
use crate::command::watch::{Channel, pulse};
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
enum LoadedB {
    Host { elements: Elements, layout: Layout, may_pack: bool },
    Resident(Weights),
}

pub struct Worker<'a> {
    args: &'a Args,
    job: &'a Job<'a>,
    panels: Panels<'a>,
    may_pack: bool,
    device: Device,
    threads: usize,
    writer: &'a Writer,
    loaded: Option<(Block, LoadedB)>,
    work: Work,
}

impl<'a> Worker<'a> {
    pub fn new(
        args: &'a Args,
        job: &'a Job,
        (panels, may_pack): (Panels<'a>, bool),
        device: Device,
        threads: usize,
        writer: &'a Writer,
    ) -> Self {
        Self {
            args,
            job,
            panels,
            may_pack,
            device,
            threads,
            writer,
            loaded: None,
            work: Work::default(),
        }
    }

    /// Takes orders until there are no more. What it reports as done is then on the disk.
    pub fn work(mut self, channel: &Channel<Report, Order>) -> Result<Work> {
        let (mut report, mut outcome) = (Report::Ready, Ok(()));
        while let Order::Rows(rows) = channel.ask(report) {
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
        let (mut loading, mut matrices, mut left) = (0.0, 0, None);
        for panel in self.panels.of_rows(rows.clone()) {
            // The old A is freed, and B comes first: packing it takes the room of A and C for a moment.
            left = left.filter(|(block, _)| *block == panel.a);
            let began = Instant::now();
            self.load(panel.b)?;
            loading += began.elapsed().as_secs_f64();
            let b = panel.b.layout;
            matrices += if panel.first_col == 0 { b.outer_batch() * b.batch() } else { 0 };
            let (_, (elements, layout)) = match &mut left {
                Some(same) => same,
                None => left.insert((panel.a, self.read(&job.a, panel.a, job.dtype)?)),
            };
            let result =
                self.multiply(MatRef::from_bytes(elements, job.dtype, 0, *layout)?, &panel)?;
            self.writer.write_block(panel.c.offset, panel.c.layout, &result)?;
            pulse();
            if panel.first_col + panel.c.layout.cols() == self.panels.whole[3] {
                self.writer.start_sync();
            }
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
        let (elements, layout) = block.read(tensor, dtype)?;
        self.work.read_bytes += (block.count() * tensor.stored().size()) as u64;
        pulse();
        Ok((elements, layout))
    }

    /// Makes `block` the B of the next product. One that is wanted again moves to the device.
    fn load(&mut self, block: Block) -> Result<(), Fault> {
        // The old panel is freed before the new one is read.
        let loaded = match (self.loaded.take().filter(|(old, _)| *old == block), &self.job.b) {
            (None, Right::Quantised(b)) => {
                let weight = b.weight()?;
                self.work.read_bytes += weight.bytes() as u64;
                LoadedB::Resident(weight.pack_as(self.device, self.job.dtype).map_err(|error| {
                    if error.kind() == ErrorKind::InvalidInput {
                        error.into()
                    } else {
                        Fault::Device(error)
                    }
                })?)
            }
            (None, Right::Array(b)) => {
                let (elements, layout) = self.read(b, block, self.job.b_dtype)?;
                // Weights are packed for one kernel, which need not be the forced one, nor the one
                // that a rank's first rows got.
                let is_free = self.job.kernel.is_empty() && !self.job.method.batch_invariant;
                let may_pack =
                    self.may_pack && is_free && !self.job.is_scaled() && layout.outer_batch() == 1;
                LoadedB::Host { elements, layout, may_pack }
            }
            (Some((_, LoadedB::Host { elements, layout, may_pack: true })), _) => {
                match self.device.pack(MatRef::from_bytes(&elements, self.job.b_dtype, 0, layout)?)
                {
                    Ok(weights) => LoadedB::Resident(weights),
                    Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                        LoadedB::Host { elements, layout, may_pack: false }
                    }
                    Err(error) => return Err(Fault::Device(error)),
                }
            }
            (Some((_, same)), _) => same,
        };
        self.loaded = Some((block, loaded));
        Ok(())
    }

    /// The elements of the panel of the output, dense.
    fn multiply(&mut self, a: MatRef, panel: &Panel) -> Result<Buffer, Fault> {
        let (job, count) = (self.job, panel.c.count());
        let mut result = Buffer::zeroed(count * job.result.size())?;
        let addends = job.c.iter().chain(&job.residual).map(|c| (&c.tensor, count));
        for (tensor, count) in addends.chain(job.bias.iter().map(|it| (it, panel.b.layout.cols())))
        {
            self.work.read_bytes += (count * tensor.stored().size()) as u64;
        }
        let b = match &self.loaded.as_ref().expect("B was loaded").1 {
            LoadedB::Host { elements, layout, .. } => {
                MatRef::from_bytes(elements, job.b_dtype, 0, *layout)?
            }
            LoadedB::Resident(weights) => weights.into(),
        };
        let mut is_devices_fault = false;
        let report = job.multiply(panel, [a, b], (&mut result, panel.c.dense()), &mut |product| {
            let start = Instant::now();
            let report = self.device.execute(product.threads(self.threads));
            self.work.device_seconds += start.elapsed().as_secs_f64();
            report.inspect_err(|error| is_devices_fault = error.kind() != ErrorKind::InvalidInput)
        });
        let report = report.map_err(if is_devices_fault { Fault::Device } else { Fault::from })?;
        self.work.kernel = Some(report.kernel().to_owned());
        Ok(result)
    }
}
