//! Recurrent layers, as loops over the steps of a sequence.

use crate::ops::where_;
use crate::tracer::{call, ensure, with_tracer};
use crate::{Trips, Value, repeat};

/// What one step computes. The weights have a block of rows for each gate, and each gate's field says which.
#[derive(Clone, Copy, Debug)]
pub enum Cell {
    /// The hyperbolic tangent of both products.
    Tanh,
    /// Their positive part.
    Relu,
    /// Long short-term memory. Its states are the output and the memory.
    Lstm {
        /// The gate that lets the candidate into the memory.
        input: usize,
        /// The gate that keeps the memory.
        forget: usize,
        /// The candidate.
        candidate: usize,
        /// The gate that lets the memory out.
        output: usize,
    },
    /// A gated recurrent unit. Its candidate has the last block.
    Gru {
        /// The gate that lets the state into the candidate.
        reset: usize,
        /// The gate that keeps the state.
        update: usize,
        /// The reset gate scales the state's product, and not the state.
        resets_after_product: bool,
    },
}

const GRU_CANDIDATE: usize = 2;

impl Cell {
    /// The number of blocks in each weight.
    pub fn gates(self) -> usize {
        match self {
            Self::Tanh | Self::Relu => 1,
            Self::Lstm { .. } => 4,
            Self::Gru { .. } => 3,
        }
    }

    /// The number of states. The first is the output.
    pub fn states(self) -> usize {
        match self {
            Self::Lstm { .. } => 2,
            Self::Tanh | Self::Relu | Self::Gru { .. } => 1,
        }
    }
}

/// One direction of one layer.
#[derive(Clone, Copy, Debug)]
pub struct Recurrent {
    /// What one step computes.
    pub cell: Cell,
    /// `[gates * hidden, features]`
    pub input_weight: Value,
    /// `[gates * hidden, outputs]`
    pub state_weight: Value,
    /// One for each of the two products, `[gates * hidden]`.
    pub biases: Option<[Value; 2]>,
    /// What an LSTM's input, forget and output gates see of its memory, each `[hidden]`.
    pub peepholes: Option<[Value; 3]>,
    /// `[outputs, hidden]`, for an LSTM whose output is narrower than its memory.
    pub projection: Option<Value>,
    /// It starts from the last step.
    pub is_reversed: bool,
}

/// What a recurrent layer gives.
pub struct Recurred {
    /// `[steps, batch, outputs]`
    pub outputs: Value,
    /// The states after the last step.
    pub states: Vec<Value>,
}

fn linear(x: Value, weight: Value, bias: Option<Value>) -> Value {
    let product = x.matmul(weight.transpose(0, 1));
    bias.map_or(product, |bias| product + bias)
}

impl Recurrent {
    /// Runs over `[steps, batch, features]`, from states that have a row for each of the batch.
    ///
    /// `running` is a bool that stretches to `[steps, batch, 1]`. Where it is false, a sequence keeps its states and
    /// gives zeros.
    #[track_caller]
    pub fn run(&self, sequence: Value, states: &[Value], running: Option<Value>) -> Recurred {
        call("recurrent", || {
            self.check(sequence, states);
            let count = sequence.size(0);
            let is_hoisted = with_tracer(|tracer| tracer.options.hoists_products);
            let inputs = if is_hoisted { self.weigh(sequence) } else { sequence };

            let mut body = repeat(Trips {
                is_reversed: self.is_reversed,
                is_cell: true,
                ..count.into()
            });
            let old: Vec<Value> = states.iter().map(|&state| body.carry(state)).collect();
            let is_running = running.map(|running| body.slice(running.expand(&[count, running.size(1), 1])));
            let input = body.slice(inputs);
            let new = self.step(if is_hoisted { input } else { self.weigh(input) }, &old);
            let while_running = |new: Value, ended: Value| is_running.map_or(new, |is| where_(is, new, ended));
            let output = while_running(new[0], new[0].full_like(0.0));
            let next: Vec<Value> = (new.into_iter().zip(old))
                .map(|(new, old)| while_running(new, old))
                .collect();
            let looped = body.finish(&next, &[output]);
            Recurred {
                outputs: looped.stacked[0],
                states: looped.carried,
            }
        })
    }

