//! The emulated chip, loaded with the sections of one program.

use std::collections::HashSet;
use std::sync::Arc;

use zellige_graph::{Node, NodeId, Op, Role};
use zellige_lowering::Settings;
use zellige_machine::{Executable, Placed, Report, RunOptions};

use crate::{Buffer, Graph, Parameter, Result, Tensor};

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
    sections: Vec<(Graph, Graph, Executable)>,
    settings: Settings,
}

pub(crate) fn place(sections: &[&Graph], settings: &Settings) -> Result<Placed> {
    Ok(zellige_lowering::compile(sections[0], settings, zellige_native::evaluate)?.placed)
}

impl Device {
    pub fn load(graphs: &[&Graph], settings: &Settings) -> Result<Self> {
        let mut seen = HashSet::new();
        let states = graphs
            .iter()
            .flat_map(|graph| &graph.states)
            .filter(|state| seen.insert(*state))
            .cloned()
            .collect();
        let mut sections = Vec::new();
        for &graph in graphs {
            let compiled = zellige_lowering::compile(graph, settings, zellige_native::evaluate)?;
            tracing::trace!("graph after the passes:\n{}", compiled.graph);
            sections.push((graph.clone(), compiled.graph, Executable::new(compiled.placed)?));
        }
        Ok(Self {
            states,
            sections,
            settings: settings.clone(),
        })
    }

    pub fn executable(&self) -> &Executable {
        &self.sections[0].2
    }

    pub fn optimized(&self) -> &Graph {
        &self.sections[0].1
    }

    pub fn run(
        &mut self,
        section: usize,
        inputs: &[Arc<Buffer>],
        residents: &[Arc<Buffer>],
        options: RunOptions,
        taps: bool,
    ) -> Result<Ran> {
        let (graph, _, executable) = &mut self.sections[section];
        let at: Vec<usize> = graph
            .states
            .iter()
            .map(|state| self.states.iter().position(|other| other == state).unwrap())
            .collect();
        let own: Vec<_> = at.iter().map(|&at| residents[at].clone()).collect();
        let mut run = executable.run(inputs, &own, options)?;
        let mut residents = residents.to_vec();
        at.iter()
            .zip(run.residents)
            .for_each(|(&at, value)| residents[at] = value);
        let mut stored = vec![None; graph.nodes.len()];
        if taps {
            let needed = graph.ancestors(graph.roots());
            let is_heavy = |node: &Node| {
                matches!(
                    node.op,
                    Op::MatMul | Op::Reduce(..) | Op::Custom(_) | Op::Softmax(_) | Op::Check(..)
                )
            };
            let mut ids: Vec<NodeId> = graph
                .iter()
                .filter(|(id, node)| needed[id.index()] && is_heavy(node))
                .map(|(id, _)| id)
                .collect();
            ids.extend(
                graph
                    .iter()
                    .filter(|(id, node)| needed[id.index()] && matches!(node.op, Op::Custom(_) | Op::MatMul))
                    .flat_map(|(_, node)| node.inputs.clone()),
            );
            let probe = Graph {
                outputs: ids
                    .iter()
                    .enumerate()
                    .map(|(nth, &id)| (Role::Result(nth), id))
                    .collect(),
                ..graph.clone()
            };
            let placed = zellige_lowering::compile(&probe, &self.settings, zellige_native::evaluate)?.placed;
            if let Ok(mut probe) = Executable::new(placed) {
                for (id, data) in ids.into_iter().zip(probe.run(inputs, &own, options)?.outputs) {
                    stored[id.index()] = Some(Tensor::from_buffer(graph[id].ty.clone(), data)?);
                }
            }
        }
        if section > 0 {
            run.report.steps = vec![Default::default(); self.sections[0].2.placed().program().steps().len()];
        }
        Ok(Ran {
            outputs: run.outputs,
            residents,
            report: run.report,
            stored,
        })
    }
}
