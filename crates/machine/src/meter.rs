//! Prices work. Vertices report what they did to a meter, and planners put their estimates through the same one.

use zellige_data::{DType, Operation};

use crate::Target;

/// A running total of cycles on one tile.
#[derive(Clone, Debug)]
pub struct Meter {
    /// For narrow, 32-bit and 64-bit elements.
    prices: [[f64; Operation::COUNT]; 3],
    workers: f64,
    vertex: f64,
    integer_divide: f64,
    cycles: f64,
}

impl Meter {
    /// A meter for a vertex that has just started.
    pub fn new(target: &Target) -> Self {
        let compute = &target.compute;
        let software = &compute.software;
        let narrow = compute.f16.list(software.sine_f16, software.power_f16);
        let single = compute.f32.list(software.sine_f32, software.power_f32);
        let prices = [narrow, single, single.map(|price| price * compute.wide_factor)];
        let (vertex, integer_divide) = (compute.vertex, compute.integer_divide);
        Self {
            prices,
            workers: target.workers as f64,
            vertex,
            integer_divide,
            cycles: vertex,
        }
    }

    /// Charges an operation on each of `count` elements.
    #[inline]
    pub fn charge(&mut self, operation: Operation, dtype: DType, count: usize) {
        self.cycles += self.prices[dtype.size() / 4][operation as usize] * count as i64 as f64;
    }

    /// Charges scalar instructions that are shared among the workers, at a cycle each.
    #[inline]
    pub fn instructions(&mut self, count: usize) {
        self.cycles += count as i64 as f64;
    }

    /// Charges scalar instructions that one worker must run in order, while the others' turns go unused.
    #[inline]
    pub fn serial_instructions(&mut self, count: usize) {
        self.cycles += self.workers * count as i64 as f64;
    }

    /// Charges divisions of integers, which the workers share, and each do in software.
    pub fn integer_divisions(&mut self, count: usize) {
        self.cycles += (count as f64 / self.workers).ceil() * self.workers * self.integer_divide;
    }

    /// The cycles of some work alone. Planners ask this of one meter many times.
    pub fn cycles_of(&mut self, work: impl FnOnce(&mut Self)) -> f64 {
        self.cycles = 0.0;
        work(self);
        std::mem::replace(&mut self.cycles, self.vertex)
    }

    /// The total, after which the meter starts on the next vertex.
    #[inline]
    pub fn take(&mut self) -> u64 {
        (std::mem::replace(&mut self.cycles, self.vertex) + 0.5) as i64 as u64
    }
}

impl Target {
    /// The cycles of a compute set whose slowest vertex does this work.
    pub fn compute_cycles(&self, work: impl FnOnce(&mut Meter)) -> f64 {
        self.compute.launch + self.compute.vertex + self.work_cycles(work)
    }

    /// The cycles of this work within a vertex.
    pub fn work_cycles(&self, work: impl FnOnce(&mut Meter)) -> f64 {
        Meter::new(self).cycles_of(work)
    }

    /// The cycles of a static exchange whose busiest tile moves these bytes in this many separate pieces.
    pub fn exchange_cycles(&self, bytes: usize, pieces: usize) -> f64 {
        self.exchange.sync + self.exchange.start + self.transfer_cycles(bytes, pieces)
    }

    /// The cycles of an indexed exchange whose busiest tile moves this many rows of this size.
    pub fn indexed_exchange_cycles(&self, rows: usize, row_bytes: usize) -> f64 {
        self.exchange.sync + self.exchange.start + rows as f64 * self.indexed_row_cycles(row_bytes)
    }

    /// The cycles that one tile spends on these bytes in this many separate pieces, within an exchange.
    pub fn transfer_cycles(&self, bytes: usize, pieces: usize) -> f64 {
        bytes as f64 / self.exchange.bytes_per_cycle + pieces as f64 * self.exchange.piece
    }

    pub(crate) fn indexed_row_cycles(&self, row_bytes: usize) -> f64 {
        self.transfer_cycles(row_bytes, 0) + self.exchange.indexed_row.unwrap_or(0.0)
    }
}
