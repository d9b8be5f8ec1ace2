//! Tile programs, and how they are built.

use std::fmt;
use std::ops::Range;

use std::sync::Arc;

use zellige_data::{Audited, Buffer, DType};

use crate::grid::{Cells, FirstAxis};
use crate::set::Set;
use crate::shortcut::{Effect, Shortcut};
use crate::{ComputeSet, Execution, Grid, Mapping, Phase, Route, Site, Stage, Target};

/// An array in tile memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Var {
    pub(crate) id: usize,
    dtype: DType,
    elements: usize,
}

impl Var {
    /// The element type.
    pub fn dtype(self) -> DType {
        self.dtype
    }

    /// The number of elements.
    pub fn elements(self) -> usize {
        self.elements
    }

    pub(crate) fn bytes(self) -> usize {
        self.elements.saturating_mul(self.dtype.size())
    }
}

/// Where a variable's first value comes from.
#[derive(Clone, Debug)]
pub(crate) enum Source {
    Vertices,
    Input(usize),
    Resident(usize),
    Constant(Arc<Buffer>),
}

#[derive(Clone, Debug)]
pub(crate) struct Variable {
    pub handle: Var,
    pub name: String,
    pub mapping: Option<Mapping>,
    pub source: Source,
    pub watched: bool,
    /// From this step on, only the steps of shortcuts may write it.
    pub sealed_from: Option<usize>,
}

impl Variable {
    /// The mapping of a variable in a program whose structure has been verified.
    pub fn mapping(&self) -> &Mapping {
        self.mapping.as_ref().expect("unmapped variables are refused")
    }
}

/// What a group of steps is for, as errors and profiles show it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct OpInfo {
    /// The op's name.
    pub name: String,
    /// The user's name for this use of it.
    pub label: String,
    /// The line that called it.
    pub source: Option<zellige_data::Source>,
    /// What the planner chose for it.
    pub plan: Vec<String>,
}

impl fmt::Display for OpInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)?;
        if !self.label.is_empty() {
            write!(f, " in {}", self.label)?;
        }
        self.source.as_ref().map_or(Ok(()), |source| write!(f, " at {source}"))
    }
}

/// A program's control flow.
#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    /// The compute set or exchange at this position.
    Once(usize),
    /// Some steps, this many times.
    Repeat(usize, Vec<Step>),
}

impl Step {
    /// The positions of the compute sets and exchanges within it.
    pub fn sets(&self) -> Range<usize> {
        match self {
            &Self::Once(step) => step..step + 1,
            Self::Repeat(_, body) => {
                body.first().map_or(0, |first| first.sets().start)..body.last().map_or(0, |last| last.sets().end)
            }
        }
    }
}

/// A loop whose body is being added.
#[must_use = "the loop is only added by `end_loop`"]
pub struct OpenLoop {
    outer: Vec<Step>,
    first: usize,
}

/// A compute set or exchange, as reports show it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StepInfo<'a> {
    /// Its name.
    pub name: &'a str,
    /// An index into [`Program::ops`].
    pub op: usize,
    /// Its stage, if the program has [stages](Program::stages).
    pub phase: Phase,
    /// The tile of each vertex, or of each lane of a grid.
    pub tiles: &'a [usize],
}

/// Variables on tiles, and the steps that compute them.
#[derive(Clone)]
pub struct Program {
    pub(crate) target: Target,
    pub(crate) variables: Vec<Variable>,
    pub(crate) sets: Vec<Set>,
    pub(crate) flow: Vec<Step>,
    /// The sets within each loop.
    pub(crate) loops: Vec<Range<usize>>,
    /// Where each section starts in the flow.
    pub(crate) sections: Vec<usize>,
    pub(crate) shortcuts: Vec<Shortcut>,
    pub(crate) inputs: Vec<Var>,
    pub(crate) residents: Vec<Var>,
    /// Those of them that only carry values between the later sections.
    pub(crate) passing: Vec<Var>,
    pub(crate) outputs: Vec<Var>,
    pub(crate) ops: Vec<OpInfo>,
    pub(crate) current_op: usize,
    pub(crate) stages: Vec<Stage>,
    pub(crate) execution: Execution,
    pub(crate) current_phase: Phase,
    /// Variables that hold the values of other micro-batches in a pipeline.
    pub(crate) stashes: Vec<Var>,
    /// How many supersteps a step may move ahead to share one. Without it, no step shares any.
    pub(crate) reach: Option<usize>,
    /// What planners expect of some steps.
    pub(crate) expected: Vec<(Range<usize>, f64)>,
}

