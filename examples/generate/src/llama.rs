//! The model on a device. Its weights and its cache of keys and values stay there, and every matrix
//! product runs there. Rows come to the host to be normalised, turned or put through the softmax.

use anyhow::{Context, Result, ensure};
use crossgemm::formats::Weight;
use crossgemm::{Activation, Device, DeviceMatrix, Element, Layout, MatMut, MatRef, Product};
use crossgemm::{Stream, Weights};

use crate::config::Config;
use crate::files::{self, Files};
use crate::host::{self, Float, Rotary};

/// The most tokens of a prompt that go through the layers together. It bounds attention's scores.
const CHUNK: usize = 128;

struct Layer<T> {
    attention_norm: Vec<f32>,
    query: Weights<T>,
    key: Weights<T>,
    value: Weights<T>,
    output: Weights<T>,
    mlp_norm: Vec<f32>,
    gate_up: Weights<T>,
    down: Weights<T>,
    /// For each head, a row for each token of the text.
    keys: DeviceMatrix<T>,
    values: DeviceMatrix<T>,
}

pub struct Llama<'a, T> {
    embedding: Weight<'a>,
    layers: Vec<Layer<T>>,
    final_norm: Vec<f32>,
    head: Weights<T>,
    work: Work<'a, T>,
}

/// What all the layers use.
struct Work<'a, T> {
    config: &'a Config,
    rotary: Rotary,
    stream: Stream,
    /// The tokens in the cache, and those that it has room for.
    length: usize,
    capacity: usize,
    /// Room for a chunk's results that never leave the device.
    scratch: DeviceMatrix<T>,
}

impl<'a, T: Float> Llama<'a, T> {
    /// Puts the weights on `device`, with a cache for `capacity` tokens. The layers' weights are first
    /// quantised to `format`, if there is one.
    pub fn load(
        device: Device,
        files: &'a Files,
        format: Option<&str>,
        capacity: usize,
    ) -> Result<Self> {
        let config = &files.config;
        let (hidden, inner, width) =
            (config.hidden_size, config.intermediate_size, config.head_width());
        let [all_heads, kv_heads] = [config.num_attention_heads, config.kv_heads()]
            .map(|heads| heads.saturating_mul(width));
        let layer = |index| {
            let weight = |name, shape: [usize; 2]| {
                let weight = files.weight(Some(index), name)?;
                ensure!(weight.shape() == shape, "{} is {weight:?}, not {shape:?}", name[0]);
                Ok(weight)
            };
            let pack = |weight: Weight| {
                let quantised = format.map(|format| weight.quantise(format)).transpose()?;
                quantised.unwrap_or(weight).pack::<T>(device)
            };
            // A gated product takes the gate's rows and then those of up.
            let halves =
                vec![weight(files::GATE, [inner, hidden])?, weight(files::UP, [inner, hidden])?];
            let cache = || device.batch_zeros(config.kv_heads(), capacity, width);
            anyhow::Ok(Layer {
                attention_norm: files.gains(Some(index), files::ATTENTION_NORM)?,
                query: pack(weight(files::QUERY, [all_heads, hidden])?)?,
                key: pack(weight(files::KEY, [kv_heads, hidden])?)?,
                value: pack(weight(files::VALUE, [kv_heads, hidden])?)?,
                output: pack(weight(files::OUTPUT, [hidden, all_heads])?)?,
                mlp_norm: files.gains(Some(index), files::MLP_NORM)?,
                gate_up: pack(Weight::stack(&[halves])?.expert(0)?)?,
                down: pack(weight(files::DOWN, [hidden, inner])?)?,
                keys: cache()?,
                values: cache()?,
            })
        };
        let embedding = files.weight(None, files::EMBEDDING)?;
        ensure!(embedding.shape()[1..] == [hidden], "the embedding is not {hidden} wide");
        Ok(Self {
            embedding,
            layers: (0..config.num_hidden_layers).map(layer).collect::<Result<_>>()?,
            final_norm: files.gains(None, files::FINAL_NORM)?,
            head: files.head()?.pack(device)?,
            work: Work {
                config,
                rotary: files.rotary()?,
                stream: device.stream()?,
                length: 0,
                capacity,
                scratch: device.zeros(CHUNK, inner.max(all_heads))?,
            },
        })
    }

    /// The tokens that it has seen.
    pub fn length(&self) -> usize {
        self.work.length
    }

    /// Adds `tokens` to the text, and gives the logits of the one to follow.
    pub fn extend(&mut self, tokens: &[u32]) -> Result<Vec<f32>> {
        let (work, mut last) = (&mut self.work, Vec::new());
        for chunk in tokens.chunks(CHUNK) {
            let rows = Vec::from_iter(chunk.iter().map(|&token| token as usize));
            let rows = self.embedding.rows(&rows).context("the tokenizer is not the model's")?;
            let mut x = rows.decode()?.into_vec();
            for layer in &mut self.layers {
                work.attention(layer, &mut x)?;
                work.mlp(layer, &mut x)?;
            }
            work.length += chunk.len();
            last = x.split_off(x.len() - work.config.hidden_size);
        }
        work.project(
            &host::normalise(&last, &self.final_norm, work.config.rms_norm_eps),
            &self.head,
        )
    }
}

