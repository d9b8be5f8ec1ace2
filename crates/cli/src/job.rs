//! Calls a model on arrays from files, times it, checks it, and writes its results.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::Result;
use zellige::{Args, Model, Options, Tensor, files};

use crate::flags::Common;
use crate::inputs::Source;
use crate::names::unknown;
use crate::outputs::OutputFiles;
use crate::progress::progress;
use crate::report::{Checked, Figures};

/// The gradient of the first output.
pub const GRAD_OUTPUT: &str = "grad_output";

/// The arguments that `op` and `run` share.
#[derive(clap::Args)]
pub struct Job {
    /// A file of named arrays (.npz, .safetensors), or INPUT=FILE for each input (also .npy, .ply, .csv)
    #[arg(value_name = "INPUTS")]
    pub sources: Vec<Source>,
    /// Write the outputs to this .npz, .safetensors or .npy file, instead of summarising them
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Make an input a compile-time constant
    #[arg(long = "const", value_name = "INPUT")]
    constants: Vec<String>,
    /// Make this many calls, and time each
    #[arg(long, value_name = "N", default_value = "1")]
    repeat: NonZeroUsize,
    #[command(flatten)]
    pub common: Common,
}

/// The tensors of a call. The model must give each input its name.
pub struct Call<'a> {
    pub inputs: Vec<(&'a str, &'a Tensor)>,
    /// The last input is changed in place.
    pub last_is_out: bool,
    pub upstream: Option<&'a Tensor>,
}

impl Call<'_> {
    /// Each call starts from the same `out`.
    fn with_args<R>(&self, action: impl FnOnce(Args<'_>) -> R) -> R {
        let (read, changed) = self.inputs.split_at(self.inputs.len() - usize::from(self.last_is_out));
        let mut out = changed.first().map(|&(_, tensor)| tensor.clone());
        let args = out
            .iter_mut()
            .fold(Args::new(read.iter().map(|&(_, tensor)| tensor)), Args::out);
        action(self.upstream.into_iter().fold(args, Args::upstream))
    }

    fn differentiated(&self) -> impl Iterator<Item = &str> {
        let floats = self
            .inputs
            .iter()
            .filter(|(_, tensor)| self.upstream.is_some() && tensor.dtype().is_float());
        floats.map(|&(name, _)| name)
    }
}

impl Job {
    /// Refuses, before any work, an output that cannot be written or that is an input or one of `other_files`.
    pub fn check_destinations(&self, other_files: &[&Path]) -> Result<()> {
        let sources = self.sources.iter().map(|source| source.path.as_path());
        let read: Vec<&Path> = sources
            .chain(self.common.machine.file())
            .chain(other_files.iter().copied())
            .collect();
        self.common.profile.check(&read, self.output.as_deref())?;
        Ok(self
            .output
            .iter()
            .try_for_each(|output| files::check_output(output, &read))?)
    }

    fn options(&self, mut options: Options, call: &Call<'_>) -> Result<Options> {
        let names = || call.inputs.iter().map(|&(name, _)| name);
        for constant in &self.constants {
            let position = names().position(|name| name == constant);
            options = options.constant_input(position.ok_or_else(|| unknown("input", constant, names()))?);
        }
        Ok(call.differentiated().fold(options, Options::gradient_of))
    }

    pub fn run(
        &self,
        title: &str,
        model: Model<'_>,
        options: Options,
        call: &Call<'_>,
        output_names: &[&str],
    ) -> Result<String> {
        let gradient_names: Vec<String> = call.differentiated().map(|name| format!("grad_{name}")).collect();
        let mut names = output_names.to_vec();
        names.extend(gradient_names.iter().map(String::as_str));
        if let Some(path) = &self.output {
            files::check_names(path, &names)?;
        }

        let mut model = model.with_options(self.options(options, call)?);
        let bar = progress("compiling", self.repeat.get())?;
        let compiled = call.with_args(|args| model.compile(args));
        self.common
            .profile
            .save_if_too_large(title, compiled, || call.with_args(|args| model.profile(args)))?;

        bar.set_message("running");
        let mut run_seconds = Vec::new();
        let mut timed_call = |profiled: bool| {
            let started = Instant::now();
            let outputs = call.with_args(|args| match profiled {
                true => model
                    .call_profiled(args)
                    .map(|(outputs, profile)| (outputs, Some(profile))),
                false => model.call(args).map(|outputs| (outputs, None)),
            });
            run_seconds.push(started.elapsed().as_secs_f64());
            bar.inc(1);
            outputs
        };
        (1..self.repeat.get()).try_for_each(|_| timed_call(false).map(drop))?;
        let (outputs, profile) = timed_call(self.common.profile.is_wanted())?;
        let advise = |profile| {
            bar.set_message("trying remedies");
            call.with_args(|args| model.advise(args, profile))
        };
        let profile = profile.map(advise).transpose()?;
        let mut figures = Figures::new(&outputs, run_seconds).with_advice_of(profile.as_ref());
        if self.common.check {
            bar.set_message("checking against the native CPU");
            figures.checked = Checked::of(&call.with_args(|args| model.check(args))?);
        }

        let gradients = call.differentiated().map(|name| outputs.gradient(name));
        let tensors: Vec<&Tensor> = outputs.iter().map(Ok).chain(gradients).collect::<Result<_, _>>()?;
        let arrays: Vec<(&str, &Tensor)> = names.into_iter().zip(tensors).collect();

        bar.set_message("writing");
        let mut summary = Vec::new();
        let mut written = OutputFiles::default();
        match &self.output {
            Some(path) => written.add_arrays(path, &arrays)?,
            None => summary.extend(arrays.iter().map(|&(name, tensor)| [name.into(), tensor.to_string()])),
        }
        self.common.profile.add_to(&mut written, title, profile)?;
        summary.extend(written.commit()?);
        figures.render(self.common.json, &self.common.machine.target()?, summary)
    }
}
