//! A node's inputs during a trace, and the lists of integers that decide shapes.

use std::ops::Index;

use zellige_graph::{Error, Value, fail};

use crate::error::Problem;
use crate::node::Node;

/// A list of sizes or axes is computed on the host, so a tensor of data in its place is refused first.
const LONGEST_LIST: usize = 1 << 16;

/// Ends the trace. The step that is being traced fills in the op.
pub fn refuse(reason: String) -> ! {
    fail(Error::BadArgument {
        op: String::new(),
        reason,
    })
}

/// Refuses the node unless a condition holds.
macro_rules! ensure {
    ($condition:expr, $($reason:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            $crate::ops::refuse(format!($($reason)*));
        }
    };
}
pub(crate) use ensure;

/// The inputs of a node, with nothing for an optional one that is left out.
pub struct Args(pub Vec<Option<Value>>);

impl Args {
    pub fn optional(&self, position: usize) -> Option<Value> {
        self.0.get(position).copied().flatten()
    }

    pub fn all(&self) -> impl Iterator<Item = Value> {
        self.0.iter().copied().flatten()
    }
}

impl Index<usize> for Args {
    type Output = Value;

    fn index(&self, position: usize) -> &Value {
        self.0[position].as_ref().expect("required inputs are checked at load")
    }
}

/// The elements, now. Every input of the model that they depend on becomes a compile-time constant.
pub fn integers(list: Value, name: &str) -> Vec<i64> {
    let ty = list.ty();
    let is_list = ty.dtype.is_integer() && ty.shape.len() <= 1 && ty.elements() <= LONGEST_LIST;
    ensure!(is_list, "{name} is {ty}, but must be a short list of integers");
    list.to_constant().to_vec()
}

pub fn one_integer(value: Value, name: &str) -> i64 {
    let [only] = integers(value, name)[..] else {
        refuse(format!("{name} is {}, but must be one integer", value.ty()))
    };
    only
}

pub fn sizes(list: &[i64], name: &str) -> Vec<usize> {
    ensure!(
        list.iter().all(|&size| size >= 0),
        "{name} is {list:?}, which has a negative entry"
    );
    list.iter().map(|&size| size as usize).collect()
}

/// Different axes of a tensor of this rank, where negative ones count from the end.
pub fn axes(list: &[i64], rank: usize) -> Vec<usize> {
    let signed = rank as i64;
    ensure!(
        list.iter().all(|axis| (-signed..signed).contains(axis)),
        "the axes {list:?} do not suit rank {rank}"
    );
    let axes: Vec<usize> = list.iter().map(|axis| axis.rem_euclid(signed) as usize).collect();
    ensure!(
        (1..axes.len()).all(|end| !axes[..end].contains(&axes[end])),
        "the axes {list:?} repeat"
    );
    axes
}

/// A list that old opsets give as an attribute, and newer ones as the second input.
pub struct MovedList {
    name: &'static str,
    attribute: Option<Vec<i64>>,
}

impl MovedList {
    pub fn new(node: &mut Node<'_, '_>, name: &'static str, input_since: i64) -> Result<Self, Problem> {
        if node.opset >= input_since {
            return Ok(Self { name, attribute: None });
        }
        node.check_inputs(1, 1)?;
        Ok(Self {
            name,
            attribute: node.ints(name)?,
        })
    }

    pub fn get(&self, args: &Args) -> Option<Vec<i64>> {
        args.optional(1)
            .map(|list| integers(list, self.name))
            .or_else(|| self.attribute.clone())
    }
}
