//! The emulated chip, loaded with the sections of one program.

use std::collections::HashMap;
use std::sync::Arc;

use zellige_data::with_element;
use zellige_graph::NodeId;
use zellige_lowering::{Compiled, Measure, Section, Settings, Stored};
use zellige_machine::{Executable, Hooks, Report, RunOptions, Var};

use crate::{Buffer, Graph, Parameter, Result, Tensor};

/// What one run of a section gives.
pub(crate) struct Ran<'a> {
    /// The outputs that are not states.
    pub outputs: Vec<Arc<Buffer>>,
    pub residents: Vec<Arc<Buffer>>,
    pub report: Report,
    section: &'a Section,
    /// If they were asked for, the variable that each node after the passes lies in.
    tapped: Vec<Option<Arc<Buffer>>>,
}

impl Ran<'_> {
    /// The value of a traced node, if it reached tile memory.
    pub fn stored(&self, traced: NodeId) -> Option<Tensor> {
        let node = self.section.node_of[traced.index()]?;
        let Stored { var, view } = self.section.stored[node.index()].as_ref()?;
        let buffer = self.tapped[node.index()].as_ref()?;
        let ty = &self.section.graph[node].ty;
        if view.is_contiguous() && view.len() == var.elements() {
            return Some(Tensor::from_buffer(ty.clone(), buffer.clone()).expect("a node's view has its elements"));
        }
        let view = view.simplified();
        let mut addresses = view.addresses();
        Some(with_element!(ty.dtype, T => {
            let elements = buffer.elements::<T>();
            Tensor::from_fn(&ty.shape, |_| elements[addresses.next().expect("a node's view has its elements")])
        }))
    }
}

pub(crate) struct Device {
    sections: Vec<Section>,
    executable: Executable,
    pub measures: Vec<Measure>,
    pub interrupt: Option<Box<dyn Fn() -> bool + Send + Sync>>,
}

pub(crate) fn place(sections: &[&Graph], settings: &Settings) -> Result<Compiled> {
    Ok(zellige_lowering::compile(sections, settings, zellige_native::evaluate)?)
}

impl Device {
    /// Also returns the parameters of all the graphs, in the order of the resident variables.
    pub fn load(graphs: &[&Graph], settings: &Settings) -> Result<(Self, Vec<Parameter>)> {
        let Compiled {
            sections,
            states,
            placed,
            measures,
        } = place(graphs, settings)?;
        for section in &sections {
            tracing::trace!("graph after the passes:\n{}", section.graph);
        }
        let device = Self {
            sections,
            executable: Executable::new(placed)?,
            measures,
            interrupt: None,
        };
        Ok((device, states))
    }

    pub fn executable(&self) -> &Executable {
        &self.executable
    }

    pub fn optimized(&self) -> &Graph {
        &self.sections[0].graph
    }

    pub fn run(
        &mut self,
        section: usize,
        inputs: &[Arc<Buffer>],
        residents: &[Arc<Buffer>],
        options: RunOptions,
        is_tapped: bool,
    ) -> Result<Ran<'_>> {
        let stored = if is_tapped {
            &self.sections[section].stored[..]
        } else {
            &[]
        };
        let mut taps: Vec<Var> = Vec::new();
        let mut positions = HashMap::new();
        for stored in stored.iter().flatten() {
            positions.entry(stored.var).or_insert_with(|| {
                taps.push(stored.var);
                taps.len() - 1
            });
        }
        let hooks = Hooks {
            section,
            taps: &taps,
            interrupt: self
                .interrupt
                .as_deref()
                .map(|interrupt| interrupt as &dyn Fn() -> bool),
        };
        let run = self.executable.run_with(inputs, residents, options, hooks)?;
        let buffer_of = |stored: &Stored| run.tapped[positions[&stored.var]].clone();
        Ok(Ran {
            tapped: stored.iter().map(|stored| stored.as_ref().map(buffer_of)).collect(),
            section: &self.sections[section],
            outputs: run.outputs,
            residents: run.residents,
            report: run.report,
        })
    }
}
