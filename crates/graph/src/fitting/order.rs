//! Runs each node only once an output needs it, and finishes the outputs that can be had soonest first.
//!
//! In a training step that updates each weight as soon as its gradient is whole, so the gradients are never all live.

use super::{bases, reached, replayed};
use crate::passes::Optimized;
use crate::{Graph, NodeId, Op, Role};

/// The graph in an order that keeps less live.
pub fn ordered(graph: &Graph) -> Optimized {
    let depths = depths(graph);
    let mut goals = goals(graph);
    // A loss or a metric that waited would keep its activations through the backward pass.
    let follows_gradient = following_gradients(graph);
    goals.sort_by_key(|goal| {
        (
            goal.iter().any(|id| follows_gradient[id.index()]),
            depths[goal[0].index()],
        )
    });
    let mut is_done = vec![false; graph.nodes.len()];
    let mut take = |id: NodeId| !std::mem::replace(&mut is_done[id.index()], true);
    let schedule: Vec<NodeId> = goals.iter().flat_map(|goal| reached(graph, goal, &mut take)).collect();
    replayed(graph, &schedule)
}

fn following_gradients(graph: &Graph) -> Vec<bool> {
    let mut follows: Vec<bool> = Vec::with_capacity(graph.nodes.len());
    for node in &graph.nodes {
        follows.push(graph.origins[node.origin].backward || node.inputs.iter().any(|input| follows[input.index()]));
    }
    follows
}

/// For each node, the most products and reductions on a path to it. Other nodes do not count, so the new values of a
/// weight and of its optimiser state are equally deep.
fn depths(graph: &Graph) -> Vec<usize> {
    let mut depths: Vec<usize> = Vec::with_capacity(graph.nodes.len());
    for node in &graph.nodes {
        let deepest = node.inputs.iter().map(|input| depths[input.index()]).max();
        depths
            .push(deepest.unwrap_or(0) + usize::from(matches!(node.op, Op::MatMul | Op::Convolve(_) | Op::Reduce(..))));
    }
    depths
}

/// Each root, followed by the nodes that should run with it. A state's new value can only be written over the old one
/// if every reader of that has run.
fn goals(graph: &Graph) -> Vec<Vec<NodeId>> {
    let bases = bases(graph);
    let mut readers = vec![Vec::new(); graph.states.len()];
    for (id, node) in graph.iter() {
        for base in node.inputs.iter().map(|input| &graph[bases[input.index()]]) {
            if let (Op::State(state), 2..) = (&base.op, base.ty.elements()) {
                readers[*state].push(id);
            }
        }
    }
    let mut goals: Vec<Vec<NodeId>> = graph.roots().map(|root| vec![root]).collect();
    for (goal, (role, _)) in goals.iter_mut().zip(&graph.outputs) {
        if let &Role::State(state) = role {
            goal.append(&mut readers[state]);
        }
    }
    goals
}
