//! A compiled call: the guards on the host, the run, and the write-back of what changed.

use std::collections::HashMap;
use std::time::Instant;

use pyo3::prelude::*;
use zellige::graph::Role;
use zellige::{Parameter, Tensor};

use crate::error::raised;
use crate::executable::{Device, Executable};
use crate::interrupt::interruptibly;
use crate::reports::Profile;
use crate::torch::{Seen, Signature, Torch, owned};
use crate::watch::Watch;

/// The fields of `zellige._program.Roles`. Each number is a position among the program's tensors.
#[derive(FromPyObject)]
struct Roles {
    /// Those that the call is given, in order.
    arguments: Vec<usize>,
    /// Those that are read from their container anew on each call.
    replaceable: Vec<usize>,
    /// The tensor of each of the graph's inputs.
    inputs: Vec<usize>,
    /// The tensor of each of the graph's parameters.
    parameters: Vec<usize>,
    /// Pairs that were one tensor in the capture, which only knows the second.
    twins: Vec<(usize, usize)>,
    /// Pairs with equal elements, of which the device only has the second.
    followers: Vec<(usize, usize)>,
}

/// An executable, with all that its capture assumed on the host.
#[pyclass(frozen, module = "zellige._native")]
pub struct Program {
    executable: Py<Executable>,
    /// `None` stands for an argument.
    tensors: Vec<Py<PyAny>>,
    signatures: Vec<Signature>,
    roles: Roles,
    /// For each tensor, whether a call changes it.
    is_written: Vec<bool>,
    watch: Watch,
}

impl Program {
    /// The tensors of a call, unless the capture assumed something else of them or of the model.
    fn admit<'py>(&self, py: Python<'py>, arguments: Vec<Bound<'py, PyAny>>) -> PyResult<Option<Vec<Seen<'py>>>> {
        let mut tensors: Vec<_> = self.tensors.iter().map(|tensor| tensor.bind(py).clone()).collect();
        for (&position, argument) in self.roles.arguments.iter().zip(arguments) {
            tensors[position] = argument;
        }
        if !self.watch.holds(py, &mut tensors)? {
            return Ok(None);
        }
        let mut seen = Vec::with_capacity(tensors.len());
        for (tensor, signature) in tensors.into_iter().zip(&self.signatures) {
            let tensor = Seen::new(tensor)?;
            if tensor.signature != *signature {
                return Ok(None);
            }
            seen.push(tensor);
        }
        for &(twin, first) in &self.roles.twins {
            if !seen[twin].is_same(&seen[first])? {
                return Ok(None);
            }
        }
        for &(follower, leader) in &self.roles.followers {
            if seen[follower].lend()? != seen[leader].lend()? {
                return Ok(None);
            }
        }
        Ok((!self.overlaps(&seen)?).then_some(seen))
    }

