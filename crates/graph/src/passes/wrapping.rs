//! `x[index]` counts a negative entry from the end. If another op refuses such entries, the call can only succeed
//! without them. Both ops then take the same keys, which are checked and sorted once.

use std::collections::HashMap;

use zellige_data::Binary;

use super::{Context, Optimized, copy, rewrite_by_id};
use crate::tracer::on_behalf_of;
use crate::{Check, Graph, Node, NodeId, Op, Result, Value};

pub fn remove_index_wrapping(graph: &Graph, context: &Context) -> Result<Optimized> {
    let mut strict: HashMap<Checked, NodeId> = HashMap::new();
    let mut conditions_before = Vec::with_capacity(graph.nodes.len());
    let mut conditions = 0;
    for (id, node) in graph.iter() {
        conditions += usize::from(matches!(node.op, Op::Check(Check::True, _)));
        conditions_before.push(conditions);
        if let Some(checked) = Checked::of(graph, node) {
            strict.entry(checked).or_insert(id);
        }
    }

    rewrite_by_id(graph, context, |id, values| {
        let wrapped = Checked::of(graph, &graph[id])?;
        let index = unwrapped(graph, wrapped.index)?;
        let twin = *strict.get(&Checked { index, ..wrapped })?;
        // A condition between the two may be what keeps negative entries from the later one.
        if conditions_before[twin.index()] > conditions_before[id.index()] {
            return None;
        }
        tracing::trace!("Removing the wrapping of an index: {}", graph[id]);
        let keys = on_behalf_of(graph[twin].origin, || ahead_of_time(graph, twin, values));
        Some(keys.reshape(&graph[id].ty.shape))
    })
}

/// The value of a node that the rewrite may not have reached.
fn ahead_of_time(graph: &Graph, id: NodeId, values: &[Value]) -> Value {
    values.get(id.index()).copied().unwrap_or_else(|| {
        let node = &graph[id];
        let inputs: Vec<Value> = (node.inputs.iter())
            .map(|&input| ahead_of_time(graph, input, values))
            .collect();
        copy(node, &inputs)
    })
}

/// A check that the live entries of an index are in `0..limit`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Checked {
    index: NodeId,
    alive: Option<NodeId>,
    limit: usize,
}

impl Checked {
    fn of(graph: &Graph, node: &Node) -> Option<Self> {
        let Op::Check(
            Check::Index {
                limit,
                sorted: false,
                allows_skip,
            },
            _,
        ) = node.op
        else {
            return None;
        };
        let keys = graph.unreshaped(node.inputs[0]);
        if !allows_skip {
            return Some(Self {
                index: keys,
                alive: None,
                limit,
            });
        }
        // A dead entry becomes -1, and so a live -1 must become another number that is refused.
        let [alive, live, dead] = graph.operands(keys, &Op::Select)?;
        let [is_skip, refused, index] = graph.operands(live, &Op::Select)?;
        let [compared, skip] = graph.operands(is_skip, &Op::Binary(Binary::Eq))?;
        let is_strict = compared == index
            && [dead, skip].map(|number| graph.filling(number)) == [Some(-1.0); 2]
            && graph.filling(refused)? < -1.0;
        is_strict.then_some(Self {
            index,
            alive: Some(alive),
            limit,
        })
    }
}

/// `index`, if a node is that wherever it is not negative.
fn unwrapped(graph: &Graph, wrapped: NodeId) -> Option<NodeId> {
    let [is_negative, _, index] = graph.operands(wrapped, &Op::Select)?;
    let [compared, zero] = graph.operands(is_negative, &Op::Binary(Binary::Lt))?;
    (compared == index && graph.filling(zero)? == 0.0).then_some(index)
}
