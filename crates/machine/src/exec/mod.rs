//! Runs a verified program. Both executors give the same bits and the same cycles.

mod cache;
mod checked;
mod chip;
mod crew;
mod fast;
mod indexed;
mod ledger;
mod report;
mod schedule;
mod tile;
mod transfer;

use std::sync::Arc;

use crossbeam::channel::{Receiver, Sender};
use zellige_data::Buffer;

pub use chip::Paused;
pub use report::{Report, StepCost, TileActivity};
pub use tile::Tile;

use crate::{Error, Placed, Result, Step, Var, verify};

/// How a program is run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Executor {
    /// Skips the copies that nobody could observe, and uses every core.
    #[default]
    Fast,
    /// Gives each tile a private byte array, makes every copy, and faults on a read of memory never written.
    Checked,
}

/// Settings for one run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RunOptions {
    /// The executor.
    pub executor: Executor,
    /// Record each tile's busy cycles and traffic in [`Report::tiles`].
    pub profile: bool,
    /// Stop at the first NaN or infinity in a watched variable. This takes the checked executor.
    pub trap_non_finite: bool,
}

/// What a run gives back.
#[derive(Debug)]
pub struct Run {
    /// The output variables.
    pub outputs: Vec<Arc<Buffer>>,
    /// The resident variables afterwards. The buffers that the run was given are never changed.
    pub residents: Vec<Arc<Buffer>>,
    /// What the run cost.
    pub report: Report,
}

/// The host's buffers for one run.
#[derive(Clone, Copy)]
struct Host<'a> {
    inputs: &'a [Arc<Buffer>],
    residents: &'a [Arc<Buffer>],
}

impl<'a> Host<'a> {
    fn first_value(&self, variable: &'a crate::program::Variable) -> Option<&'a Arc<Buffer>> {
        use crate::program::Source;
        match &variable.source {
            Source::Vertices => None,
            &Source::Input(position) => Some(&self.inputs[position]),
            &Source::Resident(position) => Some(&self.residents[position]),
            Source::Constant(data) => Some(data),
        }
    }
}

/// A verified program, with the host memory that runs it.
pub struct Executable {
    placed: Placed,
    indexed: Vec<Vec<indexed::IndexedPort>>,
    fast: Option<fast::Fast>,
    /// The checked executor's tiles, once it has run.
    tiles: chip::TileWords,
}

impl Executable {
    /// Verifies a placed program, which includes that it fits.
    pub fn new(placed: Placed) -> Result<Self> {
        verify::placement(&placed)?;
        let indexed = placed
            .program
            .sets
            .iter()
            .map(|set| indexed::IndexedPort::all(&placed.program, set))
            .collect();
        Ok(Self {
            fast: Some(fast::Fast::new(&placed)),
            placed,
            indexed,
            tiles: Vec::new(),
        })
    }

    /// The program and its memory.
    pub fn placed(&self) -> &Placed {
        &self.placed
    }

    /// Runs the program once, on the bytes of its inputs and resident variables.
    pub fn run(&mut self, inputs: &[Arc<Buffer>], residents: &[Arc<Buffer>], options: RunOptions) -> Result<Run> {
        let host = self.host(inputs, residents)?;
        let ledger = ledger::Ledger::new(&self.placed, &self.indexed, options.profile);
        if options.executor == Executor::Checked || options.trap_non_finite {
            return checked::run(&self.placed, host, ledger, options.trap_non_finite, &mut self.tiles);
        }
        // A fault can leave the workers' tallies half full, so their memory is only kept after a success.
        let mut fast = self.fast.take().unwrap_or_else(|| fast::Fast::new(&self.placed));
        let run = fast.run(&self.placed, host, ledger)?;
        self.fast = Some(fast);
        Ok(run)
    }

    /// Repeats the program for each set of inputs that `feed` brings, and sends each set of outputs to `drain`.
    /// Resident variables carry over. The result holds their last values and the total cost.
    pub fn stream(
        &mut self,
        feed: Receiver<Vec<Arc<Buffer>>>,
        drain: Sender<Vec<Arc<Buffer>>>,
        residents: &[Arc<Buffer>],
        options: RunOptions,
    ) -> Result<Run> {
        let mut total = Run {
            outputs: Vec::new(),
            residents: residents.to_vec(),
            report: Report::default(),
        };
        for inputs in feed {
            let run = self.run(&inputs, &total.residents, options)?;
            total.residents = run.residents;
            total.report.add(&run.report);
            drain
                .send(run.outputs)
                .map_err(|_| Error::BadInput("nothing drains the output stream".into()))?;
        }
        Ok(total)
    }

    /// Runs this many supersteps on the checked executor, or all if there are fewer, and keeps the tiles' memory.
    pub fn run_until(&self, inputs: &[Arc<Buffer>], residents: &[Arc<Buffer>], supersteps: u64) -> Result<Paused<'_>> {
        let ledger = ledger::Ledger::new(&self.placed, &self.indexed, false);
        checked::run_until(&self.placed, self.host(inputs, residents)?, ledger, supersteps)
    }

    fn host<'a>(&self, inputs: &'a [Arc<Buffer>], residents: &'a [Arc<Buffer>]) -> Result<Host<'a>> {
        let program = &self.placed.program;
        let check = |kind: &str, vars: &[Var], buffers: &[Arc<Buffer>]| {
            let (expected, given) = (
                vars.iter().map(|var| var.bytes()),
                buffers.iter().map(|buffer| buffer.len()),
            );
            if expected.clone().eq(given.clone()) {
                return Ok(());
            }
            let (expected, given) = (expected.collect::<Vec<_>>(), given.collect::<Vec<_>>());
            Err(Error::BadInput(format!(
                "the program takes {kind} of {expected:?} bytes, but got {given:?}"
            )))
        };
        check("inputs", &program.inputs, inputs)?;
        check("resident variables", &program.residents, residents)?;
        Ok(Host { inputs, residents })
    }
}

/// Visits the steps in the order that they run.
fn follow<E>(flow: &[Step], visit: &mut impl FnMut(usize) -> Result<(), E>) -> Result<(), E> {
    flow.iter().try_for_each(|step| match step {
        &Step::Once(step) => visit(step),
        Step::Repeat(times, body) => (0..*times).try_for_each(|_| follow(body, visit)),
    })
}
