//! Profiles of models.

use zellige_machine::RunOptions;

use crate::compile::{Arity, with_values};
use crate::model::{buffers, states};
use crate::profile::Profile;
use crate::{Args, Error, Model, Outputs, Result};

impl Model<'_> {
    /// Where the cycles and the memory of the next call would go. It changes no `out`, weight, optimiser state or
    /// random state. A model that does not fit is no error here: it gets a profile of its memory.
    pub fn profile<'a>(&mut self, args: impl Into<Args<'a>>) -> Result<Profile> {
        let args = args.into();
        let parts = self.parts(&args)?;
        match self.select_program(Arity::of(&args), &parts.first()) {
            Err(Error::OutOfMemory(_)) => return self.profile_memory(args),
            selected => selected?,
        }
        let options = self.recording();
        let program = &mut self.programs[0];
        let (_, run) = parts.run(program, &buffers(&states(&program.traced)), options)?;
        Ok(Profile::of_run(program.executable.placed(), &run.report)?.with_iterations(parts.count()))
    }

    /// Where the memory of a call would go, whether or not it fits. Nothing runs.
    pub fn profile_memory<'a>(&self, args: impl Into<Args<'a>>) -> Result<Profile> {
        let args = args.into();
        Ok(Profile::of_memory(
            &self.place(Arity::of(&args), &with_values(&self.parts(&args)?.first()))?,
        ))
    }

    /// Makes a [`call`](Self::call), with all its effects, and returns its profile too.
    pub fn call_profiled<'a>(&mut self, args: impl Into<Args<'a>>) -> Result<(Outputs, Profile)> {
        let args = args.into();
        let iterations = self.parts(&args)?.count();
        let outputs = self.execute(args, self.recording(), false)?;
        let (placed, report) = self
            .placed()
            .zip(self.report())
            .expect("a call leaves its program and its report");
        Ok((outputs, Profile::of_run(placed, report)?.with_iterations(iterations)))
    }

    fn recording(&self) -> RunOptions {
        RunOptions {
            profile: true,
            ..self.options.run
        }
    }
}
