//! Captured graphs, and their compiled programs.

use std::collections::{HashMap, HashSet};
use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;
use pyo3::sync::MutexExt;
use zellige::graph::{Block, Check, Op, Role};
use zellige::{Parameter, Planned, Tensor, Traced};
use zellige_aten::{GUARD, Read, ScalarType, resized};

use crate::interrupt::{interruptibly, poll};
use crate::reports::{self, Profile};
use crate::settings::Settings;
use crate::torch::{Seen, returned};

/// What a capture recorded.
#[pyclass(frozen, module = "zellige._native")]
#[derive(Clone)]
pub struct Graph {
    pub traced: Traced,
    /// The tensors that stay on the device, and that Python owns.
    pub parameters: Vec<Parameter>,
    pub results: Vec<ScalarType>,
    /// The values that the model was given.
    pub reads: Vec<Read>,
}

/// What the device gives for some reads, by their number.
#[pyclass(frozen, module = "zellige._native")]
pub struct Corrections(pub HashMap<usize, Tensor>);

impl Graph {
    fn sections(&self) -> impl Iterator<Item = &zellige::Graph> {
        self.traced.sections().into_iter()
    }

    /// Inputs in this many parts, with the room that the graph has for them. A meta tensor has no values to lend.
    pub fn lent(&self, inputs: Vec<Bound<'_, PyAny>>, parts: usize) -> PyResult<Vec<Option<Tensor>>> {
        let lend = |(tensor, ty): (_, &zellige::Type)| {
            let elements = Seen::new(tensor)?.lend_unless_meta()?;
            Ok(elements.map(|elements| resized(elements, &ty.shape, parts)))
        };
        inputs.into_iter().zip(&self.traced.graph.inputs).map(lend).collect()
    }

    /// The positions of the parameters that a call changes. Compiling may add the seed to those that were recorded.
    fn assigned(&self, program: &zellige::Program) -> Vec<usize> {
        let sections = self.sections().chain([&program.traced().graph]);
        let assigned: HashSet<&Parameter> = sections.flat_map(|graph| graph.assigned()).collect();
        (0..self.parameters.len())
            .filter(|&position| assigned.contains(&self.parameters[position]))
            .collect()
    }

    /// Runs the graph without its guards, to see what the device makes of each read.
    pub fn misread(&self, inputs: &[Tensor], options: &zellige::Options) -> zellige::Result<Option<Corrections>> {
        let mut probe = self.traced.clone();
        let is_guard = |op: &Op| matches!(op, Op::Check(Check::True, GUARD));
        for node in probe.graph.nodes.iter_mut().filter(|node| is_guard(&node.op)) {
            node.op = Op::Detach;
        }
        let first = self.results.len();
        let fetched = self.reads.iter().zip(first..);
        probe
            .graph
            .outputs
            .extend(fetched.map(|(read, at)| (Role::Result(at), read.node)));
        let outputs = zellige::Program::compile(probe, options)?.call(&inputs.iter().collect::<Vec<_>>())?;
        let computed = &outputs[first..];
        let differs = computed
            .iter()
            .zip(&self.reads)
            .any(|(computed, read)| *computed != read.elements);
        Ok(differs.then(|| Corrections(computed.iter().cloned().map(Tensor::owned).enumerate().collect())))
    }
}

fn blocks(graph: &zellige::Graph) -> impl Iterator<Item = &Option<Block>> {
    graph.origins.iter().map(|origin| &origin.block)
}

fn are_alike(a: &[Parameter], b: &[Parameter]) -> bool {
    a.iter()
        .map(|state| (state.name(), state.ty()))
        .eq(b.iter().map(|state| (state.name(), state.ty())))
}

#[pymethods]
impl Graph {
    /// The bytes of the inputs of one part of a call, with their room.
    #[getter]
    fn input_bytes(&self) -> usize {
        self.traced.graph.inputs.iter().map(zellige::Type::bytes).sum()
    }

