//! Judges the values that a machine computed for a graph. One walk over the graph follows three tracks.
//!
//! - The local track evaluates each op on the machine's own values of its inputs, within the bound of that op
//!   alone. Where the machine stored a result, it is compared and then takes the native one's place. So a bound only
//!   grows within a fused group, and is as tight in the last layer as in the first.
//! - The wide track runs the whole graph in f64.
//! - The jittered track runs it in the nodes' own types, and moves each stored result by its local bound. Its
//!   distance from the wide track is how far a correct machine strays, and sets the tolerance of the outputs.
//!
//! The last two take every discrete decision from the first, so a near tie that rounding flips is no fault.

use std::collections::HashMap;

use zellige_data::{Binary, DType};
use zellige_graph::{Graph, Node, NodeId, Op, Result, Tensor};

use crate::bounds::{Bounded, Bounds, Interval, distance, floats, widened};
use crate::elementwise::is_stepped;
use crate::jitter::Jitter;
use crate::walk;

/// What an element was compared with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Against {
    /// Its op alone, on the machine's inputs.
    Op,
    /// The whole graph in f64.
    Whole,
}

/// One element, as the machine and the native evaluator have it.
#[derive(Clone, Copy, Debug)]
pub struct Comparison {
    /// The node that it is in.
    pub node: NodeId,
    /// Its row-major position.
    pub element: usize,
    /// The machine's value.
    pub device: f64,
    /// The native value, not rounded.
    pub native: f64,
    /// The difference that is allowed.
    pub tolerance: f64,
    /// The difference as a share of that. Above 1 is a mismatch.
    pub share: f64,
    /// Where the native value comes from.
    pub against: Against,
}

/// What an audit found.
#[derive(Clone, Debug, Default)]
pub struct Verdict {
    /// The worst element of the first op that fails, or else the one that came nearest to its tolerance.
    pub worst: Option<Comparison>,
    /// The nodes whose decisions differ in f64, and in how many elements.
    pub near_ties: Vec<(NodeId, usize)>,
}

impl Verdict {
    /// The element that is beyond its tolerance, if there is one.
    pub fn mismatch(&self) -> Option<Comparison> {
        self.worst.filter(|worst| worst.share > 1.0)
    }

    fn note(&mut self, comparison: Option<Comparison>) {
        if self
            .mismatch()
            .is_none_or(|mismatch| mismatch.against == Against::Whole)
        {
            let is_worse = |new: &Comparison| {
                new.against == Against::Op && new.share > 1.0 || self.worst.is_none_or(|old| new.share > old.share)
            };
            self.worst = comparison.filter(is_worse).or(self.worst);
        }
    }
}

/// One run of a graph on a machine.
pub struct Evidence<'a> {
    /// The graph as it was traced.
    pub graph: &'a Graph,
    /// Its inputs.
    pub inputs: &'a [&'a Tensor],
    /// Its states before the run.
    pub states: &'a [Tensor],
    /// Each of its outputs, new states included.
    pub outputs: &'a [Tensor],
    /// A node's value, if the machine stored it.
    pub stored: &'a dyn Fn(NodeId) -> Option<Tensor>,
}

impl Evidence<'_> {
    /// Compares the run with the native evaluator.
    pub fn audit(&self) -> Result<Verdict> {
        let mut outputs: HashMap<NodeId, Vec<&Tensor>> = HashMap::new();
        for (&(_, id), tensor) in self.graph.outputs.iter().zip(self.outputs) {
            outputs.entry(id).or_default().push(tensor);
        }
        let mut is_operand = vec![false; self.graph.nodes.len()];
        for input in self.graph.nodes.iter().flat_map(|node| &node.inputs) {
            is_operand[input.index()] = true;
        }
        let mut audit = Audit {
            evidence: self,
            bounds: Bounds {
                graph: self.graph,
                allows_drift: false,
            },
            outputs,
            is_operand,
            jitter: Jitter::FIRST,
            strays: HashMap::new(),
            verdict: Verdict::default(),
        };
        loop {
            walk(self.graph, self.graph.roots(), &[], |id, operands| {
                audit.visit(id, operands)
            })?;
            let verdict = std::mem::take(&mut audit.verdict);
            match (verdict.mismatch().map(|mismatch| mismatch.against), audit.jitter.next()) {
                (Some(Against::Op), _) if !audit.bounds.allows_drift => {}
                (Some(Against::Whole), Some(next)) => audit.jitter = next,
                _ => return Ok(verdict),
            }
            audit.bounds.allows_drift = true;
        }
    }
}

