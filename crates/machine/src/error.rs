//! Why a program is refused or a run stops.

use std::fmt;

use crate::OpInfo;

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a program is refused or a run stops.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    /// A target has an unknown key or an impossible value.
    #[error("invalid target: {0}")]
    BadTarget(String),
    /// A run was given buffers that do not fit the program's inputs.
    #[error("{0}")]
    BadInput(String),
    /// The verifier refused the program.
    #[error("{site}: {variable} {rule}")]
    Invalid {
        /// Where the rule is broken.
        site: Box<Site>,
        /// The variable concerned.
        variable: String,
        /// The rule.
        rule: Rule,
    },
    /// A tile needs more memory than it has.
    #[error(transparent)]
    OutOfMemory(Box<OutOfMemory>),
    /// The variables in streaming memory need more than it has.
    #[error("the model does not fit: it needs {needed} bytes of streaming memory, which has {capacity}")]
    OutOfStreamingMemory {
        /// The bytes that they need.
        needed: usize,
        /// The bytes that it has.
        capacity: usize,
    },
    /// The caller asked a run or a compilation to stop.
    #[error("the call was interrupted")]
    Interrupted,
    /// A run stopped.
    #[error("{site}: {fault}")]
    Fault {
        /// Where it stopped.
        site: Box<Site>,
        /// Why.
        fault: Fault,
    },
}

/// A vertex of a program.
#[derive(Clone, Debug, PartialEq)]
pub struct Site {
    /// The op that the vertex belongs to.
    pub op: OpInfo,
    /// The name of its compute set.
    pub vertex: String,
    /// The position of that set in the program.
    pub step: usize,
    /// The tile.
    pub tile: usize,
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}: vertex {:?} on tile {} in step {}",
            self.op, self.vertex, self.tile, self.step
        )
    }
}

/// A rule of the machine, as the verifier reports it broken.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Rule {
    /// Every variable that is used has a mapping.
    #[error("is not mapped to tiles")]
    Unmapped,
    /// Vertices and shards lie on tiles that exist.
    #[error("needs a tile that the target does not have")]
    NoSuchTile,
    /// An operand is described consistently.
    #[error("is connected wrongly: {0}")]
    Malformed(&'static str),
    /// An operand lies within its variable.
    #[error("is used outside its bounds")]
    OutOfBounds,
    /// A vertex is only handed its own tile's memory.
    #[error("is not on the vertex's tile")]
    NotLocal,
    /// Only some targets have indexed exchanges.
    #[error("needs an indexed exchange, which the target does not have")]
    IndexedExchange,
    /// Nothing is written twice in a superstep, or read in place while it is written.
    #[error("is in a race: two operands of one superstep touch the same memory, and one writes it")]
    Race,
    /// Memory is written before it is read.
    #[error("is read where it was never written")]
    Unwritten,
    /// What a permutation or an assignment has read or written does not change afterwards.
    #[error("is written after a permutation or an assignment has used it")]
    Sealed,
    /// Buffers that are live together do not overlap.
    #[error("shares memory with another live buffer")]
    Overlap,
}

/// Why a vertex or an exchange stopped a run.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Fault {
    /// A vertex met an element that it cannot work with.
    #[error("{argument}[{position}] is {value}, which {reason}")]
    BadValue {
        /// The name of the argument.
        argument: &'static str,
        /// The element's position in it.
        position: usize,
        /// The element.
        value: String,
        /// The rule that it breaks.
        reason: String,
    },
    /// A table names a row that its variable does not have.
    #[error("an indexed exchange names row {row} of {variable}, which has {rows}")]
    RowOutOfRange {
        /// The variable.
        variable: String,
        /// The table's entry.
        row: i32,
        /// How many rows there are.
        rows: usize,
    },
    /// Two entries of an indexed exchange put to one place. The site names the tile that holds it.
    #[error("two puts go to row {row} of {variable}")]
    DoublePut {
        /// The variable.
        variable: String,
        /// The row.
        row: usize,
    },
    /// The checked executor saw a read of memory that nothing wrote.
    #[error("element {position} of {variable} is read, but was never written")]
    Unwritten {
        /// The variable.
        variable: String,
        /// The element.
        position: usize,
    },
    /// The trap for NaN and infinity fired.
    #[error("element {position} of {variable} is {value}")]
    NotFinite {
        /// The variable.
        variable: String,
        /// The element's position.
        position: usize,
        /// The element.
        value: f64,
    },
    /// The data is not as the compiler guessed, and needs another program.
    #[error("an index is not as orderly as the program assumes")]
    WrongGuess,
    /// The vertex panicked.
    #[error("panicked: {0}")]
    Panic(String),
}

/// The fullest tile of a program that does not fit.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub struct OutOfMemory {
    /// The tile.
    pub tile: usize,
    /// The bytes that it needs.
    pub needed: usize,
    /// The bytes that it has.
    pub capacity: usize,
    /// The step in which most is live on it.
    pub step: usize,
    /// The op of that step.
    pub op: OpInfo,
    /// What takes most of the tile then, with its bytes: buffers, code, vertex state or exchange tables.
    pub largest: Vec<(String, usize)>,
    /// What the user could change, as text. It is empty unless a front end has planned some remedies.
    pub advice: String,
}

impl OutOfMemory {
    /// The bytes that the tile lacks.
    pub fn missing(&self) -> usize {
        self.needed - self.capacity
    }
}

impl fmt::Display for OutOfMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            tile,
            needed,
            capacity,
            step,
            op,
            largest,
            advice,
        } = self;
        write!(
            f,
            "the model does not fit: tile {tile} needs {needed} bytes and has {capacity}, in step {step}, {op}"
        )?;
        largest
            .iter()
            .try_for_each(|(name, bytes)| write!(f, "\n  {bytes:>10} bytes  {name}"))?;
        write!(f, "\nIt misses by {} bytes on that tile.", self.missing())?;
        advice.lines().try_for_each(|line| write!(f, "\n{line}"))
    }
}
