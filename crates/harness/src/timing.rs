//! Timing several contenders in turn, so that drift in the machine's speed touches all alike.

use anyhow::Result;
use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::SliceRandom;
use serde::Serialize;

/// One way to do the work.
pub struct Contender<'a> {
    name: String,
    sample: Box<dyn FnMut() -> Result<f64> + 'a>,
}

impl<'a> Contender<'a> {
    /// `sample` takes one measurement, in seconds for one call.
    pub fn new(name: impl Into<String>, sample: impl FnMut() -> Result<f64> + 'a) -> Self {
        Self { name: name.into(), sample: Box::new(sample) }
    }
}

/// How one contender did.
#[derive(Clone, Debug, Serialize)]
pub struct Timing {
    /// The contender.
    pub name: String,
    /// The median time of a call.
    pub seconds: f64,
    /// The median, over the rounds, of its time divided by ours.
    pub ratio: f64,
    /// The first and third quartiles of that ratio.
    pub spread: [f64; 2],
}

/// Samples each contender once in each round, in an order that reverses from round to round. With
/// more than two it is also shuffled, since each leaves its mark on the next. The first is ours.
pub fn interleave(contenders: &mut [Contender], rounds: usize) -> Result<Vec<Timing>> {
    let count = contenders.len();
    let mut samples = vec![Vec::new(); count];
    let (mut order, mut random) = (Vec::from_iter(0..count), Xoshiro256PlusPlus::seed_from_u64(0));
    for round in 0..rounds.max(1) {
        if count > 2 && round % 2 == 0 {
            order.shuffle(&mut random);
        }
        for &index in &order {
            samples[index].push((contenders[index].sample)()?);
        }
        order.reverse();
    }
    let timing = |(contender, times): (&Contender, &Vec<f64>)| {
        let [low, ratio, high] =
            quartiles(times.iter().zip(&samples[0]).map(|(t, ours)| t / ours).collect());
        Timing {
            name: contender.name.clone(),
            seconds: quartiles(times.clone())[1],
            ratio,
            spread: [low, high],
        }
    };
    Ok(contenders.iter().zip(&samples).map(timing).collect())
}

/// The first quartile, the median and the third quartile.
pub fn quartiles(mut values: Vec<f64>) -> [f64; 3] {
    values.sort_by(f64::total_cmp);
    [0.25, 0.5, 0.75].map(|share| {
        let place = share * (values.len() - 1) as f64;
        let (below, above) = (values[place.floor() as usize], values[place.ceil() as usize]);
        below + (above - below) * place.fract()
    })
}