#[derive(Clone)]
struct Tracks {
    local: Bounded,
    /// Nothing while both tracks equal the local one, so that they cost nothing until an op rounds.
    whole: Option<Whole>,
}

#[derive(Clone)]
struct Whole {
    wide: Tensor,
    jittered: Tensor,
}

fn track<'a>(operands: &[&'a Tracks], pick: fn(&Whole) -> &Tensor) -> Vec<&'a Tensor> {
    operands
        .iter()
        .map(|tracks| tracks.whole.as_ref().map_or(&tracks.local.value, pick))
        .collect()
}

struct Audit<'a> {
    evidence: &'a Evidence<'a>,
    bounds: Bounds<'a>,
    outputs: HashMap<NodeId, Vec<&'a Tensor>>,
    is_operand: Vec<bool>,
    jitter: Jitter,
    /// For each output, how far from the wide track the jittered runs so far allow it to be.
    strays: HashMap<NodeId, f64>,
    verdict: Verdict,
}

impl Audit<'_> {
    fn visit(&mut self, id: NodeId, operands: &[&Tracks]) -> Result<Tracks> {
        let node = &self.evidence.graph[id];
        let locals: Vec<&Bounded> = operands.iter().map(|tracks| &tracks.local).collect();
        let expected = match node.op {
            Op::Input(position) => Bounded::exact(self.evidence.inputs[position].clone()),
            Op::State(position) => Bounded::exact(self.evidence.states[position].clone()),
            _ => self.bounds.evaluate(node, &locals)?,
        };
        let returned = self.outputs.get(&id).cloned().unwrap_or_default();
        let observed: Vec<Tensor> = match returned[..] {
            [] if node.inputs.is_empty() || node.op == Op::Expand => Vec::new(),
            [] => (self.evidence.stored)(id).into_iter().collect(),
            _ => returned.iter().copied().cloned().collect(),
        };
        for device in &observed {
            self.verdict.note(compare(id, device, &expected, Against::Op));
        }
        let local = observed
            .first()
            .cloned()
            .map_or_else(|| expected.clone(), Bounded::exact);

        let has_parted = operands.iter().any(|tracks| tracks.whole.is_some());
        if is_decision(node) {
            // A user's op may refuse inputs that the machine never had.
            let wide = has_parted.then(|| self.bounds.unrounded(node, &track(operands, |whole| &whole.wide)).ok());
            let exact = wide.flatten().or(expected.slack.map(|_| expected.value));
            // A remainder differs by its rounding too, which is no flip.
            if let Some(exact) = exact.filter(|_| node.op != Op::Binary(Binary::Rem)) {
                self.count_near_ties(id, &exact, &local.value);
            }
            return Ok(Tracks { local, whole: None });
        }
        if !has_parted && (expected.slack.is_none() || !self.is_operand[id.index()]) {
            return Ok(Tracks { local, whole: None });
        }
        let unrounded = if has_parted {
            self.unrounded(node, operands)?
        } else {
            Whole::of(&expected.value)
        };
        let whole = self.settle(id, &unrounded, &expected, &local, !observed.is_empty());
        for device in returned {
            self.compare_whole(id, device, &whole, &expected);
        }
        Ok(Tracks {
            local,
            whole: Some(whole),
        })
    }

    fn unrounded(&self, node: &Node, operands: &[&Tracks]) -> Result<Whole> {
        let evaluate = |pick| {
            let inputs = track(operands, pick);
            match node.op {
                Op::Check(..) => Ok(widened(inputs[0])),
                _ => self.bounds.unrounded(node, &inputs),
            }
        };
        Ok(Whole {
            wide: evaluate(|whole| &whole.wide)?,
            jittered: evaluate(|whole| &whole.jittered)?,
        })
    }

    /// Jitters and rounds a result. Whether an element overflows is a decision too, which both tracks follow.
    fn settle(&self, id: NodeId, unrounded: &Whole, expected: &Bounded, local: &Bounded, is_stored: bool) -> Whole {
        let ty = &self.evidence.graph[id].ty;
        let format = self.bounds.format(ty.dtype);
        let (expected, local) = (expected.intervals(), local.intervals());
        let jitter = self.jitter.of(id);
        let followed = |at: usize, own: f64| {
            let local = local.at(at).centre;
            let is_decided =
                format.is_at_limit(local) || format.is_at_limit(own) || expected.at(at).slack.is_infinite();
            if is_decided { local } else { own }
        };
        let moved = |at: usize| if is_stored { jitter(at, expected.at(at)) } else { 0.0 };
        let (wide, jittered) = (floats(&unrounded.wide), floats(&unrounded.jittered));
        Whole {
            wide: Tensor::from_fn(&ty.shape, |at| followed(at, wide[at])),
            jittered: Tensor::from_fn(&ty.shape, |at| followed(at, jittered[at] + moved(at))).cast(ty.dtype),
        }
    }

    fn compare_whole(&mut self, id: NodeId, device: &Tensor, whole: &Whole, expected: &Bounded) {
        let distances = floats(&whole.wide)
            .iter()
            .zip(whole.jittered.to_vec())
            .map(|(&wide, jittered)| self.jitter.margin() * distance(wide, jittered));
        let stray = self.strays.entry(id).or_default();
        *stray = distances.filter(|gap| gap.is_finite()).fold(*stray, f64::max);
        let expected = expected.intervals();
        let allowed = Bounded {
            value: whole.wide.clone(),
            slack: Some(Tensor::from_fn(device.shape(), |at| *stray + expected.at(at).slack)),
        };
        self.verdict.note(compare(id, device, &allowed, Against::Whole));
    }

    fn count_near_ties(&mut self, id: NodeId, exact: &Tensor, decided: &Tensor) {
        let pairs = exact.to_vec().into_iter().zip(decided.to_vec());
        let flips = pairs.filter(|&(exact, decided)| distance(exact, decided) > 0.0).count();
        if flips > 0 {
            self.verdict.near_ties.push((id, flips));
        }
    }
}

