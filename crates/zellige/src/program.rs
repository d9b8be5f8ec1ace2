//! A ready graph, compiled for a target. A [`Model`](crate::Model) keeps some of these, and importers make their own.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use zellige_graph::sharding::Sharded;
use zellige_graph::{Op, Role, Trace};
use zellige_lowering::{Measure, Settings};
use zellige_machine::{Fault, Paused, Placed, Report, RunOptions};

use crate::device::Device;
use crate::harness::{self, Findings};
use crate::iterations::{Kept, Parts, sum_outputs};
use crate::profile::{self, Profile};
use crate::system::{Replicas, Sharing, Spent};
use crate::{Buffer, Error, Executor, Graph, Options, OutputMode, Outputs, Parameter, Planned, Result, Stats, Tensor};

/// The graphs of one model. A single [`Graph`] converts to this.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Traced {
    /// What runs for each part of a call.
    pub graph: Graph,
    /// With several replicas, what each runs before the update. Every parameter that it assigns has a row for each
    /// replica. Replica `r` finds there row `r` of all, and its new first row becomes row `r` of all.
    pub reduce: Option<Graph>,
    /// What runs after every [`Options::gradient_accumulation`] parts. It only reads and assigns parameters.
    pub update: Option<Graph>,
}

impl From<Graph> for Traced {
    fn from(graph: Graph) -> Self {
        Self {
            graph,
            reduce: None,
            update: None,
        }
    }
}

impl Traced {
    /// The graphs, in the order that they first run.
    pub fn sections(&self) -> Vec<&Graph> {
        std::iter::once(&self.graph)
            .chain(&self.reduce)
            .chain(&self.update)
            .collect()
    }

    /// How often the replicas meet in a call.
    pub(crate) fn meetings(&self, options: &Options) -> usize {
        self.update.as_ref().map_or(1, |_| options.device_iterations)
    }

    pub(crate) fn output_mode(&self, options: &Options) -> OutputMode {
        let trains = self.graph.outputs.iter().any(|(role, _)| *role == Role::Loss);
        options
            .output_mode
            .unwrap_or(if trains { OutputMode::Final } else { OutputMode::All })
    }

    /// Adds what the options ask of the device.
    pub(crate) fn prepared(mut self, options: &Options) -> Result<(Self, Added)> {
        let sums = options.parts()? > 1 && self.output_mode(options) == OutputMode::Sum;
        if options.gradient_accumulation > 1 && self.update.is_none() {
            return Err(Error::BadCall("only a training model accumulates gradients".into()));
        }
        let is_state = |(role, _): &(Role, _)| matches!(role, Role::State(_));
        if self.sections()[1..]
            .iter()
            .any(|update| !update.inputs.is_empty() || !update.outputs.iter().all(is_state))
        {
            return Err(Error::BadCall(
                "an update has no inputs, and no outputs but parameters".into(),
            ));
        }
        let tracing = options.tracing(false, &options.new_seed());
        let resume = |graph: Graph| -> Result<Trace> {
            graph.verify("tracing")?;
            let mut trace = Trace::resume(graph, tracing.clone());
            trace.set_numerics(options.numerics)?;
            Ok(trace)
        };
        let mut sharded = options.locations.sharded(&self, options.replicas, &tracing)?;
        if let Some(sharded) = &mut sharded {
            self.update = Some(sharded.rest.clone());
            let mut own = resume(sharded.own.clone())?.finish();
            // An update advances the seed once.
            own.outputs
                .retain(|(role, _)| Some(role) != own.rounding_seed.map(Role::State).as_ref());
            sharded.own = own;
        }
        let mut trace = resume(self.graph)?;
        let totals = if sums {
            trace.enter(sum_outputs)?
        } else {
            HashSet::new()
        };
        let traced = Self {
            graph: trace.finish(),
            reduce: self
                .reduce
                .map(|graph| graph.verify("tracing").map(|()| graph))
                .transpose()?,
            update: self.update.map(resume).transpose()?.map(Trace::finish),
        };
        for graph in traced.sections() {
            tracing::trace!("graph as traced:\n{graph}");
        }
        Ok((traced, Added { totals, sharded }))
    }
}

