//! Rewrites for an index that names one position in each line, as the labels of `cross_entropy` do.

use zellige_data::{Binary, DType, Numerics, Reduction};

use super::{Context, Optimized, rewrite};
use crate::ops::groups::Groups;
use crate::ops::{positions, where_};
use crate::{Graph, Grouping, Op, Result, Value};

/// A line and its label lie on one tile, so a comparison finds the position, and no element travels by an index.
pub fn compare_labels(graph: &Graph, context: &Context) -> Result<Optimized> {
    rewrite(graph, context, |node, inputs| {
        let (Op::Gather(by) | Op::Reduce(Reduction::Sum, by)) = node.op else {
            return None;
        };
        let &[src, labels] = inputs else { return None };
        let is_gather = matches!(node.op, Op::Gather(_));
        let picked = if is_gather { node.ty.shape.clone() } else { src.shape() };
        let has_label_for_each_line = picked[by.axis] == 1 && labels.shape() == picked && labels.ty().elements() > 1;
        let survives_a_sum = match src.dtype() {
            DType::F16 => graph.numerics == Numerics::default(),
            dtype => Reduction::Sum.takes(dtype),
        };
        if !has_label_for_each_line || !survives_a_sum || labels.is_constant() {
            return None;
        }
        tracing::trace!("Comparing labels in place of an index: {node}");
        let lines = if is_gather { src.shape() } else { node.ty.shape.clone() };
        let at_labels = |src| where_(labels.eq(positions(&lines, by.axis)), src, 0);
        Some(match is_gather {
            true => src.widened(|src| Groups::whole(by.axis, lines.clone()).reduce(Reduction::Sum, at_labels(src))),
            false => at_labels(src),
        })
    })
}

/// The gradient of a log-softmax sums each line of the gradient that it is given. If that is one number at the line's
/// label, the sum is that number, and the whole gradient is one elementwise formula.
pub fn skip_one_hot_sums(graph: &Graph, context: &Context) -> Result<Optimized> {
    rewrite(graph, context, |node, inputs| {
        let (&Op::Reduce(Reduction::Sum, by), &[lines]) = (&node.op, inputs) else {
            return None;
        };
        let sum = one_hot_sum(lines, by)?;
        tracing::trace!("Removing the sum of a one-hot line: {node}");
        Some(sum.expand(&node.ty.shape))
    })
}

fn one_hot_sum(lines: Value, Grouping { axis, .. }: Grouping) -> Option<Value> {
    let len = lines.shape()[axis];
    let is_one_a_line = |value: Value| value.shape()[axis] == 1;
    let [is_label, share, elsewhere] = lines.operands(&Op::Select)?;
    let [labels, classes] = is_label.operands(&Op::Binary(Binary::Eq))?.map(Value::unexpanded);
    let share = share.unexpanded();
    let lists_classes = classes.shape()[axis] == len && classes.ty().elements() == len && classes.counts_up();
    let is_one_hot = lists_classes && is_one_a_line(labels) && is_one_a_line(share) && elsewhere.filling() == Some(0.0);
    is_one_hot.then(|| where_(labels.ge(0) & labels.lt(len as i64), share, 0))
}
