//! Shares the vertices of each superstep between the calling thread and rayon's pool.
//!
//! A trip to the pool costs more than many supersteps, so helpers are called once for a run and wait between
//! supersteps. The caller never waits for a helper that has not joined in.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize};

use crossbeam::utils::CachePadded;

const CLOSED: u64 = 0;
const DISMISSED: u64 = u64::MAX;
const SPINS_BEFORE_YIELDING: u32 = 2000;
/// Each worker's share is claimed in about this many parts, so that the others can take some over.
const CLAIMS: usize = 8;

type Job<'a> = &'a (dyn Fn(usize) + Sync);

#[derive(Default)]
struct Board {
    /// The number of the job that helpers may join.
    open: AtomicU64,
    job: AtomicPtr<()>,
    working: AtomicUsize,
}

pub struct Crew<'a> {
    board: &'a Board,
    /// The next unclaimed vertex of each worker's share.
    cursors: Vec<CachePadded<AtomicUsize>>,
    jobs: u64,
}

fn wait_until(mut ready: impl FnMut() -> bool) {
    let mut spins = 0;
    while !ready() {
        if spins < SPINS_BEFORE_YIELDING {
            spins += 1;
            std::hint::spin_loop();
        } else {
            std::thread::yield_now();
        }
    }
}

/// Runs `lead` on this thread, as worker 0 of a crew of `workers`.
pub fn with_crew<R>(workers: usize, lead: impl FnOnce(&mut Crew<'_>) -> R) -> R {
    let board = CachePadded::<Board>::default();
    let board = &*board;
    if workers == 1 {
        return lead(&mut Crew {
            board,
            cursors: Vec::new(),
            jobs: 0,
        });
    }
    rayon::in_place_scope(|scope| {
        let mut crew = Crew {
            board,
            cursors: (0..workers).map(|_| CachePadded::default()).collect(),
            jobs: 0,
        };
        (1..workers).for_each(|worker| scope.spawn(move |_| help(board, worker)));
        lead(&mut crew)
    })
}

fn help(board: &Board, worker: usize) {
    let mut done = CLOSED;
    loop {
        let mut open = CLOSED;
        wait_until(|| {
            open = board.open.load(Relaxed);
            open != CLOSED && open != done
        });
        if open == DISMISSED {
            return;
        }
        board.working.fetch_add(1, SeqCst);
        let _leave = Leave(board);
        if board.open.load(SeqCst) == open {
            // SAFETY: the job was open after this helper signed in, and `share` keeps it alive until all sign out.
            let job = unsafe { *board.job.load(SeqCst).cast::<Job<'_>>() };
            job(worker);
        }
        done = open;
    }
}

struct Leave<'a>(&'a Board);

impl Drop for Leave<'_> {
    fn drop(&mut self) {
        self.0.working.fetch_sub(1, SeqCst);
    }
}

struct Close<'a>(&'a Board);

impl Drop for Close<'_> {
    fn drop(&mut self) {
        self.0.open.store(CLOSED, SeqCst);
        wait_until(|| self.0.working.load(SeqCst) == 0);
    }
}

impl Drop for Crew<'_> {
    fn drop(&mut self) {
        self.board.open.store(DISMISSED, SeqCst);
    }
}

impl Crew<'_> {
    pub fn has_helpers(&self) -> bool {
        self.cursors.len() > 1
    }

    /// Has workers call `work` with their number and the ranges that they claim, until `vertices` is covered.
    /// A worker starts on the same share in each superstep, whose data its cache still holds.
    pub fn share(
        &mut self,
        vertices: Range<usize>,
        work: impl Fn(usize, &mut dyn Iterator<Item = Range<usize>>) + Sync,
    ) {
        let (cursors, workers) = (&self.cursors, self.cursors.len());
        let bound = |worker: usize| vertices.start + vertices.len() * worker / workers;
        let claim = vertices.len().div_ceil(workers * CLAIMS);
        cursors
            .iter()
            .enumerate()
            .for_each(|(worker, cursor)| cursor.store(bound(worker), Relaxed));
        let job = |worker: usize| {
            let mut claims = (worker..worker + workers)
                .map(|owner| owner % workers)
                .flat_map(|owner| {
                    let end = bound(owner + 1);
                    let starts = std::iter::repeat_with(move || cursors[owner].fetch_add(claim, Relaxed));
                    starts
                        .take_while(move |&start| start < end)
                        .map(move |start| start..end.min(start + claim))
                });
            work(worker, &mut claims);
        };
        let job: Job<'_> = &job;
        self.jobs += 1;
        self.board.job.store(std::ptr::from_ref(&job).cast_mut().cast(), SeqCst);
        self.board.open.store(self.jobs, SeqCst);
        let _close = Close(self.board);
        job(0);
    }
}