/// What the options add to a model's graphs.
pub(crate) struct Added {
    /// The sums of outputs, which start each call anew.
    pub totals: HashSet<Parameter>,
    pub sharded: Option<Sharded>,
}

impl Added {
    /// The program's graphs. Each replica's own part of an update is last.
    pub fn sections<'a>(&'a self, traced: &'a Traced) -> Vec<&'a Graph> {
        let own = self.sharded.as_ref().map(|sharded| &sharded.own);
        traced.sections().into_iter().chain(own).collect()
    }

    pub fn settings(&self, traced: &Traced, options: &Options) -> Settings {
        Settings {
            micro_batches: options.gradient_accumulation,
            passing: self.sharded.iter().flat_map(|sharded| sharded.boards.clone()).collect(),
            streamed_activations: options.locations.activations,
            streamed: options.locations.streamed(&self.sections(traced)),
            ..options.effective_settings()
        }
    }

    /// The parameter that holds a state between calls.
    pub fn whole<'a>(&'a self, state: &'a Parameter) -> &'a Parameter {
        let whole = self.sharded.as_ref().and_then(|sharded| sharded.wholes.get(state));
        whole.unwrap_or(state)
    }
}

/// What a call does besides computing.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Watch {
    Nothing,
    Harness,
    Tiles,
}

/// What a call has gathered so far.
struct Progress {
    residents: Vec<Arc<Buffer>>,
    spent: Spent,
    findings: Findings,
}

/// A compiled graph. It may be moved to another thread.
///
/// A call takes one tensor for each of the graph's inputs. With device iterations or gradient accumulation, each is
/// [`Options::parts`] of the graph's inputs, joined along the first axis.
///
/// An importer that is driven op by op records a [`Trace`](crate::graph::Trace), and compiles its graph:
///
/// ```
/// use zellige::Program;
/// use zellige::graph::{Origin, Role, Source, Trace, attributed, output};
/// use zellige::prelude::*;
///
/// let (options, x) = (Options::new(), Tensor::borrowing(&[2], vec![4f32, 9.])?);
/// let mut trace = Trace::begin(options.tracing(false, &options.new_seed()));
/// let input = trace.input(x.ty().clone(), None)?;
/// let origin = Origin::new("aten.sqrt", "net.head", Source { file: "model.py".into(), line: 8 });
/// let root = trace.enter(|| attributed(origin, || input.sqrt()))?;
/// trace.enter(|| output(Role::Result(0), root))?;
///
/// let mut program = Program::compile(trace.finish(), &options)?;
/// assert_eq!(program.check(&[&x])?[0].to_vec::<f32>(), [2., 3.]);
/// # Ok::<(), zellige::Error>(())
/// ```
pub struct Program {
    options: Options,
    traced: Traced,
    device: Device,
    /// The parameters of all the graphs, in the order that the device holds them.
    states: Vec<Parameter>,
    /// The positions among the states of those that a call leaves changed.
    assigned: Vec<usize>,
    /// Those figures of a call that do not depend on its values.
    stats: Stats,
    has_custom_ops: bool,
    sharing: Sharing,
    added: Added,
    latest: Option<Spent>,
}

impl Program {
    /// Runs the passes, plans and verifies the program, or says why it does not fit.
    pub fn compile(traced: impl Into<Traced>, options: &Options) -> Result<Self> {
        Self::compile_since(Instant::now(), traced.into(), options)
    }