impl Whole {
    fn of(value: &Tensor) -> Self {
        Self {
            wide: value.clone(),
            jittered: value.clone(),
        }
    }
}

/// Whether a small change of a node's inputs can change its result by a step.
fn is_decision(node: &Node) -> bool {
    !node.ty.dtype.is_float() || is_stepped(&node.op)
}

/// The element of a tensor that takes the greatest share of its tolerance.
fn compare(node: NodeId, device: &Tensor, expected: &Bounded, against: Against) -> Option<Comparison> {
    let got = device.cast(DType::F64);
    let got = floats(&got);
    let intervals = expected.intervals();
    // Large integers can differ and still round to one float.
    let integers = (device.dtype() == DType::I64).then(|| (device.to_vec::<i64>(), expected.value.to_vec::<i64>()));
    let share = |at: usize| {
        let Interval { centre, slack } = intervals.at(at);
        let gap = match &integers {
            Some((got, want)) => got[at].abs_diff(want[at]) as f64,
            None => distance(got[at], centre),
        };
        if gap == 0.0 || slack.is_infinite() {
            0.0
        } else {
            gap / slack
        }
    };
    let (element, share) = (0..got.len())
        .rev()
        .map(|at| (at, share(at)))
        .max_by(|a, b| a.1.total_cmp(&b.1))?;
    Some(Comparison {
        node,
        element,
        device: got[element],
        native: intervals.at(element).centre,
        tolerance: intervals.at(element).slack,
        share,
        against,
    })
}
