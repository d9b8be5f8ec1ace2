//! The destinations of a delivery: rising rows, among entries that are mostly skipped.

use std::ops::Range;

use zellige_data::vectorized;

use crate::{Error, Fault, Program, Result, SKIP, Var};

/// Both executors check the destinations before a delivery's first step.
pub fn check_rising(program: &Program, step: usize, var: Var, destinations: &[i32], rows: usize) -> Result<()> {
    let mut least = 0;
    for stretch in named_stretches(destinations) {
        let own = &destinations[stretch.clone()];
        let last = own[own.len() - 1];
        if own[0] >= least && (last as usize) < rows && rises(own) {
            least = last + 1;
            continue;
        }
        for (position, &row) in stretch.zip(own) {
            if row < least || row as usize >= rows {
                let variable = program.variables[var.id].name.clone();
                return Err(Error::Fault {
                    site: program.site(step, program.sets[step].tiles[0]),
                    fault: Fault::NotRising {
                        variable,
                        position,
                        row,
                        rows,
                    },
                });
            }
            least = row + 1;
        }
    }
    Ok(())
}

/// The longest stretches of entries in which none is skipped.
pub fn named_stretches(entries: &[i32]) -> impl Iterator<Item = Range<usize>> {
    let mut end = 0;
    std::iter::from_fn(move || {
        let start = end + leading(&entries[end..], true);
        end = start + leading(&entries[start..], false);
        (start < end).then_some(start..end)
    })
}

vectorized! {
    /// How many entries at the start are skipped, or how many are not.
    fn leading(entries: &[i32], skipped: bool) -> usize {
        const LANES: usize = 32;
        let mut count = 0;
        for chunk in entries.as_chunks::<LANES>().0 {
            let mut skips = 0;
            for &entry in chunk {
                skips += u32::from(entry == SKIP);
            }
            if skips != if skipped { LANES as u32 } else { 0 } {
                break;
            }
            count += LANES;
        }
        count
            + entries[count..]
                .iter()
                .take_while(|&&entry| (entry == SKIP) == skipped)
                .count()
    }

    fn rises(entries: &[i32]) -> bool {
        entries
            .iter()
            .zip(&entries[1..])
            .fold(true, |all, (before, entry)| all & (before < entry))
    }
}
