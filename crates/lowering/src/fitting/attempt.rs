//! One plan of some graphs.

use zellige_graph::passes::Optimized;
use zellige_graph::{Evaluator, Graph, Op};
use zellige_machine::{Foreseen, Mapping, Placed, Program, Report, Target};

use super::measures::measures;
use super::recipe::Graphs;
use crate::builder::{Ceilings, Need};
use crate::walk::{self, Lowered, Memory};
use crate::{Compiled, Error, Progress, Section, Settings, Stored};

/// How often a plan that misses is made again, with less room for the ops in which it overflows.
const RETRIES: usize = 3;
/// It must miss by no more than this part of a tile.
const NEAR_MISS: usize = 3;
/// The ops then spare this part of a tile besides.
const MARGIN: usize = 64;
/// How many supersteps a step may move ahead, from the quickest to the one that needs the least memory.
const REACHES: [Option<usize>; 3] = [Some(256), Some(0), None];
/// Neither sharing fewer supersteps nor smaller buffers can save a tile that needs this many times its size.
const WITHIN_REACH: usize = 2;

pub struct Attempt {
    graphs: Graphs,
    states: Vec<zellige_graph::Parameter>,
    stored: Vec<Vec<Option<Stored>>>,
    placed: Placed,
    needs: Vec<Need>,
    may_squeeze: bool,
    /// The expected cost of running each section once.
    report: Report,
    /// Its cycles, unless the graphs were too large to plan.
    pub cycles: Option<u64>,
    /// The same for a whole step, in which the first section runs for each micro-batch.
    pub step_cycles: Option<u64>,
    /// Memory has cost it cycles.
    pub is_cramped: bool,
}

impl Attempt {
    /// There is none if planning shows that it cannot fit, unless it `is_wanted` even so.
    pub fn of(
        graphs: Graphs,
        settings: &Settings,
        evaluate: Evaluator,
        is_wanted: bool,
    ) -> Result<Option<Self>, Error> {
        let lowered = lower(&graphs, &Ceilings::new(), settings, evaluate)?;
        (is_wanted || !lowered.is_overdrawn)
            .then(|| Self::place(graphs, lowered, settings))
            .transpose()
    }

    /// Whether it misses by so little that smaller buffers might make it fit.
    pub fn is_near_miss(&self) -> bool {
        let capacity = self.placed.program().target().tile_bytes;
        self.may_squeeze && !self.fits() && self.needed() <= capacity + capacity / NEAR_MISS
    }

    /// The same graphs, with less room for the ops in which they overflow.
    pub fn squeezed(mut self, settings: &Settings, evaluate: Evaluator) -> Result<Self, Error> {
        let mut ceilings = Ceilings::new();
        // A step that gives up room may move the overflow elsewhere, so a worse plan can lead to a better one.
        let mut worse: Option<Self> = None;
        for _ in 0..RETRIES {
            if self.fits() || !worse.as_ref().unwrap_or(&self).lower_ceilings(&mut ceilings) {
                break;
            }
            let lowered = lower(&self.graphs, &ceilings, settings, evaluate)?;
            worse = Some(Self::place(self.graphs.clone(), lowered, settings)?);
            if let Some(better) = worse.take_if(|again| again.rank() < self.rank()) {
                self = better;
            }
        }
        Ok(self)
    }

    /// Takes from each plan what its steps overflow by. Returns whether any has that much to give.
    fn lower_ceilings(&self, ceilings: &mut Ceilings) -> bool {
        let margin = self.placed.program().target().tile_bytes / MARGIN;
        let mut shortfalls = self.placed.shortfalls();
        let mut largest = Ceilings::new();
        for need in &self.needs {
            let most = largest.entry(need.task).or_default();
            *most = need.bytes.max(*most);
        }
        let mut may_help = false;
        for Need { task, steps, bytes } in &self.needs {
            // The steps of a plan within another are that one's own affair.
            let lacking = shortfalls[steps.clone()]
                .iter_mut()
                .map(std::mem::take)
                .max()
                .unwrap_or(0);
            // A task's small plans have nothing to give, and must not starve its large ones.
            let least = largest[task] / 2;
            if lacking > 0 && *bytes > least.max(margin) {
                let ceiling = ceilings.entry(*task).or_insert(usize::MAX);
                *ceiling = bytes.saturating_sub(lacking + margin).max(least).min(*ceiling);
                may_help |= *bytes > lacking;
            }
        }
        may_help
    }

