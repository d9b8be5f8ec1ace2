//! zellige's own threads. Its workers wait for each other by spinning, which must not hold up the global pool that
//! the user's program shares.

use std::sync::{Mutex, PoisonError};

use rayon::{ThreadPool, ThreadPoolBuilder};

/// The pool, or nothing if the system gives no threads. `RAYON_NUM_THREADS` sets its size.
pub fn get() -> Option<&'static ThreadPool> {
    // A forked child has the pool's memory and none of its threads, so each process starts its own.
    static POOL: Mutex<Option<(u32, &'static ThreadPool)>> = Mutex::new(None);
    let process = std::process::id();
    let mut current = POOL.lock().unwrap_or_else(PoisonError::into_inner);
    if current.is_none_or(|(owner, _)| owner != process) {
        let pool = ThreadPoolBuilder::new()
            .thread_name(|nth| format!("zellige-{nth}"))
            .build()
            .ok()?;
        *current = Some((process, Box::leak(Box::new(pool))));
    }
    current.map(|(_, pool)| pool)
}