    /// Where the memory would go, whether or not it fits.
    #[pyo3(signature = (settings, inputs = Vec::new()))]
    fn inspect(&self, py: Python<'_>, settings: &Settings, inputs: Vec<Bound<'_, PyAny>>) -> PyResult<Profile> {
        let options = settings.options.clone().for_inputs_like(&self.lent(inputs, 1)?);
        let profile = interruptibly(py, || zellige::Program::profile_memory(self.traced.clone(), &options));
        Ok(Profile(profile?))
    }

    /// The figures of a call whose first part has these inputs. A meta tensor stands for any values.
    fn estimate<'py>(
        &self,
        py: Python<'py>,
        settings: &Settings,
        inputs: Vec<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let inputs = self.lent(inputs, 1)?;
        let options = settings.options.clone().for_inputs_like(&inputs);
        let estimate = || Planned::new(self.traced.clone(), &options)?.estimate(&inputs);
        reports::stats(py, &interruptibly(py, estimate)?, &[])
    }

    fn __repr__(&self) -> String {
        self.sections().map(ToString::to_string).collect()
    }
}

/// What changes from call to call.
pub struct Device {
    pub program: zellige::Program,
    /// The address and version of each parameter's tensor after the latest call.
    pub residents: Vec<(usize, usize)>,
    /// The figures of the latest call, and its time on the host.
    pub latest: Option<(zellige::Stats, f64)>,
}

/// A compiled graph. Captures that record the same graph share one.
#[pyclass(frozen, module = "zellige._native")]
pub struct Executable {
    pub graph: Graph,
    pub assigned: Vec<usize>,
    pub host_bytes_per_second: f64,
    device: Mutex<Device>,
}

impl Executable {
    pub fn device(&self, py: Python<'_>) -> MutexGuard<'_, Device> {
        self.device.lock_py_attached(py).unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs the program without the GIL.
    pub fn call(py: Python<'_>, device: &mut Device, inputs: &[Tensor]) -> PyResult<zellige::Outputs> {
        interruptibly(py, || device.program.call(&inputs.iter().collect::<Vec<_>>()))
    }

    /// The results of a call, as torch tensors.
    pub fn results<'py>(&self, py: Python<'py>, outputs: zellige::Outputs) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let tensors = outputs.to_vec();
        drop(outputs);
        tensors
            .into_iter()
            .zip(&self.graph.results)
            .map(|(tensor, &dtype)| returned(py, tensor, dtype))
            .collect()
    }
}

#[pymethods]
impl Executable {
    #[new]
    fn new(py: Python<'_>, graph: &Graph, settings: &Settings, inputs: Vec<Bound<'_, PyAny>>) -> PyResult<Self> {
        let options = settings.options.clone().for_inputs_like(&graph.lent(inputs, 1)?);
        let mut program = interruptibly(py, || zellige::Program::compile(graph.traced.clone(), &options))?;
        program.interrupt_when(poll);
        Ok(Self {
            graph: graph.clone(),
            assigned: graph.assigned(&program),
            host_bytes_per_second: settings.host_bytes_per_second,
            device: Mutex::new(Device {
                program,
                residents: Vec::new(),
                latest: None,
            }),
        })
    }

    /// Whether this is what compiling `graph` would give.
    fn serves(&self, graph: &Graph) -> bool {
        let is_same = |(a, b): (&zellige::Graph, &zellige::Graph)| {
            a.inputs == b.inputs
                && a.outputs == b.outputs
                && a.has_the_nodes_of(b)
                && blocks(a).eq(blocks(b))
                && are_alike(&a.states, &b.states)
        };
        self.graph.results == graph.results
            && are_alike(&self.graph.parameters, &graph.parameters)
            && self
                .graph
                .reads
                .iter()
                .map(|read| read.node)
                .eq(graph.reads.iter().map(|read| read.node))
            && self.graph.sections().zip(graph.sections()).all(is_same)
    }

    /// How often it has been planned again for a less orderly index.
    #[getter]
    fn wrong_guesses(&self, py: Python<'_>) -> usize {
        self.device(py).program.wrong_guesses()
    }

    /// What the latest call cost.
    #[getter]
    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        let latest = self.device(py).latest.clone();
        latest
            .map(|(stats, seconds)| reports::stats(py, &stats, &[seconds]))
            .transpose()
    }
}