    pub(crate) fn compile_since(started: Instant, mut traced: Traced, options: &Options) -> Result<Self> {
        let options = &options.for_blocks_of(&mut traced)?;
        let (traced, added) = traced.prepared(options)?;
        let sections = added.sections(&traced);
        let (device, states) = Device::load(&sections, &added.settings(&traced, options))?;
        let lasting: HashSet<&Parameter> = sections.iter().flat_map(|graph| graph.assigned()).collect();
        let lasts = |state: &Parameter| lasting.contains(state) && !added.totals.contains(state);
        let placed = device.executable().placed();
        let mut nodes = sections.iter().flat_map(|graph| &graph.nodes);
        let mut kept_options = options.clone();
        kept_options.settings.sample.calls.clear();
        Ok(Self {
            options: kept_options,
            sharing: Sharing::new(&traced, options, placed, &states, &added)?,
            assigned: (0..states.len()).filter(|&state| lasts(&states[state])).collect(),
            has_custom_ops: nodes.any(|node| matches!(node.op, Op::Custom(_))),
            stats: Stats::before_a_call(placed, options, started.elapsed()),
            traced,
            device,
            states,
            added,
            latest: None,
        })
    }

    /// Plans a graph and allocates its memory, whether or not it fits.
    pub fn inspect(traced: impl Into<Traced>, options: &Options) -> Result<Placed> {
        Ok(Planned::new(traced, options)?.into_placed())
    }

    /// Where a graph's memory would go, whether or not it fits. Nothing runs.
    pub fn profile_memory(traced: impl Into<Traced>, options: &Options) -> Result<Profile> {
        Planned::new(traced, options)?.profile()
    }

    /// Makes a call end with [`machine::Error::Interrupted`](crate::machine::Error::Interrupted) once `is_interrupted`
    /// returns true. It is asked between steps, on the caller's thread.
    pub fn interrupt_when(&mut self, is_interrupted: impl Fn() -> bool + Send + Sync + 'static) {
        self.device.interrupt = Some(Box::new(is_interrupted));
    }

    /// Why the program does not serve these inputs of one part, if it does not.
    pub fn objection(&self, inputs: &[&Tensor]) -> Option<String> {
        self.traced.graph.objection(inputs)
    }

    /// Runs the program, and gives the parameters their new values. A call that fails changes nothing.
    pub fn call(&mut self, inputs: &[&Tensor]) -> Result<Outputs> {
        self.call_watching(inputs, Watch::Nothing)
    }

    /// As [`call`](Self::call), through the [harness].
    pub fn check(&mut self, inputs: &[&Tensor]) -> Result<Outputs> {
        self.call_watching(inputs, Watch::Harness)
    }

    /// Makes a [`call`](Self::call), with all its effects, and returns its profile too.
    pub fn call_profiled(&mut self, inputs: &[&Tensor]) -> Result<(Outputs, Profile)> {
        let outputs = self.call_watching(inputs, Watch::Tiles)?;
        Ok((outputs, self.latest_profile()?))
    }

    /// Where the cycles and the memory of the next call would go. It changes no parameter.
    pub fn profile(&mut self, inputs: &[&Tensor]) -> Result<Profile> {
        let (_, progress) = self.run(&self.parts_for_all(inputs)?, Watch::Tiles)?;
        self.profile_of(&progress.spent)
    }

