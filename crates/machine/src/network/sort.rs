//! The steps of a sort, and of rows that follow it there and back.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use zellige_data::{Audited, DType};

use super::hop::{Cargo, End, Hop};
use super::plan::{Stage, merge_work};
use super::{Dealt, Nodes, SortPlan, piece};
use crate::shortcut::Effect;
use crate::{Mapping, Program, Route, SKIP, Var};

/// Keys that a network has put in a stable order. They sort as unsigned numbers, except that [`SKIP`] comes first.
#[derive(Clone, Debug)]
pub struct Order {
    /// The keys in order.
    keys: Var,
    positions: Var,
    plan: SortPlan,
    hops: Arc<[Hop]>,
    /// The hops of a sort of the positions, which lead back.
    way_back: Option<Arc<[Hop]>>,
}

/// A key above its position, so that items sort as numbers.
fn item(key: i32, position: usize) -> u64 {
    u64::from(key.wrapping_sub(SKIP) as u32) << u32::BITS | position as u64
}

impl Order {
    /// Sorts a stretch of i32 keys, as long as the plan says, with one of `tiles` for each of its nodes.
    pub fn sort(program: &mut Program, keys: Var, first: usize, plan: &SortPlan, tiles: &[usize]) -> Self {
        let first_step = program.sets.len();
        let stretch = first..first + plan.rows();
        let order = Self::add_steps(program, keys, stretch.clone(), plan, tiles);
        program.seal(keys, first_step);
        program.add_shortcut(
            first_step,
            Effect::Sort {
                keys,
                stretch,
                sorted: order.keys,
                positions: order.positions,
            },
        );
        order
    }

    /// The keys in order.
    pub fn keys(&self) -> Var {
        self.keys
    }

    /// The position that each of them came from.
    pub fn positions(&self) -> Var {
        self.positions
    }

    /// The shape of the network.
    pub fn plan(&self) -> &SortPlan {
        &self.plan
    }

    /// Whether rows can go back without another sort.
    pub fn knows_way_back(&self) -> bool {
        self.way_back.is_some()
    }

    fn add_steps(program: &mut Program, keys: Var, stretch: Range<usize>, plan: &SortPlan, tiles: &[usize]) -> Self {
        let each = plan.rows_each();
        let nodes = 0..plan.nodes();
        let on_nodes = |size: &dyn Fn(usize) -> usize| Mapping::new(tiles.iter().copied().zip(nodes.clone().map(size)));
        let full = on_nodes(&|_| each);
        let real = on_nodes(&|node| piece(node, each, plan.rows()).len());
        let sorted = program.mapped("sorted keys", DType::I32, real.clone());
        let positions = program.mapped("sorted positions", DType::I32, real);
        let stages = plan.stages();
        let mut items = keys;
        let mut hops = Vec::new();
        for (nth, &stage) in stages.iter().enumerate() {
            let windows: Vec<_> = nodes.clone().map(|node| plan.window(stage, node)).collect();
            let offset = if nth == 0 { stretch.start } else { 0 };
            let received = Route::regions(items, windows.iter().map(|window| window.region(offset, 1)));
            let table = program.mapped("network table", DType::I32, full.clone());
            let results = if nth + 1 == stages.len() {
                vec![sorted, positions]
            } else {
                items = program.mapped("keys in a network", DType::I64, full.clone());
                vec![items]
            };
            let routes: Vec<Route> = results.iter().map(|&var| program.shards(var)).collect();
            let own_table = program.shards(table);

            let mut set = program.compute_set("merge keys", tiles).audited(Audited);
            let received = set.read_bytes(received);
            let own_table = set.write::<i32>(own_table);
            let results: Vec<_> = routes.into_iter().map(|route| set.write_bytes(route)).collect();
            let size = plan.hop_size(stage);
            let sequences = plan.sequences(stage);
            set.priced(move |meter, _| merge_work(meter, size, sequences));
            let skipped: Vec<usize> = windows.iter().map(|window| window.skipped).collect();
            set.run(move |tile| {
                let node = tile.index();
                let mut merged: Vec<(u64, i32)> = match stage {
                    Stage::Own => {
                        let keys: &[i32] = cast_slice(tile.read(received));
                        let padded = |slot: usize| match keys.get(slot) {
                            Some(&key) => (item(key, node * each + slot), slot as i32),
                            None => (item(SKIP - 1, node * each + slot), SKIP),
                        };
                        (0..each).map(padded).collect()
                    }
                    _ => cast_slice::<u8, u64>(tile.read(received))
                        .iter()
                        .copied()
                        .zip(0..)
                        .collect(),
                };
                merged.sort();
                let kept = &merged[skipped[node]..][..each];
                tile.write(own_table)
                    .iter_mut()
                    .zip(kept)
                    .for_each(|(entry, &(_, slot))| *entry = slot);
                let items = || kept.iter().map(|&(item, _)| item);
                if let [keys, positions] = results[..] {
                    let keys = cast_slice_mut::<u8, i32>(tile.write(keys)).iter_mut();
                    for ((key, position), item) in
                        keys.zip(cast_slice_mut::<u8, u32>(tile.write(positions))).zip(items())
                    {
                        *key = ((item >> u32::BITS) as i32).wrapping_add(SKIP);
                        *position = item as u32;
                    }
                } else {
                    cast_slice_mut(tile.write(results[0]))
                        .iter_mut()
                        .zip(items())
                        .for_each(|(slot, item)| *slot = item);
                }
                Ok(())
            });
            hops.push(Hop {
                windows,
                kept: each,
                table,
            });
        }
        program.seal(sorted, 0);
        program.seal(positions, 0);
        Self {
            keys: sorted,
            positions,
            plan: plan.clone(),
            hops: hops.into(),
            way_back: None,
        }
    }

