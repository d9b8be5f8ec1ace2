//! Who reads each node, which decides what may be fused.

use zellige_data::{Binary, Reduction};
use zellige_graph::{Graph, NodeId, Op};

#[derive(Clone, Copy, Default)]
struct Read {
    /// The operands and outputs that it is.
    uses: usize,
    /// The nodes that those operands belong to. `x * x` has two uses of `x`, and one user.
    users: usize,
    is_output: bool,
    /// A product or a permutation takes it, in either orientation, or it is a weight that is used in slices.
    is_turned: bool,
    /// It is a sum by an index, and a gather takes it by the same index.
    is_spread: bool,
    /// The ops on segments that have it as their index.
    reductions: usize,
    /// A product or a reduction runs between it and a node that reads it.
    is_late: bool,
    /// It is a part of one op that adds a multiple of one tensor to another, but not the result.
    is_within_scaled_add: bool,
}

pub struct Readers(Vec<Read>);

/// If a node ends an op that is `a ± b * number` in floats, the op's earlier nodes. It may widen and round.
fn parts_of_scaled_add(graph: &Graph, last: NodeId) -> Option<Vec<NodeId>> {
    let is_own = |id: &NodeId| graph[*id].origin == graph[last].origin && graph[*id].ty.dtype.is_float();
    let is_cast = |id: &NodeId| graph[*id].op == Op::Cast && is_own(id);
    let sum = if is_cast(&last) { graph[last].inputs[0] } else { last };
    let (Op::Binary(Binary::Add | Binary::Sub), &[a, product]) = (&graph[sum].op, &graph[sum].inputs[..]) else {
        return None;
    };
    let (Op::Binary(Binary::Mul), &[b, factor]) = (&graph[product].op, &graph[product].inputs[..]) else {
        return None;
    };
    let is_number = graph[factor].op == Op::Expand && graph[graph[factor].inputs[0]].ty.elements() == 1;
    let parts = [a, b].into_iter().filter(is_cast).chain([product, sum]);
    (is_number && [product, sum].iter().all(is_own)).then(|| parts.filter(|&part| part != last).collect())
}

fn is_turned_state(graph: &Graph, id: NodeId) -> bool {
    matches!(graph[id].op, Op::Permute(_)) && matches!(graph[graph[id].inputs[0]].op, Op::State(_))
}

impl Readers {
    pub fn of(graph: &Graph) -> Self {
        let mut reads = vec![Read::default(); graph.nodes.len()];
        let mut latest_user = vec![None; graph.nodes.len()];
        let mut latest_work = None;
        for (id, node) in graph.iter() {
            for input in &node.inputs {
                let read = &mut reads[input.index()];
                read.is_late |= latest_work > Some(*input);
                read.uses += 1;
                read.users += usize::from(latest_user[input.index()].replace(id) != Some(id));
                read.is_turned |= matches!(node.op, Op::MatMul | Op::Convolve(_) | Op::Permute(_))
                    || matches!(node.op, Op::Slice(..)) && is_turned_state(graph, *input);
            }
            if matches!(node.op, Op::MatMul | Op::Convolve(_) | Op::Reduce(..)) {
                latest_work = Some(id);
            }
            for part in parts_of_scaled_add(graph, id).into_iter().flatten() {
                reads[part.index()].is_within_scaled_add = true;
            }
            match (&node.op, &node.inputs[..]) {
                (Op::Gather(_), &[table, index]) => {
                    let sum = &graph[table];
                    let is_sum = matches!(sum.op, Op::Reduce(Reduction::Sum, _)) && sum.ty.dtype.is_float();
                    reads[table.index()].is_spread |= is_sum && sum.inputs.get(1) == Some(&index);
                }
                (Op::Reduce(..) | Op::Softmax(_) | Op::LogSoftmax(_), &[_, index]) => {
                    reads[index.index()].reductions += 1
                }
                _ => {}
            }
        }
        for (_, id) in &graph.outputs {
            reads[id.index()].uses += 1;
            reads[id.index()].is_output = true;
        }
        Self(reads)
    }

    pub fn uses(&self) -> Vec<usize> {
        self.0.iter().map(|read| read.uses).collect()
    }

    /// Whether the node's formula would be evaluated only once, by the one node that reads it.
    pub fn has_one_user(&self, id: NodeId) -> bool {
        let read = self.0[id.index()];
        read.users <= 1 && !read.is_output
    }

    /// Whether its operands would have to outlive other work, if its reader evaluated it.
    pub fn is_read_late(&self, id: NodeId) -> bool {
        self.0[id.index()].is_late
    }

    /// Whether several nodes would each pay to transpose it.
    pub fn is_read_often(&self, id: NodeId) -> bool {
        let read = self.0[id.index()];
        read.users > 1 && !read.is_turned
    }

    /// Whether it is a sum that only goes back to its own members, so that it needs no row for each segment.
    pub fn is_only_spread(&self, id: NodeId) -> bool {
        self.0[id.index()].is_spread && self.has_one_user(id)
    }

    pub fn is_within_scaled_add(&self, id: NodeId) -> bool {
        self.0[id.index()].is_within_scaled_add
    }

    pub fn reductions(&self, index: NodeId) -> usize {
        self.0[index.index()].reductions
    }
}
