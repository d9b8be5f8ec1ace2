//! The machine on hand-written and random programs.

mod faults;
mod random;
mod rules;

use std::sync::Arc;

use zellige_data::{Buffer, DType};
use zellige_machine::{Executable, Executor, Mapping, Program, Result, Run, RunOptions, Target, Var};

/// A program on two tiles, with an input of two i32 on each.
fn with_input(target: Target) -> (Program, Var) {
    let mut program = Program::new(target.with_tiles(2));
    let input = program.input("input", DType::I32, 4);
    program.map(input, Mapping::even(4, 1, 2));
    (program, input)
}

fn like_input(program: &mut Program) -> Var {
    program.mapped("result", DType::I32, Mapping::even(4, 1, 2))
}

fn run(program: &Program, input: &[i32], executor: Executor) -> Result<Run> {
    let options = RunOptions {
        executor,
        profile: true,
        ..RunOptions::default()
    };
    Executable::new(program.clone().place()?)?.run(&[Arc::new(Buffer::from_slice(input))], &[], options)
}
