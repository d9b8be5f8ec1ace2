//! The tensor graph.

use std::hash::{Hash, Hasher};
use std::ops::{Index, Range};
use std::sync::Arc;

use zellige_data::{Binary, Layout, Numerics, Reduction, Source, Unary, Windows};

use crate::ops::Custom;
use crate::tiles::Pinned;
use crate::{Block, Guard, Loop, Parameter, Tensor, Type, portable};

/// The position of a node in its graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub struct NodeId(pub(crate) u32);

impl NodeId {
    /// The position as an index into [`Graph::nodes`].
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// How positions along an axis fall into segments.
///
/// The op's second input, if it has one, is a checked i32 index of the same rank, whose axes of size 1 stretch.
/// Without one, the whole axis is one segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct Grouping {
    /// The axis that is grouped.
    pub axis: usize,
    /// The number of segments.
    pub size: usize,
    /// The members of each segment are next to each other.
    pub sorted: bool,
    /// The index may hold -1, for a position in no segment.
    pub partial: bool,
}

/// A rule that every element of an argument must keep.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum Check {
    /// In `0..limit`. The result is i32.
    Index {
        /// One more than the greatest value allowed.
        limit: usize,
        /// Values may not decrease along the last axis.
        sorted: bool,
        /// -1 is allowed too.
        allows_skip: bool,
    },
    /// Neither NaN nor infinite.
    Finite,
    /// A bool that is true.
    True,
}

impl Check {
    /// Completes "the value ..." for a value that breaks the rule.
    pub fn complaint(self, value: f64) -> String {
        match self {
            Self::Finite => "is not finite".into(),
            Self::True => "is false".into(),
            Self::Index { allows_skip: true, .. } if value < -1.0 => "is below -1".into(),
            Self::Index { allows_skip: false, .. } if value < 0.0 => "is negative".into(),
            Self::Index { limit, .. } if value >= limit as f64 => format!("is not below {limit}"),
            Self::Index { .. } => "is less than the entry before it".into(),
        }
    }
}

/// The rows of each point cloud in a batch.
pub type Clouds = Arc<[Range<usize>]>;

/// A search for the nearest points of `x` to each point of `y`, cloud by cloud.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Search {
    /// The clouds that are searched.
    pub x: Clouds,
    /// The queries for each.
    pub y: Clouds,
    /// Neighbours must be strictly nearer than this.
    pub radius: Option<f64>,
}

/// Tracing refuses a radius of NaN.
impl Eq for Search {}

impl Hash for Search {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (&self.x, &self.y).hash(state);
    }
}

/// Which of a convolution's three tensors is computed from the other two.
///
/// The places are `[batch, channels, places]`, the weights `[filters, channels / groups, taps]`, and the windows
/// `[batch, filters, windows]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum Unknown {
    /// From the places and the weights: the convolution itself.
    Windows,
    /// From the windows, and the weights as `[channels, filters / groups, taps]`: the transposed convolution.
    Places,
    /// From the places and the windows.
    Weights,
}

/// A convolution or one of its gradients.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct Convolution {
    /// How the windows slide.
    pub windows: Windows,
    /// The channels and the filters each fall into this many groups, which do not meet.
    pub groups: usize,
    /// What is computed.
    pub unknown: Unknown,
}

impl Convolution {
    /// The type of the result, if the operands suit.
    pub(crate) fn result(&self, a: &Type, b: &Type) -> Option<Type> {
        let (&[batch, channels, a_len], &[rows, columns, b_len]) = (&a.shape[..], &b.shape[..]) else {
            return None;
        };
        let each = |count: usize| (self.groups > 0 && count.is_multiple_of(self.groups)).then(|| count / self.groups);
        let count = Type::new(a.dtype, &self.windows.0.map(|slide| slide.windows)).elements();
        let (places, taps) = (self.windows.places(), self.windows.taps());
        let has_filters = each(rows).is_some() && each(channels) == Some(columns);
        let (suit, lens, shape) = match self.unknown {
            Unknown::Windows => (has_filters, [places, taps], [batch, rows, count]),
            Unknown::Places => (has_filters, [count, taps], [batch, rows, places]),
            Unknown::Weights => (
                rows == batch && each(columns).is_some(),
                [places, count],
                [columns, each(channels)?, taps],
            ),
        };
        (suit && lens == [a_len, b_len] && a.dtype == b.dtype).then(|| Type::new(a.dtype, &shape))
    }
}