/// `elements` as rows of `width`.
fn rows<T: Element>(elements: &[T], width: usize) -> crossgemm::Result<MatRef<'_, T>> {
    MatRef::new(elements, Layout::row_major(elements.len() / width, width))
}

impl<T: Float> Work<'_, T> {
    /// x·weights, on the host.
    fn project(&self, x: &[T], weights: &Weights<T>) -> Result<Vec<f32>> {
        let x = rows(x, self.config.hidden_size)?;
        let layout = x.layout().product(MatRef::from(weights).layout())?;
        let mut y = vec![0f32; layout.rows() * layout.cols()];
        run(&self.stream, Product::new(x, weights, MatMut::new(&mut y, layout)?))?;
        Ok(y)
    }

    /// Adds to `x` the product of the scratch memory's rows and `weights`.
    fn add_scratch_times(&self, weights: &Weights<T>, x: &mut [f32]) -> Result<()> {
        let (hidden, width) = (self.config.hidden_size, MatRef::from(weights).layout().rows());
        let new = x.len() / hidden;
        let input = self.scratch.view_as(0, Layout::row_major(new, width))?;
        let x = MatMut::new(x, Layout::row_major(new, hidden))?;
        run(&self.stream, Product::new(input, weights, x).beta(1.0))
    }

    /// Adds the new tokens' keys and values to the cache, and attention's output to their rows `x`.
    fn attention(&mut self, layer: &mut Layer<T>, x: &mut [f32]) -> Result<()> {
        let config = self.config;
        let (heads, kv_heads) = (config.num_attention_heads, config.kv_heads());
        let (width, group, new) =
            (config.head_width(), heads / kv_heads, x.len() / config.hidden_size);
        let (start, end) = (self.length, self.length + new);
        // A projection has the heads side by side in each token's row. These layouts make each head a
        // matrix, with the heads that share keys and values as one batch.
        let side_by_side = |heads: usize| Layout::strided(new, width, (heads * width) as isize, 1);
        let own_heads = side_by_side(kv_heads).batched(kv_heads, width as isize);
        let grouped_heads = side_by_side(heads)
            .batched(group, width as isize)
            .outer_batched(kv_heads, (group * width) as isize);
        let filled =
            Layout::row_major(end, width).outer_batched(kv_heads, (self.capacity * width) as isize);
        let all_scores = Layout::row_major(new, end)
            .stacked(group)
            .outer_batched(kv_heads, (group * new * end) as isize);

        let normalised = host::normalise(x, &layer.attention_norm, config.rms_norm_eps);
        let [queries, keys] =
            [(&layer.query, heads), (&layer.key, kv_heads)].map(|(weights, heads)| {
                anyhow::Ok(self.rotary.apply::<T>(
                    self.project(&normalised, weights)?,
                    heads * width,
                    start,
                ))
            });
        let (queries, keys) = (queries?, keys?);
        let stream = &self.stream;
        stream
            .copy(MatRef::new(&keys, own_heads)?, layer.keys.view_mut().slice_rows(start..end)?)?;
        // The values are not turned, so they stay on the device.
        let values = self.scratch.view_mut_as(0, Layout::row_major(new, kv_heads * width))?;
        run(stream, Product::new(rows(&normalised, config.hidden_size)?, &layer.value, values))?;
        let values = self.scratch.view_as(0, own_heads)?;
        stream.copy(values, layer.values.view_mut().slice_rows(start..end)?)?;

        let mut scores = vec![0f32; heads * new * end];
        let (queries, keys) =
            (MatRef::new(&queries, grouped_heads)?, layer.keys.view_as(0, filled)?);
        let product = Product::new(queries, keys.t(), MatMut::new(&mut scores, all_scores)?);
        run(stream, product.alpha((width as f64).sqrt().recip()))?;
        let shares = host::causal_softmax::<T>(scores, new, end);
        let (shares, values) =
            (MatRef::new(&shares, all_scores)?, layer.values.view_as(0, filled)?);
        run(stream, Product::new(shares, values, self.scratch.view_mut_as(0, grouped_heads)?))?;
        self.add_scratch_times(&layer.output, x)
    }

    /// Adds the SwiGLU block's output to the rows `x`.
    fn mlp(&mut self, layer: &Layer<T>, x: &mut [f32]) -> Result<()> {
        let config = self.config;
        let normalised = host::normalise::<T>(x, &layer.mlp_norm, config.rms_norm_eps);
        let input = rows(&normalised, config.hidden_size)?;
        let inner = Layout::row_major(input.layout().rows(), config.intermediate_size);
        let product = Product::new(input, &layer.gate_up, self.scratch.view_mut_as(0, inner)?);
        run(&self.stream, product.gated().activation(Activation::Silu))?;
        self.add_scratch_times(&layer.down, x)
    }
}

fn run<'a>(stream: &'a Stream, product: Product<'a>) -> Result<()> {
    stream.device().execute(product.stream(stream))?;
    Ok(())
}