    fn hidden(&self) -> usize {
        self.state_weight.size(0) / self.cell.gates()
    }

    fn check(&self, sequence: Value, states: &[Value]) {
        ensure!(
            sequence.rank() == 3,
            "the input is {}, but must have three axes",
            sequence.ty()
        );
        ensure!(
            states.len() == self.cell.states(),
            "the cell has {} states, not {}",
            self.cell.states(),
            states.len()
        );
        let hidden = self.hidden();
        let rows = self.cell.gates() * hidden;
        let outputs = self.projection.map_or(hidden, |projection| projection.size(0));
        let weights = [
            (self.input_weight, [rows, sequence.size(2)]),
            (self.state_weight, [rows, outputs]),
        ];
        let state_shapes = [outputs, hidden].map(|width| [sequence.size(1), width]);
        for (value, shape) in weights.into_iter().chain(states.iter().copied().zip(state_shapes)) {
            ensure!(value.shape() == shape, "{} must have the shape {shape:?}", value.ty());
        }
    }

    /// Some gates' part of a value that has all along `dim`.
    fn gates_of(&self, all: Value, dim: isize, gates: std::ops::Range<usize>) -> Value {
        all.slice(dim, gates.start * self.hidden()..gates.end * self.hidden())
    }

    /// All that needs no state.
    fn weigh(&self, input: Value) -> Value {
        let bias = self.biases.map(|[of_input, of_state]| match self.cell {
            Cell::Gru { .. } => of_input,
            Cell::Tanh | Cell::Relu | Cell::Lstm { .. } => of_input + of_state,
        });
        linear(input, self.input_weight, bias)
    }

    fn step(&self, input: Value, states: &[Value]) -> Vec<Value> {
        let gate = |all: Value, nth: usize| self.gates_of(all, -1, nth..nth + 1);
        let both = || input + linear(states[0], self.state_weight, None);
        match self.cell {
            Cell::Tanh => vec![both().tanh()],
            Cell::Relu => vec![both().relu()],
            Cell::Lstm {
                input,
                forget,
                candidate,
                output,
            } => {
                let both = both();
                let opened = |nth: usize, peephole: usize, memory: Value| match self.peepholes {
                    Some(peepholes) => (gate(both, nth) + peepholes[peephole] * memory).sigmoid(),
                    None => gate(both, nth).sigmoid(),
                };
                let admitted = opened(input, 0, states[1]) * gate(both, candidate).tanh();
                let memory = opened(forget, 1, states[1]) * states[1] + admitted;
                let shown = opened(output, 2, memory) * memory.tanh();
                let projected = self.projection.map_or(shown, |weight| linear(shown, weight, None));
                vec![projected, memory]
            }
            Cell::Gru {
                reset,
                update,
                resets_after_product,
            } => {
                let product = |state: Value, gates: std::ops::Range<usize>| {
                    let own = |all: Value| self.gates_of(all, 0, gates.clone());
                    linear(state, own(self.state_weight), self.biases.map(|[_, bias]| own(bias)))
                };
                let at_once = GRU_CANDIDATE + usize::from(resets_after_product);
                let of_state = product(states[0], 0..at_once);
                let [reset, kept] = [reset, update].map(|nth| (gate(input, nth) + gate(of_state, nth)).sigmoid());
                let recalled = match resets_after_product {
                    true => reset * gate(of_state, GRU_CANDIDATE),
                    false => product(reset * states[0], GRU_CANDIDATE..GRU_CANDIDATE + 1),
                };
                let candidate = (gate(input, GRU_CANDIDATE) + recalled).tanh();
                vec![candidate + kept * (states[0] - candidate)]
            }
        }
    }
}
