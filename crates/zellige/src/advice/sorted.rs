//! The remedy of sorting an index on the host, and telling its scatter so.

use zellige_data::with_element;
use zellige_graph::{Check, NodeId, Op, Source};

use super::{Trial, reading};
use crate::{Graph, Tensor};

/// A scatter whose index is an input, or one row of an input.
#[derive(Clone, Debug, PartialEq)]
pub struct Sorting {
    /// The line that calls the scatter.
    pub source: Source,
    pub input: usize,
    /// The check of the index.
    check: NodeId,
    /// Where the index starts in the input.
    offset: usize,
}

/// The first node that a chain of views is taken of, and those views from the last to the first.
fn through_views(graph: &Graph, mut id: NodeId) -> (NodeId, Vec<NodeId>) {
    let mut views = Vec::new();
    while graph[id].op.is_view() {
        views.push(id);
        id = graph[id].inputs[0];
    }
    (id, views)
}

impl Sorting {
    /// For the largest scatter that the user calls. One within a named scope is most often a layer's.
    pub fn find(graph: &Graph) -> Option<Self> {
        let is_the_users = |id: &NodeId| {
            let origin = &graph.origins[graph[*id].origin];
            let has_twin = ["scatter", "scatter_sum", "scatter_add", "scatter_mean"].contains(&&*origin.op);
            matches!(graph[*id].op, Op::Reduce(..)) && has_twin && origin.label.is_empty() && !origin.backward
        };
        let scatters = graph.iter().map(|(id, _)| id).filter(is_the_users);
        let found = scatters.filter_map(|id| Some((Self::of(graph, id)?, reading::moved(graph, &graph[id]))));
        found.max_by_key(|&(_, elements)| elements).map(|(sorting, _)| sorting)
    }

    fn of(graph: &Graph, scatter: NodeId) -> Option<Self> {
        let (index, _) = graph[scatter]
            .index()
            .filter(|(_, by)| by.axis == 0 && !by.sorted && !by.partial)?;
        let (check, _) = through_views(graph, index);
        let (base, views) = through_views(graph, *graph[check].inputs.first()?);
        let (Op::Check(Check::Index { .. }, _), &Op::Input(input)) = (&graph[check].op, &graph[base].op) else {
            return None;
        };
        let whole = crate::Layout::dense(&graph[base].ty.shape);
        let view = views
            .iter()
            .rev()
            .try_fold(whole, |view, &id| graph[id].op.view(&view, &graph[id].ty.shape))?;
        let is_one_row = view.is_contiguous() && graph[base].ty.shape.last() == Some(&view.len());
        is_one_row.then(|| Self {
            source: graph.origins[graph[scatter].origin].source.clone(),
            input,
            check,
            offset: view.offset,
        })
    }

    /// The other inputs keep their order, which changes the results and not the cycles.
    pub fn applied(&self, trial: &Trial) -> Option<Trial> {
        let mut trial = trial.clone();
        let index = &mut trial.inputs.as_mut()?[self.input];
        *index = self.sorted(index);
        let graph = &mut trial.traced.graph;
        let has_the_index = |&id: &NodeId| {
            graph[id]
                .index()
                .is_some_and(|(index, _)| through_views(graph, index).0 == self.check)
        };
        let users: Vec<NodeId> = graph.iter().map(|(id, _)| id).filter(has_the_index).collect();
        for id in users.into_iter().chain([self.check]) {
            match &mut graph.nodes[id.index()].op {
                Op::Gather(by) | Op::Reduce(_, by) => by.sorted = true,
                Op::Check(Check::Index { sorted, .. }, _) => *sorted = true,
                _ => return None,
            }
        }
        Some(trial)
    }

    /// The input with every row in the order of the index.
    fn sorted(&self, input: &Tensor) -> Tensor {
        let len = input.shape()[input.shape().len() - 1];
        let keys = &input.to_vec::<i64>()[self.offset..][..len];
        let mut order: Vec<usize> = (0..len).collect();
        order.sort_by_key(|&position| keys[position]);
        with_element!(input.dtype(), T => {
            let elements = input.buffer().elements::<T>();
            Tensor::from_fn(input.shape(), |at| elements[at - at % len + order[at % len]])
        })
    }
}
