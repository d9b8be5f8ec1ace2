//! Rewrites that make a graph need less memory at once. They take a graph after its [passes](crate::passes), and
//! change its values by no more than another order of summing.
//!
//! Nodes run in the order of the graph. Another order, and recomputation, are both a *schedule*: a list of nodes, in
//! which one may come again. Each reads the latest copies of its inputs.

mod chips;
mod live;
mod offload;
mod order;
mod recompute;
mod slices;
mod streamable;

use std::collections::HashMap;
use std::sync::Arc;

pub use chips::Chips;
pub use live::{live_bytes, peak_bytes};
pub use offload::{Move, offloaded};
pub use order::ordered;
pub use recompute::{Recomputed, checkpointed, recomputation_checkpoint, recomputed};
pub use slices::sliced;
pub use streamable::streamable;

use crate::passes::Optimized;
use crate::{Graph, Node, NodeId, Origin};

/// For each node, the one whose memory it has, which is itself unless it is a view.
fn bases(graph: &Graph) -> Vec<NodeId> {
    let mut bases: Vec<NodeId> = Vec::with_capacity(graph.nodes.len());
    for (id, node) in graph.iter() {
        bases.push(if node.op.is_view() {
            bases[node.inputs[0].index()]
        } else {
            id
        });
    }
    bases
}

/// The graph that runs a schedule. No node stands for one that comes twice, since its copies may round differently.
fn replayed(graph: &Graph, schedule: &[NodeId]) -> Optimized {
    let mut replay = graph.without_nodes();
    let mut latest: Vec<Option<NodeId>> = vec![None; graph.nodes.len()];
    let mut node_of = latest.clone();
    let copy_of = |latest: &[Option<NodeId>], id: &NodeId| latest[id.index()].expect("a node follows its inputs");
    let mut repeated_origins = HashMap::new();
    let mut backward = false;
    for &id in schedule {
        let inputs = graph[id].inputs.iter().map(|input| copy_of(&latest, input)).collect();
        let mut origin = graph[id].origin;
        let call = &graph.origins[origin];
        backward |= call.backward;
        if latest[id.index()].is_some() {
            origin = *repeated_origins.entry(origin).or_insert_with(|| {
                let op = format!("recomputed {}", call.op).into();
                Arc::make_mut(&mut replay.origins).push(Origin {
                    op,
                    backward,
                    ..call.clone()
                });
                replay.origins.len() - 1
            });
        }
        let copy = NodeId(replay.nodes.len() as u32);
        replay.nodes.push(Node {
            inputs,
            origin,
            ..graph[id].clone()
        });
        node_of[id.index()] = latest[id.index()].replace(copy).is_none().then_some(copy);
    }
    replay.outputs = graph
        .outputs
        .iter()
        .map(|(role, id)| (role.clone(), copy_of(&latest, id)))
        .collect();
    Optimized { graph: replay, node_of }
}

/// The nodes that `wanted` depend on, themselves included, in the graph's order. The search stops at each node that
/// `take` refuses, and `take` must refuse a node that it has taken before.
fn reached(graph: &Graph, wanted: &[NodeId], mut take: impl FnMut(NodeId) -> bool) -> Vec<NodeId> {
    let mut found = Vec::new();
    let mut pending = wanted.to_vec();
    while let Some(id) = pending.pop() {
        if take(id) {
            found.push(id);
            pending.extend(&graph[id].inputs);
        }
    }
    found.sort_unstable();
    found
}
