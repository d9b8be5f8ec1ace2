//! The emulated chip, loaded with the sections of one program.

use std::sync::Arc;

use zellige_data::{Element, with_element};
use zellige_lowering::{Compiled, Section, Settings, Stored};
use zellige_machine::{Executable, Hooks, Placed, Report, RunOptions};

use crate::{Buffer, Graph, Parameter, Result, Tensor, Type};

/// What one run of a section gives.
pub(crate) struct Ran {
    /// The outputs that are not states.
    pub outputs: Vec<Arc<Buffer>>,
    pub residents: Vec<Arc<Buffer>>,
    pub report: Report,
    /// If asked for, the value of each traced node that reached tile memory.
    pub stored: Vec<Option<Tensor>>,
}

pub(crate) struct Device {
    /// The parameters of all sections, in the order of the resident variables.
    pub states: Vec<Parameter>,
    sections: Vec<Section>,
    executable: Executable,
}

pub(crate) fn place(sections: &[&Graph], settings: &Settings) -> Result<Placed> {
    Ok(zellige_lowering::compile(sections, settings, zellige_native::evaluate)?.placed)
}

impl Device {
    pub fn load(graphs: &[&Graph], settings: &Settings) -> Result<Self> {
        let Compiled {
            sections,
            states,
            placed,
        } = zellige_lowering::compile(graphs, settings, zellige_native::evaluate)?;
        sections
            .iter()
            .for_each(|section| tracing::trace!("graph after the passes:\n{}", section.graph));
        Ok(Self {
            states,
            sections,
            executable: Executable::new(placed)?,
        })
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
        taps: bool,
    ) -> Result<Ran> {
        let Section { graph, node_of, stored } = &self.sections[section];
        let stored = if taps { &stored[..] } else { &[] };
        let tapped: Vec<_> = stored.iter().flatten().map(|stored| stored.var).collect();
        let run = self.executable.run_with(
            inputs,
            residents,
            options,
            Hooks {
                section,
                taps: &tapped,
                interrupt: None,
            },
        )?;
        let mut buffers = run.tapped.into_iter();
        let value = |(stored, node): (&Option<Stored>, &zellige_graph::Node)| {
            stored
                .as_ref()
                .and_then(|stored| Some(viewed(buffers.next()?, stored, &node.ty)))
                .transpose()
        };
        let values: Vec<Option<Tensor>> = stored.iter().zip(&graph.nodes).map(value).collect::<Result<_>>()?;
        let stored = node_of
            .iter()
            .take_while(|_| taps)
            .map(|node| values[node.as_ref()?.index()].clone())
            .collect();
        Ok(Ran {
            outputs: run.outputs,
            residents: run.residents,
            report: run.report,
            stored,
        })
    }
}

/// A node's value, from the bytes of the variable that it is a view of.
fn viewed(buffer: Arc<Buffer>, Stored { var, view }: &Stored, ty: &Type) -> Result<Tensor> {
    if view.is_contiguous() && view.len() == var.elements() {
        return Ok(Tensor::from_buffer(ty.clone(), buffer)?);
    }
    let view = view.simplified();
    let mut addresses = view.addresses();
    Ok(with_element!(ty.dtype, T => {
        Tensor::from_fn(&ty.shape, |_| addresses.next().map_or(T::from_i64(0), |address| buffer.elements::<T>()[address]))
    }))
}
