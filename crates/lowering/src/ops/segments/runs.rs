//! Sorted runs: the keys are sorted, and each tile takes an equal run of the rows in that order, so that hubs cost no
//! more than even graphs. Rows that are in order already stay where they are.

use std::rc::Rc;
use std::sync::Arc;

use zellige_data::AXES;
use zellige_machine::{ComputeSet, Follow, Grid, Pattern, Route, Tile, Var};

use super::carries::LANES_GANG;
use super::plan::{Arrival, Estimator, RunPlan, work};
use super::segmentation::{Boundaries, Segmentation};
use super::{OnSegments, Wanted, reduce, spread};
use crate::builder::{Builder, Site};
use crate::formula::domain::Shaped;
use crate::formula::evaluator::Routed;
use crate::formula::inputs::{Lookups, Prices, pattern_of};
use crate::formula::{Formula, Keys, Lookup, Operand};
use crate::network::SortPlan;
use crate::ops::elementwise::rearrange::look_up;
use crate::ops::elementwise::{contiguous, resolve_lookups, store, stored_keys};
use crate::ops::index::Source;
use crate::ops::index::order::Ordered;
use crate::ops::reducer::Reducing;
use crate::planning::{Candidate, Need, Strategy};

/// What carries rows to their runs, and results to their rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    /// Static exchanges that list their rows.
    Listed,
    Indexed,
    Network,
}