impl Program {
    /// An empty program.
    pub fn new(target: Target) -> Self {
        let ops = vec![OpInfo {
            name: "program".into(),
            ..OpInfo::default()
        }];
        Self {
            target,
            variables: Vec::new(),
            sets: Vec::new(),
            flow: Vec::new(),
            loops: Vec::new(),
            sections: vec![0],
            shortcuts: Vec::new(),
            inputs: Vec::new(),
            residents: Vec::new(),
            passing: Vec::new(),
            outputs: Vec::new(),
            ops,
            current_op: 0,
            stages: Vec::new(),
            execution: Execution::default(),
            current_phase: Phase::default(),
            stashes: Vec::new(),
            reach: None,
            expected: Vec::new(),
        }
    }

    /// The machine that the program is for.
    pub fn target(&self) -> &Target {
        &self.target
    }

    fn declare(&mut self, name: &str, dtype: DType, elements: usize, source: Source) -> Var {
        let handle = Var {
            id: self.variables.len(),
            dtype,
            elements,
        };
        let mapping = (elements == 0).then(|| Mapping::new([]));
        self.variables.push(Variable {
            handle,
            name: name.into(),
            mapping,
            source,
            watched: false,
            sealed_from: None,
        });
        handle
    }

    /// A variable that vertices write. Like every variable, it must be mapped before the program is placed.
    pub fn variable(&mut self, name: &str, dtype: DType, elements: usize) -> Var {
        self.declare(name, dtype, elements, Source::Vertices)
    }

    /// A variable that vertices write, with its mapping.
    pub fn mapped(&mut self, name: &str, dtype: DType, mapping: Mapping) -> Var {
        let var = self.variable(name, dtype, mapping.elements());
        self.map(var, mapping);
        var
    }

    /// A variable that the host fills on each run.
    pub fn input(&mut self, name: &str, dtype: DType, elements: usize) -> Var {
        let var = self.declare(name, dtype, elements, Source::Input(self.inputs.len()));
        self.inputs.push(var);
        var
    }

    /// A variable that stays on the device from one run to the next, such as a weight.
    pub fn resident(&mut self, name: &str, dtype: DType, elements: usize) -> Var {
        let var = self.declare(name, dtype, elements, Source::Resident(self.residents.len()));
        self.residents.push(var);
        var
    }

    /// A variable that is loaded with the program, and never written.
    pub fn constant(&mut self, name: &str, dtype: DType, data: Arc<Buffer>) -> Var {
        self.declare(name, dtype, data.len() / dtype.size(), Source::Constant(data))
    }

    /// Has the host read a variable after each run.
    pub fn output(&mut self, var: Var) {
        self.outputs.push(var);
    }

    /// Says which tiles hold a variable.
    pub fn map(&mut self, var: Var, mapping: Mapping) {
        if let Some(variable) = self.variables.get_mut(var.id) {
            variable.mapping = Some(mapping);
        }
    }

    /// A variable's mapping, if it has one yet.
    pub fn mapping(&self, var: Var) -> Option<&Mapping> {
        self.variables.get(var.id)?.mapping.as_ref()
    }

    /// Whether vertices give a variable its first value, and not the host.
    pub fn is_computed(&self, var: Var) -> bool {
        self.variables
            .get(var.id)
            .is_some_and(|variable| matches!(variable.source, Source::Vertices))
    }

    /// Whether a variable keeps its value from one run to the next.
    pub fn is_resident(&self, var: Var) -> bool {
        self.residents.contains(&var)
    }