    /// Whether a tensor that the call changes shares memory with another that it uses.
    fn overlaps(&self, seen: &[Seen<'_>]) -> PyResult<bool> {
        if !self.is_written.contains(&true) {
            return Ok(false);
        }
        let used = self.roles.inputs.iter().chain(&self.roles.parameters);
        let extents = used.map(|&position| Ok((seen[position].extent()?, self.is_written[position])));
        let mut extents = extents.collect::<PyResult<Vec<_>>>()?;
        extents.retain(|(extent, _)| !extent.is_empty());
        extents.sort_unstable_by_key(|(extent, _)| extent.start);
        let mut used_up_to = 0;
        let mut written_up_to = 0;
        Ok(extents.into_iter().any(|(extent, is_written)| {
            let overlaps = extent.start < if is_written { used_up_to } else { written_up_to };
            used_up_to = used_up_to.max(extent.end);
            written_up_to = if is_written { extent.end } else { written_up_to };
            overlaps
        }))
    }

    /// Lends the parameters their tensors, and returns the graph's inputs.
    fn load(&self, seen: &[Seen<'_>]) -> PyResult<Vec<Tensor>> {
        let parameters = self
            .executable
            .get()
            .graph
            .parameters
            .iter()
            .zip(&self.roles.parameters);
        let values = parameters.map(|(parameter, &position)| Ok((parameter, seen[position].lend()?)));
        Parameter::set_all(&values.collect::<PyResult<Vec<_>>>()?).map_err(raised)?;
        self.roles
            .inputs
            .iter()
            .map(|&position| seen[position].lend())
            .collect()
    }

    fn write_back(&self, py: Python<'_>, seen: &[Seen<'_>], outs: Vec<(usize, Tensor)>) -> PyResult<()> {
        let executable = self.executable.get();
        let parameters = &executable.graph.parameters;
        let states = executable
            .assigned
            .iter()
            .map(|&state| (self.roles.parameters[state], parameters[state].get()));
        let inputs = outs
            .into_iter()
            .map(|(input, tensor)| (self.roles.inputs[input], tensor));
        // A new value may still be lent from a tensor that is about to change.
        let changes = states
            .chain(inputs)
            .map(|(position, tensor)| Ok((position, owned(tensor)?)));
        let mut changes = changes.collect::<PyResult<Vec<_>>>()?;
        if changes.is_empty() {
            return Ok(());
        }
        for &(follower, leader) in &self.roles.followers {
            let new = changes
                .iter()
                .find(|(position, _)| *position == leader)
                .map(|(_, new)| new.clone());
            changes.extend(new.map(|new| (follower, new)));
        }
        for (position, new) in &changes {
            seen[*position].overwrite(new)?;
        }
        let changed: Vec<_> = changes.iter().map(|(position, _)| &seen[*position].object).collect();
        Torch::get(py)?.increment_version.call1(py, (changed,)).map(drop)
    }

    fn stamps(&self, seen: &[Seen<'_>]) -> Vec<(usize, usize)> {
        self.roles
            .parameters
            .iter()
            .map(|&position| (seen[position].address, seen[position].version()))
            .collect()
    }

    /// The time that the host link takes for the parameters that the user has changed since the latest call.
    fn reload_seconds(&self, device: &Device, stamps: &[(usize, usize)]) -> f64 {
        let executable = self.executable.get();
        let parameters = executable
            .graph
            .parameters
            .iter()
            .zip(device.residents.iter().zip(stamps));
        let changed = parameters.filter(|(_, (old, new))| old != new);
        changed.map(|(parameter, _)| parameter.ty().bytes()).sum::<usize>() as f64 / executable.host_bytes_per_second
    }
}

#[pymethods]
impl Program {
    #[new]
    fn new<'py>(
        py: Python<'py>,
        executable: Py<Executable>,
        mut tensors: Vec<Bound<'py, PyAny>>,
        roles: Roles,
        watched: Vec<Bound<'_, PyAny>>,
    ) -> PyResult<Self> {
        let signatures = tensors
            .iter()
            .map(|tensor| Ok(Seen::new(tensor.clone())?.signature))
            .collect::<PyResult<_>>()?;
        let replaceable: HashMap<usize, usize> = roles
            .replaceable
            .iter()
            .map(|&position| (tensors[position].as_ptr() as usize, position))
            .collect();
        let mut is_written = vec![false; tensors.len()];
        for &state in &executable.get().assigned {
            is_written[roles.parameters[state]] = true;
        }
        for (role, _) in &executable.get().graph.traced.graph.outputs {
            if let &Role::Out(input) = role {
                is_written[roles.inputs[input]] = true;
            }
        }
        for &position in &roles.arguments {
            tensors[position] = py.None().into_bound(py).into_any();
        }
        Ok(Self {
            executable,
            tensors: tensors.into_iter().map(Bound::unbind).collect(),
            signatures,
            roles,
            is_written,
            watch: Watch::new(&watched, &replaceable)?,
        })
    }

    /// Whether the guards on the host hold.
    fn admits<'py>(&self, py: Python<'py>, arguments: Vec<Bound<'py, PyAny>>) -> PyResult<bool> {
        Ok(self.admit(py, arguments)?.is_some())
    }

    /// The results of a call, or nothing if a guard on the host fails. Only with `commits` does it change anything.
    #[pyo3(signature = (arguments, commits = true))]
    fn run<'py>(
        &self,
        py: Python<'py>,
        arguments: Vec<Bound<'py, PyAny>>,
        commits: bool,
    ) -> PyResult<Option<Vec<Bound<'py, PyAny>>>> {
        let started = Instant::now();
        let executable = self.executable.get();
        let mut device = executable.device(py);
        let Some(seen) = self.admit(py, arguments)? else {
            return Ok(None);
        };
        let outputs = Executable::call(py, &mut device, &self.load(&seen)?)?;
        if !commits {
            return executable.results(py, outputs).map(Some);
        }
        let mut stats = outputs.stats.clone();
        let stamps = self.stamps(&seen);
        stats.transfer_seconds += self.reload_seconds(&device, &stamps);
        let outs = outputs.outs().map(|(input, tensor)| (input, tensor.clone())).collect();
        // The results come first, since one may be lent from a tensor that is about to change.
        let results = executable.results(py, outputs)?;
        self.write_back(py, &seen, outs)?;
        device.residents = if executable.assigned.is_empty() {
            stamps
        } else {
            self.stamps(&seen)
        };
        device.latest = Some((stats, started.elapsed().as_secs_f64()));
        Ok(Some(results))
    }

    /// Where the cycles and the memory of a call would go, or nothing if a guard on the host fails.
    fn profile<'py>(&self, py: Python<'py>, arguments: Vec<Bound<'py, PyAny>>) -> PyResult<Option<Profile>> {
        let mut device = self.executable.get().device(py);
        let Some(seen) = self.admit(py, arguments)? else {
            return Ok(None);
        };
        let inputs = self.load(&seen)?;
        let program = &mut device.program;
        let profile = interruptibly(py, || program.profile(&inputs.iter().collect::<Vec<_>>()))?;
        Ok(Some(Profile(profile)))
    }
}