    fn place(graphs: Graphs, lowered: Lowered, settings: &Settings) -> Result<Self, Error> {
        let target = &settings.target;
        let Lowered {
            program,
            states,
            stored,
            mut is_cramped,
            needs,
            is_planned,
            is_overdrawn,
        } = lowered;
        let place = |reach| {
            let mut program = program.clone();
            program.share_supersteps(reach);
            program.place()
        };
        let is_crowded = 2 * graphs.peak_bytes() > target.tiles * target.tile_bytes;
        let reaches = match settings.plan.repertoire().habits().shares_supersteps {
            // Steps that move ahead keep their results for longer.
            true => &REACHES[usize::from(is_crowded)..],
            false => &[None],
        };
        is_cramped |= is_crowded;
        let mut placed = place(reaches[0])?;
        for &reach in &reaches[1..] {
            if (target.tile_bytes + 1..=WITHIN_REACH * target.tile_bytes).contains(&placed.peak_tile_bytes()) {
                let (before, again) = (placed.peak_tile_bytes(), place(reach)?);
                is_cramped = true;
                if again.peak_tile_bytes() >= before {
                    break;
                }
                placed = again;
            }
        }
        let mut report = placed.estimate(0, &Foreseen::new()).report;
        let repeats = report
            .cycles
            .saturating_mul(settings.micro_batches.saturating_sub(1) as u64);
        (1..placed.sections()).for_each(|section| report.add(&placed.estimate(section, &Foreseen::new()).report));
        tracing::debug!(
            "{} slices, {} recomputed, {} streamed: {} cycles, and {} bytes on the fullest tile",
            graphs.slices,
            graphs.recomputed,
            graphs.streamed.len(),
            report.cycles,
            placed.peak_tile_bytes()
        );
        Ok(Self {
            cycles: is_planned.then_some(report.cycles),
            step_cycles: is_planned.then_some(report.cycles.saturating_add(repeats)),
            may_squeeze: settings.plan.repertoire().habits().fits_by_itself && graphs.is_ordered && !is_overdrawn,
            graphs,
            states,
            stored,
            placed,
            needs,
            report,
            is_cramped,
        })
    }

    /// The bytes of its fullest tile.
    pub fn needed(&self) -> usize {
        self.placed.peak_tile_bytes()
    }

    /// The bytes of its fullest tile that are not an even share of the live tensors.
    pub fn overhead(&self) -> usize {
        let tiles = self.placed.program().target().tiles;
        self.needed().saturating_sub(self.graphs.peak_bytes() / tiles)
    }

    pub fn fits(&self) -> bool {
        self.needed() <= self.placed.program().target().tile_bytes
    }

    /// The best is the least: the quickest that fits, or else the one that misses by least.
    pub fn rank(&self) -> impl Ord + use<> {
        (
            self.cycles.is_none(),
            if self.fits() { 0 } else { self.needed() },
            self.step_cycles,
        )
    }

    /// `unaided_cycles` are those of the plan without any measure.
    pub fn finish(self, unaided_cycles: Option<u64>) -> Compiled {
        let added = self
            .cycles
            .zip(unaided_cycles)
            .map(|(own, unaided)| own as i64 - unaided as i64);
        let section = |(Optimized { graph, node_of }, stored)| Section { graph, node_of, stored };
        Compiled {
            measures: measures(&self.graphs, &self.placed, &self.report, added),
            sections: self.graphs.sections.into_iter().zip(self.stored).map(section).collect(),
            states: self.states,
            placed: self.placed,
        }
    }
}

fn lower(graphs: &Graphs, ceilings: &Ceilings, settings: &Settings, evaluate: Evaluator) -> Result<Lowered, Error> {
    let sections: Vec<&Graph> = graphs.sections.iter().map(|section| &section.graph).collect();
    let memory = Memory {
        is_tight: graphs.is_ordered,
        ceilings,
        streamed: &graphs.streamed,
    };
    let progress = Progress::of_this_thread();
    progress.start_plan(sections.iter().map(|graph| graph.nodes.len()).sum());
    match sections.iter().find_map(|graph| hopeless(graph, &settings.target)) {
        Some(program) => Ok(Lowered::unplanned(program, sections.len())),
        None => walk::lower(&sections, settings, &memory, evaluate, &|| progress.finish_node()),
    }
}

/// If one tensor that must be stored is twice the chip, a program with that alone, to report without planning.
fn hopeless(graph: &Graph, target: &Target) -> Option<Program> {
    let is_stored = |op: &Op| {
        matches!(
            op,
            Op::Input(_) | Op::MatMul | Op::Convolve(_) | Op::Neighbors(_) | Op::Check(..) | Op::Sort { .. }
        )
    };
    let outputs = graph.outputs.iter().map(|&(_, id)| &graph[id]);
    let readers = walk::Readers::of(graph);
    let reductions = graph
        .iter()
        .filter(|&(id, node)| matches!(node.op, Op::Reduce(..)) && !readers.is_only_spread(id));
    let stored = graph
        .nodes
        .iter()
        .filter(|node| is_stored(&node.op))
        .chain(outputs)
        .chain(reductions.map(|(_, node)| node));
    let node = stored
        .max_by_key(|node| node.ty.bytes())
        .filter(|node| node.ty.bytes() / 2 > target.tiles * target.tile_bytes)?;

    let mut program = Program::new(target.clone());
    let origin = &graph.origins[node.origin];
    let op = program.add_op(walk::describe(origin));
    program.attribute_to(op);
    let mapping = Mapping::even(node.ty.elements(), 1, target.tiles);
    let var = program.mapped(&format!("{origin} {}", node.ty), node.ty.dtype, mapping.clone());
    let shards = program.shards(var);
    let mut set = program.compute_set("store", mapping.tiles());
    set.write_bytes(shards);
    set.exchange();
    Some(program)
}
