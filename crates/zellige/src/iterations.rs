//! Device iterations: a call's arguments in parts, streamed through one program.

use std::sync::Arc;

use crossbeam::channel::{bounded, unbounded};
use zellige_machine::{Run, RunOptions};

use crate::compile::{Arity, Program};
use crate::model::buffers;
use crate::{Buffer, Error, OutputMode, Result, Tensor, Type};

/// How many parts the host may have ready before the device takes them.
const PREFETCHED_PARTS: usize = 2;

/// The outputs of each part.
type Runs = Vec<Vec<Arc<Buffer>>>;

/// A call's tensors, each cut into equal parts along its first axis.
pub(crate) struct Parts<'a> {
    tensors: Vec<&'a Tensor>,
    count: usize,
    /// The first part of each, unless that is all of it.
    first: Vec<Tensor>,
}

impl<'a> Parts<'a> {
    pub fn new(tensors: Vec<&'a Tensor>, count: usize) -> Result<Self> {
        let mut parts = Self {
            tensors,
            count,
            first: Vec::new(),
        };
        if count == 0 {
            return Err(Error::BadCall(
                "device iterations and gradient accumulation must be at least 1".into(),
            ));
        }
        if count > 1 {
            let uneven = |tensor: &&Tensor| tensor.shape().first().is_none_or(|rows| rows % count != 0);
            if let Some(position) = parts.tensors.iter().position(uneven) {
                let ty = parts.tensors[position].ty();
                return Err(Error::BadCall(format!(
                    "input {position} is {ty}, whose first axis does not divide into {count} iterations"
                )));
            }
            parts.first = parts.part(0)?;
        }
        Ok(parts)
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn first(&self) -> Vec<&Tensor> {
        if self.count == 1 {
            self.tensors.clone()
        } else {
            self.first.iter().collect()
        }
    }

    fn part(&self, part: usize) -> Result<Vec<Tensor>> {
        let cut = |&tensor: &&Tensor| {
            if self.count == 1 {
                return Ok(tensor.clone());
            }
            let mut ty = tensor.ty().clone();
            ty.shape[0] /= self.count;
            let data = Buffer::from_slice(&tensor.buffer()[part * ty.bytes()..][..ty.bytes()]);
            Ok(Tensor::from_buffer(ty, data)?)
        };
        self.tensors.iter().map(cut).collect()
    }

    /// One part, which the program that was compiled for the first must serve.
    pub fn part_for(&self, program: &Program, arity: Arity, part: usize) -> Result<Vec<Tensor>> {
        self.part(part)
            .and_then(|tensors| served(tensors, part, |tensors| program.objection(arity, tensors)))
    }

    /// Runs every part. Another thread cuts and feeds them while the device works, unless there is only one.
    pub fn run(&self, program: &mut Program, residents: &[Arc<Buffer>], options: RunOptions) -> Result<(Runs, Run)> {
        if self.count == 1 {
            let mut run = program
                .executable
                .run(&buffers(self.tensors.iter().copied()), residents, options)?;
            return Ok((vec![std::mem::take(&mut run.outputs)], run));
        }
        let ((feed, fed), (drain, drained)) = (bounded(PREFETCHED_PARTS), unbounded());
        let guards = &program.traced.guards;
        std::thread::scope(|threads| {
            let feeder = threads.spawn(move || {
                for part in 0..self.count {
                    let tensors = served(self.part(part)?, part, |tensors| {
                        guards
                            .iter()
                            .find(|guard| !guard.holds(tensors))
                            .map(|guard| guard.change())
                    })?;
                    // The device only hangs up after a fault, which it reports itself.
                    if feed.send(buffers(&tensors)).is_err() {
                        break;
                    }
                }
                Ok::<(), Error>(())
            });
            let run = program.executable.stream(fed, drain, residents, options)?;
            feeder.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
            Ok((drained.into_iter().collect(), run))
        })
    }
}

fn served(tensors: Vec<Tensor>, part: usize, objection: impl Fn(&[&Tensor]) -> Option<String>) -> Result<Vec<Tensor>> {
    match objection(&tensors.iter().collect::<Vec<_>>()) {
        Some(reason) => Err(Error::BadCall(format!(
            "all iterations of a call run one program, but in iteration {part} {reason}"
        ))),
        None => Ok(tensors),
    }
}

/// The output at `position` of the parts that `mode` keeps, joined along the first axis.
pub(crate) fn join(ty: &Type, runs: &Runs, position: usize, mode: OutputMode) -> Result<Tensor> {
    let period = match mode {
        OutputMode::All => 1,
        OutputMode::EveryN(period) => period,
        OutputMode::Final => runs.len(),
    };
    if runs.len() == 1 || mode == OutputMode::Final {
        return Ok(Tensor::from_buffer(ty.clone(), runs[runs.len() - 1][position].clone())?);
    }
    let kept = runs
        .iter()
        .zip(1..)
        .filter(|&(_, number): &(_, usize)| number.is_multiple_of(period) || number == runs.len());
    let parts: Vec<Tensor> = kept
        .map(|(run, _)| Tensor::from_buffer(ty.clone(), run[position].clone()))
        .collect::<Result<_, _>>()?;
    Ok(Tensor::concat(&parts)?)
}
