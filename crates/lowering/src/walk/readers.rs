//! Who reads each node, which decides what may be fused.

use zellige_data::Reduction;
use zellige_graph::{Graph, NodeId, Op};

#[derive(Clone, Copy, Default)]
struct Read {
    /// The operands and outputs that it is.
    uses: usize,
    /// The nodes that those operands belong to. `x * x` has two uses of `x`, and one user.
    users: usize,
    is_output: bool,
    /// A product or a permutation takes it, in either orientation.
    is_turned: bool,
    /// It is a sum by an index, and a gather takes it by the same index.
    is_spread: bool,
    /// The ops on segments that have it as their index.
    reductions: usize,
    /// A product or a reduction runs between it and a node that reads it.
    is_late: bool,
}

pub struct Readers(Vec<Read>);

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
                read.is_turned |= matches!(node.op, Op::MatMul | Op::Permute(_));
            }
            if matches!(node.op, Op::MatMul | Op::Reduce(..)) {
                latest_work = Some(id);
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

    pub fn reductions(&self, index: NodeId) -> usize {
        self.0[index.index()].reductions
    }
}