    /// Has the trap for NaN and infinity look at a variable, each time that a step writes it.
    pub fn watch(&mut self, var: Var) {
        if let Some(variable) = self.variables.get_mut(var.id) {
            variable.watched = var.dtype.is_float();
        }
    }

    /// The route that gives vertex `i` shard `i` of a variable, which must be on its tile.
    pub fn shards(&self, var: Var) -> Route {
        Route::regions(var, self.mapping(var).into_iter().flat_map(Mapping::regions)).local()
    }

    /// Starts a step with one vertex on each of `tiles`. If a tile is named again, the step takes more supersteps.
    pub fn compute_set(&mut self, name: &str, tiles: &[usize]) -> ComputeSet<'_> {
        ComputeSet::on_tiles(self, name, tiles)
    }

    /// Starts a step with one vertex for each box of a grid. `tiles` has a different tile for each lane.
    pub fn grid_set(&mut self, name: &str, grid: Grid, tiles: Arc<[usize]>) -> ComputeSet<'_> {
        ComputeSet::on_grid(self, name, Cells::even(grid), tiles)
    }

    /// As [`grid_set`](Self::grid_set), with an unevenly cut first axis. The grid's own first axis counts the pieces,
    /// and `bounds` has the position where each starts, and where the last ends.
    pub fn uneven_set(&mut self, name: &str, grid: Grid, bounds: Arc<[usize]>, tiles: Arc<[usize]>) -> ComputeSet<'_> {
        let first_axis = FirstAxis::Uneven(bounds);
        ComputeSet::on_grid(self, name, Cells { grid, first_axis }, tiles)
    }

    /// As [`grid_set`](Self::grid_set), with positions along the first axis that depend on the second. `windows` has them
    /// for each pair of pieces along those two, in row-major order. They may overlap, so they can only be read.
    pub fn windowed_set(
        &mut self,
        name: &str,
        grid: Grid,
        windows: Arc<[Range<usize>]>,
        tiles: Arc<[usize]>,
    ) -> ComputeSet<'_> {
        let first_axis = FirstAxis::Windows(windows);
        ComputeSet::on_grid(self, name, Cells { grid, first_axis }, tiles)
    }

    /// Gives a resident variable the value of another, which nothing may write afterwards. It costs nothing if the value
    /// was written over the resident's memory.
    pub fn assign(&mut self, resident: Var, value: Var) {
        let shards = |var: Var| self.mapping(var).filter(|mapping| !mapping.is_streamed()).cloned();
        let first = self.sets.len();
        match (shards(resident), shards(value)) {
            (Some(mapping), _) => {
                let mut set = self.compute_set("update state", mapping.tiles()).audited(Audited);
                set.fetch(
                    Route::regions(value, mapping.regions()),
                    Route::regions(resident, mapping.regions()),
                );
                set.exchange();
            }
            (None, Some(mapping)) => {
                let mut set = self.compute_set("update state", mapping.tiles()).audited(Audited);
                set.send(
                    Route::regions(value, mapping.regions()),
                    Route::regions(resident, mapping.regions()),
                );
                set.exchange();
            }
            // Within streaming memory, only the variable's address changes.
            (None, None) => {
                let whole = |var: Var| Route::spans(var, std::iter::once(0..var.elements()));
                let mut set = self.compute_set("update state", &[0]).audited(Audited);
                set.read_bytes(whole(value));
                set.write_bytes(whole(resident));
                set.exchange();
            }
        }
        self.seal(value, first);
        self.seal(resident, 0);
        self.steps_since(first, Audited)
            .have(Effect::Assign { resident, value });
    }

    /// Lets zellige's own steps share supersteps. One may move ahead by up to `reach` of them, which keeps its result
    /// in memory for longer. Without a reach, each step has its own.
    pub fn share_supersteps(&mut self, reach: Option<usize>) {
        self.reach = reach;
    }

    /// Starts a part of the program that is run apart, outside any loop. Sections share only resident variables and
    /// constants, and the inputs and outputs belong to the first.
    pub fn start_section(&mut self) {
        self.sections.push(self.flow.len());
    }

    /// Says that a resident variable's value is not needed once the first section runs. Unless that uses the variable,
    /// it may then use its memory.
    pub fn lend_to_first_section(&mut self, resident: Var) {
        self.passing.push(resident);
    }

    /// The order in which the steps of one section run.
    pub(crate) fn section(&self, section: usize) -> &[Step] {
        let end = self.sections.get(section + 1).copied().unwrap_or(self.flow.len());
        self.flow.get(self.sections[section]..end).unwrap_or(&[])
    }

    /// Repeats the steps that `body` adds. The program's size does not depend on `times`.
    pub fn repeat(&mut self, times: usize, body: impl FnOnce(&mut Self)) {
        let open = self.begin_loop();
        body(self);
        self.end_loop(open, times);
    }

    /// Makes the next steps the body of a loop, up to [`end_loop`](Self::end_loop).
    pub fn begin_loop(&mut self) -> OpenLoop {
        OpenLoop {
            outer: std::mem::take(&mut self.flow),
            first: self.sets.len(),
        }
    }

    /// Ends the innermost loop at this point of its body, if a variable of one bool is false. Each test takes a sync.
    pub fn break_unless(&mut self, flag: Var) {
        let tile = self.mapping(flag).and_then(|mapping| mapping.tiles().first().copied());
        let first = self.sets.len();
        let mut set = self.compute_set("test flag", &[tile.unwrap_or(0)]).audited(Audited);
        set.read_bytes(Route::spans(flag, std::iter::once(0..1)));
        set.exchange();
        self.sets[first].exit = Some(flag);
    }

    /// Ends the body of a loop that runs at most this many times.
    pub fn end_loop(&mut self, OpenLoop { outer, first }: OpenLoop, times: usize) {
        let steps = std::mem::replace(&mut self.flow, outer);
        if times == 0 {
            self.sets.truncate(first);
            self.loops.retain(|inner| inner.start < first);
            self.shortcuts.retain(|shortcut| shortcut.steps.start < first);
            self.expected.retain(|(steps, _)| steps.start < first);
        } else if !steps.is_empty() {
            self.flow.push(Step::Repeat(times, steps));
            self.loops.push(first..self.sets.len());
        }
    }

    /// Declares an op, and returns its index.
    pub fn add_op(&mut self, op: OpInfo) -> usize {
        self.ops.push(op);
        self.ops.len() - 1
    }

    /// Attributes the next steps to a declared op, and returns the op that they had.
    pub fn attribute_to(&mut self, op: usize) -> usize {
        std::mem::replace(&mut self.current_op, op.min(self.ops.len() - 1))
    }

    /// Records a planning decision for the current op.
    pub fn note_plan(&mut self, plan: String) {
        let op = &mut self.ops[self.current_op];
        tracing::trace!("plan for {op}: {plan}");
        op.plan.push(plan);
    }

    /// The ops that steps belong to.
    pub fn ops(&self) -> &[OpInfo] {
        &self.ops
    }

    /// The compute sets and exchanges.
    pub fn steps(&self) -> impl ExactSizeIterator<Item = StepInfo<'_>> {
        self.sets.iter().map(|set| StepInfo {
            name: &set.name,
            op: set.op,
            phase: set.phase,
            tiles: &set.tiles,
        })
    }

    /// Whether the step at this position, or a later one, writes a variable.
    pub fn writes_since(&self, step: usize, var: Var) -> bool {
        self.sets.iter().skip(step).any(|set| set.writes(var))
    }

    /// The order in which the steps run.
    pub fn flow(&self) -> &[Step] {
        &self.flow
    }

    /// A vertex for an error. A step past the last stands for the host's transfers.
    pub(crate) fn site(&self, step: usize, tile: usize) -> Box<Site> {
        let (op, vertex) = self.sets.get(step).map_or((0, "host"), |set| (set.op, &set.name));
        Box::new(Site {
            op: self.ops[op].clone(),
            vertex: vertex.into(),
            step,
            tile,
        })
    }
}