/// What a node computes. Sizes that the node's type gives are not repeated here.
#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum Op {
    /// One of the call's inputs.
    Input(usize),
    /// One of [`Graph::states`].
    State(usize),
    /// A tensor known at compile time.
    Constant(Tensor),
    /// 0, 1, 2 and so on.
    Iota,
    /// Random numbers from a seed and this stream number.
    Uniform(u64),
    /// An elementwise function.
    Unary(Unary),
    /// An elementwise function of two tensors of one type.
    Binary(Binary),
    /// The second input where the first is true, and otherwise the third.
    Select,
    /// A change of element type.
    Cast,
    /// The same elements in the same order.
    Reshape,
    /// The same tensor, with no gradient.
    Detach,
    /// The axes in this order.
    Permute(Vec<usize>),
    /// Axes of size 1, repeated.
    Expand,
    /// Evenly spaced positions: the axis, the first position and the step.
    Slice(usize, usize, isize),
    /// Zeros, with the input in the positions of a [`Op::Slice`].
    Unslice(usize, usize, isize),
    /// The inputs one after another along this axis.
    Concat(usize),
    /// `[batch, m, k]` times `[batch, k, n]`.
    MatMul,
    /// A convolution of floats, or one of its gradients.
    Convolve(Arc<Convolution>),
    /// For `[planes, places]`, result 0 is the maximum of each window, and result 1 its i32 place.
    MaxPool(Arc<Windows>),
    /// From a float and an i32 place for each window of each plane, the sum at each place of its windows that name it.
    Unpool(Arc<Windows>),
    /// The input, once it is known to keep a rule, and the name of the argument.
    Check(Check, #[serde(deserialize_with = "portable::name")] portable::Name),
    /// For checked segment bounds along the last axis, the segment of each position, or -1.
    PtrToIndex,
    /// For each position, the value of its segment, or 0.
    Gather(Grouping),
    /// From a matrix of rows, a column of keys and a table, the table with each key's row replaced. Equal keys have
    /// equal rows. Only the passes make it.
    Put,
    /// Each segment as one value. A third input is `out`.
    Reduce(Reduction, Grouping),
    /// The position of each segment's minimum or maximum. A third input is `out`.
    Arg(Reduction, Grouping),
    /// The softmax within each segment.
    Softmax(Grouping),
    /// The logarithm of the softmax within each segment.
    LogSoftmax(Grouping),
    /// The inclusive running sum, product, minimum or maximum along this axis.
    Scan(Reduction, usize),
    /// A stable sort, in which NaN is greatest and -0 equals 0. Result 0 is the values, and result 1 their i64
    /// positions before the sort.
    Sort {
        /// The axis that is sorted.
        axis: usize,
        /// The greatest comes first.
        descending: bool,
    },
    /// This many farthest points from each cloud, given the points and each cloud's first pick.
    Fps(Clouds, Arc<[usize]>),
    /// The nearest neighbours, padded with -1.
    Neighbors(Search),
    /// A graph that runs many times.
    Loop(Loop),
    /// A value within a loop, as the trace around it has it. It means nothing there.
    Placeholder,
    /// A step of a tile program.
    Pinned(Pinned),
    /// An op that a user defined.
    #[serde(skip)]
    Custom(Custom),
}

impl Op {
    /// Whether it checks values, and so must run whether or not its result is used.
    pub fn can_fail(&self) -> bool {
        match self {
            Self::Check(..) => true,
            Self::Loop(region) => region.body.checks().next().is_some(),
            Self::Pinned(step) => step
                .vertex()
                .is_some_and(|vertex| vertex.body.checks().next().is_some()),
            _ => false,
        }
    }

    /// The op that gives the same value, where a check is known to pass.
    pub(crate) fn unchecked(&self) -> Self {
        match self {
            Self::Check(Check::Index { .. }, _) => Self::Cast,
            Self::Check(..) => Self::Reshape,
            _ => self.clone(),
        }
    }

    /// Whether it has several results, each of which is a node.
    pub fn has_siblings(&self) -> bool {
        matches!(
            self,
            Self::Sort { .. } | Self::MaxPool(_) | Self::Loop(_) | Self::Pinned(_)
        )
    }

    /// Whether it only rearranges its input.
    pub fn is_view(&self) -> bool {
        matches!(
            self,
            Self::Reshape | Self::Detach | Self::Permute(_) | Self::Expand | Self::Slice(..)
        )
    }

    /// For an op that only rearranges its input, where its elements lie, given where the input's do.
    pub fn view(&self, input: &Layout, shape: &[usize]) -> Option<Layout> {
        match self {
            Self::Reshape | Self::Detach => input.reshaped(shape),
            Self::Permute(order) => Some(input.permuted(order)),
            Self::Expand => Some(input.expanded(shape)),
            &Self::Slice(axis, start, step) => Some(input.sliced(axis, start, step, shape[axis])),
            _ => None,
        }
    }
}

