//! Numbers the nodes of a constant graph so that neighbours lie together, and keeps tensors in that order from layer
//! to layer.

mod bisect;
mod reorder;

use std::collections::BTreeMap;

use super::{Context, Optimized, rewrite_by_id};
use crate::{Graph, Node, Op, Result};
use reorder::{Order, Reordering};

/// Smaller parts have too few edges within them.
const LEAST_PART: usize = 4;
/// A node's row is moved about this many times to bring tensors into the order and back.
const MOVES_OF_A_NODE: usize = 2;

/// The keys of an indexed op, and the rows that they name, if the keys are a constant.
fn constant_keys<'g>(graph: &'g Graph, node: &Node) -> Option<(&'g [i32], usize)> {
    let (index, by) = node.index()?;
    match &graph[index].op {
        Op::Constant(keys) => Some((keys.buffer().elements(), by.size)),
        _ => None,
    }
}

/// The ops whose keys have one length and name one number of rows.
#[derive(Default)]
struct Edges<'g> {
    /// The keys of the first op that combines rows.
    targets: Option<&'g [i32]>,
    /// Those of each gather.
    gathered: Vec<&'g [i32]>,
    elements: usize,
}

impl<'g> Edges<'g> {
    /// By their numbers of nodes and of edges.
    fn all(graph: &'g Graph) -> BTreeMap<[usize; 2], Self> {
        let mut all = BTreeMap::<_, Self>::new();
        for (_, node) in graph.iter() {
            let Some((keys, nodes)) = constant_keys(graph, node) else {
                continue;
            };
            let edges = all.entry([nodes, keys.len()]).or_default();
            if let Op::Gather(_) = node.op {
                edges.gathered.push(keys);
                edges.elements += node.ty.elements();
            } else {
                edges.targets.get_or_insert(keys);
            }
        }
        all
    }

    /// The source and the target of each edge, if the keys have both.
    fn ends(&self) -> Option<impl Iterator<Item = [usize; 2]> + Clone + use<'g>> {
        let targets = self.targets?;
        let sources = *self.gathered.iter().find(|&&keys| keys != targets)?;
        let pairs = sources.iter().zip(targets).filter(|&(&from, &to)| from >= 0 && to >= 0);
        Some(pairs.map(|(&from, &to)| [from as usize, to as usize]))
    }
}

/// The rows that parts need from other parts, if each has the edges that end in it.
fn foreign_rows(edges: impl Iterator<Item = [usize; 2]>, part_of: impl Fn(usize) -> usize) -> usize {
    let foreign = edges.filter(|&[from, to]| part_of(from) != part_of(to));
    let mut needs: Vec<_> = foreign.map(|[from, to]| [part_of(to) as u32, from as u32]).collect();
    needs.sort_unstable();
    needs.dedup();
    needs.len()
}

/// A better order for the nodes, if that saves more rows than it moves.
fn node_order(nodes: usize, edges: &Edges<'_>, parts: usize) -> Option<Order> {
    let size = Some(nodes.div_ceil(parts)).filter(|&size| (LEAST_PART..nodes).contains(&size))?;
    let ends = edges.ends()?;
    let is_worthwhile = |saved: usize| saved * edges.gathered.len() > MOVES_OF_A_NODE * nodes;
    let before = Some(foreign_rows(ends.clone(), |node| node / size)).filter(|&rows| is_worthwhile(rows))?;
    let order = Order::new(bisect::partition(nodes, ends.clone(), size)?);
    let after = foreign_rows(ends, |node| order.place_of(node as i32) as usize / size);
    tracing::trace!("A partition of {nodes} nodes needs {after} rows from other parts, and their own order {before}");
    (2 * after < before && is_worthwhile(before - after)).then_some(order)
}

pub fn may_apply(graph: &Graph, context: &Context) -> bool {
    let is_large =
        |node: &Node| constant_keys(graph, node).is_some_and(|(_, rows)| rows.div_ceil(context.parts) >= LEAST_PART);
    context.passes.partition_graphs && graph.nodes.iter().any(is_large)
}

pub fn run(graph: &Graph, context: &Context) -> Result<Optimized> {
    let all = Edges::all(graph);
    let busiest = all.iter().max_by_key(|(_, edges)| edges.elements);
    let Some(nodes) = busiest.and_then(|(&[nodes, _], edges)| node_order(nodes, edges, context.parts)) else {
        return rewrite_by_id(graph, context, |_, _| None);
    };
    tracing::trace!("Partitioning a constant graph of {} nodes", nodes.len());
    let by_target = |(&[rows, _], edges): (&[usize; 2], &Edges<'_>)| {
        let targets = edges.targets.filter(|_| rows == nodes.len())?;
        let mut order: Vec<u32> = (0..targets.len() as u32).collect();
        order.sort_by_key(|&edge| nodes.place_of(targets[edge as usize]));
        Some(Order::new(order))
    };
    let edges = all.iter().filter_map(by_target).collect();
    let mut reordering = Reordering::new(graph, nodes, edges);
    rewrite_by_id(graph, context, |id, values| reordering.replace(id, values))
}