    /// Runs this many supersteps of a call's first part, so that the tiles' memory can be read.
    pub fn pause(&self, inputs: &[&Tensor], supersteps: u64) -> Result<Paused<'_>> {
        let inputs = buffers(self.served_parts(inputs)?.first());
        Ok(self
            .device
            .executable()
            .run_until(&inputs, &self.sharing.share_of(0, self.residents()), supersteps)?)
    }

    /// The graphs as they were traced.
    pub fn traced(&self) -> &Traced {
        &self.traced
    }

    /// The graph after the passes.
    pub fn optimized_graph(&self) -> &Graph {
        self.device.optimized()
    }

    /// The tile program and its memory.
    pub fn placed(&self) -> &Placed {
        self.device.executable().placed()
    }

    /// The cycles of each step of the latest call that succeeded.
    pub fn report(&self) -> Option<&Report> {
        self.latest.as_ref().map(|spent| &spent.report)
    }

    /// How many calls had indices that were less orderly than it assumed, so that it was planned again.
    pub fn wrong_guesses(&self) -> usize {
        self.options.settings.sample.misses
    }

    /// The host time that compiling took.
    pub fn compile_time(&self) -> Duration {
        self.stats.compile_time
    }

    pub(crate) fn latest_profile(&self) -> Result<Profile> {
        self.profile_of(self.latest.as_ref().expect("a call leaves its report"))
    }

    fn profile_of(&self, spent: &Spent) -> Result<Profile> {
        let profile = Profile::of_run(self.placed(), &spent.report)?.with_system(spent.system.clone())?;
        let profile = profile.with_fitting(for_a_call(&self.device.measures, &self.options)?);
        let stats = self.stats.after(&spent.report, spent.cycles, &self.options);
        let profile = profile.with_physical(stats.joules, stats.square_millimetres);
        Ok(profile.with_iterations(self.options.parts()? / self.options.own_replicas()?))
    }

    fn served_parts<'a>(&self, inputs: &'a [&'a Tensor]) -> Result<Parts<'a>> {
        let parts = Parts::new(inputs, self.options.parts()?)?;
        match self.objection(&parts.first()) {
            Some(reason) => Err(Error::Recompile(reason)),
            None => Ok(parts),
        }
    }

    /// The parts of a call that the other processes are making too.
    fn parts_for_all<'a>(&self, inputs: &'a [&'a Tensor]) -> Result<Parts<'a>> {
        self.served_parts(inputs)
            .map_err(|error| self.options.hosts.announce(error))
    }

    fn call_watching(&mut self, inputs: &[&Tensor], watch: Watch) -> Result<Outputs> {
        self.call_parts(&self.parts_for_all(inputs)?, watch)
    }

    /// A call whose first part the program is known to serve.
    pub(crate) fn call_parts(&mut self, parts: &Parts<'_>, watch: Watch) -> Result<Outputs> {
        let assigned: Vec<Parameter> = self
            .assigned
            .iter()
            .map(|&state| self.added.whole(&self.states[state]).clone())
            .collect();
        let claim = Parameter::claim(&assigned);
        let (tensors, progress) = self.run(parts, watch)?;
        let mut updates = Vec::with_capacity(assigned.len());
        for &state in &self.assigned {
            let parameter = self.added.whole(&self.states[state]);
            let value = Tensor::from_buffer(parameter.ty().clone(), progress.residents[state].clone())?;
            updates.push((parameter, value));
        }
        claim.commit(&updates)?;
        let Spent { report, cycles, .. } = &progress.spent;
        let outputs = Outputs::new(
            tensors,
            self.stats.after(report, *cycles, &self.options),
            progress.findings,
        );
        self.latest = Some(progress.spent);
        Ok(outputs)
    }

    fn residents(&self) -> Vec<Arc<Buffer>> {
        let wholes: Vec<Parameter> = self
            .states
            .iter()
            .map(|state| self.added.whole(state).clone())
            .collect();
        buffers(&Parameter::get_all(&wholes))
    }

    /// Runs every part, and the update whenever it is due. It changes no parameter.
    fn run(&mut self, parts: &Parts<'_>, watch: Watch) -> Result<(Vec<(Role, Tensor)>, Progress)> {
        loop {
            match self.run_own_parts(parts, watch) {
                Err(Error::Machine(zellige_machine::Error::Fault {
                    fault: Fault::WrongGuess,
                    site,
                })) => {
                    tracing::info!("planning again, because {}: {}", site.op, Fault::WrongGuess);
                    self.guess_again(parts)?;
                }
                outcome => return self.options.hosts.conclude(outcome),
            }
        }
    }

    /// Compiles for the indices of all these parts, with more room to spare. After a few times it guesses nothing.
    fn guess_again(&mut self, parts: &Parts<'_>) -> Result<()> {
        let started = Instant::now();
        let mut settings = self.added.settings(&self.traced, &self.options);
        settings.sample.misses += 1;
        settings.sample.calls = parts.integers()?;
        let (mut device, states) = Device::load(&self.added.sections(&self.traced), &settings)?;
        let placed = device.executable().placed();
        self.sharing = Sharing::new(&self.traced, &self.options, placed, &states, &self.added)?;
        self.stats = Stats::before_a_call(placed, &self.options, started.elapsed());
        let assigned: HashSet<&Parameter> = self.assigned.iter().map(|&state| &self.states[state]).collect();
        self.assigned = (0..states.len())
            .filter(|&state| assigned.contains(&states[state]))
            .collect();
        self.options.settings.sample.misses += 1;
        device.interrupt = self.device.interrupt.take();
        (self.device, self.states, self.latest) = (device, states, None);
        Ok(())
    }

    fn run_own_parts(&mut self, parts: &Parts<'_>, watch: Watch) -> Result<(Vec<(Role, Tensor)>, Progress)> {
        let options = self.run_options(watch);
        let residents = self.residents();
        self.sharing.agree(&self.states, &residents)?;
        let mut replicas = Replicas::new(&self.sharing, self.placed(), residents);
        let mut findings = Findings::default();
        let mut kept = Kept::new(
            &self.traced.graph,
            self.traced.output_mode(&self.options),
            parts.count(),
            self.options.own_replicas()?,
        );
        let sections = self.added.sections(&self.traced);
        let mut run_section = |section: usize, inputs: &[&Tensor], residents: &mut Vec<Arc<Buffer>>| {
            let is_checked = watch == Watch::Harness;
            let ran = self.device.run(
                section,
                &buffers(inputs.iter().copied()),
                residents,
                options,
                is_checked,
            )?;
            if is_checked {
                let call = harness::Call {
                    graph: sections[section],
                    inputs,
                    states: &self.states,
                    before: residents,
                    ran: &ran,
                };
                findings.add(call.compare()?);
            }
            *residents = ran.residents;
            Ok((ran.outputs, ran.report))
        };
        let meetings = self.traced.meetings(&self.options);
        parts.feed(&self.traced.graph, |part, inputs| {
            kept.offer(part, replicas.run_part(part, inputs, &mut run_section)?)?;
            if (part + 1).is_multiple_of(parts.count() / meetings) {
                replicas.meet(&mut run_section)?;
            }
            Ok(())
        })?;
        let (residents, mut spent) = replicas.finish(self.placed())?;
        spent.report.host_bytes = kept.host_bytes() as u64;
        Ok((
            kept.joined()?,
            Progress {
                residents,
                spent,
                findings,
            },
        ))
    }

    fn run_options(&self, watch: Watch) -> RunOptions {
        // Only the checked executor sees that a vertex left its output unwritten. So a user's vertices run there in
        // their first call, and in the harness.
        let vets = self.has_custom_ops && (watch == Watch::Harness || self.latest.is_none());
        RunOptions {
            executor: if vets {
                Executor::Checked
            } else {
                self.options.run.executor
            },
            profile: watch == Watch::Tiles,
            ..self.options.run
        }
    }
}

/// What each measure that made the program fit costs in all the parts of a call.
pub(crate) fn for_a_call(measures: &[Measure], options: &Options) -> Result<Vec<profile::Measure>> {
    let parts = (options.parts()? / options.own_replicas()?) as i64;
    let scaled = |measure: &Measure| profile::Measure {
        name: measure.name.clone(),
        cycles: measure.cycles.map(|cycles| cycles.saturating_mul(parts)),
    };
    Ok(measures.iter().map(scaled).collect())
}

fn buffers<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Vec<Arc<Buffer>> {
    tensors.into_iter().map(|tensor| tensor.buffer().clone()).collect()
}