/// The call in the user's model that a node comes from.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Origin {
    /// The op that was called.
    pub op: Arc<str>,
    /// The scopes around the call and the name given to its result, joined by `/`.
    pub label: String,
    /// The line that made the call.
    pub source: Source,
    /// The node belongs to the call's gradient.
    pub backward: bool,
    /// The block that the call was made in.
    pub block: Option<Block>,
}

impl Origin {
    /// A call of `op` in the module with the path `label`.
    pub fn new(op: impl Into<Arc<str>>, label: impl Into<String>, source: Source) -> Self {
        Self {
            op: op.into(),
            label: label.into(),
            source,
            backward: false,
            block: None,
        }
    }
}

/// One result of an op. The results of one op are sibling nodes, with the same op and inputs.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Node {
    /// What is computed.
    pub op: Op,
    /// Which of the op's results this is.
    pub result: usize,
    /// Earlier nodes that it is computed from.
    pub inputs: Vec<NodeId>,
    /// The type of the result.
    pub ty: Type,
    /// An index into [`Graph::origins`].
    pub origin: usize,
}

impl Node {
    /// The index of an op that has one, and its segments.
    pub fn index(&self) -> Option<(NodeId, Grouping)> {
        let (Op::Gather(by) | Op::Reduce(_, by) | Op::Arg(_, by) | Op::Softmax(by) | Op::LogSoftmax(by)) = self.op
        else {
            return None;
        };
        Some((*self.inputs.get(1)?, by))
    }
}

/// What an output of a graph is for.
#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum Role {
    /// Returned by the model, at this position.
    Result(usize),
    /// The loss of a training model.
    Loss,
    /// A tensor fetched by name.
    Named(String),
    /// The gradient of a named tensor.
    Gradient(String),
    /// The new value of the input at this position.
    Out(usize),
    /// The new value of one of [`Graph::states`].
    State(usize),
}

/// Nodes in an order where each follows its inputs.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Graph {
    /// The nodes.
    pub nodes: Vec<Node>,
    /// The types of the call's inputs.
    pub inputs: Vec<Type>,
    /// Tensors that outlive a call: weights, optimiser state and the random seed.
    pub states: Vec<Parameter>,
    /// What the graph gives back.
    pub outputs: Vec<(Role, NodeId)>,
    /// The calls that nodes come from.
    #[serde(with = "portable::shared")]
    pub origins: Arc<Vec<Origin>>,
    /// What tracing assumed about the inputs' values.
    #[serde(skip)]
    pub guards: Vec<Guard>,
    /// The i64 scalar that random numbers are drawn from. It is among the states only if some are.
    pub seed: Option<Parameter>,
    /// How f16 is computed.
    pub numerics: Numerics,
    /// Under stochastic rounding, the position of the seed in [`Graph::states`].
    pub rounding_seed: Option<usize>,
}

impl Graph {
    /// Every node with its id.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (NodeId, &Node)> {
        self.nodes
            .iter()
            .enumerate()
            .map(|(index, node)| (NodeId(index as u32), node))
    }

    /// The nodes that a call must compute: its outputs, and its checks, whether or not their results are used.
    pub fn roots(&self) -> impl Iterator<Item = NodeId> {
        self.outputs.iter().map(|&(_, id)| id).chain(self.checks())
    }

    /// The nodes that can make a call fail.
    pub fn checks(&self) -> impl Iterator<Item = NodeId> {
        let checks = self.iter().filter(|(_, node)| node.result == 0 && node.op.can_fail());
        checks.map(|(id, _)| id)
    }

    /// The states that a call gives new values.
    pub fn assigned(&self) -> impl Iterator<Item = &Parameter> {
        self.outputs.iter().filter_map(|(role, _)| {
            let Role::State(state) = role else { return None };
            Some(&self.states[*state])
        })
    }

    /// For each node, how many nodes and outputs use it.
    pub fn uses(&self) -> Vec<usize> {
        let mut uses = vec![0; self.nodes.len()];
        let operands = self.nodes.iter().flat_map(|node| &node.inputs);
        operands
            .chain(self.outputs.iter().map(|(_, id)| id))
            .for_each(|id| uses[id.index()] += 1);
        uses
    }

    /// For each node, whether it is one of `roots` or one of them depends on it.
    pub fn ancestors(&self, roots: impl IntoIterator<Item = NodeId>) -> Vec<bool> {
        let mut needed = vec![false; self.nodes.len()];
        roots.into_iter().for_each(|root| needed[root.index()] = true);
        for (id, node) in self.iter().rev() {
            if needed[id.index()] {
                node.inputs.iter().for_each(|input| needed[input.index()] = true);
            }
        }
        needed
    }
}

impl Index<NodeId> for Graph {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id.index()]
    }
}
