//! Weights in the device's own forms: quantised, or 16-bit in the cube's NZ layout.

pub mod nz;
mod order;
pub mod quantised;

use std::any::Any;

use crossgemm_api::backend::{Buffer as _, Memory, Operand, Problem, Role, Spec};
use crossgemm_api::{Error, ErrorKind, Result};

use nz::Nz;
use quantised::Packing;

use crate::acl::Buffer;
use crate::plan::Job;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Form {
    Quantised(Packing),
    Nz(Nz),
}

/// A stack of n×k matrices.
pub struct Weights {
    form: Form,
    matrices: usize,
    pub buffer: Buffer,
}

/// The columns of a call's packed weights, which hold both the gate and up.
fn columns(spec: &Spec) -> usize {
    spec.n() * (1 + usize::from(spec.up().is_some()))
}

fn zeros<T: Clone + Default>(len: usize) -> Result<Vec<T>> {
    let mut zeros = Vec::new();
    zeros.try_reserve_exact(len).map_err(|_| {
        Error::new(ErrorKind::OutOfMemory, "there is no host memory for a copy of the weights")
    })?;
    zeros.resize(len, T::default());
    Ok(zeros)
}

impl Weights {
    pub fn of(packed: &(dyn Any + Send + Sync)) -> Result<&Self> {
        packed.downcast_ref().ok_or_else(|| Error::invalid("another back end packed these weights"))
    }

    /// The packed B of a problem, if it has one.
    pub fn of_problem<'a>(problem: &'a Problem) -> Result<Option<&'a Self>> {
        let Some(weights) = problem.packed_b().map(Self::of).transpose()? else { return Ok(None) };
        let wanted = Packing::of(problem, weights.is_reordered())
            .map_or(Form::Nz(Nz::of(problem)), Form::Quantised);
        let items = if problem.varies(Role::B)[1] { problem.batch() } else { 1 };
        let fits = problem.k() == 0 || weights.form == wanted;
        match fits && problem.b_item() + items <= weights.matrices {
            true => Ok(Some(weights)),
            false => Err(Error::invalid("the weights were packed for another call")),
        }
    }

    pub fn is_reordered(&self) -> bool {
        matches!(self.form, Form::Quantised(Packing { picks: Some(_), .. }))
    }

    /// Writes whole columns, from column `first` of the stack on.
    pub fn unpack(&self, first: usize, values: &mut [f32]) -> Result<()> {
        let (n, k, start, bytes) = match self.form {
            Form::Quantised(it) => (it.n, it.k, it.start_of(0), it.matrix_bytes),
            Form::Nz(it) => (it.n, it.k, 0, it.matrix_bytes()),
        };
        let (mut matrix, mut held) = (zeros(bytes)?, None);
        for (column, values) in (first..).zip(values.chunks_mut(k)) {
            let (index, column) = (column / n, column % n);
            if held.replace(index) != Some(index) {
                self.buffer.read(start + index * bytes, &mut matrix)?;
            }
            for p in 0..k {
                match &self.form {
                    Form::Quantised(it) => {
                        values[it.row_at(&matrix, p)] = it.weight(&matrix, column, p)
                    }
                    Form::Nz(it) => values[p] = it.weight(&matrix, column, p),
                }
            }
        }
        Ok(())
    }

    /// The B of a call that multiplies by these weights, as the planner takes it.
    pub fn as_b(&self, b: Operand) -> Operand {
        b.at(std::ptr::without_provenance_mut(self.buffer.address()), Memory::Packed)
    }
}

/// The call with the device's address of its packed weights, if any, in place of their handle.
pub fn addressed<'a>(problem: &Problem<'a>) -> Result<Job<'a>> {
    let Some(weights) = Weights::of_problem(problem)? else { return Ok((**problem).into()) };
    let spec = problem.with_operand(Role::B, weights.as_b(problem.b()));
    Ok(Job { spec, is_reordered: weights.is_reordered() })
}