impl Transport {
    pub fn lookups(self) -> Lookups {
        if self == Self::Indexed {
            Lookups::Indexed
        } else {
            Lookups::Stored
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct SortedRuns(pub Transport);

/// Rows in runs on the tiles.
pub(super) struct Runs {
    pub transport: Transport,
    pub plan: RunPlan,
    /// The grid's first axis has a piece for each run, and its last two have the columns.
    pub site: Site,
    /// A tile for each lane of each node of the networks, of which the runs have the first.
    pub tiles: Arc<[usize]>,
    pub segmentation: Rc<Segmentation>,
    /// Nothing, if the rows were in order.
    pub order: Option<Rc<Ordered>>,
    pub members: Routed,
    pub prices: Prices,
}

impl Runs {
    /// Its vertex must take any neighbouring lanes of a run, and report one count for the run.
    pub fn step<'b>(&self, builder: &'b mut Builder<'_>, name: &str) -> ComputeSet<'b> {
        let mut set = builder.uneven_step(name, &self.site, self.segmentation.starts.clone());
        set.gangs(LANES_GANG);
        set
    }

    /// Prices a step that visits every row, from the segments that [`count`] reported.
    pub fn price_visit(&self, set: &mut ComputeSet<'_>, job: &OnSegments) {
        let (prices, wanted, summary) = (self.prices.clone(), job.wanted, job.summary());
        let (segmentation, runs) = (&self.segmentation, self.segmentation.runs());
        segmentation.foretell(
            set,
            segmentation.capacity.min(job.index.by.size.div_ceil(runs) + 1),
            |record| record.ends.len(),
        );
        set.priced_by_count(move |meter, own| {
            let [rows, _, outer, inner] = own.sizes;
            prices.charge(meter, own.sizes);
            work(
                meter,
                wanted,
                summary,
                Reducing {
                    rows,
                    segments: own.count,
                    columns: outer * inner,
                },
            );
        });
    }

    pub fn lanes(&self) -> usize {
        self.site.grid.pieces(2)
    }

    /// The columns in a row, and in a lane.
    pub fn columns(&self) -> [usize; 2] {
        let Grid { shape, sizes, .. } = self.site.grid;
        [shape[2] * shape[3], sizes[2] * sizes[3]]
    }

    /// Each vertex's part of a matrix with a slot for each segment that a run can have.
    pub fn slots(&self, var: Var) -> Route {
        let [runs, _, outer, inner] = self.site.grid.shape;
        let capacity = self.segmentation.capacity;
        let axes = [
            (Follow::Piece(0), runs),
            (Follow::Whole(capacity), capacity),
            (Follow::Axis(2), outer),
            (Follow::Axis(3), inner),
        ];
        Route::pattern(var, Pattern::dense(axes))
    }

    pub fn has_carries(&self) -> bool {
        self.segmentation.runs() > 1 && !self.plan.cutting.is_closed
    }
}

/// Reports what a run had to do, which is the same in each of its lanes.
pub(super) fn count(tile: &Tile<'_>, count: usize) {
    tile.count([tile.pieces()[0].start, 0], count);
}

impl OnSegments {
    fn known_order(&self, is_wanted: impl Fn(&Ordered) -> bool) -> Option<Rc<Ordered>> {
        self.index
            .derived
            .borrow()
            .orders
            .iter()
            .find(|order| is_wanted(order))
            .cloned()
    }

    fn keep_order(&self, order: Ordered) -> Rc<Ordered> {
        let order = Rc::new(order);
        self.index.derived.borrow_mut().orders.push(order.clone());
        order
    }

    pub(super) fn listed_order(&self) -> Rc<Ordered> {
        self.known_order(|order| matches!(order, Ordered::Listed { .. }))
            .unwrap_or_else(|| match &self.index.source {
                Source::Keys(Keys::Listed(keys)) => self.keep_order(Ordered::of_list(keys)),
                Source::Keys(Keys::Stored(_)) | Source::Bounds(_) => {
                    unreachable!("the strategy needs a constant index")
                }
            })
    }

    pub(super) fn network_order(&self, plan: &SortPlan) -> Option<Rc<Ordered>> {
        self.known_order(|order| matches!(order, Ordered::Network(order) if order.borrow().plan() == plan))
    }

    /// Sorts the index, unless that has been done this way, or it is sorted.
    fn order(&self, builder: &mut Builder<'_>, arrival: &Arrival, leaders: &[usize]) -> Option<Rc<Ordered>> {
        match arrival {
            _ if self.index.by.sorted => None,
            Arrival::Known => Some(self.listed_order()),
            Arrival::Radix(None) => self.known_order(|order| matches!(order, Ordered::Radix { .. })),
            &Arrival::Radix(Some(plan)) => {
                let keys = self.index.stored_keys(builder);
                Some(self.keep_order(Ordered::by_radix(builder, keys, plan)))
            }
            Arrival::Network(plan) => self.network_order(plan).or_else(|| {
                let keys = self.index.stored_keys(builder);
                Some(self.keep_order(Ordered::by_network(builder, keys, plan, &leaders[..plan.nodes()])))
            }),
        }
    }

    fn segmentation(
        &self,
        builder: &mut Builder<'_>,
        plan: &RunPlan,
        order: Option<&Ordered>,
        leaders: &Arc<[usize]>,
    ) -> Rc<Segmentation> {
        let known = self
            .index
            .derived
            .borrow()
            .segmentations
            .iter()
            .find(|known| known.cutting == plan.cutting)
            .cloned();
        known.unwrap_or_else(|| {
            let boundaries = match (order.map(Ordered::keys_and_positions), &self.index.source) {
                (Some([keys, _]), _) => Boundaries::Keys(keys),
                (None, Source::Keys(keys)) => Boundaries::Keys(keys.clone()),
                (None, &Source::Bounds(bounds)) => Boundaries::Bounds(bounds),
            };
            let made = Rc::new(Segmentation::new(
                builder,
                &boundaries,
                plan.cutting,
                self.index.by.size,
                leaders,
            ));
            self.index.derived.borrow_mut().segmentations.push(made.clone());
            made
        })
    }
}

/// The formula's rows as `positions` picks them. Each operand is looked up, so that nothing is stored for each row.
fn in_order(builder: &mut Builder<'_>, mut src: Shaped, positions: &Keys) -> Shaped {
    if src.formula.is_positional() {
        src.formula = store(builder, src.formula).into();
    }
    let shape = src.shape;
    let width = shape[1..].iter().product();
    let varies = |operand: &&mut Operand| {
        operand.lookup.is_some() || pattern_of(&operand.view, shape).follows[0] != Follow::Whole(1)
    };
    for operand in src.formula.operands_mut().filter(varies) {
        let keys = match (operand.lookup.take().map(|lookup| lookup.keys), positions) {
            (None, _) => positions.clone(),
            (Some(Keys::Listed(keys)), Keys::Listed(positions)) => {
                Keys::Listed(positions.iter().map(|&position| keys[position as usize]).collect())
            }
            (Some(keys), _) => {
                let keys = match keys {
                    Keys::Listed(keys) => builder.constant("keys", &keys).into(),
                    Keys::Stored(keys) => keys,
                };
                let composed = look_up(builder, Operand::from(keys).into(), positions, 1);
                Keys::Stored(stored_keys(builder, composed))
            }
        };
        operand.lookup = Some(Lookup {
            keys,
            width,
            band: None,
        });
    }
    src
}

impl Strategy<OnSegments> for SortedRuns {
    type Plan = RunPlan;

    fn needs(&self) -> Vec<Need> {
        match self.0 {
            Transport::Listed => vec![Need::ConstantIndex],
            Transport::Indexed => vec![Need::IndexedExchange, Need::RunTimeIndex],
            Transport::Network => vec![Need::RunTimeIndex],
        }
    }

    fn estimate(&self, builder: &Builder<'_>, job: &OnSegments) -> Vec<Candidate<RunPlan>> {
        Estimator::new(builder, job, self.0).candidates()
    }

    fn emit(&self, builder: &mut Builder<'_>, mut job: OnSegments, plan: RunPlan) -> Formula {
        let Self(transport) = *self;
        let lookups = transport.lookups();
        // Rows of several operands are stored before a network takes them, and that step may do the lookups itself.
        let is_stored_whole = matches!(plan.arrival, Arrival::Network(_)) && job.src.formula.operands().count() > 1;
        if is_stored_whole {
            job.src.formula = contiguous(builder, job.src.formula.clone()).into();
        }
        resolve_lookups(builder, &mut job.src.formula, lookups);
        let shape = job.src.shape;
        let even = Grid::new(
            shape,
            [plan.cutting.rows_each, 1, plan.columns, shape[3]],
            builder.chip().tiles(),
        );
        let lanes = even.lanes[2];
        builder.note_plan(format!(
            "sorted runs ({transport:?}): rows by columns {} × {}, tiles {}",
            even.sizes[0],
            plan.columns * shape[3],
            even.tiles()
        ));
        let sorting_nodes = if let Arrival::Network(plan) = &plan.arrival {
            plan.nodes()
        } else {
            0
        };
        let nodes = even.lanes[0]
            .max(sorting_nodes)
            .max(plan.delivery.as_ref().map_or(0, |plan| plan.nodes()));
        let tiles = tiles_for(builder, &job, even, nodes * lanes);
        let leaders: Arc<[usize]> = tiles.iter().copied().step_by(lanes).collect();

        let order = job.order(builder, &plan.arrival, &leaders);
        let segmentation = job.segmentation(builder, &plan, order.as_deref(), &leaders[..even.lanes[0]].into());
        let even_site = Site {
            grid: even,
            tiles: tiles[..even.tiles()].into(),
        };
        let mut src = job.src.clone();
        let mut prices = src.prices(builder.chip(), Lookups::Stored);
        let members = match order.as_deref() {
            Some(Ordered::Network(order)) if !src.formula.is_splat() => {
                let rows = src.formula.only_operand().cloned().unwrap_or_else(|| {
                    let stored = contiguous(builder, src.formula.clone());
                    src.formula = stored.clone().into();
                    prices = Prices::default();
                    stored
                });
                builder.spread(rows.var, job.width());
                let columns = [job.width(), plan.columns * shape[3]];
                let dealt = order.borrow().deal(
                    builder.program(),
                    rows.var,
                    rows.view.offset,
                    columns,
                    &tiles[..sorting_nodes * lanes].into(),
                );
                src.formula
                    .operands_mut()
                    .for_each(|operand| *operand = dealt.var().into());
                Routed::new(builder, &src, lookups, &even_site)
            }
            Some(order) => {
                let [_, positions] = order.keys_and_positions();
                src = in_order(builder, src, &positions);
                Routed::new(builder, &src, lookups, &even_site)
            }
            None => Routed::new(builder, &src, lookups, &even_site),
        };
        let mut counted: [usize; AXES] = shape;
        counted[0] = segmentation.runs();
        let grid = Grid {
            shape: counted,
            sizes: [1, 1, even.sizes[2], even.sizes[3]],
            ..even
        }
        .with_lanes(0, even.lanes[0]);
        let site = Site {
            grid,
            tiles: tiles[..grid.tiles()].into(),
        };
        let runs = Runs {
            transport,
            plan,
            site,
            tiles,
            segmentation,
            order,
            members,
            prices,
        };
        let result = match job.wanted {
            Wanted::Reduced(reduction) => reduce::reduce(builder, &job, &runs, reduction),
            Wanted::Totals | Wanted::Softmax { .. } => spread::spread(builder, &job, &runs),
        };
        builder.watch(result);
        result.into()
    }
}

/// The tiles on which rows that are in order lie already, and as many after them as a network needs.
fn tiles_for(builder: &mut Builder<'_>, job: &OnSegments, grid: Grid, count: usize) -> Arc<[usize]> {
    let operands = job.src.transfers(builder, Lookups::Stored);
    let tiles = builder.chip().tiles();
    match crate::planning::exchange::anchor(&grid, &operands) {
        Some(anchor) => (0..count).map(|nth| (anchor[0] + nth) % tiles).collect(),
        None => builder.tiles(count),
    }
}