    fn nodes(&self, lanes: usize, tiles: &Arc<[usize]>) -> Nodes {
        Nodes {
            count: self.plan.nodes(),
            lanes,
            tiles: tiles.clone(),
        }
    }

    /// A new matrix in this order's runs, with `columns` in each lane. `tiles` has a tile for each lane of each node.
    pub fn in_runs(
        &self,
        program: &mut Program,
        name: &str,
        dtype: DType,
        [width, columns]: [usize; 2],
        tiles: &[usize],
    ) -> Dealt {
        Dealt::new(
            program,
            name,
            dtype,
            [self.plan.rows(), width],
            [self.plan.rows_each(), columns],
            tiles,
        )
    }

    /// Has the rows of the matrix at `offset` in `from` follow the keys. The result is as [`Order::in_runs`] makes it.
    pub fn deal(
        &self,
        program: &mut Program,
        from: Var,
        offset: usize,
        [width, columns]: [usize; 2],
        tiles: &Arc<[usize]>,
    ) -> Dealt {
        let first_step = program.sets.len();
        let to = self.in_runs(program, "sorted rows", from.dtype(), [width, columns], tiles);
        let nodes = self.nodes(to.lanes(), tiles);
        let cargo = Cargo {
            nodes: &nodes,
            dtype: from.dtype(),
            width,
            columns: to.columns,
            filler: 0,
        };
        let start = End::Matrix {
            var: from,
            offset,
            rows: self.plan.rows(),
        };
        cargo.carry(program, &self.hops, start, self.plan.rows_each(), End::Dealt(to));
        program.seal(from, first_step);
        program.seal(to.var, 0);
        program.add_shortcut(
            first_step,
            Effect::Deal {
                from,
                offset,
                positions: self.positions,
                to,
            },
        );
        to
    }

    /// Takes rows that [`Order::in_runs`] made back to their keys' first positions, in a new row-major matrix.
    pub fn collect(&mut self, program: &mut Program, name: &str, from: Dealt, tiles: &Arc<[usize]>) -> Var {
        let nodes = self.nodes(from.lanes(), tiles);
        let way_back = self.way_back.get_or_insert_with(|| {
            let first_step = program.sets.len();
            let back = Self::add_steps(
                program,
                self.positions,
                0..self.plan.rows(),
                &self.plan,
                &nodes.leaders(),
            );
            program.add_shortcut(first_step, Effect::Nothing);
            back.hops
        });
        let first_step = program.sets.len();
        let to = nodes.matrix(program, name, from.var.dtype(), [from.rows, from.width], from.rows_each);
        let cargo = Cargo {
            nodes: &nodes,
            dtype: to.dtype(),
            width: from.width,
            columns: from.columns,
            filler: 0,
        };
        cargo.carry(
            program,
            way_back,
            End::Dealt(from),
            from.rows_each,
            End::Matrix {
                var: to,
                offset: 0,
                rows: from.rows,
            },
        );
        program.seal(from.var, first_step);
        program.seal(to, 0);
        program.add_shortcut(
            first_step,
            Effect::Collect {
                from,
                positions: self.positions,
                to,
            },
        );
        to
    }
}
