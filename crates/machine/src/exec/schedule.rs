//! Resolves, once, where the fast executor finds every operand in host memory.
//!
//! Each variable is one array on the host. An operand that is one stretch of it is used where it lies, on whatever
//! tile. Any other is staged in the worker's own buffer, which stays in cache.

use super::cache::LINE;
use super::tile::Rights;
use crate::allocate::{Request, allocate};
use crate::program::Source;
use crate::set::{Access, Port, Set};
use crate::{Placed, Var};

/// Where a variable lies once it is written.
#[derive(Clone, Copy, PartialEq)]
pub enum Home {
    /// It is never written, so the host's buffer serves, or it is not used.
    Borrowed,
    Arena(usize),
    /// In a new buffer, which the host is given afterwards.
    Handed,
}

#[derive(Clone, Copy)]
pub struct Operand {
    pub offset: usize,
    pub bytes: u32,
    /// The port whose variable the offset is in, or [`STAGED`].
    pub base: u32,
}

pub const STAGED: u32 = crate::set::MAX_PORTS as u32;

pub struct Scheduled {
    /// The first vertex's operands, then the second's, and so on.
    pub operands: Vec<Operand>,
    pub rights: Rights,
    /// The ports that static exchanges copy in, and out.
    pub pulls: Vec<usize>,
    pub pushes: Vec<usize>,
    /// Ports that read a variable which the step also writes, with the offset of its copy.
    pub snapshots: Vec<(usize, Var, usize)>,
    /// Borrowed variables that the step writes, so that they must move home first. Given a port, each vertex moves
    /// its own part while that is in cache.
    pub takeovers: Vec<(Var, Option<usize>)>,
    /// The bytes that are staged or handed to vertices.
    pub bytes: usize,
}

pub struct Schedule {
    pub homes: Vec<Home>,
    pub steps: Vec<Scheduled>,
    pub arena_bytes: usize,
    pub staging_bytes: usize,
    pub snapshot_bytes: usize,
}

impl Schedule {
    pub fn new(placed: &Placed) -> Self {
        let program = &placed.program;
        let mut homes = vec![Home::Borrowed; program.variables.len()];
        let written = program
            .sets
            .iter()
            .flat_map(Set::routed)
            .filter(|(_, port)| port.access != Access::Read);
        written.for_each(|(_, port)| homes[port.route.var.id] = Home::Arena(0));
        for var in program.outputs.iter().chain(&program.residents) {
            if homes[var.id] != Home::Borrowed {
                homes[var.id] = Home::Handed;
            }
        }
        let in_arena: Vec<usize> = (0..homes.len()).filter(|&var| homes[var] == Home::Arena(0)).collect();
        let request = |&var: &usize| Request {
            bytes: program.variables[var].handle.bytes(),
            live: placed.live[var].clone().unwrap_or(0..=0),
        };
        let (offsets, arena_bytes) = allocate(&in_arena.iter().map(request).collect::<Vec<_>>(), LINE);
        in_arena
            .iter()
            .zip(offsets)
            .for_each(|(&var, offset)| homes[var] = Home::Arena(offset));

        let mut schedule = Self {
            homes,
            steps: Vec::new(),
            arena_bytes,
            staging_bytes: 0,
            snapshot_bytes: 0,
        };
        program.sets.iter().for_each(|set| schedule.add(placed, set));
        schedule
    }

    fn add(&mut self, placed: &Placed, set: &Set) {
        let mut operands: Vec<Operand> = Vec::with_capacity(set.tiles.len() * set.ports.len());
        let mut copied = vec![false; set.ports.len()];
        for vertex in 0..set.tiles.len() {
            let mut end = 0;
            for (position, port) in set.ports.iter().enumerate() {
                let mut staged = |bytes: usize| {
                    copied[position] = true;
                    end += bytes.next_multiple_of(LINE);
                    Operand {
                        offset: end - bytes.next_multiple_of(LINE),
                        bytes: bytes as u32,
                        base: STAGED,
                    }
                };
                operands.push(match port {
                    &Port::Scratch(bytes) => staged(bytes),
                    Port::Routed(port) => match (port.through, port.route.span(vertex)) {
                        (Some(local), _) => operands[vertex * set.ports.len() + local],
                        (None, Some(span)) => Operand {
                            offset: span.start * port.route.var.dtype().size(),
                            bytes: port.bytes(vertex) as u32,
                            base: position as u32,
                        },
                        (None, None) => staged(port.bytes(vertex)),
                    },
                });
            }
            self.staging_bytes = self.staging_bytes.max(end);
        }

        let exchanged = |idle: Access| {
            let ports = set
                .routed()
                .filter(|(_, port)| port.access != idle && port.route.table().is_none());
            ports
                .filter(|(position, port)| copied[*position] || port.through.is_some())
                .map(|(position, _)| position)
                .collect()
        };
        let (mut snapshots, mut takeovers, mut end) = (Vec::new(), Vec::new(), 0);
        for (position, port) in set.routed() {
            let var = port.route.var;
            if port.access == Access::Read && set.writes(var) && !port.route.must_be_local {
                snapshots.push((position, var, end));
                end += var.bytes().next_multiple_of(LINE);
            }
            if port.access != Access::Read && !matches!(placed.program.variables[var.id].source, Source::Vertices) {
                let alone = set.routed().filter(|(_, other)| other.route.var == var).count() == 1;
                let whole = (0..set.tiles.len()).map(|vertex| port.bytes(vertex)).sum::<usize>() == var.bytes();
                takeovers.push((
                    var,
                    (alone && whole && !copied[position] && port.through.is_none()).then_some(position),
                ));
            }
        }
        self.snapshot_bytes = self.snapshot_bytes.max(end);
        let bytes = operands.iter().map(|operand| operand.bytes as usize).sum();
        let (pulls, pushes) = (exchanged(Access::Write), exchanged(Access::Read));
        self.steps.push(Scheduled {
            operands,
            rights: Rights::of(set),
            pulls,
            pushes,
            snapshots,
            takeovers,
            bytes,
        });
    }
}
