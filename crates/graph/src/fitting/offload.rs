//! Keeps activations in streaming memory between the forward and the backward pass.
//!
//! Each move is a node that changes no value, and whose origin says which way it goes.

use std::iter::successors;
use std::sync::Arc;

use super::bases;
use crate::passes::Optimized;
use crate::{Graph, Node, NodeId, Op, Origin};

/// A way between the tiles and streaming memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Move {
    /// Off the chip.
    Out,
    /// Back to the tiles that the tensor came from.
    In,
}

impl Move {
    fn op(self) -> &'static str {
        match self {
            Self::Out => "move to streaming memory",
            Self::In => "fetch from streaming memory",
        }
    }
}

impl Graph {
    /// The move that a node of an [`offloaded`] graph makes, if it is one.
    pub fn move_of(&self, node: &Node) -> Option<Move> {
        let is_made = |way: &Move| node.op == Op::Detach && &*self.origins[node.origin].op == way.op();
        [Move::Out, Move::In].into_iter().find(is_made)
    }

    fn append(&mut self, node: Node) -> NodeId {
        self.nodes.push(node);
        NodeId(self.nodes.len() as u32 - 1)
    }

    /// The move is put down to the call `beside`, and so is in its stage and pass.
    fn append_move(&mut self, way: Move, moved: NodeId, beside: usize) -> NodeId {
        let origin = Origin {
            op: way.op().into(),
            ..self.origins[beside].clone()
        };
        Arc::make_mut(&mut self.origins).push(origin);
        self.append(Node {
            op: Op::Detach,
            result: 0,
            inputs: vec![moved],
            ty: self[moved].ty.clone(),
            origin: self.origins.len() - 1,
        })
    }
}

/// The graph in which each activation of at least `least` elements that the backward pass reads leaves the chip once it
/// is made, and returns for its first reader there. There is none without a backward pass.
pub fn offloaded(graph: &Graph, least: usize) -> Option<Optimized> {
    let turn = graph
        .nodes
        .iter()
        .position(|node| graph.origins[node.origin].backward)?;
    let bases = bases(graph);
    let mut leaves = vec![false; graph.nodes.len()];
    for input in graph.nodes[turn..].iter().flat_map(|node| &node.inputs) {
        let base = bases[input.index()];
        let node = &graph[base];
        let is_given = matches!(node.op, Op::State(_) | Op::Constant(_));
        // An index would lose its sorted order.
        let may_leave = !is_given && !node.ty.dtype.is_integer() && node.ty.elements() >= least.max(2);
        leaves[base.index()] = base.index() < turn && may_leave;
    }
    graph.roots().for_each(|id| leaves[bases[id.index()].index()] = false);

    let mut new = graph.without_nodes();
    let mut latest: Vec<NodeId> = Vec::with_capacity(graph.nodes.len());
    let mut node_of = Vec::with_capacity(graph.nodes.len());
    let mut outside = vec![None; graph.nodes.len()];
    let mut is_back = vec![false; turn];
    let copy = |node: &Node, latest: &[NodeId]| Node {
        inputs: node.inputs.iter().map(|input| latest[input.index()]).collect(),
        ..node.clone()
    };
    for (id, node) in graph.iter() {
        let mut returning = Vec::new();
        for &input in node.inputs.iter().filter(|_| id.index() >= turn) {
            // A view that the forward pass took is taken again.
            let views = successors(Some(input), |&view| {
                graph[view].op.is_view().then(|| graph[view].inputs[0])
            });
            let away = views.filter(|read| read.index() < turn && leaves[bases[read.index()].index()]);
            returning.extend(away.filter(|read| !std::mem::replace(&mut is_back[read.index()], true)));
        }
        returning.sort_unstable();
        for read in returning {
            latest[read.index()] = match outside[read.index()] {
                Some(away) => new.append_move(Move::In, away, node.origin),
                None => new.append(Node {
                    origin: node.origin,
                    ..copy(&graph[read], &latest)
                }),
            };
        }
        let own = new.append(copy(node, &latest));
        latest.push(own);
        node_of.push(Some(own));
        outside[id.index()] = leaves[id.index()].then(|| new.append_move(Move::Out, own, node.origin));
    }
    let outputs = graph
        .outputs
        .iter()
        .map(|(role, id)| (role.clone(), latest[id.index()]));
    new.outputs = outputs.collect();
    Some(Optimized { graph: new, node_of })
}
