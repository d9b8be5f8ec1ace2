//! Writes composite reductions in terms of sums, maxima and gathers, where they cannot or should not be fused.

use zellige_data::Reduction;

use super::{Context, Optimized, rewrite};
use crate::ops::groups::Groups;
use crate::ops::where_;
use crate::{Graph, Op, Result, Value};

pub fn run(graph: &Graph, context: &Context) -> Result<Optimized> {
    rewrite(graph, context, |node, inputs| {
        let (Op::Reduce(_, by) | Op::Softmax(by) | Op::LogSoftmax(by)) = node.op else {
            return None;
        };
        let (src, groups) = (inputs[0], Groups::of(by, inputs, inputs[0]));
        let members_meet = context.sorts_at_run_time
            || groups
                .index
                .is_none_or(|index| matches!(index.node().op, Op::Constant(_)));
        if context.passes.fuse_composites && members_meet {
            return None;
        }
        let sum = |members: Value| groups.reduce(Reduction::Sum, members);
        let mean = |members: Value| sum(members) / groups.count().maximum(1).cast(src.dtype());
        let shifted = || src - groups.spread(groups.reduce(Reduction::Max, src));
        let parts = match node.op {
            Op::Softmax(_) => {
                let weights = shifted().exp();
                groups.covered(weights / groups.spread(sum(weights)))
            }
            Op::LogSoftmax(_) => {
                let shifted = shifted();
                groups.covered(shifted - groups.spread(sum(shifted.exp())).log())
            }
            Op::Reduce(Reduction::Mean, _) => mean(src),
            Op::Reduce(Reduction::LogSumExp, _) => {
                let (max, sum) = (groups.reduce(Reduction::Max, src), sum(shifted().exp()));
                where_(max.is_finite() & sum.gt(0.0), max + sum.log(), max)
            }
            Op::Reduce(Reduction::Std { unbiased }, _) => {
                (sum(groups.deviations(src, mean).square()) / groups.degrees_of_freedom(unbiased, src.dtype())).sqrt()
            }
            _ => return None,
        };
        tracing::trace!("Decomposing node: {node}");
        Some(parts)
    })
}
